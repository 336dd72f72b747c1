"""Each script of examples/ runs as written, on a tiny model and in this process."""

import runpy
import sys

import numpy as np
import pytest

from lora_cache import Sampling
from tests.server.kserve.calls import inline
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def answer(client, lora_task_id):
    return client.generate(CHAT, lora_task_id=lora_task_id, sampling=Sampling(max_tokens=40)).text


def test_every_example_has_a_test():
    assert [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()] == []


def test_python_client(run, server, client, adapter_folders):
    printed = run("python_client", adapter_folders[0], "--server", server.address)
    assert printed == answer(client, 7) + "\n" != answer(client, None) + "\n"


def test_embedded_engine(run, client, long_model, adapter_folders):
    expected = [f"{each}: {answer(client, client.upload_adapter(each).lora_task_id)}\n" for each in adapter_folders]
    assert run("embedded_engine", long_model, *adapter_folders) == "".join(expected)


def test_openai_client(run, server, client, base, adapter_folders):
    client.upload_adapter(adapter_folders[0], lora_task_id=1, name="tuned")
    printed = run("openai_client", "--url", f"{server.http_url}/v1")
    assert printed == f"{base}: {answer(client, None)}\ntuned: {answer(client, 1)}\n"


def test_triton_client(run, server, client, adapter_folders, tmp_path):
    for name in ("lora_weights", "lora_config"):
        np.save(tmp_path / f"model.{name}.npy", inline(adapter_folders[0], 7)[name])
    printed = run("triton_client", 7, "--lora-path", tmp_path, "--server", server.address)
    assert run("triton_client", 7, "--server", server.address) == printed
    prompt = "The capital of France is"
    assert printed == f"{prompt}{client.generate(prompt, lora_task_id=7, sampling=Sampling(max_tokens=20)).text}\n"
