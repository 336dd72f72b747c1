"""The one thread that owns the pool and the scheduler. It plans each step, launches it, and delivers its tokens."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from kv.transfers import Copy
from lora_cache.catalog.usage import UsageLedger
from lora_cache.engine.generation import Outbox, Piece
from lora_cache.engine.job import Job
from lora_cache.engine.timings import Timings
from lora_cache.errors import (
    DeadlineExceededError,
    LoraCacheError,
    RequestCancelledError,
    UnavailableError,
    told_to_tenant,
)
from lora_cache.executor.interface import Executor, Step
from lora_cache.grammars.constraint import MaskMaker
from lora_cache.owners import task_id_of
from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.step.plan import Output, StepPlan

T = TypeVar("T")

logger = logging.getLogger("lora_cache")
request_logger = logger.getChild("requests")

_COPY_POLL_SECONDS = 0.0005
_DEADLINE_POLL_SECONDS = 0.01


class _Launched(NamedTuple):
    plan: StepPlan
    step: Step
    launched_at: float


class Loop:
    """The engine's loop. Other threads use only `submit`, `cancel`, `call` and `close`, which put commands in a queue.

    `start` gives the loop a thread. A loop without one does nothing until its owner calls `turn` or `run_commands`.
    """

    def __init__(self, scheduler: Scheduler, executor: Executor, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._scheduler, self._executor = scheduler, executor
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._jobs: dict[int, Job] = {}
        self._deferred: dict[int | None, dict[int, Job]] = {}  # by task id, while its weights are being written
        self._remaking: set[int] = set()  # the requests that another thread is tokenising again
        self._outbox = Outbox()
        self._mask_maker = MaskMaker()
        self._running: _Launched | None = None  # the step that the device works on between two turns
        self._last_step_ended_at = 0.0
        self._loads_started_at: dict[Copy, float] = {}
        self.timings, self.usage = Timings(), UsageLedger()
        self.before_step: Callable[[float], None] = lambda now: None
        # This lock guards `_refusal`, so that every command is either refused or sure to be run.
        self._gate = threading.RLock()
        self._refusal: LoraCacheError | None = None
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._run, name="lora-cache engine", daemon=True)
        executor.failure.add_done_callback(lambda failure: self._stop(_as_failure(failure.result())))

    def start(self) -> None:
        self._thread.start()

    def turn(self, poll_timeout: float | None = 0) -> bool:
        """Runs one iteration: the commands, the deadlines and a step. Returns whether there was a step to run."""
        self.run_commands(poll_timeout)
        self._expire(self.clock())
        return self._step()

    def submit(self, *jobs: Job) -> None:
        """Queues these jobs to be accepted together, with no step or change of adapters in between.

        If one is refused, all are, because they are one call.
        """

        def accept() -> None:
            for index, job in enumerate(jobs):
                if refusal := self._accept(job):
                    for accepted in jobs[:index]:
                        self._refuse(accepted, refusal)
                    for untried in jobs[index + 1 :]:
                        self._answer(untried, refusal)
                    return

        self._post(accept)

    def cancel(self, request_id: int) -> None:
        with self._gate:
            if self._refusal is None:
                self._post(lambda: self.fail(request_id, RequestCancelledError("the request was cancelled")))

    def call(self, function: Callable[[float], T]) -> T:
        """Runs `function(now)` on the loop's thread, and returns or raises what it does."""
        return self.call_soon(function).result()

    def call_soon(self, function: Callable[[float], T]) -> Future[T]:
        future: Future[T] = Future()

        def command() -> None:
            try:
                self._raise_if_ended()
                future.set_result(function(self.clock()))
            except LoraCacheError as refusal:
                future.set_exception(refusal)
            except BaseException as fault:
                future.set_exception(_as_failure(fault))
                raise

        self._post(command)
        return future

    def close(self) -> None:
        self._stop(UnavailableError("the engine is closed"))
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def failure(self) -> LoraCacheError | None:
        return None if isinstance(self._refusal, UnavailableError) else self._refusal

    def defer_requests(self, lora_task_id: int) -> None:
        """Makes new requests for the id wait until `accept_deferred`. Both are for the loop's thread."""
        self._deferred[lora_task_id] = {}

    def accept_deferred(self, lora_task_id: int) -> None:
        for job in self._deferred.pop(lora_task_id).values():
            self._accept(job)

    def accept_again(self, request_id: int) -> None:
        """Starts a request afresh, because its weights are gone and it has not run. This is for the loop's thread."""
        job = self._remove(request_id)
        if job.brought_weights:
            gone = f"adapter {job.lora_task_id} was replaced or deleted before this request could run: send it again"
            self._answer(job, UnavailableError(gone))
        else:
            self._accept(job)

    def fail(self, request_id: int, error: LoraCacheError) -> None:
        """Ends a request with an error, unless it has ended already. This is for the loop's thread."""
        if request_id in self._jobs:
            self._answer(self._remove(request_id), error)

    def jobs_of(self, tenant: str) -> list[Job]:
        """Returns a tenant's requests that the scheduler holds. This is for the loop's thread."""
        jobs = (job for job in self._jobs.values() if job.tenant_name == tenant)
        return [job for job in jobs if job.request_id not in self._deferred.get(job.lora_task_id, ())]

    def host_views(self, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
        return self._executor.tiers.host_views(extents)

    def _stop(self, reason: LoraCacheError) -> None:
        with self._gate:
            self._refusal = self._refusal or reason
            self._commands.put(lambda: None)

    def _post(self, command: Callable[[], None]) -> None:
        if os.getpid() != self._process_id:
            raise UnavailableError("an engine does not survive a fork: start it in the process that uses it")
        with self._gate:
            self._raise_if_ended()
            self._commands.put(command)

    def _raise_if_ended(self) -> None:
        if self._refusal is not None:
            raise type(self._refusal)(*self._refusal.args)

    def _run(self) -> None:
        try:
            with self._executor.on_device():
                poll_timeout: float | None = None
                while self._refusal is None:
                    poll_timeout = 0 if self.turn(poll_timeout) else self._poll_timeout()
        except BaseException as fault:
            logger.exception("the engine has failed")
            with self._gate:
                self._refusal = _as_failure(fault)
        self._end_everything()

    def _poll_timeout(self) -> float | None:
        if not self._scheduler.idle:
            return _COPY_POLL_SECONDS
        return _DEADLINE_POLL_SECONDS if self._jobs else None

    def run_commands(self, poll_timeout: float | None = 0) -> None:
        """Runs the queued commands, after waiting up to `poll_timeout` seconds (None: for ever) for the first."""
        if poll_timeout != 0:
            self._outbox.wake_readers()
            try:
                self._commands.get(timeout=poll_timeout)()
            except queue.Empty:
                return
        # Only the commands that are already here are run, so that a flood of them cannot starve the steps.
        for _ in range(self._commands.qsize()):
            self._commands.get()()

    def _step(self) -> bool:
        self.before_step(self.clock())
        self._transfer()
        plan = self._scheduler.plan()
        if not (plan.spans or self._running):
            return False
        if self._executor.overlaps:
            self._run_overlapped(plan)
        else:
            self._run_alone(plan)
        return True

    def _run_overlapped(self, plan: StepPlan) -> None:
        """Queues this step behind the running one, and delivers that one's tokens while this one runs."""
        previous, self._running = self._running, self._launch(plan) if plan.spans else None
        self._outbox.wake_readers()  # only now, so that they take the GIL while this thread waits
        if previous:
            self._finish(previous)
        if self._running:
            self._sample(self._running)
            if plan.has_drafts:  # The next step's positions depend on how many of them are accepted.
                self._finish(self._running)
                self._running = None

    def _run_alone(self, plan: StepPlan) -> None:
        self._outbox.wake_readers()  # they take the GIL while the kernels run without it
        launched = self._launch(plan)
        self._sample(launched)
        self._finish(launched)

    def _launch(self, plan: StepPlan) -> _Launched:
        now = self.clock()
        for span in plan.spans:
            if not (job := self._jobs[span.request_id]).started:
                job.started = True
                self.timings.queue.observe(now - job.arrived_at)
        return _Launched(plan, self._executor.launch(plan), now)

    def _sample(self, launched: _Launched) -> None:
        states, constrained = {}, []
        for span in launched.plan.spans:
            if job := self._jobs.get(span.request_id):
                states[job.request_id] = job.sampling_state
                if job.constraint and span.output_rows and span.output is Output.SAMPLE:
                    constrained.append((job.request_id, job.constraint, span.drafts))
        launched.step.sample(states, self._mask_maker.masks(constrained))

    def _finish(self, launched: _Launched) -> None:
        """Waits for a step, commits it, and delivers its outputs to the requests that have not ended since."""
        result, now = launched.step.result(), self.clock()
        self._scheduler.commit(launched.plan, result, now - max(launched.launched_at, self._last_step_ended_at), now)
        self._last_step_ended_at = now
        for request_id in sorted(result.failed & self._jobs.keys()):
            self.fail(request_id, self._jobs[request_id].sampling_error())
        for request_id, choices in result.scored.items():
            if job := self._jobs.get(request_id):
                job.prompt_scores += choices
        for request_id, logits in result.pooled.items():
            if job := self._jobs.get(request_id):
                self._deliver(job, job.classified(logits), now)
        for request_id, choices in result.sampled.items():
            for choice in choices:
                if job := self._jobs.get(request_id):
                    self._deliver(job, job.advance(choice), now)

    def _transfer(self) -> None:
        transfers = self._scheduler.prepare(self.clock())
        self._loads_started_at |= {copy: self.clock() for copy in transfers.copies if copy.is_adapter}
        self._executor.tiers.start(transfers)
        for copy in self._executor.tiers.finished_copies():
            self._scheduler.copy_finished(copy)
            if copy.is_adapter:
                self.timings.adapter_load.observe(self.clock() - self._loads_started_at.pop(copy))

    def _deliver(self, job: Job, piece: Piece, now: float) -> None:
        self.timings.output_tokens += piece.choice is not None
        if job.last_token_at is None:
            self.timings.prompt_tokens += len(job.prompt_ids)
            self.timings.first_token.observe(now - job.arrived_at)
        else:
            self.timings.between_tokens.observe(now - job.last_token_at)
        job.last_token_at = now
        if piece.finish_reason is None:
            self._outbox.send(job.generation, piece)
        else:
            self._answer(self._remove(job.request_id), piece)

    def _answer(self, job: Job, last: Piece | LoraCacheError) -> None:
        outcome = str(last.finish_reason if isinstance(last, Piece) else last.status.lower())
        self.timings.outcomes[outcome] += 1
        if hasattr(job, "scheduled"):  # otherwise it was never accepted
            self.usage.count(job.tenant_name, job.lora_task_id, job.adapter_name, job.work_done())
        self._outbox.send(job.generation, told_to_tenant(last) if job.tenant and not isinstance(last, Piece) else last)
        fields = {
            "request_id": job.call_id or job.request_id,
            "tenant": job.tenant_name or None,
            "lora_task_id": None if job.lora_task_id is None else task_id_of(job.lora_task_id),
            "adapter": job.adapter_name or None,
            "outcome": outcome,
            "prompt_tokens": len(job.prompt_ids),
            "output_tokens": job.sampling_state.output_tokens,
            "seconds": round(self.clock() - job.arrived_at, 4),
        }
        request_logger.info("request ended", extra={"fields": fields})

    def _accept(self, job: Job) -> LoraCacheError | None:
        """Takes a job, or else answers it with a refusal and returns that."""
        self._jobs[job.request_id] = job
        if job.lora_task_id in self._deferred:
            self._deferred[job.lora_task_id][job.request_id] = job
            return None
        try:
            self._raise_if_ended()
            job.scheduled = self._scheduler.add(
                job.request_id,
                job.prompt_ids,
                model=job.model,
                max_tokens=job.max_tokens,
                lora_task_id=job.lora_task_id,
                digest=job.digest,
                salt=job.salt,
                scores_prompt=job.sampling.prompt_logprobs,
                tenant=job.tenant,
                group=job.group,
                now=self.clock(),
            )
        except LoraCacheError as refusal:
            del self._jobs[job.request_id]
            self._answer(job, refusal)
            return refusal
        if job.remake and job.is_outdated():
            self._scheduler.finish(job.request_id)
            self._remaking.add(job.request_id)
            threading.Thread(target=self._remake, args=(job,), name="lora-cache tokenizer", daemon=True).start()
            return None
        try:
            job.check_adapter()
        except LoraCacheError as refusal:
            self._refuse(job, refusal)
            return refusal
        return None

    def _refuse(self, job: Job, refusal: LoraCacheError) -> None:
        """Takes back a job that has not run, so that it is not counted as usage."""
        self._remove(job.request_id)
        if hasattr(job, "scheduled"):
            del job.scheduled
        self._answer(job, refusal)

    def _remake(self, job: Job) -> None:
        """Tokenises a request again, off the loop's thread, because its adapter was replaced on its way here."""

        def accept(fresh: Job) -> None:
            if job.request_id in self._remaking:  # Otherwise it has been cancelled, or has timed out.
                self._remaking.remove(job.request_id)
                self._accept(fresh)

        assert job.remake
        with contextlib.suppress(LoraCacheError):  # If the engine has closed, it has answered the request.
            try:
                fresh = job.remake(job)
            except Exception as error:
                refusal = error if isinstance(error, LoraCacheError) else LoraCacheError(repr(error))
                self._post(lambda: self.fail(job.request_id, refusal))
            else:
                self._post(lambda: accept(fresh))

    def _expire(self, now: float) -> None:
        for job in [job for job in self._jobs.values() if job.deadline is not None and job.deadline <= now]:
            self.fail(job.request_id, DeadlineExceededError("the request's deadline passed"))

    def _remove(self, request_id: int) -> Job:
        """Every accepted request leaves through here."""
        job = self._jobs[request_id]
        if request_id in self._remaking:
            self._remaking.remove(request_id)
        elif self._deferred.get(job.lora_task_id, {}).pop(request_id, None) is None:
            self._scheduler.finish(request_id)
        return self._jobs.pop(request_id)

    def _end_everything(self) -> None:
        """Answers every caller. The scheduler may be broken by now, so nothing here touches it."""
        assert self._refusal is not None
        for job in self._jobs.values():
            self._answer(job, self._refusal)
        self._jobs.clear()
        self._deferred.clear()
        self._remaking.clear()
        self._running = None
        self.run_commands()
        self._outbox.wake_readers()
        self._executor.close()
        del self._executor  # gives the weights and the tiers back


def _as_failure(fault: BaseException) -> LoraCacheError:
    return LoraCacheError(f"the engine has failed: {fault if isinstance(fault, LoraCacheError) else repr(fault)}")
