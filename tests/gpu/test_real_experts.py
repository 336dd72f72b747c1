"""Mixtures of experts at real sizes, where programs really run at once."""

from functools import partial

import pytest
import torch

from lora_cache.step.limits import BatchLimits
from tests.support.expert_choices import following_choices, noting_choices
from tests.support.kernel_cases import Rig, expert_requests, make_spec, with_packed_experts
from tests.support.triton_rig import DEVICE, TritonKernels

LIMITS = BatchLimits(max_batch_size=32, max_batch_tokens=1024, max_model_len=2048)
# These have the experts of Qwen3-30B-A3B and of granite-3.1-1b-a400m, and small vocabularies.
QWEN = make_spec(
    hidden=2048, heads=32, kv_heads=4, head_size=128, mlp=768, vocab=4096,
    mixtures=({"count": 128, "active": 8, "renormalised": True}, None),
)  # fmt: skip
GRANITE = make_spec(
    hidden=1024, heads=16, kv_heads=8, head_size=64, mlp=512, vocab=4096, residual_multiplier=0.22,
    mixtures=({"count": 32, "active": 8, "renormalised": True},),
)  # fmt: skip
MODELS = {
    "qwen3-30b-a3b": (QWEN, torch.bfloat16),
    "granite-1b": (GRANITE, torch.float16),
    "granite-1b-int4": (with_packed_experts(GRANITE, "int4"), torch.bfloat16),
    "granite-1b-gathered": (with_packed_experts(GRANITE, "int4-gathered"), torch.float16),
}


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
@pytest.mark.parametrize("model", MODELS)
def test_equal_to_the_reference_and_the_same_every_time(model, graphs):
    """A full step, a short one and decode steps take the three sizes of block."""
    spec, dtype = MODELS[model]
    backend = partial(noting_choices(TritonKernels), graphs=graphs)
    rig = following_choices(Rig(backend, spec, dtype, LIMITS, device=DEVICE, arena_bytes=1 << 29))
    first, *others = expert_requests(spec)
    short_step = 3 * len(spec.mixtures[0].experts)
    for batch in rig.place([first._replace(prompt_tokens=LIMITS.max_batch_tokens + short_step), *others]):
        logits = rig.kernels.run(batch).clone()
        rig.compare(logits, batch)
        for _ in range(10):
            assert torch.equal(rig.kernels.run(batch), logits)
