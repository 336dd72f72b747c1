"""Memory and device helpers that the kernels, the tiers and the sampler share. Each also works on a CPU."""

import contextlib
import mmap
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_cache.errors import InvalidArgumentError
from lora_cache.units import format_bytes

# The CPU kernels load whole vectors and discard the lanes past a row's end, so a mapping needs this many extra bytes.
_OVERREAD_BYTES = 256

# The page-locked tensors that queued kernels may use, oldest first, each with the event that ends its use.
_in_use: deque[tuple[torch.cuda.Event, Tensor]] = deque()
_in_use_lock = threading.Lock()
_KEPT_WITHOUT_ASKING = 16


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


@contextlib.contextmanager
def staged(values: NDArray[Any], beside: Tensor) -> Iterator[Tensor]:
    """Gives the values in host memory, for kernels that the `with` block queues on the device of `beside` to read."""
    source = torch.from_numpy(values)
    if beside.is_cuda:
        source = source.pin_memory()
    yield source
    if beside.is_cuda:
        _keep_for_the_gpu(source)


def upload(values: NDArray[Any], target: Tensor) -> Tensor:
    """Queues a copy to `target`. It waits neither for the device nor behind the tiers' copies."""
    with staged(values, target) as source:
        _copy(source, target, target.is_cuda)
    return target


class HostResults:
    """Host memory for kernels to write, which the `with` block queues on the device of `beside`.

    Waiting for it later does not wait for work that was queued after the block.
    """

    def __init__(self, shape: Sequence[int], beside: Tensor) -> None:
        self._on_gpu = beside.is_cuda
        self._values = torch.empty(shape, dtype=beside.dtype, pin_memory=self._on_gpu)
        self._done: torch.cuda.Event | None = None

    def __enter__(self) -> Tensor:
        return self._values

    def __exit__(self, *_: object) -> None:
        if self._on_gpu:
            self._done = _keep_for_the_gpu(self._values)

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._values


class Download(HostResults):
    """A copy to the host that is queued now, and not behind the tiers' copies."""

    def __init__(self, source: Tensor) -> None:
        super().__init__(source.shape, source)
        with self as target:
            _copy(source, target, source.is_cuda)


def _copy(source: Tensor, target: Tensor, on_gpu: bool) -> None:
    if on_gpu:
        from lora_cache.cuda_copy import queue_copy  # it imports Triton

        queue_copy(source, target)
    else:
        target.copy_(source)


def _keep_for_the_gpu(page_locked: Tensor) -> torch.cuda.Event:
    """Keeps a tensor until the work queued so far has ended, and returns the event that marks that.

    Torch does not know that a kernel uses it, and would give its memory to the next tensor.
    """
    done: torch.cuda.Event = torch.cuda.current_stream().record_event()
    with _in_use_lock:
        if len(_in_use) >= _KEPT_WITHOUT_ASKING:
            while _in_use and _in_use[0][0].query():
                _in_use.popleft()
        _in_use.append((done, page_locked))
    return done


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
