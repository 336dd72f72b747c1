"""A step's tables at a real GPU's sizes, where the interpreter would be too slow: they must stay inside the buffers."""

import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.launch_table import MAX_PROGRAMS, LaunchSettings
from lora_cache.kernels.triton.workspace import buffer_sizes, graph_shapes
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits
from lora_cache.step.plan import PlacedAdapter, Span
from tests.support.kernel_cases import QWEN_2_5_0_5B, plain_layout

SPEC = replace(QWEN_2_5_0_5B, layers=QWEN_2_5_0_5B.layers[:2])
LIMITS = BatchLimits(max_batch_size=256, max_batch_tokens=2048, max_model_len=32768)
PREFILL_TOKENS = 9


def random_batch(rng, longest_span):
    layouts = [plain_layout(SPEC, rank) for rank in rng.sample([1, 8, 17, 64, 512], 2)]
    owners = [rng.choice(layouts) for _ in range(rng.choice([1, 8, 1000]))]
    adapters = [None, *(PlacedAdapter(layout, array("q", bytes(8 * layout.max_rank))) for layout in owners)]
    spans, budget = [], LIMITS.max_batch_tokens
    for request in range(rng.choice([1, 3, 50, LIMITS.max_batch_size])):
        if count := min(rng.choice([1, 1, rng.randint(1, longest_span)]), budget):
            position = rng.choice([0, 500, LIMITS.max_model_len - count])
            blocks = array("q", bytes(8 * -(-(position + count) // BLOCK_TOKENS)))
            spans.append(Span(request, [0] * count, position, blocks, rng.choice(adapters), rng.random() < 0.9))
            budget -= count
    return build_batch(spans)


def rows_of(tables, columns, *entries):
    lists = [
        tables[tables[entry] :][: tables[entry + 1] * columns.value].reshape(-1, columns.value) for entry in entries
    ]
    return sorted(row for first, count, *_ in np.concatenate(lists).tolist() for row in range(first, first + count))


@pytest.mark.parametrize("programs", [3 * 132, MAX_PROGRAMS])
@pytest.mark.parametrize("longest_span", [1, 40, 1500])
def test_tiles_cover_each_row_once_and_fit(programs, longest_span):
    tiler = t.Tiler(LaunchSettings(), programs, len(SPEC.targets), SPEC.kv_heads, PREFILL_TOKENS, LIMITS)
    sizes = {name: count for name, (count, _) in buffer_sizes(SPEC, torch.float16, LIMITS).items()}
    graphs = graph_shapes(SPEC, LIMITS, programs, PREFILL_TOKENS)
    for seed in range(25):
        batch = random_batch(random.Random(seed), longest_span)
        tables, shape, partial_rows = tiler.tile(batch)
        assert len(tables) <= sizes["tables"]
        assert partial_rows * 3 * t.RANK_BLOCK.value <= sizes["partials"]
        assert shape.decode_tiles * SPEC.query_heads * SPEC.head_size <= sizes["split_sums"]
        for part, rows in ((t.ALL_ROWS_PART, shape.rows), (t.OUTPUT_PART, shape.output_rows)):
            entries = part + t.EXPAND_VECTORS.value, part + t.EXPAND_TILES.value
            assert rows_of(tables, t.TILE_COLUMNS, *entries) == list(range(rows))
        attended = rows_of(tables, t.ATTENTION_COLUMNS, t.PREFILL_TILES.value, t.DECODE_TILES.value)
        assert set(attended) == set(range(shape.rows))
        if longest_span == 1:
            assert any(graph.covers(shape) for graph in graphs), "a decode step has no graph"
