"""A checkpoint for each way in which the libraries save one."""

from functools import partial

from tests.support import quantised

SHAPES = {"hidden_size": 128, "intermediate_size": 192, "attention_bias": True}
WIDER = SHAPES | {"intermediate_size": 256}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
Q_PROJ, LAST_MLP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp"
gptq = partial(quantised.auto_round, format="auto_gptq")
awq = partial(quantised.auto_round, format="auto_awq")


def gptq_with_sorted_activations(model, folder, **options):
    """AutoRound never sets desc_act, so the inputs of its checkpoint are dealt to the groups afresh."""
    import torch

    def shuffle(tensors):
        for name in (name for name in tensors if name.endswith("g_idx")):
            tensors[name] = tensors[name][torch.randperm(len(tensors[name]), generator=torch.manual_seed(0))]

    gptq(model, folder, **options)
    quantised.edit_tensors(folder, shuffle)
    quantised.edit_quantization_config(folder, desc_act=True)
    return quantised.dequantise_gptq(folder)


def group(bits, strategy, targets=("Linear",), activations=None, **weights):
    weights |= {"num_bits": bits, "strategy": strategy}
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


def compressed(*groups, **options):
    return partial(quantised.compressed_tensors, groups=groups, **options)


BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
# Each case has a family, its config, a writer, the format's name, and how many of its modules are held packed.
CASES = {
    # Its MLP is 96 wide, so blocks of 64 go on from one row into the next.
    "nf4-double": (
        "llama",
        {},
        partial(quantised.bitsandbytes, **NF4, bnb_4bit_use_double_quant=True),
        "bitsandbytes NF4",
        14,
    ),
    "nf4-skips": (
        "llama",
        SHAPES,
        partial(
            quantised.bitsandbytes, **NF4, llm_int8_skip_modules=[Q_PROJ, LAST_MLP], bnb_4bit_quant_storage="bfloat16"
        ),
        "bitsandbytes NF4",
        9,  # The head is quantised, and k and v are held as q is.
    ),
    "fp4-gpt2": ("gpt2", {}, partial(quantised.bitsandbytes, load_in_4bit=True), "bitsandbytes FP4", 8),
    "bnb-int8": ("phi3", {}, partial(quantised.bitsandbytes, load_in_8bit=True), "bitsandbytes int8", 8),
    "gptq": ("llama", WIDER, partial(gptq, bits=4, group_size=128, sym=True), "GPTQ int4", 14),
    "gptq-mixed": (
        "llama",
        SHAPES,
        partial(
            gptq, bits=4, group_size=32, sym=False, layer_config={"down_proj": {"bits": 8}, "o_proj": {"bits": 16}}
        ),
        "GPTQ int4",
        12,
    ),
    "gptq-desc-act": (
        "llama",
        SHAPES,
        partial(gptq_with_sorted_activations, bits=4, group_size=64, sym=False),
        "GPTQ int4",
        14,
    ),
    "awq": ("llama", SHAPES, partial(awq, bits=4, group_size=64, sym=False, ignore_layers="o_proj"), "AWQ int4", 12),
    "w4a16": (
        "llama",
        SHAPES,
        compressed(group(4, "group", group_size=64), ignore=["lm_head", "re:.*1.mlp.down"]),
        "compressed-tensors int4",
        13,
    ),
    "packed-mixed": (
        "llama",
        SHAPES,
        compressed(
            group(4, "group", group_size=32, symmetric=False),
            group(8, "channel", ["re:.*o_proj", "Embedding"], symmetric=False),
            ignore=[],
        ),
        "compressed-tensors int4 and int8",
        16,
    ),
    "w8a8": ("qwen2", {}, compressed(group(8, "channel", activations=BY_TOKEN)), "compressed-tensors int8", 14),
    "fp8-scales": (
        "llama",
        SHAPES,
        compressed(
            group(8, "block", type="float", block_structure=[32, 64], activations=BY_TOKEN | {"type": "float"}),
            group(8, "tensor", ["re:.*self_attn"], type="float", activations=BY_TOKEN | {"type": "float"}),
        ),
        "compressed-tensors FP8",
        14,
    ),
    "fp8": (
        "qwen3",
        {},
        partial(quantised.fp8, weight_block_size=(32, 32), modules_to_not_convert=["lm_head", LAST_MLP]),
        "FP8",
        11,
    ),
}
