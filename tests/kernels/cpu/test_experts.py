"""Mixtures of experts on the Numba kernels, against the reference."""

from contextlib import closing

import pytest
import torch

from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.cpu import backend
from lora_cache.kernels.cpu.backend import CpuKernels
from lora_cache.kernels.reference import ReferenceKernels
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BatchLimits
from lora_cache.step.plan import Span
from tests.support.kernel_cases import (
    LIMITS,
    MIXTURE_SPECS,
    RandomAdapter,
    Request,
    Rig,
    Workload,
    expert_requests,
    fused_layout,
    make_spec,
    punica_requests,
    random_weights,
    saved_requests,
    varied_layout,
)
from tests.support.packed import PACKINGS, packed_spec

LONG = BatchLimits(max_batch_size=8, max_batch_tokens=200, max_model_len=1024)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MIXTURE_SPECS)
def test_equal_to_the_reference(name, dtype):
    with closing(Rig(CpuKernels, MIXTURE_SPECS[name], dtype)) as rig:
        rig.check(expert_requests(rig.spec))
        rig.check(punica_requests(rig.spec, "distinct"))
        rig.check(saved_requests(rig.spec))


@pytest.mark.parametrize("packing", PACKINGS)
def test_quantised_experts(packing):
    with closing(Rig(CpuKernels, packed_spec(MIXTURE_SPECS["experts"], packing), torch.float32)) as rig:
        rig.check(expert_requests(rig.spec))


@pytest.mark.parametrize("count, active, threads", [(1, 1, 2), (3, 3, 5), (128, 8, 1), (2, 1, 3)])
def test_any_number_of_experts_and_threads(monkeypatch, count, active, threads):
    monkeypatch.setattr(backend, "usable_cores", lambda: threads)
    mixture = {"count": count, "active": active, "renormalised": False}
    spec = make_spec(hidden=72, heads=1, kv_heads=1, head_size=8, mlp=136, vocab=50, mixtures=(mixture,))
    with closing(Rig(CpuKernels, spec, torch.float32, LONG)) as rig:
        rig.check([Request(RandomAdapter(fused_layout(spec, 2)), 197), Request(None, 2, 3)])


def load(kernels_class, spec, read):
    kernels = kernels_class(spec, torch.float32, LIMITS, torch.zeros(1 << 20, dtype=torch.uint8))
    kernels.prepare(Decoder(kernels, read).forward)
    return closing(kernels)


@pytest.mark.parametrize("kernels_class", [CpuKernels, ReferenceKernels])
def test_a_tie_goes_to_the_first_experts_and_the_others_are_not_used(kernels_class):
    spec = MIXTURE_SPECS["experts"]
    batch, usual = (
        build_batch(Workload(spec, torch.float32, [Request(None, 9)]).steps[0]),
        random_weights(spec, torch.float32),
    )

    def logits(poisoned):
        def read(name, shape):
            if "router" in name:
                return torch.zeros(shape)
            return usual(name, shape) * (torch.nan if any(f"experts.{each}." in name for each in poisoned) else 1)

        with load(kernels_class, spec, read) as kernels:
            return kernels.run(batch).clone()

    assert logits(poisoned=range(2, 8)).isfinite().all()
    assert logits(poisoned=[1]).isnan().all()


@pytest.mark.parametrize("experts", [[0], [5], range(8)], ids=str)
def test_a_router_logit_that_is_nan_reaches_the_output(experts):
    spec = MIXTURE_SPECS["experts"]

    def read(name, shape):
        values = random_weights(spec, torch.float32)(name, shape)
        return values.index_fill(0, torch.tensor(experts), torch.nan) if "router" in name else values

    with load(CpuKernels, spec, read) as kernels:
        assert kernels.run(build_batch(Workload(spec, torch.float32, [Request(None, 9)]).steps[0])).isnan().all()


@pytest.mark.parametrize("layout", [lambda spec: fused_layout(spec, 5), lambda spec: varied_layout(spec, (3, 9))])
def test_logits_are_the_same_to_the_bit_in_any_batch_and_any_chunks(layout):
    spec = MIXTURE_SPECS["odd_experts"]
    workload = Workload(spec, torch.bfloat16, [Request(RandomAdapter(layout(spec)), 300) for _ in range(2)], LONG)
    own, other = workload.steps[0][0], workload.steps[1][1]
    tokens = [(7 * index) % spec.vocab_size for index in range(300)]

    def last_logits(chunks, company):
        position = 0
        for count in chunks:
            span = Span(0, tokens[position : position + count], position, own.block_offsets, own.adapter, 1)
            logits = rig.kernels.run(build_batch([*company, span]))[-1].clone()
            position += count
        return logits

    with closing(Rig(CpuKernels, spec, torch.bfloat16, LONG)) as rig:
        workload.write_to(rig.kernels.arena)
        alone = last_logits([1] * 300, [])
        assert torch.equal(alone, last_logits([200, 100], []))
        assert torch.equal(alone, last_logits([37, 1, 190, 72], [other._replace(token_ids=tokens[:5], output_rows=1)]))
