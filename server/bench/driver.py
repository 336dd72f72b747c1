"""Sends a workload to a server and times it."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from lora_cache.errors import LoraCacheError, RequestCancelledError
from lora_cache.messages import Tier
from server.bench.targets import Reply, Target
from server.bench.workloads import Load, Request, User, Workload, make_users


@dataclass
class Answer:
    request: Request
    sent_at: float
    # Each chunk is its time of arrival and its number of tokens.
    chunks: list[tuple[float, int]] = field(default_factory=list)
    reply: Reply = field(init=False)


@dataclass(frozen=True)
class Run:
    seconds: float
    answers: list[Answer]

    @property
    def tokens_per_second(self) -> float:
        """The output tokens for each second of the run, whose time includes reading the prompts."""
        return sum(answer.reply.output_tokens for answer in self.answers) / self.seconds


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The figures of one workload. A figure is None if the workload or the server does not show it."""

    requests: int
    tokens_per_second: float  # This is the median of the runs.
    tokens_per_second_by_run: list[float]
    first_token_ms_p50: float | None
    first_token_ms_p99: float | None
    between_tokens_ms_p50: float | None
    between_tokens_ms_p99: float | None
    adapter_device_hit_rate: float | None  # This is a share of the requests that have an adapter.
    prefix_hit_rate: float | None  # This is a share of the prompt tokens.


def drive(
    target: Target,
    users: Sequence[User],
    adapters: Sequence[str],
    *,
    stream: bool = True,
    on_answer: Callable[[], None] = lambda: None,
) -> Run:
    """Sends the users' requests. Any failure is raised, as figures that left it out would flatter the server."""
    answers: list[Answer] = []
    failures: list[BaseException] = []
    stopped = threading.Event()

    def send(request: Request) -> None:
        def on_tokens(count: int) -> None:
            if stopped.is_set():
                raise RequestCancelledError("The benchmark has stopped.")
            if count:
                answer.chunks.append((time.perf_counter(), count))

        answer = Answer(request, time.perf_counter())
        adapter = None if request.adapter is None else adapters[request.adapter]
        answer.reply = target.complete(request, adapter, on_tokens if stream else None)
        if answer.reply.output_tokens != request.output_tokens:
            raise LoraCacheError(
                f"The server gave {answer.reply.output_tokens} tokens of the {request.output_tokens} asked for. "
                "It must honour ignore_eos, and have room for the prompt and the output."
            )
        answers.append(answer)
        on_answer()

    def visit(user: User) -> None:
        try:
            for request in itertools.takewhile(lambda _: not stopped.is_set(), user.requests):
                send(request)
        except Exception as error:
            failures.append(error)
            stopped.set()

    threads = []
    start = time.perf_counter()
    try:
        for user in users:
            if not stopped.wait(start + user.arrival_seconds - time.perf_counter()):
                # The threads are daemons, so that Ctrl-C does not wait for answers.
                threads.append(threading.Thread(target=visit, args=(user,), daemon=True))
                threads[-1].start()
        for thread in threads:
            thread.join()
    finally:
        stopped.set()
    if failures:
        raise failures[0]
    return Run(time.perf_counter() - start, answers)


def warm_up(target: Target, workload: Workload, load: Load, adapters: Sequence[str]) -> None:
    """Opens connections and touches the adapters, with traffic that differs from every measured run's."""
    brief = replace(load, prompt_tokens=2, output_tokens=2, arrivals_per_second=1000.0)
    drive(target, make_users(workload, brief, target.vocab_size, run=-(2**31)), adapters, stream=False)


def summarise(runs: Sequence[Run]) -> Summary:
    answers = [answer for run in runs for answer in run.answers]
    first_token_seconds = [answer.chunks[0][0] - answer.sent_at for answer in answers if answer.chunks]
    # A chunk of several tokens shares its wait among them.
    between_tokens_seconds = [
        (later - earlier) / count
        for answer in answers
        for (earlier, _), (later, count) in itertools.pairwise(answer.chunks)
        for _ in range(count)
    ]
    tiers = [answer.reply.adapter_found_in for answer in answers if answer.reply.adapter_found_in is not None]
    cached = [answer.reply.cached_prompt_tokens for answer in answers if answer.reply.cached_prompt_tokens is not None]
    return Summary(
        requests=len(answers),
        tokens_per_second=median(run.tokens_per_second for run in runs),
        tokens_per_second_by_run=[run.tokens_per_second for run in runs],
        first_token_ms_p50=_percentile_ms(first_token_seconds, 50),
        first_token_ms_p99=_percentile_ms(first_token_seconds, 99),
        between_tokens_ms_p50=_percentile_ms(between_tokens_seconds, 50),
        between_tokens_ms_p99=_percentile_ms(between_tokens_seconds, 99),
        adapter_device_hit_rate=tiers.count(Tier.DEVICE) / len(tiers) if tiers else None,
        prefix_hit_rate=sum(cached) / sum(len(answer.request.prompt) for answer in answers) if cached else None,
    )


def _percentile_ms(seconds: Sequence[float], percent: int) -> float | None:
    return 1000 * float(np.percentile(seconds, percent)) if seconds else None
