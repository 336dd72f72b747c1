"""Uploading, listing and deleting over HTTP, and vLLM's routes for paths."""

import os
import shutil
import tempfile
from pathlib import Path

import httpx2
import pytest
import torch
from safetensors.torch import load_file

from tests.server.http.clients import form_of, refusal, start_post, web_client
from tests.support.serving import open_files, wait_until


@pytest.fixture
def web(server):
    with web_client(server) as web:
        yield web


@pytest.fixture
def root(server, adapter_folders, tmp_path, monkeypatch):
    """An --adapter-root that holds "team/sql", and has the adapter "root-private" beside it."""
    shutil.copytree(adapter_folders[0], tmp_path / "root/team/sql")
    shutil.copytree(adapter_folders[1], tmp_path / "root-private")
    monkeypatch.setattr(server.context, "adapter_root", tmp_path / "root")
    return tmp_path / "root"


def load(web, path, name="sql", **more):
    return web.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more})


def encoded(form):
    request = httpx2.Request("POST", "http://127.0.0.1", files=form)
    return request.read(), request.headers["content-type"]


def test_upload_replace_get_and_delete(web, client, adapter_folders):
    digests = [client.upload_adapter(folder, lora_task_id=index).digest for index, folder in enumerate(adapter_folders)]
    fields = {"name": "team/ü", "lora_task_id": 2**64 - 1}
    uploaded = web.post("/v1/adapters", data=fields, files=form_of(adapter_folders[0])).json()
    assert (uploaded["id"], uploaded["lora_task_id"], uploaded["digest"]) == ("team/ü", str(2**64 - 1), digests[0])
    assert web.get("/v1/adapters/team/ü").json() == web.get(f"/v1/adapters/{2**64 - 1}").json() == uploaded

    assert refusal(web.post("/v1/adapters", data=fields, files=form_of(adapter_folders[1])))[0] == 409
    replaced = web.post("/v1/adapters", data=fields | {"replace": True}, files=form_of(adapter_folders[1]))
    assert replaced.json()["digest"] == client.get_adapter(2**64 - 1).digest == digests[1]

    assert web.delete("/v1/adapters/team/ü").json()["deleted"]
    assert refusal(web.delete("/v1/adapters/team/ü"))[0] == 404
    pages = [web.get("/v1/adapters", params=query).json() for query in ({"limit": 3}, {"limit": 3, "after": 2})]
    assert [([each["id"] for each in page["data"]], page["has_more"]) for page in pages] == [
        (["0", "1", "2"], True),
        (["3"], False),
    ]
    for query in ({"limit": 0}, {"after": "x"}, {"after": 2**64}, {"order": "desc"}):
        status, message = refusal(web.get("/v1/adapters", params=query))
        assert (status, next(iter(query)) in message) == (400, True)


def test_an_upload_may_arrive_in_any_pieces(server, client, adapter_folders):
    body, kind = encoded(form_of(adapter_folders[0]))
    with start_post(server, "/v1/adapters", b"", length=len(body), kind=kind) as connection:
        for start in range(0, len(body), 7):
            connection.sendall(body[start : start + 7])
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert client.list_adapters()[0].digest == client.upload_adapter(adapter_folders[0]).digest


def test_bad_uploads_change_nothing(web, client, adapter_folders):
    config, weights = form_of(adapter_folders[0]).items()
    for files, expected, cause in (
        ([weights, config], 400, "before its weights"),
        ([config], 400, "no weights"),
        ([config, config, weights], 400, "given twice"),
        ([config, weights, ("name", (None, "late"))], 400, "must come before"),
        ([("rank", (None, "8")), config, weights], 400, "'rank' is not supported"),
        ([("lora_task_id", (None, "-1")), config, weights], 400, "lora_task_id"),
        ([("replace", (None, "maybe")), config, weights], 400, "replace"),
        ([("name", (None, b"\xff")), config, weights], 400, "UTF-8"),
        ([("name", (None, "a\nb")), config, weights], 400, "name"),
        ([("model", (None, "other")), config, weights], 404, "not served"),
        ([("config", b" " * 2**21), weights], 413, "config has more than"),
        ([("config", b"{"), weights], 400, "JSON"),
        ([config, ("weights", weights[1][1][:-1])], 400, "incomplete"),
        ([config, ("weights", b"")], 400, "empty"),
    ):
        status, message = refusal(web.post("/v1/adapters", files=files))
        assert (status, cause in message) == (expected, True), message
    body, kind = encoded([config, weights])
    for content, expected in ((body[:-10], 400), (b"--x" + body, 400), (iter([body]), 411)):
        assert refusal(web.post("/v1/adapters", content=content, headers={"content-type": kind}))[0] == expected
    assert refusal(web.post("/v1/adapters", json={}))[0] == 415
    assert refusal(web.post("/v1/adapters?name=sql", files=[config, weights]))[0] == 400
    assert client.list_adapters() == []


def test_an_abandoned_upload_leaves_nothing(server, client, adapter_folders, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    body, kind = encoded(form_of(adapter_folders[0]))
    with start_post(server, "/v1/adapters", body[:-1000], length=len(body), kind=kind):
        wait_until(lambda: open_files(tmp_path))
    wait_until(lambda: not open_files(tmp_path) and server.context.uploads == 0)
    assert client.list_adapters() == []


def test_vllms_routes(web, client, root, adapter_folders):
    (root / "latest").symlink_to("team/sql")
    assert load(web, "team/sql").text == "Success: LoRA adapter 'sql' added successfully."
    assert load(web, root / "latest", name="900").is_success
    digest = client.upload_adapter(adapter_folders[0], lora_task_id=901).digest
    loaded = {(adapter.name or adapter.lora_task_id, adapter.digest) for adapter in client.list_adapters()}
    assert loaded == {("sql", digest), (900, digest), (901, digest)}

    shutil.copytree(adapter_folders[2], root / "newer")
    status, message = refusal(load(web, "newer", name="900"))
    assert (status, "set load_inplace" in message) == (409, True)
    assert load(web, "newer", name="900", load_inplace=True).is_success
    assert client.get_adapter(900).digest != digest

    assert web.post("/v1/unload_lora_adapter", json={"lora_name": "sql"}).is_success
    assert refusal(web.post("/v1/unload_lora_adapter", json={"lora_name": "sql"}))[0] == 404
    assert [adapter.lora_task_id for adapter in client.list_adapters()] == [900, 901]


def test_only_safetensors_under_the_root_are_loaded(web, client, root):
    private, weights, config = root.with_name("root-private"), "adapter_model.safetensors", "adapter_config.json"
    (root / "linked").symlink_to(private)
    (root / "loop").symlink_to("loop")
    for folder, name in (("linked-weights", weights), ("linked-config", config), ("pipe", weights), ("bin", weights)):
        Path(shutil.copytree(private, root / folder), name).unlink()
    (root / "linked-weights" / weights).symlink_to(private / weights)
    (root / "linked-config" / config).symlink_to(private / config)
    os.mkfifo(root / "pipe" / weights)
    torch.save(load_file(private / weights), root / "bin/adapter_model.bin")

    outside = [private, "../root-private", "linked", "loop/../linked", "linked-weights", "linked-config"]
    for path in (*outside, "pipe", "bin", "bin/adapter_model.bin", "loop", "org/on-the-hub", "", "a\0b", "a" * 5000):
        status, message = refusal(load(web, path))
        assert (status, "not a readable folder under --adapter-root" in message) == (404, True), path
    assert client.list_adapters() == []


def test_no_path_is_read_without_a_root(web, adapter_folders):
    status, message = refusal(load(web, adapter_folders[0]))
    assert (status, "--adapter-root" in message) == (403, True)
