"""What the interpreter cannot show: real sizes, races and graphs."""

from dataclasses import replace

import pytest
import torch

from lora_cache.step.limits import BatchLimits
from tests.support.kernel_cases import (
    LLAMA_3_8B,
    QWEN_2_5_0_5B,
    RandomAdapter,
    Request,
    plain_layout,
    varied_layout,
)
from tests.support.packed import packed_spec
from tests.support.triton_rig import triton_rig

LIMITS = BatchLimits(max_batch_size=32, max_batch_tokens=700, max_model_len=2048)
MODELS = {"llama-3-8b": (LLAMA_3_8B, torch.bfloat16), "qwen2.5-0.5b": (QWEN_2_5_0_5B, torch.float16)}
MODELS |= {
    "llama-3-8b-int4": (packed_spec(LLAMA_3_8B, "int4"), torch.bfloat16),
    "qwen2.5-0.5b-gathered": (packed_spec(QWEN_2_5_0_5B, "int4-gathered"), torch.float16),
    "qwen2.5-0.5b-int8-kv": (replace(QWEN_2_5_0_5B, int8_kv=True), torch.bfloat16),
}


def real_rig(model, graphs):
    spec, dtype = MODELS[model]
    spec = replace(spec, layers=spec.layers[:2])
    return triton_rig(spec, dtype, LIMITS, graphs=graphs, arena_bytes=1 << 30)


def mixed_requests(spec):
    """Full steps, short steps with prompts, and decode with a context long enough to split."""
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


@pytest.mark.parametrize("tokens", [3, 40])
def test_a_few_tokens_after_a_long_context_are_one_replay_and_equal_the_reference(tokens, monkeypatch):
    rig = real_rig("llama-3-8b", graphs=True)
    monkeypatch.setattr("lora_cache.kernels.triton.backend.run_eagerly", None)
    rig.check([Request(RandomAdapter(plain_layout(rig.spec, 16)), 2 * LIMITS.max_batch_tokens + tokens, 1)])
