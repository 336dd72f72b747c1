"""The host's time to sample 256 rows of Llama-3-8B's vocabulary on a GPU, with top-p and all three penalties.

PYTHONPATH=. python benchmarks/sampler_host_time.py

It needs no GPU. Triton's own launcher runs against the emulation's driver, which here runs no kernel, and the tensors
are in RAM. So the figures leave out the time of CUDA's own calls: three launches, and three events.
"""

import argparse
import ctypes
import random
import statistics
import time
from functools import partial
from types import SimpleNamespace

import torch
from gpu_model import LLAMA_3_8B, PENALISED, sampling_states

from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.sampler import DeviceSampler
from tests.support.emulation import driver

ROWS, WIDTH = 256, LLAMA_3_8B["vocab_size"]
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def stand_in_for_a_gpu() -> None:
    """Makes every tensor take the CUDA path, at the cost of an ordinary tensor."""
    event, empty = SimpleNamespace(query=lambda: True, synchronize=lambda: None), torch.empty
    torch.Tensor.is_cuda, torch.Tensor.pin_memory = True, torch.Tensor.clone
    torch.empty = lambda *shape, pin_memory=False, **options: (torch.zeros if pin_memory else empty)(*shape, **options)
    torch.cuda.current_stream = partial(SimpleNamespace, record_event=lambda: event)
    torch.cuda.current_device, torch.cuda.get_device_capability = lambda: 0, lambda device: (9, 0)
    # Torch keeps a GPU's freed memory for the next tensor. These make malloc do so too, and not unmap it every step.
    for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 1 << 30)):
        ctypes.CDLL(None).mallopt(option, value)
    driver.install()
    driver._queue_launch = lambda *arguments: None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    stand_in_for_a_gpu()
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
