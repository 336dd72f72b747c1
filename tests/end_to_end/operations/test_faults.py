"""Signals, ports in use, the engine's death, and the log through all of them."""

import contextlib
import fcntl
import json
import logging
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lora_cache import Client, Engine, InvalidArgumentError, LoraCacheError, UnavailableError
from server import logs
from server.commands import serve
from server.fronts import Fronts
from tests.support.serving import (
    ENDLESS,
    exactly,
    fronts_of,
    open_channel,
    serve_process,
    wait_for_requests,
    wait_until,
)

SMALL = ["--device=cpu", "--device-cache=64MiB", "--host-cache=1MiB"]
# The command, with an engine that fails in the first step after SIGUSR1.
BREAKABLE = """
import signal, sys
from lora_cache.executor.local import LocalExecutor
from server.cli import main
signal.signal(signal.SIGUSR1, lambda *_: setattr(LocalExecutor, "launch", lambda *_: 1 / 0))
sys.exit(main())
"""


def is_serving(address):
    with open_channel(address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def http(method, url, **options):
    return httpx2.request(method, url, trust_env=False, verify=False, timeout=60, **options)


def test_a_drain_refuses_new_calls_and_waits_for_the_others(server):
    with fronts_of(server.engine) as draining, ThreadPoolExecutor() as threads:
        endless = draining.client.submit("Hi", sampling=ENDLESS)
        wait_for_requests(server.client, running=1)
        assert draining.fronts.drain(0.01) == 1
        drained = threads.submit(draining.fronts.drain, 60)
        assert not is_serving(draining.address)
        assert http("GET", f"{draining.http_url}/health").status_code == 503
        assert http("GET", f"{draining.http_url}/v1/models").status_code == 503
        with pytest.raises(UnavailableError, match="shutting down"):
            draining.client.generate("Hi")
        assert not drained.done()
        endless.cancel()
        assert drained.result() == 0


def test_sigterm_lets_requests_finish_and_a_second_one_does_not(long_model, adapter_folders):
    flags = [*SMALL, f"--adapter=7={adapter_folders[0]}", "--grace-seconds=600", "--log-format=json"]
    with (
        serve_process(long_model, *flags, "--api-key=s3cret") as process,
        Client(process.address, api_key="s3cret") as client,
    ):
        endless = client.submit("private words", sampling=ENDLESS)
        first = next(deltas := client.stream("private words", lora_task_id=7, sampling=exactly(1000)))
        wait_until(lambda: client.stats().running_requests)
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_serving(process.address))
        assert sum(len(delta.token_ids) for delta in (first, *deltas)) == 1000
        assert process.poll() is None
        process.send_signal(signal.SIGTERM)
        with pytest.raises(UnavailableError):
            endless.result()
        assert process.wait(30) == 0
        log = process.stderr.read()
    assert "private" not in log
    assert "s3cret" not in log
    ended = {each["lora_task_id"]: each for each in map(json.loads, log.splitlines()) if "request_id" in each}
    assert (ended[7]["outcome"], ended[7]["output_tokens"], ended[7]["level"]) == ("length", 1000, "info")
    assert ended[7]["request_id"] != ended[None]["request_id"]


def test_when_the_engine_dies_every_caller_is_told_and_the_process_fails_even_with_its_log_unread(long_model):
    with (
        serve_process(long_model, *SMALL, "--max-batch-size=2", command=[sys.executable, "-c", BREAKABLE]) as process,
        Client(process.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        url = next(line for line in process.stderr if line.startswith("HTTP is on")).split()[-1]
        with contextlib.suppress(AttributeError):  # only Linux can shrink a pipe
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
        for _ in range(100):
            client.generate("Hi", sampling=exactly(1))
        generations = [client.submit("Hi", sampling=ENDLESS) for _ in range(3)]
        body = {"model": str(long_model), "prompt": "Hi", "max_tokens": 90_000, "ignore_eos": True}
        over_http = threads.submit(http, "POST", f"{url}/v1/completions", json=body)
        wait_for_requests(client, running=2, waiting=2)
        process.send_signal(signal.SIGUSR1)
        for generation in generations:
            with pytest.raises(LoraCacheError, match="the engine has failed: ZeroDivisionError"):
                generation.result()
        assert (over_http.result().status_code, "engine has failed" in over_http.result().text) == (500, True)
        assert process.wait(30) == 1


def test_a_restart_keeps_a_stored_adapter_that_replaced_the_flags(long_model, adapter_folders, tmp_path, caplog):
    flags = serve._parse_adapters([f"sql={adapter_folders[0]}", f"7={adapter_folders[1]}"])
    settings = {"device": "cpu", "device_cache": "1MiB", "host_cache": "1MiB", "adapter_store": tmp_path}
    with Engine(long_model, **settings) as engine:
        serve._load_adapters(engine, flags)
        replaced = engine.upload_adapter(adapter_folders[2], name="sql", replace=True)
    with Engine(long_model, **settings) as engine:
        serve._load_adapters(engine, flags)
        assert engine.get_adapter(replaced.lora_task_id).digest == replaced.digest
    assert ("--adapter sql is not loaded" in caplog.text, "--adapter 7 is" in caplog.text) == (True, False)


def test_an_http_port_in_use_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        fronts = Fronts("127.0.0.1", 0, http_port=taken.getsockname()[1])
        with pytest.raises(InvalidArgumentError, match=r"already in use.*--http-port"), fronts:
            pass


@pytest.fixture
def logger(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    level = (ours := logging.getLogger("lora_cache")).level
    yield ours
    ours.setLevel(level)
    logging.captureWarnings(False)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_name_cannot_forge_a_line_or_steer_the_terminal(logger, capfd, as_json):
    logs.log_to_stderr("INFO", as_json=as_json)
    name = "a\nerror: b\x1b[2J\u2028\x85 c=d"
    with logs.logging_in_background():
        logger.info("loaded %s", name, extra={"fields": {"name": name}})
    (line,) = capfd.readouterr().err.splitlines()
    assert line.isprintable()
    assert (json.loads(line)["name"] if as_json else json.loads(line.partition(" name=")[2])) == name


def test_a_log_that_falls_behind_says_what_it_dropped(logger, capfd, monkeypatch):
    monkeypatch.setattr(logs, "MAX_UNWRITTEN_RECORDS", 2)
    monkeypatch.setattr(logs, "_WRITE_INTERVAL_SECONDS", 600)
    logs.log_to_stderr("INFO")
    with logs.logging_in_background():
        for number in range(5):
            logger.info("%d", number)
    assert capfd.readouterr().err.startswith("0\n1\nwarning: 3 log records were dropped")
