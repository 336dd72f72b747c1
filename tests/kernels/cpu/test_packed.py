"""The kernels for quantised weights against the reference."""

from dataclasses import replace

import pytest
import torch

from lora_cache.kernels.cpu.backend import CpuKernels
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BatchLimits
from tests.kernels.cpu.packed_cases import CASES, check_functions
from tests.support.kernel_cases import RandomAdapter, Request, Rig, Workload, feature_requests, make_spec, varied_layout
from tests.support.packed import PACKINGS, packed_spec

# No matrix fills its last panel, and the MLP's rows are wide enough to be cut into several blocks.
SPEC = make_spec(hidden=128, heads=4, kv_heads=1, head_size=24, mlp=1408, vocab=101, biased=("q", "k", "v", "down"))
LONG = BatchLimits(max_batch_size=8, max_batch_tokens=200, max_model_len=1024)


@pytest.fixture
def make_rig():
    rigs = []

    def make(name, activations, limits=LONG):
        spec = replace(packed_spec(SPEC, name), activations=activations)
        rigs.append(Rig(CpuKernels, spec, torch.float32, limits))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.mark.parametrize("name, in_integers", CASES)
def test_each_function_equals_arithmetic_on_the_dequantised_matrix(name, in_integers):
    check_functions(name, in_integers)


@pytest.mark.parametrize("name", PACKINGS)
def test_exact_kernels_equal_the_reference(make_rig, name):
    rig = make_rig(name, "exact")
    rig.check([*feature_requests(rig.spec), Request(None, 150)])


@pytest.mark.parametrize("name", ["int4", "int8", "int4-gathered"])
def test_integer_kernels_round_as_the_reference_does(make_rig, name):
    """Sums in another order sometimes round an input the other way, so only the rows without that can be equal."""
    rig = make_rig(name, "int8")
    adapter = RandomAdapter(varied_layout(rig.spec, (3, 9)))
    errors = []
    for seed in range(4):
        (batch,) = rig.place([Request(adapter if index % 2 else None, 1, 0) for index in range(8)], seed)
        errors += (rig.kernels.run(batch) - rig.reference.run(batch)).abs().amax(1).tolist()
    assert sorted(errors)[len(errors) * 2 // 3] < 1e-4
    assert max(errors) < 0.1


@pytest.mark.parametrize("name, activations", [("nf4", "exact"), ("int4", "int8"), ("int8-zeros", "int8")])
def test_logits_are_the_same_to_the_bit_in_any_batch_and_any_chunks(make_rig, name, activations):
    rig = make_rig(name, activations)
    requests = [Request(RandomAdapter(varied_layout(rig.spec, (3, 9), seed)), 100) for seed in range(2)]
    workload = Workload(rig.spec, rig.dtype, requests, LONG)
    workload.write_to(rig.kernels.arena)
    own, other = workload.steps[0]

    def last_logits(chunks, company):
        position = 0
        for count in chunks:
            span = own._replace(token_ids=own.token_ids[position : position + count], first_position=position)
            logits = rig.kernels.run(build_batch([*company, span]))[-1].clone()
            position += count
        return logits

    alone = last_logits([1] * 100, [])
    assert torch.equal(alone, last_logits([100], []))
    assert torch.equal(alone, last_logits([37, 1, 58, 2, 2], [other._replace(token_ids=other.token_ids[:5])]))
