"""What is particular to uploading, storing and sizing adapters for mixtures of experts."""

import json

import pytest
import torch
from safetensors.torch import load_file

from lora_cache import InvalidArgumentError, Sampling
from lora_cache.adapters.patterns import match_patterns
from lora_cache.models.checkpoint import Checkpoint
from server.bench.adapters import adapter_values, random_adapter
from server.cli import main
from tests.adapters.forms import describe
from tests.support.parity import PROMPT, assert_equal_to_peft, small_engine
from tests.support.saved_modules import make_finetune
from tests.support.tiny import MIXTURE_CONFIGS, make_adapter, make_model, make_peft_model, on_experts

pytestmark = pytest.mark.filterwarnings("ignore")

EXPERTS = "base_model.model.model.layers.0.block_sparse_moe.experts"
UP_A, DOWN_A, DOWN_B = f"{EXPERTS}.base_layer.lora_A.weight", f"{EXPERTS}.lora_A.weight", f"{EXPERTS}.lora_B.weight"


def as_pair(folder):
    return json.loads((folder / "adapter_config.json").read_text()), load_file(folder / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def granite(models, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("granite"), models["granitemoe"], r=4, **on_experts("granitemoe"))


@pytest.mark.parametrize(("family", "router"), [("qwen3_moe", "gate"), ("granitemoe", "router")])
def test_a_router_that_was_trained_whole(models, tmp_path, family, router):
    make_finetune(tmp_path, models[family], target_modules=["q_proj"], modules_to_save=[router])
    with small_engine(models[family], "cpu") as engine:
        assert_equal_to_peft(engine, models[family], [tmp_path])
        assert router in engine.upload_adapter(tmp_path).target_modules


def test_parameters_of_a_dense_model(tmp_path):
    """PEFT matches its patterns against the parameter's name, so only the second of these applies."""
    model, patterns = make_model(tmp_path / "model"), {"q_proj": 100, "v_proj.weight": 40}
    settings = {
        "target_modules": [],
        "target_parameters": ["q_proj.weight", "v_proj.weight"],
        "alpha_pattern": patterns,
    }
    with small_engine(model) as engine:
        assert_equal_to_peft(engine, model, [make_adapter(tmp_path / "adapter", model, **settings)])


def test_a_parameter_that_gpt2_stores_transposed_is_refused(tmp_path):
    model = make_model(tmp_path, "gpt2")
    adapter = make_peft_model(model, target_modules=[], target_parameters=["attn.c_proj.weight"])
    with pytest.raises(InvalidArgumentError, match=r"target_parameters lists .*c_proj.weight.*merge the adapter"):
        describe(adapter, Checkpoint(model))


def test_a_model_in_memory_is_the_adapter_that_it_saves(models, granite):
    checkpoint, adapted = (
        Checkpoint(models["granitemoe"]),
        make_peft_model(models["granitemoe"], r=4, **on_experts("granitemoe")),
    )
    assert describe(adapted, checkpoint).digest == describe(granite, checkpoint).digest


def per_expert(name):
    return {
        f"{EXPERTS}.2.{name}.lora_A.weight": torch.ones(4, 64),
        f"{EXPERTS}.2.{name}.lora_B.weight": torch.ones(32, 4),
    }


@pytest.mark.parametrize(
    ("fields", "tensors", "problem"),
    [
        ({"rank_pattern": {"down_proj": 2}}, {}, "has rank 4 for each expert, but r and rank_pattern .* give 2"),
        ({}, {DOWN_B: None}, r"lack .*experts.lora_B.weight"),
        ({}, {DOWN_A: torch.ones(20, 32), DOWN_B: torch.ones(64, 20)}, "fit neither .* of the model's 6 experts"),
        ({}, {DOWN_A: torch.ones(6, 4, 32)}, "fit neither"),
        ({}, {DOWN_A: torch.ones(24, 32).int()}, "integer weights are not supported"),
        ({}, {DOWN_A: torch.ones(24, 64), DOWN_B: torch.ones(32, 24)}, "swapped.* but .* does not"),
        ({}, {DOWN_A: torch.ones(24, 64), DOWN_B: torch.ones(64, 24)}, "collide"),
        ({}, {DOWN_B: torch.full((64, 24), torch.nan)}, "experts.lora_B.weight' gives NaN"),
        ({}, {f"{EXPERTS}.lora_magnitude_vector": torch.ones(64)}, "is unknown"),
        ({}, per_expert("up_proj"), "collide: both adapt .*experts.2.up_proj"),
        ({}, per_expert("gate_up_proj"), "not a linear layer"),
        ({"alora_invocation_tokens": [5, 6]}, {}, "targets routers or experts"),
    ],
)
def test_refused(models, granite, fields, tensors, problem):
    config, saved = as_pair(granite)
    source = config | fields, {name: each for name, each in (saved | tensors).items() if each is not None}
    with pytest.raises(InvalidArgumentError, match=problem):
        describe(source, Checkpoint(models["granitemoe"]))


def test_the_version_decides_only_where_no_shape_does(models, granite):
    checkpoint, (config, tensors) = Checkpoint(models["granitemoe"]), as_pair(granite)

    del config["velora_config"]

    def described(version, saved):
        return describe((config | {"peft_version": version}, saved), checkpoint)

    def digest(version, saved):
        return described(version, saved).digest

    assert digest(None, tensors) == digest("0.18.0", tensors) == digest("0.22.0", tensors)
    square = {name: each for name, each in tensors.items() if "base_layer" in name}
    assert digest("0.18.2.dev0@UNKNOWN", square) == digest("0.19.0", square) != digest("0.19.1", square)
    assert digest("0.19.2.dev0@abc", square) == digest("0.19.1", square)
    assert ["swapped" in str(described(each, square).warnings) for each in ("0.19.0", "0.19.1")] == [True, False]
    for unclear in (None, "0.19.1.dev0@abc", "latest"):
        with pytest.raises(InvalidArgumentError, match="Set peft_version"):
            digest(unclear, square)


def test_a_version_that_peft_has_kept_from_an_older_config(models, tmp_path):
    model, settings = models["granitemoe"], {"target_modules": [], "target_parameters": ["gate_up_proj"]}
    stale, checkpoint = make_peft_model(model, peft_version="0.19.0", **settings), Checkpoint(model)
    assert describe(stale, checkpoint).digest == describe(make_peft_model(model, **settings), checkpoint).digest
    stale.save_pretrained(tmp_path)
    with pytest.raises(InvalidArgumentError, match="a later release has saved that file"):
        describe(tmp_path, checkpoint)


@pytest.mark.parametrize("family", MIXTURE_CONFIGS)
def test_experts_that_were_trained_whole_must_be_merged(models, tmp_path, family):
    make_finetune(tmp_path, models[family], target_modules=["q_proj"], modules_to_save=["experts"])
    with pytest.raises(InvalidArgumentError, match=r"experts\..*merge the adapter"):
        describe(tmp_path, Checkpoint(models[family]))


def test_a_pattern_for_each_layer_or_module_of_48_layers_of_128_experts():
    names = "gate_proj", "up_proj", "down_proj"
    paths = [f"model.layers.{i}.mlp.experts.{e}.{name}" for i in range(48) for e in range(128) for name in names]
    by_layer = {rf"layers\.{layer}\..*": layer for layer in range(48)}
    assert match_patterns(by_layer, paths, -1, "") == [index // 384 for index in range(len(paths))]
    by_module = {"127.down_proj": -2} | {path: index for index, path in enumerate(paths[:-1])}
    assert match_patterns(by_module, paths, -1, "") == [-2 if i % 384 == 383 else i for i in range(len(paths))]


def test_a_stored_adapter_opens_after_a_restart(models, granite, tmp_path):
    answers, sampling = [], Sampling(max_tokens=3, logprobs=True)
    for uploads in ([granite], []):
        with small_engine(models["granitemoe"], "cpu", adapter_store=tmp_path) as engine:
            for source in uploads:
                engine.upload_adapter(source, lora_task_id=7)
            answers.append(engine.generate(PROMPT, lora_task_id=7, sampling=sampling).logprobs)
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("family", "targets", "settings"),
    [
        ("qwen3_moe", "all-linear", {}),
        ("mixtral", "q_proj,gate_proj,up_proj", {"target_modules": ["q_proj", "w1", "w3"]}),
        (
            "granitemoe",
            "q_proj,k_proj,v_proj,o_proj,router.weight,experts.gate_up_proj,down_proj",
            on_experts("granitemoe"),
        ),
    ],
)
def test_plan_sizes_the_adapter_that_peft_saves(models, tmp_path, capsys, family, targets, settings):
    adapter = make_adapter(tmp_path, models[family], r=4, **settings)
    capsys.readouterr()
    assert main(["plan", str(models[family]), "--device=cpu", "--json", "--rank=4", f"--targets={targets}"]) == 0
    assert (
        json.loads(capsys.readouterr().out)["adapter_bytes"] == describe(adapter, Checkpoint(models[family])).size_bytes
    )


@pytest.mark.parametrize("family", MIXTURE_CONFIGS)
def test_the_benchmarks_adapter_is_one_that_peft_loads(models, tmp_path, family):
    spec = Checkpoint(models[family]).spec
    adapter = random_adapter(spec, 16, 0, tmp_path)
    with small_engine(models[family]) as engine:
        assert_equal_to_peft(engine, models[family], [adapter], tokens=2)
        assert engine.upload_adapter(adapter).size_bytes == 4 * adapter_values(spec, 16)


@pytest.mark.slow
def test_48_layers_of_128_experts(tmp_path):
    """The checkpoint has 18,867 tensors, and the adapter with a key for each expert 36,864."""
    shapes = {"hidden_size": 16, "head_dim": 4, "moe_intermediate_size": 4, "num_experts_per_tok": 8}
    model = make_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=48, num_local_experts=128, **shapes)
    fused = make_adapter(tmp_path / "fused", model, r=1, target_modules=["gate_proj", "up_proj", "down_proj"])
    # With the same A for the gate and the up projection, an adapter by expert equals the fused one.
    config, tensors = as_pair(fused)
    by_expert = {}
    for name in (name for name in tensors if "lora_A" in name):
        a, b = tensors[name], tensors[name.replace("lora_A", "lora_B")]
        path, parts = name.partition("experts")[0], ("gate_proj", "up_proj") if "base_layer" in name else ("down_proj",)
        for expert, own_a in enumerate(a.chunk(128)):
            for part, own_b in zip(parts, b[:, expert::128].chunk(len(parts)), strict=True):
                by_expert[f"{path}experts.{expert}.{part}.lora_A.weight"] = own_a.clone()
                by_expert[f"{path}experts.{expert}.{part}.lora_B.weight"] = own_b.clone()
    config |= {
        "target_parameters": None,
        "rank_pattern": {"(gate|up)_proj": 2},
        "alpha_pattern": {"(gate|up)_proj": 32},
    }
    with small_engine(model, "cpu") as engine:
        assert_equal_to_peft(
            engine, model, [fused] * 2, uploads=[fused, (config, by_expert)], prompt=PROMPT[:4], tokens=1
        )
