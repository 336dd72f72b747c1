"""A model of random weights on the Triton kernels, with rank-16 adapters and KV laid out by hand."""

import random
import statistics
import sys
import time
from array import array
from collections.abc import Callable

import torch

from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.backends import backend_class
from lora_cache.models.spec import ModelSpec
from lora_cache.step.batch import Batch, build_batch
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits
from lora_cache.step.plan import PlacedAdapter, Span
from tests.support.kernel_cases import plain_layout

RANK = 16
DTYPE = torch.bfloat16
MAX_BATCH_TOKENS = 2048


def require_gpu() -> torch.device:
    if not torch.cuda.is_available():
        sys.exit(f"This needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
    device = torch.device("cuda", 0)
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    return device


def median_seconds(action: Callable[[], object], repeats: int = 30) -> float:
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        action()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


class RandomModel:
    """Room for `requests` adapters and as many sequences of `length` tokens, in the first `size_bytes` of an arena."""

    def __init__(self, spec: ModelSpec, requests: int, length: int) -> None:
        self.spec, self.requests, self.layout = spec, requests, plain_layout(spec, RANK)
        self.limits = BatchLimits(max_batch_size=requests, max_batch_tokens=MAX_BATCH_TOKENS, max_model_len=length)
        self.row_bytes = self.layout.piece_values[0] * DTYPE.itemsize
        self.adapter_bytes = requests * RANK * self.row_bytes
        block_bytes, blocks = BLOCK_TOKENS * spec.kv_values_per_token * DTYPE.itemsize, -(-length // BLOCK_TOKENS)
        self.size_bytes = self.adapter_bytes + requests * blocks * block_bytes
        offsets = array("q", range(self.adapter_bytes, self.size_bytes, block_bytes))
        self._blocks = [offsets[request::requests] for request in range(requests)]

    def load(self, arena: torch.Tensor, **options: object):
        def read(name: str, shape: tuple[int, ...]) -> torch.Tensor:
            values = torch.empty(shape, dtype=DTYPE, device=arena.device)
            return values.normal_(std=0.02) if len(shape) == 2 else values.fill_(1)

        arena.view(DTYPE).normal_(std=0.02)
        kernels = backend_class("triton")(self.spec, DTYPE, self.limits, arena, **options)
        kernels.prepare(Decoder(kernels, read).forward)
        return kernels

    def adapters(self, workload: str) -> list[PlacedAdapter | None]:
        """One for each request: "base", "identical", "distinct" (rank rows scattered) or "contiguous"."""
        rows = array("q", range(0, self.adapter_bytes, self.row_bytes))
        if workload != "contiguous":
            random.Random(0).shuffle(rows)
        placed = [PlacedAdapter(self.layout, rows[first : first + RANK]) for first in range(0, len(rows), RANK)]
        return {"base": [None] * self.requests, "identical": placed[:1] * self.requests}.get(workload, placed)

    def batch(self, adapters: list[PlacedAdapter | None], requests: range, position: int, tokens: int = 1) -> Batch:
        token_ids = [index % self.spec.vocab_size for index in range(position, position + tokens)]
        return build_batch(
            [Span(each, token_ids, position, self._blocks[each], adapters[each], True) for each in requests]
        )
