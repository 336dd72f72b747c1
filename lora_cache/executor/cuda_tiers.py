"""The two tiers for a model on a GPU, and the copies between them."""

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from kv.transfers import Copy, Transfers
from lora_cache.device import allocate_ram, explain_out_of_memory, on_device
from lora_cache.errors import InvalidArgumentError
from lora_cache.executor.tiers import views_of
from lora_cache.kernels.triton.moves import SCRATCH_BYTES, Mover
from lora_cache.units import format_bytes


class CudaTiers:
    """Moves run on the steps' stream. Copies run beside it, on a stream for each direction, and no step waits."""

    def __init__(self, device_bytes: int, host_bytes: int, device: torch.device, host_file: int | None = None) -> None:
        with explain_out_of_memory(device, "the device tier", device_bytes + SCRATCH_BYTES), on_device(device):
            self.device = torch.empty(device_bytes, dtype=torch.uint8, device=device)
            self._mover = Mover(self.device)
            self._streams = {to_device: torch.cuda.Stream() for to_device in (True, False)}
            self.host = allocate_ram(host_bytes, host_file)
            _lock_pages(self.host)
        self._in_flight: dict[bool, deque[tuple[Copy, torch.cuda.Event]]] = {True: deque(), False: deque()}
        self._release = weakref.finalize(self, _release, self.device, self.host)
        self._release.atexit = False  # CUDA may have shut down by then

    def start(self, transfers: Transfers) -> None:
        if not (transfers.moves or transfers.copies):
            return
        with on_device(self.device.device):
            self._mover.move(transfers.moves)
            # A launched step may still use these bytes, so the copies wait for it on the device.
            launched = torch.cuda.current_stream().record_event()
            for copy in transfers.copies:
                source, target = (self.host, self.device) if copy.to_device else (self.device, self.host)
                stream = self._streams[copy.to_device]
                stream.wait_event(launched)
                with torch.cuda.stream(stream):
                    for from_byte, to_byte, size in copy.runs:
                        target[to_byte : to_byte + size].copy_(source[from_byte : from_byte + size], non_blocking=True)
                self._in_flight[copy.to_device].append((copy, stream.record_event()))

    def finished_copies(self) -> list[Copy]:
        """Those that ended since the last call. Never waits. A failed copy spoils the whole context, so it raises."""
        finished = []
        for queue in self._in_flight.values():
            while queue and queue[0][1].query():
                finished.append(queue.popleft()[0])
        return finished

    def host_views(self, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
        return views_of(self.host, extents)

    def close(self) -> None:
        """Waits for copies in flight, so that the memory can go."""
        self._release()


def _lock_pages(host: Tensor) -> None:
    """In place, since torch's own page-locked allocations round up to a power of two."""
    runtime = torch.cuda.cudart()
    whole_pages = len(host) + -len(host) % mmap.PAGESIZE
    if len(host) and (status := runtime.cudaHostRegister(host.data_ptr(), whole_pages, 0)) != runtime.cudaError.success:
        # CUDA keeps the error for the next launch to report, which would be the caller's second attempt.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        raise InvalidArgumentError(
            f"the host tier ({format_bytes(len(host))}) cannot be page-locked: "
            f"{runtime.cudaGetErrorString(status)}. Lower --host-cache."
        )


def _release(device: Tensor, host: Tensor) -> None:
    with on_device(device.device):
        torch.cuda.synchronize()
        if len(host):
            torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
