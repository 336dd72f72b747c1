"""What cannot be served exactly is refused by name."""

import json
import re

import pytest
import torch
from safetensors.torch import save

from lora_cache.adapters.config import MAX_CONFIG_BYTES
from lora_cache.adapters.sources import AdapterFiles
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.tensor_file import MAX_HEADER_BYTES, MAX_TENSORS
from tests.adapters.forms import CONFIG, WEIGHTS, A, B, Q, describe, load

EMBEDDING, HEAD = "base_model.model.model.embed_tokens", "base_model.model.lm_head"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"


def assert_refused(source, checkpoint, *words, dtype=torch.float32):
    with pytest.raises(InvalidArgumentError, match=".*".join(map(re.escape, words))):
        describe(source, checkpoint, dtype)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("modules_to_save", ["lm_head"]),
        ("modules_to_save", "lm_head"),
        ("trainable_token_indices", [-1]),
        ("trainable_token_indices", {"embed_tokens": 3}),
        ("trainable_token_indices", [0]),
        ("use_bdlora", {"nblocks": 2}),
        ("use_qalora", True),
        ("kasa_config", {"beta": 0.1}),
        ("arrow_config", {"top_k": 3}),
        ("target_parameters", "mlp.experts.down_proj"),
        ("layer_replication", [[0, 2], [0, 2]]),
        ("megatron_config", {"tensor_model_parallel_size": 2}),
        ("enable_lora", [True, False, True]),
        ("peft_type", "IA3"),
        ("peft_type", "ADALORA"),
        ("use_next_years_idea", True),
        ("next_years_index", 0),
        ("init_lora_weights", "loftq"),
        ("init_lora_weights", "next_years"),
        ("r", 0),
        ("r", 8.5),
        ("r", 1 << 20),
        ("lora_alpha", "16"),
        ("lora_alpha", float("nan")),
        ("lora_alpha", 1e39),
        ("use_rslora", "false"),
        ("rank_pattern", ["q_proj"]),
        ("rank_pattern", {"q_proj": 0}),
        ("alpha_pattern", {"q_proj": None}),
        ("use_dora", True),
        ("lora_bias", True),
    ],
)
def test_fields(checkpoint, plain, field, value):
    config, tensors = load(plain)
    assert_refused((config | {field: value, "peft_version": "9.0.0"}, tensors), checkpoint, field)


@pytest.mark.parametrize("version", ["0.18.1", "0.18.0.dev0@1a2b3c", "0.22.0", "0.22.1.dev0", None, "new", 0.18])
def test_unknown_fields_are_a_warning_only_under_a_known_version(checkpoint, plain, version):
    config, tensors = load(plain)
    config |= {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True, "peft_version": version}
    if version in ("0.18.1", "0.18.0.dev0@1a2b3c", "0.22.0"):
        served = describe((config, tensors), checkpoint)
        assert served.digest == describe(plain, checkpoint).digest
        assert "unsloth_training_method" in served.warnings[0] and "unsloth_load_in_4bit" in served.warnings[0]
    else:
        assert_refused((config, tensors), checkpoint, "unsloth_training_method", "remove it")


@pytest.mark.parametrize("init", ["pissa", "pissa_niter_4", "olora", "OLoRA", "corda", "astra", "lora_ga"])
def test_initialisations_that_alter_the_base(checkpoint, plain, init):
    config, tensors = load(plain)
    source = (config | {"init_lora_weights": init}, tensors)
    assert_refused(source, checkpoint, init, "path_initial_model_for_weight_conversion")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"r": 4}, ["its rank is 8", "give 4"]),
        ({"rank_pattern": {"up_proj": 16}}, ["up_proj", "give 16"]),
        ({"use_dora": True, "lora_bias": True}, ["both use_dora and lora_bias"]),
        ({"lora_parameters": {"rank": 8, "scale": 10.0}}, ["MLX"]),
        ({"rank_pattern": {"(q_proj": 8}}, ["(q_proj", "not a valid regex"]),
        ({"rank_pattern": {"q" * 513: 8}}, ["longer than 512"]),
        ({"alpha_pattern": {f"q{index}": 8 for index in range(2049)}}, ["2049 patterns"]),
        ({"alpha_pattern": {"((q{999}){999}){999}": 8}}, ["repeats"]),
        ({"alpha_pattern": {"(?x:q{9 9 9})": 8}}, ["verbose"]),
        ({"alpha_pattern": {"(?:q_proj){e<=1}": 8}}, ["brace"]),
        ({"alpha_pattern": {r"(.?)(.|.|..)*\1\d": 8}}, ["too long to match"]),
    ],
)
def test_configs(checkpoint, plain, fields, words):
    config, tensors = load(plain)
    assert_refused((config | fields, tensors), checkpoint, *words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model.model.score.weight": torch.ones(2, 64)}, ["score.weight"]),
        ({"base_model.model.v_head.weight": torch.ones(1, 64)}, ["v_head.weight", "remove it"]),
        ({f"{Q}.base_layer.weight": torch.ones(64, 64)}, ["q_proj.base_layer.weight", "differs", "merge"]),
        ({f"{Q}.base_layer.bias": torch.ones(63)}, ["q_proj.base_layer.bias", "[63]", "[64]"]),
        ({f"{Q}.base_layer.bias": torch.ones(64), f"{Q}.bias": torch.zeros(64)}, ["q_proj", "collide"]),
        ({f"{Q}.base_layer.bias": torch.full((64,), torch.inf)}, ["q_proj.base_layer.bias", "NaN"]),
        ({"base_model.model.model.norm.weight": torch.full((64,), torch.nan)}, ["norm.weight", "NaN"]),
        ({f"{HEAD}.weight": torch.full((260, 64), torch.nan)}, ["lm_head.weight", "NaN"]),
        ({f"{HEAD}.weight": torch.ones(259, 64, dtype=torch.int8)}, ["lm_head.weight", "I8"]),
        ({f"{HEAD}.weight": torch.ones(259, 32)}, ["lm_head.weight", "another model"]),
        ({f"{HEAD}.weight": torch.ones(())}, ["lm_head.weight", "another model"]),
        ({f"{HEAD}.weight": torch.ones(259 + 1025, 64)}, ["adds 1,025 tokens", "limit is 1,024"]),
        ({f"{HEAD}.weight": torch.ones(259, 64), f"{EMBEDDING}.weight": torch.zeros(259, 64)}, ["ties them"]),
        ({f"{EMBEDDING}.lora_embedding_A": torch.ones(8, 260)}, ["lora_embedding_A", "resized vocabulary"]),
        ({f"{HEAD}.lora_B.weight": torch.ones(260, 8)}, ["lm_head.lora_B", "resized vocabulary"]),
        ({f"{EMBEDDING}.token_adapter.trainable_tokens_delta": torch.ones(1, 64)}, ["trainable_tokens_delta"]),
        ({A.replace(".0.", ".2."): torch.ones(8, 64)}, ["layers.2", "another model"]),
        ({A: torch.ones(8, 128)}, ["[8, 128]", "[8, 64]", "another model"]),
        ({A: torch.ones(8 * 64)}, ["[512]", "[8, 64]"]),
        ({B: None}, ["lack", "q_proj.lora_B.weight"]),
        ({f"{Q}.lora_E": torch.ones(8, 1)}, ["lora_E", "unknown"]),
        ({f"{Q}.lora_A.other.weight": torch.ones(8, 64)}, ["lora_A.other.weight", "unknown"]),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, ["lora_magnitude_vector", "use_dora"]),
        ({f"{Q}.lora_B.bias": torch.ones(64)}, ["lora_B.bias", "lora_bias"]),
        ({f"{Q}.lora_A.default.weight": torch.ones(8, 64)}, ["lora_A.default.weight", "collide"]),
        ({A: torch.ones(8, 64, dtype=torch.int8)}, ["lora_A", "I8"]),
        ({A: torch.zeros(0)}, ["lora_A", "ZeRO-3"]),
        ({"model.layers.0.self_attn.q_proj.lora_a": torch.ones(64, 8)}, ["MLX"]),
        ({"layers.0.attn.q_proj.lora_a.weight": torch.ones(8, 64)}, ["torchtune"]),
    ],
)
def test_tensors(checkpoint, plain, changes, words):
    config, tensors = load(plain)
    changed = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    assert_refused((config, changed), checkpoint, *words)


@pytest.mark.parametrize("served", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [A, B, f"{Q}.lora_magnitude_vector"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite(checkpoint, dora, name, value, served):
    config, tensors = load(dora)
    tensors[name].view(-1)[-1] = value
    assert_refused((config, tensors), checkpoint, name, "NaN or infinity", dtype=served)


@pytest.mark.parametrize(("served", "value"), [(torch.float16, -7e4), (torch.bfloat16, 3.4e38), (torch.float32, 1e39)])
def test_overflow(checkpoint, plain, served, value):
    config, tensors = load(plain)
    tensors[B] = torch.full((64, 8), value, dtype=torch.float64)
    assert_refused((config, tensors), checkpoint, B, "overflows", str(served).removeprefix("torch."), dtype=served)
    assert describe((config, tensors | {B: torch.full((64, 8), torch.finfo(served).max)}), checkpoint, served)


def test_nothing_but_base_weights(checkpoint, dora):
    config, tensors = load(dora)
    kept = {name: tensor for name, tensor in tensors.items() if "base_layer" in name}
    assert_refused((config, kept), checkpoint, "no LoRA tensors")


def test_tying_that_the_tensors_contradict(checkpoint, dora):
    config, tensors = load(dora)
    for kept in (tensors, {name: tensor for name, tensor in tensors.items() if "lm_head" not in name}):
        assert_refused((config | {"ensure_weight_tying": True}, kept), checkpoint, "ensure_weight_tying")


def with_header(header):
    return len(header).to_bytes(8, "little") + header


def many_tensors(_):
    entry = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    return with_header(json.dumps(dict.fromkeys(range(MAX_TENSORS + 1), entry)).encode())


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda _: LFS_POINTER, "Git LFS"),
        (lambda _: save({}, {"format": "pt"}), "ZeRO-3"),
        (lambda _: b"", "empty"),
        (lambda _: b"PK\x03\x04" + bytes(100), "pickle"),
        (lambda _: b"GGUF" + bytes(100), "GGUF"),
        (lambda _: b"<!doctype html><title>404</title>", "not safetensors"),
        (lambda data: data[:-1], "incomplete"),
        (lambda data: data + b"\0", "damaged"),
        (lambda _: with_header(b"{" + b" " * MAX_HEADER_BYTES + b"}"), "limit"),
        (many_tensors, "limit"),
    ],
)
def test_weight_files(checkpoint, plain, tmp_path, damage, word):
    (tmp_path / WEIGHTS).write_bytes(damage((plain / WEIGHTS).read_bytes()))
    assert_refused(AdapterFiles((plain / CONFIG).read_bytes(), tmp_path / WEIGHTS), checkpoint, word)


CONFIG_FILES = {
    "Git LFS": LFS_POINTER,
    "not valid JSON": b'{"r": 8,',
    "must be a JSON object": b"[]",
    "over the limit": b" " * MAX_CONFIG_BYTES + b"{}",
    "nested": b'{"auto_mapping":' + b"[" * 16 + b"]" * 16 + b"}",
    "nested more": b"[" * 100_000,
}


@pytest.mark.parametrize("words", CONFIG_FILES)
def test_config_files(checkpoint, plain, words):
    assert_refused(AdapterFiles(CONFIG_FILES[words], plain / WEIGHTS), checkpoint, CONFIG, words)
