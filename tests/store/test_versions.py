"""Kept versions, rollbacks and renames, and that an upload to a store takes only free RAM."""

import asyncio
import json
import re

import pytest

from lora_cache import (
    AlreadyExistsError,
    AsyncClient,
    InvalidArgumentError,
    LoraCacheError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    Tier,
)
from server.cli import main
from tests.server.http.clients import web_client
from tests.store.rig import ADAPTER_BYTES, PROMPT, TOKENS, answer, ask, open_engine, output, served, weights_folders
from tests.support.serving import ENDLESS, fronts_of, wait_until
from tests.support.tiny import make_adapter


def upload_all(engine, adapters, name="sql"):
    """Uploads the adapters over one another as task 1, and returns their digests."""
    return [engine.upload_adapter(each, lora_task_id=1, name=name, replace=True).digest for each in adapters]


def history(engine, lora_task_id=1):
    return [version.digest for version in engine.adapter_history(lora_task_id)]


def test_replaced_versions_are_kept_served_and_restored_across_a_restart(start, folder, adapters, outputs):
    with start(keep_versions=2) as engine:
        a, b, c, d = upload_all(engine, adapters)
        assert history(engine) == [d, c, b] and len(weights_folders(folder)) == 3
        assert engine.stats().host.adapter_bytes == ADAPTER_BYTES, "kept versions stay on disk until they are used"
        assert [answer(engine, 1, adapter_digest=each) for each in (b, c[:8].upper(), d, "")] == [
            *outputs[1:],
            outputs[3],
        ]
        with pytest.raises(NotFoundError, match=f"no version with the digest {a}"):
            answer(engine, 1, adapter_digest=a)
        engine.pin_adapter(1, Tier.HOST)
        assert (engine.rollback_adapter(1).digest, answer(engine, 1)) == (c, outputs[2])
    with start() as engine:  # A rollback loses no version, even without the flag.
        assert history(engine) == [c, d, b] and served(engine) == {1: ("sql", "host", c)}
        assert engine.rollback_adapter(1, digest=b).digest == engine.rollback_adapter(1, digest=b).digest == b
        assert history(engine) == [b, c, d] and answer(engine, 1) == outputs[1]
        versions = engine.adapter_history(1)
        assert [each.current for each in versions] == [True, False, False]
        assert versions[0].uploaded_at < versions[1].uploaded_at < versions[2].uploaded_at
        engine.delete_adapter(1)
        assert not weights_folders(folder) and not engine.stats().host.adapter_bytes


def test_the_same_weights_are_kept_once(start, folder, adapters):
    with start(keep_versions=2) as engine:
        a, b, *_ = upload_all(engine, [adapters[each] for each in (0, 1, 1, 1)])
        engine.upload_adapter(adapters[1], name="sql")
        assert history(engine) == [b, a]
        upload_all(engine, adapters[:1])
        assert history(engine) == [a, b] and len(weights_folders(folder)) == 2


def test_a_request_finishes_on_a_version_that_leaves_the_history_while_it_waits(start, folder, adapters, outputs):
    with start(keep_versions=1, ram_for=1) as engine:
        a, _ = upload_all(engine, adapters[:2])
        running = engine.submit(PROMPT, lora_task_id=1, sampling=ENDLESS)
        waiting = ask(engine, 1, adapter_digest=a)
        upload_all(engine, adapters[2:])
        running.cancel()
        assert output(waiting.result()) == outputs[0]
        wait_until(lambda: len(weights_folders(folder)) == 2)


def test_refusals_change_nothing(start, model, folder, adapters, outputs):
    with pytest.raises(InvalidArgumentError, match="--keep-versions needs --adapter-store"):
        open_engine(model, None, keep_versions=1)
    with start(keep_versions=1) as engine:
        upload_all(engine, adapters[:1])
        (first,) = weights_folders(folder)
        with pytest.raises(NotFoundError, match="no earlier version"):
            engine.rollback_adapter(1)
        (digest,) = upload_all(engine, adapters[1:2])
        engine.upload_adapter(adapters[2], lora_task_id=2, name="taken")
        before = served(engine)
        (first / "adapter_model.safetensors").write_bytes(b"damaged")
        for error, match, call in [
            (LoraCacheError, "damaged in the store", lambda: engine.rollback_adapter(1)),
            (InvalidArgumentError, "hex digits", lambda: engine.rollback_adapter(1, digest="abc")),
            (InvalidArgumentError, "hex digits", lambda: answer(engine, 1, adapter_digest="latest")),
            (InvalidArgumentError, "names no adapter", lambda: answer(engine, None, adapter_digest=digest)),
            (NotFoundError, "no version", lambda: answer(engine, 2, adapter_digest=digest)),
            (NotFoundError, "task id 3", lambda: engine.rename_adapter(3, "new")),
            (AlreadyExistsError, "belongs to adapter 2", lambda: engine.rename_adapter(1, "taken")),
            (InvalidArgumentError, "empty", lambda: engine.rename_adapter(1, "")),
            (InvalidArgumentError, "task id", lambda: engine.rename_adapter(1, "12")),
            (InvalidArgumentError, "base model", lambda: engine.rename_adapter(1, str(model))),
        ]:
            with pytest.raises(error, match=match):
                call()
        assert served(engine) == before and answer(engine, 1) == outputs[1]


def test_a_digest_outlasts_a_change_of_dtype(start, adapters):
    with start(keep_versions=1) as engine:
        a, b = upload_all(engine, adapters[:2])
    with start(dtype="bfloat16") as engine:
        assert history(engine) == [b, a]
        narrower = ask(engine, 1, adapter_digest=a).result().adapter_digest
        assert narrower != a and engine.rollback_adapter(1, digest=a).digest == narrower


def test_replicas_follow_rollbacks_and_renames(start, folder, adapters, outputs):
    with start(shared_store=True, keep_versions=1) as first, start(shared_store=True, keep_versions=1) as second:
        a, b = upload_all(first, adapters[:2])
        first.pin_adapter(1)
        assert history(second) == [b, a] and answer(second, 1, adapter_digest=a) == outputs[0]
        second.rollback_adapter(1)
        wait_until(lambda: answer(first, 1) == outputs[0])
        second.rename_adapter(1, "query")
        assert served(first) == served(second) == {1: ("query", "device", a)} and not first.list_adapters(name="sql")
        (c,) = upload_all(first, adapters[2:3], name="")
        assert history(second) == [c, a] and len(weights_folders(folder)) == 2
        assert answer(second, 1, adapter_digest=a) == outputs[0]
        second.delete_adapter(1)
        assert not first.list_adapters() and not first.stats().host.adapter_bytes and not weights_folders(folder)


def test_a_tenant_changes_only_its_own_and_keeps_a_bounded_number_of_bytes(start, model, adapters, tmp_path):
    (file := tmp_path / "tenants.toml").write_text(
        f'[tenants.acme]\nkeys = ["a"]\nmax_adapter_bytes = {ADAPTER_BYTES * 5 // 4}\n[tenants.beta]\nkeys = ["b"]'
    )
    small = make_adapter(tmp_path / "small", model, r=1)
    with start(keep_versions=1, tenants=file) as engine:
        acme, beta = engine.as_tenant("acme"), engine.as_tenant("beta")
        shared = upload_all(engine, adapters[:2], "common")
        assert history(beta) == shared[::-1]
        for change in (lambda: beta.rollback_adapter(1), lambda: beta.rename_adapter(1, "mine")):
            with pytest.raises(PermissionDeniedError, match="shared"):
                change()
        own = upload_all(acme, [adapters[2], small])
        assert acme.rename_adapter(1, "common").name == beta.get_adapter(1).name == "common"
        with pytest.raises(NotFoundError):
            answer(beta, 1, adapter_digest=own[0])

        acme.upload_adapter(adapters[3], lora_task_id=2)
        with pytest.raises(ResourceExhaustedError, match="max_adapter_bytes"):
            acme.rollback_adapter(1)
        (warning,) = acme.upload_adapter(small, lora_task_id=2, replace=True).warnings
        assert "0 earlier versions are kept, not 1" in warning
        assert (history(acme), history(acme, 2)) == (own[::-1], own[1:])


def test_every_front_has_history_rollback_rename_and_digests(start, adapters, outputs, capsys):
    def command(*words):
        assert main([*words, "--server", server.address, "--admin-key", "admin"]) == 0
        return capsys.readouterr().out

    async def asynchronously():
        async with AsyncClient(server.address, api_key="admin") as client:
            assert (await client.rollback_adapter(1, digest=a)).digest == a
            assert (await client.rename_adapter(1, "last")).name == "last"
            assert (await client.generate(PROMPT, lora_task_id=1, adapter_digest=b)).adapter_digest == b
            return await client.adapter_history(1)

    with start(keep_versions=2) as engine, fronts_of(engine, api_key="key", admin_key="admin") as server:
        a, b, c = upload_all(server.client, adapters[:3], "team/sql")
        assert answer(server.client, 1, adapter_digest=a) == outputs[0]

        web, user = web_client(server, "admin"), web_client(server, "key")
        assert [each["digest"] for each in user.get("/v1/adapters/team/sql/history").json()["data"]] == [c, b, a]
        body = {"model": "team/sql", "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "logprobs": 0}
        reply = user.post("/v1/completions", json=body | {"adapter_digest": b, "ignore_eos": True}).json()
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == outputs[1][1]
        triton = {"input_ids": PROMPT, "request_output_len": TOKENS, "lora_task_id": 1, "end_id": -1}
        kept, absent = (
            user.post("/v2/models/tensorrt_llm/generate", json=triton | {"adapter_digest": each}).json()
            for each in (a, "0" * 8)
        )
        assert kept["output_ids"] == PROMPT + outputs[0][0] != PROMPT + outputs[2][0]
        assert "no version" in absent["error"]
        asked = {"model": "team/sql", "prompt": "Hi"}
        for digest, status in ((b, 200), ("0" * 8, 404)):
            assert user.post("/tokenize", json=asked | {"adapter_digest": digest}).status_code == status
        assert [user.post(f"/v1/adapters/1/{each}").status_code for each in ("rollback", "rename")] == [403, 403]
        assert web.post("/v1/adapters/team/sql/rollback").json()["digest"] == b
        assert web.post("/v1/adapters/1/rollback", json={"digest": a}).json()["digest"] == a
        assert web.post("/v1/adapters/team/sql/rename", json={"name": "a/history"}).json()["id"] == "a/history"
        assert "was renamed to 'a/history'" in user.post("/v1/completions", json=body).text
        assert user.get("/v1/adapters/a/history").json()["digest"] == a

        assert command("adapters", "rename", "a/history", "sql") == "Renamed task 1 to sql\n"
        assert command("adapters", "rollback", "sql") == f"Rolled task 1 (sql) back to {b[:12]}\n"
        assert re.search(f"\\n{b[:12]} .* current\\n{a[:12]} ", command("adapters", "history", "sql"))
        assert [each["digest"] for each in json.loads(command("adapters", "history", "sql", "--json"))] == [b, a, c]
        generated = command("generate", "Hi", "--id", "sql", "--digest", c[:12], "--max-tokens", "1", "--json")
        assert json.loads(generated)["adapter_digest"] == c
        assert asyncio.run(asynchronously()) == engine.adapter_history(1)


def test_without_a_store_an_adapter_has_one_version_and_can_be_renamed(client, adapter_folders):
    first, second = (client.upload_adapter(adapter_folders[each], name=f"n{each}") for each in range(2))
    (version,) = client.adapter_history(first.lora_task_id)
    assert (version.digest, version.current, version.uploaded_at) == (first.digest, True, None)
    with pytest.raises(NotFoundError, match="--keep-versions"):
        client.rollback_adapter(first.lora_task_id)
    client.rename_adapter(first.lora_task_id, second.name, replace=True)
    assert [each.name for each in client.list_adapters()] == ["n1", ""]


def test_an_import_takes_only_free_ram_and_leaves_it_first(start, adapters, outputs):
    with start(ram_for=4) as engine:
        engine.upload_adapter(adapters[0], lora_task_id=100)
        answer(engine, 100)
        for lora_task_id in range(80):
            engine.upload_adapter(adapters[1], lora_task_id=lora_task_id)
        assert not engine.stats().adapter_evictions and engine.stats().host.adapters.resident == 4
        # The adapters that are now read take the places of the three that nobody has used.
        assert [answer(engine, each) for each in (77, 78, 79)] == [outputs[1]] * 3
        assert engine.get_adapter(100).tiers == (Tier.DEVICE, Tier.HOST, Tier.DISK)
