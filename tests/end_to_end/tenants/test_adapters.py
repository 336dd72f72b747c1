"""Each tenant's names and task ids, the operator's shared adapters, and quotas."""

import shutil
import threading

import pytest

from lora_cache import NotFoundError, PermissionDeniedError, ResourceExhaustedError, Tier
from lora_cache.owners import adapter_key
from lora_cache.units import MIB
from server import context, limits
from tests.end_to_end.operations.test_limits import upload_header
from tests.end_to_end.tenants.conftest import ADAPTER_BYTES, tenants_text
from tests.server.http.clients import openai_client, start_post, web_client
from tests.support.parity import PROMPT
from tests.support.serving import ENDLESS, exactly, wait_until
from tests.support.tiny import peft_greedy

EITHER = pytest.mark.parametrize("stored", [False, True], ids=["memory", "store"])


def digest_of(client, task_id):
    return client.generate([5], lora_task_id=task_id, sampling=exactly(1)).adapter_digest


def listing(client):
    return [(each.lora_task_id, each.name) for each in client.list_adapters()]


def test_two_tenants_use_one_id_and_name_through_replicas_and_a_restart(start, long_model, adapter_folders, tmp_path):
    store = {"adapter_store": tmp_path / "store", "shared_store": True}
    first, second = start(**store), start(**store)
    for client, folder in zip((first.acme, first.beta, first.client), adapter_folders, strict=False):
        client.upload_adapter(folder, lora_task_id=7, name="sql")
    first.acme.pin_adapter(7, Tier.HOST)
    picked = first.acme.upload_adapter(adapter_folders[3]).lora_task_id
    first.acme.delete_adapter(picked)
    first.stop()
    expected = [peft_greedy(long_model, folder, PROMPT, 3) for folder in adapter_folders[:3]]
    restarted = start(**store)
    for server in (second, restarted):
        for client, (token_ids, logprobs) in zip((server.acme, server.beta, server.client), expected, strict=True):
            assert listing(client) == [(7, "sql")]
            answer = client.generate(PROMPT, lora_task_id=7, sampling=exactly(3))
            assert (answer.token_ids, answer.logprobs) == (token_ids, pytest.approx(logprobs, abs=1e-3))
        assert (server.acme.get_adapter(7).pinned_in, server.beta.get_adapter(7).pinned_in) == (Tier.HOST, None)
    assert restarted.acme.upload_adapter(adapter_folders[3]).lora_task_id == picked + 1
    assert restarted.beta.upload_adapter(adapter_folders[3]).lora_task_id == picked
    restarted.acme.delete_adapter(7)
    assert second.acme.get_adapter(7).digest == second.client.get_adapter(7).digest != second.beta.get_adapter(7).digest


def test_a_shared_adapter_serves_all_until_a_tenant_takes_its_id_or_name(start, adapter_folders):
    server = start()
    shared = server.client.upload_adapter(adapter_folders[0], lora_task_id=7, name="sql")
    other = server.client.upload_adapter(adapter_folders[1], name="chat")
    assert digest_of(server.acme, 7) == shared.digest
    assert openai_client(server, "acme").completions.create(model="sql", prompt="Hi", max_tokens=1).choices
    for change in (server.acme.delete_adapter, server.acme.pin_adapter, server.acme.unpin_adapter):
        with pytest.raises(PermissionDeniedError, match="shared"):
            change(7)

    own = server.acme.upload_adapter(adapter_folders[2], lora_task_id=7)
    named = server.acme.upload_adapter(adapter_folders[3], name="chat", replace=True)
    assert listing(server.acme) == [(7, ""), (other.lora_task_id, ""), (named.lora_task_id, "chat")]
    assert server.acme.list_adapters(after=7, limit=1)[0].digest == other.digest
    assert listing(server.beta) == listing(server.client) == [(7, "sql"), (other.lora_task_id, "chat")]
    assert (digest_of(server.acme, 7), digest_of(server.beta, 7)) == (own.digest, shared.digest)
    with pytest.raises(Exception, match="no adapter named 'sql'"):  # rather than an answer from acme's own 7
        openai_client(server, "acme").completions.create(model="sql", prompt="Hi", max_tokens=1)


@EITHER
def test_a_quota_refuses_that_tenant_alone(start, adapter_folders, tmp_path, stored):
    server = start(f"max_adapter_bytes = {2 * ADAPTER_BYTES}", adapter_store=tmp_path / "store" if stored else None)
    for task_id in (1, 2):
        server.acme.upload_adapter(adapter_folders[0], lora_task_id=task_id)
    server.acme.pin_adapter(1)
    with pytest.raises(ResourceExhaustedError, match=f"holds {2 * ADAPTER_BYTES} of .*max_adapter_bytes"):
        server.acme.upload_adapter(adapter_folders[0], lora_task_id=3)
    server.acme.upload_adapter(adapter_folders[1], lora_task_id=1, replace=True)
    for task_id in (1, 2, 3):
        server.beta.upload_adapter(adapter_folders[0], lora_task_id=task_id)
    server.acme.delete_adapter(2)
    server.acme.upload_adapter(adapter_folders[0], lora_task_id=3)

    server.file.write_text(tenants_text(acme="max_adapter_bytes = 1"))
    server.engine.reload_tenants()
    server.acme.upload_adapter(adapter_folders[1], lora_task_id=3, replace=True)
    with pytest.raises(ResourceExhaustedError, match="max_adapter_bytes"):
        server.acme.upload_adapter(adapter_folders[0], lora_task_id=4)
    assert listing(server.acme) == [(1, ""), (3, "")]


@EITHER
def test_a_flood_of_uploads_costs_nobody_else_an_adapter(start, adapter_folders, tmp_path, stored):
    server = start(host_cache=3 * ADAPTER_BYTES + 4096, adapter_store=tmp_path / "store" if stored else None)
    shared = server.client.upload_adapter(adapter_folders[0], lora_task_id=1)
    kept = server.beta.upload_adapter(adapter_folders[1], lora_task_id=2)
    for task_id in range(1, 8):
        server.acme.upload_adapter(adapter_folders[2], lora_task_id=task_id)
    assert (digest_of(server.beta, 1), digest_of(server.beta, 2)) == (shared.digest, kept.digest)
    if not stored:
        with pytest.raises(NotFoundError, match="evicted"):  # rather than an answer from the shared adapter 1
            digest_of(server.acme, 1)
        server.acme.pin_adapter(7, Tier.HOST)
        with pytest.raises(ResourceExhaustedError, match=r"^\D*$"):
            server.acme.upload_adapter(adapter_folders[2], lora_task_id=8)


def test_max_requests_refuses_that_tenant_alone(start):
    server = start("max_requests = 1")
    acme = server.engine.as_tenant("acme")
    running = acme.submit("Hi", sampling=ENDLESS)
    with pytest.raises(ResourceExhaustedError, match="max_requests"):
        server.acme.generate("Hi", sampling=exactly(1))
    assert server.beta.generate("Hi", sampling=exactly(1)).token_ids
    running.cancel()
    with pytest.raises(PermissionDeniedError):
        acme.as_tenant("beta")
    with pytest.raises(PermissionDeniedError):
        acme.as_tenant("")


def test_one_tenants_stalled_uploads_leave_places_for_the_others(start, adapter_folders, monkeypatch):
    def stall():
        yield upload_header(adapter_folders[0], 1000)
        over.wait(60)

    monkeypatch.setattr(context, "MAX_CONCURRENT_UPLOADS", 4)
    server, over = start(), threading.Event()
    key = [("authorization", "Bearer acme-admin")]
    calls = [server.stub.UploadAdapter.future(stall(), metadata=key) for _ in range(4)]
    try:
        wait_until(lambda: server.context.uploads + sum(call.done() for call in calls) == 4)
        with pytest.raises(ResourceExhaustedError, match=r"^this tenant\D*$"):
            server.acme.upload_adapter(adapter_folders[0])
        assert server.beta.upload_adapter(adapter_folders[0]).max_rank == 8
    finally:
        over.set()


def test_a_number_that_spells_another_tenants_key_never_reaches_its_lane(start, adapter_folders, tmp_path):
    folder, server = shutil.copytree(adapter_folders[0], tmp_path / "own"), start()
    (folder / "chat_template.jinja").write_text("Q {{ messages[0].content }}")
    server.acme.upload_adapter(folder, lora_task_id=7)
    server.context.template_lanes.start = lambda lane, call: 1 / 0  # Any use of a lane is now a 500.
    with web_client(server, "beta") as web:
        for path, field in (("/v1/completions", "prompt"), ("/classify", "input")):
            assert web.post(path, json={"model": f"{adapter_key('acme', 7):d}", field: "Hi"}).status_code == 400


def test_one_tenants_unfinished_bodies_leave_room_for_the_others(start, long_model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 2 * MIB)
    server, large = start(), {"model": str(long_model), "prompt": "Hi", "max_tokens": 1, "user": "x" * 100_000}
    with start_post(server, "/v1/completions", bytes(MIB + limits.SMALL_BODY_BYTES), length=31 * MIB, key="acme"):
        wait_until(lambda: server.context.bodies.held_bytes == MIB)
        replies = [web_client(server, key).post("/v1/completions", json=large) for key in ("acme", "beta")]
        assert [reply.status_code for reply in replies] == [429, 200]
        with pytest.raises(ResourceExhaustedError, match=r"^this tenant\D*$"):
            server.acme.generate("x" * 70_000)
