"""Paged attention, with one kernel for both prefill and decode.

The softmax is computed online, over chunks of keys that start at fixed positions. With int8 KV, both products run on
the codes: the keys' scales then multiply the scores, and the values' scales the softmax's weights.

Decoding is bound by memory. So reading a chunk's keys prefetches its values, and reading its values prefetches the keys
that come next, whether they are of the next chunk, the next head or the next request.
"""

import numpy as np

from lora_cache.kernels.cpu.kv_cache import SCALES_BYTES, keys_in_block
from lora_cache.kernels.cpu.primitives import Pointer, address_of, bfloats, f32, floats, integers, kernel
from lora_cache.kernels.cpu.records import Record
from lora_cache.kernels.cpu.sgmv import strips_together
from lora_cache.kernels.cpu.tiles import STRIP_COLUMNS, TILE_ROWS, WIDE, WIDE_ROWS, multiply_blocks, multiply_gathered
from lora_cache.kernels.cpu.vectors import LANES, exp, softmax_weights
from lora_cache.step.batch import FIRST_BLOCK, FIRST_POSITION, FIRST_ROW, ROW_COUNT, SPAN_COLUMNS
from lora_cache.step.limits import BLOCK_TOKENS

_CHUNK = 256
_TASK_QUERIES = 48
_LOWEST = np.finfo(np.float32).min


def span_tile_tokens(group: int) -> int:
    """Returns the number of tokens in one attention task, when `group` query heads share a KV head."""
    return max(1, _TASK_QUERIES // group)


def attention_scratch_bytes(group: int, head_size: int) -> int:
    queries = span_tile_tokens(group) * group
    return 16 * _CHUNK + 4 * ((2 + TILE_ROWS) * _CHUNK + 2 * queries * (head_size + STRIP_COLUMNS + 1))


@kernel
def _multiply(values: Pointer, factors: Pointer, count: int) -> None:
    for index in range(count):
        values[index] *= factors[index]


@kernel
def _copy_scaled(target: Pointer, source: Pointer, count: int, scale: np.float32) -> None:
    for index in range(count):
        target[index] = source[index] * scale


@kernel
def softcap(values: Pointer, count: int, cap: np.float32) -> None:
    """Replaces each value x with cap * tanh(x / cap)."""
    twice_inverse = f32(2) / cap
    for index in range(count):
        values[index] = cap - f32(2) * cap / (exp(values[index] * twice_inverse) + f32(1))


@kernel
def _first_chunk(phase: Record, tile: Pointer) -> int:
    """Returns the position at which the first chunk that a tile attends to starts."""
    return int(max(0, tile[FIRST_POSITION] - phase.window + 1) // _CHUNK * _CHUNK) if phase.window else 0


@kernel
def _list_next_keys(phase: Record, step: Record, task: int, chunk: int, share_bytes: int, offsets: Pointer) -> int:
    """Finds the keys that are read after this chunk, and returns their KV head.

    For each of this chunk's values, it writes an offset into their blocks. Those of one block are `share_bytes` apart.
    """
    tile = integers(step.span_tiles) + task // step.kv_heads * SPAN_COLUMNS
    keys_left = tile[FIRST_POSITION] + tile[ROW_COUNT] - chunk
    if keys_left > _CHUNK:
        chunk += _CHUNK
    else:
        task = min(task + 1, step.span_tile_count * step.kv_heads - 1)
        tile = integers(step.span_tiles) + task // step.kv_heads * SPAN_COLUMNS
        chunk = _first_chunk(phase, tile)
    blocks, last = integers(step.block_offsets) + tile[FIRST_BLOCK], tile[FIRST_POSITION] + tile[ROW_COUNT] - 1
    for key in range(0, min(keys_left, _CHUNK), BLOCK_TOKENS):
        block = blocks[min(chunk + key, last) // BLOCK_TOKENS]
        for slot in range(BLOCK_TOKENS):
            offsets[key + slot] = block + slot * share_bytes
    return int(task % step.kv_heads)


@kernel
def run_attention(phase: Record, step: Record, task: int, arena: Pointer, scratch: int) -> None:
    """Computes attention for the queries of one KV head, over a few consecutive tokens of one request.

    `arena` has the type in which KV is stored.
    """
    tile, kv_head = integers(step.span_tiles) + task // step.kv_heads * SPAN_COLUMNS, task % step.kv_heads
    size, group = step.head_size, step.query_heads // step.kv_heads
    rows, first_position, stride = tile[ROW_COUNT] * group, tile[FIRST_POSITION], size + STRIP_COLUMNS
    end_position = first_position + tile[ROW_COUNT]
    window = phase.window if phase.window else end_position
    blocks, keys = integers(step.block_offsets) + tile[FIRST_BLOCK], arena + keys_in_block(step, phase.layer, kv_head)
    last_block = (end_position - 1) // BLOCK_TOKENS

    value_offsets = integers(scratch)
    next_offsets = value_offsets + _CHUNK
    key_scales = floats(address_of(next_offsets + _CHUNK))
    value_scales = key_scales + _CHUNK
    scores = value_scales + _CHUNK
    queries = scores + TILE_ROWS * _CHUNK
    outputs = queries + rows * stride
    # A row's peak is its largest score so far. Its total and outputs are scaled to that peak.
    peaks = outputs + rows * stride
    totals = peaks + rows
    value_bytes = address_of(arena + 1) - address_of(arena)
    for row in range(rows):
        head = (tile[FIRST_ROW] + row // group) * phase.source.stride + (kv_head * group + row % group) * size
        _copy_scaled(queries + row * stride, floats(phase.source.address) + head, size, step.attention_scale)
        peaks[row], totals[row] = _LOWEST, f32(0)
    for index in range(rows * stride):
        outputs[index] = f32(0)

    # Each strip of values prefetches its own part of the next keys, and each row of the strip an equal share of that.
    share_bytes = strips_together(rows, size) * STRIP_COLUMNS * value_bytes
    for chunk in range(_first_chunk(phase, tile), end_position, _CHUNK):
        next_head = _list_next_keys(phase, step, task, chunk, share_bytes, next_offsets)
        next_keys = arena + keys_in_block(step, phase.layer, next_head)
        for block in range(chunk // BLOCK_TOKENS, min((chunk + _CHUNK) // BLOCK_TOKENS, last_block + 1)):
            key, offset = block * BLOCK_TOKENS - chunk, blocks[block]
            for slot in range(BLOCK_TOKENS):
                value_offsets[key + slot] = offset + slot * size * value_bytes
            if step.int8_kv:
                scales = bfloats(address_of(keys) + offset - SCALES_BYTES)
                for slot in range(BLOCK_TOKENS):
                    key_scales[key + slot], value_scales[key + slot] = scales[slot], scales[BLOCK_TOKENS + slot]
        for first in range(0, rows, TILE_ROWS):
            count = min(TILE_ROWS, rows - first)
            # These rows attend only to the chunk's keys from `start` to `end`. Later slots of a block may hold garbage.
            start = max(0, first_position + first // group - window + 1 - chunk)
            end = min(_CHUNK, first_position + (first + count - 1) // group + 1 - chunk)
            if start >= end:
                continue
            ahead = 0 if first else size * BLOCK_TOKENS
            key = start // BLOCK_TOKENS * BLOCK_TOKENS
            while key < end:
                width = WIDE if count <= WIDE_ROWS and key + (WIDE - 1) * BLOCK_TOKENS < end else 1
                multiply_blocks(
                    count, width, size, queries + first * stride, stride, keys, blocks + (chunk + key) // BLOCK_TOKENS,
                    scores + key, _CHUNK, ahead,
                )  # fmt: skip
                key += width * BLOCK_TOKENS
            for row in range(first, first + count):
                weights, own = scores + (row - first) * _CHUNK, first_position + row // group - chunk
                if step.int8_kv:
                    _multiply(weights + start, key_scales + start, end - start)
                if step.attention_softcap != 0:
                    softcap(weights + start, end - start, step.attention_softcap)
                before = peaks[row]
                peak, total = softmax_weights(weights, start // LANES * LANES, end, own - window + 1, own + 1, before)
                if step.int8_kv:
                    _multiply(weights + start, value_scales + start, end - start)
                rescale = exp(before - peak)
                peaks[row], totals[row] = peak, totals[row] * rescale + total
                if rescale != 1:
                    for index in range(size):
                        outputs[row * stride + index] *= rescale
            column = 0
            while column < size:
                width = strips_together(count, size - column)
                multiply_gathered(
                    count, width, end - start, scores + start, _CHUNK, keys + (size * BLOCK_TOKENS + column),
                    value_offsets + start, outputs + (first * stride + column), stride, True,
                    next_keys + column * BLOCK_TOKENS, next_offsets + start,
                )  # fmt: skip
                column += width * STRIP_COLUMNS

    for row in range(rows):
        head = (tile[FIRST_ROW] + row // group) * phase.target.stride + (kv_head * group + row % group) * size
        _copy_scaled(floats(phase.target.address) + head, outputs + row * stride, size, f32(1) / totals[row])
