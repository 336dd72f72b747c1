"""The innermost loops, in explicit vectors, with every accumulator in a register.

Each output is summed in the same order whatever tile computes it. So a request's logits do not depend, even in their
last bit, on what else is in the batch or on how its prompt was cut into chunks.
"""

from collections.abc import Callable, Iterator
from typing import Any

from numba import types
from numba.core import cgutils

from lora_cache.kernels.cpu.primitives import I8, I16, I64, call_llvm, emit_prefetch, instruction, load_widened
from lora_cache.kernels.cpu.vectors import LANES, VECTOR, WORDS, broadcast, constant, fma, load_shuffled, reduce_lanes

PANEL_COLUMNS = max(16, 2 * LANES)  # The base weights are packed in panels of this many outputs.
STRIP_COLUMNS = 16  # `multiply_gathered` and `multiply_blocks` compute strips of this many outputs.
TILE_ROWS = 6
# A tile of few rows computes this many groups of columns at once. With fewer accumulators, each FMA would wait for the
# one before it. This applies to strips for up to WIDE_ROWS rows, and to panels for one row.
WIDE = 4
# AVX-512 has twice the registers, and a strip fills only one. A panel with more than 8 rows measured slower.
PANEL_ROWS, WIDE_ROWS = (8, TILE_ROWS) if LANES == 16 else (TILE_ROWS, 1)
# This is the shape of a tile of dot products. With AVX2, more than eight sums spill from the registers.
DOT_ROWS, DOT_COLUMNS = {16: (6, 4), 8: (4, 2), 4: (3, 4)}[LANES]
UNROLL = 4
# A round of UNROLL steps prefetches this many cache lines. Half as many are too few for a narrow matrix's adapters.
ROUND_PREFETCHES = PANEL_COLUMNS // 8
PACE_BITS = 16
# With AVX-512, one row's dot products outrun the L2 cache, so they prefetch this many values ahead.
_DOT_AHEAD = 128 if LANES == 16 else 0


class _Sums:
    """Writes the IR for a block of `rows` by `vectors` accumulators."""

    def __init__(self, builder: Any, rows: int, vectors: int) -> None:
        self.builder = builder
        self.sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(vectors)] for _ in range(rows)]

    def add_product(self, total: Any, a: Any, b: Any) -> None:
        self.builder.store(fma(self.builder, a, b, self.builder.load(total)), total)


class _Tile(_Sums):
    """Writes the IR of y = x @ W for `rows` rows and `width` groups of `columns`, one input k at a time.

    Two bfloat16 weights share a 32-bit word. A shift widens the even one and a mask widens the odd one, which takes
    half as many instructions as widening them in order. The sums are shuffled back into order once, at the end.
    """

    def __init__(self, builder: Any, rows: int, width: int, columns: int, weights: Any) -> None:
        super().__init__(builder, rows, width * columns // LANES)
        self._columns = columns
        self._paired = weights.type.pointee == I16 and columns >= 2 * LANES

    def add_outer_product(self, x: Any, x_stride: Any, k: Any, groups: list[Any]) -> None:
        builder, weights = self.builder, [vector for group in groups for vector in self._widen(group)]
        for row, sums in enumerate(self.sums):
            value = broadcast(builder, builder.load(builder.gep(_at(builder, x, x_stride, row), [k])))
            for total, weight in zip(sums, weights, strict=True):
                self.add_product(total, value, weight)

    def store(self, y: Any, y_stride: Any, *, adding: bool = False) -> None:
        builder = self.builder
        for row, sums in enumerate(self.sums):
            vectors = [builder.load(total) for total in sums]
            for index, vector in enumerate(vectors):
                if self._paired:
                    order = WORDS([(index % 2 * LANES + lane) // 2 + lane % 2 * LANES for lane in range(LANES)])
                    vector = builder.shuffle_vector(vectors[index & ~1], vectors[index | 1], order)
                place = builder.bitcast(_at(builder, y, y_stride, row, index * LANES), VECTOR.as_pointer())
                builder.store(builder.fadd(builder.load(place, align=4), vector) if adding else vector, place, align=4)

    def _widen(self, weights: Any) -> Iterator[Any]:
        builder = self.builder
        for first in range(0, self._columns, 2 * LANES if self._paired else LANES):
            place = builder.gep(weights, [I64(first)])
            if self._paired:
                pairs = builder.load(builder.bitcast(place, WORDS.as_pointer()), align=2)
                yield builder.bitcast(builder.shl(pairs, constant(WORDS, 16)), VECTOR)
                yield builder.bitcast(builder.and_(pairs, constant(WORDS, -(1 << 16))), VECTOR)
            else:
                yield load_widened(builder, place, LANES)


def _past(builder: Any, base: Any, offset_bytes: Any) -> Any:
    return builder.bitcast(builder.gep(builder.bitcast(base, I8.as_pointer()), [offset_bytes]), base.type)


def _at(builder: Any, base: Any, stride: Any, row: int, column: int = 0) -> Any:
    return builder.gep(base, [builder.add(builder.mul(stride, I64(row)), I64(column))])


def _for_each_shape(
    builder: Any, rows: Any, width: Any, most_rows: int, most_wide_rows: int, emit: Callable[[int, int], None]
) -> None:
    """Calls `emit(rows, width)` to write code for each possible shape of tile, and a switch that picks among them."""
    end = builder.append_basic_block()
    switch = builder.switch(builder.select(builder.icmp_signed("==", width, I64(WIDE)), builder.neg(rows), rows), end)
    for case in filter(None, range(-most_wide_rows, most_rows + 1)):
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        emit(abs(case), WIDE if case < 0 else 1)
        builder.branch(end)
    builder.position_at_end(end)


@instruction
def multiply_panels(*_: Any) -> Any:
    """y[:rows, :width * PANEL_COLUMNS] = x[:rows, :depth] @ panels, each of which is [depth, PANEL_COLUMNS].

    The loop also prefetches the addresses in `upcoming`, so that memory traffic overlaps the arithmetic. Each round of
    UNROLL steps advances in that list by `pace`, a fixed-point number with PACE_BITS fractional bits.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        rows, width, depth, x, x_stride, panels, y, y_stride, upcoming, pace = arguments

        def shape(rows: int, width: int) -> None:
            tile = _Tile(builder, rows, width, PANEL_COLUMNS, panels)
            starts = [_at(builder, panels, depth, panel * PANEL_COLUMNS) for panel in range(width)]

            def step(k: Any) -> None:
                tile.add_outer_product(x, x_stride, k, [_at(builder, start, k, PANEL_COLUMNS) for start in starts])

            rounds = builder.udiv(depth, I64(UNROLL))
            with cgutils.for_range(builder, rounds) as loop:
                lines = builder.gep(upcoming, [builder.lshr(builder.mul(loop.index, pace), I64(PACE_BITS))])
                for offset in range(UNROLL):
                    line, between_lines = divmod(offset * ROUND_PREFETCHES, UNROLL)
                    if not between_lines:
                        emit_prefetch(builder, builder.inttoptr(builder.load(builder.gep(lines, [I64(line)])), x.type))
                    step(builder.add(builder.mul(loop.index, I64(UNROLL)), I64(offset)))
            with cgutils.for_range(builder, depth, start=builder.mul(rounds, I64(UNROLL))) as loop:
                step(loop.index)
            tile.store(y, y_stride)

        _for_each_shape(builder, rows, width, PANEL_ROWS, 1, shape)

    return types.void, emit


@instruction
def multiply_blocks(*_: Any) -> Any:
    """y[:rows, :width * STRIP_COLUMNS] = x[:rows, :depth] @ blocks, side by side.

    Block b is [depth, STRIP_COLUMNS], `offsets[b]` bytes past `base`. It prefetches `ahead` values past what it reads.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        rows, width, depth, x, x_stride, base, offsets, y, y_stride, ahead = arguments

        def shape(rows: int, width: int) -> None:
            tile = _Tile(builder, rows, width, STRIP_COLUMNS, base)
            starts = [_past(builder, base, builder.load(builder.gep(offsets, [I64(each)]))) for each in range(width)]
            with cgutils.for_range(builder, depth) as loop:
                strips = [_at(builder, start, loop.index, STRIP_COLUMNS) for start in starts]
                for strip in strips:
                    emit_prefetch(builder, builder.gep(strip, [ahead]))
                tile.add_outer_product(x, x_stride, loop.index, strips)
            tile.store(y, y_stride)

        _for_each_shape(builder, rows, width, TILE_ROWS, WIDE_ROWS, shape)

    return types.void, emit


@instruction
def multiply_gathered(*_: Any) -> Any:
    """y[:rows, :width * STRIP_COLUMNS] (+)= x[:rows, :depth] @ W, where W's row k is `offsets[k]` bytes past `base`.

    As it reads row k, it prefetches as many values at `upcoming_offsets[k]` bytes past `upcoming`.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        rows, width, depth, x, x_stride, base, offsets, y, y_stride, accumulate, upcoming, upcoming_offsets = arguments

        def shape(rows: int, width: int) -> None:
            tile = _Tile(builder, rows, 1, width * STRIP_COLUMNS, base)

            def step(k: Any) -> None:
                weights = _past(builder, base, builder.load(builder.gep(offsets, [k])))
                ahead = _past(builder, upcoming, builder.load(builder.gep(upcoming_offsets, [k])))
                for strip in range(0, width, 2):
                    emit_prefetch(builder, builder.gep(ahead, [I64(strip * STRIP_COLUMNS)]), level=1)
                tile.add_outer_product(x, x_stride, k, [weights])

            # One row has so little arithmetic in a step that the loop's own instructions count.
            unrolled = builder.and_(depth, I64(-UNROLL)) if rows == 1 else I64(0)
            if rows == 1:
                with cgutils.for_range_slice(builder, I64(0), unrolled, I64(UNROLL)) as (k, _):
                    for offset in range(UNROLL):
                        step(builder.add(k, I64(offset)))
            with cgutils.for_range(builder, depth, start=unrolled) as loop:
                step(loop.index)
            with builder.if_else(accumulate) as (adding, replacing):
                with adding:
                    tile.store(y, y_stride, adding=True)
                with replacing:
                    tile.store(y, y_stride)

        _for_each_shape(builder, rows, width, TILE_ROWS, WIDE_ROWS, shape)

    return types.void, emit


@instruction
def dot_gathered(*_: Any) -> Any:
    """y[:rows, :columns] = x[:rows, :depth] @ A.T, where A's row j is `offsets[min(j, last)]` bytes past `base`.

    The shape is DOT_ROWS by DOT_COLUMNS, or one row by WIDE or 2 * WIDE. `depth` is a multiple of LANES.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        rows, columns, depth, x, x_stride, base, offsets, last, y, y_stride = arguments

        def shape(rows: int, columns: int) -> None:
            indexes = [call_llvm(builder, "llvm.smin.i64", I64, I64(column), last) for column in range(columns)]
            starts = [_past(builder, base, builder.load(builder.gep(offsets, [each]))) for each in indexes]
            tile = _Sums(builder, rows, columns)
            with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES)) as (k, _):
                inputs = [builder.gep(_at(builder, x, x_stride, row), [k]) for row in range(rows)]
                inputs = [load_widened(builder, pointer, LANES) for pointer in inputs]
                for column, start in enumerate(starts):
                    weight = load_shuffled(builder, builder.gep(start, [k]))
                    if rows == 1 and _DOT_AHEAD:
                        emit_prefetch(builder, builder.gep(start, [builder.add(k, I64(_DOT_AHEAD))]), level=1)
                    for sums, value in zip(tile.sums, inputs, strict=True):
                        tile.add_product(sums[column], value, weight)
            for row, sums in enumerate(tile.sums):
                for column, total in enumerate(sums):
                    dot = reduce_lanes(builder, builder.load(total), builder.fadd)
                    builder.store(dot, _at(builder, y, y_stride, row, column))

        for tile_rows, tile_columns in ((1, WIDE), (1, 2 * WIDE), (DOT_ROWS, DOT_COLUMNS)):
            same_rows = builder.icmp_signed("==", rows, I64(tile_rows))
            with builder.if_then(builder.and_(same_rows, builder.icmp_signed("==", columns, I64(tile_columns)))):
                shape(tile_rows, tile_columns)

    return types.void, emit
