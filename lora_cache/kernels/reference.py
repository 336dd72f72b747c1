"""The kernels in plain torch and float32: the definition that the fast back ends are tested against."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lora_cache.adapters.layout import ABSENT, MAX_ADDED_TOKENS
from lora_cache.kernels.collectives import gathering_bytes, summing_bytes, with_own_tokens
from lora_cache.kernels.int8_kv import quantise_heads
from lora_cache.kernels.interface import Attention, Kernels, Linear, Mixture, Norm, with_known_tokens
from lora_cache.kernels.saved import SAVED_HEAD_BYTES, saved_norm_tables
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.spec import GROUP_UNIT, ModelSpec, RopeSpec
from lora_cache.step.batch import FIRST_ROW, ROW_COUNT, Batch, Table
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits


class Rows(NamedTuple):
    values: Tensor
    segments: Table
    norm_starts: Table  # for each row, as `saved_norm_tables` gives them


class ReferenceKernels(Kernels[Rows]):
    _batch: Batch

    @classmethod
    def workspace_bytes(cls, spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits) -> int:
        widest = max(
            sum(each.outputs for each in layer.modules if each.mixture_part != "expert") for layer in spec.layers
        )
        widest += max((3 * mixture.experts[0].down.inputs + spec.hidden_size for mixture in spec.mixtures), default=0)
        widened_weight = spec.hidden_size * max(spec.vocab_size, widest)
        if spec.weight_format:
            widened_weight *= 3  # Dequantising also makes the codes' bytes and indices.
        activations = 4 * limits.max_batch_tokens * widest
        attention = limits.max_model_len * spec.query_heads * (3 * limits.max_batch_tokens + 4 * spec.head_size)
        logits = 4 * limits.max_output_rows * (spec.whole_vocab_size + MAX_ADDED_TOKENS)
        collectives = gathering_bytes(spec, limits) + summing_bytes(spec, limits)
        return 4 * (widened_weight + activations + attention + logits) + collectives + SAVED_HEAD_BYTES

    def load_packed(self, matrix: PackedMatrix) -> PackedMatrix:
        return matrix.to(self.device)

    def prepare(self, forward: Callable[[], Rows]) -> None:
        self._forward = forward

    def run(self, batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
        batch, self._saved_embeddings = self.saved.with_embeddings(with_known_tokens(batch, last_tokens))
        self._norm_offsets, self._norm_starts = saved_norm_tables(batch, self.dtype.itemsize)
        if self.spec.shard:
            batch, self._foreign_rows = with_own_tokens(batch, self.spec.shard)
        self._batch = batch
        return self._forward().values

    def final_states(self) -> Tensor:
        return self._final_states

    def embed(self, embedding: Linear, position_embedding: Tensor | None) -> Rows:
        tokens, segments = self._on_device(self._batch.token_ids), self._batch.segments
        hidden = embedding.packed.dequantised(tokens) if embedding.packed else embedding.weight[tokens].float()
        self._adapt(hidden, embedding, segments, shrink=lambda rows, a: a.T[tokens[rows]])
        for row in np.flatnonzero(self._saved_embeddings != ABSENT):
            hidden[row] = self._values(int(self._saved_embeddings[row]), 0, embedding.outputs)
        hidden *= self.spec.embedding_multiplier
        if position_embedding is not None:
            hidden += position_embedding[self._on_device(self._batch.positions)]
        if self.spec.shard:
            hidden[torch.from_numpy(self._foreign_rows)] = 0
            self.all_reduce(hidden)
        return Rows(hidden, segments, self._norm_starts)

    def normalise(self, hidden: Rows, norm: Norm | None) -> Rows:
        return hidden._replace(values=self._normalise(hidden.values, norm, hidden.norm_starts))

    def project_qkv(self, x: Rows, linear: Linear, attention: Attention) -> Rows:
        spec = self.spec
        heads = self._linear(x, linear).unflatten(1, (-1, spec.head_size))
        queries, keys, values = heads.split([spec.query_heads, spec.kv_heads, spec.kv_heads], dim=1)
        queries = self._rotate(self._normalise(queries, attention.query_norm, x.norm_starts), attention.rope)
        keys = self._rotate(self._normalise(keys, attention.key_norm, x.norm_starts), attention.rope)
        if (rope := attention.rope) and rope.query_growth:
            lengths = self._on_device(self._batch.positions // rope.original_length).float()
            queries = queries * (1 + rope.query_growth * lengths.log1p())[:, None, None]
        stored = self._kv_as_bytes(torch.stack([keys, values]))
        for first_row, count, first_position, first_block in self._batch.spans.tolist():
            for row, position in enumerate(range(first_position, first_position + count), first_row):
                block = self._block(first_block + position // BLOCK_TOKENS, attention.layer)
                block[:, position % BLOCK_TOKENS] = stored[:, row]
        return x._replace(values=queries)

    def attend(self, queries: Rows, attention: Attention) -> Rows:
        spec, outputs = self.spec, []
        for first_row, count, first_position, first_block in self._batch.spans.tolist():
            length = first_position + count
            blocks = [self._block(first_block + index, attention.layer) for index in range(-(-length // BLOCK_TOKENS))]
            stored = self._kv_from_bytes(torch.cat(blocks, dim=1)[:, :length])
            keys, values = stored.repeat_interleave(spec.query_heads // spec.kv_heads, dim=2)
            scores = torch.einsum("qhd,khd->hqk", queries.values[first_row : first_row + count], keys)
            scores = _softcap(scores * spec.attention_scale, spec.attention_softcap)
            positions = torch.arange(length, device=self.device)
            distance = positions[first_position:, None] - positions
            scores.masked_fill_((distance < 0) | (distance >= (attention.window or length)), -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1))
        return queries._replace(values=torch.cat(outputs))

    def project_up(self, x: Rows, linear: Linear) -> Rows:
        return x._replace(values=self._activate(self._linear(x, linear)))

    def project_residual(
        self, x: Rows, linear: Linear, post_norm: Norm | None, hidden: Rows, norm: Norm | None
    ) -> Rows:
        return self._add_residual(self._linear(x, linear), post_norm, hidden, norm)

    def mix_experts(self, x: Rows, mixture: Mixture, post_norm: Norm | None, hidden: Rows, norm: Norm | None) -> Rows:
        logits = self._linear(x, mixture.router)
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : mixture.spec.active]
        weights = logits.softmax(1).gather(1, chosen)
        if mixture.spec.renormalised:
            weights /= weights.sum(1, keepdim=True)
        update = torch.zeros_like(hidden.values)
        for expert in chosen.unique().tolist():
            rows, choices = (chosen == expert).nonzero(as_tuple=True)
            own = _some_rows(x, rows.cpu().numpy())
            activated = own._replace(values=self._activate(self._expert_up(own, mixture.up[expert])))
            update[rows] += weights[rows, choices, None] * self._linear(activated, mixture.down[expert])
        return self._add_residual(update, post_norm, hidden, norm)

    def keep_outputs(self, attended: Rows, hidden: Rows) -> tuple[Rows, Rows]:
        rows, segments = self._on_device(self._batch.output_rows), self._batch.output_segments
        starts = self._norm_starts[self._batch.output_rows]
        return Rows(attended.values[rows], segments, starts), Rows(hidden.values[rows], segments, starts)

    def project_logits(self, x: Rows, linear: Linear) -> Rows:
        self._final_states = x.values
        return x._replace(
            values=_softcap(self.spec.logit_multiplier * self._linear(x, linear), self.spec.logit_softcap)
        )

    def _expert_up(self, x: Rows, up: Linear) -> Tensor:
        y, fused = self._linear(x, up), replace(up, first_target=up.first_target + 2, widths=(up.outputs,))
        self._adapt(y, fused, x.segments, shrink=lambda rows, a: x.values[rows] @ a.T)
        return y

    def _activate(self, y: Tensor) -> Tensor:
        gate, up = y.chunk(2, dim=1) if self.spec.gated else (y, 1.0)
        silu = self.spec.activation == "silu"
        return (functional.silu(gate) if silu else functional.gelu(gate, approximate="tanh")) * up

    def _add_residual(self, update: Tensor, post_norm: Norm | None, hidden: Rows, norm: Norm | None) -> Rows:
        if self.spec.shard:
            self.all_reduce(update)
        hidden.values.add_(self._normalise(update, post_norm, hidden.norm_starts), alpha=self.spec.residual_multiplier)
        return self.normalise(hidden, norm)

    def _normalise(self, x: Tensor, norm: Norm | None, starts: Table) -> Tensor:
        if norm is None:
            return x

        def for_each_row(base: Tensor, entry: int) -> Tensor:
            vectors = base.float().repeat(len(x), 1)
            for row in np.flatnonzero(starts != ABSENT):
                if (offset := int(self._norm_offsets[starts[row] + entry])) != ABSENT:
                    vectors[row] = self._values(offset, 0, len(base))
            if norm.spec.across_heads:
                return vectors[:, norm.spec.first :][:, : x.shape[1] * x.shape[2]].view_as(x)
            return vectors if x.ndim == 2 else vectors[:, None]

        if norm.spec.centred:
            x = x - x.mean(-1, keepdim=True)
        squares = x.square().mean((1, 2) if norm.spec.across_heads else -1, keepdim=True)
        if norm.spec.across_heads and self.spec.shard:
            self.all_reduce(squares[:, 0])
            squares /= self.spec.devices
        x = x * torch.rsqrt(squares + norm.spec.epsilon)
        x = x * (norm.spec.weight_offset + for_each_row(norm.weight, 2 * norm.index))
        return x if norm.bias is None else x + for_each_row(norm.bias, 2 * norm.index + 1)

    def _linear(self, x: Rows, linear: Linear) -> Tensor:
        if packed := linear.packed:
            inputs = x.values if packed.order is None else x.values[:, packed.order]
            y = (rounded_inputs(inputs) if self.spec.rounds_inputs(packed.packing) else inputs) @ packed.dequantised().T
        else:
            y = x.values @ linear.weight.float().T
        self._adapt(y, linear, x.segments, shrink=lambda rows, a: x.values[rows] @ a.T)
        return y if linear.bias is None else y + linear.bias

    def _adapt(self, y: Tensor, linear: Linear, segments: Table, shrink: Callable[[slice, Tensor], Tensor]) -> None:
        """Turns y = Wx into (1 + gain) * (Wx + scale * (B A x + bias)). `shrink(rows, A)` gives A x."""
        for first_row, count, layout_index, first_piece, vectors in segments.tolist():
            layout, rows = self._batch.layouts[layout_index], slice(first_row, first_row + count)
            for target, part in enumerate(y[rows].split(list(linear.widths), dim=1), linear.first_target):
                rank, row_offset, gain_offset, bias_offset = layout.modules[target].tolist()
                width, delta = part.shape[1], torch.zeros_like(part)
                if pieces := self._batch.piece_offsets[first_piece : first_piece + rank].tolist():
                    stored = torch.stack([self._values(piece, row_offset, linear.inputs + width) for piece in pieces])
                    a, b_transposed = stored.float().split([linear.inputs, width], dim=1)
                    delta = shrink(rows, a) @ b_transposed
                if bias_offset != ABSENT:
                    delta += self._values(vectors, bias_offset, width)
                part += float(layout.scales[target]) * delta
                if gain_offset != ABSENT:
                    part *= 1 + self._values(vectors, gain_offset, width).float()

    def _rotate(self, heads: Tensor, rope: RopeSpec | None) -> Tensor:
        if rope is None:
            return heads
        half, long_rows = len(rope.inverse_frequencies), self._batch.long_rows
        frequencies = torch.tensor(rope.inverse_frequencies, dtype=torch.float32).repeat(len(heads), 1)
        if rope.long_frequencies and long_rows is not None:
            frequencies[torch.from_numpy(long_rows)] = torch.tensor(rope.long_frequencies, dtype=torch.float32)
        angles = (self._on_device(self._batch.positions).float()[:, None] * frequencies.to(self.device))[:, None]
        cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        low, high, rest = heads.split([half, half, self.spec.head_size - 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    def _block(self, index: int, layer: int) -> Tensor:
        """One layer of a KV block, as [key or value, BLOCK_TOKENS, kv_heads, the bytes of a head]."""
        size = BLOCK_TOKENS * self.spec.kv_bytes_per_token(self.dtype.itemsize) // len(self.spec.layers)
        start = int(self._batch.block_offsets[index]) + layer * size
        return self.arena[start : start + size].view(2, BLOCK_TOKENS, self.spec.kv_heads, -1)

    def _kv_as_bytes(self, heads: Tensor) -> Tensor:
        parts = quantise_heads(heads) if self.spec.int8_kv else (heads.to(self.dtype),)
        return torch.cat([part.view(torch.uint8) for part in parts], dim=-1)

    def _kv_from_bytes(self, stored: Tensor) -> Tensor:
        if not self.spec.int8_kv:
            return stored.view(self.dtype).float()
        codes, scales = stored.tensor_split([self.spec.head_size], dim=-1)
        return codes.view(torch.int8) * scales.contiguous().view(torch.bfloat16).float()

    def _values(self, byte_offset: int, first: int, count: int) -> Tensor:
        start = byte_offset + first * self.dtype.itemsize
        return self.arena[start : start + count * self.dtype.itemsize].view(self.dtype)

    def _on_device(self, table: Table) -> Tensor:
        return torch.from_numpy(table).to(self.device)


def _some_rows(x: Rows, rows: Table) -> Rows:
    """Returns these rows, which are in rising order, with the part of each segment that they hold."""
    first = rows.searchsorted(x.segments[:, FIRST_ROW])
    segments = x.segments.copy()
    segments[:, ROW_COUNT] = rows.searchsorted(x.segments[:, FIRST_ROW] + x.segments[:, ROW_COUNT]) - first
    segments[:, FIRST_ROW] = first
    return Rows(x.values[torch.from_numpy(rows)], segments[segments[:, ROW_COUNT] > 0], x.norm_starts[rows])


def _softcap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def rounded_inputs(x: Tensor) -> Tensor:
    """Rounds each GROUP_UNIT values of a row to multiples of their largest magnitude / 127, as --activations int8 does.

    Only the base matrix reads these. An adapter reads `x` itself.
    """
    groups = x.unflatten(1, (-1, GROUP_UNIT))
    peaks = groups.abs().amax(2, keepdim=True).clamp_min(1e-30)
    rounded: Tensor = (groups * (torch.tensor(127.0) / peaks)).round() * (peaks / 127)
    return rounded.flatten(1)
