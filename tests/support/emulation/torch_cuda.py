"""Makes torch offer the stand-in GPUs. A part of `torch.cuda` that is not replaced here raises, as on any CPU build."""

import functools
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors

from tests.support.emulation import memory, streams
from tests.support.emulation.gpus import GPUS
from tests.support.emulation.streams import gpu_index, machine, thread
from tests.support.emulation.tensors import empty_on_gpu, empty_pinned, filled, is_pinned

_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "randperm", "eye")
_FACTORIES_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like")
_cpu_to = torch.Tensor.to


def install():
    _device_constructors()  # torch notes its own factories once, for `with torch.device("meta")` in transformers
    for name, replacement in _CUDA.items():
        assert hasattr(torch.cuda, name), name
        setattr(torch.cuda, name, replacement)
    for name in _FACTORIES + _FACTORIES_LIKE:
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in ("tensor", "as_tensor"):
        setattr(torch, name, _uploading(getattr(torch, name)))
    torch.Tensor.to = _to
    torch.Tensor.cuda = lambda self, device=None, **options: self.to(f"cuda:{gpu_index(device)}", **options)
    torch.Tensor.pin_memory = lambda self: self if is_pinned(self) else empty_pinned(self).copy_(self)
    torch.Tensor.is_pinned = is_pinned


def _is_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


def _factory(make):
    @functools.wraps(make)
    def factory(*args, device=None, pin_memory=False, **options):
        if make.__name__ in _FACTORIES_LIKE and args[0].is_cuda and device is not None:
            args = torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:]
        if not (_is_gpu(device) or pin_memory):
            return make(*args, device=device, **options)
        is_empty = make.__name__.startswith("empty")
        values = make(*args, device="meta" if is_empty else "cpu", **options)
        if pin_memory:
            return empty_pinned(values) if is_empty else values.pin_memory()
        tensor = empty_on_gpu(values, gpu_index(device))
        return tensor if is_empty else filled(tensor, values)

    return factory


def _uploading(make):
    @functools.wraps(make)
    def factory(*args, device=None, pin_memory=False, **options):
        if _is_gpu(device):
            return make(*args, **options).to(device)
        tensor = make(*args, device=device, **options)
        return tensor.pin_memory() if pin_memory else tensor

    return factory


def _to(self, *args, copy=False, **options):
    given = [each for arg in args for each in ((arg.device, arg.dtype) if torch.is_tensor(arg) else (arg,))]
    device = options.get("device") or next((each for each in given if isinstance(each, str | torch.device)), None)
    if device is None or not (self.is_cuda or _is_gpu(device)):
        return _cpu_to(self, *args, copy=copy, **options)
    dtype = options.get("dtype") or next((each for each in given if isinstance(each, torch.dtype)), self.dtype)
    non_blocking = options.get("non_blocking") or any(each is True for each in given)
    like = torch.empty_strided(self.shape, self.stride(), dtype=dtype, device="meta")
    if not _is_gpu(device):
        target = empty_pinned(like) if non_blocking else torch.empty_like(like, device="cpu")
    elif self.is_cuda and self.device.index == gpu_index(device):
        return _cpu_to(self, dtype, copy=copy)
    else:
        target = empty_on_gpu(like, gpu_index(device))
    return target.copy_(self, non_blocking)


def _register_host_memory(address, size_bytes, flags):
    memory.lock_pages(address, size_bytes)
    return 0


def _unregister_host_memory(address):
    memory.allocations.pop(address).freed = True
    return 0


def _allocated_bytes(device=None):
    return memory.allocated_bytes(gpu_index(device))


def _properties(device=None):
    return GPUS[gpu_index(device)]


def _free_and_total_bytes(device=None):
    return _properties(device).total_memory - _allocated_bytes(device), _properties(device).total_memory


runtime = SimpleNamespace(
    cudaHostRegister=_register_host_memory,
    cudaHostUnregister=_unregister_host_memory,
    cudaGetErrorString=lambda status: f"CUDA error {status}",
    cudaError=SimpleNamespace(success=0),
)
_CUDA = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "device_count": lambda: len(GPUS),
    "current_device": gpu_index,
    "set_device": lambda device: setattr(thread, "gpu", gpu_index(device)),
    "device": streams.on_gpu,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "get_device_capability": lambda device=None: (_properties(device).major, _properties(device).minor),
    "mem_get_info": _free_and_total_bytes,
    "memory_allocated": _allocated_bytes,
    "memory_reserved": _allocated_bytes,
    "empty_cache": lambda: None,
    "cudart": lambda: runtime,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.on_stream,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "synchronize": streams.synchronize,
    "set_sync_debug_mode": lambda mode: setattr(machine, "forbids_waits", mode in ("error", 2)),
    "_sleep": lambda cycles: None,
    "CUDAGraph": streams.CUDAGraph,
    "graph": streams.capturing,
    "graph_pool_handle": object,
    "is_current_stream_capturing": lambda: streams.current_stream().capture is not None,
}
