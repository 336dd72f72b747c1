"""Kernels that choose each row's experts, and list each expert's rows.

A *pair* is a row and one of its experts. Pair `row * active + n` has the row's n-th choice, and the experts' inputs and
outputs have a line for each pair. Each expert has its own list of pairs, with room for `capacity` of them. One program
writes each list, in order, so nothing is atomic and the lists are the same every time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.expert_tables import MOST_RANK
from lora_cache.kernels.triton.language import (
    MAX,
    MIN,
    SUM,
    aligned,
    ceil_div,
    follow_earlier_kernels,
    inline,
    load_float,
    load_int,
    loop,
)
from lora_cache.kernels.triton.sgmv import PER_LAUNCH, Lora, add_lora, row_products, work_list

ROUTED_ROWS, ROUTED_EXPERTS = tl.constexpr(32), tl.constexpr(16)  # for each program of `route`
_GROUPED_PAIRS = tl.constexpr(1024)
# A row's owner: a number that only its adapter has, or -1 if it has no LoRA on these experts; its SGMV tile; and the
# first of its blocks of ranks, counted over all rows.
ADAPTER, TILE, FIRST_BLOCK, OWNER_COLUMNS = map(tl.constexpr, range(4))


class MixtureConfig(NamedTuple):
    alignment: int
    experts: int
    padded_experts: int
    active: int
    renormalised: bool
    activation: str
    tile_rows: int
    block_inputs: int  # of a product with few outputs: the router's, or an adapter's A
    stages: int
    modules: int = 1  # the router's, for `add_lora`


@triton.jit(do_not_specialize=["part"])
def route(tables, part, x, weight, inputs, logits, config: tl.constexpr):
    """logits[rows, experts] = x[rows, inputs] weight^T, in float32. The grid is [block of rows, block of experts]."""
    follow_earlier_kernels()
    inputs = aligned(inputs, config.alignment)
    rows = tl.program_id(0).to(tl.int64) * ROUTED_ROWS + tl.arange(0, ROUTED_ROWS)
    experts = tl.program_id(1) * ROUTED_EXPERTS + tl.arange(0, ROUTED_EXPERTS)
    live, inside = rows < load_int(tables + part + t.ROWS), experts < config.experts
    x, weight = x + rows * inputs, weight + experts * inputs
    sums = row_products(x, live, weight, inside, 0, inputs, inputs, ROUTED_ROWS, config.block_inputs, config)
    tl.store(logits + rows[:, None] * config.experts + experts[None, :], sums, mask=live[:, None] & inside[None, :])


@triton.jit(do_not_specialize=[*PER_LAUNCH, "mixture"])
def choose_experts(
    tables, arena, partials, part, first_target, inputs, logits, mixture, chosen, shares, owners, config: tl.constexpr
):
    """chosen[row, n] = the expert with the n-th largest adapted logit; shares[row, n] = its share of the softmax.

    It also writes owners[row]. `mixture` is where this mixture's columns are in an adapter's table.
    """
    follow_earlier_kernels()
    lora = Lora(tables, arena, partials, part, first_target, inputs)
    _choose_for_tiles(lora, logits, mixture, chosen, shares, owners, 1, config)
    _choose_for_tiles(lora, logits, mixture, chosen, shares, owners, config.tile_rows, config)


@inline
def _choose_for_tiles(lora, logits, mixture, chosen, shares, owners, tile_rows: tl.constexpr, config: tl.constexpr):
    tiles, count, turn = work_list(lora, t.EXPAND_VECTORS, t.EXPAND_TILES, tile_rows)
    for work in loop(turn, count, tl.num_programs(0), disable_licm=True):
        tile = tiles + work * t.TILE_COLUMNS
        lines, experts = tl.arange(0, tile_rows), tl.arange(0, config.padded_experts)
        rows, in_tile = load_int(tile + t.FIRST_ROW) + lines, lines < load_int(tile + t.ROW_COUNT)
        inside = experts < config.experts
        y = load_float(logits + rows[:, None] * config.experts + experts[None, :], in_tile[:, None] & inside[None, :])
        y = tl.where(inside[None, :], add_lora(y, lora, tile, 0, experts, inside, config), -float("inf"))

        places = _places(y, config)
        weights = tl.exp(y - tl.reduce(y, 1, MAX)[:, None])
        if config.renormalised:
            weights = tl.where(places < config.active, weights, 0.0)
        pairs, wanted = rows[:, None] * config.active + places, in_tile[:, None] & (places < config.active)
        tl.store(chosen + pairs, tl.broadcast_to(experts[None, :], y.shape), mask=wanted)
        tl.store(shares + pairs, weights / tl.reduce(weights, 1, SUM)[:, None], mask=wanted)
        _store_owners(lora, tile, mixture, owners + rows * OWNER_COLUMNS, lines, in_tile)


@inline
def _store_owners(lora, tile, mixture, owners, lines, in_tile):
    rank = load_int(lora.tables + load_int(tile + t.MODULES) + mixture + MOST_RANK)
    # A tile has a row of partial sums for each block of ranks of each of its rows, so no two tiles' blocks overlap.
    first_blocks = load_int(tile + t.FIRST_PARTIAL) + lines * ceil_div(rank, t.RANK_BLOCK)
    tl.store(owners + FIRST_BLOCK, first_blocks, mask=in_tile)
    tl.store(owners + ADAPTER, tl.where(rank < 0, -1, load_int(tile + t.PIECES)), mask=in_tile)
    tile_bytes = tile.to(tl.int64) - lora.tables.to(tl.int64)  # from the start of the tables, whose entries take 8
    tl.store(owners + TILE, (tile_bytes // 8).to(tl.int32), mask=in_tile)


@inline
def _places(logits, config: tl.constexpr):
    """Gives n for each row's n-th largest logit, up to `active`. The first of equal logits comes first.

    NaN counts as the largest, so that it reaches the output, and a row always gets that many different experts.
    """
    logits = tl.where(logits == logits, logits, float("inf"))
    experts, places = tl.arange(0, logits.shape[1])[None, :], tl.full(logits.shape, config.active, tl.int32)
    for place in loop(0, config.active):
        is_left = places == config.active
        is_best = is_left & (logits == tl.reduce(tl.where(is_left, logits, -float("inf")), 1, MAX)[:, None])
        first = tl.reduce(tl.where(is_best, experts, config.experts), 1, MIN)
        places = tl.where(experts == first[:, None], place, places)
    return places


@triton.jit(do_not_specialize=["part", "capacity"])
def group_pairs(tables, part, chosen, members, counts, capacity, config: tl.constexpr):
    """members[expert, :counts[expert]] = the pairs that have chosen the expert, in order. The grid is [expert]."""
    follow_earlier_kernels()
    expert, pair_count, count = tl.program_id(0), load_int(tables + part + t.ROWS) * config.active, 0
    for first in loop(0, pair_count, _GROUPED_PAIRS):
        pairs = first + tl.arange(0, _GROUPED_PAIRS)
        is_own = tl.load(chosen + pairs, mask=pairs < pair_count, other=-1) == expert
        places = count + tl.associative_scan(is_own.to(tl.int32), 0, SUM) - 1
        tl.store(members + expert * capacity + places, pairs, mask=is_own)
        count += tl.reduce(is_own.to(tl.int32), 0, SUM)
    tl.store(counts + expert, count)


@inline
def load_counts(counts, config: tl.constexpr):
    experts = tl.arange(0, config.padded_experts)
    return tl.load(counts + experts, mask=experts < config.experts, other=0)


@inline
def locate(sizes, item):
    """Each expert has `sizes[expert]` items. Gives the expert that has this one, and its number among the expert's."""
    is_earlier = tl.associative_scan(sizes, 0, SUM) <= item
    return tl.reduce(is_earlier.to(tl.int32), 0, SUM), item - tl.reduce(tl.where(is_earlier, sizes, 0), 0, SUM)
