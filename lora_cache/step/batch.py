"""A step's spans as the flat tables that every back end reads."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from lora_cache.adapters.layout import ABSENT, Layout
from lora_cache.step.plan import LAST_SAMPLE, PlacedAdapter, Span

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

    token_ids: Table  # a negative one is an index into the last step's tokens, from their end
    positions: Table
    spans: Table  # [spans, SPAN_COLUMNS]
    block_offsets: Table
    segments: Table  # [adapters, SEGMENT_COLUMNS]; rows of the base model are in none
    piece_offsets: Table
    layouts: list[Layout]  # indexed by segment[LAYOUT]
    output_rows: Table  # the rows that get logits
    output_segments: Table  # as `segments`, over the output rows alone
    long_rows: NDArray[np.bool_] | None = None  # for each row, `Span.is_long`; None if no span is long


def in_batch_order(spans: Sequence[Span]) -> list[Span]:
    """Returns the spans in the order in which a batch holds their rows, which keeps each adapter's together.

    The base model's come first. So each request's rows stay in order of position even if its adapter starts to act in
    this step, and a back end may run a batch in parts.
    """
    places: dict[PlacedAdapter | None, int] = {None: 0}
    return sorted(spans, key=lambda span: places.setdefault(span.adapter, len(places)))


def build_batch(spans: Sequence[Span], last_samples: Mapping[int, int] | None = None) -> Batch:
    """`last_samples` gives, by request id, the negative index that takes the place of LAST_SAMPLE."""
    # These are flat lists, because NumPy is slow to read nested ones.
    token_ids: list[int] = []
    span_table: list[int] = []
    segments: list[int] = []
    output_rows: list[int] = []
    output_segments: list[int] = []
    block_tables, piece_tables = [], []
    layouts: dict[Layout, int] = {}
    long_spans: list[bool] = []
    rows = blocks = pieces = 0
    for adapter, group in groupby(in_batch_order(spans), attrgetter("adapter")):
        first_row, first_output = rows, len(output_rows)
        for request_id, tokens, first_position, block_table, _, outputs, _, is_long in group:
            long_spans.append(is_long)
            span_table += rows, len(tokens), first_position, blocks
            token_ids += tokens
            if tokens[0] == LAST_SAMPLE:
                assert last_samples is not None
                token_ids[rows] = last_samples[request_id]
            block_tables.append(block_table)
            blocks += len(block_table)
            rows += len(tokens)
            output_rows += range(rows - outputs, rows)
        if adapter is not None:
            offsets, rank = adapter.piece_offsets, adapter.layout.max_rank
            layout = layouts.setdefault(adapter.layout, len(layouts))
            vectors = offsets[rank] if len(offsets) > rank else ABSENT
            segments += first_row, rows - first_row, layout, pieces, vectors
            if output_count := len(output_rows) - first_output:
                output_segments += first_output, output_count, layout, pieces, vectors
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
        output_rows=_table(output_rows),
        output_segments=_table(output_segments).reshape(-1, SEGMENT_COLUMNS),
        long_rows=np.repeat(long_spans, span_array[:, ROW_COUNT]) if any(long_spans) else None,
    )


def _table(values: Collection[int]) -> Table:
    return np.fromiter(values, np.int64, len(values))


def _joined(tables: Sequence["array[int]"]) -> Table:
    return np.frombuffer(bytearray().join(tables), np.int64)
