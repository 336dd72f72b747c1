"""`CudaTiers` against `RamTiers`, and its promises about streams, contexts and memory."""

import subprocess
import sys
import time

import pytest
import torch

from kv.transfers import Copy, Run, Transfers
from lora_cache import InvalidArgumentError
from lora_cache.executor.cuda_tiers import CudaTiers
from lora_cache.executor.tiers import RamTiers
from tests.support.paths import ROOT

SIZE = (48 << 20) + 6  # no whole number of pages
BUSY_CYCLES = 10**9  # over a third of a second on any GPU


def wait_for(tiers, copies):
    finished = []
    while len(finished) < len(copies):
        finished += tiers.finished_copies()
        time.sleep(0.001)
    assert set(finished) == set(copies)


def test_the_same_bytes_as_in_ram(gpu):
    noise = torch.randint(256, (2, SIZE), dtype=torch.uint8)
    moves = [Run(0, 4096, 40 << 20), Run(8192, 2, 1 << 20), Run(100, 44 << 20, 4096)]
    copies = [Copy(False, [Run(4096, 0, 1 << 20)]), Copy(True, [Run(SIZE - 10, 30 << 20, 10), Run(2 << 20, 6, 64)])]
    both = CudaTiers(SIZE, SIZE, gpu), RamTiers(SIZE, SIZE)
    for tiers in both:
        tiers.device.copy_(noise[0])
        tiers.host.copy_(noise[1])
        tiers.start(Transfers(moves, copies))
        wait_for(tiers, copies)
    assert both[0].host.is_pinned()
    assert torch.equal(both[0].device.cpu(), both[1].device)
    assert torch.equal(both[0].host, both[1].host)
    both[0].close()


def test_a_copy_waits_for_earlier_steps_and_the_host_waits_for_nothing(gpu):
    tiers, copy = CudaTiers(SIZE, SIZE, gpu), Copy(False, [Run(0, 0, SIZE)])
    tiers.device.fill_(1)  # loading a kernel may wait, so load both now
    torch.cuda._sleep(1)
    torch.cuda._sleep(BUSY_CYCLES)
    tiers.device.fill_(7)
    tiers.start(Transfers([], [copy]))
    assert tiers.finished_copies() == []
    wait_for(tiers, [copy])
    assert (tiers.host == 7).all()


def test_running_out_of_memory_gives_figures(gpu):
    with pytest.raises(InvalidArgumentError, match=r"cuda:0 has no room for the device tier \(.*iB\): .* is free"):
        CudaTiers(2 * torch.cuda.get_device_properties(gpu).total_memory, 4096, gpu)


ON_THE_SECOND_GPU = """
from concurrent.futures import ThreadPoolExecutor

import torch

from kv.transfers import Copy, Run, Transfers
from lora_cache import Sampling
from lora_cache.executor.cuda_tiers import CudaTiers
from lora_cache.kernels.triton.sampler import DeviceSampler
from lora_cache.sampling.state import SamplingState
from lora_cache.step.batch import build_batch
from lora_cache.executor.decoder import Decoder
from tests.support.kernel_cases import LIMITS, SPECS, Request, Workload, random_weights
from tests.support.triton_rig import TritonKernels

spec, dtype = SPECS["plain"], torch.float32
tiers = CudaTiers(1 << 20, 1 << 20, torch.device("cuda", 1))
kernels = TritonKernels(spec, dtype, LIMITS, tiers.device)
kernels.prepare(Decoder(kernels, random_weights(spec, dtype)).forward)
sampler = DeviceSampler(tiers.device.device, 1, spec.vocab_size)

def serve():
    for step in Workload(spec, dtype, [Request(None, 3)]).steps:
        tiers.start(Transfers([Run(1 << 19, 3 << 18, 64)], [Copy(False, [Run(0, 0, 64)])]))
        tiers.finished_copies()
        sampler(kernels.run(build_batch(step)), [SamplingState(Sampling(temperature=1), [], [])]).wait()
    kernels.close()
    tiers.close()

ThreadPoolExecutor().submit(serve).result()
assert not torch._C._cuda_hasPrimaryContext(0)
"""


def test_only_the_given_gpu_gets_a_context():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    subprocess.run([sys.executable, "-c", ON_THE_SECOND_GPU], cwd=ROOT, check=True)
