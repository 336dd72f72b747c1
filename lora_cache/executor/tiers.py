"""The two tiers for a model on the CPU, and the copies between them."""

import ctypes
from collections.abc import Iterable, Sequence

from torch import Tensor

from kv.transfers import Copy, Run, Transfers
from lora_cache.device import allocate_ram


def views_of(host: Tensor, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
    data = host.numpy().data
    return [data[offset : offset + size_bytes] for offset, size_bytes in extents]


class RamTiers:
    """Both tiers in RAM, for a model on the CPU. A copy is over as soon as it has started."""

    def __init__(self, device_bytes: int, host_bytes: int, host_file: int | None = None) -> None:
        self.device = allocate_ram(device_bytes)
        self.host = allocate_ram(host_bytes, host_file)
        self._finished: list[Copy] = []

    def start(self, transfers: Transfers) -> None:
        _move(self.device, self.device, transfers.moves)
        for copy in transfers.copies:
            source, target = (self.host, self.device) if copy.to_device else (self.device, self.host)
            _move(source, target, copy.runs)
            self._finished.append(copy)

    def finished_copies(self) -> list[Copy]:
        finished, self._finished = self._finished, []
        return finished

    def host_views(self, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
        return views_of(self.host, extents)

    def close(self) -> None:
        """No copy is ever in flight."""


def _move(source: Tensor, target: Tensor, runs: Sequence[Run]) -> None:
    for run in runs:
        ctypes.memmove(target.data_ptr() + run.target, source.data_ptr() + run.source, run.size_bytes)
