"""--quantize, against PEFT on the weights that it rounds to."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from lora_cache.models.checkpoint import Checkpoint
from tests.support.parity import assert_equal_to_peft, small_engine
from tests.support.tiny import make_model, make_peft_model

EVERYWHERE = r".*(proj|c_attn|c_fc|embed_tokens|wte|lm_head)"


def rounded_copy(model, quantize, folder):
    checkpoint, saved = Checkpoint(model, quantize), load_file(model / "model.safetensors")
    with checkpoint.tensors() as tensors:
        served = checkpoint.as_served(tensors)
        rounded = {name: served[name].read() for name in saved}
    save_file(rounded, shutil.copytree(model, folder) / "model.safetensors")
    return folder


@pytest.mark.parametrize(("family", "quantize"), [("llama", "int4"), ("gpt2", "int8"), ("phi3", "nf4")])
def test_adapters_see_the_rounded_weights(tmp_path, family, quantize):
    model = make_model(tmp_path / "model", family)
    adapter = tmp_path / "dora"
    dora = make_peft_model(model, use_dora=True, target_modules=EVERYWHERE)
    dora.save_pretrained(adapter, save_embedding_layers=False)
    with small_engine(model, quantize=quantize) as engine:
        assert_equal_to_peft(engine, rounded_copy(model, quantize, tmp_path / "rounded"), [adapter])
