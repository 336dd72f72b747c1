"""What the formats of published checkpoints share: their lists of modules, and the ways to read their tensors."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.formats.base import Matrix, Tensors, stored
from lora_cache.models.json_file import Fields, quoted

WEIGHTS_ONLY = (
    "Only this checkpoint's weights are served as it describes. Its own runtime also rounds the activations, "
    "so its answers there differ slightly."
)
_E4M3_NAN = 0x7F


def unsupported(config: Fields, name: str, supported: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{config.what}: {name} {quoted(config.get(name))} is not supported, only {supported}. "
        "Serve the model that it was made from, with --quantize if it must be small."
    )


def choice(config: Fields, name: str, default: str | None, *supported: str) -> str:
    """Returns a field in lower case, or refuses it by name."""
    if (value := str(config.get(name, default)).lower()) not in supported:
        raise unsupported(config, name, ", ".join(supported))
    return value


def refuse_set(config: Fields, *names: str) -> None:
    for name in filter(config.get, names):
        raise unsupported(config, name, "checkpoints without it")


def strings(config: Fields, name: str) -> list[str]:
    values = config.get(name, [])
    if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
        raise config.wrong(name, "a list of names")
    return values


def pattern(text: str, config: Fields) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError):
        raise InvalidArgumentError(f"{config.what}: {quoted(text)} is not a valid regular expression") from None


class ModuleList:
    """A config's list of modules. An entry is a run of a path's parts, a path's end, or a regex for its start.

    Libraries and their versions differ in which of these they accept. Accepting all is safe for a list of unquantised
    modules, because a quantised matrix that it wrongly covers is still read correctly, into plain floats.
    """

    def __init__(self, config: Fields, *names: str) -> None:
        self._entries = tuple(filter(None, (entry for name in names for entry in strings(config, name))))
        self._starts = [pattern(rf"(?:{entry})(?:(?<=\.)|\.|$)", config) for entry in self._entries]

    def __contains__(self, matrix: Matrix) -> bool:
        return any(
            name.endswith(self._entries)
            or any(f".{entry}." in f".{name}." for entry in self._entries)
            or any(start.match(name) for start in self._starts)
            for name in matrix.saved_names
        )


def group_size(config: Fields, default: int | None = None) -> int | None:
    """Returns the config's `group_size`, or None if a group is a whole row."""
    return None if config.get("group_size", default) == -1 else config.count("group_size", default)


def tile(config: Fields, name: str) -> tuple[int, int]:
    """Returns the rows and the columns that share one scale."""
    sides = config.get(name)
    if not isinstance(sides, list) or len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise config.wrong(name, "two whole numbers above 0")
    return sides[0], sides[1]


def read_floats(tensors: Tensors, name: str, *shape: int) -> NDArray[np.float32]:
    tensor = stored(tensors, name, *shape)
    tensor.require_floats()
    return tensor.read(torch.float32).numpy()


def read_integers(tensors: Tensors, name: str, dtype: str, *shape: int) -> NDArray[np.integer]:
    """Reads the bits of a tensor that must have this safetensors dtype, as signed integers."""
    tensor = stored(tensors, name, *shape)
    if tensor.dtype != dtype:
        raise InvalidArgumentError(f"{name} holds {quoted(tensor.dtype)} values, but config.json implies {dtype}")
    return tensor.read_bits()


def read_signed(tensors: Tensors, name: str, bits: int, *shape: int) -> NDArray[np.uint8]:
    """Reads signed integers that take a byte each, as codes."""
    codes = read_integers(tensors, name, "I8", *shape).view(np.uint8) + np.uint8(1 << bits - 1)
    if int(codes.max()) >> bits:
        raise InvalidArgumentError(f"{name} has values that need more than the {bits} bits that config.json gives")
    return codes


def read_e4m3(tensors: Tensors, matrix: Matrix) -> NDArray[np.uint8]:
    codes = read_integers(tensors, f"{matrix.path}.weight", "F8_E4M3", matrix.rows, matrix.columns).view(np.uint8)
    if (codes & _E4M3_NAN).max() == _E4M3_NAN:
        raise InvalidArgumentError(f"{matrix.path}.weight has a value that is NaN")
    return codes


def read_tiled_scales(tensors: Tensors, name: str, matrix: Matrix, sides: Sequence[int]) -> NDArray[np.float32]:
    """Reads a scale for each tile of these rows and columns, and returns them as [rows, groups]."""
    shape = -(-matrix.rows // sides[0]), -(-matrix.columns // sides[1])
    saved = tensors[name].shape if name in tensors else shape
    is_squeezed = shape[1] == 1 and saved in (shape[:1], () if shape[0] == 1 else None)
    scales = read_floats(tensors, name, *(saved if is_squeezed else shape)).reshape(shape)
    return scales[np.arange(matrix.rows) // sides[0]]


def unpacked(words: NDArray[np.integer], bits: int) -> NDArray[np.uint8]:
    """Splits the words of each row into their codes, from the lowest bits up."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    codes = np.empty((*octets.shape[:-1], 2 * octets.shape[-1]), np.uint8)
    codes[..., ::2], codes[..., 1::2] = octets & 15, octets >> 4
    return codes


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def read_column_groups(tensors: Tensors, name: str, matrix: Matrix, size: int) -> NDArray[np.integer] | None:
    """Reads each column's group. It returns None if the groups are runs of consecutive columns, as usual."""
    if name not in tensors:
        return None
    groups, usual = read_integers(tensors, name, "I32", matrix.columns), np.arange(matrix.columns) // size
    if not np.array_equal(np.sort(groups), usual):
        raise InvalidArgumentError(f"{name} does not form groups of {size:,} columns, as config.json implies")
    return None if np.array_equal(groups, usual) else groups
