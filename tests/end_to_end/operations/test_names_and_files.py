"""Adapters' names in any script, finding one among many, and errors that name a damaged file."""

import json
import shutil
import sys

import pytest

from lora_cache import Engine, InvalidArgumentError, LoraCacheError, wire
from lora_cache.store.change_log import LOG
from server import cli
from server.commands import adapters
from tests.server.http.clients import web_client
from tests.support.serving import serving

PERSIAN, JAPANESE = "\u0645\u06cc\u200c\u0631\u0648\u0645", "山田\u3000太郎"


@pytest.fixture
def run(server, capsys):
    return lambda *arguments: (cli.main([*arguments, "--server", server.address]), *capsys.readouterr())


@pytest.mark.parametrize("name", [PERSIAN, JAPANESE, "a\u00a0b", "👩\u200d💻"])
def test_a_name_may_have_joiners_and_any_scripts_spaces(server, run, adapter_folders, name):
    server.client.upload_adapter(adapter_folders[0], name=name)
    with web_client(server) as web:
        assert (
            web.post("/v1/completions", json={"model": name, "prompt": "Hi", "max_tokens": 1}).json()["model"] == name
        )
        assert web.get("/metrics").is_success
    assert name in run("adapters", "list")[1]


@pytest.mark.parametrize("character", "\n\t\x1b\x85\u2028\u202e\u2066\u200f\u061c\u200b\ufeff")
def test_a_name_may_not_have_controls_or_marks_of_direction(client, adapter_folders, character):
    with pytest.raises(InvalidArgumentError, match="cannot be printed") as caught:
        client.upload_adapter(adapter_folders[0], name=f"a{character}b")
    assert str(caught.value).isprintable()


def test_a_name_takes_one_look_up(server, run, adapter_folders, monkeypatch):
    for task_id in range(5):
        server.client.upload_adapter(adapter_folders[0], lora_task_id=task_id, name=f"n{task_id}")
    with monkeypatch.context() as patch:
        sent, encode = [], wire.encode_adapter
        patch.setattr(wire, "encode_adapter", lambda adapter: sent.append(adapter.name) or encode(adapter))
        assert run("generate", "Hi", "--id", "n3", "--max-tokens=1")[0] == 0
        assert "no adapter named 'n9'" in run("generate", "Hi", "--id", "n9")[2]
        assert run("generate", "Hi", "--id", "")[0] == 1
    assert sent == ["n3"]
    for each in (server.client, server.engine):
        assert [adapter.lora_task_id for adapter in each.list_adapters(name="n3", after=2)] == [3]
        assert each.list_adapters(name="n3", after=3) == []


@pytest.mark.parametrize("count", [0, 4, 5])
def test_the_list_is_printed_a_page_at_a_time(server, run, adapter_folders, monkeypatch, count):
    for task_id in range(count):
        server.client.upload_adapter(adapter_folders[0], lora_task_id=task_id)
    monkeypatch.setattr(adapters, "MAX_PAGE_SIZE", 2)
    assert [each["lora_task_id"] for each in json.loads(run("adapters", "list", "--json")[1])] == [*range(count)]
    printed, list_adapters = [], server.engine.list_adapters

    def note_what_is_printed(**options):
        printed.append(sys.stdout.getvalue().count("\n"))
        return list_adapters(**options)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "list_adapters", lambda _, **options: note_what_is_printed(**options))
        lines = run("adapters", "list")[1].splitlines()
    assert [line.split()[0] for line in lines] == ["ID", *map(str, range(count))]
    assert printed == ([0, 3, 5] if count else [0])


def test_a_damaged_change_log_is_named_and_made_anew(long_model, adapter_folders, tmp_path, caplog):
    with serving(long_model, adapter_store=tmp_path, shared_store=True) as first:
        first.client.upload_adapter(adapter_folders[0], lora_task_id=0)
        (tmp_path / LOG).write_bytes(b"\xff" * (tmp_path / LOG).stat().st_size)
        with pytest.raises(LoraCacheError, match=f"{LOG} is damaged"):
            first.client.upload_adapter(adapter_folders[1], lora_task_id=1)
        with serving(long_model, adapter_store=tmp_path, shared_store=True) as second:
            assert f"{tmp_path / LOG} is damaged" in caplog.text
            first.client.upload_adapter(adapter_folders[1], lora_task_id=1)
            assert [each.lora_task_id for each in second.client.list_adapters()] == [0, 1]


@pytest.mark.parametrize("name", ["tokenizer_config.json", "tokenizer.json"])
@pytest.mark.parametrize("content", ["{", "[]", '{"added_tokens_decoder": 3}'])
def test_a_malformed_tokenizer_file_is_named(long_model, tmp_path, name, content):
    model = shutil.copytree(long_model, tmp_path / "model")
    (model / name).write_text(content)
    with pytest.raises(InvalidArgumentError, match=name):
        Engine(model, device="cpu", device_cache="1MiB", host_cache="1MiB")
