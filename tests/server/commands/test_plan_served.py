"""`plan` and `stats` against running servers."""

import json
import os
import shutil
import signal
import subprocess
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_cache import Client, Engine, InvalidArgumentError, Tier
from lora_cache.messages import Eviction
from lora_cache.units import format_bytes
from server.cli import main
from server.commands.stats_view import bar_cells, stats_view
from server.terminal import console
from tests.support.serving import COMMAND, exactly, serve_process, serving
from tests.support.tiny import make_adapter, make_model


@pytest.fixture
def output_of(capsys):
    def output_of(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return output_of


def assert_same_sizes(plan, stats):
    (model,) = stats.models
    assert plan["device_cache_bytes"] == stats.device.capacity_bytes
    assert plan["host_cache_bytes"] == stats.host.capacity_bytes
    for key in ("dtype", "weight_bytes", "kv_bytes_per_token", "kv_block_tokens", "max_model_len"):
        assert plan[key] == getattr(model, key)


def test_plan_equals_a_served_and_an_embedded_engine(long_model, adapter_folders, output_of):
    settings = {"device": "cpu", "device_memory": "7.7%", "host_cache": "0.3%", "max_batch_size": 8}
    settings["kv_dtype"] = "int8"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    plan = json.loads(output_of("plan", long_model, *flags, "--rank", 8, "--json"))
    with serve_process(long_model, *flags) as process, Client(process.address) as client:
        assert_same_sizes(plan, client.stats())
        assert client.upload_adapter(adapter_folders[0]).size_bytes == plan["adapter_bytes"]
        with Engine(long_model, **settings) as second:
            assert_same_sizes(plan, second.stats())
        process.terminate()
        log = process.stderr.read()
    for key in ("weight_bytes", "workspace_bytes", "watermark_bytes", "device_kv_token_capacity"):
        assert f"{plan[key]:,}" in log


def test_what_plan_says_fits_is_what_fits(tmp_path, output_of):
    model = make_model(tmp_path / "model", "qwen3")
    options = {"r": 5, "rank_pattern": {"v_proj": 3}, "use_dora": True, "target_modules": ["q_proj", "v_proj"]}
    folders = [make_adapter(tmp_path / f"adapter{seed}", model, seed, **options) for seed in range(4)]
    sizes = ("--dtype=bfloat16", "--device-cache=100tokens", "--host-cache=20KiB")
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    plan = json.loads(output_of("plan", bare, *sizes, "--adapter", folders[0], "--json"))
    assert (plan["host_adapter_capacity"], plan["device_kv_token_capacity"]) == (3, 96)
    with serving(model, dtype="bfloat16", device_cache="100tokens", host_cache="20KiB") as server:
        client = server.client
        assert {client.upload_adapter(folder).size_bytes for folder in folders} == {plan["adapter_bytes"]}
        assert_same_sizes(plan, client.stats())
        assert client.stats().host.adapters.resident == 3
        assert len(client.generate([5] * 90, sampling=exactly(6)).token_ids) == 6
        with pytest.raises(InvalidArgumentError):
            client.generate([5] * 97)


@pytest.mark.parametrize("adapters", [1, 3])
def test_the_least_budgets_for_adapters_serve_them(long_model, adapter_folders, output_of, adapters):
    def plan(*flags):
        return json.loads(output_of("plan", long_model, "--device=cpu", "--rank=8", "--json", *flags))

    needed = plan("--for-adapters", adapters)["needed"]
    least_bytes = needed["min_device_cache_bytes"]
    assert needed["device_cache_bytes"] >= least_bytes
    with Engine(long_model, device="cpu", device_cache=least_bytes, host_cache=needed["host_cache_bytes"]) as engine:
        for adapter in [engine.upload_adapter(folder) for folder in adapter_folders[:adapters]]:
            assert len(engine.generate([5], lora_task_id=adapter.lora_task_id, sampling=exactly(2)).token_ids) == 2
    enough, short = (str(plan("--device-cache", least_bytes - less)["warnings"]) for less in (0, 1))
    assert "refuse" not in enough
    assert f"refuse this adapter: with one KV block, it needs --device-cache {least_bytes}." in short


@pytest.mark.parametrize("settings", [{"device_memory": "100%"}, {"device_cache": "100%"}, {"host_cache": "1PiB"}])
def test_a_budget_that_cannot_be_had_fails_before_the_weights_are_looked_for(long_model, tmp_path, settings):
    folder = shutil.copytree(long_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(InvalidArgumentError, match=r"needs [\d,]+ bytes.*largest --[a-z-]+ that would work"):
        Engine(folder, device="cpu", **settings)


def as_json(message):
    return json.loads(json.dumps(asdict(message)))


def test_stats_show_the_servers_snapshot(server, adapter_folders, output_of):
    adapter = server.client.upload_adapter(adapter_folders[0])
    server.client.generate([7] * 40, lora_task_id=adapter.lora_task_id, sampling=exactly(2))
    printed, stats = json.loads(output_of("stats", "--server", server.address, "--json")), server.client.stats()
    assert (printed["device"], printed["host"]) == (as_json(stats.device), as_json(stats.host))
    assert printed["device"]["adapter_bytes"] == adapter.size_bytes
    device_bar, host_bar = (line for line in output_of("stats", "--server", server.address).split() if "··" in line)
    assert set(device_bar) == set("█▒·") and host_bar.startswith("█") and len(device_bar) == len(host_bar)
    shown = output_of("stats", "--server", server.address)
    assert shown.count("at a size of") == 2 and format_bytes(8 * stats.device.capacity_bytes) in shown


def test_a_servers_text_cannot_steer_the_terminal(client, capsys):
    stats, text = client.stats(), "[red]x[/oops] :smile: \x1b[2J"
    models, evictions = (
        (replace(stats.models[0], name=text),),
        (Eviction(lora_task_id=1, tier=Tier.HOST, seconds_ago=1, reason=text),),
    )
    console().print(stats_view(replace(stats, models=models, advice=text, adapter_evictions=evictions), 80))
    assert capsys.readouterr().out.count(r"[red]x[/oops] :smile: \x1b[2J") == 3


def test_watch_follows_the_server_until_interrupted(server, adapter_folders):
    terminal, child_end = os.openpty()
    command = [*COMMAND, "stats", "--watch", "--server", server.address]
    variables = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child inherits an ignored signal
    with subprocess.Popen(command, stdout=child_end, env=variables) as process, open(terminal, "rb") as screen:
        signal.signal(signal.SIGINT, previous)
        os.close(child_end)
        try:
            assert any(b"adapters 0 B" in line for line in screen)
            server.client.upload_adapter(adapter_folders[0])
            assert any(b"adapters 58 KiB" in line for line in screen)
            process.send_signal(signal.SIGINT)
            assert any(b"\x1b[?1049l" in line for line in iter(screen.read1, b""))  # back to the shell's screen
            assert process.wait() == 0
        finally:
            process.kill()


@given(st.tuples(*[st.integers(0, 2**40)] * 3).filter(any), st.integers(3, 200))
def test_a_bar_is_whole_and_hides_nothing(sizes, width):
    cells = bar_cells(sizes, width)
    assert sum(cells) == width
    for count, size in zip(cells, sizes, strict=True):
        assert bool(count) == bool(size) and abs(count - width * size / sum(sizes)) < 3
