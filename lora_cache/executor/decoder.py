"""The one forward pass that every family runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from lora_cache.kernels.interface import Attention, Kernels, Linear, Mixture, Norm, RowsT
from lora_cache.models.checkpoint import ReadTensor
from lora_cache.models.formats.packed import PackedMatrix, stacked
from lora_cache.models.spec import LayerSpec, MixtureSpec, MlpSpec, Module, NormSpec
from lora_cache.models.tensor_file import scratch


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    attention: Attention
    attention_out: Linear
    attention_post_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp | Mixture
    mlp_post_norm: Norm | None


class Decoder(Generic[RowsT]):
    """Loads the weights a matrix at a time, so that there is never a second copy of the model.

    `read_packed` gives the matrix of a module that has a packing, with its rows in the order in which they are served.
    """

    def __init__(
        self, kernels: Kernels[RowsT], read: ReadTensor, read_packed: Callable[[Module], PackedMatrix] | None = None
    ) -> None:
        self._kernels, self._read, self._read_packed = kernels, read, read_packed
        spec = kernels.spec
        # The largest matrices come first, while there is most room for their passing copies.
        table = self._weight(spec.embedding)
        self.embedding = self._linear(spec.embedding, weight=table)
        self.head = self._linear(spec.head, weight=table if spec.tied_head else None)
        self.position_embedding = None
        if spec.position_embedding is not None:
            self.position_embedding = read_matrix(read, spec.position_embedding).T.to(kernels.device)
        self.layers = [self._layer(index, layer) for index, layer in enumerate(spec.layers)]
        self.final_norm = self._norm(spec.final_norm)

    def forward(self) -> RowsT:
        kernels = self._kernels
        following_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.final_norm]
        hidden = kernels.embed(self.embedding, self.position_embedding)
        x = kernels.normalise(hidden, self.layers[0].attention_norm)
        for layer, following_norm in zip(self.layers, following_norms, strict=True):
            x = kernels.attend(kernels.project_qkv(x, layer.qkv, layer.attention), layer.attention)
            if layer is self.layers[-1]:
                x, hidden = kernels.keep_outputs(x, hidden)
            x = kernels.project_residual(x, layer.attention_out, layer.attention_post_norm, hidden, layer.mlp_norm)
            if isinstance(layer.mlp, Mixture):
                x = kernels.mix_experts(x, layer.mlp, layer.mlp_post_norm, hidden, following_norm)
            else:
                x = kernels.project_up(x, layer.mlp.up)
                x = kernels.project_residual(x, layer.mlp.down, layer.mlp_post_norm, hidden, following_norm)
        return kernels.project_logits(x, self.head)

    def _layer(self, index: int, spec: LayerSpec) -> Layer:
        def optional(norm: NormSpec | None) -> Norm | None:
            return None if norm is None else self._norm(norm)

        return Layer(
            attention_norm=optional(spec.attention_norm),
            qkv=self._linear(*spec.qkv),
            attention=Attention(index, optional(spec.query_norm), optional(spec.key_norm), spec.rope, spec.window),
            attention_out=self._linear(spec.attention_out),
            attention_post_norm=optional(spec.attention_post_norm),
            mlp_norm=optional(spec.mlp_norm),
            mlp=self._mlp(spec.mlp),
            mlp_post_norm=optional(spec.mlp_post_norm),
        )

    def _mlp(self, spec: MlpSpec | MixtureSpec) -> Mlp | Mixture:
        if isinstance(spec, MlpSpec):
            return Mlp(self._linear(*spec.up), self._linear(spec.down))
        up = self._kernels.load_experts(len(spec.experts), (self._linear(*each.up) for each in spec.experts))
        down = self._kernels.load_experts(len(spec.experts), (self._linear(each.down) for each in spec.experts))
        return Mixture(spec, self._linear(spec.router), up, down)

    def _linear(self, *stack: Module, weight: Tensor | PackedMatrix | None = None) -> Linear:
        kernels, first = self._kernels, stack[0]
        if weight is None:
            weight = self._weight(*stack)
        bias = None
        if first.has_bias:
            biases = [in_served_order(each, self._read(f"{each.path}.bias", (each.outputs,))) for each in stack]
            bias = torch.cat(biases).to(kernels.device)
        widths = tuple(module.outputs for module in stack)
        values, packed = (weight.codes, weight) if isinstance(weight, PackedMatrix) else (weight, None)
        return Linear(values, bias, first.inputs, kernels.spec.target_index[first.path], widths, packed)

    def _weight(self, *stack: Module) -> Tensor | PackedMatrix:
        kernels, first = self._kernels, stack[0]
        if first.packing:
            assert self._read_packed is not None
            return kernels.load_packed(stacked([self._read_packed(module) for module in stack], first.path))
        matrix = _stacked([read_matrix(self._read, module) for module in stack])
        return kernels.load_matrix(matrix.T if first is kernels.spec.embedding else matrix)

    def _norm(self, spec: NormSpec) -> Norm:
        def vector(kind: str) -> Tensor:
            return self._read(f"{spec.path}.{kind}", (spec.size,)).to(self._kernels.device)

        index = self._kernels.spec.norm_index[spec.path]
        return Norm(spec, index, vector("weight"), vector("bias") if spec.centred else None)


def read_matrix(read: ReadTensor, module: Module) -> Tensor:
    """W as [outputs, inputs], however the checkpoint stores it."""
    if module.stored_transposed:
        return in_served_order(module, read(f"{module.path}.weight", (module.inputs, module.outputs)).T)
    return in_served_order(module, read(f"{module.path}.weight", (module.outputs, module.inputs)))


def in_served_order(module: Module, rows: Tensor) -> Tensor:
    return rows if module.row_order is None else rows[list(module.row_order)]


def _stacked(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    shape = sum(map(len, parts)), parts[0].shape[1]
    return torch.cat(parts, out=scratch(shape, parts[0].dtype) if parts[0].is_cpu else None)
