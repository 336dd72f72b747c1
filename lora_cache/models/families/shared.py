"""Llama's layers, which the other families start from."""

from collections.abc import Callable
from typing import Any

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.experts import mixture_spec
from lora_cache.models.json_file import Fields, quoted
from lora_cache.models.rope import max_positions, rope_spec
from lora_cache.models.spec import Activation, LayerSpec, MixtureSpec, MlpSpec, ModelSpec, Module, NormSpec

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096
MAX_EXPERTS = 32_768  # This counts those of every layer.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
LLAMA_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}


def activation(config: Fields, name: str) -> Activation:
    if str(config.get(name)) not in ACTIVATIONS:
        raise InvalidArgumentError(f"the activation {quoted(config.get(name))} ({name}) is not supported")
    return ACTIVATIONS[config.get(name)]


def checkpoint_dtype(config: Fields) -> str:
    name = config.get("dtype", config.get("torch_dtype"))
    return str(name) if name in ("bfloat16", "float16") else "float32"


def refuse_flags(config: Fields, *names: str) -> None:
    for name in names:
        if config.flag(name):
            raise InvalidArgumentError(f"a model with {name} is not supported")


def refuse_fields(config: Fields, *names: str) -> None:
    """Refuses settings that the family's relatives have, and that transformers would pass over in this family."""
    for name in filter(config.get, names):
        raise config.wrong(name, "left out, because this family does not have it")


def with_rope(config: Fields, parameters: dict[str, Any], theta: object) -> Fields:
    """Returns the config of the layers that have these RoPE parameters. `theta` applies if they give none."""
    rope = {"rope_parameters": parameters, "rope_scaling": None, "rope_theta": theta}
    return Fields(config.values | rope, config.what)


def sliding_layers(config: Fields, by_default: Callable[[int], bool]) -> list[bool]:
    """Says which layers have a sliding window. It follows `layer_types`, or the family's rule in older configs."""
    count, kinds = config.count("num_hidden_layers", most=MAX_LAYERS), config.get("layer_types")
    if kinds is None:
        return [by_default(index) for index in range(count)]
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
        raise config.wrong("layer_types", f"{count} of full_attention and sliding_attention")
    return [kind == "sliding_attention" for kind in kinds]


class Blocks:
    """Makes the parts of a Llama-like model from a config. A family changes them with `dataclasses.replace`."""

    def __init__(self, config: Fields, *, norm_offset: float = 0.0, partial_rope: bool = False) -> None:
        if not config.get("is_causal", True):
            raise InvalidArgumentError("a model with bidirectional attention (is_causal is false) is not supported")
        self.config, self._norm_offset = config, norm_offset
        self.hidden = config.count("hidden_size")
        self.intermediate = config.count("intermediate_size")
        self.layer_indices = range(config.count("num_hidden_layers", most=MAX_LAYERS))
        self.query_heads = config.count("num_attention_heads", most=1024)
        self.kv_heads = config.count("num_key_value_heads", self.query_heads)
        if self.query_heads % self.kv_heads:
            raise config.wrong("num_key_value_heads", f"a divisor of the {self.query_heads} attention heads")
        self.head_size = config.count("head_dim", self.hidden // self.query_heads, most=MAX_HEAD_SIZE)
        self.query_size, self.kv_size = self.query_heads * self.head_size, self.kv_heads * self.head_size
        self.rope = rope_spec(config, self.head_size)
        if not partial_rope and 2 * len(self.rope.inverse_frequencies) != self.head_size:
            raise InvalidArgumentError(f"partial_rotary_factor is not supported in {config.get('model_type')} models")

    def norm(self, path: str, size: int | None = None) -> NormSpec:
        return NormSpec(path, size or self.hidden, self.config.number("rms_norm_eps"), self._norm_offset)

    def layer(
        self,
        index: int,
        *,
        slides: bool = False,
        head_norms: bool = False,
        qkv_bias: bool = False,
        out_bias: bool = False,
        mlp_bias: bool = False,
    ) -> LayerSpec:
        layer = f"model.layers.{index}"
        attention, mlp, hidden = f"{layer}.self_attn", f"{layer}.mlp", self.hidden
        qkv_sizes = {"q": self.query_size, "k": self.kv_size, "v": self.kv_size}
        return LayerSpec(
            attention_norm=self.norm(f"{layer}.input_layernorm"),
            qkv=tuple(Module(f"{attention}.{name}_proj", hidden, size, qkv_bias) for name, size in qkv_sizes.items()),
            query_norm=self.norm(f"{attention}.q_norm", self.head_size) if head_norms else None,
            key_norm=self.norm(f"{attention}.k_norm", self.head_size) if head_norms else None,
            rope=self.rope,
            window=self.config.count("sliding_window") if slides and self.config.get("sliding_window") else None,
            attention_out=Module(f"{attention}.o_proj", self.query_size, hidden, out_bias),
            mlp_norm=self.norm(f"{layer}.post_attention_layernorm"),
            mlp=MlpSpec(
                tuple(Module(f"{mlp}.{name}_proj", hidden, self.intermediate, mlp_bias) for name in ("gate", "up")),
                Module(f"{mlp}.down_proj", self.intermediate, hidden, mlp_bias),
            ),
        )

    def mixture(
        self,
        index: int,
        *,
        block: str = "mlp",
        router: str = "gate",
        width: int | None = None,
        renormalised: bool = True,
    ) -> MixtureSpec:
        path, count = f"model.layers.{index}.{block}", self.expert_count()
        active = self.config.count("num_experts_per_tok", most=count)
        paths, sizes = (f"{path}.{router}", f"{path}.experts"), (self.hidden, width or self.intermediate)
        return mixture_spec(*paths, *sizes, count=count, active=active, renormalised=renormalised)

    def expert_count(self, least: int = 1) -> int:
        """Transformers reads either of two fields. A family's default is under the second."""
        name = "num_local_experts" if self.config.get("num_experts") is None else "num_experts"
        return self.config.count(name, least=least, most=MAX_EXPERTS // len(self.layer_indices))

    def model(self, layers: list[LayerSpec], activation_field: str = "hidden_act") -> ModelSpec:
        config = self.config
        return ModelSpec(
            family=config.get("model_type"),
            checkpoint_dtype=checkpoint_dtype(config),
            max_positions=max_positions(config),
            query_heads=self.query_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            attention_scale=self.head_size**-0.5,
            activation=activation(config, activation_field),
            gated=True,
            embedding=Module("model.embed_tokens", config.count("vocab_size"), self.hidden, stored_transposed=True),
            layers=tuple(layers),
            final_norm=self.norm("model.norm"),
            head=Module("lm_head", self.hidden, config.count("vocab_size")),
            tied_head=config.flag("tie_word_embeddings"),
        )
