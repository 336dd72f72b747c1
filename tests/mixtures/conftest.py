import pytest

from tests.support.tiny import MIXTURE_CONFIGS, make_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {family: make_model(tmp_path_factory.mktemp(family), family) for family in MIXTURE_CONFIGS}
