"""The command line. Client commands run in this process; `serve` runs in its own."""

import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import typer

from lora_cache import Client, Sampling, Tier, UnavailableError
from server import cli
from tests.support.serving import COMMAND, ENDLESS, serve_process


@pytest.fixture
def run(server, capsys, monkeypatch):
    """Runs a command against the shared server, and gives its status, output and errors."""
    monkeypatch.setenv("LORA_CACHE_SERVER", server.address)
    return lambda *arguments: (cli.main(list(map(str, arguments))), *capsys.readouterr())


def leaves(command, path=()):
    if not hasattr(command, "commands"):
        yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from leaves(subcommand, (*path, name))


def test_every_flag_has_help_and_a_variable(capsys):
    for path, command in leaves(typer.main.get_command(cli.app)):
        assert cli.main([*path, "--help"]) == 0
        text = capsys.readouterr().out
        for option in (each for each in command.params if each.param_type_name == "option"):
            assert option.help
            assert "LORA_CACHE_" + option.opts[0][2:].upper().replace("-", "_") in text


def test_an_adapter_from_upload_to_deletion(run, client, adapter_folders):
    status, output, _ = run("adapters", "upload", adapter_folders[0], "--id", 7, "--name", "[bold]sql:smile:")
    assert (status, output) == (0, "Uploaded task 7 ([bold]sql:smile:): rank 8, 58 KiB\n")
    assert run("adapters", "upload", adapter_folders[1], "--id", 7)[0] == 1
    assert run("adapters", "upload", adapter_folders[1], "--name", "[bold]sql:smile:", "--replace")[0] == 0
    assert run("adapters", "pin", "[bold]sql:smile:", "--tier", "host")[0] == 0
    row = run("adapters", "list")[1].splitlines()[1].split()
    assert row == ["7", "[bold]sql:smile:", "8", "58", "KiB", "host", "host", "0", client.get_adapter(7).digest[:12]]
    assert run("adapters", "unpin", 7)[0] == 0
    assert [each["pinned_in"] for each in json.loads(run("adapters", "list", "--json")[1])] == [None]
    assert run("adapters", "delete", 7)[0] == 0
    assert client.list_adapters() == []


def test_a_folder_of_adapters_reports_each_failure_and_goes_on(run, client, adapter_folders, tmp_path):
    for name, folder in zip(("0", "1", "-first", "bad\x1b[2J"), adapter_folders, strict=True):
        shutil.copytree(folder, tmp_path / name)
    (tmp_path / "0" / "adapter_model.safetensors").write_bytes(b"broken")
    status, output, errors = run("adapters", "upload", tmp_path)
    assert (status, output.splitlines()[-1]) == (1, "Uploaded 2 of 4 adapters")
    failures = [line.split(": ")[1] for line in errors.splitlines() if line.startswith("error")]
    assert failures == ["0", r"bad\x1b[2J"]
    assert "\x1b" not in errors
    assert {adapter.name for adapter in client.list_adapters()} == {"", "-first"}
    assert client.get_adapter(1).name == ""
    assert "folder of adapters" in run("adapters", "upload", tmp_path, "--id", 3)[2]


def test_generate_prints_what_the_client_gets(run, client, adapter_folders, monkeypatch):
    client.upload_adapter(adapter_folders[0], lora_task_id=0, name="sql")
    sampling = Sampling(max_tokens=12, temperature=0.5, top_p=0.75, top_k=9, seed=0)
    flags = ["--max-tokens", 12, "--temperature", 0.5, "--top-p", 0.75, "--top-k", 9, "--seed", 0]
    expected = client.generate([{"role": "user", "content": "Hé"}], lora_task_id=0, sampling=sampling)
    assert run("generate", "Hé", "--chat", "--id", "sql", *flags) == (0, expected.text + "\n", "")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Hé".encode(encoding))))
        answer = json.loads(run("generate", "-", "--chat", "--id", 0, "--json", *flags)[1])
        assert answer["token_ids"] == expected.token_ids


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("frobnicate", 2, "frobnicate"),
        ("serve", 2, "MODEL"),
        ("serve model --port 70000", 2, "--port"),
        ("serve model --prot 1", 2, "--prot"),
        ("serve model --adapter folder", 1, "NAME=SOURCE"),
        ("serve model --adapter 7=a --adapter 07=b", 1, "twice"),
        ("adapters pin 1 --tier gpu", 2, "--tier"),
        ("adapters upload /no/such/folder", 1, "/no/such/folder"),
        ("adapters delete 404", 1, "404"),
        ("adapters delete nobody", 1, "nobody"),
        ("generate a --id 404", 1, "404"),
        ("generate a --top-p 7", 1, "top_p"),
        ("generate a --server localhost", 1, "HOST:PORT"),
    ],
)
def test_an_error_is_one_line(run, arguments, status, cause):
    found_status, output, errors = run(*arguments.split())
    assert (found_status, output, errors.count("\n")) == (status, "", 1)
    assert errors.startswith("error: ")
    assert cause in errors


def test_a_port_with_no_server_is_one_line(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        status, _, errors = run("adapters", "list", "--server", address)
    assert (status, errors.count("\n")) == (1, 1)
    assert errors.startswith(f"error: no server answers at {address}")


def test_a_port_in_use_is_an_error_before_the_model_is_looked_at(server):
    variables = os.environ | {"LORA_CACHE_PORT": server.address.split(":")[1], "LORA_CACHE_HTTP_PORT": "0"}
    second = subprocess.run([*COMMAND, "serve", "/no/such/model"], capture_output=True, text=True, env=variables)
    assert (second.returncode, second.stderr.count("\n")) == (1, 1)
    assert f"{server.address} is already in use" in second.stderr


def test_the_port_variable_that_kubernetes_sets_is_not_ours(run, monkeypatch):
    monkeypatch.setenv("LORA_CACHE_PORT", "tcp://127.0.0.1:50051")
    assert "NAME=SOURCE" in run("serve", "model", "--adapter", "folder")[2]


def test_adapters_that_do_not_fit_together_stop_the_start(long_model, adapter_folders):
    flags = [f"--adapter={task_id}={folder}" for task_id, folder in enumerate(adapter_folders)]
    command = [*COMMAND, "serve", long_model, "--port=0", "--host-cache=128KiB", "--device-cache=1MiB", *flags]
    start = subprocess.run([*command, "--http-port=off"], capture_output=True, text=True, timeout=120)
    assert (start.returncode, start.stdout) == (1, "")
    assert start.stderr.splitlines()[-1].endswith("raise --host-cache")
    assert "Traceback" not in start.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_serve_takes_flags_and_variables_and_ends_cleanly(long_model, adapter_folders, ending):
    flags = ["--adapter", f"sql={adapter_folders[0]}", "--adapter", f"1={adapter_folders[1]}", "--host-cache", "3MiB"]
    variables = os.environ | {"LORA_CACHE_DEVICE_CACHE": "64MiB", "LORA_CACHE_HOST_CACHE": "1MiB"}
    variables["LORA_CACHE_GRACE_SECONDS"] = "0"
    with serve_process(long_model, *flags, env=variables) as process, Client(process.address) as client:
        stats = client.stats()
        assert (stats.device.capacity_bytes, stats.host.capacity_bytes) == (64 << 20, 3 << 20)
        assert sorted(adapter.name for adapter in client.list_adapters()) == ["", "sql"]
        assert (client.get_adapter(1).name, client.get_adapter(1).tiers) == ("", (Tier.HOST,))
        next(deltas := client.stream("Hello", lora_task_id=1, sampling=ENDLESS))
        process.send_signal(ending)
        with pytest.raises(UnavailableError):
            list(deltas)
        assert process.wait(30) == 0
        assert "Traceback" not in process.stderr.read()
