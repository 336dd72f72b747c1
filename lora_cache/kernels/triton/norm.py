"""RMSNorm and LayerNorm."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.language import (
    SUM,
    follow_earlier_kernels,
    inline,
    load_float,
    load_int,
    optional_items,
    or_saved,
    store,
)


class NormConfig(NamedTuple):
    """A norm is centred if it has a bias."""

    size: int  # the number of values whose mean square it takes
    epsilon: float = 0.0
    weight_offset: float = 0.0
    alignment: int = 1
    across_heads: bool = False
    first: int = 0  # the value of the weight at which this device's heads start


class SavedNorms(NamedTuple):
    """Where each row finds the norms that its adapter has saved."""

    tables: Any
    arena: Any
    starts: Any  # a column of items from SAVED_NORMS


@inline
def _vector(base, saved, entry, columns, inside, alignment: tl.constexpr):
    """Loads a norm's weight or bias for each row."""
    offsets = tl.load(saved.tables + saved.starts + entry, mask=saved.starts >= 0, other=-1)
    return or_saved(load_float(base + columns, inside), saved.arena, offsets, columns, inside, alignment)


@inline
def normalised(x, weight, bias, index, config: tl.constexpr, saved):
    """Of each row of x, which is float32 and zero past the norm's size."""
    columns = tl.arange(0, x.shape[1])[None, :]
    inside = columns < config.size
    if bias is not None:
        x = tl.where(inside, x - tl.reduce(x, 1, SUM)[:, None] / config.size, 0.0)
    x *= tl.rsqrt(tl.reduce(x * x, 1, SUM) / config.size + config.epsilon)[:, None]
    x *= _vector(weight, saved, 2 * index, columns, inside, config.alignment) + config.weight_offset
    if bias is not None:
        x += _vector(bias, saved, 2 * index + 1, columns, inside, config.alignment)
    return x


@inline
def normalised_across_heads(x, squares, columns, inside, weight, index, config: tl.constexpr, saved):
    """Of each line of x, which is one head at these columns of its row. `squares` sums to that of the whole row."""
    x *= tl.rsqrt(tl.reduce(squares, 1, SUM) / config.size + config.epsilon)[:, None]
    weights = _vector(weight, saved, 2 * index, config.first + columns, inside, config.alignment)
    return x * (weights + config.weight_offset)


@triton.jit(do_not_specialize=["part", "index", "update_index"])
def add_and_normalise(
    tables, arena, part, hidden, out, weight, bias, index, config: tl.constexpr,
    update, update_weight, update_bias, update_index, update_config: tl.constexpr,
    multiplier: tl.constexpr, block_rows: tl.constexpr, block_columns: tl.constexpr,
):  # fmt: skip
    """hidden += multiplier * update_norm(update), if there is one; out = norm(hidden). Either norm may be absent.

    An update with no norm of its own needs no whole row, so expand has already added it, unless devices had to sum it.
    """
    follow_earlier_kernels()
    rows = tl.program_id(0).to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    columns = tl.arange(0, block_columns)[None, :]
    offsets, mask = rows * config.size + columns, (rows < load_int(tables + part + t.ROWS)) & (columns < config.size)
    saved = SavedNorms(tables, arena, optional_items(tables, tables + part + t.SAVED_NORMS, rows, True))
    x = load_float(hidden + offsets, mask)
    if update is not None:
        addend = load_float(update + offsets, mask)
        if update_weight is not None:
            addend = normalised(addend, update_weight, update_bias, update_index, update_config, saved)
        x += multiplier * addend
        store(hidden + offsets, x, mask)
    if weight is not None:
        x = normalised(x, weight, bias, index, config, saved)
    store(out + offsets, x, mask)
