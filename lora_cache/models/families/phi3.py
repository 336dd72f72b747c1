"""Phi-3: Llama with q, k and v in one matrix, and the gate and up projections in another."""

from dataclasses import replace

from lora_cache.models.families.shared import LLAMA_DEFAULTS, Blocks, refuse_fields, with_rope
from lora_cache.models.json_file import Fields
from lora_cache.models.rope import ORIGINAL_LENGTH, rope_fields
from lora_cache.models.spec import LayerSpec, MlpSpec, ModelSpec, Module

DEFAULTS = LLAMA_DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    ORIGINAL_LENGTH: 4096,
    "rms_norm_eps": 1e-5,
}


def spec(config: Fields) -> ModelSpec:
    refuse_fields(config, "attention_bias", "mlp_bias", "lm_head_bias")
    refuse_fields(rope := rope_fields(config), "short_mscale", "long_mscale")
    if rope.get("rope_type") in ("su", "yarn"):  # These are Phi-3's older names for longrope.
        config = with_rope(config, rope.values | {"rope_type": "longrope"}, None)
    blocks = Blocks(config, partial_rope=True)
    return blocks.model([_layer(blocks, index) for index in blocks.layer_indices])


def _layer(blocks: Blocks, index: int) -> LayerSpec:
    path = f"model.layers.{index}"
    hidden, width = blocks.hidden, blocks.intermediate
    return replace(
        blocks.layer(index, slides=True),
        qkv=(Module(f"{path}.self_attn.qkv_proj", hidden, blocks.query_size + 2 * blocks.kv_size),),
        mlp=MlpSpec(
            (Module(f"{path}.mlp.gate_up_proj", hidden, 2 * width),), Module(f"{path}.mlp.down_proj", width, hidden)
        ),
    )
