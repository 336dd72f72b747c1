"""What a back end must provide. The decoder is written once against this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from lora_cache.errors import InvalidArgumentError
from lora_cache.kernels.collectives import AllReduce
from lora_cache.kernels.saved import SavedMatrices, has_saved_modules
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.spec import MixtureSpec, ModelSpec, NormSpec, RopeSpec
from lora_cache.step.batch import Batch
from lora_cache.step.limits import BatchLimits

# A back end's own handle on activations: a row for each token of the batch, or for each output row.
RowsT = TypeVar("RowsT")


@dataclass(frozen=True, eq=False)
class Linear:
    """Stacked modules. For each, with the row's adapter: y = (1 + gain) * (Wx + scale * (B A x + bias)) + b."""

    weight: Tensor  # from `Kernels.load_matrix`, or the codes of `packed`
    bias: Tensor | None
    inputs: int
    first_target: int  # the modules are consecutive in `ModelSpec.targets`
    widths: tuple[int, ...]  # each module's outputs
    packed: PackedMatrix | None = None  # from `Kernels.load_packed`, if W is quantised

    @property
    def outputs(self) -> int:
        return sum(self.widths)


@dataclass(frozen=True, eq=False)
class Mixture:
    """A mixture of experts. An expert's `up` stacks its gate and its up projection.

    Such a stack has a third target after those two, which spans both. An adapter has LoRA on it or on them, never both,
    and its LoRA has no gain and no bias.
    """

    spec: MixtureSpec
    router: Linear
    up: tuple[Linear, ...]  # from `Kernels.load_experts`, with one for each expert
    down: tuple[Linear, ...]


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm of the base model. A row whose adapter has saved this norm's weight or bias uses that instead."""

    spec: NormSpec
    index: int  # in `ModelSpec.norms`
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True, eq=False)
class Attention:
    layer: int
    query_norm: Norm | None
    key_norm: Norm | None
    rope: RopeSpec | None
    window: int | None


class Kernels(ABC, Generic[RowsT]):
    """The operations of a forward pass, cut where a back end can fuse the adapter into what consumes it.

    Adapters and KV are read in place from `arena`, the device tier. Bytes that no table points to may be NaN. How a KV
    block orders its values is the back end's own affair. With `spec.int8_kv`, they are those of `quantise_heads`.

    A forward pass makes the same calls whatever the batch, so a back end may record it once and replay it. The result
    of an operation lasts until the next call of the same operation.

    If `spec` is a shard, `embed`, `project_residual` and `mix_experts` each sum their result over the devices with one
    `all_reduce`, and the logits are those of the shard's tokens. Norms across heads need one more for their squares.
    Wherever a norm is None, its input passes unchanged.
    """

    all_reduce: AllReduce  # for a shard, given before `prepare`

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits, arena: Tensor) -> None:
        self.spec = spec
        self.dtype = dtype
        self.limits = limits
        self.arena = arena  # uint8
        self.device = arena.device
        self.saved = SavedMatrices(spec, dtype, arena)

    @classmethod
    @abstractmethod
    def workspace_bytes(cls, spec: ModelSpec, dtype: torch.dtype, limits: BatchLimits) -> int:
        """A bound on the memory that a step takes beside the weights and the arena, logits and sampling included."""

    def load_matrix(self, weight: Tensor) -> Tensor:
        """Takes [outputs, inputs] in `dtype` on the CPU, and returns it as this back end wants it."""
        return weight.to(self.device).contiguous()

    def load_packed(self, matrix: PackedMatrix) -> PackedMatrix:
        """Takes a quantised matrix on the CPU, and returns it in this back end's own order, at the same size."""
        raise InvalidArgumentError("these kernels do not run quantised weights: give --kernels reference")

    def load_experts(self, count: int, linears: Iterator[Linear]) -> tuple[Linear, ...]:
        """Takes the same matrix of each of a layer's `count` experts, loaded as it is asked for. It may move them."""
        return tuple(linears)

    @abstractmethod
    def prepare(self, forward: Callable[[], RowsT]) -> None:
        """Takes the forward pass, and compiles or records all that `run` will need."""

    @abstractmethod
    def run(self, batch: Batch, last_tokens: Tensor | None = None) -> Tensor:
        """Runs the forward pass, or on a GPU queues it. The batch's negative token ids index `last_tokens`.

        Returns float32 logits [output rows, vocabulary], which the caller may overwrite.
        """

    def with_saved_heads(self, logits: Tensor, batch: Batch) -> Tensor:
        """Takes the last run's logits of the whole vocabulary, and applies the heads that its adapters have saved.

        The result is as wide as the step's largest vocabulary. A column that is not one of a row's tokens, or one of a
        classifier's labels, holds -inf.
        """
        if not has_saved_modules(batch):
            return logits
        if (columns := self.saved.logit_columns(batch)) > (base_columns := logits.shape[1]):
            # Logits that were gathered from several devices are too wide for a back end's own buffers.
            logits = _padded(logits, columns) if self.spec.shard else self.widened(logits, columns)
            logits[:, base_columns:].fill_(-torch.inf)
        self.saved.apply_heads(batch, self.final_states(), logits, self.multiply_saved)
        return logits

    def multiply_saved(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns x @ weight.T in float32, for some of `final_states` and some rows of a saved head."""
        return torch.mm(x, weight.to(x.dtype).T).float()

    def widened(self, logits: Tensor, columns: int) -> Tensor:
        """Returns the logits with more columns, within the workspace. The argument may be overwritten."""
        return _padded(logits, columns)

    @abstractmethod
    def final_states(self) -> Tensor:
        """The input of `project_logits` in the last run, which starts with a row for each output row."""

    def close(self) -> None:
        """Ends any threads that the back end started."""

    @abstractmethod
    def embed(self, embedding: Linear, position_embedding: Tensor | None) -> RowsT:
        """embedding(one_hot(token)) * multiplier + position_embedding[position]. This becomes the residual stream.

        The weight is loaded as [vocabulary, hidden], like the head that may share it. If the row's adapter has saved
        the token's row, that is the result of embedding(one_hot(token)).
        """

    @abstractmethod
    def normalise(self, hidden: RowsT, norm: Norm | None) -> RowsT:
        """norm(hidden)."""

    @abstractmethod
    def project_qkv(self, x: RowsT, linear: Linear, attention: Attention) -> RowsT:
        """Splits linear(x) into heads, applies head norms and RoPE, stores keys and values, and returns queries."""

    @abstractmethod
    def attend(self, queries: RowsT, attention: Attention) -> RowsT:
        """softmax(softcap(scale * Q K^T)) V for each head, over its request's positions up to its own."""

    @abstractmethod
    def project_up(self, x: RowsT, linear: Linear) -> RowsT:
        """activation(linear(x)) or, if the MLP is gated, activation(first half) * second half."""

    @abstractmethod
    def project_residual(
        self, x: RowsT, linear: Linear, post_norm: Norm | None, hidden: RowsT, norm: Norm | None
    ) -> RowsT:
        """hidden += residual_multiplier * post_norm(linear(x)), in place. Returns norm(hidden)."""

    @abstractmethod
    def mix_experts(
        self, x: RowsT, mixture: Mixture, post_norm: Norm | None, hidden: RowsT, norm: Norm | None
    ) -> RowsT:
        """As `project_residual`, with the weighted sum of each row's chosen experts in the place of linear(x).

        An expert gives down(activation(gate(x)) * up(x)). One that no row has chosen is not read. Of experts whose
        router logits are equal, the first is chosen.
        """

    @abstractmethod
    def keep_outputs(self, attended: RowsT, hidden: RowsT) -> tuple[RowsT, RowsT]:
        """The output rows of each. Once the last layer has stored its KV, no other row matters."""

    @abstractmethod
    def project_logits(self, x: RowsT, linear: Linear) -> RowsT:
        """softcap(logit_multiplier * linear(x)), in float32."""


def _padded(logits: Tensor, columns: int) -> Tensor:
    return functional.pad(logits, (0, columns - logits.shape[1]))


def with_known_tokens(batch: Batch, last_tokens: Tensor | None) -> Batch:
    """The batch with the last step's tokens filled in, for a back end that reads token ids on the host."""
    if last_tokens is None:
        return batch
    token_ids, unknown = batch.token_ids.copy(), batch.token_ids < 0
    token_ids[unknown] = last_tokens.cpu().numpy()[token_ids[unknown]]
    return replace(batch, token_ids=token_ids)
