"""The second half of a linear layer, a row at a time: add the adapter's part, and do what consumes the sum."""

import numpy as np

from lora_cache.adapters.layout import ABSENT, BIAS_OFFSET, GAIN_OFFSET, MODULE_COLUMNS, RANK
from lora_cache.kernels.cpu.attention import softcap
from lora_cache.kernels.cpu.experts import mix_row, route_row, scatter_row
from lora_cache.kernels.cpu.kv_cache import store_head
from lora_cache.kernels.cpu.primitives import Pointer, address_of, call_address, f32, floats, integers, kernel, stored
from lora_cache.kernels.cpu.records import (
    FINISH_EMBED,
    FINISH_LOGITS,
    FINISH_QKV,
    FINISH_RESIDUAL,
    FINISH_ROUTER,
    FINISH_SQUARES,
    FINISH_UP,
    KEEP_OUTPUTS,
    MIX,
    NORMALISE,
    PREPARE_INPUT,
    SCATTER,
    Record,
)
from lora_cache.kernels.cpu.vectors import exp
from lora_cache.step.batch import LAYOUT, SEGMENT_COLUMNS, VECTORS
from lora_cache.step.limits import BLOCK_TOKENS

_GELU_SCALE, _GELU_CUBIC = f32(2 * np.sqrt(2 / np.pi)), f32(0.044715)


@kernel
def _add(y: Pointer, x: Pointer, count: int, scale: np.float32) -> None:
    for index in range(count):
        y[index] += scale * x[index]


@kernel
def _combine(phase: Record, step: Record, tile: Pointer, y: Pointer, delta: Pointer, arena: Pointer) -> None:
    """y = (1 + gain) * (y + delta + scale * bias), for each module that the tile's adapter targets."""
    layout, vectors = integers(step.layouts) + 2 * tile[LAYOUT], stored(step.arena + tile[VECTORS], arena)
    first, column = y, 0
    for index in range(phase.linear.modules):
        target, width = phase.linear.first_target + index, integers(phase.linear.widths)[index]
        module = integers(layout[0]) + target * MODULE_COLUMNS
        if module[RANK]:
            _add(y, delta, width, f32(1))
        if module[BIAS_OFFSET] != ABSENT:
            _add(y, vectors + module[BIAS_OFFSET], width, floats(layout[1])[target])
        if module[GAIN_OFFSET] != ABSENT:
            gain = vectors + module[GAIN_OFFSET]
            for value in range(width):
                y[value] += y[value] * gain[value]
        # An expert's last target spans the two before it, so its outputs start again from the first.
        column = 0 if column + width == phase.linear.outputs else column + width
        y, delta = first + column, delta + width


@kernel
def _saved_or_base(step: Record, norm_start: int, entry: int, base: int) -> int:
    """Returns the address of a norm's weight or bias for one row."""
    offset = ABSENT if norm_start == ABSENT else integers(step.norm_offsets)[norm_start + entry]
    address: int = base if offset == ABSENT else step.arena + offset
    return address


@kernel
def _normalise(values: Pointer, norm: Record, step: Record, norm_start: int, arena: Pointer) -> None:
    if not norm.weight:
        return
    size, offset = norm.size, norm.weight_offset
    weight = stored(_saved_or_base(step, norm_start, 2 * norm.index, norm.weight), arena)
    mean, squares = f32(0), f32(0)
    if norm.bias:
        for index in range(size):
            mean += values[index]
        mean /= f32(size)
    for index in range(size):
        squares += (values[index] - mean) * (values[index] - mean)
    scale = f32(1) / np.sqrt(squares / f32(size) + norm.epsilon)
    for index in range(size):
        values[index] = (values[index] - mean) * scale * (offset + weight[index])
    if norm.bias:
        _add(values, stored(_saved_or_base(step, norm_start, 2 * norm.index + 1, norm.bias), arena), size, f32(1))


@kernel
def _copy(target: Pointer, source: Pointer, count: int, scale: np.float32) -> None:
    for index in range(count):
        target[index] = source[index] * scale


@kernel
def _scale(values: Pointer, count: int, factor: np.float32) -> None:
    for index in range(count):
        values[index] *= factor


@kernel
def _sum_squares(values: Pointer, count: int) -> np.float32:
    total = f32(0)
    for index in range(count):
        total += values[index] * values[index]
    return total


@kernel
def _normalise_across_heads(
    values: Pointer, count: int, mean_square: np.float32, norm: Record, step: Record, norm_start: int, arena: Pointer
) -> None:  # fmt: skip
    weight = stored(_saved_or_base(step, norm_start, 2 * norm.index, norm.weight), arena) + norm.first
    scale = f32(1) / np.sqrt(mean_square + norm.epsilon)
    for index in range(count):
        values[index] *= scale * (norm.weight_offset + weight[index])


@kernel
def _finish_qkv(phase: Record, step: Record, row: int, norm_start: int, heads: Pointer, arena: Pointer) -> None:
    size, half = step.head_size, phase.rotated
    cos = floats(phase.rotations) + row * (2 * half + 1)
    sin, queries, keys = cos + half, step.query_heads * size, step.kv_heads * size
    if phase.source.address:  # The norms are across heads, and FINISH_SQUARES has left their mean squares here.
        means = floats(phase.source.address) + row * phase.source.stride
        _normalise_across_heads(heads, queries, means[0], phase.first_norm, step, norm_start, arena)
        _normalise_across_heads(heads + queries, keys, means[1], phase.second_norm, step, norm_start, arena)
    for index in range(step.query_heads + step.kv_heads):
        head = heads + index * size
        if not phase.source.address:
            norm = phase.first_norm if index < step.query_heads else phase.second_norm
            _normalise(head, norm, step, norm_start, arena)
        for pair in range(half):
            low, high = head[pair], head[pair + half]
            head[pair], head[pair + half] = low * cos[pair] - high * sin[pair], high * cos[pair] + low * sin[pair]
    if half and sin[half] != 1:  # The queries' factor follows the sines.
        _scale(heads, queries, sin[half])
    block, slot = (
        stored(step.arena + integers(step.row_blocks)[row], arena),
        integers(step.positions)[row] % BLOCK_TOKENS,
    )
    for kv_head in range(step.kv_heads):
        key = heads + (step.query_heads + kv_head) * size
        store_head(step, block, phase.layer, kv_head, slot, key, key + step.kv_heads * size)


@kernel
def _activate(target: Pointer, y: Pointer, outputs: int, gated: int, gelu: int) -> None:
    # Both are x * sigmoid(x * (linear + cubic * x^2)).
    linear, cubic = (_GELU_SCALE, _GELU_SCALE * _GELU_CUBIC) if gelu else (f32(1), f32(0))
    width = outputs // 2 if gated else outputs
    up = y + (outputs - width)
    for index in range(width):
        x = y[index]
        factor = up[index]
        target[index] = x * (factor if gated else f32(1)) / (f32(1) + exp(-x * (linear + cubic * x * x)))


@kernel
def finish_row(phase: Record, step: Record, rows: Record, row: int, arena: Pointer) -> None:
    kind, outputs = phase.kind, phase.linear.outputs
    y = floats(phase.product.address) + row * phase.product.stride
    target = floats(phase.target.address) + row * phase.target.stride
    hidden = floats(phase.hidden.address) + row * phase.hidden.stride
    if outputs:
        tile = integers(rows.row_tiles)[row]
        if tile >= 0:
            delta = floats(phase.delta.address) + row * phase.delta.stride
            _combine(phase, step, integers(rows.tiles) + tile * SEGMENT_COLUMNS, y, delta, arena)
        if phase.linear.bias:
            _add(y, stored(phase.linear.bias, arena), outputs, f32(1))

    norm_start = integers(rows.norm_starts)[row] if rows.norm_starts else ABSENT
    if kind == FINISH_EMBED:
        if step.saved_embeddings and integers(step.saved_embeddings)[row] != ABSENT:
            _copy(y, stored(step.arena + integers(step.saved_embeddings)[row], arena), outputs, f32(1))
        _copy(target, y, outputs, step.embedding_multiplier)
        if phase.position_embedding:
            positions = stored(phase.position_embedding, arena)
            _add(target, positions + integers(step.positions)[row] * outputs, outputs, f32(1))
    elif kind == FINISH_QKV:
        _finish_qkv(phase, step, row, norm_start, y, arena)
    elif kind == FINISH_UP:
        _activate(target, y, outputs, step.gated, step.gelu)
    elif kind in (FINISH_RESIDUAL, NORMALISE):
        _normalise(y, phase.first_norm, step, norm_start, arena)
        _add(hidden, y, outputs, step.residual_multiplier)
        _copy(target, hidden, phase.second_norm.size, f32(1))
        _normalise(target, phase.second_norm, step, norm_start, arena)
    elif kind == FINISH_LOGITS:
        if step.logit_multiplier != 1:
            _scale(y, outputs, step.logit_multiplier)
        if step.logit_softcap != 0:
            softcap(y, outputs, step.logit_softcap)
    elif kind == FINISH_SQUARES:
        # Under tensor parallelism these are summed over the devices, each of which has as many values.
        queries, keys = step.query_heads * step.head_size, step.kv_heads * step.head_size
        target[0] = _sum_squares(y, queries) / f32(queries * step.devices)
        target[1] = _sum_squares(y + queries, keys) / f32(keys * step.devices)
    elif kind == FINISH_ROUTER:
        route_row(phase, step, row, y)
    elif kind == SCATTER:
        scatter_row(phase, step, row)
    elif kind == MIX:
        mix_row(phase, step, row)
    elif kind == PREPARE_INPUT:
        source = floats(phase.source.address) + row * phase.source.stride
        call_address(phase.packed.prepare_input, phase.linear.weight, address_of(source), address_of(target))
    elif kind == KEEP_OUTPUTS:
        stride = phase.source.stride
        _copy(target, floats(phase.source.address) + integers(step.output_rows)[row] * stride, stride, f32(1))
