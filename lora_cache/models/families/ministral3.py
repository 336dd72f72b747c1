"""Ministral 3: Mistral with queries that grow past the original length.

It is published inside `mistral3`, which adds a vision tower. Mistral Small 3.1 and 3.2 have a plain Mistral there.
"""

import math
from dataclasses import replace

from lora_cache.models.families import mistral
from lora_cache.models.families.shared import Blocks, checkpoint_dtype, refuse_fields, sliding_layers
from lora_cache.models.json_file import Fields
from lora_cache.models.rope import ORIGINAL_LENGTH, rope_fields
from lora_cache.models.spec import ModelSpec

DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    ORIGINAL_LENGTH: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def spec(config: Fields) -> ModelSpec:
    refuse_fields(config, "attention_bias", "mlp_bias")
    if config.get("sliding_window") and not all(sliding_layers(config, lambda index: True)):
        raise config.wrong("layer_types", "left out, because in this family every layer has the sliding window")
    config = Fields(config.values | {"rope_parameters": config.get("rope_parameters", _DEFAULT_ROPE)}, config.what)
    blocks, rope = Blocks(config), rope_fields(config)
    growth = rope.number("llama_4_scaling_beta", 0.0, above=-math.inf)
    blocks.rope = replace(blocks.rope, original_length=rope.count(ORIGINAL_LENGTH), query_growth=growth)
    return blocks.model([blocks.layer(index, slides=True) for index in blocks.layer_indices])


def with_vision_spec(config: Fields) -> ModelSpec:
    """Builds the spec of the text model inside a `mistral3` model."""
    text = config.section("text_config")
    if not text.values:
        raise config.wrong("text_config", "the config of the text model")
    if (kind := text.get("model_type", "mistral")) not in ("ministral3", "mistral"):
        raise text.wrong("model_type", "ministral3 or mistral")
    defaults, build = (DEFAULTS, spec) if kind == "ministral3" else (mistral.DEFAULTS, mistral.spec)
    inner = build(Fields(defaults | text.values | {"model_type": config.get("model_type")}, text.what))
    # The outer flag is true by default, even in the models that have a head of their own.
    tied_head = inner.tied_head and config.flag("tie_word_embeddings")
    return replace(inner, checkpoint_dtype=checkpoint_dtype(config), tied_head=tied_head)
