"""Memory and device helpers that the kernels, the tiers and the sampler share. Each also works on a CPU."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_cache.errors import InvalidArgumentError
from lora_cache.units import format_bytes

# The CPU kernels load whole vectors and discard the lanes past a row's end, so a mapping needs this many extra bytes.
_OVERREAD_BYTES = 256


def allocate_ram(size_bytes: int, shared_file: int | None = None) -> Tensor:
    """Allocates page-aligned bytes, on huge pages if the system has them.

    An adapter's rank rows lie far apart, so with small pages each one would miss the TLB. Processes that pass
    descriptors of the same `shared_file` share the bytes.
    """
    if shared_file is None:
        mapping = mmap.mmap(-1, size_bytes + _OVERREAD_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    else:
        os.ftruncate(shared_file, size_bytes + _OVERREAD_BYTES)
        mapping = mmap.mmap(shared_file, 0)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)[:size_bytes]


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` the thread's current GPU.

    A new thread starts on GPU 0, so Triton kernels would launch there, and pinning memory would open a CUDA context
    there.
    """
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def upload(values: NDArray[Any], target: Tensor) -> Tensor:
    """Queues a copy to `target` without waiting.

    Torch does not reuse the page-locked staging buffer until the copy has ended.
    """
    source = torch.from_numpy(values)
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


class Download:
    """A copy to the host that is queued now. Waiting for it later does not wait for work that was queued after it."""

    def __init__(self, source: Tensor) -> None:
        self._values = source.to("cpu", non_blocking=True)  # torch gives such a copy a page-locked target
        self._done = torch.cuda.current_stream().record_event() if source.is_cuda else None

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._values


@contextlib.contextmanager
def explain_out_of_memory(device: torch.device, purpose: str, size_bytes: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only torch's allocator has an exception class for this. The driver, cuBLAS and Triton say it in the message.
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
        raise InvalidArgumentError(
            f"{device} has no room for {purpose} ({format_bytes(size_bytes)}): {_usage(device)}. "
            "Lower --device-memory or --device-cache, or stop what else uses the GPU."
        ) from error


def _usage(device: torch.device) -> str:
    try:
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError:
        return "it is too full to open a CUDA context"
    held = torch.cuda.memory_reserved(device)
    return f"{format_bytes(free)} of {format_bytes(total)} is free, and this process holds {format_bytes(held)}"
