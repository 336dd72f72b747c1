"""What config.json alone says of a quantised model."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_cache import Engine, InvalidArgumentError
from lora_cache.memory_plan import plan_memory
from lora_cache.models.formats import read_config
from lora_cache.settings import Settings
from tests.support.json_values import JSON_VALUES
from tests.support.tiny import make_tokenizer

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
GPTQ, AWQ, FP8 = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq", "bits": 4}, {"quant_method": "fp8"}


def compressed(**weights):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        *(({"quant_method": method}, method) for method in ("hqq", "mxfp4", "torchao", "auto-round", "fbgemm_fp8")),
        ({"bits": 4}, "quant_method"),
        (NF4 | {"load_in_8bit": True}, "exactly one"),
        (NF4 | {"bnb_4bit_quant_type": "af4"}, "af4"),
        (NF4 | {"llm_int8_skip_modules": "lm_head"}, "a list of names"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"-:*mlp": {}}}, "regular expression"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"scale_fmt": "ue8m0"}, "ue8m0"),
        (compressed() | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (compressed() | {"format": "marlin-24"}, "marlin-24"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (compressed(num_bits=2), "num_bits 2"),
        (compressed(strategy="tensor_group"), "tensor_group"),
    ],
)
def test_other_schemes_are_refused_by_name_without_any_weights(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(InvalidArgumentError, match=named):
        Engine(tmp_path)


def test_mlx_is_refused():
    with pytest.raises(InvalidArgumentError, match="quantization"):
        read_config({"model_type": "llama", "quantization": {"group_size": 64, "bits": 4}})


@pytest.mark.parametrize(
    ("config", "settings", "named"),
    [
        (GPTQ, {"quantize": "int4"}, "already quantised, as GPTQ int4"),
        (None, {"quantize": "int3"}, "one of int8, int4, nf4"),
        (None, {"activations": "fp8"}, "one of auto, exact, int8"),
        (None, {"activations": "int8"}, "weights that are integers"),
        (None, {"quantize": "nf4", "activations": "int8"}, "weights that are integers"),
        (None, {"quantize": "int4", "activations": "int8", "kernels": "reference"}, "needs the cpu kernels"),
    ],
)
def test_flags_that_cannot_be_met(tmp_path, config, settings, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    make_tokenizer(tmp_path)
    with pytest.raises(InvalidArgumentError, match=named):
        Engine(tmp_path, device="cpu", **settings)


def plain_layers(config, **model):
    spec, _ = read_config({"model_type": "llama", "num_hidden_layers": 12, "quantization_config": config} | model)
    return [index for index, layer in enumerate(spec.layers) if not layer.mlp.down.packing]


@pytest.mark.parametrize(
    "config",
    [
        NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1"]},
        NF4 | {"llm_int8_skip_modules": ["layers.1.mlp"]},
        AWQ | {"modules_to_not_convert": [r".*\.1\.mlp"]},
        FP8 | {"ignored_layers": ["model.layers.1.mlp.down_proj"]},
        GPTQ | {"dynamic": {r"-:.*\.1\..*": {}, r"+:.*": {"bits": 8}}},
        compressed() | {"ignore": [r"re:.*layers\.1\."]},
    ],
)
def test_a_list_of_unquantised_modules_tells_layer_1_from_layer_11(config):
    assert plain_layers(config) == [1]


def test_awq_skips_a_module_by_any_part_of_its_name_within_the_layer():
    assert plain_layers(AWQ | {"modules_to_not_convert": ["down"]}) == list(range(12))
    assert plain_layers(AWQ | {"modules_to_not_convert": ["model.layers.1"]}) == [1]


@pytest.mark.parametrize(
    ("config", "devices", "warned"),
    [
        (GPTQ, 2, None),
        (GPTQ | {"dynamic": {"-:.*mlp": {}}}, 1, None),
        (GPTQ | {"group_size": 16}, 1, "(7, such as model.layers.0."),
        (GPTQ | {"dynamic": {"+:.*v_proj": {"bits": 8}}}, 1, "(3, such as model.layers.0.self_attn.q_proj)"),
        (GPTQ, 16, "(1, such as model.layers.0.mlp.down_proj), because each device's share"),
    ],
)
def test_quantised_matrices_that_cannot_stay_packed_are_warned_of(config, devices, warned):
    spec, _ = read_config({"model_type": "llama", "num_hidden_layers": 1, "quantization_config": config})
    warnings = plan_memory({"": spec}, Settings(device="cpu", tensor_parallel=devices)).warnings
    assert [warned in each for each in warnings] == ([True] if warned else [])


@pytest.mark.parametrize("prefix", ["language_model.model", "model.language_model"])
def test_gemma3_with_vision_names_its_modules_in_two_ways(prefix):
    config = compressed() | {"ignore": [f"{prefix}.layers.2.mlp.down_proj", "re:vision_tower.*"]}
    assert plain_layers(config, model_type="gemma3") == [2]


NAMES = [
    *(
        "bits",
        "group_size",
        "sym",
        "desc_act",
        "dynamic",
        "modules_in_block_to_quantize",
        "lm_head",
        "version",
        "format",
    ),
    *("modules_to_not_convert", "weight_block_size", "config_groups", "ignore", "sparsity_config", "load_in_4bit"),
    *("num_bits", "type", "strategy", "block_structure", "actorder", "symmetric"),
]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([NF4, GPTQ, AWQ, FP8, None]), st.dictionaries(st.sampled_from(NAMES), JSON_VALUES, max_size=2))
def test_any_config_is_accepted_or_refused(config, changes):
    config = (config or compressed(**changes)) | changes
    try:
        spec, _ = read_config({"model_type": "llama", "num_hidden_layers": 1, "quantization_config": config})
    except InvalidArgumentError as error:
        assert str(error).isprintable()
    else:
        assert 0 < spec.weight_bytes(2) <= 2 * spec.weight_values
