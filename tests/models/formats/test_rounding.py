"""--quantize, against PEFT on the weights that it rounds to."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_cache import InvalidArgumentError
from lora_cache.memory_plan import describe, plan_memory
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.formats import read_config
from lora_cache.settings import Settings
from tests.support.parity import assert_equal_to_peft, small_engine
from tests.support.quantised import bitsandbytes, edit_tensors, make_quantised
from tests.support.tiny import make_adapter, make_model, make_peft_model

EVERYWHERE = r".*(proj|c_attn|c_fc|embed_tokens|wte|lm_head)"
UP = "model.layers.0.mlp.up_proj.weight"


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


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_only_the_first_dora_adapter_searches_for_scales(tmp_path, monkeypatch, quantize):
    model = make_model(tmp_path / "model", intermediate_size=2112)  # The MLP's matrices are rounded in two blocks.
    adapter = make_adapter(tmp_path / "dora", model, use_dora=True)
    with small_engine(model, quantize=quantize) as engine:
        first = engine.upload_adapter(adapter, lora_task_id=1)
        monkeypatch.delattr("lora_cache.models.formats.scale_search._best_scales")
        assert engine.upload_adapter(adapter, lora_task_id=2).digest == first.digest


@pytest.mark.parametrize(("family", "dtype"), [("llama", "bfloat16"), ("gpt2", "float32")])
def test_nf4_is_the_base_that_bitsandbytes_trains_on(tmp_path, family, dtype):
    model = make_model(tmp_path / "model", family, dtype=dtype)
    saved = make_quantised(tmp_path, model, bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4").folder
    ours, theirs = Checkpoint(model, "nf4"), Checkpoint(saved)
    assert ours.spec.targets == theirs.spec.targets
    with ours.reader(torch.float32) as read_ours, theirs.reader(torch.float32) as read_theirs:
        for module in ours.spec.targets[1:-1]:
            rounded, published = read_ours.packed(module), read_theirs.packed(module)
            assert rounded.codes.equal(published.codes)
            assert rounded.scales.equal(published.scales)


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        ({}, None),
        ({"quantize": "int4"}, "int4 with int8"),
        ({"quantize": "int8"}, "int8 with int8"),
        ({"quantize": "nf4"}, "nf4 with exact"),
        ({"quantize": "int8", "activations": "exact"}, "int8 with exact"),
        ({"quantize": "int4", "kernels": "reference"}, "int4 with exact"),
    ],
)
def test_the_start_up_log_names_the_arithmetic(flags, logged):
    spec, _ = read_config({"model_type": "llama", "num_hidden_layers": 1})
    (line,) = (each for each in describe(plan_memory({"": spec}, Settings(device="cpu", **flags))) if "Weights" in each)
    assert line.endswith(f"in {logged} activations") if logged else "activations" not in line


@pytest.mark.parametrize(("quantize", "theirs"), [("int4", "Q4_0"), ("int8", "Q8_0")])
def test_the_error_is_below_that_of_llama_cpps_format_of_the_same_size(tmp_path, quantize, theirs):
    import gguf

    model, kind = make_model(tmp_path / "model"), gguf.GGMLQuantizationType[theirs]
    weight = load_file(model / "model.safetensors")[UP].numpy()
    ours = load_file(rounded_copy(model, quantize, tmp_path / "rounded") / "model.safetensors")[UP].numpy()
    blocks = gguf.quantize(weight, kind)
    assert Checkpoint(model, quantize).spec.layers[0].mlp.up[1].packing.row_bytes == blocks.shape[1]
    assert np.square(ours - weight).sum() < 0.82 * np.square(gguf.dequantize(blocks, kind) - weight).sum()


@pytest.mark.parametrize("quantize", ["int8", "int4", "nf4"])
def test_extreme_weights(tmp_path, quantize):
    model = make_model(tmp_path / "model")

    def rounded_row(values):
        edit_tensors(model, lambda tensors: tensors[UP][0].copy_(torch.tensor(values)))
        checkpoint = Checkpoint(model, quantize)
        with checkpoint.tensors() as tensors:
            return checkpoint.as_served(tensors)[UP].read()[0].tolist()

    for row in ([0.0] * 64, [1e-42] * 64, [-1e-9] * 64, [0.0] * 63 + [3000.0]):
        assert rounded_row(row) == pytest.approx(row, rel=2e-3, abs=1e-7)
    for value in (torch.nan, -torch.inf):
        with pytest.raises(InvalidArgumentError, match=r"up_proj has a scale .* NaN or infinite"):
            rounded_row([0.5] * 63 + [value])
