"""These tests need a GPU. `make gpu-check` runs them."""

import gc

import pytest
import torch

import tests.support.triton_rig  # noqa: F401


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    gc.collect()
    torch.cuda.empty_cache()
    return torch.device("cuda", 0)
