"""A model's shapes and names as plain data, all derived from config.json."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]
KV_SCALE_BYTES = 2
# The size of every packed group is a multiple of this. A matrix whose groups would not be is held as plain floats.
GROUP_UNIT = 32
# An expert has four consecutive targets: its gate, its up projection, those two as one, and its down projection.
EXPERT_TARGETS = 4


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How a quantised matrix is held in memory. Every weight format converts to this form without loss.

    With g = column // group_size, W[row, column] = (value(code[row, column]) - zero[row, g]) * scale[row, g].
    A code's value comes from `table`. Without a table it is the code itself if there are zero points, and otherwise
    the code minus 2 ** (bits - 1). A packing never has both a table and zero points.
    """

    bits: int  # 4 or 8
    columns: int  # This is the number of inputs, or for an embedding the hidden size, unless `gathers` is set.
    group_size: int  # It divides `columns`.
    scale_dtype: Literal["float16", "float32"] = "float32"
    table: Literal["int4", "nf4", "fp4", "e4m3"] | None = None
    has_zeros: bool = False
    # With `gathers`, column c multiplies input order[c]. There may be more columns than inputs: the rest weigh zero.
    gathers: bool = False

    @property
    def groups(self) -> int:
        return self.columns // self.group_size

    @property
    def row_bytes(self) -> int:
        group_bytes = (2 if self.scale_dtype == "float16" else 4) + self.has_zeros
        return self.columns * self.bits // 8 + self.groups * group_bytes

    def of_inputs(self, count: int) -> "Packing | None":
        """Returns the packing of `count` consecutive inputs that start at a multiple of `count`, if they have one."""
        if self.gathers and count < self.columns:
            # The inputs may come from every group, and each group's share is padded to whole units.
            padded = (count + self.groups * (GROUP_UNIT - 1)) // GROUP_UNIT * GROUP_UNIT
            return replace(self, columns=min(padded, self.columns), group_size=GROUP_UNIT)
        group_size = math.gcd(self.group_size, count)
        return None if group_size % GROUP_UNIT else replace(self, columns=count, group_size=group_size)


def held_as_floats(paths: Sequence[str], reason: str) -> tuple[str, ...]:
    """Returns a warning if there are any quantised matrices that cannot stay packed."""
    if not paths:
        return ()
    return (f"Quantised matrices are held as plain floats ({len(paths):,}, such as {paths[0]}), because {reason}.",)


@dataclass(frozen=True)
class Module:
    """A linear module of the checkpoint, y = Wx + b, which an adapter may target."""

    path: str  # This is PEFT's name for the module, such as "model.layers.0.self_attn.q_proj".
    inputs: int
    outputs: int
    has_bias: bool = False
    stored_transposed: bool = False  # The checkpoint holds [inputs, outputs], as for embeddings and GPT-2's Conv1D.
    # Output i is row `row_order[i]` of the checkpoint's matrix, and of an adapter's B.
    row_order: tuple[int, ...] | None = None
    cut: "Cut | None" = None  # Only a module of a model's shard has a cut.
    packing: Packing | None = None  # A quantised module has one. The modules of a stack all have the same.
    mixture_part: Literal["router", "expert"] | None = None


@dataclass(frozen=True)
class Cut:
    """The part of a module that one device holds."""

    whole: Module
    inputs: range
    outputs: tuple[range, ...]  # These count outputs after `whole.row_order` is applied.
    adds_biases: bool  # Where the devices' outputs are summed, only the first device adds the biases.


@dataclass(frozen=True)
class Shard:
    """One of a model's equal parts under tensor parallelism."""

    rank: int
    devices: int
    whole_vocab_size: int

    @property
    def vocab_size(self) -> int:
        return -(-self.whole_vocab_size // self.devices)

    @property
    def tokens(self) -> range:
        """The tokens whose rows this shard holds.

        If the vocabulary does not divide evenly, the last shard overlaps its neighbour.
        """
        first = min(self.rank * self.vocab_size, self.whole_vocab_size - self.vocab_size)
        return range(first, first + self.vocab_size)


# A stack is a group of modules that have the same input, which is then read only once.
Stack = tuple[Module, ...]


@dataclass(frozen=True)
class NormSpec:
    """A norm: y = x / sqrt(mean(x^2) + epsilon) * (weight_offset + weight).

    With `centred` it is a LayerNorm, which first subtracts the mean and finally adds a bias.
    """

    path: str
    size: int
    epsilon: float
    weight_offset: float = 0.0
    centred: bool = False
    # A norm of the queries or the keys applies to each head alone, unless this is set. It then applies to all the heads
    # as one vector of `size` values. A shard holds the whole weight, and its own heads start at value `first`.
    across_heads: bool = False
    first: int = 0


@dataclass(frozen=True)
class RopeSpec:
    """The rotary position embedding of a layer.

    With n frequencies, values i and i + n of a head rotate together by position * inverse_frequencies[i]. Values from
    2n on do not rotate.
    """

    # These are float32 values, and the angle is a float32 product, as in transformers.
    inverse_frequencies: tuple[float, ...]
    magnitude: float = 1.0  # This multiplies the cosine and the sine.
    original_length: int = 0  # This is the length that the model was first trained for. Only the next two use it.
    # With longrope, every position of a sequence that is longer than `original_length` uses these frequencies instead.
    long_frequencies: tuple[float, ...] = ()
    # The queries are multiplied by 1 + query_growth * ln(1 + position // original_length).
    query_growth: float = 0.0


@dataclass(frozen=True)
class MlpSpec:
    up: Stack  # A gated MLP has the gate here, and then the up projection.
    down: Module
    # An expert has this too. It is no matrix of the model, but the target of a LoRA whose one A serves all of `up`.
    fused_up: Module | None = None


@dataclass(frozen=True, kw_only=True)
class MixtureSpec:
    """A mixture of experts, which takes the place of a layer's MLP.

    A token goes through the `active` experts that have the largest router logits. Their outputs are summed, each
    weighted by its share of the logits' softmax.
    """

    router: Module
    path: str  # The modules of expert n are under "{path}.{n}".
    experts: tuple[MlpSpec, ...]  # They are gated, have no biases, and all have the same shapes and packings.
    active: int
    renormalised: bool  # The softmax is over the chosen experts alone.


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    attention_norm: NormSpec | None
    qkv: Stack  # The outputs are all the query heads, then the keys, then the values.
    query_norm: NormSpec | None = None  # This norm comes before RoPE.
    key_norm: NormSpec | None = None
    rope: RopeSpec | None
    window: int | None = None  # A token attends to itself and to the window - 1 tokens before it.
    attention_out: Module
    attention_post_norm: NormSpec | None = None  # This norm comes before the residual add.
    mlp_norm: NormSpec | None
    mlp: MlpSpec | MixtureSpec
    mlp_post_norm: NormSpec | None = None

    @property
    def mlps(self) -> tuple[MlpSpec, ...]:
        """The layer's one MLP, or its experts."""
        return self.mlp.experts if isinstance(self.mlp, MixtureSpec) else (self.mlp,)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        router = [(self.mlp.router,)] if isinstance(self.mlp, MixtureSpec) else []
        return self.qkv, (self.attention_out,), *router, *(each for mlp in self.mlps for each in (mlp.up, (mlp.down,)))

    @property
    def modules(self) -> Stack:
        return tuple(module for stack in self.stacks for module in stack)

    @property
    def norms(self) -> Iterator[NormSpec]:
        others = (self.query_norm, self.key_norm, self.attention_post_norm, self.mlp_post_norm)
        return filter(None, (self.attention_norm, self.mlp_norm, *others))

    def with_mlps(self, change: Callable[[MlpSpec], MlpSpec]) -> "LayerSpec":
        if isinstance(self.mlp, MixtureSpec):
            return replace(self, mlp=replace(self.mlp, experts=tuple(map(change, self.mlp.experts))))
        return replace(self, mlp=change(self.mlp))


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    checkpoint_dtype: str
    max_positions: int
    query_heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    attention_softcap: float | None = None  # With a cap, each score becomes cap * tanh(score / cap).
    activation: Activation
    gated: bool
    embedding: Module  # This is a linear map from one-hot tokens, so its inputs are the vocabulary.
    embedding_multiplier: float = 1.0
    position_embedding: Module | None = None
    layers: tuple[LayerSpec, ...]
    residual_multiplier: float = 1.0  # This multiplies what attention and the MLP add to the residual stream.
    final_norm: NormSpec
    head: Module
    tied_head: bool
    logit_multiplier: float = 1.0  # This comes before the soft cap.
    logit_softcap: float | None = None
    weight_format: str | None = None  # This names the format of a quantised model, such as "int4" or "GPTQ int4".
    activations: Literal["exact", "int8"] = "exact"  # With int8, a packed matrix's input may be rounded to 8 bits.
    warnings: tuple[str, ...] = ()  # These say where the answers will differ from what the checkpoint intends.
    alignment_limit: int = 8  # This is lower if the model shares the arena with one that is less aligned.
    int8_kv: bool = False  # Each head of a token's keys and values is stored as int8 codes and a scale.
    shard: Shard | None = None  # In a shard's spec, all the shapes above are those on its device.

    @property
    def devices(self) -> int:
        return self.shard.devices if self.shard else 1

    @property
    def whole_vocab_size(self) -> int:
        return self.shard.whole_vocab_size if self.shard else self.vocab_size

    @property
    def vocab_size(self) -> int:
        return self.embedding.inputs

    @property
    def hidden_size(self) -> int:
        return self.embedding.outputs

    @cached_property
    def mixtures(self) -> tuple[MixtureSpec, ...]:
        return tuple(layer.mlp for layer in self.layers if isinstance(layer.mlp, MixtureSpec))

    @cached_property
    def layer_modules(self) -> Stack:
        return tuple(module for layer in self.layers for module in layer.modules)

    @property
    def modules(self) -> Stack:
        """Every module that has a matrix, in the order of a forward pass."""
        return self.embedding, *self.layer_modules, self.head

    @cached_property
    def module_paths(self) -> frozenset[str]:
        return frozenset(module.path for module in self.modules)

    @cached_property
    def targets(self) -> Stack:
        """Every module that an adapter may target: `modules`, except that the experts' targets all come at the end."""
        experts = (expert for mixture in self.mixtures for expert in mixture.experts)
        last = (each for expert in experts for each in (*expert.up, expert.fused_up, expert.down) if each)
        return *(each for each in self.modules if each.mixture_part != "expert"), *last

    @cached_property
    def target_index(self) -> dict[str, int]:
        return {module.path: index for index, module in enumerate(self.targets)}

    @cached_property
    def norms(self) -> tuple[NormSpec, ...]:
        return (*(norm for layer in self.layers for norm in layer.norms), self.final_norm)

    @cached_property
    def norm_index(self) -> dict[str, int]:
        return {norm.path: index for index, norm in enumerate(self.norms)}

    @cached_property
    def weight_values(self) -> int:
        modules = filter(None, (*self.modules[: -1 if self.tied_head else None], self.position_embedding))
        matrix_values = sum((module.inputs + module.has_bias) * module.outputs for module in modules)
        return matrix_values + sum(norm.size * (1 + norm.centred) for norm in self.norms)

    def rounds_inputs(self, packing: Packing) -> bool:
        """Says whether a matrix of this packing is multiplied in integers, which only integer weights can be."""
        return self.activations == "int8" and packing.table in (None, "int4")

    def weight_bytes(self, value_bytes: int) -> int:
        """Returns the size of the weights, given the size of a value that is not quantised."""
        size_bytes = self.weight_values * value_bytes
        ends = (self.embedding,) if self.tied_head else (self.embedding, self.head)
        stacks = (stack for layer in self.layers for stack in layer.stacks)
        for stack in (*((end,) for end in ends), *stacks):
            if packing := stack[0].packing:
                rows = self.vocab_size if stack[0] is self.embedding else sum(each.outputs for each in stack)
                size_bytes -= sum(each.inputs * each.outputs for each in stack) * value_bytes
                size_bytes += rows * packing.row_bytes + 4 * packing.columns * packing.gathers
        return size_bytes

    @property
    def kv_values_per_token(self) -> int:
        return 2 * len(self.layers) * self.kv_heads * self.head_size

    def kv_bytes_per_token(self, value_bytes: int) -> int:
        """`value_bytes` is the size of the serving dtype."""
        head_bytes = self.head_size + KV_SCALE_BYTES if self.int8_kv else self.head_size * value_bytes
        return 2 * len(self.layers) * self.kv_heads * head_bytes

    @cached_property
    def alignment_values(self) -> int:
        """The largest power of two, up to 8, that divides the number of values in every piece of the arena."""
        sizes = (size for each in self.targets for size in (each.inputs, each.outputs))
        return math.gcd(self.alignment_limit, self.head_size, *sizes)
