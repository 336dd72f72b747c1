"""SGMV (segmented gather matrix-vector multiplication) applies each tile's own adapter to its rows.

An adapter is read where it lies in the arena, and is never padded to a common rank.
"""

from lora_cache.adapters.layout import MODULE_COLUMNS, RANK, ROW_OFFSET
from lora_cache.kernels.cpu.primitives import Pointer, address_of, floats, integers, kernel, stored
from lora_cache.kernels.cpu.records import LOOK_UP, Record
from lora_cache.kernels.cpu.tiles import (
    DOT_COLUMNS,
    DOT_ROWS,
    STRIP_COLUMNS,
    TILE_ROWS,
    WIDE,
    WIDE_ROWS,
    dot_gathered,
    multiply_gathered,
)
from lora_cache.kernels.cpu.vectors import LANES
from lora_cache.step.batch import FIRST_PIECE, FIRST_ROW, LAYOUT, ROW_COUNT, SEGMENT_COLUMNS

LORA_TILE_ROWS = 24
LINE_BYTES = 64
_RANK_CHUNK = 64
SGMV_SCRATCH_BYTES = 4 * LORA_TILE_ROWS * _RANK_CHUNK


@kernel
def multiply_strips(
    rows: int, depth: int, columns: int, x: Pointer, x_stride: int, base: Pointer, offsets: Pointer,
    y: Pointer, y_stride: int, accumulate: bool, ahead: int,
) -> None:  # fmt: skip
    """Runs `multiply_gathered` over any number of columns. It reads and writes up to the end of the last strip."""
    column = 0
    while column < columns:
        width = WIDE if rows <= WIDE_ROWS and column + WIDE * STRIP_COLUMNS <= columns else 1
        multiply_gathered(
            rows, width, depth, x, x_stride, base + column, offsets, y + column, y_stride, accumulate, ahead
        )
        column += width * STRIP_COLUMNS


@kernel
def _shrink(
    rows: int, rank: int, depth: int, x: Pointer, x_stride: int, a: Pointer, pieces: Pointer, shrunk: Pointer
) -> None:  # fmt: skip
    """shrunk[:rows, :rank] = x[:rows] @ A.T"""
    whole = depth // LANES * LANES
    for j in range(0, rank, DOT_COLUMNS):
        row = 0
        while row < rows:
            count = DOT_ROWS if row + DOT_ROWS <= rows else 1
            target = shrunk + (row * _RANK_CHUNK + j)
            dot_gathered(count, whole, x + row * x_stride, x_stride, a, pieces + j, rank - 1 - j, target, _RANK_CHUNK)
            row += count
    for k in range(whole, depth):
        for row in range(rows):
            for j in range(rank):
                shrunk[row * _RANK_CHUNK + j] += x[row * x_stride + k] * stored(address_of(a) + pieces[j], a)[k]


@kernel
def apply_adapter(phase: Record, step: Record, tile: Pointer, arena: Pointer, shrunk: Pointer) -> None:
    """Computes delta[tile's rows] = scale * B A x, for each stacked module that the tile's adapter targets."""
    linear, first_row, rows = phase.linear, tile[FIRST_ROW], tile[ROW_COUNT]
    layout = integers(step.layouts) + 2 * tile[LAYOUT]
    x = floats(phase.source.address) + first_row * phase.source.stride
    delta = floats(phase.delta.address) + first_row * phase.delta.stride
    # The modules go from left to right, so that each overwrites what its neighbour's last strip wrote past its end.
    for index in range(linear.modules):
        target, width = linear.first_target + index, integers(linear.widths)[index]
        module = integers(layout[0]) + target * MODULE_COLUMNS
        a, scale = arena + module[ROW_OFFSET], floats(layout[1])[target]
        for first in range(0, module[RANK], _RANK_CHUNK):
            rank = min(_RANK_CHUNK, module[RANK] - first)
            pieces = integers(step.piece_offsets) + (tile[FIRST_PIECE] + first)
            if phase.kind == LOOK_UP:
                for row in range(rows):
                    token = integers(step.token_ids)[first_row + row]
                    for j in range(rank):
                        shrunk[row * _RANK_CHUNK + j] = stored(address_of(a) + pieces[j], a)[token]
            else:
                _shrink(rows, rank, linear.inputs, x, phase.source.stride, a, pieces, shrunk)
            for value in range(rows * _RANK_CHUNK):
                shrunk[value] *= scale
            for row in range(0, rows, TILE_ROWS):
                multiply_strips(
                    min(TILE_ROWS, rows - row), rank, width, shrunk + row * _RANK_CHUNK, _RANK_CHUNK,
                    a + linear.inputs, pieces, delta + row * phase.delta.stride, phase.delta.stride, first > 0, 0,
                )  # fmt: skip
        delta = delta + width


@kernel
def list_lines(lines: Pointer, count: int, limit: int, start: int, end: int) -> int:
    """Appends the cache lines from address `start` to `end`, up to `limit` lines in all. Returns the new count."""
    start -= start % LINE_BYTES
    added = min(limit - count, (end - start + LINE_BYTES - 1) // LINE_BYTES)
    for line in range(added):
        lines[count + line] = start + line * LINE_BYTES
    return count + added


@kernel
def list_adapter_lines(
    phase: Record, step: Record, rows: Record, arena: Pointer, start: int, end: int, unit: int,
    lines: Pointer, count: int, limit: int,
) -> int:  # fmt: skip
    """Appends the cache lines that `apply_adapter` will read for the tiles from start / unit to end / unit.

    A fraction of a tile stands for that fraction of its adapter's rank rows.
    """
    linear = phase.linear
    for tile_index in range(start // unit, min(rows.tile_count, (end + unit - 1) // unit)):
        tile = integers(rows.tiles) + tile_index * SEGMENT_COLUMNS
        low, high = max(0, start - tile_index * unit), min(unit, end - tile_index * unit)
        modules = integers(integers(step.layouts)[2 * tile[LAYOUT]]) + linear.first_target * MODULE_COLUMNS
        pieces = integers(step.piece_offsets) + tile[FIRST_PIECE]
        for index in range(linear.modules):
            module = modules + index * MODULE_COLUMNS
            first = arena + module[ROW_OFFSET]
            last = first + (linear.inputs + integers(linear.widths)[index])
            for j in range(module[RANK] * low // unit, module[RANK] * high // unit):
                count = list_lines(lines, count, limit, address_of(first) + pieces[j], address_of(last) + pieces[j])
    return count
