"""These tests run on stand-in GPUs, so they need a pytest process of their own. `make gpu-emulation` gives them one."""

import pytest

from tests.support.emulation.plugin import machine, pytest_sessionfinish  # noqa: F401


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny Llama that shares most compiled kernels with SPECS["plain"]. Its vocabulary allows 16-byte loads."""
    from tests.support.tiny import make_model

    return make_model(tmp_path_factory.mktemp("model"), vocab_size=272, dtype="bfloat16")
