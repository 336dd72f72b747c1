"""Reads safetensors files one range of rows at a time.

The files are not memory-mapped, because each page that was touched would count as resident memory.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import parse_object, quoted, refuse_lfs_pointer

# These limits grow in proportion for a model that has more than MAX_TENSORS / _TENSORS_PER_TARGET modules.
MAX_HEADER_BYTES = 4 << 20
MAX_TENSORS = 16_384
_TENSORS_PER_TARGET = 4
BLOCK_VALUES = 1 << 20
# Torch handles up to this many values on the calling thread. For more, it wakes OpenMP's workers, which then spin.
SERIAL_VALUES = 32_768

FLOAT_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
DTYPES = FLOAT_DTYPES | {"I8": torch.int8, "U8": torch.uint8, "I32": torch.int32, "I64": torch.int64}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in an open file."""

    name: str
    dtype: str  # This is the name that safetensors uses, such as "BF16".
    shape: tuple[int, ...]
    descriptor: int
    offset_bytes: int

    def part(self, first_value: int, *shape: int) -> "StoredTensor":
        offset_bytes = self.offset_bytes + first_value * DTYPES[self.dtype].itemsize
        return StoredTensor(self.name, self.dtype, shape, self.descriptor, offset_bytes)

    def rows(self, first: int, count: int) -> "StoredTensor":
        return self.part(first * math.prod(self.shape[1:]), count, *self.shape[1:])

    def blocks(self) -> Iterator[tuple[int, "StoredTensor"]]:
        """Splits the tensor into ranges of rows of a bounded size, and yields each with the index of its first row."""
        step = max(1, BLOCK_VALUES // max(1, math.prod(self.shape[1:])))
        for first in range(0, self.shape[0], step):
            yield first, self.rows(first, min(step, self.shape[0] - first))

    def read_bits(self) -> NDArray[np.integer]:
        values = np.empty(self.shape, f"i{DTYPES[self.dtype].itemsize}")
        unread, offset_bytes = values.reshape(-1).view(np.uint8).data, self.offset_bytes
        while unread:
            count = os.preadv(self.descriptor, [unread], offset_bytes)
            if count == 0:
                raise InvalidArgumentError(f"the file was cut short while {quoted(self.name)} was being read")
            unread, offset_bytes = unread[count:], offset_bytes + count
        return values

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.from_numpy(self.read_bits()).view(DTYPES[self.dtype])
        return values if dtype is None else cast(values, dtype)

    def require_floats(self) -> None:
        if self.dtype not in FLOAT_DTYPES:
            raise InvalidArgumentError(
                f"{quoted(self.name)} holds {self.dtype} values; quantised and integer weights are not supported"
            )


@dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """A float32 tensor whose rows are computed when they are read. It has the name of the tensor that it comes from."""

    compute: Callable[[int, int], NDArray[np.float32]]  # This takes the first row and the number of rows.
    first_row: int = 0

    @classmethod
    def of(
        cls, name: str, shape: tuple[int, ...], compute: Callable[[int, int], NDArray[np.float32]]
    ) -> "ComputedTensor":
        return cls(name, "F32", shape, descriptor=-1, offset_bytes=0, compute=compute)

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...], values: Callable[[], NDArray[np.float32]]) -> "ComputedTensor":
        """Makes a small tensor, which is computed whole when it is first read."""
        once = cache(values)
        return cls.of(name, shape, lambda first, count: once()[first : first + count].copy())

    def rows(self, first: int, count: int) -> "ComputedTensor":
        return replace(self, shape=(count, *self.shape[1:]), first_row=self.first_row + first)

    def read_bits(self) -> NDArray[np.integer]:
        with np.errstate(all="ignore"):  # Values that are not finite are refused when they are converted.
            return np.ascontiguousarray(self.compute(self.first_row, self.shape[0])).view(np.int32)


def bits(values: Tensor) -> NDArray[np.integer]:
    """Views a tensor as a numpy array of integers. Numpy has no bfloat16, but it copies on the calling thread."""
    return values.view(_BITS[values.dtype.itemsize]).numpy()


def scratch(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocates a short-lived tensor through numpy.

    Numpy's freed blocks are reused, while those of `torch.empty` are aligned and fragment the heap.
    """
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def cast(values: Tensor, dtype: torch.dtype, *, overwrite: bool = False) -> Tensor:
    """Computes `values.to(dtype)` for a contiguous tensor, using only the calling thread."""
    if values.dtype == dtype:
        return values
    # Torch converts between two 16-bit types three times faster by way of float32.
    by_way_of = torch.float32 if values.dtype.itemsize == dtype.itemsize else values.dtype
    if values.numel() <= SERIAL_VALUES:
        return values.to(by_way_of).to(dtype)
    in_place = overwrite and values.dtype.itemsize == dtype.itemsize
    result = values.view(dtype) if in_place else scratch(values.shape, dtype)
    for source, target in zip(values.view(-1).split(SERIAL_VALUES), result.view(-1).split(SERIAL_VALUES), strict=True):
        target.copy_(source if by_way_of == values.dtype else source.to(by_way_of))
    return result


@contextmanager
def open_tensors(path: Path, what: str, targets: int = 0) -> Iterator[dict[str, StoredTensor]]:
    """`targets` is the number of modules that the file may have tensors for."""
    most_tensors = max(MAX_TENSORS, _TENSORS_PER_TARGET * targets)
    try:
        file = path.open("rb")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {what}: {error.strerror}") from None
    with file:
        header_bytes = _header_bytes(file.read(64), what, MAX_HEADER_BYTES * most_tensors // MAX_TENSORS)
        try:
            with safe_open(path, "numpy", backend="pread"):  # Opening checks every shape and offset in the file.
                pass
        except SafetensorError as error:
            raise InvalidArgumentError(
                f"{what} is a damaged or incomplete safetensors file: {quoted(str(error))}"
            ) from None
        file.seek(8)
        header = parse_object(file.read(header_bytes), f"the header of {what}")
        header.pop("__metadata__", None)
        if len(header) > most_tensors:
            raise InvalidArgumentError(f"{what} holds {len(header)} tensors; the limit is {most_tensors}")
        if not all(isinstance(entry, dict) and isinstance(entry["dtype"], str) for entry in header.values()):
            raise InvalidArgumentError(f"{what} has a malformed safetensors header")
        start = 8 + header_bytes
        yield {
            name: StoredTensor(
                name, entry["dtype"], tuple(entry["shape"]), file.fileno(), start + entry["data_offsets"][0]
            )
            for name, entry in header.items()
        }


def _header_bytes(start: bytes, what: str, most_bytes: int) -> int:
    refuse_lfs_pointer(start, what)
    if not start:
        raise InvalidArgumentError(f"{what} is empty")
    if start[8:9] != b"{":
        if start.startswith((b"PK\x03\x04", b"\x80")):
            raise InvalidArgumentError(
                f"{what} is a pickle, which a server never opens: name it adapter_model.bin for the client to convert"
            )
        raise InvalidArgumentError(f"{what} is {'a GGUF file, ' if start.startswith(b'GGUF') else ''}not safetensors")
    count = int.from_bytes(start[:8], "little")
    if count > most_bytes:
        raise InvalidArgumentError(f"{what} has a safetensors header of {count} bytes; the limit is {most_bytes}")
    return count
