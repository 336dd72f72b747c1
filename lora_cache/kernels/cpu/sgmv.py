"""SGMV (segmented gather matrix-vector multiplication) applies each tile's own adapter to its rows.

An adapter is read where it lies in the arena, and is never padded to a common rank.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lora_cache.adapters.layout import MODULE_COLUMNS, RANK, ROW_OFFSET
from lora_cache.kernels.cpu.primitives import (
    I32,
    I64,
    Pointer,
    address_of,
    floats,
    instruction,
    integers,
    kernel,
    stored,
)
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
from lora_cache.kernels.cpu.vectors import LANES, constant
from lora_cache.step.batch import FIRST_PIECE, FIRST_ROW, LAYOUT, ROW_COUNT, SEGMENT_COLUMNS

LORA_TILE_ROWS = 24
LINE_BYTES = 64
LISTED_TOGETHER = 8
_RANK_CHUNK = 64
SGMV_SCRATCH_BYTES = 4 * LORA_TILE_ROWS * _RANK_CHUNK


@kernel
def strips_together(rows: int, columns: int) -> int:
    """Returns the width of the next call of `multiply_gathered`, when this many columns are left."""
    return WIDE if rows <= WIDE_ROWS and columns >= WIDE * STRIP_COLUMNS else 1


@kernel
def multiply_strips(
    rows: int, depth: int, columns: int, x: Pointer, x_stride: int, base: Pointer, offsets: Pointer,
    y: Pointer, y_stride: int, accumulate: bool, ahead: int,
) -> None:  # fmt: skip
    """Runs `multiply_gathered` over any number of columns. It reads and writes up to the end of the last strip.

    It prefetches `ahead` values past what it reads.
    """
    column = 0
    while column < columns:
        width, strip = strips_together(rows, columns - column), base + column
        multiply_gathered(
            rows, width, depth, x, x_stride, strip, offsets, y + column, y_stride, accumulate, strip + ahead, offsets
        )
        column += width * STRIP_COLUMNS


@kernel
def _shrink(
    rows: int, rank: int, depth: int, x: Pointer, x_stride: int, a: Pointer, pieces: Pointer, shrunk: Pointer
) -> None:  # fmt: skip
    """shrunk[:rows, :rank] = x[:rows] @ A.T"""
    whole, row = depth // LANES * LANES, 0
    while row < rows:
        count, columns = DOT_ROWS, DOT_COLUMNS
        if row + DOT_ROWS > rows:
            # A single row takes more columns at once, or else each FMA would wait for the one before it.
            count, columns = 1, 2 * WIDE if rank > WIDE else WIDE
        source, target = x + row * x_stride, shrunk + row * _RANK_CHUNK
        for j in range(0, rank, columns):
            dot_gathered(count, columns, whole, source, x_stride, a, pieces + j, rank - 1 - j, target + j, _RANK_CHUNK)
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
            for row in range(rows):
                for j in range(rank):
                    shrunk[row * _RANK_CHUNK + j] *= scale
            for row in range(0, rows, TILE_ROWS):
                multiply_strips(
                    min(TILE_ROWS, rows - row), rank, width, shrunk + row * _RANK_CHUNK, _RANK_CHUNK,
                    a + linear.inputs, pieces, delta + row * phase.delta.stride, phase.delta.stride, first > 0,
                    WIDE * STRIP_COLUMNS,
                )  # fmt: skip
        delta = delta + width


@kernel
def saved_head_tasks(phase: Record) -> int:
    return int(-(-phase.linear.outputs // _RANK_CHUNK))


@kernel
def multiply_saved_rows(phase: Record, rows: int, task: int, arena: Pointer, scratch: int) -> None:
    """Computes one task's columns of target = source @ W.T. A saved head lies row by row, as an adapter's A does."""
    depth, source, first = phase.linear.inputs, phase.source, task * _RANK_CHUNK
    count, weight = min(_RANK_CHUNK, phase.linear.outputs - first), stored(phase.linear.weight, arena)
    products, offsets = floats(scratch), integers(scratch + SGMV_SCRATCH_BYTES)
    for column in range(count):
        offsets[column] = address_of(weight + (first + column) * depth) - address_of(weight)
    for first_row in range(0, rows, LORA_TILE_ROWS):
        tile_rows, x = min(LORA_TILE_ROWS, rows - first_row), floats(source.address) + first_row * source.stride
        _shrink(tile_rows, count, depth, x, source.stride, weight, offsets, products)
        for row in range(tile_rows):
            y = floats(phase.target.address) + ((first_row + row) * phase.target.stride + first)
            for column in range(count):
                y[column] = products[row * _RANK_CHUNK + column]


@instruction
def _write_lines(*_: Any) -> Any:
    """Writes the addresses of `count` cache lines from `start`, and then more, up to a multiple of LISTED_TOGETHER.

    The runs are short, so a loop that stopped exactly would spend most of its time on the remainder.
    """

    def emit(builder: Any, lines: Any, count: Any, start: Any) -> None:
        kind = ir.VectorType(I64, LISTED_TOGETHER)
        starts = builder.insert_element(kind(None), start, I32(0))
        starts = builder.shuffle_vector(starts, starts, ir.VectorType(I32, LISTED_TOGETHER)(None))
        addresses = cgutils.alloca_once(builder, kind)
        builder.store(builder.add(starts, kind([line * LINE_BYTES for line in range(LISTED_TOGETHER)])), addresses)
        with cgutils.for_range_slice(builder, I64(0), count, I64(LISTED_TOGETHER)) as (first, _):
            place = builder.bitcast(builder.gep(lines, [first]), kind.as_pointer())
            builder.store(builder.load(addresses), place, align=8)
            builder.store(builder.add(builder.load(addresses), constant(kind, LISTED_TOGETHER * LINE_BYTES)), addresses)

    return types.void, emit


@kernel
def list_lines(lines: Pointer, count: int, limit: int, start: int, end: int) -> int:
    """Appends the cache lines from address `start` to `end`, up to `limit` lines in all. Returns the new count."""
    start -= start % LINE_BYTES
    added = min(limit - count, (end - start + LINE_BYTES - 1) // LINE_BYTES)
    _write_lines(lines + count, added, start)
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
        index = 0
        while index < linear.modules:
            # Neighbouring modules of the same rank lie end to end in each rank row, so they are listed as one run.
            module, values = modules + index * MODULE_COLUMNS, 0
            while index < linear.modules and modules[index * MODULE_COLUMNS + RANK] == module[RANK]:
                values += linear.inputs + integers(linear.widths)[index]
                index += 1
            first, last = address_of(arena + module[ROW_OFFSET]), address_of(arena + (module[ROW_OFFSET] + values))
            for j in range(module[RANK] * low // unit, module[RANK] * high // unit):
                count = list_lines(lines, count, limit, first + pieces[j], last + pieces[j])
    return count
