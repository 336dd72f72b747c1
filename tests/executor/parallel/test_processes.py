"""The ranks as processes: where they listen, how they end, and what they leave behind."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from lora_cache import Client, InvalidArgumentError, LoraCacheError
from server.cli import main
from tests.support.parity import PROMPT, small_engine
from tests.support.serving import ENDLESS, exactly, serve_process, wait_for_requests, wait_until

FLAGS = ["--device", "cpu", "--tensor-parallel", "2", "--device-memory", "1GiB", "--host-cache", "1MiB"]


def workers_of(process_id):
    children = psutil.Process(process_id).children()
    return [each for each in children if is_alive(each) and "lora_cache.executor.parallel.worker" in each.cmdline()]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def two_ranks_served(model, temporary):
    temporary.mkdir()
    variables = os.environ | {"TMPDIR": str(temporary)}
    with serve_process(model, *FLAGS, env=variables, start_new_session=True) as server:
        (worker,) = workers_of(server.pid)
        with Client(server.address) as client:
            yield server, worker, client
        assert not worker.is_running()
        assert list(temporary.glob("lora-cache*")) == []


def test_a_server_is_as_planned_stays_on_loopback_and_drains(long_model, adapter_folders, tmp_path, capsys):
    assert main(["plan", str(long_model), *FLAGS, "--adapter", str(adapter_folders[0]), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    with two_ranks_served(long_model, tmp_path / "tmp") as (server, worker, client):
        adapter = client.upload_adapter(adapter_folders[0])
        stats = client.stats()
        served = {
            "weight_bytes": stats.models[0].weight_bytes,
            "kv_bytes_per_token": stats.models[0].kv_bytes_per_token,
            "device_cache_bytes": stats.device.capacity_bytes,
            "host_cache_bytes": stats.host.capacity_bytes,
            "adapter_bytes": stats.host.adapter_bytes,
        }
        assert served == {name: plan[name] for name in served}
        assert stats.tensor_parallel == 2

        assert worker.net_connections(), "gloo's sockets are not seen"
        sockets = [*psutil.Process(server.pid).net_connections(), *worker.net_connections()]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}

        answer = client.stream(PROMPT, lora_task_id=adapter.lora_task_id, sampling=exactly(100))
        next(answer)
        os.killpg(server.pid, signal.SIGTERM)
        assert [*answer][-1].finish_reason == "length"
        assert server.wait(60) == 0


def test_an_idle_server_exits_when_a_rank_dies(long_model, tmp_path):
    with two_ranks_served(long_model, tmp_path / "tmp") as (server, worker, _):
        worker.kill()
        assert server.wait(60) == 1
        last_line = server.stderr.read().splitlines()[-1]
        assert f"rank 1: its process, {worker.pid}, was ended by signal 9" in last_line


def test_requests_fail_with_the_cause_when_a_rank_dies_under_them(long_model):
    with small_engine(long_model, "cpu", tensor_parallel=2) as engine:
        (worker,) = workers_of(os.getpid())
        generation = engine.submit(PROMPT, sampling=ENDLESS)
        wait_for_requests(engine, running=1)
        worker.kill()
        with pytest.raises(LoraCacheError, match="rank 1: its process"):
            generation.result()
        with pytest.raises(LoraCacheError, match="rank 1: its process"):
            engine.generate(PROMPT)


SCRIPT = """
import sys
from lora_cache import Engine, Sampling

engine = Engine(sys.argv[1], device="cpu", kernels="reference", tensor_parallel=2, device_cache="8MiB")
print(len(engine.generate([5], sampling=Sampling(max_tokens=2, ignore_eos=True)).token_ids), flush=True)
engine.generate([5], sampling=Sampling(max_tokens=10**9, ignore_eos=True))
"""


def test_a_script_needs_no_main_guard_and_leaves_nothing_when_killed(long_model, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, script, long_model], stdout=subprocess.PIPE, env=variables) as process:
        try:
            assert process.stdout.readline() == b"2\n"
            (worker,) = workers_of(process.pid)
        finally:
            process.kill()
    wait_until(lambda: not is_alive(worker))
    assert list(tmp_path.glob("lora-cache*")) == []


def test_a_workers_error_at_start_is_one_line(long_model, tmp_path, monkeypatch):
    """The model is named by a relative path, which leads nowhere from the folder that the worker starts in."""
    monkeypatch.chdir(long_model.parent)
    monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, cwd=tmp_path))
    with pytest.raises(InvalidArgumentError, match=r"^rank 1: cannot read \S+: No such file or directory$"):
        small_engine(long_model.name, tensor_parallel=2)
    assert workers_of(os.getpid()) == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel": 3}, "The values that work: 1, 2, 4."),
        ({"tensor_parallel": 0}, "at least 1"),
        ({"tensor_parallel": 4, "device_cache": "30%"}, "of RAM for each of 4 ranks"),
    ],
)
def test_refusals(long_model, settings, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        small_engine(long_model, **settings)
