"""Quantised mixtures, against PEFT on the dequantised weights."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from lora_cache import InvalidArgumentError
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.families import name_in_spec
from lora_cache.models.formats import read_config
from server.cli import main
from tests.models.formats.test_published import held_bytes
from tests.support import quantised
from tests.support.parity import assert_equal_to_peft, small_engine
from tests.support.quantised import WEIGHTS, edit_quantization_config, edit_tensors, make_quantised
from tests.support.tiny import load_model, make_adapter, make_model, on_experts

pytestmark = pytest.mark.filterwarnings("ignore")


def rounded_copy(model, quantize, folder):
    """Granite's experts are saved fused, so each is rounded and then put back in its place."""
    checkpoint = Checkpoint(model, quantize)

    def edit(saved):
        for name, tensor in saved.items():
            path, _, last = name_in_spec(checkpoint.spec, name).rpartition(".")
            names = [f"{path}.{last}"]
            if tensor.ndim == 3:
                parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
                names = [f"{path}.{expert}.{part}.weight" for expert in range(len(tensor)) for part in parts]
            saved[name] = torch.cat([served[each].read() for each in names]).view_as(tensor)

    with checkpoint.tensors() as tensors:
        served = checkpoint.as_served(tensors)
        edit_tensors(shutil.copytree(model, folder), edit)
    return folder


def assert_as_planned(model, folder, capsys, *flags, **settings):
    """`plan` is given config.json alone. Returns the spec."""
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    capsys.readouterr()
    assert main(["plan", str(folder), "--dtype=float32", "--device=cpu", "--json", *flags]) == 0
    planned = json.loads(capsys.readouterr().out)["weight_bytes"]
    with small_engine(model, **settings) as engine:
        decoder = engine._loop._executor.kernels[0]._forward.__self__
        assert planned == engine.stats().models[0].weight_bytes == held_bytes(decoder)
        return decoder._kernels.spec


def packed_parts(spec):
    return {module.mixture_part for module in spec.layer_modules if module.packing}


@pytest.mark.parametrize(("family", "quantize"), [("qwen3_moe", "int4"), ("granitemoe", "int8"), ("mixtral", "nf4")])
def test_quantize(models, tmp_path, capsys, family, quantize):
    model, adapter = models[family], make_adapter(tmp_path / "adapter", models[family], **on_experts(family))
    rounded = rounded_copy(model, quantize, tmp_path / "rounded")
    with small_engine(model, "cpu", quantize=quantize, activations="exact") as engine:
        assert_equal_to_peft(engine, rounded, [adapter])
    spec = assert_as_planned(model, tmp_path / "plan", capsys, f"--quantize={quantize}", quantize=quantize)
    assert packed_parts(spec) == {None, "expert"}
    before, after = load_file(model / WEIGHTS), load_file(rounded / WEIGHTS)
    assert all(before[name].equal(after[name]) for name in before if name.endswith(("gate.weight", "layer.weight")))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_two_ranks(tmp_path, family):
    model = make_model(tmp_path / "model", family, intermediate_size=64)
    adapter = make_adapter(tmp_path / "adapter", model, r=3, **on_experts(family))
    quantize = {"quantize": "int8", "activations": "exact"} if family == "mixtral" else {}
    oracle = rounded_copy(model, "int8", tmp_path / "rounded") if quantize else model
    with small_engine(model, "cpu", tensor_parallel=2, **quantize) as engine:
        assert_equal_to_peft(engine, oracle, [adapter])


def fp8_experts(model, folder):
    """Mixtures are published in FP8 with tensors for each expert."""
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers import AutoHfQuantizer

    config = FineGrainedFP8Config(weight_block_size=(32, 32))
    quantise = Fp8Quantize(AutoHfQuantizer.from_config(config)).convert
    shutil.copytree(model, folder)
    names = [name for name in load_file(folder / WEIGHTS) if "_proj" in name or "experts" in name]
    edit_tensors(folder, lambda saved: saved.update(quantise({name: saved[name] for name in names})))
    edit_quantization_config(folder, **config.to_dict())
    config.dequantize = True
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=config)
    plain = load_model(model)
    plain.load_state_dict(loaded.state_dict())
    plain.save_pretrained(folder / "plain")
    return {name.removesuffix(".weight"): each for name, each in load_file(folder / "plain" / WEIGHTS).items()}


@pytest.mark.parametrize(
    ("family", "writer", "packed"),
    [
        ("qwen3_moe", partial(quantised.auto_round, format="auto_gptq", bits=4, group_size=32), {None, "expert"}),
        ("qwen3_moe", partial(quantised.auto_round, format="auto_awq", bits=4, group_size=32), {None, "expert"}),
        ("mixtral", fp8_experts, {None, "expert"}),
        ("qwen3_moe", partial(quantised.bitsandbytes, load_in_4bit=True), {None}),
    ],
    ids=["gptq", "awq", "fp8", "bitsandbytes"],
)
def test_a_published_checkpoint(models, tmp_path, capsys, other_process, family, writer, packed):
    write = partial(make_quantised, tmp_path, models[family], writer)
    uses_auto_round = getattr(writer, "func", None) is quantised.auto_round
    folder, dequantised = other_process.submit(write).result() if uses_auto_round else write()
    with small_engine(folder, "cpu") as engine:
        assert_equal_to_peft(
            engine, dequantised, [make_adapter(tmp_path / "adapter", dequantised, **on_experts(family))]
        )
    assert packed_parts(assert_as_planned(folder, tmp_path / "plan", capsys)) == packed


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda tensor: tensor.to(torch.float8_e4m3fn), "quantised together"),
        (lambda tensor: tensor[1:].clone(), r"has shape \[5, 64, 64\], but config.json implies \[6, 64, 64\]"),
    ],
)
def test_fused_experts_that_cannot_be_read(models, tmp_path, edit, problem):
    folder, name = (
        shutil.copytree(models["granitemoe"], tmp_path / "model"),
        "model.layers.1.block_sparse_moe.input_linear.weight",
    )
    edit_tensors(folder, lambda saved: saved.update({name: edit(saved[name])}))
    with pytest.raises(InvalidArgumentError, match=f"{name} .*{problem}"):
        small_engine(folder)


@pytest.mark.parametrize(
    ("added", "removed", "problem"),
    [
        ("experts.6.w1.weight", None, r"have .*block_sparse_moe.experts.6.w1.weight, which the mixtral model"),
        ("shared_expert.up_proj.weight", None, "have .*shared_expert"),
        ("experts.down_proj", None, "experts.down_proj and .*experts.0.w2.weight hold the same expert"),
        (None, "experts.3.w3.weight", "lack .* or .*block_sparse_moe.experts.3.w3.weight"),
    ],
)
def test_a_checkpoint_whose_experts_do_not_fit_its_config(models, tmp_path, added, removed, problem):
    folder, block = shutil.copytree(models["mixtral"], tmp_path / "model"), "model.layers.1.block_sparse_moe"
    edit_tensors(
        folder,
        lambda saved: (
            saved.pop(f"{block}.{removed}") if removed else saved.update({f"{block}.{added}": torch.ones(6, 64, 96)})
        ),
    )
    with pytest.raises(InvalidArgumentError, match=problem):
        small_engine(folder)


@pytest.mark.parametrize(("family", "packed"), [("granitemoe", {None}), ("mixtral", {None, "expert"})])
def test_which_experts_bitsandbytes_quantised_under_transformers_4(models, family, packed):
    config = json.loads((models[family] / "config.json").read_text()) | {"transformers_version": "4.57.6"}
    spec, _ = read_config(config | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}})
    assert packed_parts(spec) == packed
