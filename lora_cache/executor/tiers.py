"""The memory behind the two tiers, and the copies between them."""

import ctypes
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from kv.transfers import Copy, Run, Transfers
from lora_cache.device import allocate_ram


class Tiers(Protocol):
    device: Tensor
    host: Tensor

    def start(self, transfers: Transfers) -> None: ...

    def finished_copies(self) -> list[Copy]: ...

    def close(self) -> None: ...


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
        """Those that ended since the last call. Never waits."""
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        """Waits for copies in flight, so that the memory can go."""


def _move(source: Tensor, target: Tensor, runs: Sequence[Run]) -> None:
    for run in runs:
        ctypes.memmove(target.data_ptr() + run.target, source.data_ptr() + run.source, run.size_bytes)
