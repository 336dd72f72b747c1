"""A step as one array of integers: a header, and the lists that it points to.

Kernels take all that varies between steps from here, never from their arguments, so a recorded launch is valid for
any step. The header counts every list afresh, so what an earlier step left behind is never read.
"""

import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import triton.language as tl

from lora_cache.adapters import layout as layouts
from lora_cache.adapters.config import MAX_RANK
from lora_cache.kernels.saved import has_saved_modules, saved_norm_tables
from lora_cache.kernels.triton.expert_tables import (
    MIXTURE_COLUMNS,
    expert_table,
    first_expert_target,
    most_listed_entries,
)
from lora_cache.kernels.triton.launch_table import LaunchSettings
from lora_cache.models.spec import MixtureSpec, ModelSpec
from lora_cache.step import batch as batches
from lora_cache.step.batch import Batch, Table
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits

# The buffers hold a full step at this rank. A step that needs more is run in parts.
_USUAL_RANK = 512
# The results of split attention tiles have room for this many heads, half for prefill and half for decode.
_SPLIT_HEADS = 65536
# The tables have room for this many adapters that treat every expert differently, beside all the others.
_IRREGULAR_ADAPTERS = 4
_ROWS_AS_ONE_VECTOR = 8  # shrinking this many rows of a tile takes about as long as shrinking a vector


def _constants(*values: int) -> list[tl.constexpr]:
    return [tl.constexpr(value) for value in values]


RANK_BLOCK, MAX_SHRINK_SPLITS, MAX_KEY_SPLITS, KEYS_IN_BLOCK = _constants(16, 16, 32, BLOCK_TOKENS)

# The header. A list takes two entries: where it starts, and how many items it has.
TOKEN_IDS, POSITIONS, ROW_BLOCKS, PREFILL_TILES, DECODE_TILES, MERGES, SAVED_EMBEDDINGS = _constants(*range(0, 14, 2))
# In a model with longrope, the positions are followed by an item for each row, which is 1 if the row is long.
# Then comes a part for the SGMV over all rows, and one for that over the output rows.
EXPAND_VECTORS, EXPAND_TILES, SHRINK_VECTORS, SHRINK_TILES, SHRINK_SPLITS, ROWS = _constants(0, 2, 4, 6, 8, 9)
# This list and SAVED_EMBEDDINGS have an item for each row, or none in a step that has no saved modules. An item is
# where the offsets of the row's saved norms start in the tables, or the offset of its saved embedding, or else -1.
SAVED_NORMS = tl.constexpr(10)
ALL_ROWS_PART, OUTPUT_PART, HEADER_ENTRIES = 14, 26, 38
# The output rows' numbers follow the header, at a fixed place, because torch gathers them.

# An SGMV tile: consecutive rows of one adapter. A vector is a tile of one row. Shrink has one for each block of ranks.
FIRST_ROW, ROW_COUNT, MODULES, PIECES, VECTORS, FIRST_PARTIAL, FIRST_RANK, TILE_COLUMNS = _constants(*range(8))
# An attention tile: consecutive queries of one request, and one of the splits of their keys. It starts as above.
FIRST_POSITION, BLOCKS, KEY_SPLIT, KEY_SPLITS, FIRST_SLOT, ATTENTION_COLUMNS = _constants(*range(2, 8))
# A row whose keys are split. Each split leaves its results in a slot, and a row's slots are consecutive.
MERGED_ROW, MERGED_SLOT, MERGED_SPLITS, MERGE_COLUMNS = _constants(*range(4))
# A module of a layout. The scale is its float32 bits. The experts' modules follow, as expert_tables.py has them.
RANK, ROW_OFFSET, GAIN_OFFSET, BIAS_OFFSET, SCALE, MODULE_COLUMNS = _constants(
    layouts.RANK, layouts.ROW_OFFSET, layouts.GAIN_OFFSET, layouts.BIAS_OFFSET, 4, 5
)
# Triton keys its disk cache on the constants that a kernel names, but not on those that it reaches as `t.NAME`. So
# `load_int` names this digest of all the above: otherwise kernels cached by another release would misread the tables.
CONSTANTS_DIGEST = tl.constexpr(
    zlib.crc32(repr([item for item in globals().items() if isinstance(item[1], tl.constexpr)]).encode())
)


class StepShape(NamedTuple):
    """All that the launches of a step depend on. Any bound on these will do."""

    rows: int
    output_rows: int
    prefills: bool  # some span is too long for a decode tile
    adapters: bool

    def covers(self, other: "StepShape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class StepTables(NamedTuple):
    tables: Table
    shape: StepShape
    partial_rows: int  # each holds RANK_BLOCK sums for every module of a stack


def max_partial_rows(limits: BatchLimits) -> int:
    return int(max(limits.max_batch_tokens * _USUAL_RANK, MAX_RANK) // RANK_BLOCK.value)


def split_slots(query_heads: int) -> int:
    return _SPLIT_HEADS // query_heads


def max_table_entries(limits: BatchLimits, spec: ModelSpec) -> int:
    requests, rows = limits.max_spans, limits.max_batch_tokens
    tiles = 2 * requests + rows // RANK_BLOCK.value
    sgmv = 2 * (tiles + (tiles * _USUAL_RANK + MAX_RANK) // RANK_BLOCK.value) * TILE_COLUMNS.value
    attention = (rows + split_slots(spec.query_heads)) * (ATTENTION_COLUMNS.value + MERGE_COLUMNS.value)
    for_each_request = 4 + limits.max_model_len // BLOCK_TOKENS + MAX_RANK
    for_each_request += first_expert_target(spec) * MODULE_COLUMNS.value + len(spec.mixtures) * MIXTURE_COLUMNS.value
    for_each_request += 1 + 2 * len(spec.norms)  # for saved modules
    for_all_rows = 2 * limits.max_output_rows + (5 + _has_longrope(spec)) * rows
    listed = _IRREGULAR_ADAPTERS * most_listed_entries(spec)
    return int(HEADER_ENTRIES + for_all_rows + sgmv + attention + listed + (requests + 1) * for_each_request)


def layout_table(spec: ModelSpec, layout: layouts.Layout | None) -> Table:
    """Returns the entries of a layout's modules. With no layout they are the base model's, which have rank 0."""
    modules = np.zeros((first_expert_target(spec), MODULE_COLUMNS.value), np.int64)
    modules[:, GAIN_OFFSET.value : SCALE.value] = layouts.ABSENT
    if layout is not None:
        modules[:, : SCALE.value] = layout.modules[: len(modules)]
        modules[:, SCALE.value] = layout.scales[: len(modules)].view(np.int32)
    return np.append(modules, expert_table(spec, layout))


def mixture_entry(spec: ModelSpec, mixture: MixtureSpec) -> int:
    """Returns where a mixture's columns are in a layout's table."""
    index = [each.path for each in spec.mixtures].index(mixture.path)
    return int(first_expert_target(spec) * MODULE_COLUMNS.value + index * MIXTURE_COLUMNS.value)


def _has_longrope(spec: ModelSpec) -> bool:
    return any(layer.rope and layer.rope.long_frequencies for layer in spec.layers)


class _Writer:
    def __init__(self) -> None:
        self.header = np.zeros(HEADER_ENTRIES, np.int64)
        self.parts, self.entries = [self.header], HEADER_ENTRIES

    def append(self, items: Table) -> int:
        self.parts.append(items.ravel())
        self.entries += items.size
        return self.entries - items.size

    def add_list(self, entry: tl.constexpr, items: Table, part: int = 0) -> None:
        self.header[part + entry.value : part + entry.value + 2] = self.append(items), len(items)


@dataclass(frozen=True)
class Tiler:
    """Cuts a batch into the kernels' work."""

    spec: ModelSpec
    limits: BatchLimits
    settings: LaunchSettings
    processors: int
    decode_tokens: int  # the most in an attention tile of each kind
    prefill_tokens: int
    value_bytes: int
    _layout_tables: WeakKeyDictionary[layouts.Layout, Table] = field(default_factory=WeakKeyDictionary, init=False)

    @property
    def wanted_attention_tiles(self) -> int:
        """As many as fill the GPU."""
        return max(self.processors * self.settings.attention_programs // self.spec.kv_heads, 1)

    @cached_property
    def _flags_long_rows(self) -> bool:
        return _has_longrope(self.spec)

    @cached_property
    def _base_table(self) -> Table:
        return layout_table(self.spec, None)

    def _layout_table(self, layout: layouts.Layout) -> Table:
        if (table := self._layout_tables.get(layout)) is None:
            table = self._layout_tables[layout] = layout_table(self.spec, layout)
        return table

    def tile(self, batch: Batch) -> StepTables:
        writer = _Writer()
        output_count = len(batch.output_rows)
        writer.append(batch.output_rows)
        writer.append(np.zeros(self.limits.max_output_rows - output_count, np.int64))
        prefills = self._add_attention(writer, batch)
        if has_saved_modules(batch):
            self._add_saved(writer, batch)

        modules = [writer.append(each) for each in (self._base_table, *map(self._layout_table, batch.layouts))]
        starts = np.array(modules), writer.append(batch.piece_offsets)
        ranks = np.array([0, *(layout.max_rank for layout in batch.layouts)])
        partial_rows = max(
            self._add_sgmv(writer, ALL_ROWS_PART, batch.segments, len(batch.token_ids), ranks, *starts),
            self._add_sgmv(writer, OUTPUT_PART, batch.output_segments, output_count, ranks, *starts),
        )
        shape = StepShape(len(batch.token_ids), output_count, prefills, bool(batch.layouts))
        return StepTables(np.concatenate(writer.parts), shape, partial_rows)

    def _add_saved(self, writer: _Writer, batch: Batch) -> None:
        """Adds the saved norms, and room for the saved embeddings, which are found once the device has the tokens."""
        offsets, starts = saved_norm_tables(batch, self.value_bytes)
        starts[starts != layouts.ABSENT] += writer.append(offsets)
        writer.add_list(SAVED_NORMS, starts, ALL_ROWS_PART)
        writer.add_list(SAVED_NORMS, starts[batch.output_rows], OUTPUT_PART)
        writer.add_list(SAVED_EMBEDDINGS, np.full_like(starts, layouts.ABSENT))

    def _add_sgmv(
        self, writer: _Writer, part: int, segments: Table, rows: int, ranks: Table, modules: Table, pieces: int
    ) -> int:
        """Returns how many rows of partial sums shrink will write."""
        first_row, count, layout, first_piece, vectors = _with_base_rows(segments, rows).T
        owner, index = _repeat(-(-count // self.settings.tile_rows))
        skipped = index * self.settings.tile_rows
        tiles = np.zeros((len(owner), TILE_COLUMNS.value), np.int64)
        tiles[:, FIRST_ROW.value] = first_row[owner] + skipped
        tiles[:, ROW_COUNT.value] = tile_rows = np.minimum(count[owner] - skipped, self.settings.tile_rows)
        tiles[:, MODULES.value] = modules[layout[owner] + 1]
        tiles[:, PIECES.value] = pieces + first_piece[owner]
        tiles[:, VECTORS.value] = vectors[owner]

        rank_blocks = -(-ranks[layout[owner] + 1] // RANK_BLOCK.value)
        tile, rank_block = _repeat(rank_blocks)
        room = max_partial_rows(self.limits) // max(tile_rows[tile].sum(), 1)
        work = max(int((-(-tile_rows[tile] // _ROWS_AS_ONE_VECTOR)).sum()), 1)
        splits = max(1, min(self.processors * self.settings.shrink_programs // work, MAX_SHRINK_SPLITS.value, room))
        partial_rows = rank_blocks * tile_rows * splits  # a tile's sums are [rank block, split, row]
        tiles[:, FIRST_PARTIAL.value] = partial_rows.cumsum() - partial_rows
        shrinks = tiles[tile]
        shrinks[:, FIRST_RANK.value] = rank_block * RANK_BLOCK.value

        for items, short, long in ((tiles, EXPAND_VECTORS, EXPAND_TILES), (shrinks, SHRINK_VECTORS, SHRINK_TILES)):
            one_row = items[:, ROW_COUNT.value] == 1
            writer.add_list(short, items[one_row], part)
            writer.add_list(long, items[~one_row], part)
        writer.header[part + SHRINK_SPLITS.value], writer.header[part + ROWS.value] = splits, rows
        return int(partial_rows.sum())

    def _add_attention(self, writer: _Writer, batch: Batch) -> bool:
        """Returns whether there are prefill tiles."""
        _, count, _, first_block = batch.spans.T
        writer.add_list(TOKEN_IDS, batch.token_ids)
        writer.add_list(POSITIONS, batch.positions)
        if self._flags_long_rows:
            writer.append(np.zeros_like(batch.positions) + (0 if batch.long_rows is None else batch.long_rows))
        writer.add_list(ROW_BLOCKS, batch.block_offsets[first_block.repeat(count) + batch.positions // BLOCK_TOKENS])
        spans = np.zeros((len(count), ATTENTION_COLUMNS.value), np.int64)
        spans[:, : batches.SPAN_COLUMNS] = batch.spans
        spans[:, BLOCKS.value] += writer.append(batch.block_offsets)

        long = spans[count > self.decode_tokens]
        span, index = _repeat(-(-long[:, ROW_COUNT.value] // self.prefill_tokens))
        prefill, skipped = long[span], index * self.prefill_tokens
        prefill[:, FIRST_ROW.value] += skipped
        prefill[:, FIRST_POSITION.value] += skipped
        prefill[:, ROW_COUNT.value] = np.minimum(prefill[:, ROW_COUNT.value] - skipped, self.prefill_tokens)

        slots = split_slots(self.spec.query_heads) // 2
        decode, decode_merges = self._split_keys(spans[count <= self.decode_tokens], 0, slots)
        prefill, prefill_merges = self._split_keys(prefill, slots, slots)
        writer.add_list(DECODE_TILES, decode)
        writer.add_list(PREFILL_TILES, prefill)
        writer.add_list(MERGES, np.concatenate([decode_merges, prefill_merges]))
        return len(prefill) > 0

    def _split_keys(self, tiles: Table, first_slot: int, slots: int) -> tuple[Table, Table]:
        """Gives a tile for each split, with the longest first, and the rows to merge.

        Each tile is split by its share of all the keys, so that a long context among short ones is not left alone.
        """
        no_merges = np.zeros((0, MERGE_COLUMNS.value), np.int64)
        if not len(tiles):
            return tiles, no_merges
        rows = tiles[:, ROW_COUNT.value]
        keys = tiles[:, FIRST_POSITION.value] + rows
        share = keys * min(self.wanted_attention_tiles, slots // rows.max()) // keys.sum()
        splits = np.minimum(share, keys // self.settings.min_split_keys).clip(1, MAX_KEY_SPLITS.value)
        tiles[:, KEY_SPLITS.value] = splits
        order = (-keys // splits).argsort(kind="stable")
        if splits.max() == 1:
            return tiles[order], no_merges

        merged_rows = rows * (splits > 1)
        tiles[:, FIRST_SLOT.value] = first_slots = first_slot + ((merged_rows * splits).cumsum() - merged_rows * splits)
        tile, row = _repeat(merged_rows)
        merges = tiles[tile, FIRST_ROW.value] + row, first_slots[tile] + row * splits[tile], splits[tile]
        tile, split = _repeat(splits[order])
        tiles = tiles[order[tile]]
        tiles[:, KEY_SPLIT.value] = split
        tiles[:, FIRST_SLOT.value] += split
        return tiles, np.column_stack(merges)


def some_rows(batch: Batch, start: int, stop: int) -> Batch:
    """Those rows as a batch of their own, to be run after the rows before them."""

    def clipped(ranges: Table, low: int, high: int, positions: bool = False) -> Table:
        first, table = ranges[:, batches.FIRST_ROW], ranges.copy()
        kept_first = first.clip(low, high)
        table[:, batches.FIRST_ROW] = kept_first - low
        table[:, batches.ROW_COUNT] = (first + ranges[:, batches.ROW_COUNT]).clip(low, high) - kept_first
        if positions:
            table[:, batches.FIRST_POSITION] += kept_first - first
        return table[np.flatnonzero(table[:, batches.ROW_COUNT])]

    first_output, last_output = batch.output_rows.searchsorted([start, stop]).tolist()
    segments = clipped(batch.segments, start, stop)
    output_segments = clipped(batch.output_segments, first_output, last_output)
    layouts_kept = np.unique(segments[:, batches.LAYOUT])
    for table in (segments, output_segments):
        table[:, batches.LAYOUT] = layouts_kept.searchsorted(table[:, batches.LAYOUT])
    return replace(
        batch,
        token_ids=batch.token_ids[start:stop],
        positions=batch.positions[start:stop],
        spans=clipped(batch.spans, start, stop, positions=True),
        segments=segments,
        layouts=[batch.layouts[index] for index in layouts_kept],
        output_rows=batch.output_rows[first_output:last_output] - start,
        output_segments=output_segments,
        long_rows=None if batch.long_rows is None else batch.long_rows[start:stop],
    )


def _repeat(counts: Table) -> tuple[Table, Table]:
    """Every (i, j) with j < counts[i], as two arrays."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _with_base_rows(segments: Table, rows: int) -> Table:
    """Adds the rows between the segments, with layout -1: expand is fused into work that every row needs."""
    gaps = np.full((len(segments) + 1, batches.SEGMENT_COLUMNS), -1, np.int64)
    first_rows = segments[:, batches.FIRST_ROW]
    gaps[:, batches.FIRST_ROW] = np.append(0, first_rows + segments[:, batches.ROW_COUNT])
    gaps[:, batches.ROW_COUNT] = np.append(first_rows, rows) - gaps[:, batches.FIRST_ROW]
    return np.concatenate([segments, gaps])
