"""A quantised matrix as a back end receives it. `Packing`, in spec.py, defines its values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.spec import Packing

# These are the quantiles of a normal distribution that the QLoRA paper calls NormalFloat.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# The levels of --quantize int4 lie closest together near zero, as weights do. They span six bits, so that processors
# without VNNI can add eight products in 16 bits.
_INT4 = (-32, -26, -21, -17, -13, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29)
_FP4_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3)


@cache
def code_values(packing: Packing) -> NDArray[np.float32]:
    """Returns the number that each code stands for, before the zero point and the scale."""
    codes = np.arange(1 << packing.bits)
    match packing.table:
        case "int4":
            return np.array(_INT4, np.float32)
        case "nf4":
            return np.array(_NF4, np.float32)
        case "fp4":
            magnitudes = np.array(_FP4_TWELFTHS, np.float32) / 12
            return np.concatenate([magnitudes, -magnitudes])
        case "e4m3":
            return torch.from_numpy(codes.astype(np.uint8)).view(torch.float8_e4m3fn).float().numpy()
    return (codes if packing.has_zeros else codes - len(codes) // 2).astype(np.float32)


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A matrix with a row for each output, or for each token of an embedding."""

    packing: Packing
    codes: Tensor  # uint8 [rows, columns * bits / 8]. Of two 4-bit codes, the first is in the low half of the byte.
    scales: Tensor  # [rows, groups], in `packing.scale_dtype`
    zeros: Tensor | None = None  # uint8 [rows, groups], if `packing.has_zeros`
    order: Tensor | None = None  # int32 [columns], if `packing.gathers`: the input that each column multiplies

    def to(self, device: torch.device) -> "PackedMatrix":
        zeros, order = (None if each is None else each.to(device) for each in (self.zeros, self.order))
        return PackedMatrix(self.packing, self.codes.to(device), self.scales.to(device), zeros, order)

    def dequantised(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Returns these rows as float32 [rows, columns]. The columns stay in their packed order."""
        codes = self.codes[rows]
        if self.packing.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        table = torch.from_numpy(code_values(self.packing)).to(codes.device)
        values: Tensor = table[codes.int()].unflatten(1, (-1, self.packing.group_size))
        if self.zeros is not None:
            values -= self.zeros[rows][..., None]
        return values.mul_(self.scales[rows][..., None]).flatten(1)


def stacked(parts: Sequence[PackedMatrix], first_path: str) -> PackedMatrix:
    """Joins the rows of matrices that have the same input and the same packing."""
    first, *others = parts
    if not others:
        return first
    if first.order is not None and not all(each.order is not None and each.order.equal(first.order) for each in others):
        raise InvalidArgumentError(
            f"{first_path} and the modules that share its input order their columns differently (g_idx), "
            "which is not supported: quantise the model again without desc_act"
        )

    def joined(name: str) -> Tensor:
        return torch.from_numpy(np.concatenate([getattr(each, name).numpy() for each in parts]))

    zeros = None if first.zeros is None else joined("zeros")
    return replace(first, codes=joined("codes"), scales=joined("scales"), zeros=zeros)
