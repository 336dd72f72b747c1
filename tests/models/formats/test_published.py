"""Checkpoints that their own libraries wrote, against PEFT on the weights that those libraries dequantise."""

import json
import shutil
from dataclasses import fields, is_dataclass

import pytest
import torch

from lora_cache import InvalidArgumentError
from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.cpu.backend import CpuKernels
from lora_cache.kernels.cpu.tiles import PANEL_COLUMNS
from lora_cache.kernels.cpu.workspace import padding_bytes
from lora_cache.memory_plan import plan_memory
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.settings import Settings
from server.cli import main
from tests.models.formats.cases import CASES, Q_PROJ
from tests.support.parity import assert_equal_to_peft, small_engine
from tests.support.quantised import WEIGHTS, edit_quantization_config, edit_tensors
from tests.support.tiny import make_adapter, make_model

ROUND_ACTIVATIONS = {"bnb-int8", "w8a8", "fp8-scales", "fp8"}


def held_bytes(decoder):
    """Adds up the tensors that a decoder really holds."""
    sizes, unseen = {}, list(vars(decoder).values())
    while unseen:
        if isinstance(each := unseen.pop(), torch.Tensor):
            sizes[each.data_ptr()] = each.nbytes
        elif isinstance(each, list | tuple) or is_dataclass(each):
            unseen += each if isinstance(each, list | tuple) else (getattr(each, field.name) for field in fields(each))
    return sum(sizes.values())


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_equals_peft_and_its_plan(tmp_path, checkpoint_of, capsys, case):
    _, (folder, dequantised) = checkpoint_of(case)
    shutil.copy(folder / "config.json", tmp_path)
    capsys.readouterr()
    assert main(["plan", str(tmp_path), "--dtype=float32", "--device=cpu", "--json"]) == 0
    plan, adapter = json.loads(capsys.readouterr().out), make_adapter(tmp_path / "dora", dequantised, use_dora=True)
    with small_engine(folder) as engine:
        assert_equal_to_peft(engine, dequantised, [adapter], tokens=3)
        decoder = engine._loop._executor.kernels[0]._forward.__self__
        assert plan["weight_bytes"] == engine.stats().models[0].weight_bytes == held_bytes(decoder)
    packed = sum(bool(each.packing) for each in Checkpoint(folder).spec.targets)
    assert (plan["weight_format"], packed) == CASES[case][3:]
    assert any("rounds the activations" in each for each in plan["warnings"]) == (case in ROUND_ACTIVATIONS)
    assert any("rescales" in each for each in plan["warnings"]) == (case == "awq")


@pytest.mark.parametrize(("quantize", "vocab_size"), [("int4", 320), ("int8", 321)])
def test_the_cpu_kernels_hold_the_planned_bytes_in_whole_panels(tmp_path, quantize, vocab_size):
    checkpoint = Checkpoint(make_model(tmp_path, vocab_size=vocab_size, tie_word_embeddings=True), quantize)
    (model,) = plan_memory({"": checkpoint.spec}, Settings(device="cpu", quantize=quantize)).models
    with checkpoint.reader(model.dtype, model.spec) as read:
        decoder = Decoder(CpuKernels(model.spec, model.dtype, model.limits, torch.empty(0)), read, read.packed)
    padding = -vocab_size % PANEL_COLUMNS * model.spec.embedding.packing.row_bytes
    assert held_bytes(decoder) == model.weight_bytes + padding


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_workspace_counts_the_padding_of_the_panels(tmp_path, family):
    checkpoint = Checkpoint(make_model(tmp_path, family))
    (model,) = plan_memory({"": checkpoint.spec}, Settings(device="cpu")).models
    with checkpoint.reader(model.dtype, model.spec) as read:
        decoder = Decoder(CpuKernels(model.spec, model.dtype, model.limits, torch.empty(0)), read)
    assert 0 < held_bytes(decoder) - model.weight_bytes <= padding_bytes(model.spec, model.dtype.itemsize)


def matrices(folder):
    checkpoint = Checkpoint(folder)
    with checkpoint.reader(torch.float32) as read:
        packed = [read.packed(each) for each in checkpoint.spec.targets if each.packing]
    return [
        each.dequantised() if each.order is None else each.dequantised()[:, each.order.argsort()] for each in packed
    ]


def as_gptq_v2(tensors):
    for name in (name for name in tensors if name.endswith("qzeros")):
        tensors[name] += 0x11111111


def with_one_scale(tensors):
    """As AutoFP8 saves a matrix, from the attention of compressed-tensors, which has the same tensors."""
    for name in [name for name in tensors if "self_attn" in name and name.endswith("weight_scale")]:
        tensors[name] = tensors[name].reshape(())


@pytest.mark.parametrize(
    ("case", "config", "edit"),
    [
        ("gptq-desc-act", {"checkpoint_format": "gptq_v2"}, as_gptq_v2),
        ("gptq", {}, lambda tensors: tensors.pop(f"{Q_PROJ}.g_idx")),
        ("nf4-double", {"quant_method": None}, len),
        ("awq", {"version": "GEMM"}, len),
        ("w4a16", {"sparsity_config": {"format": "dense"}, "quantization_status": "frozen"}, len),
        ("fp8-scales", {"quant_method": "fp8", "weight_block_size": [32, 64]}, with_one_scale),
    ],
)
def test_other_versions_of_the_libraries_give_the_same_weights(tmp_path, checkpoint_of, case, config, edit):
    original = checkpoint_of(case)[1].folder
    folder = shutil.copytree(original, tmp_path / "model")
    edit_quantization_config(folder, **config)
    edit_tensors(folder, edit)
    torch.testing.assert_close(matrices(folder), matrices(original), rtol=0, atol=0)


def test_compressed_tensors_with_sorted_activations(tmp_path, checkpoint_of):
    """The library no longer writes `weight_g_idx`, which many published checkpoints have."""
    original = checkpoint_of("w4a16")[1].folder
    folder, groups = shutil.copytree(original, tmp_path / "model"), (torch.arange(128) % 2).int()
    config = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
    config["group_0"]["weights"]["actorder"] = "group"
    edit_quantization_config(folder, config_groups=config)
    edit_tensors(folder, lambda tensors: tensors.update({f"{Q_PROJ}.weight_g_idx": groups}))
    with Checkpoint(folder).tensors() as tensors:
        scales = tensors[f"{Q_PROJ}.weight_scale"].read()
    expected = matrices(original)[0] / scales.repeat_interleave(64, dim=1) * scales[:, groups]
    torch.testing.assert_close(matrices(folder)[0], expected)


def changed(key, change):
    return lambda tensors: tensors.update({f"{Q_PROJ}.{key}": change(tensors[f"{Q_PROJ}.{key}"]).contiguous()})


@pytest.mark.parametrize(
    ("case", "config", "edit", "named"),
    [
        ("gptq-desc-act", {"desc_act": False}, len, "set desc_act"),
        ("gptq-desc-act", {"sym": True}, len, "not symmetric"),
        ("gptq-desc-act", {}, changed("g_idx", lambda groups: groups.flip(0)), "order their columns differently"),
        ("gptq", {}, changed("g_idx", lambda groups: groups + 9), "g_idx does not form groups"),
        ("gptq", {"bits": 8}, len, "qweight has shape"),
        ("gptq", {}, changed("scales", lambda scales: scales / 0), "NaN or infinite"),
        ("awq", {"modules_to_not_convert": None}, len, "o_proj .* is not saved as AWQ"),
        ("awq", {}, lambda tensors: tensors.pop(f"{Q_PROJ}.qzeros"), "lack .*qzeros"),
        ("nf4-double", {"bnb_4bit_quant_type": "fp4"}, len, "does not describe"),
        ("nf4-double", {}, changed("weight", lambda octets: octets[1:]), "has 2,047 bytes"),
        ("nf4-double", {}, changed("weight.quant_map", lambda table: -table), "quant_map"),
        ("fp8", {}, changed("weight", lambda values: values.float()), "implies F8_E4M3"),
        ("fp8", {}, changed("weight", lambda values: (values.float() * torch.nan).to(values.dtype)), "NaN"),
    ],
)
def test_weights_that_contradict_their_config(tmp_path, checkpoint_of, case, config, edit, named):
    folder = shutil.copytree(checkpoint_of(case)[1].folder, tmp_path / "model")
    edit_quantization_config(folder, **config)
    edit_tensors(folder, edit)
    with pytest.raises(InvalidArgumentError, match=named):
        small_engine(folder)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_fp8_without_its_config_is_not_served_unscaled(tmp_path, checkpoint_of, quantize):
    """NVIDIA's Model Optimizer has published FP8 in this way, with its settings in a file of their own."""
    model, (folder, _) = checkpoint_of("fp8")
    shutil.copy(folder / WEIGHTS, shutil.copytree(model, tmp_path / "model"))
    with pytest.raises(InvalidArgumentError, match=r"weight_scale_inv, which quantization_config .* does not describe"):
        small_engine(tmp_path / "model", quantize=quantize)
