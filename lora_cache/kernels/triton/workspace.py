"""The fixed buffers of a step, the shapes of its CUDA graphs, and the memory that they all take."""

import torch

from lora_cache.adapters.layout import MAX_ADDED_TOKENS
from lora_cache.kernels.collectives import gathering_bytes
from lora_cache.kernels.triton import tables
from lora_cache.kernels.triton.expert_lora import RUN_COLUMNS, SHRUNK_VALUES
from lora_cache.kernels.triton.moves import SCRATCH_BYTES
from lora_cache.kernels.triton.routing import OWNER_COLUMNS
from lora_cache.kernels.triton.sampler import kept_bytes, passing_bytes
from lora_cache.kernels.triton.tables import StepShape
from lora_cache.models.spec import LayerSpec, MixtureSpec, ModelSpec, RopeSpec, Stack
from lora_cache.step.limits import BatchLimits

_DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)
_PREFILL_ROWS = (64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
_GRAPHS_PER_DOUBLING = 8  # beyond those, so that padding adds at most an eighth
# A quantised matrix is unpacked for cuBLAS in parts of this size. Its rows are counted in whole blocks.
_MOST_UNPACKED_BYTES, _UNPACKED_ROWS = 64 << 20, 64
_SAVED_HEAD_BYTES_PER_LOGIT = 2 + 4  # a 16-bit product, and the same in float32

# Allowances for what CUDA and torch take unseen. `make gpu-check` holds their sum against the driver's own count.
_MIB = 1 << 20
_CUBLAS_BYTES = 40 * _MIB  # for each pair of thread and stream: loading, capturing, serving
_KERNEL_CODE_BYTES = 192 * _MIB
GRAPH_BYTES_PER_LAUNCH = 16 << 10
_LAUNCHES_PER_LAYER = 18
_LAUNCHES_PER_MIXTURE = 7  # more than a dense MLP's
_NCCL_BYTES = 768 * _MIB  # its kernels, its buffers and its part of the graphs
_ROUNDING_BYTES_PER_LAYER = 4 * 2 * _MIB  # torch rounds each matrix up to 2 MiB


def buffer_sizes(spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits) -> dict[str, tuple[int, torch.dtype]]:
    rows, outputs = limits.max_batch_tokens, limits.max_output_rows
    hidden, queries = spec.hidden_size, spec.query_heads * spec.head_size
    stacks = [each for layer in spec.layers for each in _stacks(layer)]
    widest = max(lines * sum(module.outputs for module in stack) for stack, lines in stacks)
    is_shard = spec.shard is not None
    has_post_norms = any(layer.attention_post_norm or layer.mlp_post_norm for layer in spec.layers)
    keeps_updates = is_shard or has_post_norms or bool(spec.mixtures)
    split_heads = tables.split_slots(spec.query_heads) * spec.query_heads
    partial_sums = tables.max_partial_rows(limits) * max(len(stack) for stack, _ in stacks) * tables.RANK_BLOCK.value
    packings = [(spec.head.packing, 1), *((stack[0].packing, lines) for stack, lines in stacks)]
    gathered = [lines * packing.columns for packing, lines in packings if packing and packing.gathers]
    return _mixture_buffer_sizes(spec, dtype, limits) | {
        "tables": (tables.max_table_entries(limits, spec), torch.int64),
        "partials": (partial_sums, torch.float32),
        "hidden": (rows * hidden, torch.float32),
        "normalised": (rows * hidden, dtype),
        "base": (max(rows * widest, outputs * spec.vocab_size), dtype),
        "gathered": (rows * max(gathered, default=0), dtype),
        # A step that reads quantised weights in place keeps its partial sums in this buffer instead.
        "unpacked": (max(_unpacking(stack, dtype)[1] for stack in _multiplied(spec)), torch.uint8),
        "update": (rows * hidden * keeps_updates, torch.float32),
        "foreign_rows": (rows * is_shard, torch.bool),
        "queries": (rows * queries, dtype),
        "squares": (rows * (spec.query_heads + spec.kv_heads) * _normalises_across_heads(spec), torch.float32),
        "attended": (rows * queries, dtype),
        "split_sums": (split_heads * spec.head_size, torch.float32),
        "split_weights": (split_heads * 2, torch.float32),
        "activated": (rows * max(_active(layer) * layer.mlps[0].down.inputs for layer in spec.layers), dtype),
        "output_attended": (outputs * queries, dtype),
        "output_hidden": (outputs * hidden, torch.float32),
        "logits": (outputs * (spec.vocab_size + MAX_ADDED_TOKENS), torch.float32),
    }


def _mixture_buffer_sizes(
    spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits
) -> dict[str, tuple[int, torch.dtype]]:
    if not spec.mixtures:
        return {}
    rows, active = limits.max_batch_tokens, max(mixture.active for mixture in spec.mixtures)
    experts = max(len(mixture.experts) for mixture in spec.mixtures)
    return {
        "router_logits": (rows * experts, torch.float32),
        "chosen": (rows * active, torch.int32),
        "shares": (rows * active, torch.float32),
        "owners": (rows * OWNER_COLUMNS.value, torch.int32),
        "members": (experts * rows, torch.int32),
        "member_counts": (experts, torch.int32),
        "runs": (experts * rows * RUN_COLUMNS.value, torch.int32),
        "run_counts": (experts, torch.int32),
        "shrunk": (tables.max_partial_rows(limits) * active * SHRUNK_VALUES.value, dtype),
    }


def _active(layer: LayerSpec) -> int:
    return layer.mlp.active if isinstance(layer.mlp, MixtureSpec) else 1


def _stacks(layer: LayerSpec) -> list[tuple[Stack, int]]:
    """Pairs each stack with how many lines of input it has for each row. One expert stands for all."""
    mlp, lines = layer.mlps[0], _active(layer)
    return [(layer.qkv, 1), ((layer.attention_out,), 1), (mlp.up, lines), ((mlp.down,), lines)]


def _normalises_across_heads(spec: ModelSpec) -> bool:
    return any(norm.across_heads for norm in spec.norms)


def _unpacking(stack: Stack, dtype: torch.dtype) -> tuple[int, int]:
    """Returns the most parts in which a stack is unpacked, and the bytes of one. Plain stacks and experts have none."""
    if not (packing := stack[0].packing) or stack[0].mixture_part:
        return 0, 0
    block_bytes = _UNPACKED_ROWS * packing.columns * dtype.itemsize
    blocks = -(-sum(module.outputs for module in stack) // _UNPACKED_ROWS)
    part_blocks = min(blocks, max(_MOST_UNPACKED_BYTES // block_bytes, 1))
    return -(-blocks // part_blocks), part_blocks * block_bytes


def _multiplied(spec: ModelSpec) -> list[Stack]:
    return [*(stack for layer in spec.layers for stack, _ in _stacks(layer)), (spec.head,)]


def _added_launches(stack: Stack, dtype: torch.dtype) -> int:
    """Where a plain stack takes one matmul, a quantised one takes two launches for each part, and may gather first."""
    packing = stack[0].packing
    return max(2 * _unpacking(stack, dtype)[0] - 1, 0) + packing.gathers if packing else 0


def rotation_table(rope: RopeSpec, positions: int) -> torch.Tensor:
    """[position, short or long, cosine or sine, frequency]. Only longrope has long frequencies.

    A GPU's fast sine is wrong for large angles, and its exact one slow.
    """
    frequencies = [each for each in (rope.inverse_frequencies, rope.long_frequencies) if each]
    angles = torch.arange(positions).float()[:, None, None] * torch.tensor(frequencies, dtype=torch.float32)
    return torch.stack([angles.cos(), angles.sin()], dim=2) * rope.magnitude


def graph_shapes(limits: BatchLimits) -> list[StepShape]:
    """A step is padded to the first of these that covers it. The last covers every step."""
    prefill_rows = list(_PREFILL_ROWS)
    while (last := prefill_rows[-1]) < limits.max_batch_tokens:
        prefill_rows += range(last, 2 * last + 1, last // _GRAPHS_PER_DOUBLING)
    sizes = {(min(rows, limits.max_batch_size, limits.max_batch_tokens), False) for rows in _DECODE_ROWS}
    sizes |= {(min(rows, limits.max_batch_tokens), True) for rows in prefill_rows}
    return sorted(
        StepShape(rows, min(rows, limits.max_output_rows), prefills, adapters)
        for rows, prefills in sizes
        for adapters in (False, True)
    )


def graph_bytes(spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits) -> int:
    """The embedding and the head count as one more layer."""
    launches = (len(spec.layers) + 1) * (_LAUNCHES_PER_LAYER + _normalises_across_heads(spec))
    launches += len(spec.mixtures) * _LAUNCHES_PER_MIXTURE
    launches += sum(_added_launches(stack, dtype) for stack in _multiplied(spec))
    return len(graph_shapes(limits)) * launches * GRAPH_BYTES_PER_LAUNCH


def serving_bytes(spec: ModelSpec, limits: BatchLimits) -> int:
    """The part of the workspace that torch allocates only while serving."""
    rows, columns = limits.max_output_rows, spec.whole_vocab_size + MAX_ADDED_TOKENS
    # A saved head's products have been freed by the time that sampling starts.
    heads_or_sampling = max(rows * columns * _SAVED_HEAD_BYTES_PER_LOGIT, passing_bytes(rows, columns))
    return heads_or_sampling + gathering_bytes(spec, limits) + _CUBLAS_BYTES


def workspace_bytes(spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits) -> int:
    buffers = sum(count * kind.itemsize for count, kind in buffer_sizes(spec, dtype, limits).values())
    ropes = {layer.rope for layer in spec.layers if layer.rope is not None}
    rotations = sum(
        limits.max_model_len * 2 * len(rope.inverse_frequencies + rope.long_frequencies) * 4 for rope in ropes
    )
    unseen = 2 * _CUBLAS_BYTES + _KERNEL_CODE_BYTES + (len(spec.layers) + 1) * _ROUNDING_BYTES_PER_LAYER
    unseen += graph_bytes(spec, dtype, limits)
    unseen += _NCCL_BYTES if spec.shard else 0
    penalties = kept_bytes(limits.max_output_rows, spec.whole_vocab_size + MAX_ADDED_TOKENS)
    return buffers + rotations + penalties + SCRATCH_BYTES + serving_bytes(spec, limits) + unseen
