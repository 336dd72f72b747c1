"""OLMo 2 and 3 have a norm after each block and none before it, and norms over all the heads of q and of k.

OLMo 3 adds sliding windows. Only its layers without a window have scaled RoPE.
"""

from dataclasses import replace

from lora_cache.models.families.shared import LLAMA_DEFAULTS, Blocks, refuse_fields, sliding_layers, with_rope
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import LayerSpec, ModelSpec

_OLMO3_THETA = 500_000.0
OLMO2_DEFAULTS = LLAMA_DEFAULTS | {"vocab_size": 50304, "rms_norm_eps": 1e-5}
OLMO3_DEFAULTS = OLMO2_DEFAULTS | {"sliding_window": 4096}


def olmo2_spec(config: Fields) -> ModelSpec:
    blocks = Blocks(config)
    return blocks.model([_layer(blocks, index, slides=False) for index in blocks.layer_indices])


def olmo3_spec(config: Fields) -> ModelSpec:
    parameters = config.section("rope_parameters")
    scaled, unscaled = (parameters.section(kind).values for kind in ("full_attention", "sliding_attention"))
    if not (scaled or unscaled):  # Early releases of transformers 5 saved one set of parameters for both kinds.
        scaled, unscaled = parameters.values, {"rope_theta": parameters.get("rope_theta", _OLMO3_THETA)}
    scaled = scaled | config.section("rope_scaling").values
    full = Blocks(with_rope(config, scaled, config.get("rope_theta", _OLMO3_THETA)))
    local = Blocks(with_rope(config, unscaled, _OLMO3_THETA))  # Transformers gives `rope_theta` only to the others.
    sliding = sliding_layers(config, lambda index: (index + 1) % 4 != 0)
    return full.model([_layer(local if slides else full, index, slides) for index, slides in enumerate(sliding)])


def _layer(blocks: Blocks, index: int, slides: bool) -> LayerSpec:
    refuse_fields(blocks.config, "clip_qkv", "mlp_bias")
    bias, path = blocks.config.flag("attention_bias"), f"model.layers.{index}"
    return replace(
        blocks.layer(index, slides=slides, qkv_bias=bias, out_bias=bias),
        attention_norm=None,
        query_norm=replace(blocks.norm(f"{path}.self_attn.q_norm", blocks.query_size), across_heads=True),
        key_norm=replace(blocks.norm(f"{path}.self_attn.k_norm", blocks.kv_size), across_heads=True),
        attention_post_norm=blocks.norm(f"{path}.post_attention_layernorm"),
        mlp_norm=None,
        mlp_post_norm=blocks.norm(f"{path}.post_feedforward_layernorm"),
    )
