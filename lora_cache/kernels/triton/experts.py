"""Kernels that take each pair through its expert's base weights. routing.py describes the pairs and their lists.

One matrix of all a layer's experts is one tensor, [expert, ...], so a kernel is given only the first expert's. An input
has a line for each `sharing` pairs: a row's pairs share the mixture's input, and each has its own activation.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lora_cache.kernels.triton import tables as t
from lora_cache.kernels.triton.expand import activated
from lora_cache.kernels.triton.language import (
    aligned,
    ceil_div,
    dot,
    follow_earlier_kernels,
    inline,
    load_float,
    load_int,
    loop,
    narrow,
    store,
)
from lora_cache.kernels.triton.packed import RUN_WORDS, Matrix, unpacked_block
from lora_cache.kernels.triton.routing import load_counts, locate

# A program of an elementwise kernel takes a block of these many lines and columns.
BLOCK_LINES, BLOCK_COLUMNS = tl.constexpr(4), tl.constexpr(256)


class ProductConfig(NamedTuple):
    block_pairs: int
    block_outputs: int
    block_columns: int
    stages: int


@triton.jit(do_not_specialize=["capacity", "sharing"])
def multiply_experts(
    members, counts, capacity, weights, scales, zeros, outputs, columns, x, sharing, out,
    config: tl.constexpr, packing: tl.constexpr, mixture: tl.constexpr,
):  # fmt: skip
    """out[pair, outputs] = x[pair // sharing, columns] W[the pair's expert]^T. With `scales`, W is packed.

    A program takes one block of an expert's pairs and one block of its outputs. The grid is a bound on their number.
    Neighbouring programs take the same weights, so that those come from memory only once.
    """
    follow_earlier_kernels()
    outputs, columns = aligned(outputs, mixture.alignment), aligned(columns, mixture.alignment)
    pair_blocks = ceil_div(load_counts(counts, mixture), config.block_pairs)
    expert, work = locate(pair_blocks * ceil_div(outputs, config.block_outputs), tl.program_id(0))
    if expert < mixture.experts:
        count = tl.load(counts + expert)
        places = work % ceil_div(count, config.block_pairs) * config.block_pairs + tl.arange(0, config.block_pairs)
        own = work // ceil_div(count, config.block_pairs) * config.block_outputs + tl.arange(0, config.block_outputs)
        pairs = tl.load(members + expert * capacity + places, mask=places < count, other=0)
        x_rows, earlier_outputs = x + (pairs // sharing).to(tl.int64) * columns, expert.to(tl.int64) * outputs
        if scales is None:
            weight_rows = weights + (earlier_outputs + own) * columns
        else:
            words = weights + earlier_outputs * (columns * packing.bits // 32 // RUN_WORDS) * RUN_WORDS
            earlier_groups = earlier_outputs * (columns // packing.group_size)
            matrix = Matrix(words, scales + earlier_groups, outputs, columns)

        # W is the left operand, so that a block of few pairs still suits sm_90's tensor cores.
        sums = tl.full((config.block_outputs, config.block_pairs), 0.0, tl.float32)
        for first in loop(0, columns, config.block_columns, num_stages=config.stages):
            inputs = first + tl.arange(0, config.block_columns)[None, :]
            x_block = tl.load(x_rows[:, None] + inputs, mask=(places < count)[:, None] & (inputs < columns), other=0.0)
            if scales is None:
                block = tl.load(
                    weight_rows[:, None] + inputs, mask=(own < outputs)[:, None] & (inputs < columns), other=0.0
                )
            elif zeros is None:
                block = narrow(unpacked_block(matrix, None, own, own < outputs, first, packing), x_block.dtype)
            else:
                block = unpacked_block(matrix, zeros + earlier_groups, own, own < outputs, first, packing)
                block = narrow(block, x_block.dtype)
            sums = dot(block, tl.trans(x_block), sums)
        targets = out + pairs.to(tl.int64)[None, :] * outputs + own[:, None]
        store(targets, sums, (places < count)[None, :] & (own < outputs)[:, None])


@inline
def _block(tables, part, lines_in_a_row: tl.constexpr, width):
    """Gives this program's lines, its columns, and which of them the step has."""
    lines = tl.program_id(0).to(tl.int64) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    live = lines < load_int(tables + part + t.ROWS) * lines_in_a_row
    return lines, columns, live, live & (columns < width)


@triton.jit(do_not_specialize=["part", "sharing"])
def gather_inputs(tables, part, chosen, order, x, inputs, sharing, out, width, mixture: tl.constexpr):
    """out[pair, c] = x[pair // sharing, order[the pair's expert, c]], for packed weights that gather their inputs."""
    follow_earlier_kernels()
    pairs, columns, live, mask = _block(tables, part, mixture.active, width)
    sources = tl.load(order + tl.load(chosen + pairs, mask=live, other=0) * width + columns, mask=mask, other=0)
    tl.store(out + pairs * width + columns, tl.load(x + pairs // sharing * inputs + sources, mask=mask), mask=mask)


@triton.jit(do_not_specialize=["part"])
def activate(tables, part, y, out, width, mixture: tl.constexpr):
    """out[pair, width] = activation(y[pair, :width]) * y[pair, width:]."""
    follow_earlier_kernels()
    width = aligned(width, mixture.alignment)
    pairs, columns, _, mask = _block(tables, part, mixture.active, width)
    gates = y + pairs * (2 * width) + columns
    store(
        out + pairs * width + columns,
        activated(load_float(gates, mask), mixture) * load_float(gates + width, mask),
        mask,
    )


@triton.jit(do_not_specialize=["part"])
def combine(tables, part, shares, y, out, width, mixture: tl.constexpr):
    """out[row, width] = the sum of shares[pair] * y[pair] over the row's pairs, in their order."""
    follow_earlier_kernels()
    width = aligned(width, mixture.alignment)
    rows, columns, live, mask = _block(tables, part, 1, width)
    total = tl.full((BLOCK_LINES, BLOCK_COLUMNS), 0.0, tl.float32)
    active: tl.constexpr = mixture.active
    for place in tl.static_range(active):  # unrolled, so that the loads wait together
        pairs = rows * active + place
        total += load_float(shares + pairs, live) * load_float(y + pairs * width + columns, mask)
    tl.store(out + rows * width + columns, total, mask=mask)
