"""Rank 0's executor: it hands every copy and step to the workers, does its own part, and samples."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kv.transfers import Copy, Transfers
from lora_cache.device import allocate_ram
from lora_cache.executor.local import Executor
from lora_cache.executor.parallel.follower import Order, run_step
from lora_cache.executor.parallel.group import TIMEOUT_SECONDS, group_for
from lora_cache.executor.parallel.workers import Workers
from lora_cache.executor.tiers import Tiers
from lora_cache.kernels.collectives import AllReduce
from lora_cache.memory_plan import MemoryPlan
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.sampling.state import SamplingState
from lora_cache.step.batch import Batch
from lora_cache.step.result import Choice


class Leader(Executor):
    def __init__(self, checkpoints: Sequence[Checkpoint], memory: MemoryPlan) -> None:
        for checkpoint in checkpoints:
            _ = checkpoint.weight_files  # fetched once, and not by every rank
        self._group = group = group_for(0, memory.tensor_parallel, memory.device)
        self._workers = workers = Workers(memory.tensor_parallel, TIMEOUT_SECONDS)
        workers.failure.add_done_callback(lambda _: group.abort())

        def connect() -> AllReduce:
            workers.receive(patiently=True)
            workers.send("connect")
            group.connect(workers.folder)
            return group.all_reduce

        with contextlib.ExitStack() as undo:
            undo.callback(self._end_ranks)
            with workers.explaining():
                workers.send(checkpoints, memory)
                super().__init__(checkpoints, memory, connect=connect)
                undo.callback(self.close)
                workers.receive(patiently=True)
            self._other_hosts = [allocate_ram(memory.host_cache_bytes, file) for file in workers.host_files]
            self.tiers, self.failure = _EveryRanksTiers(self.tiers, workers), workers.failure
            undo.pop_all()

    def close(self) -> None:
        self._workers.kill()
        self._group.abort()  # first, since closing the kernels waits for all that is queued
        super().close()
        self._other_hosts = []
        self._end_ranks()

    def host_views(self, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
        """Those of each rank in turn. The workers' host tiers are memory that they share with this process."""
        hosts = (host.numpy().data for host in (self.tiers.host, *self._other_hosts))
        return [host[offset : offset + size_bytes] for host, (offset, size_bytes) in itertools.product(hosts, extents)]

    def execute(self, model_index: int, batch: Batch, states: Sequence[SamplingState]) -> list[Choice | None]:
        with self._workers.explaining():
            self._workers.send(Order.STEP, model_index, batch)
            choices = self._sample(run_step(self, self._group, model_index, batch), states)
            self._group.check()
        return choices

    def _end_ranks(self) -> None:
        self._workers.kill()
        self._group.abort()
        self._group.close()
        self._workers.close()


@dataclass
class _Progress:
    copy: Copy
    ranks_left: int


class _EveryRanksTiers:
    """A copy has finished when it has on every rank."""

    def __init__(self, own: Tiers, workers: Workers) -> None:
        self.device, self.host = own.device, own.host
        self._own, self._workers = own, workers
        self._in_flight: dict[int, _Progress] = {}  # by the copy's id, which is also its number for the workers

    def start(self, transfers: Transfers) -> None:
        if transfers.moves or transfers.copies:
            ranks = 1 + len(self._workers.host_files)
            self._in_flight |= {id(copy): _Progress(copy, ranks) for copy in transfers.copies}
            with self._workers.explaining():
                self._workers.send(Order.TRANSFER, transfers, list(map(id, transfers.copies)))
            self._own.start(transfers)

    def finished_copies(self) -> list[Copy]:
        """Waits for the workers' answers, and not for their copies."""
        if not self._in_flight:
            return []
        with self._workers.explaining():
            self._workers.send(Order.REPORT)
            reports = self._workers.receive()
        own = map(id, self._own.finished_copies())
        finished = []
        for number in itertools.chain(own, *reports):
            progress = self._in_flight[number]
            progress.ranks_left -= 1
            if not progress.ranks_left:
                finished.append(self._in_flight.pop(number).copy)
        return finished

    def close(self) -> None:
        self._own.close()
