"""The formats of --quantize, which round a model's plain weights as they load."""

import math
from abc import abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray

from lora_cache.models.formats.base import Codes, Matrix, Tensors, WeightFormat, stored
from lora_cache.models.formats.packed import code_values
from lora_cache.models.spec import GROUP_UNIT, Packing

Floats = NDArray[np.float32]
# This many values are rounded at once, so that they stay in the processor's cache.
_BLOCK_VALUES = 1 << 17
_NF4_GROUP = 64


class Rounding(WeightFormat):
    """Rounds each group of consecutive values of the flattened matrix by itself."""

    marker = "weight"

    @abstractmethod
    def round(self, groups: Floats, packing: Packing) -> tuple[NDArray[np.uint8], Floats]:
        """Takes a row for each group, and returns their codes and a scale for each."""

    def holds(self, tensors: Tensors, matrix: Matrix) -> bool:
        return super().holds(tensors, matrix) and self.packing(matrix) is not None

    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        packing, shape = self.packing(matrix), (matrix.rows, matrix.columns)
        assert packing is not None
        source = stored(tensors, f"{matrix.path}.weight", *(shape[::-1] if matrix.transposed else shape))
        source.require_floats()
        flattened = source.read(torch.float32).numpy().T.ravel() if matrix.transposed else None
        total, size = math.prod(shape), packing.group_size
        codes, scales = np.empty(total, np.uint8), np.empty(-(-total // size), np.float32)
        for first in range(0, total, _BLOCK_VALUES):
            count = min(_BLOCK_VALUES, total - first)
            block = slice(first, first + count)
            values = source.part(first, count).read(torch.float32).numpy() if flattened is None else flattened[block]
            groups = (np.pad(values, (0, -count % size)) if count % size else values).reshape(-1, size)
            with np.errstate(all="ignore"):  # A scale that is not finite is refused later.
                rounded, scales[first // size :][: len(groups)] = self.round(groups, packing)
            codes[block] = rounded.ravel()[:count]
        return Codes.of_flattened(packing, codes.reshape(shape), scales)


class Int8(Rounding):
    """Integers with a float16 scale for each 32, which makes 8.5 bits a weight."""

    name, bits = "int8", 8

    def packing(self, matrix: Matrix) -> Packing | None:
        if matrix.columns % GROUP_UNIT:
            return None
        bits = self.bits if matrix.role == "layer" else 8
        return Packing(bits=bits, columns=matrix.columns, group_size=GROUP_UNIT, scale_dtype="float16")

    def round(self, groups: Floats, packing: Packing) -> tuple[NDArray[np.uint8], Floats]:
        """The value of the largest magnitude takes the lowest code that is used, so a scale may be negative."""
        middle = 1 << packing.bits - 1
        lowest = max(-middle, -127)  # Integer kernels cannot negate -128.
        largest = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
        scales = (largest / lowest).astype(np.float16).astype(np.float32)
        levels = np.rint(groups / np.where(scales, scales, np.inf)).clip(lowest, middle - 1)
        return (levels + middle).astype(np.uint8), scales[:, 0]


class Int4(Int8):
    """As int8, with 4.5 bits a weight. The embedding and the head, which suffer most, keep 8.5."""

    name, bits = "int4", 4


class Nf4(Rounding):
    """The codes that bitsandbytes gives a model that is loaded for QLoRA. It leaves the embedding and the head."""

    name = "nf4"

    def packing(self, matrix: Matrix) -> Packing | None:
        packing = Packing(bits=4, columns=matrix.columns, group_size=_NF4_GROUP, table="nf4")
        return packing if matrix.role == "layer" else None

    def round(self, groups: Floats, packing: Packing) -> tuple[NDArray[np.uint8], Floats]:
        scales, table = np.abs(groups).max(axis=1), code_values(packing)
        normalised = groups * (1 / np.where(scales, scales, 1))[:, None]
        codes = np.zeros(groups.shape, np.uint8)
        for midpoint in (table[:-1] + table[1:]) / 2:
            codes += normalised > midpoint
        return codes, scales
