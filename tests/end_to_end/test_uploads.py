"""UploadAdapter: all or nothing, refused early where it can be, and in bounded memory."""

import json
import resource
import struct
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from lora_cache import ResourceExhaustedError
from lora_cache.v1 import lora_cache_pb2 as pb
from tests.support.serving import open_files, serving, wait_until
from tests.support.tiny import make_model


@pytest.fixture
def staging_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "staging").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    wait_until(lambda: not open_files(folder))


@pytest.fixture
def content(adapter_folders):
    return (adapter_folders[0] / "adapter_model.safetensors").read_bytes()


@pytest.fixture
def header(adapter_folders, content):
    config = (adapter_folders[0] / "adapter_config.json").read_bytes()
    fields = {"lora_task_id": 1, "config": config, "weights_bytes": len(content)}
    return lambda **changes: pb.UploadAdapterRequest(header=fields | changes)


def weights(data):
    return pb.UploadAdapterRequest(weights=data)


def then_silence(messages, until):
    yield from messages
    until.wait()


@pytest.mark.parametrize("chunk_bytes", [997, 10**9])
def test_the_chunks_may_have_any_size(server, staging_folder, adapter_folders, header, content, chunk_bytes):
    chunks = [weights(content[start : start + chunk_bytes]) for start in range(0, len(content), chunk_bytes)]
    adapter = server.stub.UploadAdapter(iter([header(), weights(b""), *chunks, weights(b"")]))
    assert adapter.digest == server.engine.upload_adapter(adapter_folders[0]).digest


def test_a_broken_stream_is_named_and_leaves_nothing(server, staging_folder, header, content):
    cases = [
        ([], "must be its header"),
        ([weights(content), header()], "must be its header"),
        ([header(), header(), weights(content)], "second header"),
        ([header(), weights(content), header()], "second header"),
        ([header(), pb.UploadAdapterRequest(), weights(content)], "empty message"),
        ([header()], f"after 0 of the {len(content):,} bytes"),
        ([header(), weights(content[:-1])], f"after {len(content) - 1:,} of the {len(content):,} bytes"),
        ([header(), weights(content), weights(b"x")], f"more than the {len(content):,} bytes"),
        ([header(), weights(bytes(len(content)))], "safetensors"),
    ]
    for messages, cause in cases:
        with pytest.raises(grpc.RpcError) as caught:
            server.stub.UploadAdapter(iter(messages))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in caught.value.details()
    assert server.client.stats().host.adapter_bytes == 0


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"weights_bytes": 0}, "INVALID_ARGUMENT", "empty"),
        ({"weights_bytes": 2**64 - 1}, "INVALID_ARGUMENT", "never fit"),
        ({"config": b"{"}, "INVALID_ARGUMENT", "JSON"),
        ({"config": b'{"peft_type": "IA3"}'}, "INVALID_ARGUMENT", "IA3"),
        ({"name": "x" * 100_000}, "INVALID_ARGUMENT", "name"),
        ({"model": "another"}, "NOT_FOUND", "another"),
    ],
)
def test_a_hopeless_header_is_refused_before_any_weights_are_sent(server, header, changes, code, cause):
    with pytest.raises(grpc.RpcError) as caught:
        try:
            server.stub.UploadAdapter(then_silence([header(**changes)], refused := threading.Event()), timeout=10)
        finally:
            refused.set()
    assert caught.value.code().name == code
    assert cause in caught.value.details()


def test_a_stalled_upload_holds_up_nobody_and_its_cancellation_leaves_nothing(
    server, staging_folder, adapter_folders, header, content
):
    cancelled = threading.Event()
    messages = [header(), weights(content[:100])]
    calls = [server.stub.UploadAdapter.future(then_silence(messages, cancelled)) for _ in range(10)]
    wait_until(lambda: len(open_files(staging_folder)) == len(calls))
    assert not any(staging_folder.iterdir()), "a kill would leave these behind"
    server.client.upload_adapter(adapter_folders[1], lora_task_id=2)
    for call in calls:
        call.cancel()
    cancelled.set()
    wait_until(lambda: not open_files(staging_folder))
    assert [adapter.lora_task_id for adapter in server.client.list_adapters()] == [2]


def test_a_server_that_cannot_stage_says_so(client, adapter_folders, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ResourceExhaustedError, match="TMPDIR"):
        client.upload_adapter(adapter_folders[0])


def test_a_full_disk_fails_that_upload_alone(client, staging_folder, adapter_folders):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ResourceExhaustedError, match="TMPDIR"):
            client.upload_adapter(adapter_folders[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert client.list_adapters() == []
    assert client.upload_adapter(adapter_folders[0]).max_rank == 8


def write_zero_adapter(folder, layers, hidden, intermediate, rank):
    """In float64, and sparse, so that a large file costs little to make and to hold."""
    tensors, end = {}, 0
    for layer in range(layers):
        for module in ("gate_proj", "up_proj"):
            for half, shape in (("A", [rank, hidden]), ("B", [intermediate, rank])):
                start, end = end, end + 8 * shape[0] * shape[1]
                name = f"base_model.model.model.layers.{layer}.mlp.{module}.lora_{half}.weight"
                tensors[name] = {"dtype": "F64", "shape": shape, "data_offsets": [start, end]}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))
    with (folder / "adapter_model.safetensors").open("wb") as file:
        index = json.dumps(tensors).encode()
        file.write(struct.pack("<Q", len(index)) + index)
        file.truncate(file.tell() + end)
    return end


def private_bytes():
    """Without the pages of mapped files, which the kernel takes back as it likes."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


@pytest.mark.slow
def test_an_adapter_over_2_gib_streams_in_bounded_memory(tmp_path):
    model = make_model(tmp_path / "model", num_hidden_layers=32, intermediate_size=8192, hidden_size=32)
    file_bytes = write_zero_adapter(tmp_path / "adapter", layers=32, hidden=32, intermediate=8192, rank=512)
    assert file_bytes > 2**31
    with serving(model, dtype="bfloat16", device_cache="600MiB", host_cache="600MiB") as server:
        before = peak = private_bytes()
        with ThreadPoolExecutor() as threads:
            upload = threads.submit(server.client.upload_adapter, tmp_path / "adapter")
            while not upload.done():
                peak = max(peak, private_bytes())
                threading.Event().wait(0.01)
    assert upload.result().size_bytes == file_bytes // 4
    assert peak - before < upload.result().size_bytes + 2**28  # the client and the server together
