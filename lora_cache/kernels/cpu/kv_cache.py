"""Lays out a KV block, and writes to it.

For each layer and KV head, a block holds the keys as [head_size, BLOCK_TOKENS] and then the values transposed, so that
both of attention's products run along rows. With int8 KV, the keys' scales and then the values' come just before them.
"""

import numpy as np

from lora_cache.kernels.cpu.primitives import Pointer, address_of, bfloats, codes, f32, kernel
from lora_cache.kernels.cpu.records import Record
from lora_cache.kernels.int8_kv import LARGEST_CODE, LEAST_SCALE
from lora_cache.models.spec import KV_SCALE_BYTES
from lora_cache.step.limits import BLOCK_TOKENS

SCALES_BYTES = 2 * BLOCK_TOKENS * KV_SCALE_BYTES


@kernel
def keys_in_block(step: Record, layer: int, kv_head: int) -> int:
    """Returns the offset of a head's keys within a block, counted in stored values."""
    scales = SCALES_BYTES if step.int8_kv else 0
    return int((scales + 2 * BLOCK_TOKENS * step.head_size) * (layer * step.kv_heads + kv_head) + scales)


@kernel
def store_head(step: Record, block: Pointer, layer: int, kv_head: int, slot: int, key: Pointer, value: Pointer) -> None:
    """Stores one token's key and value. `block` points to values of the serving dtype."""
    size, first = step.head_size, keys_in_block(step, layer, kv_head)
    if step.int8_kv:
        keys, scales = codes(address_of(block) + first), bfloats(address_of(block) + first - SCALES_BYTES) + slot
        scales[0], scales[BLOCK_TOKENS] = _scale_for(key, size), _scale_for(value, size)
        _store_divided(keys, slot, size, key, scales[0], value, scales[BLOCK_TOKENS])
    else:
        _store_divided(block + first, slot, size, key, f32(1), value, f32(1))


@kernel
def _scale_for(head: Pointer, size: int) -> np.float32:
    # Magnitudes are ordered as their bits are, with NaN above all.
    peak = np.int32(0)
    for index in range(size):
        peak = max(peak, f32(abs(head[index])).view(np.int32))
    scale = np.int32(peak).view(np.float32) / f32(LARGEST_CODE)
    return f32(LEAST_SCALE) if scale < f32(LEAST_SCALE) else scale


@kernel
def _store_divided(
    keys: Pointer, slot: int, size: int, key: Pointer, key_scale: np.float32, value: Pointer, value_scale: np.float32
) -> None:
    for index in range(size):
        keys[index * BLOCK_TOKENS + slot] = key[index] / key_scale
    values = keys + (BLOCK_TOKENS + slot) * size
    for index in range(size):
        values[index] = value[index] / value_scale
