"""The work on adapters' saved modules that every back end shares. None of it runs in a step that has none.

Saved norms and embedding rows are found before the forward pass, so a kernel only follows an offset into the arena.
Saved rows of the head are applied after it. Nothing here waits for a GPU.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lora_cache.adapters.layout import ABSENT, TOKEN_DIGITS, SavedLayout, SavedRows
from lora_cache.models.spec import ModelSpec
from lora_cache.step.batch import Batch, Table

# A CPU multiplies the head's saved rows a block at a time. No block or product has more values than this.
_BLOCK_VALUES = 1 << 18
SAVED_HEAD_BYTES = 4 * 4 * _BLOCK_VALUES

Multiply = Callable[[Tensor, Tensor], Tensor]  # gives x @ weight.T in float32


def has_saved_modules(batch: Batch) -> bool:
    return any(layout.saved for layout in batch.layouts)


def _saved_segments(batch: Batch, segments: Table) -> Iterator[tuple[slice, SavedLayout, int]]:
    """Yields the rows of each adapter that has saved modules, their layout, and the byte at which they start."""
    for first_row, count, layout_index, first_piece, _ in segments.tolist():
        if (layout := batch.layouts[layout_index]).saved:
            start = int(batch.piece_offsets[first_piece + len(layout.piece_values) - 1])
            yield slice(first_row, first_row + count), layout.saved, start


def saved_norm_tables(batch: Batch, value_bytes: int) -> tuple[Table, Table]:
    """Returns the arena offsets of the step's saved norms, and for each row where its adapter's offsets start.

    Norm n of a row has its weight at byte `offsets[starts[row] + 2 * n]`, and its bias at the next offset. A start or
    an offset is ABSENT where the base model's values apply.
    """
    tables, starts = [np.zeros(0, np.int64)], np.full(len(batch.token_ids), ABSENT, np.int64)
    for rows, layout, start in _saved_segments(batch, batch.segments):
        if layout.norms:
            starts[rows] = (len(tables) - 1) * len(layout.norms)
            norms = np.array(layout.norms, np.int64)
            tables.append(np.where(norms == ABSENT, ABSENT, start + norms * value_bytes))
    return np.concatenate(tables), starts


@dataclass(frozen=True)
class SavedMatrices:
    """Reads adapters' saved rows of the embedding and the head where they lie in the arena."""

    spec: ModelSpec
    dtype: torch.dtype
    arena: Tensor

    def find_embeddings(self, batch: Batch, token_ids: Tensor, offsets: Tensor) -> None:
        """Writes the arena offset of each token's saved embedding into `offsets`, which must hold ABSENT.

        Those tokens become token 0, since the base model may not have them. Under tensor parallelism, that also makes
        the first device the only one to add their rows.
        """
        for rows, layout, start in _saved_segments(batch, batch.segments):
            table, tokens = layout.embedding, token_ids[rows]
            if not table.count:
                continue
            slots = tokens - (table.first_tail - table.listed)
            found = (slots >= table.listed) & (slots < table.count)
            if table.listed:
                listed = self._listed_tokens(table, start)
                nearest = torch.searchsorted(listed, tokens).clamp_(max=table.listed - 1)
                is_listed = listed.index_select(0, nearest) == tokens
                slots, found = torch.where(is_listed, nearest, slots), found | is_listed
            first_byte = start + table.rows_offset * self.dtype.itemsize
            row_bytes = self.spec.hidden_size * self.dtype.itemsize
            offsets[rows].copy_((slots * row_bytes + first_byte).masked_fill_(~found, ABSENT))
            tokens.masked_fill_(found, 0)

    def with_embeddings(self, batch: Batch) -> tuple[Batch, Table]:
        """Runs `find_embeddings` for a back end that reads token ids on the host."""
        token_ids = torch.tensor(batch.token_ids, device=self.arena.device)
        offsets = torch.full_like(token_ids, ABSENT)
        self.find_embeddings(batch, token_ids, offsets)
        return replace(batch, token_ids=token_ids.cpu().numpy()), offsets.cpu().numpy()

    def logit_columns(self, batch: Batch) -> int:
        """Returns the size of the largest vocabulary among the step's output rows."""
        sizes = (layout.logit_columns for _, layout, _ in _saved_segments(batch, batch.output_segments))
        return max([self.spec.whole_vocab_size, *sizes])

    def apply_heads(self, batch: Batch, states: Tensor, logits: Tensor, multiply: Multiply) -> None:
        """Overwrites the logits of saved rows, and bans the tokens past the end of each adapter's vocabulary.

        `states` holds the head's input for each output row.
        """
        hidden = self.spec.hidden_size
        for rows, layout, start in _saved_segments(batch, batch.output_segments):
            table, x, out = layout.head, states[rows], logits[rows]
            if layout.logit_columns < self.spec.whole_vocab_size:
                out[:, layout.logit_columns :].fill_(-torch.inf)
            weight = self._values(start, table.rows_offset, table.count * hidden).view(-1, hidden)
            finish = (1.0, None) if layout.labels else (self.spec.logit_multiplier, self.spec.logit_softcap)
            if table.listed:
                listed = self._listed_tokens(table, start)
                for block, products in _products(multiply, x, weight[: table.listed], *finish):
                    out.index_copy_(1, listed[block], products)
            for block, products in _products(multiply, x, weight[table.listed :], *finish):
                out[:, table.first_tail :][:, block].copy_(products)

    def _listed_tokens(self, table: SavedRows, start: int) -> Tensor:
        low, middle, high = self._values(start, table.ids_offset, TOKEN_DIGITS * table.listed).long().chunk(3)
        return low + 256 * (middle + 256 * high)

    def _values(self, byte_offset: int, first: int, count: int) -> Tensor:
        start = byte_offset + first * self.dtype.itemsize
        return self.arena[start : start + count * self.dtype.itemsize].view(self.dtype)


def _products(
    multiply: Multiply, x: Tensor, weight: Tensor, multiplier: float, cap: float | None
) -> Iterator[tuple[slice, Tensor]]:
    """Yields ranges of the weight's rows, and their logits in float32."""
    step = max(1, _BLOCK_VALUES // max(x.shape) if x.is_cpu else len(weight))
    for first in range(0, len(weight), step):
        block = slice(first, min(first + step, len(weight)))
        products = multiply(x, weight[block])
        if multiplier != 1:
            products.mul_(multiplier)
        yield block, products.div_(cap).tanh_().mul_(cap) if cap else products
