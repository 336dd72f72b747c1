"""The sizes of the buffers that a step works in."""

from lora_cache.adapters.layout import MAX_ADDED_TOKENS
from lora_cache.kernels.cpu.attention import attention_scratch_bytes
from lora_cache.kernels.cpu.experts import PHASE_BYTES, routing_bytes
from lora_cache.kernels.cpu.packed import prepared_words
from lora_cache.kernels.cpu.product import PRODUCT_SCRATCH_BYTES
from lora_cache.models.spec import MixtureSpec, ModelSpec
from lora_cache.step.limits import BatchLimits

_WIDEST_TILE = 128  # No processor's tile has more columns.


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def stride(columns: int) -> int:
    """Room for any processor's widest tile to spill, and an odd number of cache lines so that rows do not clash."""
    return round_up(columns, _WIDEST_TILE) + 16


def buffer_bytes(spec: ModelSpec, limits: BatchLimits) -> dict[str, int]:
    tokens, outputs = limits.max_batch_tokens, limits.max_output_rows
    hidden, attended = stride(spec.hidden_size), stride(spec.query_heads * spec.head_size)
    product = outputs * stride(spec.vocab_size)
    delta = outputs * stride(spec.vocab_size + MAX_ADDED_TOKENS)
    activated = paired = prepared = 0
    for layer in spec.layers:
        # An expert's buffers have a row for each pair.
        mlp, mlp_rows = layer.mlps[0], tokens * (layer.mlp.active if isinstance(layer.mlp, MixtureSpec) else 1)
        multiplied = [
            (tokens, layer.qkv),
            (tokens, (layer.attention_out,)),
            (mlp_rows, mlp.up),
            (mlp_rows, (mlp.down,)),
        ]
        if isinstance(layer.mlp, MixtureSpec):
            multiplied.append((tokens, (layer.mlp.router,)))
            paired = max(paired, mlp_rows * hidden)
            # The deltas of the gate and the up projection are followed by that of the target which spans both.
            delta = max(delta, mlp_rows * stride(2 * sum(module.outputs for module in mlp.up)))
        activated = max(activated, mlp_rows * stride(mlp.down.inputs))
        for rows, stack in multiplied:
            product = max(product, rows * stride(sum(module.outputs for module in stack)))
        for rows, (first, *_) in (*multiplied, (tokens, (spec.head,))):
            # No processor's form of a prepared input is larger than its floats, so every machine has the same figure.
            if first.packing and prepared_words(spec, first.packing):
                prepared = max(prepared, rows * stride(first.packing.columns))
    values = {
        "prepared": prepared,
        "hidden": tokens * hidden,
        "normed": tokens * hidden,
        "attended": tokens * attended,
        "activated": activated,
        "paired": paired,
        "squares": tokens * stride(2) * any(norm.across_heads for norm in spec.norms),
        "product": product,
        "delta": max(product, delta),
        "output_hidden": outputs * hidden,
        "output_attended": outputs * attended,
    }
    return {name: 4 * count for name, count in values.items()} | routing_bytes(spec, tokens)


def padding_bytes(spec: ModelSpec, value_bytes: int) -> int:
    """Returns the most bytes of zeros that fill up the matrices' last panels, on any processor."""
    stacks = [stack for layer in spec.layers for stack in layer.stacks] + [(spec.head,)]
    matrices = [(sum(module.outputs for module in stack), stack[0].inputs, stack[0].packing) for stack in stacks]
    matrices += [] if spec.tied_head else [(spec.vocab_size, spec.hidden_size, spec.embedding.packing)]
    return sum(
        -rows % _WIDEST_TILE * (packing.row_bytes if packing else inputs * value_bytes)
        for rows, inputs, packing in matrices
    )


def scratch_bytes(spec: ModelSpec) -> int:
    """Returns the size of one thread's own memory. A group's phase is kept at its end."""
    attention = attention_scratch_bytes(spec.query_heads // spec.kv_heads, spec.head_size)
    return round_up(max(attention, PRODUCT_SCRATCH_BYTES + PHASE_BYTES), 4096)
