"""Every feature that is served gives PEFT's output."""

import json
import shutil

import pytest
import torch

from tests.adapters.forms import CONFIG, describe, load
from tests.support.parity import PROMPT, assert_equal_to_peft, small_engine
from tests.support.tiny import make_adapter, make_model

ENDS = ["embed_tokens", "lm_head"]
FEATURES = {
    "rank 1": {"r": 1, "lora_alpha": 2.5},
    "rank 512": {"r": 512, "lora_alpha": 1024, "target_modules": ["v_proj"], "layers_to_transform": [1]},
    "rslora": {"r": 7, "lora_alpha": 5, "use_rslora": True, "lora_dropout": 0.5},
    "patterns": {
        # "proj" is no dot-bounded end of any path, and the first match wins.
        "rank_pattern": {"0.self_attn.q_proj": 17, "[qk]_proj": 2, "^model.layers.1.mlp.up_proj": 33, "proj": 64},
        "alpha_pattern": {r"layers\.\d{1,2}\.mlp\..*": 3, "v_proj|k_proj": -7.5},
    },
    "subset": {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["q_proj", "gate_proj"]},
    "dora": {
        "use_dora": True,
        "target_modules": ["k_proj", "o_proj", "up_proj", *ENDS],
        "rank_pattern": {"up_proj": 12},
    },
    "lora_bias": {"lora_bias": True, "target_modules": ["v_proj", "gate_proj", "down_proj", "lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"], "r": 5},
}


@pytest.fixture(scope="module")
def features(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    return [make_adapter(folder / name, base, seed, **FEATURES[name]) for seed, name in enumerate(FEATURES)]


@pytest.mark.parametrize("kernels", ["reference", "cpu", "triton"])
def test_every_feature_in_one_batch(base, features, kernels):
    if kernels == "triton":
        pytest.importorskip("triton")
    with small_engine(base, kernels, max_batch_tokens=64) as engine:
        assert_equal_to_peft(engine, base, features, prompt=PROMPT[:3], tokens=3)


def test_the_ends_of_a_model_that_does_not_tie_them(tmp_path):
    model = make_model(tmp_path / "model")
    with small_engine(model) as engine:
        assert_equal_to_peft(engine, model, [make_adapter(tmp_path / "ends", model, target_modules=ENDS)])


def test_ensure_weight_tying(base, tmp_path):
    tied = make_adapter(tmp_path, base, target_modules=["embed_tokens"], ensure_weight_tying=True)
    with small_engine(base) as engine:
        assert_equal_to_peft(engine, base, [tied])
        assert engine.list_adapters()[0].target_modules == ("embed_tokens", "lm_head")


@pytest.mark.filterwarnings("ignore")
def test_initialisations_that_leave_the_base_alone(base, plain, tmp_path):
    adapters = []
    for init in (False, "gaussian", "orthogonal", "eva", "mica", "nora"):
        adapters.append(shutil.copytree(plain, tmp_path / str(init)))
        (adapters[-1] / CONFIG).write_text(json.dumps(load(plain)[0] | {"init_lora_weights": init}))
    with small_engine(base) as engine:
        assert_equal_to_peft(engine, base, adapters, tokens=2)


@pytest.mark.parametrize("training", [{"velora_config": {"num_groups": 4}}, {"monteclora_config": {"num_samples": 2}}])
def test_tensors_that_only_training_uses(base, tmp_path, training):
    adapter = make_adapter(tmp_path, base, **training)
    assert any("velora" in name or "monteclora" in name for name in load(adapter)[1])
    with small_engine(base) as engine:
        assert_equal_to_peft(engine, base, [adapter], tokens=2)


def test_an_adapter_costs_its_values_and_no_more(checkpoint, features):
    for adapter in features:
        values = sum(tensor.numel() for name, tensor in load(adapter)[1].items() if "lora_" in name)
        assert describe(adapter, checkpoint, torch.bfloat16).size_bytes == 2 * values
