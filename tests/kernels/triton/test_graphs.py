"""The CUDA graphs of Llama-3-8B's shape: every step replays one, and they cost no more than the plan allows for."""

from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.triton import backend, workspace
from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.program import Beside
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BatchLimits, blocks_for
from lora_cache.step.plan import PlacedAdapter, Span
from tests.support.kernel_cases import LLAMA_3_8B, plain_layout
from tests.support.triton_rig import DEVICE, TritonKernels

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these need no GPU")
LIMITS = BatchLimits(max_batch_size=256, max_batch_tokens=2048, max_model_len=8192)


@pytest.fixture(scope="module")
def kernels():
    """Its tensors take no memory."""
    arena = torch.empty(1 << 36, dtype=torch.uint8, device="meta")
    kernels = TritonKernels(LLAMA_3_8B, torch.bfloat16, LIMITS, arena, settings=launch_settings((9, 0)))
    kernels.record(Decoder(kernels, lambda name, shape: arena.new_empty(shape, dtype=torch.bfloat16)).forward)
    return kernels


def test_a_step_of_any_size_is_one_replay(kernels, monkeypatch):
    replays = []
    graphs = {
        shape: SimpleNamespace(replay=lambda shape=shape: replays.append(shape))
        for shape in workspace.graph_shapes(LIMITS)
    }
    monkeypatch.setattr(kernels, "_graphs", graphs)
    monkeypatch.setattr(backend, "run_eagerly", lambda *arguments: pytest.fail("a step ran without a graph"))
    adapter = PlacedAdapter(plain_layout(LLAMA_3_8B, 16), array("q", bytes(8 * 16)))

    def check(lengths, adapter):
        blocks = array("q", bytes(8 * blocks_for(1100 + max(lengths))))
        kernels.run(build_batch([Span(each, [0] * n, 1100, blocks, adapter, 1) for each, n in enumerate(lengths)]))
        (shape,) = replays
        assert shape.rows >= sum(lengths) and shape.adapters == (adapter is not None)
        replays.clear()

    for tokens in range(1, LIMITS.max_batch_tokens + 1):
        check([tokens], adapter if tokens % 2 else None)
    for requests in range(1, LIMITS.max_batch_size + 1):
        lengths = [1] * (requests - 1)
        check([*lengths, 1], None if requests % 2 else adapter)
    check([*lengths, LIMITS.max_batch_tokens - len(lengths)], adapter)


def test_the_workspace_counts_every_launch_of_every_graph(kernels):
    launches = sum(2 if isinstance(each, Beside) else 1 for each in kernels.operations)
    assert workspace.graph_bytes(LLAMA_3_8B, torch.bfloat16, LIMITS) >= 68 * launches * workspace.GRAPH_BYTES_PER_LAUNCH
    assert len(workspace.graph_shapes(replace(LIMITS, max_batch_tokens=4096))) == 68 + 16
