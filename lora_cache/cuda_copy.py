"""Copies a step's tables and tokens between the host and a GPU, with a kernel in place of a copy engine.

Streams share a GPU's few copy engines, so a small copy could wait behind an adapter's load or a long save of KV. A
kernel reaches page-locked host memory directly, and waits only for its own stream.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_WORDS = tl.constexpr(1024)
_compiled: dict[int, Any] = {}  # by GPU; launching one of these skips Triton's search for the right specialisation


@triton.jit(do_not_specialize=["source", "target", "count"])
def copy_words(source, target, count):
    offsets = tl.program_id(0) * _BLOCK_WORDS + tl.arange(0, _BLOCK_WORDS)
    inside = offsets < count
    tl.store(target + offsets, tl.load(source + offsets, mask=inside), mask=inside)


def queue_copy(source: Tensor, target: Tensor) -> None:
    """Both tensors must be contiguous, with values of four or eight bytes. One compiled kernel serves them all."""
    assert source.nbytes == target.nbytes and source.is_contiguous() and target.is_contiguous()
    if count := source.nbytes // 4:
        grid, gpu = (-(-count // _BLOCK_WORDS.value), 1, 1), torch.cuda.current_device()
        arguments = source.view(torch.int32), target.view(torch.int32), count
        if compiled := _compiled.get(gpu):
            compiled[grid](*arguments)
        else:
            _compiled[gpu] = copy_words[grid](*arguments, enable_fp_fusion=True)
