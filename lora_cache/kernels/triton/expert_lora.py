"""LoRA on experts: SGMV over the pairs that routing.py describes.

An adapter's rows are consecutive, and so are its pairs in each expert's list. A *run* is up to RUN_PAIRS of them, which
all take the same A and B. A fixed number of programs stride over the runs, and share each when there are few.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.expert_tables import (
    A_OFFSET,
    B_OFFSET,
    BIAS_OFFSET,
    ENTRY_COLUMNS,
    GAIN_OFFSET,
    LISTED,
    MODULE_COLUMNS,
    MOST_RANK,
    RANK,
    SCALE,
    STEP,
)
from lora_cache.kernels.triton.language import (
    SUM,
    aligned,
    ceil_div,
    dot,
    follow_earlier_kernels,
    inline,
    load_float,
    load_int,
    loop,
    store,
)
from lora_cache.kernels.triton.routing import ADAPTER, FIRST_BLOCK, OWNER_COLUMNS, TILE, load_counts, locate
from lora_cache.kernels.triton.sgmv import b_block, load_vector, rank_rows, row_products

RUN_PAIRS, _LISTED_AT_ONCE, _EXPANDED_COLUMNS = tl.constexpr(16), tl.constexpr(256), tl.constexpr(256)
# A run: its first place in the expert's list, the place after its last, and the SGMV tile of its first row.
START, STOP, RUN_TILE, RUN_COLUMNS = map(tl.constexpr, range(4))
SHRUNK_VALUES = tl.constexpr(2 * t.RANK_BLOCK.value)  # for each block of ranks of a pair: the gate's, and then the up's
_PER_LAUNCH = ["capacity", "mixture", "first_module", "modules"]


class Lists(NamedTuple):
    """The arguments that shrink and expand both start with."""

    tables: Any
    arena: Any
    owners: Any
    members: Any
    runs: Any
    capacity: Any
    shrunk: Any  # A x, as [block of ranks of a row, the row's pair, module, rank]
    mixture: Any  # where this mixture's columns are in an adapter's table


class Run(NamedTuple):
    expert: Any
    tile: Any
    mixture: Any  # points to the mixture's columns in its adapter's table
    pairs: Any
    live: Any
    shrunk: Any  # points to each pair's first block of ranks


@triton.jit(do_not_specialize=["capacity"])
def find_runs(owners, members, counts, runs, run_counts, capacity, config: tl.constexpr):
    """runs[expert, :run_counts[expert]] = the runs of the expert's pairs that have LoRA. The grid is [expert]."""
    follow_earlier_kernels()
    expert = tl.program_id(0)
    listed, count, run_count = members + expert * capacity, tl.load(counts + expert), 0
    for first in loop(0, count, _LISTED_AT_ONCE):
        places = first + tl.arange(0, _LISTED_AT_ONCE)
        adapters = _owner(owners + ADAPTER, listed, places, count, config)
        before = _owner(owners + ADAPTER, listed, places - 1, count, config)
        after = _owner(owners + ADAPTER, listed, places + 1, count, config)
        starts = (adapters >= 0) & ((adapters != before) | (places % RUN_PAIRS == 0))
        stops = (adapters >= 0) & ((adapters != after) | ((places + 1) % RUN_PAIRS == 0))
        numbers = run_count + tl.associative_scan(starts.to(tl.int32), 0, SUM) - 1
        own = runs + (expert * capacity + numbers) * RUN_COLUMNS
        tl.store(own + START, places, mask=starts)
        tl.store(own + STOP, places + 1, mask=stops)
        tl.store(own + RUN_TILE, _owner(owners + TILE, listed, places, count, config), mask=starts)
        run_count += tl.reduce(starts.to(tl.int32), 0, SUM)
    tl.store(run_counts + expert, run_count)


@inline
def _owner(column, listed, places, count, config: tl.constexpr):
    """Loads a column of the owners of these places in an expert's list, or -1 outside the list."""
    inside = (places >= 0) & (places < count)
    rows = tl.load(listed + places, mask=inside, other=0) // config.active
    return tl.load(column + rows * OWNER_COLUMNS, mask=inside, other=-1)


@inline
def _share_out(run_counts, config: tl.constexpr):
    """Gives each expert's number of runs, their total, and how many programs share each."""
    counts = load_counts(run_counts, config)
    total = tl.reduce(counts, 0, SUM)
    return counts, total, tl.maximum(tl.num_programs(0) // tl.maximum(total, 1), 1)


@inline
def _load_run(lists, counts, index, config: tl.constexpr):
    expert, number = locate(counts, index)
    run = lists.runs + (expert * lists.capacity + number) * RUN_COLUMNS
    places, tile = tl.load(run + START) + tl.arange(0, RUN_PAIRS), lists.tables + tl.load(run + RUN_TILE)
    live = places < tl.load(run + STOP)
    pairs = tl.load(lists.members + expert * lists.capacity + places, mask=live, other=0)
    first_blocks = tl.load(lists.owners + pairs // config.active * OWNER_COLUMNS + FIRST_BLOCK, mask=live, other=0)
    shrunk = lists.shrunk + (first_blocks.to(tl.int64) * config.active + pairs % config.active) * SHRUNK_VALUES
    return Run(expert, tile, lists.tables + load_int(tile + t.MODULES) + lists.mixture, pairs, live, shrunk)


@inline
def _entry(run, module, column: tl.constexpr):
    """Loads a column of the entry of one of the run's modules."""
    columns = run.mixture + module * MODULE_COLUMNS
    listed = load_int(columns + LISTED)
    entry = columns + tl.where(listed > 0, listed + run.expert * ENTRY_COLUMNS, 0)
    return tl.load(entry + column) + run.expert * tl.load(columns + STEP + column)


@inline
def _shrunk(run, module, first_rank, config: tl.constexpr):
    """Points to A x as [pairs, ranks], for one block of ranks. The module counts from the first of its stack."""
    offset = first_rank // t.RANK_BLOCK * (config.active * SHRUNK_VALUES) + module * t.RANK_BLOCK
    return run.shrunk[:, None] + offset + tl.arange(0, t.RANK_BLOCK)[None, :]


@triton.jit(do_not_specialize=[*_PER_LAUNCH, "sharing"])
def shrink_experts(
    tables, arena, owners, members, runs, capacity, shrunk, mixture, run_counts, first_module, modules,
    x, inputs, sharing, config: tl.constexpr,
):  # fmt: skip
    """shrunk[pair, module, j] = A[the pair's adapter and expert, module][j] . x[pair // sharing, inputs]."""
    follow_earlier_kernels()
    lists = Lists(tables, arena, owners, members, runs, capacity, shrunk, mixture)
    inputs = aligned(inputs, config.alignment)
    counts, total, programs = _share_out(run_counts, config)
    for work in loop(tl.program_id(0), total * programs, tl.num_programs(0), disable_licm=True):
        run = _load_run(lists, counts, work % total, config)
        x_rows = x + (run.pairs // sharing).to(tl.int64) * inputs
        for block in loop(work // total, modules * ceil_div(load_int(run.mixture + MOST_RANK), t.RANK_BLOCK), programs):
            module, first_rank = block % modules, block // modules * t.RANK_BLOCK
            rank, a_offset = _entry(run, first_module + module, RANK), _entry(run, first_module + module, A_OFFSET)
            if (first_rank < rank) & (a_offset >= 0):
                ranks = first_rank + tl.arange(0, t.RANK_BLOCK)
                a = rank_rows(lists, run.tile, ranks, ranks < rank, a_offset, config.alignment)
                sums = row_products(
                    x_rows, run.live, a, ranks < rank, 0, inputs, inputs, RUN_PAIRS, config.block_inputs, config
                )
                store(_shrunk(run, module, first_rank, config), sums, run.live[:, None])


@triton.jit(do_not_specialize=_PER_LAUNCH)
def expand_experts(
    tables, arena, owners, members, runs, capacity, shrunk, mixture, run_counts, first_module, modules,
    y, width, config: tl.constexpr,
):  # fmt: skip
    """Turns y[pair, module, width] = Wx into (1 + gain) * (Wx + scale * (B A x + bias)), in place."""
    follow_earlier_kernels()
    lists = Lists(tables, arena, owners, members, runs, capacity, shrunk, mixture)
    width = aligned(width, config.alignment)
    counts, total, programs = _share_out(run_counts, config)
    for work in loop(tl.program_id(0), total * programs, tl.num_programs(0), disable_licm=True):
        run = _load_run(lists, counts, work % total, config)
        for block in loop(work // total, modules * ceil_div(width, _EXPANDED_COLUMNS), programs, disable_licm=True):
            module, columns = block % modules, block // modules * _EXPANDED_COLUMNS + tl.arange(0, _EXPANDED_COLUMNS)
            lines = y + (run.pairs.to(tl.int64) * modules + module) * width
            _expand_block(lists, run, first_module, module, lines, columns, columns < width, config)


@inline
def _expand_block(lists, run, first_module, module, lines, columns, inside, config: tl.constexpr):
    own = first_module + module
    rank, b_offset = _entry(run, own, RANK).to(tl.int32), _entry(run, own, B_OFFSET)
    gain_offset, bias_offset = _entry(run, own, GAIN_OFFSET), _entry(run, own, BIAS_OFFSET)
    if (rank > 0) | (bias_offset >= 0):
        targets, mask = lines[:, None] + columns[None, :], run.live[:, None] & inside[None, :]
        y = load_float(targets, mask)
        source = tl.where(_entry(run, own, A_OFFSET) < 0, 0, module)
        delta = tl.full(y.shape, 0.0, tl.float32)
        for first_rank in loop(0, rank, t.RANK_BLOCK, num_stages=1):
            b = b_block(lists, run.tile, first_rank, rank, b_offset, columns, inside, config.alignment)
            delta = dot(tl.load(_shrunk(run, source, first_rank, config), mask=run.live[:, None], other=0.0), b, delta)
        if bias_offset >= 0:
            delta += load_vector(lists, run.tile, bias_offset, columns, inside, config.alignment)
        y += _entry(run, own, SCALE).to(tl.int32).to(tl.float32, bitcast=True) * delta
        if gain_offset >= 0:
            y *= 1 + load_vector(lists, run.tile, gain_offset, columns, inside, config.alignment)
        store(targets, y, mask)
