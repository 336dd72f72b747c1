"""The kernels for quantised weights and int8 KV, as compiled for real GPUs."""

from dataclasses import replace

import pytest
import torch

from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.packed import multiply
from lora_cache.kernels.triton.program import launches
from tests.emulation.rigs import PLAIN, EmulatedRig
from tests.support.emulation.gpus import A100, H100
from tests.support.kernel_cases import RandomAdapter, Request, varied_layout
from tests.support.packed import PACKINGS, packed_spec
from tests.support.packed_products import check_packing


@pytest.mark.parametrize("name", PACKINGS)
def test_every_packing_on_sm_90(name):
    check_packing(name, torch.bfloat16, H100, (9, 0), row_counts=(3, 19, 71) if name == "int4" else (3,))


@pytest.mark.parametrize("name", ["int4", "int4-zeros", "e4m3"])
def test_each_order_of_codes_on_sm_80(name):
    check_packing(name, torch.float16, A100, (8, 0), row_counts=(19,) if name == "int4" else (3,))


def test_float32():
    check_packing("nf4", torch.float32, H100, (9, 0), inputs=128, row_counts=(3,))


def test_a_quantised_model_with_int8_kv_replays_graphs():
    spec = replace(packed_spec(PLAIN, "int4-gathered"), int8_kv=True)
    rig = EmulatedRig(spec, settings=replace(launch_settings((9, 0)), in_place_rows=16))
    rig.check([Request(RandomAdapter(varied_layout(spec, (2, 5))), 35, 2), Request(None, 1, 2)])
    # The tuner must find the kernel of each of a layer's four products.
    assert len(launches(rig.kernels.operations, [multiply])) >= 4 * len(spec.layers)
