"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from lora_cache.models.families import mistral
from lora_cache.models.families.shared import Blocks
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import ModelSpec

DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
# Checkpoints, and adapters from transformers 4, have the names on the left.
RENAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def spec(config: Fields) -> ModelSpec:
    blocks = Blocks(config)
    return blocks.model([replace(blocks.layer(i, slides=True), mlp=blocks.mixture(i)) for i in blocks.layer_indices])
