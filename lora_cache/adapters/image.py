"""Writes an adapter's *image*: its pieces end to end, in the serving dtype, as layout.py describes them."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_cache.adapters.layout import ROW_OFFSET, Layout
from lora_cache.adapters.weights import AdapterWeights, ModuleWeights, dora_gain, floats
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.json_file import quoted
from lora_cache.models.tensor_file import DTYPES, StoredTensor, bits, cast, scratch

TILE_VALUES = 4 << 20


class Strip(NamedTuple):
    """Some rows of an A or a B matrix, and the rectangle of the image that they fill.

    The rectangle's rows are the adapter's rank rows.
    """

    stored: StoredTensor
    transposed: bool
    first_row: int
    rows: int
    first_column: int
    columns: int


class Rectangle(NamedTuple):
    """Values in the serving dtype that fill the same columns of consecutive pieces."""

    first_piece: int
    first_column: int
    values: NDArray[np.integer]


def write_image(
    image: io.BufferedIOBase,
    layout: Layout,
    weights: AdapterWeights,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
) -> bytes:
    """Writes the image, and returns the hashes of its pieces.

    Each piece is written from left to right, so its hash does not depend on how the work was divided.
    """
    piece_starts = list(accumulate(layout.piece_values, initial=0))
    hashes = [hashlib.sha256() for _ in layout.piece_values]

    def store(rectangle: Rectangle) -> None:
        for piece, values in enumerate(rectangle.values, rectangle.first_piece):
            image.seek((piece_starts[piece] + rectangle.first_column) * dtype.itemsize)
            image.write(values.data)
            hashes[piece].update(values.data)

    # Storing a tile takes about as long as converting the next one, so a second thread does the storing.
    with ThreadPoolExecutor(1, "lora-cache upload") as helper:
        rectangles = chain(
            _rectangles(layout, weights.modules, checkpoint, dtype),
            _saved_rectangles(len(layout.piece_values) - 1, weights.saved_tensors, dtype),
        )
        rectangle = next(rectangles, None)
        while rectangle:
            storing = helper.submit(store, rectangle)
            rectangle = next(rectangles, None)
            storing.result()
    return b"".join(each.digest() for each in hashes)


def _rectangles(
    layout: Layout, modules: Sequence[ModuleWeights], checkpoint: Checkpoint, dtype: torch.dtype
) -> Iterator[Rectangle]:
    # Modules of rank zero all have one column, and the layout leaves them in the model's order.
    target_index = checkpoint.spec.target_index
    modules = sorted(modules, key=lambda each: target_index[each.module.path])
    columns = [int(layout.modules[target_index[each.module.path], ROW_OFFSET]) for each in modules]
    ordered = sorted(zip(columns, modules, strict=True), key=lambda pair: pair[0])
    for tile in _tiles(strip for column, weights in ordered for strip in _strips(weights, column)):
        yield Rectangle(tile[0].first_row, tile[0].first_column, _convert(tile, dtype))

    # The layout puts the vectors in the same order as the modules' columns.
    vectors = []
    with ExitStack() as files, np.errstate(all="ignore"):
        has_dora = any(each.magnitude for each in modules)
        base = checkpoint.as_served(files.enter_context(checkpoint.tensors())) if has_dora else {}
        for _, weights in ordered:
            for stored, vector in _vectors(weights, base):
                served = vector if weights.row_order is None else vector[list(weights.row_order)]
                vectors.append(_finite_bits(torch.from_numpy(served), dtype, stored))
    if vectors:
        yield Rectangle(layout.max_rank, 0, np.concatenate(vectors)[None])


def _saved_rectangles(piece: int, tensors: Sequence[StoredTensor], dtype: torch.dtype) -> Iterator[Rectangle]:
    column = 0
    for _, block in chain.from_iterable(tensor.blocks() for tensor in tensors):
        values = _finite_bits(block.read(), dtype, block).reshape(1, -1)
        yield Rectangle(piece, column, values)
        column += values.size


def _strips(weights: ModuleWeights, column: int) -> Iterator[Strip]:
    rank, inputs = weights.a.shape
    if not rank:
        return
    for first, block in weights.a.blocks():
        yield Strip(block, False, first, block.shape[0], column, inputs)
    column += inputs
    for first, count in _runs(weights.row_order, weights.module.outputs):
        for _, block in weights.b.rows(first, count).blocks():
            yield Strip(block, True, 0, rank, column, block.shape[0])
            column += block.shape[0]


def _runs(order: tuple[int, ...] | None, length: int) -> list[tuple[int, int]]:
    """Splits a row order into (first, count) ranges of consecutive rows."""
    if order is None:
        return [(0, length)]
    return [(int(run[0]), len(run)) for run in np.split(np.array(order), np.flatnonzero(np.diff(order) != 1) + 1)]


def _tiles(strips: Iterator[Strip]) -> Iterator[list[Strip]]:
    """Groups adjacent strips into tiles.

    Each torch call and each write gives up the GIL and must wait to get it back, so it pays to make few of them.
    """
    tile = [next(strips)]
    for strip in strips:
        last, width = tile[-1], strip.first_column + strip.columns - tile[0].first_column
        alike = (strip.first_row, strip.rows, strip.stored.dtype) == (last.first_row, last.rows, last.stored.dtype)
        if not (alike and strip.first_column == last.first_column + last.columns and width * strip.rows <= TILE_VALUES):
            yield tile
            tile = []
        tile.append(strip)
    yield tile


def _convert(tile: list[Strip], dtype: torch.dtype) -> NDArray[np.integer]:
    first = tile[0]
    values = scratch((first.rows, sum(strip.columns for strip in tile)), DTYPES[first.stored.dtype])
    unconverted = bits(values)
    for strip in tile:
        start, part = strip.first_column - first.first_column, strip.stored.read_bits()
        unconverted[:, start : start + strip.columns] = part.T if strip.transposed else part
    served = bits(cast(values, dtype, overwrite=True))
    if not _is_finite(served, dtype):
        for strip in tile:  # One of these calls raises an error that names the tensor.
            _finite_bits(strip.stored.read(), dtype, strip.stored)
    return served


def _vectors(
    weights: ModuleWeights, base: dict[str, StoredTensor]
) -> Iterator[tuple[StoredTensor, NDArray[np.floating]]]:
    if weights.magnitude:
        yield weights.magnitude, dora_gain(weights, weights.magnitude, base) - 1
    if weights.gain:
        yield weights.gain, floats(weights.gain) - 1
    if weights.bias:
        yield weights.bias, floats(weights.bias)


def _finite_bits(values: Tensor, dtype: torch.dtype, source: StoredTensor) -> NDArray[np.integer]:
    served = bits(cast(values, dtype))
    if not _is_finite(served, dtype):
        if np.isfinite(cast(values, torch.float64).numpy()).all():
            problem = f"overflows {str(dtype).removeprefix('torch.')}; serve in a dtype with a wider range"
        else:
            problem = "gives NaN or infinity, as when training has diverged; use an earlier checkpoint"
        raise InvalidArgumentError(f"{quoted(source.name)} {problem}")
    return served


def _is_finite(served: NDArray[np.integer], dtype: torch.dtype) -> bool:
    """Says whether the floats that have these bits are all finite.

    As signed integers, the bits of positive floats are in order. As unsigned integers, those of negative floats are.
    """
    infinity = {torch.float32: 0x7F80_0000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}[dtype]
    sign = 1 << (8 * dtype.itemsize - 1)
    return int(served.max()) < infinity and int(served.view(f"u{dtype.itemsize}").max()) < sign | infinity
