"""Adapters from a source on every front, for tenants, and on replicas that share a store."""

import asyncio
import json
import shutil

import pytest

from lora_cache import (
    AsyncClient,
    Client,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from server.cli import main
from tests.adapter_sources.watching import Watch
from tests.server.http.clients import web_client
from tests.store.rig import ADAPTER_BYTES, PROMPT, TOKENS, answer
from tests.support.serving import exactly, fronts_of, serve_process, wait_until


def complete(web, name):
    body = {"model": name, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    return web.post("/v1/completions", json=body)


def test_every_front_finds_and_lists_them(start, model, root, put, outputs, capsys, caplog, tmp_path):
    def command(*words):
        assert main([*words, "--server", server.address]) == 0
        return capsys.readouterr().out

    wanted = ["http/a", "grpc", "cli", "tokenize", "model", "1", "2", "3", "unused"]
    for name in wanted:
        put(name, 1)
    with start(None, adapter_source_refresh=0) as engine, fronts_of(engine) as server:
        web = web_client(server)
        assert sorted(each["id"] for each in web.get("/v1/models").json()["data"]) == sorted([str(model), *wanted])
        assert complete(web, "http/a").json()["choices"][0]["logprobs"]["token_logprobs"] == outputs[1][1]
        assert answer(server.client, "grpc") == answer(server.client, 1) == outputs[1]
        assert json.loads(command("generate", "Hi", "--id", "cli", "--max-tokens", "1", "--json"))["adapter_digest"]
        assert web.post("/tokenize", json={"model": "tokenize", "prompt": "Hi"}).json()["count"] == 2
        assert web.get("/v1/models/model").json()["parent"] == str(model)
        assert server.client.get_adapter(2).from_source and web.get("/v1/adapters/http/a").json()["from_source"]
        triton = {"text_input": "Hi", "max_tokens": 1, "lora_task_id": 3}
        assert web.post("/v2/models/ensemble/generate", json=triton).status_code == 200
        rows = {row.split()[1]: row.split()[2:] for row in command("adapters", "list").splitlines()}
        assert rows["unused"] == ["source", "0"] and "device,host,source" in rows["grpc"]
        assert [complete(web, name).status_code for name in ("absent", "../source/grpc")] == [404, 404]
        assert "lora_cache_source_fetch_seconds_count 8" in web.get("/metrics").text

        root.rename(tmp_path / "unmounted")
        assert [complete(web, name).status_code for name in ("unused", "grpc", str(model))] == [503, 200, 200]
        wait_until(lambda: "warnings" in web.get("/v1/adapters").json())
        models = web.get("/v1/models").json()
        assert len(models["data"]) == 1 + len(wanted) and "may lack" in models["warnings"][0]
        assert len(server.client.list_adapters()) == len(wanted) and "may lack" in caplog.text


def test_requests_that_wait_for_a_source_hold_no_thread_of_the_server(start, put, outputs, monkeypatch):
    async def crowd():
        async with AsyncClient(server.address) as client:
            slow = [client.generate(PROMPT, lora_task_id=each, sampling=exactly(TOKENS)) for each in ["slow", 5] * 50]
            waiting = asyncio.gather(*slow, client.get_adapter(5))
            await asyncio.to_thread(wait_until, lambda: len(watch.downloads) == 2)
            quick = await asyncio.wait_for(client.generate(PROMPT, lora_task_id="quick", sampling=exactly(TOKENS)), 20)
            assert len(await asyncio.wait_for(client.list_adapters(), 20)) == 3 and not waiting.done()
            watch.go_on.set()
            return quick, *(await waiting)[:-1]

    watch = Watch(monkeypatch)
    watch.stuck |= {put("slow", 0).name, put("5", 0).name}
    put("quick", 0)
    with start(None) as engine, fronts_of(engine) as server:
        assert [each.token_ids for each in asyncio.run(crowd())] == [outputs[0][0]] * 101
    assert watch.downloads == {"slow": 1, "5": 1, "quick": 1}


def test_a_tenant_reaches_only_its_own_prefix(start, root, put, adapters, outputs, tmp_path):
    (file := tmp_path / "tenants.toml").write_text(
        f'[tenants.acme]\nkeys = ["a"]\nmax_adapter_bytes = {ADAPTER_BYTES}\n'
        '[tenants.bolt]\nkeys = ["b"]\n[tenants.link]\nkeys = ["c"]'
    )
    for name, index in {"acme/sql": 0, "acme/7": 0, "bolt/sql": 1, "bolt/secret": 1, "top": 2, "8": 2}.items():
        put(name, index)
    (root / "acme" / "peek").symlink_to("../bolt/secret")
    (root / "link").symlink_to("bolt")
    with start(None, tenants=file, adapter_source_refresh=0) as engine:
        acme, bolt, link = map(engine.as_tenant, ("acme", "bolt", "link"))
        assert [answer(acme, "sql"), answer(bolt, "sql"), answer(engine, "top")] == outputs[:3]
        assert answer(acme, 7) == outputs[0] and answer(engine, 8) == outputs[2]
        theirs = bolt.get_adapter("secret").lora_task_id, engine.get_adapter("top").lora_task_id
        for wanted in ("secret", "bolt/secret", "../bolt/secret", "top", 8, *theirs):
            with pytest.raises(NotFoundError):
                answer(acme, wanted)
        for party, wanted in ((acme, "peek"), (link, "secret"), (link, "absent")):
            with pytest.raises(InvalidArgumentError, match="leads outside"):
                answer(party, wanted)
        with pytest.raises(NotFoundError):
            answer(engine, "bolt/secret")
        listed = [sorted(each.name for each in party.list_adapters()) for party in (acme, bolt, link, engine)]
        assert listed == [["", "sql"], ["secret", "sql"], [], ["", "top"]]

        acme.pin_adapter("sql"), acme.pin_adapter("sql")
        with pytest.raises(ResourceExhaustedError, match="max_adapter_bytes"):
            acme.pin_adapter(7)
        with pytest.raises(ResourceExhaustedError, match="max_adapter_bytes"):
            acme.upload_adapter(adapters[0])
        engine.upload_adapter(adapters[3], name="secret")
        assert answer(acme, "secret") == answer(bolt, "secret") == outputs[3]

        shutil.rmtree(root)
        with pytest.raises(UnavailableError) as raised:
            answer(acme, "new")
        assert root.name not in str(raised.value).replace("adapter source", "")


def test_another_replicas_upload_comes_before_the_source(start, put, adapters, outputs, tmp_path):
    put("sql", 0), put("7", 0)
    with start(tmp_path / "store", shared_store=True) as first, start(tmp_path / "store", shared_store=True) as second:
        first.upload_adapter(adapters[1], name="sql")
        assert [answer(second, 7), answer(second, "sql")] == outputs[:2]
        first.upload_adapter(adapters[2], lora_task_id=7)
        wait_until(lambda: answer(second, 7) == outputs[2])
        first.delete_adapter(7)
        assert [each.from_source for each in second.list_adapters()] == [True, False]
        assert answer(second, 7) == outputs[0]


@pytest.mark.slow
def test_serve_takes_the_flag_twice(model, root, put, adapters, outputs, tmp_path):
    put("sql", 0)
    shutil.copytree(adapters[1], tmp_path / "second" / "chat")
    flags = "--adapter-source", root, "--adapter-source", tmp_path / "second", "--adapter", f"sql={adapters[2]}"
    sizes = ["--device", "cpu", "--kernels", "reference", "--device-cache", "8MiB", "--host-cache", "8MiB"]
    with serve_process(model, *flags, *sizes) as process, Client(process.address) as client:
        assert [answer(client, "chat"), answer(client, "sql")] == outputs[1:3]


def test_the_advice_names_a_host_tier_that_keeps_adapters_off_the_device(start, put, capsys):
    for name in "abcd":
        put(name, 0)
    with start(None, ram_for=2) as engine, fronts_of(engine) as server:
        for name in "abcd" * 2:
            answer(engine, name)
        assert engine.stats().advice.endswith("58 KiB more on the host would raise adapter hits from 0% to 50%.")
        assert main(["adapters", "pin", "a", "--server", server.address]) == 0
        assert "reaches no other replica" in " ".join(capsys.readouterr().err.split())
