"""The workspace against the driver's own count of memory. Nothing else may use the GPU meanwhile."""

import subprocess
import sys

import torch

from lora_cache import Sampling
from lora_cache.executor.decoder import Decoder
from lora_cache.sampling.state import SamplingState
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BatchLimits
from tests.support.kernel_cases import QWEN_2_5_0_5B, RandomAdapter, Request, Workload, plain_layout
from tests.support.paths import ROOT
from tests.support.triton_rig import TritonKernels, device_sampler


def test_a_step_never_waits_and_stays_within_the_workspace():
    """It takes a new process, because kernels that another test has loaded would not be counted."""
    subprocess.run([sys.executable, "-m", "tests.gpu.test_workspace"], cwd=ROOT, check=True)


def serve_and_count():
    spec, dtype = QWEN_2_5_0_5B, torch.float16
    limits = BatchLimits(max_batch_size=256, max_batch_tokens=2048, max_model_len=2048)
    workload = Workload(spec, dtype, [Request(RandomAdapter(plain_layout(spec, 8)), 600), Request(None, 2)], limits)
    every_setting = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.2, top_logprobs=5, logit_bias={1: 1.0})
    states = [SamplingState(every_setting, range(2048), ()) for _ in range(limits.max_batch_size)]
    # These two are copied from the host, so that no kernel has been loaded when the count starts.
    arena = torch.zeros(workload.end_byte, dtype=torch.uint8).cuda()
    logits = torch.randn(len(states), spec.vocab_size).cuda()
    free_bytes, _ = torch.cuda.mem_get_info()

    kernels = TritonKernels(spec, dtype, limits, arena)
    sampler = device_sampler(len(states), spec.vocab_size)
    kernels.prepare(Decoder(kernels, lambda name, shape: torch.zeros(shape, dtype=dtype)).forward)
    torch.cuda.set_sync_debug_mode("error")
    for step in workload.steps:
        kernels.run(build_batch(step))
    for rows in range(4, len(states) + 1, 4):  # as a batch grows, no freed block is large enough to reuse
        sampler(logits[:rows], states[:rows])
    torch.cuda.set_sync_debug_mode("default")
    taken_bytes = free_bytes - torch.cuda.mem_get_info()[0] - spec.weight_values * dtype.itemsize
    allowed_bytes = TritonKernels.workspace_bytes(spec, dtype, limits)
    print(f"{taken_bytes >> 20} MiB taken of a workspace of {allowed_bytes >> 20} MiB")
    assert taken_bytes <= allowed_bytes


if __name__ == "__main__":
    serve_and_count()
