"""Paged attention with an online softmax. One kernel serves prefill and decode, with a tile size for each.

A tile is some consecutive queries of one request. If a step has too few tiles to fill the GPU, their keys are split
among several programs, and `merge` joins the results.

With int8 KV, both products run on the codes. The keys' scales multiply the scores, and the values' scales the weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.kv_cache import load_scales, stored_rows
from lora_cache.kernels.triton.language import (
    MAX,
    SUM,
    ceil_div,
    convert,
    dot,
    follow_earlier_kernels,
    inline,
    load_float,
    load_int,
    loop,
    narrow,
    softcap,
    store,
)

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query which sees none of a block's keys gets no NaN
# A value's scale is far smaller than the value, so a weight times that scale alone could underflow in float16.
_SCALE_BOOST = tl.constexpr(64.0)


class AttentionConfig(NamedTuple):
    alignment: int
    query_heads: int
    kv_heads: int
    head_size: int
    padded_head_size: int
    scale: float
    softcap: float | None
    lines: int  # a line is one head of one token; those that share a KV head go through `tl.dot` together
    block_keys: int
    stages: int
    decodes: bool
    int8_kv: bool
    kv_alignment: int  # in stored values


@triton.jit(do_not_specialize=["layer", "window"])
def attend(tables, arena, queries, out, split_sums, split_weights, layer, window, config: tl.constexpr):
    """out = softmax(softcap(scale * Q K^T)) V. The programs stride over the pairs of a tile and a KV head."""
    follow_earlier_kernels()
    size: tl.constexpr = config.head_size
    group: tl.constexpr = config.query_heads // config.kv_heads
    entry = tables + (t.DECODE_TILES if config.decodes else t.PREFILL_TILES)
    tiles, count = tables + load_int(entry), load_int(entry + 1)
    for work in loop(tl.program_id(0), count * config.kv_heads, tl.num_programs(0), disable_licm=True):
        tile, kv_head = tiles + work // config.kv_heads * t.ATTENTION_COLUMNS, work % config.kv_heads
        lines, values = tl.arange(0, config.lines), tl.arange(0, config.padded_head_size)[None, :]
        tokens, heads = lines // group, kv_head * group + lines % group
        live = tokens < load_int(tile + t.ROW_COUNT)
        mask = live[:, None] & (values < size)
        first = tl.load(tile + t.FIRST_ROW) * (config.query_heads * size)
        offsets = (tokens * config.query_heads + heads)[:, None] * size + values
        q = tl.load(queries + first + offsets, mask=mask, other=0.0)
        sums, peaks, weights = _weighted_values(tables, arena, tile, q, tokens, layer, kv_head, window, config)

        splits = load_int(tile + t.KEY_SPLITS)
        if splits == 1:
            store(out + first + offsets, sums * (1 / weights)[:, None], mask)
        else:
            slots = (load_int(tile + t.FIRST_SLOT) + tokens * splits) * config.query_heads + heads
            tl.store(split_sums + slots[:, None] * size + values, sums, mask=mask)
            tl.store(split_weights + slots * 2, peaks, mask=live)
            tl.store(split_weights + slots * 2 + 1, weights, mask=live)


@inline
def _weighted_values(tables, arena, tile, q, tokens, layer, kv_head, window, config: tl.constexpr):
    """Gives each line's sum of 2^(score - peak) * V over the tile's keys, its peak, and its sum of weights."""
    size: tl.constexpr = config.head_size
    first_position, blocks = load_int(tile + t.FIRST_POSITION), tables + load_int(tile + t.BLOCKS)
    last_position = first_position + load_int(tile + t.ROW_COUNT) - 1
    start = tl.maximum(first_position - window + 1, 0)
    split_blocks = ceil_div(ceil_div(last_position + 1 - start, config.block_keys), load_int(tile + t.KEY_SPLITS))
    start += load_int(tile + t.KEY_SPLIT) * split_blocks * config.block_keys
    stop = tl.minimum(last_position + 1, start + split_blocks * config.block_keys)

    values = tl.arange(0, config.padded_head_size)[None, :]
    head = layer * config.kv_heads + kv_head
    sums = tl.full(q.shape, 0.0, tl.float32)
    peaks, weights = tl.full((config.lines,), _NO_SCORE, tl.float32), tl.full((config.lines,), 0.0, tl.float32)
    # Each turn reads the next turn's block offsets. Otherwise Triton would spend half of its stages on those.
    block_offsets = _block_offsets(blocks, start, stop, config.block_keys)
    for first_key in loop(start, stop, config.block_keys, num_stages=config.stages):
        keys = first_key + tl.arange(0, config.block_keys)
        key_rows = stored_rows(arena, block_offsets, head, 0, keys, config)
        pointers, mask = key_rows[:, None] + values, (keys < stop)[:, None] & (values < size)
        k = convert(tl.load(pointers, mask=mask, other=0.0), q.dtype)
        v = convert(tl.load(pointers + t.KEYS_IN_BLOCK * size, mask=mask, other=0.0), q.dtype)
        if config.int8_kv:
            key_scales, value_scales = load_scales(arena, block_offsets, head, keys, keys < stop, config)
        block_offsets = _block_offsets(blocks, first_key + config.block_keys, stop, config.block_keys)

        scores = dot(q, tl.trans(k), tl.full((config.lines, config.block_keys), 0.0, tl.float32))
        if config.int8_kv:
            scores *= key_scales[None, :]
        if config.softcap is None:
            scores *= config.scale * _LOG2_E
        else:
            scores = softcap(scores * config.scale, config.softcap) * _LOG2_E
        # Only a block on the diagonal, or at the window's far edge, has keys that some query must not see.
        if (first_key + config.block_keys > first_position + 1) | (last_position - first_key >= window):
            distance = (first_position + tokens)[:, None] - keys[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.reduce(scores, 1, MAX))
        fade, shares = tl.exp2(peaks - new_peaks), tl.exp2(scores - new_peaks[:, None])
        scaled = shares * (value_scales * _SCALE_BOOST)[None, :] if config.int8_kv else shares
        sums = dot(narrow(scaled, v.dtype), v, sums * fade[:, None])
        peaks, weights = new_peaks, weights * fade + tl.reduce(shares, 1, SUM)
    return sums * (1 / _SCALE_BOOST) if config.int8_kv else sums, peaks, weights


@inline
def _block_offsets(blocks, first_key, stop, block_keys: tl.constexpr):
    keys = first_key + tl.arange(0, block_keys)
    return tl.load(blocks + keys // t.KEYS_IN_BLOCK, mask=keys < stop, other=0)


@triton.jit
def merge(tables, out, split_sums, split_weights, config: tl.constexpr):
    """Joins each split row's results in a fixed order. The grid is [share of those rows, query head]."""
    follow_earlier_kernels()
    merges, count = tables + load_int(tables + t.MERGES), load_int(tables + t.MERGES + 1)
    splits, values = tl.arange(0, t.MAX_KEY_SPLITS), tl.arange(0, config.padded_head_size)
    for index in loop(tl.program_id(0), count, tl.num_programs(0)):
        row = merges + index * t.MERGE_COLUMNS
        live, inside = splits < load_int(row + t.MERGED_SPLITS), values < config.head_size
        slots = (load_int(row + t.MERGED_SLOT) + splits) * config.query_heads + tl.program_id(1)
        peaks = tl.load(split_weights + slots * 2, mask=live, other=_NO_SCORE)
        weights = load_float(split_weights + slots * 2 + 1, live)
        sums = load_float(
            split_sums + slots[:, None] * config.head_size + values[None, :], live[:, None] & inside[None, :]
        )
        fades = tl.exp2(peaks - tl.reduce(peaks, 0, MAX))
        merged = tl.reduce(sums * fades[:, None], 0, SUM) / tl.reduce(fades * weights, 0, SUM)
        head = tl.load(row + t.MERGED_ROW) * config.query_heads + tl.program_id(1)
        store(out + head * config.head_size + values, merged, inside)
