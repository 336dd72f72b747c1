"""Gemma 2 and 3 have norms on both sides of each block, and sliding windows in many layers."""

from dataclasses import replace

from lora_cache.models.families.shared import Blocks, checkpoint_dtype, refuse_flags, sliding_layers, with_rope
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import LayerSpec, ModelSpec

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
GEMMA2_DEFAULTS = _DEFAULTS | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
}
GEMMA3_DEFAULTS = _DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
}


def gemma2_spec(config: Fields) -> ModelSpec:
    blocks, sliding = Blocks(config, norm_offset=1.0), sliding_layers(config, lambda index: index % 2 == 0)
    layers = [_layer(blocks, index, slides, head_norms=False) for index, slides in enumerate(sliding)]
    return replace(_model(blocks, layers), attention_softcap=_softcap(config, "attn_logit_softcapping"))


def gemma3_spec(config: Fields) -> ModelSpec:
    """Builds the spec of Gemma 3's text model. Its sliding-window layers have their own RoPE, which is never scaled."""

    def blocks_with_rope(kind: str, theta: str, scaling: dict[str, object]) -> Blocks:
        parameters = config.section("rope_parameters").section(kind).values | scaling
        return Blocks(with_rope(config, parameters, config.get(theta)), norm_offset=1.0)

    full = blocks_with_rope("full_attention", "rope_theta", config.section("rope_scaling").values)
    local = blocks_with_rope("sliding_attention", "rope_local_base_freq", {})
    sliding = sliding_layers(config, lambda index: (index + 1) % config.count("sliding_window_pattern") != 0)
    layers = [_layer(local if slides else full, i, slides, head_norms=True) for i, slides in enumerate(sliding)]
    return _model(full, layers)


def gemma3_with_vision_spec(config: Fields) -> ModelSpec:
    """Builds the spec of the text model inside Gemma 3 4B and larger.

    For these, transformers does not cap the logits.
    """
    text = config.section("text_config")
    outer = {name: config.get(name) for name in ("model_type", "tie_word_embeddings")}
    spec = gemma3_spec(Fields(GEMMA3_DEFAULTS | text.values | outer, text.what))
    return replace(spec, checkpoint_dtype=checkpoint_dtype(config), logit_softcap=None)


def _layer(blocks: Blocks, index: int, slides: bool, *, head_norms: bool) -> LayerSpec:
    bias, path = blocks.config.flag("attention_bias"), f"model.layers.{index}"
    return replace(
        blocks.layer(index, slides=slides, head_norms=head_norms, qkv_bias=bias, out_bias=bias),
        attention_post_norm=blocks.norm(f"{path}.post_attention_layernorm"),
        mlp_norm=blocks.norm(f"{path}.pre_feedforward_layernorm"),
        mlp_post_norm=blocks.norm(f"{path}.post_feedforward_layernorm"),
    )


def _model(blocks: Blocks, layers: list[LayerSpec]) -> ModelSpec:
    refuse_flags(blocks.config, "use_bidirectional_attention")
    return replace(
        blocks.model(layers, "hidden_activation"),
        attention_scale=blocks.config.number("query_pre_attn_scalar") ** -0.5,
        embedding_multiplier=blocks.hidden**0.5,
        logit_softcap=_softcap(blocks.config, "final_logit_softcapping"),
    )


def _softcap(config: Fields, name: str) -> float | None:
    return None if config.get(name) is None else config.number(name)
