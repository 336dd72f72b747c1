"""Kernels that read a quantised matrix in place.

A weight is computed in float32 from its code, zero point and scale, and rounded once to the serving dtype. So
`multiply` uses the very weights that `unpack` writes.

The codes are held as int32 [run, output, 4]. A run is 16 bytes of one output's codes, and its columns are dealt out
to the four words in turn, a few at a time. That is how a tensor core deals them out to four threads, so each thread
unpacks whole words of its own. Scales and zero points are held as [group, output].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.language import (
    ceil_div,
    dot,
    follow_earlier_kernels,
    inline,
    load_float,
    load_int,
    look_up,
    loop,
    masked_or,
    narrow,
    store,
)

RUN_WORDS, MAX_SPLITS = tl.constexpr(4), tl.constexpr(8)
# These are the bits and the value of a float32 whose low bits count in ones. That is cheaper than a conversion.
_COUNTER_BITS, _COUNTER = tl.constexpr(0x4B000000), tl.constexpr(2.0**23)
# With its sign, exponent and mantissa in their places in a float32, an e4m3 number is too small by this factor.
_E4M3_BITS, _E4M3_FACTOR = tl.constexpr(0x87F00000 - 2**32), tl.constexpr(2.0**120)


class Matrix(NamedTuple):
    """The zero points are not here, because they may be None, which Triton 3.6 cannot hold in a tuple."""

    words: Any
    scales: Any
    outputs: Any
    columns: Any


class PackedConfig(NamedTuple):
    bits: int
    dealt: int  # so many consecutive columns are in one word
    table: str | None  # from `as_table`, if 4-bit codes are not evenly spaced
    is_e4m3: bool
    group_size: int
    scale_columns: int  # so many columns of a block share a scale
    block_outputs: int
    block_columns: int
    block_rows: int = 0  # of x
    stages: int = 0


@inline
def unpacked_block(matrix, zeros, outputs, live, first_column, config: tl.constexpr):
    """Gives float32 [outputs, a block of columns]. Those outside the matrix are zero."""
    count: tl.constexpr = outputs.shape[0]
    run_columns: tl.constexpr = RUN_WORDS * 32 // config.bits
    runs = tl.arange(0, config.block_columns // run_columns)[None, :, None] + first_column // run_columns
    offsets = (runs * matrix.outputs + outputs[:, None, None]) * RUN_WORDS + tl.arange(0, RUN_WORDS)[None, None, :]
    codes = tl.load(matrix.words + offsets, mask=live[:, None, None] & (runs * run_columns < matrix.columns), other=0)
    # From here on, all is made of loads and constants. An `arange` or a scalar would make Triton pass the weights to
    # the tensor cores through shared memory. The bits above a code are left as they are.
    for halving in tl.static_range(3 if config.bits == 4 else 2):
        codes = tl.join(codes, codes >> (16 >> halving))
    codes = tl.reshape(codes, (count, runs.shape[1], RUN_WORDS, 32 // config.bits // config.dealt, config.dealt))
    codes = tl.permute(codes, (0, 1, 3, 2, 4))
    codes = tl.reshape(codes, (count, config.block_columns // config.scale_columns, config.scale_columns))

    starts = first_column + tl.arange(0, codes.shape[1])[None, :] * config.scale_columns
    groups = starts // config.group_size * matrix.outputs + outputs[:, None]
    inside = live[:, None] & (starts < matrix.columns)
    if config.table is not None:
        table: tl.constexpr = config.table
        values = look_up(table, codes)
    elif config.is_e4m3:
        values = (codes << 24 >> 4 & _E4M3_BITS).to(tl.float32, bitcast=True) * _E4M3_FACTOR
    else:
        values = masked_or(codes, (1 << config.bits) - 1, _COUNTER_BITS).to(tl.float32, bitcast=True)
        if zeros is None:
            values -= _COUNTER + (1 << config.bits - 1)
        else:
            zeros = tl.load(zeros + groups, mask=inside, other=0).to(tl.int32)
            values -= (zeros | _COUNTER_BITS).to(tl.float32, bitcast=True)[:, :, None]
    return tl.reshape(values * load_float(matrix.scales + groups, inside)[:, :, None], (count, config.block_columns))


@triton.jit(do_not_specialize=["part"])
def multiply(words, scales, zeros, outputs, columns, tables, part, x, out, partials, config: tl.constexpr):
    """out[rows, outputs] = x[rows, columns] W^T. The grid is [block of rows, block of outputs, split of the columns].

    With several splits, each writes float32 partials[row, split, outputs] instead, for `add_splits`.
    """
    follow_earlier_kernels()
    matrix, splits = Matrix(words, scales, outputs, columns), tl.num_programs(2)
    row_count, first_row = load_int(tables + part + t.ROWS), tl.program_id(0) * config.block_rows
    if first_row < row_count:
        rows = first_row + tl.arange(0, config.block_rows)
        own = tl.program_id(1) * config.block_outputs + tl.arange(0, config.block_outputs)
        split_columns = ceil_div(ceil_div(columns, config.block_columns), splits) * config.block_columns
        start = tl.program_id(2) * split_columns
        # W is the left operand, which is the only one that sm_90's tensor cores can take from registers.
        sums = tl.full((config.block_outputs, config.block_rows), 0.0, tl.float32)
        for first in loop(
            start, tl.minimum(start + split_columns, columns), config.block_columns, num_stages=config.stages
        ):
            inputs = first + tl.arange(0, config.block_columns)[None, :]
            mask = (rows < row_count)[:, None] & (inputs < columns)
            x_block = tl.load(x + rows[:, None] * columns + inputs, mask=mask, other=0.0)
            weights = narrow(unpacked_block(matrix, zeros, own, own < outputs, first, config), x_block.dtype)
            sums = dot(weights, tl.trans(x_block), sums)
        wanted = (rows < row_count)[None, :] & (own < outputs)[:, None]
        if splits == 1:
            store(out + rows[None, :] * outputs + own[:, None], sums, wanted)
        else:
            tl.store(partials + (rows * splits + tl.program_id(2))[None, :] * outputs + own[:, None], sums, mask=wanted)


@triton.jit(do_not_specialize=["part"])
def add_splits(tables, part, partials, out, outputs, block: tl.constexpr):
    """out[row] = the sum of partials[row, split], in a fixed order.

    The first axis of the grid is the row. The others both count blocks of outputs, and the last is as long as there are
    splits, so that no argument depends on the step's size.
    """
    follow_earlier_kernels()
    row, splits = tl.program_id(0), tl.num_programs(2)
    own = (tl.program_id(1) * splits + tl.program_id(2)) * block + tl.arange(0, block)
    if row < load_int(tables + part + t.ROWS):
        total = tl.full((block,), 0.0, tl.float32)
        for split in tl.static_range(MAX_SPLITS):  # unrolled, so that the loads wait together
            total += load_float(partials + (row * splits + split) * outputs + own, (own < outputs) & (split < splits))
        store(out + row * outputs + own, total, own < outputs)


@triton.jit
def unpack(words, scales, zeros, outputs, columns, first_output, tables, out, config: tl.constexpr):
    """out[i] = W[first_output + i] or, if `tables` is given, W[the token of row i].

    The grid is [block of i, block of columns].
    """
    follow_earlier_kernels()
    lines = tl.program_id(0) * config.block_outputs + tl.arange(0, config.block_outputs)
    if tables is None:
        own = first_output + lines
        live = own < outputs
    else:
        live = lines < load_int(tables + t.ALL_ROWS_PART + t.ROWS)
        own = tl.load(tables + load_int(tables + t.TOKEN_IDS) + lines, mask=live, other=0).to(tl.int32)
    first = tl.program_id(1) * config.block_columns
    weights = unpacked_block(Matrix(words, scales, outputs, columns), zeros, own, live, first, config)
    inputs = first + tl.arange(0, config.block_columns)[None, :]
    store(out + lines[:, None] * columns + inputs, weights, live[:, None] & (inputs < columns))
