"""The install for clients alone: pip builds deploy/client, and it runs with only its declared dependencies in reach."""

import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from tests.support.paths import ROOT

CLIENT, SERVER = (
    tomllib.loads((ROOT / path / "pyproject.toml").read_text())["project"] for path in ("deploy/client", ".")
)

PROGRAM = """
import asyncio, sys
from lora_cache import AsyncClient, Client, InvalidArgumentError, Sampling

async def ask():
    async with AsyncClient(sys.argv[1]) as client:
        return await client.generate([5, 6], lora_task_id="pirate", sampling=Sampling(max_tokens=3))

with Client(sys.argv[1]) as client:
    client.upload_adapter(sys.argv[2], name="pirate")
    print(asyncio.run(ask()).token_ids)
    for source in sys.argv[3:]:
        try:
            client.upload_adapter(source)
        except InvalidArgumentError as error:
            print(error)
"""


def needed_by(requirements):
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield (installed := distribution(requirement.name))
            yield from needed_by(installed.requires or ())


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a Python that sees the standard library and the install. The dependencies are links, to stay offline."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for folder in ("deploy/client", "kv", "lora_cache", "server"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "build"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site, source / "deploy/client"]
    subprocess.run(install, check=True)
    for each in needed_by(CLIENT["dependencies"]):
        for name in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(each.locate_file(name))

    def run(*arguments):
        command, variables = [sys.executable, "-S", *map(str, arguments)], {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=site, env=variables, capture_output=True, text=True)

    return run


def test_it_has_the_servers_version_and_a_small_part_of_its_dependencies():
    assert (CLIENT["version"], CLIENT["requires-python"]) == (SERVER["version"], SERVER["requires-python"])
    assert set(CLIENT["dependencies"]) < set(SERVER["dependencies"])
    files = {file.locate() for each in needed_by(CLIENT["dependencies"]) for file in each.files}
    assert sum(file.stat().st_size for file in files if file.exists()) < 60e6


def test_the_clients_work_and_name_the_package_that_a_source_needs(python, server, adapter_folders, tmp_path):
    shutil.copy(adapter_folders[0] / "adapter_config.json", tmp_path)
    for name in ("adapter_model.bin", "model.lora_weights.npy"):
        (tmp_path / name).touch()
    sources = tmp_path, tmp_path / "model.lora_weights.npy", "someone/adapter"
    ran = python("-c", PROGRAM, server.address, adapter_folders[0], *sources)
    assert ran.returncode == 0, ran.stderr
    token_ids, *refusals = ran.stdout.splitlines()
    assert token_ids == str(server.engine.generate([5, 6], lora_task_id="pirate").token_ids[:3])
    assert [line.rpartition("pip install ")[2] for line in refusals] == ["torch", "numpy", "huggingface_hub"]


def test_the_commands_that_call_a_server_work(python, server, adapter_folders):
    for command, printed in (
        (("adapters", "upload", adapter_folders[0], "--name", "pirate"), "pirate"),
        (("adapters", "list"), "pirate"),
        (("generate", "Hi", "--id", "pirate", "--max-tokens", 1, "--json"), "token_ids"),
        (("stats",), "device"),
    ):
        ran = python("bin/lora-cache", *command, "--server", server.address)
        assert printed in ran.stdout.lower(), ran.stderr
    assert python("bin/lora-cache", "--version").stdout == f"lora-cache {SERVER['version']}\n"


def test_what_needs_the_server_says_so(python, long_model):
    for arguments in (("-c", "from lora_cache import Engine"), ("bin/lora-cache", "plan", long_model)):
        ran = python(*arguments)
        assert ran.returncode == 1 and "lora-cache-client" in ran.stderr.splitlines()[-1]
