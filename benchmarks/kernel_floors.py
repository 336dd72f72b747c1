"""Each CPU kernel's time against its floor: the longer of its arithmetic and its reading, at the machine's peak.

The weights are random, in the model's shapes. A kernel's phases are run alone, over all the layers, so that it reads as
much memory as it does in a step. Each figure is the best of several runs, as is the peak.
"""

import argparse
import time
from array import array
from typing import NamedTuple

import numpy as np
import torch
from hardware import measure_hardware
from servers import DEFAULT_MODEL

from lora_cache.adapters.layout import LoraShape, lay_out
from lora_cache.device import allocate_ram
from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.cpu import records
from lora_cache.kernels.cpu.backend import CpuKernels
from lora_cache.models.checkpoint import read_spec
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits
from lora_cache.step.plan import PlacedAdapter, Span

DTYPE, RANK = torch.bfloat16, 16
LIMITS = BatchLimits(max_batch_size=32, max_batch_tokens=512, max_model_len=4096)


class Step(NamedTuple):
    requests: int
    adapters: int
    context: int
    tokens: int


STEPS = {
    "decode-single": Step(1, 1, 96, 1),
    "decode-base": Step(32, 0, 96, 1),
    "decode-identical": Step(32, 1, 96, 1),
    "decode-distinct": Step(32, 32, 96, 1),
    "decode-long": Step(1, 0, 2048, 1),
    "prefill-base": Step(8, 0, 0, 64),
    "prefill-distinct": Step(8, 8, 0, 64),
    "prefill-long": Step(1, 0, 1536, 512),
}


class Bench:
    def __init__(self, model):
        self.spec = spec = read_spec(model)
        self.layout = lay_out(spec, {module.path: LoraShape(RANK, 2.0) for module in spec.targets[1:-1]})
        self.kv_start = 32 * sum(self.layout.piece_values) * DTYPE.itemsize
        arena = allocate_ram(self.kv_start + 4096 * spec.kv_values_per_token * DTYPE.itemsize)
        noise = (0.02 * torch.randn(1 << 20)).to(DTYPE)
        for part in arena.view(DTYPE).split(len(noise)):
            part.copy_(noise[: len(part)])
        self.kernels = CpuKernels(spec, DTYPE, LIMITS, arena)

        def read(_, shape):
            count = int(np.prod(shape))
            return noise.repeat(-(-count // len(noise)))[:count].view(shape) + (len(shape) == 1)

        self.kernels.prepare(Decoder(self.kernels, read).forward)
        self.phases = self.kernels._phases

    def batch(self, step):
        row_bytes = self.layout.piece_values[0] * DTYPE.itemsize
        block_bytes = BLOCK_TOKENS * self.spec.kv_values_per_token * DTYPE.itemsize
        blocks = -(-(step.context + step.tokens) // BLOCK_TOKENS)
        adapters = [
            PlacedAdapter(self.layout, array("q", [(index * RANK + j) * row_bytes for j in range(RANK)]))
            for index in range(step.adapters)
        ] or [None]
        spans = []
        for index in range(step.requests):
            offsets = array("q", [self.kv_start + (index * blocks + block) * block_bytes for block in range(blocks)])
            tokens = list(range(index, index + step.tokens))
            spans.append(Span(index, tokens, step.context, offsets, adapters[index % len(adapters)], True))
        return build_batch(spans)

    def seconds(self, batch, chosen, runs):
        self.kernels._phases = self.phases[chosen]
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            self.kernels.run(batch)
            times.append(time.perf_counter() - start)
        return min(times)

    def work(self, step):
        """Each kernel's phases, multiply-adds and values read."""
        spec, kinds = self.spec, self.phases["kind"]
        products = self.phases[kinds == records.PRODUCT]
        sizes = products["linear"]["inputs"] * products["linear"]["outputs"]
        rows = np.where(products["is_output"], step.requests, step.requests * step.tokens)
        lora = sum(self.layout.piece_values)
        linear = (sizes * rows).sum() + bool(step.adapters) * step.requests * step.tokens * lora
        linear_reads = sizes.sum() + step.adapters * lora
        pairs = step.requests * sum(range(step.context + 1, step.context + step.tokens + 1))
        attention = pairs * 2 * len(spec.layers) * spec.query_heads * spec.head_size
        attention_reads = step.requests * step.context * spec.kv_values_per_token
        return {
            "whole step": (kinds >= 0, linear + attention, linear_reads + attention_reads),
            "matmul and SGMV": (kinds == records.PRODUCT, linear, linear_reads),
            "attention": (kinds == records.ATTEND, attention, attention_reads),
            "epilogues": ((kinds != records.PRODUCT) & (kinds != records.ATTEND), 0, 0),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=list(STEPS), help=f"of {', '.join(STEPS)}")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()
    machine, bench = measure_hardware(), Bench(options.model)
    print(f"{machine.cores} cores: {machine.flops / 1e9:.0f} GFLOP/s, {machine.bytes_per_second / 1e9:.1f} GB/s")
    print(f"{'step':18}{'kernel':17}{'ms':>8}{'floor':>8}{'share':>7}")
    for name in options.steps:
        step = STEPS[name]
        batch, runs = bench.batch(step), options.runs if step.tokens == 1 else -(-options.runs // 5)
        for kernel, (chosen, multiply_adds, reads) in bench.work(step).items():
            seconds = bench.seconds(batch, chosen, runs)
            floor = max(2 * multiply_adds / machine.flops, reads * DTYPE.itemsize / machine.bytes_per_second)
            against = f"{floor * 1e3:8.2f}{floor / seconds:7.0%}" if floor else ""
            print(f"{name:18}{kernel:17}{seconds * 1e3:8.2f}{against}", flush=True)


if __name__ == "__main__":
    main()
