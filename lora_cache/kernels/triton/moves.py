"""Moves within the arena, many to a launch."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from sortedcontainers import SortedList
from torch import Tensor

from kv.transfers import Run
from lora_cache.device import upload
from lora_cache.kernels.triton.language import aligned, inline, loop

SCRATCH_BYTES = 16 << 20
_BLOCK_BYTES = tl.constexpr(8192)
_VECTOR_BYTES = tl.constexpr(16)
_MAX_PROGRAMS_PER_RUN = 256
_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns unless it is told


@triton.jit(do_not_specialize_on_alignment=["runs"])
def copy_runs(source, target, runs):
    """Copies each of runs[:, (source offset, target offset, bytes)], on a grid of [run, share of its blocks]."""
    run = runs + tl.program_id(0) * 3
    source_offset, target_offset, size = tl.load(run), tl.load(run + 1), tl.load(run + 2).to(tl.int32)
    if (source_offset | target_offset | size) % _VECTOR_BYTES == 0:
        _copy(source, target, source_offset, target_offset, size, _VECTOR_BYTES, _BLOCK_BYTES)
    else:
        _copy(source, target, source_offset, target_offset, size, 1, _BLOCK_BYTES // 8)


@inline
def _copy(source, target, source_offset, target_offset, size, alignment: tl.constexpr, block: tl.constexpr):
    source += aligned(source_offset, alignment)
    target += aligned(target_offset, alignment)
    for first in loop(tl.program_id(1) * block, size, tl.num_programs(1) * block):
        offsets = first + tl.arange(0, block)
        inside = offsets < aligned(size, alignment)
        tl.store(target + offsets, tl.load(source + offsets, mask=inside), mask=inside)


class Mover:
    """Gives the result of making the moves one by one, in order.

    Programs run in no order, so a *wave* of moves is first gathered into scratch memory and then scattered. A move may
    then overlap itself, or the source of an earlier one, as when entries slide together.
    """

    def __init__(self, arena: Tensor, scratch_bytes: int = SCRATCH_BYTES) -> None:
        self._arena = arena
        self._scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=arena.device)
        self._launch([Run(0, 0, 0)])  # compiles the kernel

    def move(self, moves: Sequence[Run]) -> None:
        """Queues them on the current stream of the current device."""
        for wave in _waves(moves, len(self._scratch)):
            self._launch(wave)

    def _launch(self, wave: list[Run]) -> None:
        sources, targets, sizes = np.array(wave, np.int64).T
        places = sizes.cumsum() - sizes
        runs = np.stack([np.column_stack([sources, places, sizes]), np.column_stack([places, targets, sizes])])
        gathers, scatters = upload(runs, self._arena.new_empty(runs.shape, dtype=torch.int64))
        grid = len(wave), min(int(sizes.max()) // _BLOCK_BYTES.value + 1, _MAX_PROGRAMS_PER_RUN)
        copy_runs[grid](self._arena, self._scratch, gathers, **_OPTIONS)
        copy_runs[grid](self._scratch, self._arena, scatters, **_OPTIONS)


def _waves(moves: Sequence[Run], scratch_bytes: int) -> Iterator[list[Run]]:
    """A wave ends when the scratch memory is full, or before a move that touches bytes which the wave writes."""
    wave: list[Run] = []
    written = SortedList()  # disjoint (start, end) pairs
    used_bytes = 0

    def touches(start: int, size_bytes: int) -> bool:
        index = written.bisect_left((start + size_bytes,))
        return bool(index and written[index - 1][1] > start)

    for run in _cut(moves, scratch_bytes):
        size = run.size_bytes
        if used_bytes + size > scratch_bytes or touches(run.source, size) or touches(run.target, size):
            yield wave
            wave, used_bytes = [], 0
            written.clear()
        wave.append(run)
        written.add((run.target, run.target + size))
        used_bytes += size
    if wave:
        yield wave


def _cut(moves: Sequence[Run], most_bytes: int) -> Iterator[Run]:
    """A move upwards goes from its end, as in memmove."""
    for source, target, size_bytes in moves:
        starts = range(0, size_bytes, most_bytes)
        for start in reversed(starts) if target > source else starts:
            yield Run(source + start, target + start, min(most_bytes, size_bytes - start))
