"""What one caller can make the server hold, or do."""

import contextlib
import shutil
import threading
import time

import grpc
import pytest

from lora_cache import InvalidArgumentError, NotFoundError, ResourceExhaustedError, Sampling, wire
from lora_cache.engine import handle_of, prompts
from lora_cache.v1 import lora_cache_pb2 as pb
from lora_cache.v1.lora_cache_pb2_grpc import LoraCacheStub
from server import context, staging
from tests.server.http.clients import start_post, web_client
from tests.support.serving import exactly, wait_until


def upload_header(folder, weights_bytes):
    config = (folder / "adapter_config.json").read_bytes()
    return pb.UploadAdapterRequest(header=pb.UploadAdapterRequest.Header(config=config, weights_bytes=weights_bytes))


def test_a_huge_prompt_is_refused_before_it_is_tokenised(server, monkeypatch):
    for method in ("encode", "encode_chat"):
        monkeypatch.setattr(handle_of(server.engine).models[0].tokenizer, method, None)
    positions = handle_of(server.engine).models[0].stats.max_model_len
    half = "é" * (prompts.MAX_PROMPT_BYTES_PER_TOKEN * positions // 4)
    for prompt, cause in [
        (half + half + "x", "bytes; the limit is 3,200,000"),
        ([{"role": "user", "content": half}, {"role": half, "content": ""}], "bytes; the limit is 3,200,000"),
        ([{"role": "user", "content": ""}] * positions, "100,000 messages"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            server.client.generate(prompt)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_salt": "x" * 4097}, "cache_salt has 4,097"),
        ({"sampling": Sampling(stop=["x"] * 65)}, "65 stop strings"),
        ({"sampling": Sampling(stop="x" * 1025)}, "not 1,025"),
        ({"sampling": Sampling(stop_token_ids=[5] * 260)}, "more stop_token_ids"),
    ],
)
def test_a_request_over_a_limit_is_told_which(client, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        client.generate("Hi", **options)


def test_only_kserve_may_send_huge_messages(server, adapter_folders):
    size = wire.MAX_REQUEST_BYTES + 1
    with pytest.raises(grpc.RpcError, match="the request takes 33,554,4"):
        server.stub.Generate(pb.GenerateRequest(prompt="x" * size))
    parts = [upload_header(adapter_folders[0], size), pb.UploadAdapterRequest(weights=bytes(size))]
    with pytest.raises(grpc.RpcError, match="the request takes 33,554,433"):
        server.stub.UploadAdapter(iter(parts))


def test_uploads_past_the_limit_are_refused_until_a_place_is_free(server, adapter_folders, monkeypatch):
    def stall():
        yield upload_header(adapter_folders[0], 1000)
        over.wait(60)

    monkeypatch.setattr(context, "MAX_CONCURRENT_UPLOADS", 2)
    over = threading.Event()
    calls = [server.stub.UploadAdapter.future(stall()) for _ in range(2)]
    wait_until(lambda: server.context.uploads == 2)
    with pytest.raises(ResourceExhaustedError, match="2 uploads are under way"):
        server.client.upload_adapter(adapter_folders[0])
    over.set()
    assert {call.code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}
    assert server.client.upload_adapter(adapter_folders[0]).max_rank == 8


@pytest.mark.parametrize("sends_header", [False, True])
def test_a_silent_or_trickling_upload_is_ended(server, adapter_folders, monkeypatch, sends_header):
    def trickle():
        if sends_header:
            yield upload_header(adapter_folders[0], 100_000)
        while not over.wait(0.01):
            if sends_header:
                yield pb.UploadAdapterRequest(weights=b"x")

    monkeypatch.setattr(staging, "STALL_SECONDS", 0.2)
    over = threading.Event()
    try:
        with pytest.raises(grpc.RpcError, match=r"(?s)DEADLINE_EXCEEDED.*has stalled"):
            server.stub.UploadAdapter(trickle(), timeout=60)
    finally:
        over.set()
    assert server.context.uploads == 0


def test_an_upload_that_keeps_coming_may_outlast_the_stall_limit(server, adapter_folders, monkeypatch):
    def slowly():
        yield upload_header(adapter_folders[0], len(content))
        for start in range(0, len(content), 4096):
            time.sleep(0.1)
            yield pb.UploadAdapterRequest(weights=content[start : start + 4096])

    content = (adapter_folders[0] / "adapter_model.safetensors").read_bytes()
    monkeypatch.setattr(staging, "STALL_SECONDS", 1.2)
    monkeypatch.setattr(staging, "_WRITE_BYTES", 4096)
    assert server.stub.UploadAdapter(slowly()).max_rank == 8


def test_a_reader_that_stops_holds_no_cache_and_loses_nothing(server):
    # With a window this small, the server's writes block after a few tokens.
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    sampling = exactly(1000, top_logprobs=20)
    with grpc.insecure_channel(server.address, options) as channel:
        call = LoraCacheStub(channel).GenerateStream(wire.encode_request("Hi", None, sampling, "", ""))
        messages = [next(call)]
        expected = server.client.generate("Hi", sampling=sampling)
        stats = server.client.stats()
        assert (stats.running_requests, stats.device.pinned_bytes) == (0, 0)
        assert server.context.calls == 1
        messages += call
    assert [token_id for message in messages for token_id in message.token_ids] == expected.token_ids
    assert len(messages) < 500


def test_a_name_or_model_is_never_a_path(client, adapter_folders, long_model, tmp_path):
    names = [str(tmp_path / "made"), f"../../../..{tmp_path}/made", str(adapter_folders[1])]
    uploaded = [client.upload_adapter(adapter_folders[0], name=name) for name in names]
    assert [adapter.name for adapter in uploaded] == names
    assert len({adapter.digest for adapter in uploaded}) == 1
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(NotFoundError, match="not served here"):
        client.generate("Hi", model=str(shutil.copytree(long_model, tmp_path / "another")))


def test_calls_that_wait_for_a_slow_change_hold_up_no_request(server):
    """With a store, a change lasts as long as the disk takes."""
    crowd = 40  # more than asyncio's own pool ever has threads
    waiting = [
        (server.stub.ListAdapters, pb.ListAdaptersRequest()),
        (server.stub.GetAdapter, pb.GetAdapterRequest()),
        (server.stub.DeleteAdapter, pb.DeleteAdapterRequest()),
        (server.stub.PinAdapter, pb.PinAdapterRequest()),
        (server.stub.PinAdapter, pb.PinAdapterRequest(tier=pb.TIER_HOST)),
    ]
    routes = ["GET /v1/models", "GET /v1/models/0", "GET /v1/adapters", "GET /v1/adapters/0", "DELETE /v1/adapters/0"]
    with contextlib.ExitStack() as held, web_client(server) as web:
        held.enter_context(server.engine._admin.lock)
        calls = [method.future(request) for method, request in waiting * crowd]
        for route in [*routes, "POST /v1/unload_lora_adapter"] * crowd:
            method, path = route.split()
            held.enter_context(start_post(server, path, b'{"lora_name": "0"}', method=method))
        wait_until(lambda: server.context.calls == len(calls) + (len(routes) + 1) * crowd)
        assert server.client.generate("x" * 3000, sampling=exactly(1), timeout=10).token_ids  # tokenised in a thread
        assert web.get("/metrics").is_success
    wait_until(lambda: server.context.calls == 0)
