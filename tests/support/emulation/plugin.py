"""A pytest plugin that gives its process the stand-in GPUs. Load it before anything imports the Triton kernels."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.emulation import driver, nccl, streams, torch_cuda
from tests.support.emulation.gpus import GPUS

sys.modules["bitsandbytes"] = None  # PEFT imports it if it is installed, and on a GPU it needs a CUDA build of torch
torch_cuda.install()
nccl.install()
driver.install()


@pytest.fixture(autouse=True)
def machine():
    """Starts each test from the seed, and fails it for a fault that the product swallowed or never waited for."""
    streams.machine.reset(int(os.environ.get("EMULATION_SEED", "0")))
    yield streams.machine
    for gpu in range(len(GPUS)):
        streams.synchronize(gpu)


def pytest_sessionfinish():
    """Under coverage, notes beside its data which kernels ran on the H100."""
    if data_file := os.environ.get("COVERAGE_FILE"):
        names = [name for name, major in driver.launched if major == GPUS[0].major]
        Path(data_file).with_name(f"kernels.{os.getpid()}").write_text("\n".join(names))
