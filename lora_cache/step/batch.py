"""A step's spans as the flat tables that every back end reads."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lora_cache.adapters.layout import ABSENT, Layout
from lora_cache.step.plan import PlacedAdapter, Span

Table = NDArray[np.int64]

# Spans and segments both start with a range of rows.
FIRST_ROW, ROW_COUNT = range(2)
FIRST_POSITION, FIRST_BLOCK = range(2, 4)
SPAN_COLUMNS = 4
LAYOUT, FIRST_PIECE, VECTORS = range(2, 5)
SEGMENT_COLUMNS = 5


@dataclass(frozen=True)
class Batch:
    """One row for each token, ordered so that an adapter's rows are consecutive: its *segment*.

    Rank row j of a segment's adapter starts at byte `piece_offsets[segment[FIRST_PIECE] + j]` of the arena, and its
    vectors at byte `segment[VECTORS]`. Position p of a span is in the block at byte
    `block_offsets[span[FIRST_BLOCK] + p // BLOCK_TOKENS]`.
    """

    token_ids: Table
    positions: Table
    spans: Table  # [spans, SPAN_COLUMNS]
    block_offsets: Table
    segments: Table  # [adapters, SEGMENT_COLUMNS]; rows of the base model are in none
    piece_offsets: Table
    layouts: list[Layout]  # indexed by segment[LAYOUT]
    sampled_rows: Table
    sampled_segments: Table  # as `segments`, over the sampled rows alone
    sampled_request_ids: list[int]


def build_batch(spans: Sequence[Span]) -> Batch:
    groups: dict[PlacedAdapter | None, list[Span]] = {}
    for span in spans:
        groups.setdefault(span.adapter, []).append(span)

    # Flat lists, because NumPy is slow to read nested ones.
    token_ids: list[int] = []
    span_table: list[int] = []
    segments: list[int] = []
    sampled_segments: list[int] = []
    block_tables, piece_tables = [], []
    layouts: dict[Layout, int] = {}
    sampled: dict[int, int] = {}
    rows = blocks = pieces = 0
    for adapter, group in groups.items():
        first_row, first_sampled = rows, len(sampled)
        for request_id, tokens, first_position, block_table, _, samples in group:
            span_table += rows, len(tokens), first_position, blocks
            token_ids += tokens
            block_tables.append(block_table)
            blocks += len(block_table)
            rows += len(tokens)
            if samples:
                sampled[request_id] = rows - 1
        if adapter is not None:
            offsets, rank = adapter.piece_offsets, adapter.layout.max_rank
            layout = layouts.setdefault(adapter.layout, len(layouts))
            vectors = offsets[rank] if len(offsets) > rank else ABSENT
            segments += first_row, rows - first_row, layout, pieces, vectors
            if sampled_count := len(sampled) - first_sampled:
                sampled_segments += first_sampled, sampled_count, layout, pieces, vectors
            piece_tables.append(offsets)
            pieces += len(offsets)

    span_array = _table(span_table).reshape(-1, SPAN_COLUMNS)
    position_of_row_zero = span_array[:, FIRST_POSITION] - span_array[:, FIRST_ROW]
    return Batch(
        token_ids=_table(token_ids),
        positions=np.arange(rows) + np.repeat(position_of_row_zero, span_array[:, ROW_COUNT]),
        spans=span_array,
        block_offsets=_joined(block_tables),
        segments=_table(segments).reshape(-1, SEGMENT_COLUMNS),
        piece_offsets=_joined(piece_tables),
        layouts=list(layouts),
        sampled_rows=_table(sampled.values()),
        sampled_segments=_table(sampled_segments).reshape(-1, SEGMENT_COLUMNS),
        sampled_request_ids=list(sampled),
    )


def _table(values: Collection[int]) -> Table:
    return np.fromiter(values, np.int64, len(values))


def _joined(tables: Sequence["array[int]"]) -> Table:
    return np.frombuffer(bytearray().join(tables), np.int64)
