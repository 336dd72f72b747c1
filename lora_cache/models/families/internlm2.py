"""InternLM2: Llama under other names, with q, k and v interleaved in one matrix. Its remote code is never run."""

from dataclasses import replace

import numpy as np

from lora_cache.models.families.shared import LLAMA_DEFAULTS, Blocks
from lora_cache.models.json_file import Fields
from lora_cache.models.rope import rope_fields
from lora_cache.models.spec import LayerSpec, MlpSpec, ModelSpec, Module

DEFAULTS = LLAMA_DEFAULTS | {"vocab_size": 103168, "bias": True}


def spec(config: Fields) -> ModelSpec:
    rope = rope_fields(config)
    # Dynamic RoPE changes nothing within max_position_embeddings, and no longer request is served.
    if rope.get("rope_type") == "dynamic":
        config = Fields(config.values | {"rope_scaling": rope.values | {"rope_type": "default"}}, config.what)
    blocks = Blocks(config)
    # For each KV head, the checkpoint holds its query heads, then its key, then its value.
    rows = np.arange(blocks.query_size + 2 * blocks.kv_size).reshape(blocks.kv_heads, -1, blocks.head_size)
    row_order = tuple(np.concatenate([rows[:, :-2], rows[:, -2], rows[:, -1]], axis=None).tolist())
    model = blocks.model([_layer(blocks, index, row_order) for index in blocks.layer_indices])
    embedding = replace(model.embedding, path="model.tok_embeddings")
    return replace(model, embedding=embedding, head=replace(model.head, path="output"))


def _layer(blocks: Blocks, index: int, row_order: tuple[int, ...]) -> LayerSpec:
    path, hidden, bias = f"model.layers.{index}", blocks.hidden, blocks.config.flag("bias")
    return LayerSpec(
        attention_norm=blocks.norm(f"{path}.attention_norm"),
        qkv=(Module(f"{path}.attention.wqkv", hidden, len(row_order), bias, row_order=row_order),),
        rope=blocks.rope,
        attention_out=Module(f"{path}.attention.wo", blocks.query_size, hidden, bias),
        mlp_norm=blocks.norm(f"{path}.ffn_norm"),
        mlp=MlpSpec(
            tuple(Module(f"{path}.feed_forward.{name}", hidden, blocks.intermediate) for name in ("w1", "w3")),
            Module(f"{path}.feed_forward.w2", blocks.intermediate, hidden),
        ),
    )
