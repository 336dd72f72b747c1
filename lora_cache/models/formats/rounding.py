"""The formats of --quantize, which round a model's plain weights as they load."""

import math
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from lora_cache.models.formats.base import Codes, Matrix, Tensors, WeightFormat, stored
from lora_cache.models.formats.packed import code_values
from lora_cache.models.formats.scale_file import ScaleFile
from lora_cache.models.spec import GROUP_UNIT, Packing

if TYPE_CHECKING:
    from lora_cache.models.formats.scale_search import ScaleSearch

Floats = NDArray[np.float32]
# This many values are rounded at once, so that they stay in the processor's cache.
_BLOCK_VALUES = 1 << 17
_NF4_GROUP = 64


class Rounding(WeightFormat):
    """Rounds each group of consecutive values of the flattened matrix by itself."""

    marker = "weight"

    def __init__(self, threads: int = 1, scale_file: ScaleFile | None = None) -> None:
        self._threads, self._scale_file = threads, scale_file

    @abstractmethod
    def round(self, groups: Floats, packing: Packing, known: Floats | None) -> tuple[NDArray[np.uint8], Floats]:
        """Takes a row for each group, and returns their codes and a scale for each, which may be known already."""

    def holds(self, tensors: Tensors, matrix: Matrix) -> bool:
        return super().holds(tensors, matrix) and matrix.mixture_part != "router" and self.packing(matrix) is not None

    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        packing, shape = self.packing(matrix), (matrix.rows, matrix.columns)
        assert packing is not None
        source = stored(tensors, f"{matrix.path}.weight", *(shape[::-1] if matrix.transposed else shape))
        source.require_floats()
        flattened = source.read(torch.float32).numpy().T.ravel() if matrix.transposed else None
        total, size = math.prod(shape), packing.group_size
        codes, scales = np.empty(total, np.uint8), np.empty(-(-total // size), np.float32)
        scale_file = self._scale_file if packing.scale_dtype == "float16" else None  # Only those take a search.
        kept = scale_file.get(matrix.path) if scale_file else None

        def round_block(first: int) -> None:
            count = min(_BLOCK_VALUES, total - first)
            block = slice(first, first + count)
            values = source.part(first, count).read(torch.float32).numpy() if flattened is None else flattened[block]
            groups = (np.pad(values, (0, -count % size)) if count % size else values).reshape(-1, size)
            own = slice(first // size, first // size + len(groups))
            with np.errstate(all="ignore"):  # A scale that is not finite is refused later.
                rounded, scales[own] = self.round(groups, packing, None if kept is None else kept[own])
            codes[block] = rounded.ravel()[:count]

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(round_block, range(0, total, _BLOCK_VALUES)))
        if scale_file and kept is None:
            scale_file.keep(matrix.path, scales)
        return Codes.of_flattened(packing, codes.reshape(shape), scales)


class Int8(Rounding):
    """Integers with a float16 scale for each 32, which makes 8.5 bits a weight."""

    name = "int8"

    def packing(self, matrix: Matrix) -> Packing | None:
        if matrix.columns % GROUP_UNIT:
            return None
        return Packing(bits=8, columns=matrix.columns, group_size=GROUP_UNIT, scale_dtype="float16")

    def round(self, groups: Floats, packing: Packing, known: Floats | None) -> tuple[NDArray[np.uint8], Floats]:
        return _search(replace(packing, columns=GROUP_UNIT)).round(groups, known)


class Int4(Int8):
    """Sixteen integers, closest together near zero, at 4.5 bits a weight. The embedding and the head keep 8.5."""

    name = "int4"

    def packing(self, matrix: Matrix) -> Packing | None:
        packing = super().packing(matrix)
        return replace(packing, bits=4, table="int4") if packing and matrix.role == "layer" else packing


@cache
def _search(packing: Packing) -> "ScaleSearch":
    """A group's peak goes near either end of the levels, so its scale may be negative."""
    from lora_cache.models.formats.scale_search import ScaleSearch  # It imports Numba.

    if packing.bits == 8:
        return ScaleSearch(code_values(packing), np.linspace(-128, -113, 16, dtype=np.float32))
    near_ends = np.linspace(-35, -26, 10, dtype=np.float32), np.linspace(25, 32, 6, dtype=np.float32)
    return ScaleSearch(code_values(packing), np.concatenate(near_ends))


class Nf4(Rounding):
    """The codes that bitsandbytes gives a model that is loaded for QLoRA. It leaves the embedding and the head."""

    name = "nf4"

    def packing(self, matrix: Matrix) -> Packing | None:
        packing = Packing(bits=4, columns=matrix.columns, group_size=_NF4_GROUP, table="nf4")
        return packing if matrix.role == "layer" else None

    def round(self, groups: Floats, packing: Packing, known: Floats | None) -> tuple[NDArray[np.uint8], Floats]:
        scales, table = np.abs(groups).max(axis=1), code_values(packing)
        normalised = groups * (1 / np.where(scales, scales, 1))[:, None]
        codes = np.zeros(groups.shape, np.uint8)
        for midpoint in (table[:-1] + table[1:]) / 2:
            codes += normalised > midpoint
        return codes, scales
