"""A step's tables at a real GPU's sizes, where the interpreter would be too slow: they fit, and they fill the GPU."""

import itertools
import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.configs import Configs
from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.workspace import buffer_sizes, graph_shapes
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits
from lora_cache.step.plan import PlacedAdapter, Span
from tests.support.kernel_cases import LLAMA_3_8B, QWEN_2_5_0_5B, plain_layout

SPEC = replace(QWEN_2_5_0_5B, layers=QWEN_2_5_0_5B.layers[:2])
LIMITS = BatchLimits(max_batch_size=256, max_batch_tokens=2048, max_model_len=32768)
H100_PROCESSORS = 132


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


def tiler_for(spec, processors=H100_PROCESSORS):
    settings = launch_settings((9, 0))
    configs = Configs(spec, torch.bfloat16.itemsize, settings)
    return t.Tiler(
        spec, LIMITS, settings, processors, configs.attention_tokens(True), configs.attention_tokens(False), 2
    )


def items_of(tables, columns, *entries):
    """The lists that these entries of the header point to, joined."""
    starts_and_counts = [tables[entry : entry + 2] for entry in entries]
    lists = [tables[start:][: count * columns.value] for start, count in starts_and_counts]
    return np.concatenate(lists).reshape(-1, columns.value)


def attention_tiles(tables):
    return items_of(tables, t.ATTENTION_COLUMNS, t.PREFILL_TILES.value, t.DECODE_TILES.value)


def rows_of(tiles):
    return sorted(row for first, count, *_ in tiles.tolist() for row in range(first, first + count))


@pytest.mark.parametrize("processors", [H100_PROCESSORS, 4096])
@pytest.mark.parametrize("longest_span", [1, 40, 1500])
def test_tiles_cover_each_row_once_and_fit(processors, longest_span):
    sizes = {name: count for name, (count, _) in buffer_sizes(SPEC, torch.float16, LIMITS).items()}
    for seed in range(25):
        tables, shape, partial_rows = tiler_for(SPEC, processors).tile(random_batch(random.Random(seed), longest_span))
        assert len(tables) <= sizes["tables"]
        assert partial_rows * 3 * t.RANK_BLOCK.value <= sizes["partials"]
        for part, rows in ((t.ALL_ROWS_PART, shape.rows), (t.OUTPUT_PART, shape.output_rows)):
            entries = part + t.EXPAND_VECTORS.value, part + t.EXPAND_TILES.value
            assert rows_of(items_of(tables, t.TILE_COLUMNS, *entries)) == list(range(rows))

        tiles = attention_tiles(tables)
        assert rows_of(tiles[tiles[:, t.KEY_SPLIT.value] == 0]) == list(range(shape.rows))
        written = [
            (slot + row * splits, first + row)
            for first, count, *_, splits, slot in tiles.tolist()
            for row in range(count * (splits > 1))
        ]
        merges = items_of(tables, t.MERGE_COLUMNS, t.MERGES.value).tolist()
        assert sorted(written) == sorted((slot + split, row) for row, slot, splits in merges for split in range(splits))
        assert len(dict(written)) == len(written), "two splits share a slot"
        assert all((slot + 1) * SPEC.query_heads * SPEC.head_size <= sizes["split_sums"] for slot, _ in written)


@pytest.mark.parametrize("spec", [LLAMA_3_8B, QWEN_2_5_0_5B], ids=["llama-3-8b", "qwen2.5-0.5b"])
def test_a_few_tokens_after_a_long_context_get_as_many_programs_as_one(spec):
    def tile_count(tokens):
        blocks = array("q", bytes(8 * (32768 // BLOCK_TOKENS + 1)))
        batch = build_batch([Span(0, [0] * tokens, 32768, blocks, None, 1)])
        return len(attention_tiles(tiler_for(spec).tile(batch).tables))

    assert min(map(tile_count, range(2, 17))) >= tile_count(1) == t.MAX_KEY_SPLITS.value


@pytest.mark.parametrize("longest_span", [1, 2, 40, 1500])
def test_every_step_has_a_graph_with_no_launches_that_it_does_not_need(longest_span):
    for seed in range(25):
        batch = random_batch(random.Random(seed), longest_span)
        shape = tiler_for(SPEC).tile(batch).shape
        graph = next(graph for graph in graph_shapes(LIMITS) if graph.covers(shape))
        assert graph.adapters == bool(len(batch.segments))
        assert longest_span > 1 or not graph.prefills


@pytest.mark.parametrize(("tokens", "most_graphs"), [(1, 4), (700, 48), (2048, 68), (5000, 88), (65536, 148)])
def test_graphs_are_few_and_pad_little(tokens, most_graphs):
    graphs = graph_shapes(replace(LIMITS, max_batch_tokens=tokens))
    assert len(graphs) <= most_graphs
    sizes = sorted({graph.rows for graph in graphs if graph.prefills})
    assert sizes[-1] == tokens
    assert all(larger - smaller <= max(128, smaller // 8) for smaller, larger in itertools.pairwise(sizes))
