"""Budgets and `lora-cache plan`, on the configs of full-sized models."""

import contextlib
import json
import re
from types import SimpleNamespace

import pytest
import torch

from lora_cache import InvalidArgumentError, machine
from lora_cache.memory_plan import check_available, describe, plan_memory
from lora_cache.models.checkpoint import read_spec
from lora_cache.settings import Settings
from lora_cache.units import GIB, MIB
from server.cli import main

SEVEN_B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 32768}
GROUPED = SEVEN_B | {"intermediate_size": 14336, "num_key_value_heads": 8}
SMALL = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
SMALL |= {"intermediate_size": 1536, "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
CONFIGS = {
    "qwen": SEVEN_B
    | {"model_type": "qwen2", "intermediate_size": 11008, "num_key_value_heads": 32, "vocab_size": 151936},
    "mistral": GROUPED | {"model_type": "mistral", "vocab_size": 32000, "sliding_window": None},
    "llama": GROUPED | {"model_type": "llama", "vocab_size": 128256},
    "nemo": GROUPED | {"model_type": "mistral", "hidden_size": 5120, "num_hidden_layers": 40, "head_dim": 128},
    "phi": SEVEN_B | {"model_type": "phi3", "hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 32064},
    "small": SMALL | {"model_type": "llama"},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Folders that hold config.json and nothing else."""
    folders = {name: tmp_path_factory.mktemp(name) for name in CONFIGS}
    for name, folder in folders.items():
        (folder / "config.json").write_text(json.dumps(CONFIGS[name] | {"torch_dtype": "bfloat16"}))
    return {name: str(folder) for name, folder in folders.items()}


@pytest.fixture
def run(models, capsys):
    def run(line):
        model, *flags = line.split()
        if not {"--device", "--device-size"} & set(flags):
            flags.append("--device=cpu")  # the same figures on a machine with a GPU
        return main(["plan", models[model], *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def plan(run):
    def plan(line):
        status, output, errors = run(line + " --json")
        assert status == 0, errors
        return json.loads(output)

    return plan


@pytest.fixture
def refusal(run):
    def refusal(line):
        status, output, errors = run(line)
        assert (bool(status), output, errors.count("\n")) == (True, "", 1)
        return errors

    return refusal


@pytest.fixture
def small(models):
    return read_spec(models["small"])


def test_adapters_cost_their_values_and_no_more(plan):
    figures = plan("qwen --rank 8 --targets all-linear --device-cache 100MiB --host-cache 1GiB")
    assert figures["adapter_bytes"] == 39_976_960
    assert (figures["device_adapter_capacity"], figures["host_adapter_capacity"]) == (2, 26)
    assert plan("llama --rank 8 --targets q_proj,v_proj --host-cache 1GiB")["host_adapter_capacity"] == 157
    assert plan("qwen --rank 8 --dtype float32")["adapter_bytes"] == 2 * 39_976_960


@pytest.mark.parametrize(("name", "values"), [("llama", 8_030_261_248), ("mistral", 7_241_732_096)])
def test_weights_are_the_published_parameter_counts(plan, name, values):
    assert plan(name)["weight_bytes"] == 2 * values


def test_kv_uses_the_declared_head_size(plan):
    assert plan("nemo")["kv_bytes_per_token"] == 40 * 2 * 8 * 128 * 2


def test_mistral_on_four_devices(plan, refusal):
    flags = "mistral --tensor-parallel 4 --device-cache 956301312"
    figures = plan(flags)
    assert (figures["kv_bytes_per_token"], figures["device_kv_token_capacity"]) == (32_768, 29_184)
    assert figures["max_model_len"] == 29_184
    assert "Lowered --max-model-len to 29,184" in figures["warnings"][0]
    message = refusal(f"{flags} --max-model-len 34768")
    assert "1,139,277,824 bytes" in message and "--max-model-len 29184" in message
    assert plan(f"{flags} --max-model-len 29184")["max_model_len"] == 29_184
    assert "--device-cache 956825600" in refusal(f"{flags} --max-model-len 29185")


@pytest.mark.parametrize(("devices", "kv_heads"), [(2, 4), (8, 1), (32, 1)])
def test_each_device_holds_its_shard(plan, devices, kv_heads):
    figures = plan(f"mistral --tensor-parallel {devices} --rank 8")
    hidden, queries, keys, mlp = 4096, 4096 // devices, 128 * kv_heads, 14336 // devices
    split_sides = 2 * queries + 2 * keys + 3 * mlp  # the other side of each of the seven modules is `hidden`
    assert figures["kv_bytes_per_token"] == 2 * 32 * 2 * keys
    assert figures["adapter_bytes"] == 2 * 32 * 8 * (7 * hidden + split_sides)
    assert figures["weight_bytes"] == 2 * hidden * (32 * split_sides + 2 * 32000 // devices + 65)


def test_fused_modules_are_sharded_too(plan):
    assert plan("phi --tensor-parallel 4 --rank 1")["adapter_bytes"] == 2 * 32 * (4 * 3072 + 4 * 768 + 3 * 2048)


def test_defaults(plan):
    cpu, gpu = plan("small --device cpu"), plan("llama --device-size 80GiB")
    keys = ("kernels", "dtype", "host_cache_bytes", "max_batch_size", "max_batch_tokens", "max_model_len")
    assert [cpu[key] for key in keys] == ["cpu", "bfloat16", GIB, 256, 512, 8192]
    assert [gpu[key] for key in keys] == ["triton", "bfloat16", 4 * GIB, 256, 2048, 32768]
    assert (cpu["device_cache_bytes"], cpu["watermark_bytes"]) == (GIB, GIB // 100)
    assert cpu["warnings"] == [] and "--host-cache limits both to 51." in gpu["warnings"][0]
    assert gpu["weight_bytes"] + gpu["workspace_bytes"] + gpu["device_cache_bytes"] == 72 * GIB


def test_each_share_is_of_its_own_whole(plan):
    figures = plan("llama --device-size 80GiB --device-cache 25% --host-cache 50% --watermark 5%")
    assert (figures["device_cache_bytes"], figures["watermark_bytes"]) == (20 * GIB, GIB)
    assert figures["host_cache_bytes"] == machine.total_ram_bytes() // 2
    assert plan("small --device-cache 10000tokens")["device_kv_token_capacity"] == 10_000
    assert plan("small --device-cache 10015tokens")["device_kv_token_capacity"] == 10_000


def test_sizes_do_not_depend_on_what_is_free(small, monkeypatch):
    monkeypatch.setattr(machine, "total_ram_bytes", lambda: 40 * GIB)
    plans = []
    for free_bytes in (39 * GIB, 22 * GIB):
        monkeypatch.setattr(machine, "available_ram_bytes", lambda free_bytes=free_bytes: free_bytes)
        plans.append(plan_memory({"small": small}, Settings(device="cpu", device_memory="40%")))
        check_available(plans[-1])
    assert plans[0] == plans[1] and plans[0].device_memory_bytes == 16 * GIB


@pytest.mark.parametrize(
    "settings",
    [
        {"device_memory": "99%"},
        {"device_memory": "100%"},
        {"device_cache": "100%"},
        {"host_cache": "99%"},
        {"device_cache": "100%", "host_cache": "100%"},
    ],
)
def test_a_refusal_suggests_values_that_work_and_waste_little(small, monkeypatch, settings):
    monkeypatch.setattr(machine, "total_ram_bytes", lambda: 16 * GIB)
    monkeypatch.setattr(machine, "available_ram_bytes", lambda: 12 * GIB)
    with pytest.raises(InvalidArgumentError, match=r"needs [\d,]+ bytes .* only [\d,]+ bytes") as refused:
        check_available(plan_memory({"small": small}, Settings(device="cpu", **settings)))
    suggested = re.findall(r"--([a-z-]+) (?:that would work is )?(\d+(?:MiB)?)", str(refused.value))
    changed = {flag.replace("-", "_"): size for flag, size in suggested}
    assert changed.keys() == settings.keys()
    fitting = plan_memory({"small": small}, Settings(device="cpu", **changed))
    check_available(fitting)
    assert fitting.device_memory_bytes + fitting.host_cache_bytes > 12 * GIB - 400 * MIB


def test_a_gpu_is_sized_without_asking_any_for_its_free_memory(small, monkeypatch):
    totals = {torch.device("cuda:0"): 16 * GIB, torch.device("cuda:1"): 40 * GIB}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda each: SimpleNamespace(total_memory=totals[each]))
    monkeypatch.delattr(torch.cuda, "mem_get_info")
    assert plan_memory({"small": small}, Settings(device="cuda:1", kernels="reference")).device_memory_bytes == 36 * GIB
    with pytest.raises(InvalidArgumentError, match=r"no cuda:2.* sees 2 GPUs"):
        check_available(plan_memory({"small": small}, Settings(device="cuda:2", kernels="reference", device_cache=GIB)))


def test_a_gpu_too_full_for_a_context_is_an_error_with_figures(small, monkeypatch):
    def full(*_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", full)
    with pytest.raises(InvalidArgumentError, match=r"no room for the server \(2 GiB\).*too full"):
        check_available(plan_memory({"small": small}, Settings(device="cuda:0", device_memory=2 * GIB)))


def test_the_smallest_budget_is_exact(plan, refusal):
    smallest = int(re.search(r"would work is --device-memory (\d+)", refusal("small --device-memory 100MiB"))[1])
    assert plan(f"small --device-memory {smallest}")["device_kv_token_capacity"] == 16
    assert "too little" in refusal(f"small --device-memory {smallest - 1}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("small --device-cache 1GiB --device-memory 2GiB", "not both"),
        ("small --device-memory 0.9", "90%"),
        ("small --device-cache 0", "--device-cache 368640"),
        ("small --device-cache 1GiB --watermark 2GiB", "--watermark"),
        ("small --device gpu", "auto, cpu, cuda or cuda:N"),
        ("small --device cuda:99 --device-memory 50%", "--device-size"),
        ("small --dtype int8", "float32, bfloat16, float16"),
        ("small --device-size 8GiB --kernels cpu", "auto, triton, reference"),
        ("small --max-batch-size 0", "--max-batch-size"),
        ("small --max-batch-tokens -1", "--max-batch-tokens"),
        ("small --max-model-len 8193", "only 8,192 positions"),
        ("small --device-memory 2GiB --max-model-len 1000000000", "23,040,000,000,000 bytes"),
        ("small --targets q_prj", "q_proj"),
        ("small --targets ,", "q_proj"),
        ("small --rank 4 --adapter x", "not both"),
        ("small --for-sequences 4", "together"),
        ("small --watermark 100% --for-sequences 2 --for-tokens 9", "watermark"),
        ("small --device-size 50%", "write bytes"),
        ("small --tensor-parallel 2", "work: 1, 3."),
        ("mistral --tensor-parallel 3", "work: 1, 2, 4, 8, 16, 32."),
        ("llama --device-size 24GiB --device-cache 20GiB", "largest --device-cache"),
        ("llama --device-size 80GiB --device-memory 100%", "largest --device-memory that would work is 80896MiB"),
        ("small --device cpu --device-size 1GiB", "too little for both a cache and the runtime"),
        ("llama --device-size 8GiB", "too little for the weights"),
    ],
)
def test_bad_settings_are_refused_in_one_line(refusal, line, cause):
    assert cause in refusal(line)


@pytest.mark.parametrize("watermark", ["0", "1%", "37%", "5MiB"])
def test_the_reverse_question_gives_the_smallest_budgets(plan, watermark):
    flags = f"small --watermark {watermark}"
    needed = plan(f"{flags} --for-adapters 100 --for-sequences 8 --for-tokens 1000")["needed"]
    assert needed["host_cache_bytes"] == 100 * 9_768_960
    for key, adapters in (("device_cache_bytes", 100), ("min_device_cache_bytes", 8)):
        enough, short = (plan(f"{flags} --device-cache {needed[key] - less}") for less in (0, 1))
        usable = [each["device_cache_bytes"] - each["watermark_bytes"] for each in (short, enough)]
        assert usable[0] < adapters * 9_768_960 + 8 * 1008 * 23_040 <= usable[1]
    whole = plan(f"{flags} --device-memory {needed['device_memory_bytes']}")
    assert whole["device_cache_bytes"] == needed["device_cache_bytes"]


def test_the_verdict_says_whether_a_load_fits_and_what_would(run, plan):
    def verdict(adapters, sequences, tokens):
        load = f"--for-adapters {adapters} --for-sequences {sequences} --for-tokens {tokens}"
        return plan(f"small --device cpu {load}")["verdict"]

    refused = verdict(200, 64, 2048)
    assert not refused["fits"] and refused["adapters"] == 109
    assert verdict(109, refused["sequences"], 2048)["fits"] and verdict(109, 64, refused["tokens"])["fits"]
    assert (
        not verdict(109, refused["sequences"] + 1, 2048)["fits"] and not verdict(109, 64, refused["tokens"] + 1)["fits"]
    )
    assert "This load does not fit." in run("small --device-size 24GiB --for-sequences 1000 --for-tokens 4096")[1]


def test_the_table_and_the_log_state_the_whole_split(run, plan, small):
    figures = plan("small --device cpu")
    table = run("small --device cpu --for-adapters 2000")[1]
    log = "\n".join(describe(plan_memory({"small": small}, Settings(device="cpu"))))
    for key in ("weight_bytes", "workspace_bytes", "watermark_bytes", "kv_bytes_per_token", "device_kv_token_capacity"):
        assert f"{figures[key]:,}" in table and f"{figures[key]:,}" in log
    assert "109 adapters" in table and "19,537,920,000" in table
