"""Imports point one way, server -> lora_cache -> kv, and what should start at once imports nothing heavy."""

import ast
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

FORBIDDEN = {
    "kv": {"lora_cache", "server", "tests", "torch", "grpc", "time"},
    "lora_cache": {"server", "tests", "ray"},
    "server": {"kv", "tests"},
    "benchmarks": {"scripts", "tests"},
    "scripts": {"benchmarks", "tests"},
    "deploy": {"benchmarks", "scripts", "tests"},
    "tests": {"benchmarks", "scripts"},
}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def loaded_packages(code):
    code += "\nimport sys; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return {name.partition(".")[0] for name in output.splitlines()[-1].split()}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_one_way(package):
    imports = {(path, name) for path in (ROOT / package).rglob("*.py") for name in imported_packages(path)}
    assert imports
    assert {(path, name) for path, name in imports if name in FORBIDDEN[package]} == set()


def test_the_clients_import_no_torch_even_to_upload():
    loaded = loaded_packages(
        "from lora_cache import AsyncClient, Client\n"
        "from lora_cache.client.common import open_upload\n"
        "with open_upload('server/demo_adapters/json', 1, '', False, '') as messages: assert len(list(messages)) == 2"
    )
    assert "grpc" in loaded
    assert not loaded & {"torch", "transformers", "numba", "server"}


def test_a_single_server_imports_no_ray(long_model):
    """With every route loaded, and a request answered."""
    loaded = loaded_packages(
        "import server.cli, server.http.app\n"
        "from tests.support.serving import exactly, serving\n"
        f"with serving({str(long_model)!r}, kernels='reference') as server:\n"
        "    assert server.client.generate('Hi', sampling=exactly(1)).token_ids"
    )
    assert "torch" in loaded
    assert not loaded & {"ray", "aiohttp"}


def test_a_plain_engine_needs_no_package_for_grammars_or_sources(tool_model):
    """A machine that is set up for deep learning lacks them. None in `sys.modules` makes an import fail."""
    loaded = loaded_packages(
        "import sys; sys.modules.update(llguidance=None, cachetools=None)\n"
        "from lora_cache import Engine, Sampling\n"
        f"with Engine({str(tool_model)!r}, kernels='reference', device_cache='8MiB', host_cache='8MiB') as engine:\n"
        "    for prompt in 'Hi', [{'role': 'user', 'content': 'Hi'}]:\n"
        "        assert engine.generate(prompt, sampling=Sampling(max_tokens=2)).token_ids"
    )
    assert "torch" in loaded


def test_help_imports_nothing_heavy():
    loaded = loaded_packages("from server.cli import main; assert main(['serve', '--help']) == 0")
    assert "typer" in loaded
    assert not loaded & {"torch", "transformers", "numba", "numpy", "grpc", "huggingface_hub"}
