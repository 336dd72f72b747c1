"""SGMV: each tile of rows times its own adapter, read in place from the arena at its true rank.

A fixed number of programs stride over the step's tiles, first the vectors and then the longer ones, so one grid serves
any mix of adapters. Shrink splits the inputs and writes float32 partial sums. `add_lora` adds them in a fixed order:
there are no atomics, and nothing to clear.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.language import (
    MAX,
    SUM,
    aligned,
    ceil_div,
    dot,
    follow_earlier_kernels,
    in_arena,
    inline,
    load_float,
    load_int,
    loop,
    narrow,
)

PER_LAUNCH = ["part", "first_target"]  # not worth a compilation for each value
_SPLITS_AT_ONCE = tl.constexpr(4)


class Lora(NamedTuple):
    """The arguments that every SGMV kernel starts with."""

    tables: Any
    arena: Any
    partials: Any
    part: Any  # of the header: all rows, or the output ones
    first_target: Any
    inputs: Any


class ShrinkConfig(NamedTuple):
    alignment: int
    modules: int
    tile_lanes: int  # a block of ranks for each module of the stack, so that a tile's x is read once; a power of two
    tile_rows: int
    vector_inputs: int
    tile_inputs: int
    stages: int


@inline
def work_list(lora, vectors: tl.constexpr, tiles: tl.constexpr, tile_rows: tl.constexpr):
    """A list's first tile, its length, and this program's first turn. Longer tiles start with the idlest programs."""
    turn = tl.program_id(0)
    if tile_rows == 1:
        entry = lora.tables + lora.part + vectors
    else:
        entry = lora.tables + lora.part + tiles
        turn = tl.num_programs(0) - 1 - turn
    return lora.tables + load_int(entry), load_int(entry + 1), turn


@inline
def _split_count(lora, tile_rows: tl.constexpr, modules: tl.constexpr):
    """A vector's modules go to different programs, so a stack of them fills the GPU with fewer splits."""
    splits = load_int(lora.tables + lora.part + t.SHRINK_SPLITS)
    if tile_rows == 1:
        splits = tl.maximum(splits // modules, 1)
    return splits


@inline
def _module_entry(lora, tile, module):
    return lora.tables + load_int(tile + t.MODULES) + (lora.first_target + module) * t.MODULE_COLUMNS


@inline
def rank_rows(lora, tile, ranks, live, value_offset, alignment: tl.constexpr):
    pieces = tl.load(lora.tables + load_int(tile + t.PIECES) + ranks, mask=live, other=0)
    return in_arena(lora.arena, pieces, value_offset, alignment)


@inline
def _partial_sums(lora, tile, first_rank, split, splits, modules: tl.constexpr):
    """Points to a tile's [row, module, rank] sums for one block of ranks and one split."""
    earlier = (first_rank // t.RANK_BLOCK * splits + split) * load_int(tile + t.ROW_COUNT)
    return lora.partials + (tl.load(tile + t.FIRST_PARTIAL) + earlier) * (t.RANK_BLOCK * modules)


@triton.jit(do_not_specialize=PER_LAUNCH)
def shrink(tables, arena, partials, part, first_target, inputs, x, config: tl.constexpr):
    """partials[split, row, module, j] = A[module][j, split's inputs] . x[row, split's inputs].

    With no x, it is the embedding's: one-hot tokens pick a column of A.
    """
    follow_earlier_kernels()
    lora = Lora(tables, arena, partials, part, first_target, aligned(inputs, config.alignment))
    # A vector's x is small beside A, so each module has its own program, which reads long runs of few rank rows.
    _shrink_tiles(lora, x, 1, t.RANK_BLOCK, config.vector_inputs, config)
    _shrink_tiles(lora, x, config.tile_rows, config.tile_lanes, config.tile_inputs, config)


@inline
def _shrink_tiles(lora, x, tile_rows: tl.constexpr, width: tl.constexpr, block: tl.constexpr, config: tl.constexpr):
    """A lane is one rank of one module. A program takes `width` of them, over one split of one tile's inputs."""
    tiles, count, turn = work_list(lora, t.SHRINK_VECTORS, t.SHRINK_TILES, tile_rows)
    splits = _split_count(lora, tile_rows, config.modules)
    split_inputs = ceil_div(ceil_div(lora.inputs, block), splits) * block
    shares: tl.constexpr = (t.RANK_BLOCK * config.modules + width - 1) // width
    rows = tl.arange(0, tile_rows)
    for work in loop(turn, count * shares * splits, tl.num_programs(0)):
        tile, split = tiles + work // splits // shares * t.TILE_COLUMNS, work % splits
        lanes = work // splits % shares * width + tl.arange(0, width)
        in_stack = lanes < t.RANK_BLOCK * config.modules
        entries = _module_entry(lora, tile, lanes // t.RANK_BLOCK)
        first_rank = load_int(tile + t.FIRST_RANK)
        ranks = first_rank + lanes % t.RANK_BLOCK
        live = ranks < tl.load(entries + t.RANK, mask=in_stack, other=0)
        if tl.reduce(live.to(tl.int32), 0, MAX) > 0:
            row_offsets = tl.load(entries + t.ROW_OFFSET, mask=in_stack, other=0)
            a = rank_rows(lora, tile, ranks, live, row_offsets, config.alignment)
            first_row, in_tile = tl.load(tile + t.FIRST_ROW), rows < load_int(tile + t.ROW_COUNT)
            if x is None:
                token_ids = lora.tables + load_int(lora.tables + t.TOKEN_IDS)
                tokens = tl.load(token_ids + first_row + rows, mask=in_tile, other=0)
                sums = tl.where(
                    split == 0, load_float(a[None, :] + tokens[:, None], in_tile[:, None] & live[None, :]), 0.0
                )
            else:
                start = split * split_inputs
                stop = tl.minimum(start + split_inputs, lora.inputs)
                x_rows = x + first_row * lora.inputs + rows * lora.inputs
                sums = row_products(x_rows, in_tile, a, live, start, stop, lora.inputs, tile_rows, block, config)
            out = _partial_sums(lora, tile, first_rank, split, splits, config.modules)
            out += rows[:, None] * (t.RANK_BLOCK * config.modules) + lanes[None, :]
            tl.store(out, sums, mask=in_tile[:, None] & in_stack[None, :])


@inline
def row_products(
    x, in_tile, a, live, start, stop, inputs, tile_rows: tl.constexpr, block: tl.constexpr, config: tl.constexpr
):
    """[rows, lanes]: each row of x times each rank row of A, over the inputs from start to stop."""
    if tile_rows == 1:
        totals = tl.full((a.shape[0], block), 0.0, tl.float32)
    else:
        totals = tl.full((tile_rows, a.shape[0]), 0.0, tl.float32)
    for first in loop(start, stop, block, num_stages=config.stages):
        columns = first + tl.arange(0, block)
        inside = columns < inputs
        x_block = tl.load(x[:, None] + columns[None, :], mask=in_tile[:, None] & inside[None, :], other=0.0)
        a_block = tl.load(a[:, None] + columns[None, :], mask=live[:, None] & inside[None, :], other=0.0)
        if tile_rows == 1:
            totals += a_block.to(tl.float32) * x_block.to(tl.float32)
        else:
            totals = dot(x_block, tl.trans(a_block), totals)
    if tile_rows == 1:
        totals = tl.reduce(totals, 1, SUM)[None, :]
    return totals


@inline
def add_lora(y, lora, tile, module, columns, inside, config: tl.constexpr):
    """Expand: turns y = Wx, float32 [rows, columns of one module], into (1 + gain) * (Wx + scale * (B A x + bias))."""
    entry = _module_entry(lora, tile, module)
    rank, b_offset = load_int(entry + t.RANK), tl.load(entry + t.ROW_OFFSET) + lora.inputs
    gain_offset, bias_offset = load_int(entry + t.GAIN_OFFSET), load_int(entry + t.BIAS_OFFSET)
    scale = load_int(entry + t.SCALE).to(tl.float32, bitcast=True)
    if (rank > 0) | (bias_offset >= 0):  # a trained bias may have no LoRA beside it
        delta = tl.full(y.shape, 0.0, tl.float32)
        for first_rank in loop(0, rank, t.RANK_BLOCK, num_stages=1):
            if y.shape[0] == 1:
                # B is loaded last so that Triton lays the product out as B, and moves only the sums between threads.
                sums = _vector_splits(lora, tile, first_rank, module, config.modules)
                b = b_block(lora, tile, first_rank, rank, b_offset, columns, inside, config.alignment)
                delta += tl.reduce(b.to(tl.float32) * tl.reduce(sums, 1, SUM)[:, None], 0, SUM)[None, :]
            else:
                b = b_block(lora, tile, first_rank, rank, b_offset, columns, inside, config.alignment)
                shrunk = _add_splits(lora, tile, first_rank, module, y.shape[0], config.modules)
                delta = dot(narrow(shrunk, b.dtype), b, delta)
        if bias_offset >= 0:
            delta += load_vector(lora, tile, bias_offset, columns, inside, config.alignment)
        y += scale * delta
        if gain_offset >= 0:
            y *= 1 + load_vector(lora, tile, gain_offset, columns, inside, config.alignment)
    return y


@inline
def b_block(lora, tile, first_rank, rank, b_offset, columns, inside, alignment: tl.constexpr):
    """Loads [ranks, columns] of B, for one block of ranks."""
    ranks = first_rank + tl.arange(0, t.RANK_BLOCK)
    rows = rank_rows(lora, tile, ranks, ranks < rank, b_offset, alignment)
    return tl.load(rows[:, None] + columns[None, :], mask=(ranks < rank)[:, None] & inside[None, :], other=0.0)


@inline
def _vector_splits(lora, tile, first_rank, module, modules: tl.constexpr):
    """Loads a vector's partial sums of A x as [ranks, splits], for one block of ranks."""
    splits, every_split = _split_count(lora, 1, modules), tl.arange(0, t.MAX_SHRINK_SPLITS)[None, :]
    offsets = (every_split * modules + module) * t.RANK_BLOCK + tl.arange(0, t.RANK_BLOCK)[:, None]
    return load_float(_partial_sums(lora, tile, first_rank, 0, splits, modules) + offsets, every_split < splits)


@inline
def _add_splits(lora, tile, first_rank, module, tile_rows: tl.constexpr, modules: tl.constexpr):
    """Adds up a tile's partial sums to give A x as [rows, ranks], for one block of ranks."""
    splits, row_count = _split_count(lora, tile_rows, modules), load_int(tile + t.ROW_COUNT)
    rows, ranks = tl.arange(0, tile_rows)[:, None], tl.arange(0, t.RANK_BLOCK)[None, :]
    sums = _partial_sums(lora, tile, first_rank, 0, splits, modules) + (rows * modules + module) * t.RANK_BLOCK + ranks
    total = tl.full(sums.shape, 0.0, tl.float32)
    for first in loop(0, splits, _SPLITS_AT_ONCE):
        for index in tl.static_range(_SPLITS_AT_ONCE):  # unrolled, so that the loads wait together
            earlier = row_count * (first + index) * (t.RANK_BLOCK * modules)
            total += load_float(sums + earlier, rows < tl.where(splits > first + index, row_count, 0))
    return total


@inline
def load_vector(lora, tile, value_offset, columns, inside, alignment: tl.constexpr):
    vector = in_arena(lora.arena, tl.load(tile + t.VECTORS), value_offset, alignment)
    return load_float(vector + columns, inside)[None, :]
