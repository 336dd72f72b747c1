"""Quantised weights on the Triton kernels."""

import pytest
import torch

from lora_cache.kernels.triton.launch_table import LaunchSettings
from tests.support.kernel_cases import RandomAdapter, Request, make_spec, saved_requests, varied_layout
from tests.support.packed import PACKINGS, packed_spec
from tests.support.packed_products import check_packing
from tests.support.triton_rig import DEVICE, triton_rig

SPEC = make_spec(hidden=32, heads=2, kv_heads=1, head_size=16, mlp=64, vocab=75, layers=1, tied_head=True)


@pytest.mark.parametrize("name", PACKINGS)
def test_every_packing(name):
    capability = torch.cuda.get_device_capability() if DEVICE == "cuda" else (8, 0)
    check_packing(name, torch.float16, DEVICE, capability, inputs=384, outputs=45, row_counts=(3, 71))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_split_columns_and_a_matrix_that_is_unpacked_in_parts(dtype):
    check_packing("nf4", dtype, DEVICE, (9, 0), inputs=576 if dtype.itemsize == 2 else 192)


def test_a_model_equals_the_reference_with_every_kind_of_adapter():
    spec = packed_spec(SPEC, "int4-gathered")
    rig = triton_rig(spec, settings=LaunchSettings(in_place_rows=32))
    rig.check([Request(RandomAdapter(varied_layout(spec, (2, 5))), 35, 1), Request(None, 1, 1)])
    rig.check(saved_requests(spec))
