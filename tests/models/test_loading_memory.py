import subprocess
import sys

import pytest

from tests.support.serving import REAL_MODEL

MEASURE_PEAK = """
import re, sys, torch
from lora_cache.kernels.cpu.backend import CpuKernels
from lora_cache.step.limits import BatchLimits
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.executor.decoder import Decoder

def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

checkpoint = Checkpoint(sys.argv[1])
limits = BatchLimits(max_batch_size=1, max_batch_tokens=16, max_model_len=16)
kernels = CpuKernels(checkpoint.spec, torch.bfloat16, limits, torch.empty(0, dtype=torch.uint8))
with checkpoint.reader(torch.bfloat16) as read:
    before = peak_bytes()
    decoder = Decoder(kernels, read)
print((peak_bytes() - before) / (2 * checkpoint.spec.weight_values))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_leaves_no_copies_of_the_weights_in_the_heap():
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, REAL_MODEL])) < 1.2
