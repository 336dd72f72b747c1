"""What the GPU benchmarks share: a model's shape, random weights, and steps on adapters and KV laid out by hand."""

import random
import statistics
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import triton

from lora_cache import Sampling
from lora_cache.adapters.layout import LoraShape, lay_out
from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.triton.backend import TritonKernels
from lora_cache.kernels.triton.expert_lora import expand_experts, find_runs, shrink_experts
from lora_cache.kernels.triton.experts import activate, combine, multiply_experts
from lora_cache.kernels.triton.launch_table import LaunchSettings
from lora_cache.kernels.triton.program import Beside, Operation, capture
from lora_cache.kernels.triton.routing import choose_experts, group_pairs, route
from lora_cache.models.families import spec_from_config
from lora_cache.models.formats import rounding_for, with_rounding
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.spec import ModelSpec, Module
from lora_cache.sampling.state import SamplingState
from lora_cache.step.batch import Batch, build_batch
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits
from lora_cache.step.plan import PlacedAdapter, Span

RANK = 16
DTYPE = torch.bfloat16
LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 65536,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
QWEN_3_30B_A3B = LLAMA_3_8B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
MIXTURE = (
    route,
    choose_experts,
    group_pairs,
    multiply_experts,
    activate,
    combine,
    find_runs,
    shrink_experts,
    expand_experts,
)

PENALISED = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5)


def require_gpu() -> torch.device:
    if not torch.cuda.is_available():
        sys.exit(f"This needs an NVIDIA GPU, and torch {torch.__version__} sees none.")
    print(f"{torch.cuda.get_device_properties(0).name}, torch {torch.__version__}, Triton {triton.__version__}")
    return torch.device("cuda", 0)


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    """Times rounds of `repeats` calls, so that the wait at the end of a round counts for little."""
    action()
    times = []
    for _ in range(min(repeats, 5)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


def random_tensor(device: torch.device, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Stands in for a checkpoint's tensor. The values are random because a GPU multiplies zeros faster."""
    values = torch.empty(shape, dtype=DTYPE, device=device)
    return values.normal_(std=0.02) if len(shape) == 2 else values.fill_(1)


def random_packed(spec: ModelSpec, module: Module) -> PackedMatrix:
    """Stands in for a matrix that --quantize has packed."""
    packing, rows = module.packing, module.inputs if module is spec.embedding else module.outputs
    words = torch.empty(rows, packing.columns * packing.bits // 32, dtype=torch.int32).random_(-(2**31), 2**31)
    scales = torch.full((rows, packing.groups), 0.001, dtype=getattr(torch, packing.scale_dtype))
    return PackedMatrix(packing, words.view(torch.uint8), scales)


def with_mixtures(config: dict, count: int) -> dict:
    """A model's last layer works only on the output rows, so a dense one follows the mixtures that are timed."""
    return config | {"num_hidden_layers": count + 1, "mlp_only_layers": [count], "vocab_size": 128}


def layer_products(kernels: TritonKernels) -> list[Operation]:
    """The operations that multiply by the layers' base weights. They are found by the shrink beside each."""
    return [each.main for each in kernels.operations if isinstance(each, Beside)][:-1]


def graph_seconds(kernels: TritonKernels, operations: Sequence[Operation], batch: Batch, repeats: int) -> float:
    """The time of some of a step's operations, replayed as a CUDA graph of their own."""
    shape = kernels.stage(kernels.tiler.tile(batch))
    return median_seconds(capture(operations, [shape])[shape].replay, repeats)


def sampling_states(rows: int, sampling: Sampling) -> list[SamplingState]:
    """The states of requests that each have a random prompt of 1,000 tokens."""
    return [SamplingState(sampling, random.choices(range(LLAMA_3_8B["vocab_size"]), k=1000), ()) for _ in range(rows)]


class RandomModel:
    """A model with an arena that holds `requests` adapters and as many sequences of `length` tokens."""

    def __init__(
        self,
        config: dict,
        device: torch.device,
        requests: int,
        length: int,
        step_tokens: int,
        quantize: str | None = None,
        int8_kv: bool = False,
    ) -> None:
        spec = with_rounding(spec_from_config(config), rounding_for(quantize), "the model")
        self.spec = spec = replace(spec, int8_kv=int8_kv)
        self.requests = requests
        self.limits = BatchLimits(
            max_batch_size=requests, max_batch_tokens=step_tokens, max_model_len=spec.max_positions
        )
        self._layout = lay_out(spec, {module.path: LoraShape(RANK, 2.0) for module in spec.layer_modules})
        self._row_bytes = self._layout.piece_values[0] * DTYPE.itemsize
        self.adapter_bytes = requests * RANK * self._row_bytes
        block_bytes, blocks = BLOCK_TOKENS * spec.kv_bytes_per_token(DTYPE.itemsize), -(-length // BLOCK_TOKENS)
        size_bytes = self.adapter_bytes + requests * blocks * block_bytes
        self._blocks = _shuffled(range(self.adapter_bytes, size_bytes, block_bytes))
        self._arena = random_tensor(device, "arena", (1, size_bytes // DTYPE.itemsize))[0].view(torch.uint8)

    def record(self, settings: LaunchSettings | None = None) -> TritonKernels:
        """Kernels whose operations are recorded, but not yet compiled or captured."""
        kernels = TritonKernels(self.spec, DTYPE, self.limits, self._arena, settings=settings, graphs=False)
        read = partial(random_tensor, self._arena.device)
        kernels.record(Decoder(kernels, read, partial(random_packed, self.spec)).forward)
        kernels.final_states().normal_()  # A mixture that is timed alone routes these, and zeros would all go one way.
        return kernels

    def batch(self, requests: int, adapters: int, position: int, tokens: int = 1) -> Batch:
        """A step in which requests take turns at the adapters. Rank rows and KV blocks are scattered."""
        rows = _shuffled(range(0, self.adapter_bytes, self._row_bytes))
        placed = [PlacedAdapter(self._layout, rows[each * RANK :][:RANK]) for each in range(adapters)] or [None]
        token_ids = [index % self.spec.vocab_size for index in range(position, position + tokens)]
        blocks = -(-(position + tokens) // BLOCK_TOKENS)
        return build_batch(
            [
                Span(each, token_ids, position, self._blocks[each::requests][:blocks], placed[each % len(placed)], True)
                for each in range(requests)
            ]
        )


def _shuffled(offsets: range) -> array:
    return array("q", random.Random(0).sample(offsets, len(offsets)))
