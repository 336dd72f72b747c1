"""The service as a client in any language sees it."""

from dataclasses import fields

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from lora_cache import (
    AlreadyExistsError,
    Client,
    InvalidArgumentError,
    LoraCacheError,
    NotFoundError,
    Tier,
    UnavailableError,
    messages,
)
from lora_cache.v1 import lora_cache_pb2 as pb
from server.fronts import Fronts
from server.grpc.front import SERVICE_NAME
from tests.support.serving import ENDLESS, assert_drains, exactly, open_channel

Health = health_pb2.HealthCheckResponse


def refusal(method, request):
    with pytest.raises(grpc.RpcError) as caught:
        list(answer) if isinstance(answer := method(request), grpc.Call) else None
    return caught.value.code().name, caught.value.details()


@pytest.mark.parametrize(
    "name",
    ["Sampling", "Usage", "Adapter", "CacheStats", "TierStats", "EntryStats", "ModelStats", "Eviction", "HitRates"],
)
def test_the_proto_mirrors_the_python_messages(name):
    assert set(getattr(pb, name).DESCRIPTOR.fields_by_name) == {field.name for field in fields(getattr(messages, name))}


def test_task_id_zero_is_an_adapter_and_an_absent_id_is_the_base_model(server, adapter_folders):
    adapter = server.client.upload_adapter(adapter_folders[0], lora_task_id=0)
    sampling = pb.Sampling(max_tokens=8, ignore_eos=True)
    base = server.stub.Generate(pb.GenerateRequest(prompt="Hello", sampling=sampling))
    adapted = server.stub.Generate(pb.GenerateRequest(prompt="Hello", sampling=sampling, lora_task_id=0))
    assert (base.adapter_digest, adapted.adapter_digest) == ("", adapter.digest)
    assert base.token_ids != adapted.token_ids
    assert adapted.usage == pb.Usage(prompt_tokens=5, output_tokens=8, adapter_found_in=pb.TIER_HOST)


def test_only_the_last_message_of_a_stream_has_a_finish_reason_and_usage(server):
    request = pb.GenerateRequest(prompt="Hello", sampling=pb.Sampling(max_tokens=3000, ignore_eos=True))
    *earlier, last = server.stub.GenerateStream(request)
    assert earlier and not any(message.finish_reason or message.HasField("usage") for message in earlier)
    assert (last.finish_reason, last.usage.output_tokens) == (pb.FINISH_REASON_LENGTH, 3000)
    assert "".join(message.text for message in [*earlier, last]) == server.stub.Generate(request).text


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
@pytest.mark.parametrize(
    ("request_fields", "code", "cause"),
    [
        ({}, "INVALID_ARGUMENT", "no input"),
        ({"prompt": ""}, "INVALID_ARGUMENT", "empty"),
        ({"chat": {}}, "INVALID_ARGUMENT", "empty"),
        ({"token_ids": {"ids": [2**32 - 1]}}, "INVALID_ARGUMENT", "4294967295"),
        ({"token_ids": {"ids": [5] * 100_000}}, "INVALID_ARGUMENT", "100,000 tokens"),
        ({"prompt": "a", "sampling": {"temperature": float("nan")}}, "INVALID_ARGUMENT", "temperature"),
        ({"prompt": "a", "sampling": {"logit_bias": {999: 1}}}, "INVALID_ARGUMENT", "logit_bias"),
        ({"prompt": "a", "lora_task_id": 2**64 - 1}, "NOT_FOUND", "18446744073709551615"),
        ({"prompt": "a", "model": "another"}, "NOT_FOUND", "another"),
    ],
)
def test_a_bad_request_gets_its_status_and_cause(server, method, request_fields, code, cause):
    found_code, details = refusal(getattr(server.stub, method), pb.GenerateRequest(**request_fields))
    assert found_code == code
    assert cause in details


def test_an_adapter_from_upload_to_deletion(client, adapter_folders):
    first, second = adapter_folders[:2]
    adapter = client.upload_adapter(first, lora_task_id=7, name="sql")
    assert (adapter.lora_task_id, adapter.name, adapter.max_rank, adapter.tiers) == (7, "sql", 8, (Tier.HOST,))
    assert adapter.size_bytes == 2 * 8 * (128 + 96 + 96 + 128 + 3 * 160) * 4
    assert client.upload_adapter(first, lora_task_id=7, name="sql") == client.get_adapter(7) == adapter
    for taken in ({"lora_task_id": 7}, {"name": "sql"}):
        with pytest.raises(AlreadyExistsError):
            client.upload_adapter(second, **taken)
    assert client.upload_adapter(second, lora_task_id=7, name="sql", replace=True).digest != adapter.digest

    pinned = client.pin_adapter(7)
    assert (pinned.pinned_in, pinned.tiers) == (Tier.DEVICE, (Tier.DEVICE, Tier.HOST))
    assert client.stats().device.pinned_bytes == adapter.size_bytes
    assert client.pin_adapter(7, Tier.HOST).pinned_in == Tier.HOST
    assert client.unpin_adapter(7).pinned_in is None

    client.delete_adapter(7)
    assert (client.stats().device.adapter_bytes, client.stats().host.adapter_bytes) == (0, 0)
    for call in (client.get_adapter, client.delete_adapter, client.pin_adapter, client.unpin_adapter):
        with pytest.raises(NotFoundError, match="7"):
            call(7)


@pytest.mark.parametrize("tier", [pb.TIER_DISK, 99])
def test_a_tier_that_the_server_lacks_is_refused(server, adapter_folders, tier):
    server.client.upload_adapter(adapter_folders[0], lora_task_id=1)
    assert refusal(server.stub.PinAdapter, pb.PinAdapterRequest(lora_task_id=1, tier=tier))[0] == "INVALID_ARGUMENT"


def test_pages_cover_every_adapter_once_even_as_they_are_deleted(server, adapter_folders):
    ids = [0, 1, 5, 9, 2**63, 2**64 - 1]
    for task_id in reversed(ids):
        server.client.upload_adapter(adapter_folders[0], lora_task_id=task_id)
    pages, token = [], ""
    while token or not pages:
        page = server.stub.ListAdapters(pb.ListAdaptersRequest(page_size=2, page_token=token))
        pages.append([adapter.lora_task_id for adapter in page.adapters])
        token = page.next_page_token
        server.client.delete_adapter(pages[-1][-1])
    assert pages == [ids[:2], ids[2:4], ids[4:]]


@pytest.mark.parametrize("token", ["next", "-1", "²", "9" * 20, "9" * 5000])
def test_a_foreign_page_token_is_refused(server, token):
    code, details = refusal(server.stub.ListAdapters, pb.ListAdaptersRequest(page_token=token))
    assert code == "INVALID_ARGUMENT"
    assert "page_token" in details


@pytest.mark.parametrize("filler", ["x", "é", "🦜", "\ud800"], ids=ascii)
def test_a_long_error_keeps_its_status_and_both_ends(server, monkeypatch, filler):
    def refuse():
        raise InvalidArgumentError(f"the cause {filler * 50_000} the way out")

    monkeypatch.setattr(server.engine, "stats", refuse)
    with pytest.raises(InvalidArgumentError, match=r"^the cause .* the way out$"):
        server.client.stats()
    monkeypatch.undo()


def test_a_fault_in_the_server_is_internal_and_logged(server, monkeypatch, caplog):
    monkeypatch.setattr(server.engine, "get_adapter", lambda _: 1 / 0)
    with pytest.raises(LoraCacheError, match="ZeroDivisionError") as caught:
        server.client.get_adapter(1)
    assert caught.value.status == "INTERNAL"
    assert "a call failed" in caplog.text
    assert "in GetAdapter" in caplog.text


def test_reflection_describes_the_service(server):
    database = ProtoReflectionDescriptorDatabase(server.channel)
    assert {SERVICE_NAME, "grpc.health.v1.Health"} <= set(database.get_services())
    service = DescriptorPool(database).FindServiceByName(SERVICE_NAME)
    assert set(service.methods_by_name) == set(pb.DESCRIPTOR.services_by_name["LoraCache"].methods_by_name)


def test_a_server_is_unavailable_before_its_engine_comes_and_after_it_stops(server):
    with Fronts("127.0.0.1", 0) as fronts, open_channel(fronts.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        client = Client(fronts.address)
        for service in ("", SERVICE_NAME):
            assert check(health_pb2.HealthCheckRequest(service=service)).status == Health.NOT_SERVING
        with pytest.raises(UnavailableError, match="loading"):
            client.generate("Hello")
        fronts.serve(server.engine)
        for service in ("", SERVICE_NAME):
            assert check(health_pb2.HealthCheckRequest(service=service)).status == Health.SERVING
        assert len(client.generate("Hello", sampling=exactly(3)).token_ids) == 3
        next(deltas := client.stream("Hello", sampling=ENDLESS))
    with client:
        with pytest.raises(UnavailableError):
            list(deltas)
        with pytest.raises(UnavailableError, match=f"no server answers at {fronts.address}"):
            client.stats()
    assert_drains(server.client)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_second_server_cannot_share_the_port(server, host):
    with pytest.raises(InvalidArgumentError, match="already in use"), Fronts(host, int(server.address.split(":")[1])):
        pass
