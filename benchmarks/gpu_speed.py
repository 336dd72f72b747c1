"""SGMV against the GPU's measured bandwidth, and 64 distinct adapters against none, on the shape of Llama-3-8B.

PYTHONPATH=. python benchmarks/gpu_speed.py
"""

import time
from dataclasses import replace
from functools import partial

import torch
from gpu_model import DTYPE, MAX_BATCH_TOKENS, RandomModel, median_seconds, require_gpu

from kv.transfers import Copy, Run, Transfers
from lora_cache import Sampling
from lora_cache.executor.cuda_tiers import CudaTiers
from lora_cache.kernels.triton.expand import expand, expand_heads
from lora_cache.kernels.triton.program import Beside, Launch, capture
from lora_cache.kernels.triton.sgmv import shrink
from lora_cache.sampling.device import sample_on_device
from lora_cache.sampling.state import SamplingState
from tests.support.kernel_cases import LLAMA_3_8B

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 64, 64, 64
GREEDY = SamplingState(Sampling(), (), ())
FULL_SIZE_BYTES = 28 << 30  # on a GPU with less free, half the layers


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source, target = torch.zeros(2, 1 << 30, dtype=torch.uint8, device=device)
    return 10 * 2 * len(source) / median_seconds(lambda: [target.copy_(source) for _ in range(10)])


def report_sgmv(model: RandomModel, kernels, bandwidth: float) -> None:
    launches = [each.side if isinstance(each, Beside) else each for each in kernels.operations]
    sgmv = [each for each in launches if isinstance(each, Launch) and each.kernel in (shrink, expand, expand_heads)]
    print("\nShrink and expand of one decode step, one after another, with the work that expand is fused into:")
    for workload in ("base", "identical", "distinct", "contiguous"):
        batch = model.batch(model.adapters(workload), range(model.requests), PROMPT_TOKENS)
        shape = kernels.stage(kernels.tiler.tile(batch))
        seconds = median_seconds(capture(sgmv, [shape])[shape].replay)
        line = f"  {workload:<11}{seconds * 1e3:7.2f} ms"
        if workload in ("distinct", "contiguous"):
            rate = model.adapter_bytes / seconds
            rows = "scattered" if workload == "distinct" else "contiguous"
            line += f"  {rate / 1e9:6.0f} GB/s of {rows} rank rows, {rate / bandwidth:.0%} of the bandwidth (goal: 70%)"
        print(line)


def step(kernels, batch) -> None:
    sample_on_device(kernels.run(batch), [GREEDY] * len(batch.sampled_rows))


def report_throughput(model: RandomModel, kernels) -> None:
    def generate(adapters) -> None:
        everyone, at_once = range(model.requests), MAX_BATCH_TOKENS // PROMPT_TOKENS
        for first in everyone[::at_once]:
            step(kernels, model.batch(adapters, everyone[first : first + at_once], 0, PROMPT_TOKENS))
        for position in range(PROMPT_TOKENS, PROMPT_TOKENS + OUTPUT_TOKENS - 1):
            step(kernels, model.batch(adapters, everyone, position))

    print(f"\n{model.requests} requests of {PROMPT_TOKENS} + {OUTPUT_TOKENS} tokens: tables, kernels and sampling:")
    rates = {}
    for workload in ("base", "identical", "distinct"):
        seconds = median_seconds(partial(generate, model.adapters(workload)), repeats=3)
        rates[workload] = model.requests * OUTPUT_TOKENS / seconds
        goal = " (goal: 92%)" if workload == "distinct" else ""
        print(f"  {workload:<11}{rates[workload]:7.0f} tokens/s  {rates[workload] / rates['base']:.0%} of base{goal}")


def report_loading(model: RandomModel, kernels, tiers: CudaTiers) -> None:
    """Adapters that the step does not use are loaded over and over, so that a copy is in flight throughout."""
    batch = model.batch(model.adapters("base"), range(model.requests), PROMPT_TOKENS)
    load = Copy(True, [Run(offset, offset, model.row_bytes) for offset in range(0, len(tiers.host), model.row_bytes)])
    quiet = median_seconds(lambda: [step(kernels, batch) for _ in range(5)], repeats=3) / 5
    tiers.start(Transfers([], [load] * 20))
    start, steps = time.perf_counter(), 5
    for _ in range(steps):
        step(kernels, batch)
    loading = (time.perf_counter() - start) / steps
    print(f"\nA decode step takes {quiet * 1e3:.2f} ms, and {loading * 1e3:.2f} ms while adapters load.")


def main() -> None:
    device = require_gpu()
    bandwidth = copy_bandwidth(device)
    print(f"A copy within the GPU reads and writes {bandwidth / 1e9:.0f} GB/s")
    torch.cuda.empty_cache()
    spec = LLAMA_3_8B
    if torch.cuda.mem_get_info()[0] < FULL_SIZE_BYTES:
        spec = replace(spec, layers=spec.layers[:16])
    print(f"The shape of Llama-3-8B with {len(spec.layers)} layers, {DTYPE}, rank 16 on every linear module")
    model = RandomModel(spec, REQUESTS, PROMPT_TOKENS + OUTPUT_TOKENS)
    tiers = CudaTiers(model.size_bytes, model.adapter_bytes // 16, device)
    kernels = model.load(tiers.device)
    report_sgmv(model, kernels, bandwidth)
    report_throughput(model, kernels)
    report_loading(model, kernels, tiers)
    tiers.close()


if __name__ == "__main__":
    main()
