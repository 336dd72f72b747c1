"""Usage, request ids, repeated keys, and reading the tenants file again."""

import json
import logging
import os
import signal
from dataclasses import astuple

import grpc
import pytest

from lora_cache import Client, InvalidArgumentError, NotFoundError, UnauthenticatedError
from lora_cache.catalog import usage as ledgers
from lora_cache.v1 import lora_cache_pb2 as pb
from server.cli import main
from tests.end_to_end.tenants.conftest import tenants_text
from tests.server.http.clients import web_client
from tests.support.serving import ENDLESS, exactly, serve_process, wait_until

PROMPT = list(range(10, 50))  # two whole blocks, and eight tokens more


def test_usage_is_the_same_in_every_form(start, adapter_folders, capsys):
    server = start()
    server.client.upload_adapter(adapter_folders[0], lora_task_id=1, name="common")
    server.acme.upload_adapter(adapter_folders[1], lora_task_id=0, name="sql")
    for task_id in (0, 0, 1, None):
        server.acme.generate(PROMPT, lora_task_id=task_id, sampling=exactly(3))
    server.beta.generate(PROMPT, lora_task_id=1, sampling=exactly(5))
    with pytest.raises(NotFoundError):
        server.acme.generate(PROMPT, lora_task_id=99)

    [acme] = server.acme.usage()
    rows = ((1, 40, 0, 3, None, "", False), (2, 80, 32, 6, 0, "sql", False), (1, 40, 0, 3, 1, "common", True))
    assert astuple(acme) == (4, 160, 32, 12, "acme", rows)
    everybody = server.client.usage()
    assert everybody == server.engine.usage() and everybody[1] == acme
    assert [astuple(each)[:5] for each in everybody[::2]] == [(0, 0, 0, 0, ""), (1, 40, 0, 5, "beta")]

    [described] = web_client(server, "acme").get("/v1/usage").json()["data"]
    assert [(row["lora_task_id"], row["prompt_tokens"]) for row in described["adapters"]] == [
        (None, 40),
        ("0", 80),
        ("1", 40),
    ]
    page = web_client(server, "operator").get("/metrics").text
    assert 'lora_cache_tenant_cached_prompt_tokens_total{tenant="acme"} 32.0' in page
    assert 'lora_cache_tenant_output_tokens_total{tenant="beta"} 5.0' in page
    command = ["usage", "--server", server.address, "--api-key", "acme"]
    assert main(command) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        "acme (all) 4 160 32 12",
        "(base model) 1 40 0 3",
        "0 sql 2 80 32 6",
        "1 common (shared) 1 40 0 3",
    ]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["output_tokens"] == 12


def test_each_choice_counts_as_a_request(start):
    server = start()
    body = {"model": server.client.stats().models[0].name, "prompt": PROMPT, "max_tokens": 2, "ignore_eos": True}
    assert web_client(server, "acme").post("/v1/completions", json=body | {"n": 3}).status_code == 200
    assert astuple(server.acme.usage()[0])[:4] == (3, 120, 64, 6)


def test_a_cancelled_request_is_counted_as_far_as_it_got(start):
    server = start(max_batch_size=1)
    acme = server.engine.as_tenant("acme")
    first = iter(acme.submit(PROMPT, sampling=ENDLESS))
    received = len(next(first).token_ids)
    acme.submit(PROMPT).cancel()
    first.close()
    [usage] = acme.usage()
    assert (usage.requests, usage.prompt_tokens) == (2, len(PROMPT))
    assert received <= usage.output_tokens == server.engine._handle.timings.output_tokens


def test_the_rows_are_bounded_for_each_tenant_and_the_totals_stay_whole(monkeypatch):
    monkeypatch.setattr(ledgers, "MAX_ROWS", 2)
    ledger = ledgers.UsageLedger()
    for tenant, task_id in (("beta", 9), ("acme", 1), ("acme", 2), ("acme", 1), ("acme", 3)):
        ledger.count(tenant, task_id, "", ledgers.Counts(1, 10, 0, 1))
    acme, beta = (ledger.snapshot(name).report() for name in ("acme", "beta"))
    assert (acme.requests, [(row.lora_task_id, row.requests) for row in acme.adapters]) == (4, [(1, 2), (3, 1)])
    assert len(beta.adapters) == 1


def test_a_request_id_is_returned_and_logged_with_the_tenant_and_the_name(start, adapter_folders, caplog):
    server = start()
    server.acme.upload_adapter(adapter_folders[0], lora_task_id=7, name="sql")
    caplog.set_level(logging.INFO, "lora_cache.requests")
    web, key, returned = web_client(server, "acme"), ("authorization", "Bearer acme"), []
    request = pb.GenerateRequest(prompt="Hi", lora_task_id=7, sampling={"max_tokens": 1})
    for sent in ({"x-request-id": "order 66"}, {}):
        for stream in (False, True):
            body = {"model": "sql", "prompt": "Hi" * 2000, "max_tokens": 1, "stream": stream}
            returned.append(web.post("/v1/completions", json=body, headers=sent).headers["x-request-id"])
        _, call = server.stub.Generate.with_call(request, metadata=[key, *sent.items()])
        returned.append(dict(call.trailing_metadata())["x-request-id"])
    assert returned[:3] == ["order 66"] * 3 and len(set(returned)) == 4

    def logged():
        fields = (each.fields for each in caplog.records if each.name == "lora_cache.requests")
        return [(each["request_id"], each["tenant"], each["lora_task_id"], each["adapter"]) for each in fields]

    wait_until(lambda: len(logged()) == len(returned))
    assert logged() == [(each, "acme", 7, "sql") for each in returned]
    assert web_client(server).get("/v1/models", headers={"x-request-id": "a"}).headers["x-request-id"] == "a"
    for odd, tamed in (("a" * 257, "a" * 256), ("é\t1".encode(), "%C3%A9%091")):
        reply = web.get("/v1/models", headers={"x-request-id": odd})
        assert (reply.status_code, reply.headers["x-request-id"]) == (200, tamed)
    with pytest.raises(grpc.RpcError) as refusal:
        server.stub.GetAdapter(pb.GetAdapterRequest(), metadata=[key, ("x-request-id", "b")])
    assert dict(refusal.value.trailing_metadata())["x-request-id"] == "b"


def is_let_in(process, key):
    try:
        with Client(process.address, api_key=key) as client:
            return client.list_adapters() == []
    except UnauthenticatedError:
        return False


@pytest.mark.slow
def test_sighup_reads_the_file_again_and_a_bad_one_changes_nothing(long_model, tmp_path):
    (file := tmp_path / "tenants.toml").write_text(tenants_text())
    variables = os.environ | {"LORA_CACHE_TENANTS": str(file), "LORA_CACHE_ADMIN_KEY": "one key"}
    flags = "--kernels", "reference", "--api-key", "a", "--api-key", "b"
    with serve_process(long_model, *flags, env=variables) as process:
        assert all(is_let_in(process, key) for key in ("a", "b", "one key", "acme", "beta"))
        assert not any(is_let_in(process, key) for key in (None, "one", "gamma"))
        file.write_text(tenants_text(beta="weight = -1"))
        process.send_signal(signal.SIGHUP)
        assert "tenants.toml, line 8: weight" in next(line for line in process.stderr if "stay as they were" in line)
        assert is_let_in(process, "beta")
        file.write_text(tenants_text().replace("beta", "gamma"))
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: is_let_in(process, "gamma"))
        assert is_let_in(process, "acme") and not is_let_in(process, "beta")


def test_a_refused_call_is_not_counted(start, adapter_folders):
    server = start("max_requests = 4")
    server.acme.upload_adapter(adapter_folders[0], lora_task_id=1)
    with pytest.raises(InvalidArgumentError, match="no classifier head"):
        server.acme.classify(PROMPT, lora_task_id=1)
    running = server.engine.as_tenant("acme").submit(PROMPT, sampling=ENDLESS)
    with web_client(server, "acme") as web:  # Three of the four choices would fit.
        assert web.post("/v1/completions", json={"model": "1", "prompt": PROMPT, "n": 4}).status_code == 429
    assert server.acme.stats().waiting_requests == 0
    assert server.acme.usage()[0].requests == 0
    running.cancel()
