"""A model's files, as people have them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.checkpoint import Checkpoint, read_spec
from tests.support.fake_hub import REPOSITORY, fake_hub
from tests.support.tiny import load_model, make_model

WEIGHTS = "model.safetensors"
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def assert_reads(model, expected, dtype=torch.float32):
    with Checkpoint(str(model)).reader(dtype) as read:
        for name, tensor in expected.items():
            assert torch.equal(read(name, tuple(tensor.shape)), tensor.to(dtype)), name


def shard(model, folder):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns(WEIGHTS))
    load_model(model).save_pretrained(folder, max_shard_size="150KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    return folder


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "model", tie_word_embeddings=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_shards_in_any_dtype(model, tmp_path, dtype):
    assert_reads(shard(model, tmp_path / "sharded"), load_file(model / WEIGHTS), dtype)


def test_a_tensor_of_many_blocks(tmp_path):
    model = make_model(tmp_path, vocab_size=40_000, dtype="bfloat16")
    assert read_spec(str(model)).checkpoint_dtype == "bfloat16"
    assert_reads(model, load_file(model / WEIGHTS), torch.float16)


def test_gpt2_keys_without_their_prefix(tmp_path):
    tensors = load_file(make_model(tmp_path, "gpt2") / WEIGHTS)
    bare = {name.removeprefix("transformer."): tensor.clone() for name, tensor in tensors.items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)}, tmp_path / WEIGHTS)
    assert_reads(tmp_path, tensors)


@pytest.mark.parametrize("names", [[HEAD], [EMBEDDING, HEAD]])
def test_a_tied_matrix_under_either_name(model, names):
    table = load_file(model / WEIGHTS)[EMBEDDING].clone()
    save_file({name: table.clone() for name in names}, model / WEIGHTS)
    assert_reads(model, {EMBEDDING: table})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors | {HEAD: tensors[EMBEDDING] + 1}, "tie_word_embeddings"),
        (lambda tensors: {EMBEDDING: tensors[EMBEDDING]}, f"lack {NORM}"),
        (lambda tensors: tensors | {NORM: torch.ones(65)}, r"shape \[65\]"),
        (lambda tensors: tensors | {NORM: torch.ones(64, dtype=torch.int8)}, "quantised"),
    ],
)
def test_weights_that_do_not_fit_the_config(model, change, named):
    save_file(change({name: each.clone() for name, each in load_file(model / WEIGHTS).items()}), model / WEIGHTS)
    with pytest.raises(InvalidArgumentError, match=named):
        assert_reads(model, {NORM: torch.ones(64)})


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "pytorch_model.bin"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "incomplete"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda file: file.with_name("config.json").rename(file.with_name("adapter_config.json")), "is an adapter"),
        (lambda file: shutil.rmtree(file.parent), "neither a folder nor a hub name"),
    ],
)
def test_damaged_files(model, damage, named):
    damage(model / WEIGHTS)
    with pytest.raises(InvalidArgumentError, match=named):
        assert_reads(model, {})


def test_a_shard_outside_the_folder_is_not_read(model, tmp_path):
    (model / WEIGHTS).rename(tmp_path / WEIGHTS)
    (model / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {NORM: f"../{WEIGHTS}"}}))
    with pytest.raises(InvalidArgumentError, match="weight_map"):
        assert_reads(model, {})


@pytest.mark.parametrize(
    ("generation_config", "expected"),
    [({"eos_token_id": [7, -1, 9]}, {7, 9}), ({"eos_token_id": 0}, {0}), ({}, {2}), (None, {2})],
)
def test_end_of_sequence_ids(model, generation_config, expected):
    (model / "generation_config.json").write_text(json.dumps(generation_config))
    if generation_config is None:
        (model / "generation_config.json").unlink()
    assert Checkpoint(str(model)).eos_token_ids == expected


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_goes_to_standard_error_if_that_is_a_terminal(model, capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    with Checkpoint(str(model)).reader(torch.float32, progress=True) as read:
        for name, tensor in load_file(model / WEIGHTS).items():
            read(name, tuple(tensor.shape))
    output = capsys.readouterr()
    assert (output.out, "100%" in output.err) == ("", is_terminal)


@pytest.mark.parametrize("sharded", [False, True])
def test_the_hub_gives_only_what_is_needed_and_only_once(model, tmp_path, monkeypatch, sharded):
    published = shard(model, tmp_path / "sharded") if sharded else model
    for unneeded in ("modeling.py", "pytorch_model.bin", "consolidated.safetensors"):
        (published / unneeded).write_text(unneeded)
    with fake_hub(monkeypatch, tmp_path / "cache", {"main": published}) as requests:

        def fetched():
            return {path.rpartition("/")[2] for path in requests if "/resolve/" in path}

        assert read_spec(REPOSITORY) == read_spec(str(model))
        assert fetched() == {"config.json"}
        assert (Checkpoint(REPOSITORY).folder / "chat_template.jinja").exists()
        assert not any("safetensors" in name for name in fetched())
        assert_reads(REPOSITORY, load_file(model / WEIGHTS))
        assert not fetched() & {"modeling.py", "pytorch_model.bin", "consolidated.safetensors"}
        requests.clear()
        assert_reads(REPOSITORY, load_file(model / WEIGHTS))
        assert requests == []
        with pytest.raises(InvalidArgumentError, match="some-org/typo"):
            read_spec("some-org/typo")
