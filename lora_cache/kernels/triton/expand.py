"""SGMV expand, fused into what consumes it: a row of Wx is read once, and the adapted row is never written."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.kv_cache import store_heads
from lora_cache.kernels.triton.language import (
    SUM,
    aligned,
    ceil_div,
    follow_earlier_kernels,
    inline,
    load_float,
    load_int,
    loop,
    optional_items,
    or_saved,
    softcap,
    store,
)
from lora_cache.kernels.triton.norm import SavedNorms, normalised, normalised_across_heads
from lora_cache.kernels.triton.sgmv import PER_LAUNCH, Lora, add_lora, work_list


class ExpandConfig(NamedTuple):
    alignment: int
    modules: int
    tile_rows: int
    vector_columns: int
    tile_columns: int
    looks_up: bool = False  # `base` has a row for each token id: it is the embedding
    is_looked_up: bool = False  # `base` already has the embedding of each row's token
    multiplier: float = 1.0
    activation: str | None = None
    gated: bool = False
    softcap: float | None = None
    accumulates: bool = False


class HeadsConfig(NamedTuple):
    alignment: int
    modules: int  # 3, or 1 if q, k and v are one module
    tile_rows: int
    vector_heads: int
    tile_heads: int
    query_heads: int
    kv_heads: int
    head_size: int
    padded_head_size: int
    frequencies: int
    int8_kv: bool
    kv_alignment: int
    has_long_rows: bool = False
    query_growth: float = 0.0
    original_length: int = 0
    padded_heads: int = 0  # the query heads, up to a power of two
    only_squares: bool = False


class _Lines(NamedTuple):
    """Each line is one head of one row."""

    lora: Any
    rows: Any
    heads: Any
    live: Any


@inline
def _row_entries(tables, entry: tl.constexpr, rows, in_tile):
    return tl.load(tables + load_int(tables + entry) + rows, mask=in_tile, other=0)


@inline
def _projected(lora, tile, base_rows, in_tile, bias, module, start, columns, inside, config: tl.constexpr):
    """Finished outputs, at columns that count from `start`: where `module` starts, unless the stack is one module."""
    y = load_float(base_rows[:, None] + (start + columns)[None, :], in_tile[:, None] & inside[None, :])
    if config.modules == 1:
        y = add_lora(y, lora, tile, 0, start + columns, inside, config)
    else:
        y = add_lora(y, lora, tile, module, columns, inside, config)
    if bias is not None:
        y += load_float(bias + start + columns, inside)[None, :]
    return y


@triton.jit(do_not_specialize=PER_LAUNCH)
def expand(
    tables, arena, partials, part, first_target, inputs, base, bias, position_embedding, out, width,
    config: tl.constexpr,
):  # fmt: skip
    """out[rows, width] = or += f(adapted base + bias), where `config` says what f is."""
    follow_earlier_kernels()
    lora = Lora(tables, arena, partials, part, first_target, inputs)
    width = aligned(width, config.alignment)
    _expand_tiles(lora, base, bias, position_embedding, out, width, 1, config.vector_columns, config)
    _expand_tiles(lora, base, bias, position_embedding, out, width, config.tile_rows, config.tile_columns, config)


@inline
def _expand_tiles(
    lora, base, bias, position_embedding, out, width, tile_rows: tl.constexpr, block: tl.constexpr, config: tl.constexpr
):
    tiles, count, turn = work_list(lora, t.EXPAND_VECTORS, t.EXPAND_TILES, tile_rows)
    blocks = ceil_div(width, block)
    # Addresses hoisted out of this loop would be held in registers, and spill.
    for work in loop(turn, count * blocks, tl.num_programs(0), disable_licm=True):
        tile = tiles + work // blocks * t.TILE_COLUMNS
        rows = tl.load(tile + t.FIRST_ROW) + tl.arange(0, tile_rows)
        in_tile = tl.arange(0, tile_rows) < load_int(tile + t.ROW_COUNT)
        columns = work % blocks * block + tl.arange(0, block)
        inside = columns < width
        mask = in_tile[:, None] & inside[None, :]
        if config.looks_up:
            base_rows = base + _row_entries(lora.tables, t.TOKEN_IDS, rows, in_tile) * width
        else:
            base_rows = base + rows * width * (2 if config.gated else 1)

        y = _projected(lora, tile, base_rows, in_tile, bias, 0, 0, columns, inside, config)
        if config.looks_up or config.is_looked_up:
            saved = optional_items(lora.tables, lora.tables + t.SAVED_EMBEDDINGS, rows, in_tile)
            y = or_saved(y, lora.arena, saved[:, None], columns[None, :], inside[None, :], config.alignment)
        y = softcap(activated(y * config.multiplier, config), config.softcap)
        if config.gated:
            y *= _projected(lora, tile, base_rows, in_tile, bias, 1, width, columns, inside, config)
        if position_embedding is not None:
            positions = _row_entries(lora.tables, t.POSITIONS, rows, in_tile)
            y += load_float(position_embedding + positions[:, None] * width + columns[None, :], mask)
        targets = out + rows[:, None] * width + columns[None, :]
        if config.accumulates:
            y += load_float(targets, mask)
        store(targets, y, mask)


@inline
def activated(x, config: tl.constexpr):
    if config.activation == "silu":
        x = x / (1 + tl.exp(-x))
    elif config.activation == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return x


@triton.jit(do_not_specialize=[*PER_LAUNCH, "layer", "query_index", "key_index"])
def expand_heads(
    tables, arena, partials, part, first_target, inputs, base, bias, queries, layer, rotations, squares,
    query_weight, query_bias, query_index, query_norm: tl.constexpr,
    key_weight, key_bias, key_index, key_norm: tl.constexpr, config: tl.constexpr,
):  # fmt: skip
    """Splits adapted base + bias into heads, applies head norms and RoPE, and stores queries, keys and values.

    `rotations` is [position, short or long, cosine or sine, frequency]. Norms across heads take two launches. The first
    only writes squares[row, head], the sum of the squares of each query head and key head.
    """
    follow_earlier_kernels()
    lora = Lora(tables, arena, partials, part, first_target, inputs)
    for long in tl.static_range(2):
        _expand_head_tiles(
            lora, base, bias, queries, layer, rotations, squares,
            query_weight, query_bias, query_index, query_norm, key_weight, key_bias, key_index, key_norm,
            config.tile_rows if long else 1, config.tile_heads if long else config.vector_heads, config,
        )  # fmt: skip


@inline
def _expand_head_tiles(
    lora, base, bias, queries, layer, rotations, squares,
    query_weight, query_bias, query_index, query_norm: tl.constexpr,
    key_weight, key_bias, key_index, key_norm: tl.constexpr,
    tile_rows: tl.constexpr, block_heads: tl.constexpr, config: tl.constexpr,
):  # fmt: skip
    tiles, count, turn = work_list(lora, t.EXPAND_VECTORS, t.EXPAND_TILES, tile_rows)
    size: tl.constexpr = config.head_size
    padded: tl.constexpr = config.padded_head_size
    query_blocks: tl.constexpr = (config.query_heads + block_heads - 1) // block_heads
    kv_blocks: tl.constexpr = (config.kv_heads + block_heads - 1) // block_heads
    blocks: tl.constexpr = query_blocks + (1 if config.only_squares else 2) * kv_blocks
    for work in loop(turn, count * blocks, tl.num_programs(0), disable_licm=True):
        tile, block = tiles + work // blocks * t.TILE_COLUMNS, work % blocks
        kind = tl.where(block < query_blocks, 0, 1 + (block - query_blocks) // kv_blocks)  # query, key or value
        first_head = tl.where(kind == 0, block, (block - query_blocks) % kv_blocks) * block_heads
        head_count = tl.where(kind == 0, config.query_heads, config.kv_heads)
        start = tl.where(kind == 0, 0, (kind - 1) * config.kv_heads + config.query_heads) * size
        first_row, row_count = tl.load(tile + t.FIRST_ROW), load_int(tile + t.ROW_COUNT)

        rows, lanes = tl.arange(0, tile_rows), tl.arange(0, block_heads * padded)
        base_rows = base + (first_row + rows) * ((config.query_heads + 2 * config.kv_heads) * size)
        columns = (first_head + lanes // padded) * size + lanes % padded
        inside = (first_head + lanes // padded < head_count) & (lanes % padded < size)
        y = _projected(lora, tile, base_rows, rows < row_count, bias, kind, start, columns, inside, config)

        # From here on, a line of y is one head of one row.
        y = tl.reshape(y, (tile_rows * block_heads, padded))
        lines, values = tl.arange(0, tile_rows * block_heads), tl.arange(0, padded)[None, :]
        line_rows, heads = first_row + lines // block_heads, first_head + lines % block_heads
        live = (lines // block_heads < row_count) & (heads < head_count)
        positions = _row_entries(lora.tables, t.POSITIONS, line_rows, live).to(tl.int32)
        each = _Lines(lora, line_rows, heads, live)
        if query_weight is not None:  # noqa: SIM102 (one test is made when compiling, the other when running)
            if kind == 0:
                y = _head_norm(y, each, squares, 0, query_weight, query_bias, query_index, query_norm, config)
        if key_weight is not None:  # noqa: SIM102
            if kind == 1:
                y = _head_norm(y, each, squares, 1, key_weight, key_bias, key_index, key_norm, config)
        if rotations is not None:  # noqa: SIM102
            if kind < 2:
                angles = positions
                if config.has_long_rows:
                    flags = line_rows + load_int(lora.tables + t.POSITIONS + 1)
                    angles = 2 * positions + _row_entries(lora.tables, t.POSITIONS, flags, live).to(tl.int32)
                y = _rotated(y, rotations + angles * (2 * config.frequencies), config.frequencies)

        if config.only_squares:
            own = line_rows * (config.query_heads + config.kv_heads) + kind * config.query_heads + heads
            tl.store(squares + own, tl.reduce(y * y, 1, SUM), mask=live)
        elif kind == 0:
            if config.query_growth != 0:
                y *= 1 + config.query_growth * tl.log((1 + positions // config.original_length).to(tl.float32))[:, None]
            targets = queries + (line_rows * config.query_heads + heads) * size
            store(targets[:, None] + values, y, live[:, None] & (values < size))
        else:
            kv_blocks_at = _row_entries(lora.tables, t.ROW_BLOCKS, line_rows, live)
            store_heads(lora.arena, kv_blocks_at, layer * config.kv_heads + heads, kind - 1, positions, y, live, config)


@inline
def _head_norm(y, lines, squares, kind: tl.constexpr, weight, bias, index, norm: tl.constexpr, config: tl.constexpr):
    """Normalises lines of queries, whose kind is 0, or of keys."""
    lora, live = lines.lora, lines.live[:, None]
    starts = optional_items(lora.tables, lora.tables + lora.part + t.SAVED_NORMS, lines.rows, lines.live)
    saved = SavedNorms(lora.tables, lora.arena, starts[:, None])
    if norm.across_heads:
        values, heads = tl.arange(0, y.shape[1])[None, :], tl.arange(0, config.padded_heads)[None, :]
        first = lines.rows[:, None] * (config.query_heads + config.kv_heads) + kind * config.query_heads
        sums = load_float(squares + first + heads, live & (heads < (config.kv_heads if kind else config.query_heads)))
        columns, inside = lines.heads[:, None] * config.head_size + values, live & (values < config.head_size)
        y = normalised_across_heads(y, sums, columns, inside, weight, index, norm, saved)
    else:
        y = normalised(y, weight, bias, index, norm, saved)
    return y


@inline
def _rotated(heads, rotations, frequencies: tl.constexpr):
    """Turns values i and i + frequencies of each line by the angle whose cosine is at rotations[line][i]."""
    values = tl.arange(0, heads.shape[1])[None, :]
    turned = values < 2 * frequencies
    cosines = rotations[:, None] + values % frequencies
    partner_index = tl.broadcast_to((values + frequencies) % (2 * frequencies), heads.shape)
    partners = tl.gather(heads, partner_index, 1) * tl.where(values < frequencies, -1.0, 1.0)
    return tl.where(turned, heads * tl.load(cosines) + partners * tl.load(cosines + frequencies), heads)
