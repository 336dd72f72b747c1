"""Switches the interpreter on, where it is needed, before any test imports a kernel."""

import pytest

import tests.support.triton_rig  # noqa: F401
from tests.kernels.triton.compilations import Compilations


@pytest.fixture(scope="session")
def compiled():
    with Compilations() as compilations:
        return compilations.kernels_by_case()
