"""The host's time to sample 256 rows of Llama-3-8B's vocabulary on a GPU, with top-p and all three penalties.

python -m tests.support.emulation.idle_gpu benchmarks/sampler_host_time.py

Triton's own launcher then runs against the emulation's driver, which here runs no kernel, and the tensors are in RAM.
So the figures leave out the time of CUDA's own calls: three launches, and three events.
"""

import argparse
import random
import statistics
import time

import torch
from gpu_model import LLAMA_3_8B, PENALISED, sampling_states

from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.sampler import DeviceSampler

ROWS, WIDTH = 256, LLAMA_3_8B["vocab_size"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    if not torch.empty(0).is_cuda:
        parser.error("run it under tests.support.emulation.idle_gpu, as --help shows")
    sampler = DeviceSampler(torch.device("cpu"), ROWS, WIDTH, launch_settings((9, 0)))
    logits, states, times = torch.empty(ROWS, WIDTH), sampling_states(ROWS, PENALISED), []
    for _ in range(1 + steps):
        start = time.perf_counter()
        choices = sampler(logits, states)
        queued = time.perf_counter()
        choices.wait()
        times.append((queued - start, time.perf_counter() - start))
        for state in states:
            state.record(random.randrange(WIDTH))
    queuing, whole = (1e3 * statistics.median(each) for each in zip(*times[1:], strict=True))
    print(f"A step takes {whole:.2f} ms: {queuing:.2f} to queue its work, and the rest to read its choices.")
    print(f"The first step, which also sends {ROWS} prompts, takes {1e3 * times[0][1]:.1f} ms.")


if __name__ == "__main__":
    main()
