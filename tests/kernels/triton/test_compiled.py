"""Every kernel as a server would specialise it, compiled for real GPUs."""

import pytest

from tests.kernels.triton.compilations import (
    INT8_KV,
    MIXTURE_KERNELS,
    MIXTURES,
    OTHERS,
    PACKED,
    PACKED_EXPERTS,
    RARE_FEATURES,
    SHARED_BYTES,
    TUNED,
)

KERNELS = {"shrink", "expand", "expand_heads", "add_and_normalise", "attend", "merge", "copy_runs"}
# Biases and DoRA gains come a value to a thread. A matrix read that way would take dozens of loads.
MOST_NARROW_LOADS = 8

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("case", TUNED + OTHERS)
def test_every_kernel_fits_and_is_exact(compiled, case):
    assert {kernel["kernel"] for kernel in compiled[case]} == KERNELS
    for kernel in compiled[case]:
        assert kernel["shared_bytes"] <= SHARED_BYTES[int(case.split(":")[-1])], kernel
        assert kernel["atomics"] == 0, kernel
        assert not kernel["uses_tf32"], kernel


@pytest.mark.parametrize("case", TUNED)
def test_no_spills_wide_loads_and_tensor_cores(compiled, case):
    embedding_shrink, *others = compiled[case]  # it picks one value of each rank row, and multiplies nothing
    assert embedding_shrink["spilled_bytes"] == 0
    for kernel in others:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["loads_by_bytes"].get("16", 0) > 0, kernel
        assert kernel["loads_by_bytes"].get("2", 0) <= MOST_NARROW_LOADS, kernel
        multiplies = kernel["kernel"] in {"shrink", "expand", "expand_heads", "attend"}
        assert (kernel["tensor_core_instructions"] > 0) == multiplies, kernel


@pytest.mark.parametrize("case", PACKED)
def test_packed_weights_go_from_wide_loads_through_registers_to_the_tensor_cores(compiled, case):
    assert {kernel["kernel"] for kernel in compiled[case]} == {"multiply", "add_splits", "unpack"}
    for kernel in compiled[case]:
        assert kernel["spilled_bytes"] == kernel["atomics"] == 0, kernel
        assert kernel["shared_bytes"] <= min(SHARED_BYTES.values()), kernel
        assert kernel["loads_by_bytes"].get("16", 0) > 0, kernel
        if kernel["kernel"] == "multiply":
            assert kernel["tensor_core_instructions"] > 0, kernel
            assert not kernel["stages_operands"], kernel


@pytest.mark.parametrize("case", INT8_KV)
def test_int8_kv_costs_no_spills(compiled, case):
    assert {kernel["kernel"] for kernel in compiled[case]} == {"attend", "expand_heads"}
    for kernel in compiled[case]:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= min(SHARED_BYTES.values()), kernel


@pytest.mark.parametrize("case", RARE_FEATURES)
def test_the_rare_features_cost_no_spills(compiled, case):
    assert {kernel["kernel"] for kernel in compiled[case]} == {"expand_heads", "add_and_normalise"}
    assert not any(kernel["spilled_bytes"] for kernel in compiled[case]), compiled[case]


@pytest.mark.parametrize("case", MIXTURES + PACKED_EXPERTS)
def test_mixtures_have_no_spills_or_atomics_and_feed_the_tensor_cores_with_wide_loads(compiled, case):
    assert {kernel["kernel"] for kernel in compiled[case]} >= (
        MIXTURE_KERNELS if case in MIXTURES else {"multiply_experts"}
    )
    for kernel in compiled[case]:
        assert kernel["spilled_bytes"] == kernel["atomics"] == 0, kernel
        assert kernel["shared_bytes"] <= min(SHARED_BYTES.values()), kernel
        if kernel["kernel"] in {"route", "multiply_experts", "shrink_experts", "expand_experts"}:
            assert kernel["tensor_core_instructions"] > 0, kernel
            assert kernel["loads_by_bytes"].get("16", 0) > 0, kernel
            assert kernel["loads_by_bytes"].get("2", 0) <= MOST_NARROW_LOADS, kernel
        if kernel["kernel"] == "multiply_experts":
            assert not kernel["stages_operands"], kernel
