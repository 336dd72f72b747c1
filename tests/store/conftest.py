from functools import partial

import pytest

from tests.store.rig import open_engine, outputs_of
from tests.support.tiny import make_adapter, make_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("store-model"), max_position_embeddings=20_000, num_hidden_layers=1)


@pytest.fixture(scope="session")
def adapters(model, tmp_path_factory):
    """Four of one size."""
    return [make_adapter(tmp_path_factory.mktemp("store-adapter"), model, seed) for seed in range(4)]


@pytest.fixture(scope="session")
def outputs(model, adapters):
    return outputs_of(model, adapters)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(model, folder):
    """Opens an engine on the test's store."""
    return partial(open_engine, model, folder)
