"""Paged attention, with one kernel for both prefill and decode.

The softmax is computed online, over chunks of keys that start at fixed positions. With int8 KV, both products run on
the codes: the keys' scales then multiply the scores, and the values' scales the softmax's weights.
"""

import numpy as np

from lora_cache.kernels.cpu.kv_cache import SCALES_BYTES, keys_in_block
from lora_cache.kernels.cpu.primitives import Pointer, address_of, bfloats, f32, floats, integers, kernel
from lora_cache.kernels.cpu.records import Record
from lora_cache.kernels.cpu.sgmv import multiply_strips
from lora_cache.kernels.cpu.tiles import STRIP_COLUMNS, TILE_ROWS, WIDE, WIDE_ROWS, multiply_blocks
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
    return 8 * _CHUNK + 4 * ((2 + TILE_ROWS) * _CHUNK + 2 * queries * (head_size + STRIP_COLUMNS + 1))


@kernel
def _multiply(values: Pointer, factors: Pointer, count: int) -> None:
    for index in range(count):
        values[index] *= factors[index]


@kernel
def softcap(values: Pointer, count: int, cap: np.float32) -> None:
    """Replaces each value x with cap * tanh(x / cap)."""
    twice_inverse = f32(2) / cap
    for index in range(count):
        values[index] = cap - f32(2) * cap / (exp(values[index] * twice_inverse) + f32(1))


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
    key_scales = floats(address_of(value_offsets + _CHUNK))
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
        for index in range(size):
            queries[row * stride + index] = floats(phase.source.address)[head + index] * step.attention_scale
        peaks[row], totals[row] = _LOWEST, f32(0)
    for index in range(rows * stride):
        outputs[index] = f32(0)

    for chunk in range(max(0, first_position - window + 1) // _CHUNK * _CHUNK, end_position, _CHUNK):
        for block in range(chunk // BLOCK_TOKENS, min((chunk + _CHUNK) // BLOCK_TOKENS, last_block + 1)):
            key = block * BLOCK_TOKENS - chunk
            for slot in range(BLOCK_TOKENS):
                value_offsets[key + slot] = blocks[block] + slot * size * value_bytes
            if step.int8_kv:
                scales = bfloats(address_of(keys) + blocks[block] - SCALES_BYTES)
                for slot in range(BLOCK_TOKENS):
                    key_scales[key + slot], value_scales[key + slot] = scales[slot], scales[BLOCK_TOKENS + slot]
        for first in range(0, rows, TILE_ROWS):
            count = min(TILE_ROWS, rows - first)
            # These rows attend only to the chunk's keys from `start` to `end`. Later slots of a block may hold garbage.
            start = max(0, first_position + first // group - window + 1 - chunk)
            end = min(_CHUNK, first_position + (first + count - 1) // group + 1 - chunk)
            if start >= end:
                continue
            # Reading the keys prefetches their values, and reading the values prefetches the next head's keys.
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
            multiply_strips(
                count, end - start, size, scores + start, _CHUNK, keys + size * BLOCK_TOKENS, value_offsets + start,
                outputs + first * stride, stride, True, ahead,
            )  # fmt: skip

    for row in range(rows):
        head = (tile[FIRST_ROW] + row // group) * phase.target.stride + (kv_head * group + row % group) * size
        share = f32(1) / totals[row]
        for index in range(size):
            floats(phase.target.address)[head + index] = outputs[row * stride + index] * share
