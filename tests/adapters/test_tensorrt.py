"""TensorRT-LLM's pair of arrays is the same adapter as the PEFT one that it was converted from."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lora_cache.adapters.files import tensorrt_files
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.checkpoint import Checkpoint
from tests.adapters.forms import digest, load
from tests.support.parity import assert_equal_to_peft, small_engine
from tests.support.tiny import make_adapter, make_model

MODULE_IDS = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}
MODULE_IDS |= {"qkv_proj": 0, "gate_up_proj": 18, "c_attn": 0, "attn.c_proj": 4, "c_fc": 5, "mlp.c_proj": 6}


def convert(tensors, scale, base=None, gate_up_id=18):
    """(lora_weights, lora_config). With the base model's tensors, as DoRA."""
    rows, table = [], []
    for path in sorted({name.partition(".lora_")[0] for name in tensors}, reverse=True):
        a, b = tensors[f"{path}.lora_A.weight"], scale * tensors[f"{path}.lora_B.weight"]
        is_gate_up = path.endswith("gate_up_proj")  # NVIDIA puts the up half first.
        row = [a.flatten(), (b.roll(len(b) // 2, 0) if is_gate_up else b).flatten()]
        if base:
            merged = base[path.removeprefix("base_model.model.") + ".weight"] + b @ a
            row.append(tensors[f"{path}.lora_magnitude_vector"] / merged.norm(dim=1))
        rows.append(torch.cat(row))
        module_id = next(number for name, number in MODULE_IDS.items() if path.endswith(f".{name}"))
        table.append([gate_up_id if is_gate_up else module_id, int(path.split(".")[4]), len(a), *([1] if base else [])])
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[None].numpy(), np.array([table], np.int32)


def save_pair(folder, weights, table, table_name="model.lora_config.npy"):
    folder.mkdir(exist_ok=True)
    np.save(folder / "model.lora_weights.npy", weights)
    np.save(folder / table_name, table)
    return folder


@pytest.mark.parametrize(("family", "gate_up_id"), [("llama", 18), ("phi3", 18), ("phi3", 5), ("gpt2", 18)])
def test_each_module_id(tmp_path, family, gate_up_id):
    model = make_model(tmp_path / "model", family)
    adapter = make_adapter(tmp_path / "peft", model, rank_pattern={"o_proj": 3}, alpha_pattern={"o_proj": 6})
    pair = save_pair(tmp_path / "pair", *convert(load(adapter)[1], 2, gate_up_id=gate_up_id))
    with small_engine(model) as engine:
        assert_equal_to_peft(engine, model, [adapter], uploads=[pair], tokens=2)


def test_dora(base, tmp_path):
    adapter = make_adapter(tmp_path / "peft", base, use_dora=True)
    pair = save_pair(tmp_path / "pair", *convert(load(adapter)[1], 2, load_file(base / "model.safetensors")))
    with small_engine(base) as engine:
        assert_equal_to_peft(engine, base, [adapter], uploads=[pair], tokens=2)


def test_fused_ids_on_a_model_whose_modules_are_apart(checkpoint, plain):
    tensors, apart, fused = load(plain)[1], {}, {}
    for block, names, together in (("self_attn", ["q", "k", "v"], "qkv"), ("mlp", ["gate", "up"], "gate_up")):
        key = f"base_model.model.model.layers.1.{block}.{{}}_proj.lora_{{}}.weight".format
        fused[key(together, "A")] = tensors[key(names[0], "A")]
        fused[key(together, "B")] = torch.cat([tensors[key(name, "B")] for name in names])
        for name in names:
            apart |= {key(name, "A"): fused[key(together, "A")], key(name, "B"): tensors[key(name, "B")]}
    with tensorrt_files(*convert(fused, 1)) as files:
        assert digest(files, checkpoint) == digest(({}, apart), checkpoint)


def test_the_forms_on_disk(checkpoint, plain, tmp_path):
    tensors = {name: tensor.bfloat16().float() for name, tensor in load(plain)[1].items()}
    weights, table = convert(tensors, 1)
    bfloat16 = torch.from_numpy(weights).bfloat16().view(torch.int16).numpy().view("V2")
    sources = [
        save_pair(tmp_path / "raw", bfloat16, table, "model.lora_keys.npy"),
        save_pair(tmp_path / "flat", weights[0], table[0].astype(np.int64)) / "model.lora_weights.npy",
        save_pair(tmp_path / "odd", np.asfortranarray(weights).astype(">f4"), table) / "model.lora_config.npy",
    ]
    assert {digest(source, checkpoint) for source in sources} == {digest(({}, tensors), checkpoint)}


@pytest.mark.parametrize(
    ("table", "width", "words"),
    [
        ([[13, 0, 1]], 128, "module id 13"),
        ([[1, 2, 1]], 128, "layer 2"),
        ([[1, -1, 1]], 128, "layer -1"),
        ([[1, 0, 0]], 128, "rank 0"),
        ([[1, 0, 1, 2]], 128, "is_dora 2"),
        ([[1, 0, 1]], 127, "needs 128 values"),
        ([[1, 0, 1]], 129, "then only zeros"),
        ([[1, 0, 1], [1, 0, 1]], 128, "second time"),
        ([[1, 0]], 128, "integer rows"),
        ([[1.0, 0, 1]], 128, "integer rows"),
    ],
)
def test_refusals(checkpoint, tmp_path, table, width, words):
    with pytest.raises(InvalidArgumentError, match=words):
        digest(save_pair(tmp_path, np.ones((1, len(table), width), np.float16), np.array([table])), checkpoint)


def test_a_part_of_a_fused_module_is_refused(tmp_path):
    checkpoint = Checkpoint(str(make_model(tmp_path, "phi3")))
    with pytest.raises(InvalidArgumentError, match=r"module id 1, but this model's are \[0, 4, 5, 6, 18\]"):
        digest(save_pair(tmp_path / "pair", np.ones((1, 1, 128)), np.array([[[1, 0, 1]]])), checkpoint)


def test_a_pickled_array_is_not_opened(checkpoint, tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"lora_weights\.npy"):
        digest(save_pair(tmp_path, np.array([print], object), np.array([[[1, 0, 1]]])), checkpoint)
