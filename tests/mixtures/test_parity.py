"""Mixtures of experts against transformers and PEFT, across chunks and past Mixtral's window."""

import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from tests.support.parity import assert_equal_to_peft, small_engine
from tests.support.tiny import MIXTURE_CONFIGS, load_model, make_adapter, make_model, on_experts

pytestmark = pytest.mark.filterwarnings("ignore")


def each_form(folder, model, family):
    everywhere = on_experts(family)
    router, up, down = everywhere["target_parameters"]
    patterns = {"rank_pattern": {r"0\..*down_proj": 1, router: 5}, "alpha_pattern": {"gate_up_proj": 30, router: 40}}
    forms = {
        "everywhere": everywhere | patterns | {"r": 3},
        "all-linear": {"r": 2, "use_rslora": True},
        "only-up": {"target_modules": [], "target_parameters": [up]},
        "only-down": {"target_modules": [], "target_parameters": [down], "r": 17},
        "only-router": {"target_modules": [], "target_parameters": [router], "lora_alpha": 64},
        "dora-on-attention": {"target_modules": ["q_proj", "o_proj"], "use_dora": True},
    }
    return [make_adapter(folder / name, model, seed, **forms[name]) for seed, name in enumerate(forms)]


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("family", MIXTURE_CONFIGS)
def test_every_form_in_one_batch_with_exact_bytes(models, tmp_path, family, kernels):
    adapters = each_form(tmp_path, models[family], family)
    with small_engine(models[family], kernels) as engine:
        assert_equal_to_peft(engine, models[family], adapters)
        for adapter in adapters:
            saved = load_file(adapter / "adapter_model.safetensors").values()
            assert engine.upload_adapter(adapter).size_bytes == sum(tensor.nbytes for tensor in saved)
        assert engine.stats().models[0].weight_bytes == sum(
            each.nbytes for each in load_model(models[family]).parameters()
        )


@pytest.mark.parametrize(
    "config",
    [
        {"norm_topk_prob": False, "attention_bias": True, "num_experts_per_tok": 3},
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        {"use_sliding_window": True, "sliding_window": 12},
    ],
    ids=["not-renormalised", "dense-layers", "window"],
)
def test_qwen3_variant(tmp_path, config):
    model = make_model(tmp_path / "model", "qwen3_moe", **config)
    adapter = make_adapter(tmp_path / "adapter", model, r=2, target_modules=["gate_proj", "up_proj", "down_proj"])
    with small_engine(model, "cpu") as engine:
        assert_equal_to_peft(engine, model, [adapter])


@pytest.mark.parametrize("family", MIXTURE_CONFIGS)
def test_a_checkpoint_in_the_layout_of_transformers_5(models, tmp_path, family):
    model = shutil.copytree(models[family], tmp_path / "model")
    load_model(models[family]).save_pretrained(model, save_original_format=False)

    def is_fused(folder):
        with safe_open(folder / "model.safetensors", "pt") as file:
            return any(name.endswith("experts.gate_up_proj") for name in file.keys())  # noqa: SIM118

    assert is_fused(model)
    assert not is_fused(models[family])
    with small_engine(model, "cpu") as engine:
        assert_equal_to_peft(engine, model, [make_adapter(tmp_path / "adapter", model, **on_experts(family))])
