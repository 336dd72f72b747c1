"""Lays out a KV block, and reads and writes it.

A block is [layer, head, key or value, token, head size]. With int8 KV, each head starts with its scales, as
[token, key or value], so that one load of four bytes gets both of a token's.
"""

import triton.language as tl

from lora_cache.kernels import int8_kv
from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.language import MAX, in_arena, inline, load_float, narrow, store
from lora_cache.models.spec import KV_SCALE_BYTES

_LARGEST_CODE, _LEAST_SCALE = tl.constexpr(int8_kv.LARGEST_CODE), tl.constexpr(int8_kv.LEAST_SCALE)
_SCALES_BYTES = tl.constexpr(2 * t.KEYS_IN_BLOCK.value * KV_SCALE_BYTES)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding this rounds a float32 to an integer, and leaves it in the low bits.


@inline
def stored_rows(arena, blocks, head, is_value, positions, config: tl.constexpr):
    """Points to the key or the value at each position. `head` counts over all layers; `blocks` are byte offsets."""
    rows = (head * 2 + is_value) * t.KEYS_IN_BLOCK + positions % t.KEYS_IN_BLOCK
    if config.int8_kv:
        offsets = (head + 1) * _SCALES_BYTES + rows * config.head_size
        stored = arena.to(tl.pointer_type(tl.int8))
    else:
        stored, offsets = arena, rows * config.head_size
    return in_arena(stored, blocks, offsets, config.kv_alignment)


@inline
def _scale_pairs(arena, blocks, head, positions, config: tl.constexpr):
    offsets = head * (_SCALES_BYTES // 2 + t.KEYS_IN_BLOCK * config.head_size) + positions % t.KEYS_IN_BLOCK * 2
    return in_arena(arena.to(tl.pointer_type(tl.bfloat16)), blocks, offsets, 2 if config.alignment > 1 else 1)


@inline
def load_scales(arena, blocks, head, positions, live, config: tl.constexpr):
    """Gives the scales of the keys at these positions, and those of the values."""
    pairs = _scale_pairs(arena, blocks, head, positions, config)
    return tl.split(load_float(pairs[:, None] + tl.arange(0, 2)[None, :], live[:, None]))


@inline
def store_heads(arena, blocks, heads, is_value, positions, y, live, config: tl.constexpr):
    """Stores each line of y, which is the key or the value of one head of one token."""
    values = tl.arange(0, y.shape[1])[None, :]
    targets = stored_rows(arena, blocks, heads, is_value, positions, config)[:, None] + values
    inside = values < config.head_size
    if config.int8_kv:
        # Magnitudes are ordered as their bits are, with NaN above all.
        peaks = tl.reduce(tl.where(inside, y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0), 1, MAX)
        scales = peaks.to(tl.float32, bitcast=True) / _LARGEST_CODE
        scales = narrow(tl.where(scales < _LEAST_SCALE, _LEAST_SCALE, scales), tl.bfloat16)
        tl.store(_scale_pairs(arena, blocks, heads, positions, config) + is_value, scales, mask=live)
        codes = (y / scales.to(tl.float32)[:, None] + _ROUNDER).to(tl.int32, bitcast=True)
        tl.store(targets, codes.to(tl.int8), mask=live[:, None] & inside)
    else:
        store(targets, y, live[:, None] & inside)
