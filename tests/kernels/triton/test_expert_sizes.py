"""The tables, launches and workspace of Qwen3-30B-A3B's shape, on tensors that take no memory."""

import gc
from array import array
from dataclasses import replace
from functools import partial

import pytest
import torch

from lora_cache.adapters.layout import LoraShape, lay_out
from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.triton import tables, workspace
from lora_cache.kernels.triton.expert_lora import expand_experts, find_runs, shrink_experts
from lora_cache.kernels.triton.experts import multiply_experts
from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.program import Launch, flattened, launches
from lora_cache.kernels.triton.sgmv import shrink
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BatchLimits
from lora_cache.step.plan import PlacedAdapter, Span
from tests.support.kernel_cases import LLAMA_3_8B, fused_layout, plain_layout
from tests.support.kernel_cases import QWEN_3_30B_A3B as SPEC
from tests.support.triton_rig import DEVICE, TritonKernels

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these need no GPU")
LIMITS = BatchLimits(max_batch_size=256, max_batch_tokens=2048, max_model_len=8192)
TWO_LAYERS = replace(SPEC, layers=SPEC.layers[:2])


def kernels_for(spec, limits=LIMITS):
    arena = torch.empty(1 << 36, dtype=torch.uint8, device="meta")
    return TritonKernels(spec, torch.bfloat16, limits, arena, settings=launch_settings((9, 0)))


def decoding(layouts):
    adapters = [PlacedAdapter(layout, array("q", bytes(8 * layout.max_rank))) for layout in layouts]
    return build_batch([Span(index, [0], 0, array("q", [0]), each, 1) for index, each in enumerate(adapters)])


@pytest.fixture(scope="module")
def recorded():
    kernels, absent = kernels_for(TWO_LAYERS), partial(torch.empty, dtype=torch.bfloat16, device="meta")
    kernels.record(Decoder(kernels, lambda name, shape: absent(shape)).forward)
    return kernels


def test_an_adapter_that_treats_its_experts_alike_has_a_small_table_that_is_made_once(monkeypatch):
    tiler, batch = kernels_for(SPEC).tiler, decoding([plain_layout(SPEC, 16), fused_layout(SPEC, 8)])
    assert len(SPEC.targets) > 24576
    assert tiler.tile(batch).tables.nbytes < 80 << 10  # One row for each target would take 2.8 MiB.
    monkeypatch.setattr(tables, "layout_table", None)
    tiler.tile(batch)
    del batch
    gc.collect()
    assert not tiler._layout_tables, "the tables outlive their adapters"


def test_the_workspace_is_near_that_of_a_dense_model():
    assert tables.max_table_entries(LIMITS, SPEC) < 1.3 * tables.max_table_entries(LIMITS, LLAMA_3_8B)
    assert TritonKernels.workspace_bytes(SPEC, torch.bfloat16, LIMITS) < 3 << 30


def test_adapters_that_treat_each_expert_differently_run_in_parts_that_fit(monkeypatch):
    kernels, staged = kernels_for(SPEC, replace(LIMITS, max_batch_size=8, max_batch_tokens=8)), []
    kernels.record(lambda: None)
    monkeypatch.setattr(kernels, "stage", lambda step: staged.append(step) or step.shape)
    firsts = [each.path for mixture in SPEC.mixtures for each in (*mixture.experts[0].up, mixture.experts[0].down)]
    layouts = [lay_out(SPEC, dict.fromkeys(firsts, LoraShape(rank, 1.0))) for rank in range(1, 9)]
    kernels.run(decoding(layouts))
    assert [step.shape.rows for step in staged] == [4, 4]
    assert all(len(step.tables) <= tables.max_table_entries(kernels.limits, SPEC) for step in staged)


def test_a_step_without_adapters_launches_no_lora(recorded):
    lora = launches(recorded.operations, [shrink, find_runs, shrink_experts, expand_experts])
    for shape in workspace.graph_shapes(LIMITS):
        assert {all(launch.grid(shape)) for launch in lora} == {shape.adapters}


def test_every_step_multiplies_once_with_a_grid_for_the_worst_routing(recorded):
    products = launches(recorded.operations, [multiply_experts])[:3]  # of the first layer's gate and up projection
    for rows in range(1, LIMITS.max_batch_tokens + 1):
        shape = tables.StepShape(rows, 1, prefills=True, adapters=False)
        (launch,) = (each for each in products if all(each.grid(shape)))
        config, pairs = launch.arguments[-3], 8 * rows
        # Every expert has one pair in its last block, as far as the pairs go.
        blocks = min(pairs, 128) + max(pairs - 128, 0) // config.block_pairs
        assert launch.grid(shape) == (blocks * 1536 // config.block_outputs,)


def test_the_workspace_counts_every_launch_of_every_graph(recorded):
    shapes, operations = workspace.graph_shapes(LIMITS), list(flattened(recorded.operations))
    most = max(sum(not isinstance(each, Launch) or all(each.grid(shape)) for each in operations) for shape in shapes)
    counted = workspace.graph_bytes(TWO_LAYERS, torch.bfloat16, LIMITS) // workspace.GRAPH_BYTES_PER_LAUNCH
    # The last term is the allowance for the embedding and the head, less the eight launches that they take.
    assert counted // len(shapes) >= most + (workspace._LAUNCHES_PER_LAYER - 8)
