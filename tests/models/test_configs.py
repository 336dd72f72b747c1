"""config.json is read without transformers, so these hold it to what transformers makes of the same file."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.checkpoint import read_spec
from lora_cache.models.families import FAMILIES, spec_from_config
from lora_cache.models.formats import read_config
from tests.support.json_values import JSON_VALUES
from tests.support.tiny import FAMILY_CONFIGS

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OLMO3_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "attention_factor": 1.2}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
FACTORS = {"short_factor": [1 + index / 50 for index in range(48)], "long_factor": [1 + index for index in range(48)]}
PHI3_128K = {"model_type": "phi3", "max_position_embeddings": 131072}
OLDER_SPELLINGS = [
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": None, "torch_dtype": "float16"},
    {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 3.0}, "num_key_value_heads": None},
    {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 1024}},
    {"model_type": "llama", "rope_scaling": LLAMA3, "original_max_position_embeddings": 512, "head_dim": 64},
    {"model_type": "mistral", "sliding_window": None, "head_dim": None, "torch_dtype": "bfloat16"},
    {"model_type": "qwen2", "rope_theta": 1e6, "rope_scaling": YARN, "sliding_window": 64, "max_window_layers": 0},
    {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
    {"model_type": "qwen3", "rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}},
    {"model_type": "qwen3", "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    {"model_type": "qwen3", "rope_scaling": YARN | {"attention_factor": 1.5}},
    {"model_type": "gemma2", "hidden_act": "gelu", "attn_logit_softcapping": None},
    {"model_type": "gemma3_text", "rope_theta": 2e6, "rope_local_base_freq": 2e4, "sliding_window_pattern": 2},
    {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2},
    {"model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": 2047},
    *(PHI3_128K | {"rope_scaling": {"type": name, **FACTORS}} for name in ("longrope", "su", "yarn")),
    PHI3_128K
    | {"rope_scaling": {"type": "longrope", **FACTORS}, "num_attention_heads": 24, "partial_rotary_factor": 0.75},
    PHI3_128K
    | {"rope_scaling": {"type": "longrope", "factor": 4.0, **FACTORS}, "original_max_position_embeddings": 64},
    PHI3_128K | {"rope_scaling": {"type": "longrope", "attention_factor": 1.5, **FACTORS}},
    {"model_type": "smollm3", "rope_theta": 5e6, "rope_scaling": YARN, "num_key_value_heads": None},
    {"model_type": "olmo2", "rope_theta": 5e5, "num_key_value_heads": 8},
    {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": OLMO3_YARN, **BOTH_KINDS},
    {"model_type": "olmo3", "rope_theta": 1e4, **BOTH_KINDS},
    {"model_type": "ministral3", "rope_theta": 1e4},
]


def as_transformers_reads(values):
    return AutoConfig.for_model(**copy.deepcopy(values))


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_missing_fields_take_transformers_defaults(family):
    written_out = json.loads(AutoConfig.for_model(family).to_json_string(use_diff=False))
    assert spec_from_config({"model_type": family}) == spec_from_config(written_out)


@pytest.mark.parametrize("older", OLDER_SPELLINGS)
def test_both_spellings_give_the_model_that_transformers_builds(older):
    older = older | {"num_hidden_layers": 2}
    spec, config = spec_from_config(older), as_transformers_reads(older)
    assert spec == spec_from_config(json.loads(config.to_json_string()))

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert spec.weight_values == sum(parameter.numel() for parameter in model.parameters())
    rotary = type(model.model.rotary_emb)(config)
    for index, layer in enumerate(spec.layers):
        kind = f"{config.layer_types[index]}_" if older["model_type"] in ("gemma3_text", "olmo3") else ""
        assert list(layer.rope.inverse_frequencies) == getattr(rotary, f"{kind}inv_freq").tolist()
        assert layer.rope.magnitude == pytest.approx(getattr(rotary, f"{kind}attention_scaling"), rel=1e-12)
    if spec.layers[0].rope.long_frequencies:
        rotary(torch.zeros(1), torch.tensor([[spec.layers[0].rope.original_length]]))
        assert list(spec.layers[0].rope.long_frequencies) == rotary.inv_freq.tolist()


def test_olmo3_with_one_set_of_rope_parameters_scales_only_its_full_layers():
    published = {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": OLMO3_YARN}
    saved_again = {"model_type": "olmo3", "rope_theta": None, "rope_parameters": OLMO3_YARN | {"rope_theta": 5e5}}
    assert spec_from_config(saved_again) == spec_from_config(published)


def test_yarn_extends_the_length():
    assert spec_from_config({"model_type": "qwen2", "rope_scaling": YARN}).max_positions == 4 * 32768


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"model_type": None}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_scaling": {"type": "longrope", **FACTORS}}, "longrope in phi3"),
        (PHI3_128K | {"rope_scaling": {"type": "yarn", "factor": 2.0}}, "short_factor.*longrope"),
        (PHI3_128K | {"rope_scaling": {"type": "su", **FACTORS, "long_factor": [1.0] * 47}}, "long_factor.* 48 "),
        (PHI3_128K | {"rope_scaling": {"type": "su", **FACTORS, "long_factor": [0] * 48}}, "long_factor.*above 0"),
        (PHI3_128K | {"rope_scaling": {"type": "su", **FACTORS, "long_mscale": 1.2}}, "long_mscale"),
        ({"model_type": "phi3", "lm_head_bias": True}, "lm_head_bias"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers.* 36 "),
        ({"model_type": "olmo2", "clip_qkv": 8.0}, "clip_qkv"),
        ({"model_type": "olmo3", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "ministral3", "attention_bias": True}, "attention_bias"),
        ({"model_type": "ministral3", "num_hidden_layers": 2, "sliding_window": 8, **BOTH_KINDS}, "layer_types"),
        ({"model_type": "mistral3"}, "text_config"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
        ({"model_type": "mistral3", "text_config": {"model_type": "ministral3", "is_causal": False}}, "is_causal"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_refusals_name_the_cause(config, named):
    with pytest.raises(InvalidArgumentError, match=named):
        spec_from_config({"model_type": "llama"} | config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    config = {"model_type": "qwen3", "_name_or_path": "模型"}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert read_spec(str(tmp_path)) == spec_from_config(config)


def test_reading_a_config_does_not_import_transformers():
    code = "import sys, lora_cache.models.checkpoint; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


FIELD_NAMES = {name for _, defaults, _ in FAMILIES.values() for name in defaults}
FIELD_NAMES |= {"rope_scaling", "rope_parameters", "layer_types", "architectures", "dtype", "quantization_config"}
FIELD_NAMES |= {"no_rope_layers", "text_config"}
ROPE_NAMES = sorted(
    {*YARN, *LLAMA3, *FACTORS, "rope_theta", "beta_fast", "mscale", "mscale_all_dim", "partial_rotary_factor"}
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(sorted(FAMILIES)),
    st.dictionaries(st.sampled_from(sorted(FIELD_NAMES)), JSON_VALUES, max_size=2),
    st.sampled_from([{}, YARN, LLAMA3, {"type": "longrope", **FACTORS}]),
    st.dictionaries(st.sampled_from(ROPE_NAMES), JSON_VALUES, max_size=2),
)
def test_any_config_is_accepted_or_refused(family, changes, rope, rope_changes):
    config = {"model_type": family, "num_hidden_layers": 2, "rope_scaling": rope | rope_changes} | changes
    try:
        spec, _ = read_config(config)
    except InvalidArgumentError as error:
        assert str(error).isprintable()
    else:
        assert spec.weight_values > 0
        assert all(torch.tensor(layer.rope.inverse_frequencies).isfinite().all() for layer in spec.layers if layer.rope)
