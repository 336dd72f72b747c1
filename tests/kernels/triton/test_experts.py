"""Mixtures of experts on the Triton kernels, against the reference."""

from dataclasses import replace

import pytest
import torch

from lora_cache.executor.decoder import Decoder
from lora_cache.step.batch import build_batch
from tests.support.kernel_cases import (
    LIMITS,
    MIXTURE_SPECS,
    RandomAdapter,
    Request,
    Workload,
    expert_requests,
    fused_layout,
    make_spec,
    random_weights,
    with_packed_experts,
)
from tests.support.packed import PACKINGS
from tests.support.triton_rig import DEVICE, TritonKernels, triton_rig


def one_layer(count, active, hidden=16, mlp=16):
    mixture = {"count": count, "active": active, "renormalised": True}
    return make_spec(hidden=hidden, heads=1, kv_heads=1, head_size=16, mlp=mlp, vocab=16, layers=1, mixtures=(mixture,))


def test_every_form_of_adapter_in_one_batch_with_nothing_aligned():
    spec = MIXTURE_SPECS["odd_experts"]
    triton_rig(spec).check([request._replace(decode_steps=0) for request in expert_requests(spec)])


@pytest.mark.parametrize("name", PACKINGS)
def test_every_packing(name):
    triton_rig(with_packed_experts(one_layer(3, 2, hidden=64, mlp=32), name)).check([Request(None, 1, 0)])


def test_a_single_expert_with_several_blocks_of_columns_and_ranks():
    spec = one_layer(1, 1, mlp=264)
    triton_rig(spec).check([Request(RandomAdapter(fused_layout(spec, 9)), 1, 0)] * 2)


def logits_with(change):
    """Runs one token of a model whose weights have passed through `change`."""
    spec, limits = one_layer(5, 2), replace(LIMITS, max_batch_tokens=1)
    read = random_weights(spec, torch.float32)
    kernels = TritonKernels(spec, torch.float32, limits, torch.zeros(1 << 16, dtype=torch.uint8, device=DEVICE))
    kernels.prepare(Decoder(kernels, lambda name, shape: change(name, read(name, shape))).forward)
    return kernels.run(build_batch(Workload(spec, torch.float32, [Request(None, 1, 0)]).steps[0]))


@pytest.mark.parametrize(("poisoned", "is_used"), [((2, 3, 4), False), ((1,), True)])
def test_a_tie_goes_to_the_first_experts_and_the_others_are_not_used(poisoned, is_used):
    def change(name, values):
        is_poisoned = any(f"experts.{expert}." in name for expert in poisoned)
        return values * (0 if "router" in name else torch.nan if is_poisoned else 1)

    assert (logits_with(change).isnan() == is_used).all()


@pytest.mark.parametrize("experts", [[4], range(5)], ids=str)
def test_a_router_logit_that_is_nan_reaches_the_output(experts):
    def change(name, values):
        return values.index_fill(0, torch.tensor(experts), torch.nan) if "router" in name else values

    assert logits_with(change).isnan().all()
