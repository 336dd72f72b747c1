"""Rank 0's executor: it hands every copy and step to the workers, does its own part, and samples."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from kv.transfers import Copy, Transfers
from lora_cache.device import allocate_ram
from lora_cache.executor.interface import Tiers
from lora_cache.executor.local import LocalExecutor
from lora_cache.executor.parallel.group import TIMEOUT_SECONDS, Group, group_for
from lora_cache.executor.parallel.rank import Command, run_step
from lora_cache.executor.parallel.workers import Workers
from lora_cache.executor.step import LaunchedStep
from lora_cache.executor.tiers import views_of
from lora_cache.kernels.collectives import AllReduce
from lora_cache.memory_plan import MemoryPlan
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.sampling.state import NO_MASKS, Masks, SamplingState
from lora_cache.step.batch import Batch
from lora_cache.step.plan import StepPlan
from lora_cache.step.result import StepResult


class Leader:
    def __init__(self, checkpoints: Sequence[Checkpoint], memory: MemoryPlan) -> None:
        for checkpoint in checkpoints:
            _ = checkpoint.weight_files  # fetched once, and not by every rank
        self._group = group = group_for(0, memory.tensor_parallel, memory.device)
        self._workers = workers = Workers(memory.tensor_parallel, TIMEOUT_SECONDS)
        self._last_step: LaunchedStep | None = None
        self.failure = workers.failure
        workers.failure.add_done_callback(lambda _: group.abort())

        def connect() -> AllReduce:
            workers.receive(without_timeout=True)
            workers.send("connect")
            group.connect(workers.folder)
            return group.all_reduce

        with contextlib.ExitStack() as undo:
            # These run from the last to the first. Closing the kernels waits for all that is queued, so the
            # collectives must be aborted before that.
            undo.callback(workers.close)
            undo.callback(group.close)
            undo.callback(self._abort)
            with workers.explaining():
                workers.send(checkpoints, memory)
                self.local = LocalExecutor(checkpoints, memory, connect=connect)
                undo.callback(self.local.close)
                undo.callback(self._abort)
                workers.receive(without_timeout=True)
            self.tiers = _EveryRanksTiers(self.local.tiers, workers, memory.host_cache_bytes)
            self.overlaps = self.local.overlaps
            self._undo = undo.pop_all()

    def close(self) -> None:
        del self.tiers, self._last_step  # they hold memory that closing rank 0's executor gives back
        self._undo.close()

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        return self.local.on_device()

    def launch(self, plan: StepPlan) -> "_EveryRanksStep":
        self._last_step = LaunchedStep(plan, self._last_step, self._forward, self.local.samplers[plan.model.index])
        return _EveryRanksStep(self._last_step, self._workers, self._group)

    def _forward(self, model_index: int, batch: Batch, last_tokens: Tensor | None) -> Tensor:
        with self._workers.explaining():
            self._workers.send(Command.STEP, model_index, batch, None if last_tokens is None else len(last_tokens))
            return run_step(self.local, self._group, model_index, batch, last_tokens)

    def _abort(self) -> None:
        self._workers.kill()
        self._group.abort()


@dataclass
class _EveryRanksStep:
    """A step's result counts only if no rank has failed, since an aborted collective leaves wrong sums."""

    own: LaunchedStep
    workers: Workers
    group: Group

    def sample(self, states: Mapping[int, SamplingState], masks: Masks = NO_MASKS) -> None:
        with self.workers.explaining():
            self.own.sample(states, masks)

    def result(self) -> StepResult:
        with self.workers.explaining():
            result = self.own.result()
            self.group.check()
        return result


@dataclass
class _Progress:
    copy: Copy
    ranks_left: int


class _EveryRanksTiers:
    """A copy has finished when it has on every rank. The workers share their host tiers' memory with this process."""

    def __init__(self, own: Tiers, workers: Workers, host_bytes: int) -> None:
        self._own, self._workers = own, workers
        self._other_hosts = [allocate_ram(host_bytes, file) for file in workers.host_files]
        self._in_flight: dict[int, _Progress] = {}  # by the copy's id, which is also its number for the workers

    def start(self, transfers: Transfers) -> None:
        if transfers.moves or transfers.copies:
            self._in_flight |= {id(copy): _Progress(copy, 1 + len(self._other_hosts)) for copy in transfers.copies}
            with self._workers.explaining():
                self._workers.send(Command.TRANSFER, transfers, list(map(id, transfers.copies)))
            self._own.start(transfers)

    def finished_copies(self) -> list[Copy]:
        """It waits for the workers' answers, but not for their copies."""
        if not self._in_flight:
            return []
        with self._workers.explaining():
            self._workers.send(Command.REPORT)
            reports = self._workers.receive()
        finished = []
        for number in itertools.chain(map(id, self._own.finished_copies()), *reports):
            progress = self._in_flight[number]
            progress.ranks_left -= 1
            if not progress.ranks_left:
                finished.append(self._in_flight.pop(number).copy)
        return finished

    def host_views(self, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
        extents = list(extents)
        return self._own.host_views(extents) + [view for host in self._other_hosts for view in views_of(host, extents)]

    def close(self) -> None:
        self._own.close()
