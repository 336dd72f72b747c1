"""Ministral 3 as it is published: inside a model with a vision tower, and in FP8 with one scale for each matrix."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, FineGrainedFP8Config, Mistral3Config, Mistral3ForConditionalGeneration
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers import AutoHfQuantizer

from lora_cache.models.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.parity import assert_equal_to_peft, small_engine
from tests.support.quantised import edit_quantization_config, edit_tensors
from tests.support.tiny import load_model, make_adapter, make_model

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
FP8 = {
    "activation_scheme": "static",
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    "weight_block_size": None,
}


@pytest.fixture(autouse=True)
def with_its_own_class_as_the_oracle(monkeypatch):
    """AutoModelForCausalLM does not load these models."""
    monkeypatch.setattr(tiny, "load_model", load_whole)


def load_whole(model, **options):
    return Mistral3ForConditionalGeneration.from_pretrained(model, dtype=torch.float32, **options).eval()


def make_whole_model(folder, family, *, tied, **shapes):
    text = make_model(folder / "text", family, tie_word_embeddings=tied, **shapes)
    config = Mistral3Config(
        text_config=AutoConfig.from_pretrained(text), vision_config=VISION, tie_word_embeddings=tied
    )
    whole, inner = Mistral3ForConditionalGeneration(config), load_model(text)
    whole.model.language_model.load_state_dict(inner.model.state_dict())
    whole.lm_head.load_state_dict(inner.lm_head.state_dict())
    model = shutil.copytree(text, folder / "model")
    whole.save_pretrained(model)
    published = json.loads((model / "config.json").read_text())
    del published["tie_word_embeddings"]  # It is then true, even where the checkpoint has a head of its own.
    (model / "config.json").write_text(json.dumps(published))
    return model


@pytest.mark.parametrize(("family", "tied"), [("ministral3", True), ("ministral3", False), ("mistral", False)])
def test_the_text_model_with_an_adapter_that_was_trained_on_the_whole(tmp_path, family, tied):
    model = make_whole_model(tmp_path, family, tied=tied)
    adapter = make_adapter(tmp_path / "adapter", model, rank_pattern={r"language_model\.layers\.1\..*": 3})
    names = " ".join(load_file(adapter / "adapter_model.safetensors"))
    assert "vision_tower" in names and "multi_modal_projector" in names
    with small_engine(model, "cpu") as engine:
        assert_equal_to_peft(engine, model, [adapter])


def test_fp8_with_one_scale_for_each_matrix(tmp_path):
    model = make_whole_model(tmp_path, "ministral3", tied=True, hidden_size=128, intermediate_size=256)
    config = FineGrainedFP8Config(**FP8)
    quantise = Fp8Quantize(AutoHfQuantizer.from_config(config)).convert

    def to_fp8(tensors):
        for name in [name for name in tensors if "language_model" in name and name.endswith("_proj.weight")]:
            tensors.update(quantise({name: tensors[name]}))
            tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].reshape(()).bfloat16()
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5, dtype=torch.bfloat16)

    plain = shutil.copytree(model, tmp_path / "plain")
    edit_tensors(model, to_fp8)
    edit_quantization_config(model, **config.to_dict())
    dequantised = load_whole(plain)
    dequantised.load_state_dict(
        load_whole(model, quantization_config=FineGrainedFP8Config(**FP8, dequantize=True)).state_dict()
    )
    dequantised.save_pretrained(plain)

    assert all(module.packing for module in Checkpoint(model).spec.layer_modules)
    with small_engine(model, "cpu") as engine:
        assert_equal_to_peft(engine, plain, [make_adapter(tmp_path / "adapter", plain, use_dora=True)])
