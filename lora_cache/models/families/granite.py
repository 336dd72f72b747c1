"""Granite: Llama with four multipliers. Granite-MoE also has a mixture of experts in every layer."""

from dataclasses import replace

from lora_cache.models.families.shared import LLAMA_DEFAULTS, Blocks
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import LayerSpec, ModelSpec

DEFAULTS = LLAMA_DEFAULTS
MOE_DEFAULTS = DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
# Checkpoints, and adapters from transformers 4, have the names on the left.
MOE_RENAMES = {
    "router.layer": "router",
    "input_linear.weight": "experts.gate_up_proj",
    "input_linear": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "output_linear": "experts.down_proj",
}


def spec(config: Fields) -> ModelSpec:
    blocks = Blocks(config)
    return _model(blocks, _layers(blocks, config.flag("mlp_bias")))


def moe_spec(config: Fields) -> ModelSpec:
    blocks = Blocks(config)
    mixtures = (blocks.mixture(index, block="block_sparse_moe", router="router") for index in blocks.layer_indices)
    return _model(blocks, [replace(each, mlp=mlp) for each, mlp in zip(_layers(blocks, False), mixtures, strict=True)])


def _layers(blocks: Blocks, mlp_bias: bool) -> list[LayerSpec]:
    bias = blocks.config.flag("attention_bias")
    return [blocks.layer(index, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias) for index in blocks.layer_indices]


def _model(blocks: Blocks, layers: list[LayerSpec]) -> ModelSpec:
    return replace(
        blocks.model(layers),
        embedding_multiplier=blocks.config.number("embedding_multiplier", 1.0),
        attention_scale=blocks.config.number("attention_multiplier", 1.0),
        residual_multiplier=blocks.config.number("residual_multiplier", 1.0),
        logit_multiplier=1 / blocks.config.number("logits_scaling", 1.0),
    )
