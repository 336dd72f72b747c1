"""Fixtures for tests that need a model or a server. They import late, so that other tests do not wait for torch."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(autouse=True, scope="session")
def without_the_users_variables():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LORA_CACHE_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A tiny Llama with so many positions that a request can outlast any test."""
    from tests.support.tiny import make_model

    return make_model(tmp_path_factory.mktemp("long-model"), max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def adapter_folders(long_model, tmp_path_factory):
    """Four rank-8 adapters of `long_model`, equal in size and different in values."""
    from tests.support.tiny import make_adapter

    return [make_adapter(tmp_path_factory.mktemp("adapter"), long_model, seed) for seed in range(4)]


@pytest.fixture(scope="session")
def shared_server(long_model):
    from tests.support.serving import serving

    with serving(long_model) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A roomy server of `long_model`, with no adapters. See `serving` for its fields."""
    from tests.support.serving import left_clean

    with left_clean(shared_server):
        yield shared_server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    """A tiny Llama whose template has tools and thinking."""
    from tests.support.tools import make_tool_model

    return make_tool_model(tmp_path_factory.mktemp("tool-model"))


@pytest.fixture(scope="session")
def other_process():
    """An executor for libraries such as AutoRound. They patch transformers, which is every test's oracle."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor
