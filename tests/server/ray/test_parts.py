"""What needs no cluster. Importing Ray starts nothing."""

import asyncio
import shutil
import subprocess
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import yaml

from lora_cache import InvalidArgumentError, memory_plan
from server.ray import replicas
from server.ray.affinity import FAILED, Addresses, Loads, Placement, rank, report_of
from server.ray.config import Config, access_flags, parse_config
from tests.support.paths import ROOT

ARGS = yaml.safe_load((ROOT / "deploy/ray-serve.yaml").read_text())["applications"][0]["args"]
LAST_ID = 2**64 - 1


def test_settings_keep_their_names():
    config = parse_config(ARGS | {"model": ["a", "b"], "tensor_parallel": 2, "watermark": 0, "http_port": False})
    assert (config.model, config.http_port) == (["a", "b"], "off")
    assert {"tensor_parallel": 2, "watermark": 0, "host_cache": "1GiB"}.items() <= config.engine_settings.items()


def test_values_may_be_spelt_as_for_the_flags():
    config = parse_config(ARGS | {"tensor_parallel": "2", "http_port": "81", "device": "CUDA", "host_cache": 1.5e9})
    assert (config.tensor_parallel, config.http_port, config.device) == (2, 81, "cuda")
    assert config.host_cache == "1500000000.0"


def test_every_dtype_and_back_end_of_the_engine_is_admitted():
    for key, names in (("dtype", memory_plan._DTYPES), ("kernels", sum(memory_plan._KERNELS.values(), ()))):
        assert [getattr(parse_config(ARGS | {key: name}), key) for name in names] == list(names)


def test_a_node_without_a_key_is_told_to_put_it_in_the_environment(monkeypatch):
    monkeypatch.delenv("LORA_CACHE_API_KEY", raising=False)
    with pytest.raises(InvalidArgumentError, match="set LORA_CACHE_API_KEY where each node starts Ray"):
        access_flags(parse_config(ARGS), "0.0.0.0")
    assert access_flags(parse_config(ARGS), "127.0.0.1")["api_key"] is None
    assert access_flags(parse_config(ARGS | {"allow_unauthenticated": True}), "0.0.0.0")["allow_unauthenticated"]


def test_the_page_lists_every_key():
    page = (ROOT / "docs/ray.md").read_text()
    assert [name for name in Config.__dataclass_fields__ if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device_cash": "secret"}, "may not have 'device_cash': the keys are .*device_cache"),
        ({"api_key": "secret"}, "set LORA_CACHE_API_KEY"),
        ({"admin_key": "secret"}, "set LORA_CACHE_ADMIN_KEY"),
        ({"port": "secret"}, "args.port: input should be a valid integer"),
        ({"tensor_parallel": True}, "args.tensor_parallel"),
        ({"allow_unauthenticated": "no"}, "args.allow_unauthenticated"),
        ({"tensor_parallel": 0}, "args.tensor_parallel must be at least 1"),
        ({"dtype": "fp16"}, "args.dtype: .*'float16'"),
        ({"http_port": 0}, "args.http_port"),
        ({"device": "cuda:1"}, "Ray picks each replica's GPUs"),
        ({"device_memory": 0.9}, "args.device_memory .* did you mean 90%"),
        ({"host_cache": "8G"}, "args.host_cache .* Did you mean 8GiB"),
        ({"model": []}, "args.model"),
        ({"adapter_store": "adapters"}, "absolute path"),
    ],
)
def test_a_bad_config_is_refused_by_name(change, message):
    with pytest.raises(InvalidArgumentError, match=message) as refused:
        parse_config(ARGS | change)
    assert "secret" not in str(refused.value)


def test_the_store_is_required():
    with pytest.raises(InvalidArgumentError, match=r"args\.adapter_store: field required"):
        parse_config({"model": "a"})


def test_the_fastest_tier_wins_unless_its_replica_is_overloaded_or_has_failed():
    reports = {"none": {}, "host": report_of([1], [LAST_ID, 1]), "device": report_of([LAST_ID], [LAST_ID]), "x": FAILED}
    assert rank(LAST_ID, reports, {"device": 7}) == ["device", "host", "none", "x"]
    assert rank(LAST_ID, reports, {"device": 8}) == ["host", "none", "device", "x"]
    assert rank(LAST_ID, reports, dict.fromkeys(reports, 100) | {"device": 120})[0] == "device"
    assert rank(None, reports, {"none": 3, "host": 1, "device": 2}) == ["host", "device", "none", "x"]


def test_new_adapters_spread_evenly_and_a_new_replica_takes_only_its_share():
    three, four = (
        [rank(task_id, {name: {} for name in names}, {})[0] for task_id in range(3000)] for names in ("abc", "abcd")
    )
    assert all(900 < three.count(name) < 1100 for name in "abc")
    assert {after for before, after in zip(three, four, strict=True) if before != after} == {"d"}


def test_a_call_that_has_ended_adds_no_load_when_ray_routes_it_late():
    placement = Placement(1, loads := Loads())
    for replica, calls in (("a", {"a": 1}), ("b", {"b": 1}), (None, {}), ("a", {})):
        loads.move(placement, replica)
        assert dict(loads.calls) == calls


def test_a_replica_that_hangs_does_not_make_the_front_forget_the_others(monkeypatch):
    monkeypatch.setattr(replicas, "_CHOICE_SECONDS", 0.1)
    addresses = Addresses("127.0.0.1:1", "http://127.0.0.1:2")
    offered = [
        SimpleNamespace(
            replica_id=SimpleNamespace(unique_id=name), routing_stats={}, replica_metadata=addresses._asdict()
        )
        for name in "ab"
    ]

    @asynccontextmanager
    async def choose_replica(placement):
        if offered:
            placement.order(offered.copy())
        yield await asyncio.Future()  # the chosen one never answers

    known = replicas.Replicas(SimpleNamespace(choose_replica=choose_replica))
    asyncio.run(known.refresh())
    assert known.running == {"a": addresses, "b": addresses}
    offered.clear()
    asyncio.run(known.refresh())
    assert known.running == {}


def test_the_local_script_says_that_ray_is_missing(tmp_path):
    command = [shutil.which("bash"), ROOT / "deploy/ray-local.sh"]
    ended = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "no ray command" in ended.stderr
