"""SmolLM3: Llama with no RoPE in some layers, which are the ones that may have a sliding window."""

from dataclasses import replace

from lora_cache.models.families.shared import LLAMA_DEFAULTS, Blocks, sliding_layers
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import LayerSpec, ModelSpec

DEFAULTS = LLAMA_DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2_000_000.0,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def spec(config: Fields) -> ModelSpec:
    blocks, bias, mlp_bias = Blocks(config), config.flag("attention_bias"), config.flag("mlp_bias")
    rotates = _layers_with_rope(config, blocks.layer_indices)
    sliding = sliding_layers(config, lambda index: config.flag("use_sliding_window") and not rotates[index])

    def layer(index: int) -> LayerSpec:
        plain = blocks.layer(index, slides=sliding[index], qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)
        return plain if rotates[index] else replace(plain, rope=None)

    return blocks.model(list(map(layer, blocks.layer_indices)))


def _layers_with_rope(config: Fields, indices: range) -> list[bool]:
    listed = config.get("no_rope_layers")  # Despite its name, it has a 1 for each layer that does have RoPE.
    if listed is None:
        return [(index + 1) % config.count("no_rope_layer_interval") != 0 for index in indices]
    if not isinstance(listed, list) or len(listed) < len(indices) or any(each not in (0, 1) for each in listed):
        raise config.wrong("no_rope_layers", f"a 0 or a 1 for each of the {len(indices)} layers")
    return list(map(bool, listed))
