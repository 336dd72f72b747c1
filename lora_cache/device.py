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

# The CPU kernels load whole vectors and discard the lanes past a row's end, so the mapping must go on that far.
_OVERREAD_BYTES = 256


def allocate_ram(size_bytes: int, shared_file: int | None = None) -> Tensor:
    """Page-aligned bytes, on huge pages where there are any: rank rows lie far apart, and each would miss the TLB.

    Processes that give descriptors of one file get the same bytes.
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
    """Each thread starts on GPU 0, where Triton would launch and where pinning memory would open a context."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def upload(values: NDArray[Any], target: Tensor) -> Tensor:
    """Queues a copy and never waits. Torch keeps the page-locked twin from reuse until the copy is over."""
    source = torch.from_numpy(values)
    return target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


@contextlib.contextmanager
def explain_out_of_memory(device: torch.device, purpose: str, size_bytes: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The driver, cuBLAS and Triton report it in words; only torch's allocator has a class for it.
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
