"""What the interpreter cannot show: real sizes, races, graphs, waits and memory."""

from dataclasses import replace

import pytest
import torch

from lora_cache import Sampling
from lora_cache.executor.decoder import Decoder
from lora_cache.sampling.device import queue_choices
from lora_cache.sampling.state import SamplingState
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BatchLimits
from tests.support.kernel_cases import (
    LLAMA_3_8B,
    QWEN_2_5_0_5B,
    RandomAdapter,
    Request,
    Workload,
    plain_layout,
    varied_layout,
)
from tests.support.triton_rig import TritonKernels, triton_rig

LIMITS = BatchLimits(max_batch_size=32, max_batch_tokens=700, max_model_len=2048)
MODELS = {"llama-3-8b": (LLAMA_3_8B, torch.bfloat16), "qwen2.5-0.5b": (QWEN_2_5_0_5B, torch.float16)}


def real_rig(model, graphs):
    spec, dtype = MODELS[model]
    spec = replace(spec, layers=spec.layers[:2])
    return triton_rig(spec, dtype, LIMITS, graphs=graphs, arena_bytes=1 << 30)


def mixed_requests(spec):
    """Steps too long for a graph, steps with prompts in a graph, and decode with a context long enough to split."""
    adapters = [RandomAdapter(plain_layout(spec, rank)) for rank in (1, 8, 16, 16, 33, 64, 512)]
    adapters += [None, RandomAdapter(varied_layout(spec, (4, 16)))]
    shared = [Request(adapters[2], 3, decode_steps=2)] * 10
    return [Request(adapters[1], 1500, decode_steps=4), *shared, *(Request(each, 9, 3) for each in adapters)]


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
@pytest.mark.parametrize("model", MODELS)
def test_equal_to_the_reference_and_the_same_every_time(model, graphs):
    rig = real_rig(model, graphs)
    for batch in rig.place(mixed_requests(rig.spec)):
        logits = rig.kernels.run(batch).clone()
        rig.compare(logits, batch)
        for _ in range(10):
            assert torch.equal(rig.kernels.run(batch), logits)


def test_a_step_never_waits_and_stays_within_the_workspace(gpu):
    spec, dtype = MODELS["qwen2.5-0.5b"]
    limits = replace(LIMITS, max_batch_size=256, max_batch_tokens=2048)
    workload = Workload(spec, dtype, [Request(RandomAdapter(plain_layout(spec, 8)), 600), Request(None, 2)], limits)
    arena = torch.zeros(workload.end_byte, dtype=torch.uint8, device=gpu)
    every_setting = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.2, top_logprobs=5, logit_bias={1: 1.0})
    states = [SamplingState(every_setting, range(2048), ()) for _ in range(limits.max_batch_size)]
    logits = torch.randn(len(states), spec.vocab_size, device=gpu)
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info()

    kernels = TritonKernels(spec, dtype, limits, arena)
    kernels.prepare(Decoder(kernels, lambda name, shape: torch.zeros(shape, dtype=dtype)).forward)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in workload.steps:
            kernels.run(build_batch(step))
        for rows in range(4, len(states) + 1, 4):  # as a batch grows, no freed block is large enough to reuse
            queue_choices(logits[:rows], states[:rows])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    taken_bytes = free_bytes - torch.cuda.mem_get_info()[0]
    assert taken_bytes <= spec.weight_values * dtype.itemsize + TritonKernels.workspace_bytes(spec, dtype, limits)
