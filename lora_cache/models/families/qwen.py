"""Qwen2 and 2.5 add biases to Llama's q, k and v. Qwen3 normalises each head instead.

Qwen3-MoE is Qwen3 with a mixture of experts in some or all of its layers.
"""

from dataclasses import replace

from lora_cache.models.families.shared import LLAMA_DEFAULTS, Blocks, sliding_layers
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import LayerSpec, ModelSpec

QWEN2_DEFAULTS = LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
QWEN3_DEFAULTS = QWEN2_DEFAULTS | {"head_dim": 128}
QWEN3_MOE_DEFAULTS = QWEN2_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
}


def qwen2_spec(config: Fields) -> ModelSpec:
    return _spec(config, qkv_bias=True)


def qwen3_spec(config: Fields) -> ModelSpec:
    bias = config.flag("attention_bias")
    return _spec(config, head_norms=True, qkv_bias=bias, out_bias=bias)


def qwen3_moe_spec(config: Fields) -> ModelSpec:
    blocks, bias, dense = Blocks(config), config.flag("attention_bias"), config.get("mlp_only_layers", [])
    if not isinstance(dense, list) or not all(type(index) is int for index in dense):
        raise config.wrong("mlp_only_layers", "a list of layer numbers")

    def layer(index: int) -> LayerSpec:
        slides = config.flag("use_sliding_window")
        plain = blocks.layer(index, slides=slides, head_norms=True, qkv_bias=bias, out_bias=bias)
        if index in dense or not blocks.expert_count(least=0) or (index + 1) % config.count("decoder_sparse_step", 1):
            return plain
        width, renormalised = config.count("moe_intermediate_size"), config.flag("norm_topk_prob")
        return replace(plain, mlp=blocks.mixture(index, width=width, renormalised=renormalised))

    return blocks.model(list(map(layer, blocks.layer_indices)))


def _spec(config: Fields, **options: bool) -> ModelSpec:
    blocks, enabled = Blocks(config), config.flag("use_sliding_window")
    sliding = sliding_layers(config, lambda index: enabled and index >= config.count("max_window_layers", least=0))
    return blocks.model([blocks.layer(i, slides=enabled and slides, **options) for i, slides in enumerate(sliding)])
