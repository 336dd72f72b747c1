"""GPT-2: learned positions, LayerNorm, no gate, and matrices stored transposed."""

from lora_cache.models.families.shared import MAX_LAYERS, activation, checkpoint_dtype, refuse_flags
from lora_cache.models.json_file import Fields
from lora_cache.models.spec import LayerSpec, MlpSpec, ModelSpec, Module, NormSpec

DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


def spec(config: Fields) -> ModelSpec:
    refuse_flags(config, "scale_attn_by_inverse_layer_idx", "add_cross_attention")

    def size(name: str, alias: str, most: int = 2**31) -> int:
        return config.count(alias if config.get(alias) else name, most=most)

    hidden, heads = size("n_embd", "hidden_size"), size("n_head", "num_attention_heads")
    if hidden % heads:
        raise config.wrong("n_head", f"a divisor of n_embd, {hidden}")
    inner, vocabulary = config.count("n_inner", 4 * hidden), config.count("vocab_size")
    positions = size("n_positions", "max_position_embeddings")

    def norm(path: str) -> NormSpec:
        return NormSpec(f"transformer.{path}", hidden, config.number("layer_norm_epsilon"), centred=True)

    def matrix(path: str, inputs: int, outputs: int, has_bias: bool = True) -> Module:
        return Module(f"transformer.{path}", inputs, outputs, has_bias, stored_transposed=True)

    def layer(path: str) -> LayerSpec:
        return LayerSpec(
            attention_norm=norm(f"{path}.ln_1"),
            qkv=(matrix(f"{path}.attn.c_attn", hidden, 3 * hidden),),
            rope=None,
            attention_out=matrix(f"{path}.attn.c_proj", hidden, hidden),
            mlp_norm=norm(f"{path}.ln_2"),
            mlp=MlpSpec((matrix(f"{path}.mlp.c_fc", hidden, inner),), matrix(f"{path}.mlp.c_proj", inner, hidden)),
        )

    return ModelSpec(
        family="gpt2",
        checkpoint_dtype=checkpoint_dtype(config),
        max_positions=positions,
        query_heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        attention_scale=(hidden // heads) ** -0.5 if config.flag("scale_attn_weights") else 1.0,
        activation=activation(config, "activation_function"),
        gated=False,
        embedding=matrix("wte", vocabulary, hidden, has_bias=False),
        position_embedding=matrix("wpe", positions, hidden, has_bias=False),
        layers=tuple(layer(f"h.{index}") for index in range(size("n_layer", "num_hidden_layers", MAX_LAYERS))),
        final_norm=norm("ln_f"),
        head=Module("lm_head", hidden, vocabulary),
        tied_head=config.flag("tie_word_embeddings"),
    )
