"""Wherever an adapter is kept, it is the same adapter."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from peft.helpers import rescale_adapter_scale

from lora_cache.adapters.sources import find_adapters, open_source
from lora_cache.errors import InvalidArgumentError
from server.cli import main
from tests.adapters.forms import CONFIG, WEIGHTS, describe, digest, load
from tests.support.fake_hub import REPOSITORY, fake_hub
from tests.support.tiny import load_model, make_peft_model


def as_pickle(adapter, folder, **options):
    shutil.copytree(adapter, folder, ignore=shutil.ignore_patterns(WEIGHTS))
    torch.save(load(adapter)[1], folder / "adapter_model.bin", **options)
    return folder


def test_paths(checkpoint, plain, tmp_path, monkeypatch):
    odd = shutil.copytree(plain, tmp_path / "my [adapter] é@1")
    renamed = shutil.copy(odd / WEIGHTS, odd / "final.safetensors")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(odd)
    sources = [odd, f"{odd}/", odd / WEIGHTS, odd / CONFIG, renamed, ".", WEIGHTS, f"~/{odd.name}"]
    sources += [as_pickle(plain, tmp_path / "bin"), tmp_path / "bin" / "adapter_model.bin"]
    sources += [as_pickle(plain, tmp_path / "old", _use_new_zipfile_serialization=False)]
    assert {digest(source, checkpoint) for source in sources} == {digest(plain, checkpoint)}


def test_safetensors_wins_over_a_pickle_as_in_peft(checkpoint, plain, tmp_path):
    (shutil.copytree(plain, tmp_path / "both") / "adapter_model.bin").write_text("stale")
    assert digest(tmp_path / "both", checkpoint) == digest(plain, checkpoint)


def test_a_pickle_runs_no_code(checkpoint, plain, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = as_pickle(plain, tmp_path / "bin")
    torch.save({"weight": MakesAFolder()}, folder / "adapter_model.bin")
    with pytest.raises(InvalidArgumentError, match="more than tensors"):
        digest(folder, checkpoint)
    assert not (tmp_path / "made").exists()


def test_from_memory_without_a_disk(base, checkpoint, plain, tmp_path, monkeypatch):
    model = make_peft_model(base)
    config, tensors = load(plain)
    in_transformers = load_model(base)
    in_transformers.load_adapter(str(plain))
    sources = [
        model,
        torch.nn.DataParallel(model),
        make_peft_model(base, r=np.int64(8), lora_alpha=np.float32(16)),
        in_transformers,
        (model.peft_config["default"], get_peft_model_state_dict(model)),
        (config, {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}),
        (config, {name: tensor.numpy() for name, tensor in tensors.items()}),
        (config, {name: tensor.T.contiguous().T for name, tensor in tensors.items()}),
    ]
    if sys.platform == "linux":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert {digest(source, checkpoint) for source in sources} == {digest(plain, checkpoint)}


def test_a_peft_model_gives_its_active_adapter(base, checkpoint):
    model = make_peft_model(base)
    model.add_adapter("second", LoraConfig(r=3, target_modules=["v_proj"]))
    model.set_adapter("second")
    assert describe(model, checkpoint).layout.max_rank == 3
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(InvalidArgumentError, match="set_adapter"):
        describe(model, checkpoint)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_a_peft_model_whose_scale_is_not_its_configs(base, checkpoint, use_rslora):
    model = make_peft_model(base, use_rslora=use_rslora, rank_pattern={"v_proj": 3}, alpha_pattern={"k_proj": 5})
    before = digest(model, checkpoint)
    with rescale_adapter_scale(model, 0.5), pytest.raises(InvalidArgumentError, match="was rescaled"):
        digest(model, checkpoint)
    assert digest(model, checkpoint) == before


def test_the_model_inside_a_peft_model(base, checkpoint):
    with pytest.raises(InvalidArgumentError, match="pass the PeftModel"):
        digest(make_peft_model(base).get_base_model(), checkpoint)


def test_an_archive_and_weights_under_another_name(checkpoint, plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "adapter")
    (folder / WEIGHTS).rename(folder / "model.safetensors")
    with pytest.raises(InvalidArgumentError, match=r"path of the weights file: 'model\.safetensors'"):
        digest(folder, checkpoint)
    for kind in ("zip", "gztar"):
        with pytest.raises(InvalidArgumentError, match="unpack it"):
            digest(shutil.make_archive(tmp_path / "packed", kind, plain), checkpoint)


def test_hub_names(checkpoint, plain, dora, tmp_path, monkeypatch):
    main_branch = shutil.copytree(plain, tmp_path / "main")
    shutil.copytree(dora, main_branch / "runs" / "checkpoint-5")
    (main_branch / "adapter_model.bin").write_text("not needed")
    as_pickle(dora, tmp_path / "v2" / "old")
    revisions = {"main": main_branch, "v2": tmp_path / "v2", "refs/pr/3": dora}
    with fake_hub(monkeypatch, tmp_path / "cache", revisions) as requests:
        assert digest(REPOSITORY, checkpoint) == digest(f"hf://{REPOSITORY}", checkpoint) == digest(plain, checkpoint)
        assert {path.rpartition("/")[2] for path in requests if "/resolve/" in path} == {CONFIG, WEIGHTS}
        for suffix in ("/runs/checkpoint-5", "@v2/old", "/old@v2", "@refs/pr/3"):
            assert digest(REPOSITORY + suffix, checkpoint) == digest(dora, checkpoint)
        for suffix, words in (("@v3", "v3"), ("/absent", "no adapter_model"), ("-typo", "typo")):
            with pytest.raises(InvalidArgumentError, match=words):
                digest(REPOSITORY + suffix, checkpoint)
        requests.clear()
        monkeypatch.chdir(tmp_path)
        for path in ("main/typo", "./a/b", "typo", f"{REPOSITORY}/../x"):
            with pytest.raises(InvalidArgumentError, match="no such adapter"):
                digest(path, checkpoint)
        assert requests == []


def test_a_trainers_output_lists_its_checkpoints(plain, tmp_path):
    for step in (1000, 500):
        shutil.copytree(plain, tmp_path / f"checkpoint-{step}")
    (tmp_path / "runs").mkdir()
    assert find_adapters(tmp_path) == []
    with pytest.raises(InvalidArgumentError, match="'checkpoint-500', 'checkpoint-1000'"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({WEIGHTS: ""}, f"no {CONFIG}"),
        ({CONFIG: "{}"}, f"no {WEIGHTS}"),
        ({"config.json": "{}", "model.safetensors": ""}, "whole model"),
        ({CONFIG: "{}", "adapter_model.bin": "version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        ({CONFIG: "{}", "adapter_model.bin": ""}, "damaged"),
        ({CONFIG: '{"lora_parameters": {}}', "adapters.safetensors": ""}, "MLX"),
        ({CONFIG: '{"lora_layers": 16}', "adapters.npz": ""}, "MLX"),
        ({"model.lora_weights.npy": "version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
    ],
)
def test_folders_that_hold_no_adapter(checkpoint, tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InvalidArgumentError, match=words):
        digest(tmp_path, checkpoint)


@pytest.mark.parametrize("source", [None, 7, {}, ({}, {"a": [1.0]}), (3, {}), ({"r": object()}, {}), "", "a\0b"])
def test_things_that_are_no_source(checkpoint, source):
    with pytest.raises(InvalidArgumentError):
        digest(source, checkpoint)


def test_a_folder_is_opened_without_torch(plain):
    code = "import sys, lora_cache.adapters.sources as s; s.open_source(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, plain], check=True)


def test_check_sizes_an_adapter(base, checkpoint, plain, capsys):
    expected = describe(plain, checkpoint, torch.float16)
    command = ["adapters", "check", str(plain), "--model", str(base), "--dtype", "float16"]
    assert main(command) == 0
    assert f"{expected.size_bytes:,} bytes" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["size_bytes"], report["digest"], report["max_rank"]) == (expected.size_bytes, expected.digest, 8)


def test_check_goes_through_a_folder_without_stopping(base, plain, tmp_path, capsys):
    for name in ("task-10", "task-2", ".hidden", "task-1\x1b[2J"):
        shutil.copytree(plain, tmp_path / name)
    (tmp_path / "task-1\x1b[2J" / CONFIG).unlink()
    (tmp_path / "notes.txt").touch()
    assert find_adapters(plain) == []
    assert main(["adapters", "check", str(tmp_path), "--model", str(base), "--json"]) == 1
    output = capsys.readouterr()
    assert [json.loads(line)["source"] for line in output.out.splitlines()] == [f"{tmp_path}/task-{n}" for n in (2, 10)]
    assert CONFIG in output.err and "1 of 3" in output.err and "\x1b" not in output.err
