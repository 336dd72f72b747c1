"""Tensors that say they are on a GPU. An operation on them is queued on the current stream, and runs on the CPU."""

import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.emulation import memory
from tests.support.emulation.gpus import GPUS, Fault
from tests.support.emulation.streams import current_stream, machine, thread

aten = torch.ops.aten
_TAKE_HOST_INDEXES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _Block:
    """A device allocation, which its tensors keep alive and queued work does not.

    Torch may reuse a freed block for later work on the stream that it was allocated on. So it counts as freed from that
    point of that stream, and work on other streams or in graphs that then uses it is a fault.
    """

    def __init__(self, size_bytes, gpu):
        if memory.allocated_bytes(gpu) + size_bytes > GPUS[gpu].total_memory:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.allocation = allocation = memory.allocate(size_bytes, gpu)
        weakref.finalize(self, memory.allocations.pop, allocation.start)
        free = current_stream(gpu), lambda: setattr(allocation, "freed", True)
        self.free = weakref.finalize(self, machine.frees.append, free)
        if thread.capture:
            thread.capture.pool_tensors.append(self)


class GpuTensor(torch.Tensor):
    """Torch's C++ takes it for a CPU tensor. `contents` is its memory, whatever the queued work has yet to write."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    @staticmethod
    def __new__(cls, contents, block):
        with torch.inference_mode(False):
            self = cls._make_wrapper_subclass(
                cls, contents.shape, contents.stride(), contents.storage_offset(), dtype=contents.dtype
            )
        self.contents, self.block = contents, block
        return self

    @property
    def device(self):
        return torch.device("cuda", self.block.allocation.gpu)

    def __repr__(self):
        return f"GpuTensor({list(self.shape)}, {self.dtype}, {self.device})"

    def data_ptr(self):
        return self.contents.data_ptr()

    def cpu(self):
        return self.to("cpu")

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        self.block.free.detach()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if operation.is_view or operation is aten._unsafe_view.default:
            views = operation(args[0].contents, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: cls(view, args[0].block), views)
        if operation is aten.copy_.default:
            return _copy(*args, **kwargs)
        if torch.Tag.inplace_view in operation.tags:
            raise NotImplementedError(f"the emulation cannot change a tensor's shape in place, as {operation} does")
        return _queue_operation(operation, args, kwargs)


def empty_on_gpu(like, gpu):
    block = _Block(like.nbytes, gpu)
    return GpuTensor(_shaped(block.allocation.bytes, like), block)


def empty_pinned(like):
    allocation = memory.allocate(like.nbytes, None)
    held_by_the_tensor = allocation.bytes[:]
    weakref.finalize(held_by_the_tensor, memory.allocations.pop, allocation.start)
    return _shaped(held_by_the_tensor, like)


def _shaped(array, like):
    with torch.inference_mode(False):
        dense = torch.empty_like(_meta(like))
        values = torch.frombuffer(array, dtype=like.dtype) if len(array) else torch.empty(0, dtype=like.dtype)
        return values.as_strided(dense.shape, dense.stride())


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def is_pinned(tensor):
    return not tensor.is_cuda and memory.allocation_at(tensor.data_ptr()) is not None


def queue(gpu, action, *tensors):
    """Queues an action on the tensors' memory, which must still be allocated when it runs."""
    held = [each.block.allocation if each.is_cuda else memory.allocation_at(each.data_ptr()) for each in tensors]
    contents = [each.contents if each.is_cuda else each for each in tensors]

    def run():
        for allocation in filter(None, held):
            allocation.require_live()
        action(*contents)

    machine.queue(current_stream(gpu), run)


def _copy(target, source, non_blocking=False):
    """Only page-locked host memory is copied in the background. CUDA stages a pageable source before it returns."""
    torch.broadcast_shapes(target.shape, source.shape)
    gpu, host = (target.device.index, source) if target.is_cuda else (source.device.index, target)
    pageable = not host.is_cuda and host.numel() > 0 and not is_pinned(host)
    if pageable and thread.capture:
        raise Fault("a graph captures a copy of pageable memory")
    if not host.is_cuda:
        machine.engine_copies.append(current_stream(gpu))
    queue(gpu, torch.Tensor.copy_, target, source.clone() if pageable and host is source else source)
    if not host.is_cuda and host.numel() and (not non_blocking or (pageable and host is target)):
        current_stream(gpu).synchronize()
    return target


def _queue_operation(operation, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    devices = {each.device for each in tensors if each.is_cuda or each.ndim}
    gpu = next(each.device.index for each in tensors if each.is_cuda)
    if len(devices) > 1:
        if operation.overloadpacket not in _TAKE_HOST_INDEXES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {devices}")
        current_stream(gpu).synchronize()  # torch uploads the indexes with a blocking copy

    # Nothing below holds a GpuTensor, so that one which the program drops is freed.
    inputs = [each for each in tensors if each.is_cuda]
    plain_args, plain_kwargs = tree_map_only(
        torch.Tensor, lambda each: each.contents if each.is_cuda else each.clone(), (args, kwargs)
    )
    try:
        results = _empty_results(operation, args, kwargs, gpu)
    except (RuntimeError, NotImplementedError):
        # The result or its shape depends on the values, so torch waits for them. Bad arguments raise again here.
        current_stream(gpu).synchronize()
        computed = operation(*plain_args, **plain_kwargs)
        if operation._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, lambda each: filled(empty_on_gpu(each, gpu), each), computed)

    outputs = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]

    def run(*contents):
        values = [each for each in tree_leaves(operation(*plain_args, **plain_kwargs)) if torch.is_tensor(each)]
        for output, value in zip(contents[len(contents) - len(values) :], values, strict=True):
            if output is not value:
                output.copy_(value)

    if "empty" not in operation.__name__:
        queue(gpu, run, *inputs, *outputs)
    return results


def _empty_results(operation, args, kwargs, gpu):
    """The tensors that the operation will write. Running it on meta tensors gives their shapes."""
    given = {}

    def stand_in(tensor):
        given[meta := _meta(tensor)] = tensor
        return meta

    args, kwargs = tree_map_only(torch.Tensor, stand_in, (args, kwargs))
    results = operation(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    if any(meta.shape != tensor.shape for meta, tensor in given.items()):
        raise Fault(f"{operation} resizes its output")
    return tree_map_only(torch.Tensor, lambda meta: given[meta] if meta in given else empty_on_gpu(meta, gpu), results)


def filled(tensor, values):
    """Queues the writing of values that a kernel would have made."""
    queue(tensor.device.index, lambda contents: contents.copy_(values), tensor)
    return tensor
