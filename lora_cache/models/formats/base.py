"""What every weight format provides: how a matrix will be held, from config.json alone, and then its codes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.families import saved_names
from lora_cache.models.formats.packed import PackedMatrix, code_values
from lora_cache.models.spec import GROUP_UNIT, LayerSpec, ModelSpec, Module, Packing, Stack, held_as_floats
from lora_cache.models.tensor_file import ComputedTensor, StoredTensor

Tensors = Mapping[str, StoredTensor]


class Matrix(NamedTuple):
    """A module's matrix, with a row for each output, or for each token of the embedding."""

    path: str
    rows: int
    columns: int
    role: Literal["embedding", "layer", "head"]
    saved_names: tuple[str, ...]  # A config may give the module any of these paths.
    transposed: bool = False  # As plain floats it is saved as [columns, rows].
    mixture_part: Literal["router", "expert"] | None = None


def matrix_of(spec: ModelSpec, module: Module) -> Matrix:
    names = saved_names(spec, module.path)
    if module.path == spec.embedding.path:
        return Matrix(module.path, module.inputs, module.outputs, "embedding", names)
    role: Literal["layer", "head"] = "head" if module.path == spec.head.path else "layer"
    return Matrix(
        module.path, module.outputs, module.inputs, role, names, module.stored_transposed, module.mixture_part
    )


@dataclass(frozen=True)
class Codes:
    """A whole quantised matrix as it loads, with a byte for each code and its columns in the inputs' order."""

    packing: Packing  # Here the groups need not divide the columns.
    codes: NDArray[np.uint8]  # [rows, columns]
    scales: NDArray[np.float32]  # [rows, groups]
    zeros: NDArray[np.uint8] | None = None  # [rows, groups]
    column_groups: NDArray[np.integer] | None = None  # This is each column's group, if the packing gathers.

    @classmethod
    def of_flattened(cls, packing: Packing, codes: NDArray[np.uint8], scales: NDArray[np.float32]) -> "Codes":
        """Takes a scale for each group of the flattened matrix, in which a group may go on into the next row."""
        size = math.gcd(packing.group_size, packing.columns)
        scales = scales.repeat(packing.group_size // size)[: codes.size // size]
        return cls(replace(packing, group_size=size), codes, scales.reshape(len(codes), -1))

    def floats(self, rows: slice = slice(None), columns: slice = slice(None)) -> NDArray[np.float32]:
        values, groups = code_values(self.packing).take(self.codes[rows, columns]), self._groups()[columns]
        if self.zeros is not None:
            values -= self.zeros[rows].take(groups, axis=1)
        values *= self.scales[rows].take(groups, axis=1)
        return values

    def packed(self, packing: Packing, rows: NDArray[np.integer] | slice, inputs: range) -> PackedMatrix:
        """Returns some rows and inputs in the form that a device holds."""
        codes, groups = self.codes[rows, inputs.start : inputs.stop], self._groups()[inputs.start : inputs.stop]
        order = None
        if packing.gathers:
            order, groups, is_padding = _sorted_columns(groups, packing)
            codes = codes.take(order, axis=1)
            codes[:, is_padding] = (
                1 << packing.bits - 1 if self.zeros is None else self.zeros[rows].take(groups[is_padding], axis=1)
            )
        groups = groups[:: packing.group_size]
        if packing.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << np.uint8(4)
        return PackedMatrix(
            packing,
            torch.from_numpy(np.ascontiguousarray(codes)),
            torch.from_numpy(self.scales[rows].take(groups, axis=1).astype(packing.scale_dtype, copy=False)),
            None if self.zeros is None else torch.from_numpy(self.zeros[rows].take(groups, axis=1)),
            None if order is None else torch.from_numpy(order),
        )

    def _groups(self) -> NDArray[np.integer]:
        if self.column_groups is not None:
            return self.column_groups
        return np.arange(self.codes.shape[1]) // self.packing.group_size


def _sorted_columns(
    groups: NDArray[np.integer], packing: Packing
) -> tuple[NDArray[np.int32], NDArray[np.integer], NDArray[np.bool_]]:
    """Sorts the inputs by group, and pads each group to whole packed groups.

    Returns each packed column's input, its group, and whether it is padding.
    """
    counts = np.bincount(groups)
    padded_counts = -(-counts // packing.group_size) * packing.group_size
    padded_counts[-1] += packing.columns - padded_counts.sum()
    column_groups = np.arange(len(counts)).repeat(padded_counts)
    first_columns = padded_counts.cumsum() - padded_counts
    is_padding = np.arange(packing.columns) >= (first_columns + counts)[column_groups]
    order = np.zeros(packing.columns, np.int32)
    order[~is_padding] = np.argsort(groups, kind="stable")
    return order, column_groups, is_padding


class WeightFormat(ABC):
    """One way to quantise a model's matrices."""

    name: str
    # A matrix is in this format if the checkpoint has the tensor whose name is the module's path, a dot and this.
    marker: str
    warnings: tuple[str, ...] = ()

    @abstractmethod
    def packing(self, matrix: Matrix) -> Packing | None:
        """Returns how the matrix is quantised, or None if it is left as it is. The groups need not divide a row."""

    @abstractmethod
    def read(self, tensors: Tensors, matrix: Matrix) -> Codes:
        """Reads a matrix from the checkpoint's tensors."""

    def holds(self, tensors: Tensors, matrix: Matrix) -> bool:
        return f"{matrix.path}.{self.marker}" in tensors

    def codes_name(self, tensors: Tensors, matrix: Matrix) -> str:
        """Returns the name of the tensor that has the matrix's codes."""
        return f"{matrix.path}.weight"


def with_format(spec: ModelSpec, weight_format: WeightFormat) -> ModelSpec:
    """Gives the spec's modules their packings.

    A stack whose modules are not quantised alike is held as floats, as are a layer's experts if they are not. A router
    always is: it is small, and its errors change which experts run.
    """
    unpacked: list[str] = []

    def common_packing(modules: Iterable[Module]) -> Packing | None:
        matrices = [matrix_of(spec, module) for module in modules]
        packing, *others = set(map(weight_format.packing, matrices))
        packing = None if others or packing is None else packing.of_inputs(matrices[0].columns)
        if packing is None:
            unpacked.extend(matrix.path for matrix in matrices if weight_format.packing(matrix))
        return packing

    def packed(stack: Stack, packing: Packing | None) -> Stack:
        return tuple(replace(module, packing=packing) for module in stack)

    def alone(module: Module) -> Module:
        return replace(module, packing=common_packing([module]))

    def layer(old: LayerSpec) -> LayerSpec:
        new = replace(old, qkv=packed(old.qkv, common_packing(old.qkv)), attention_out=alone(old.attention_out))
        up = common_packing(module for mlp in old.mlps for module in mlp.up)
        down = common_packing(mlp.down for mlp in old.mlps)
        return new.with_mlps(lambda mlp: replace(mlp, up=packed(mlp.up, up), down=replace(mlp.down, packing=down)))

    embedding = alone(spec.embedding)
    head = replace(spec.head, packing=embedding.packing) if spec.tied_head else alone(spec.head)
    layers = tuple(map(layer, spec.layers))
    unlike = "q, k and v, gate and up, or a layer's experts" if spec.mixtures else "q, k and v or gate and up"
    reason = f"their groups are not multiples of {GROUP_UNIT}, or {unlike} are not quantised alike"
    warnings = spec.warnings + weight_format.warnings + held_as_floats(unpacked, reason)
    spec = replace(spec, weight_format=weight_format.name, warnings=warnings)
    return replace(spec, embedding=embedding, head=head, layers=layers)


@dataclass(frozen=True, kw_only=True)
class QuantisedTensor(ComputedTensor):
    """A quantised matrix that reads as the plain float32 tensor that it stands for."""

    codes: Callable[[], Codes]
    source: StoredTensor  # The codes are read from this tensor of the file.


def quantised_tensors(
    spec: ModelSpec, weight_format: WeightFormat, tensors: Tensors
) -> Iterator[tuple[str, QuantisedTensor]]:
    """Yields each matrix that is in the format, under the name of its plain weight. It is read when it is used."""

    @lru_cache(maxsize=1)  # A matrix is read a block of rows at a time.
    def read(matrix: Matrix) -> Codes:
        codes = weight_format.read(tensors, matrix)
        if not np.isfinite(codes.scales).all():
            raise InvalidArgumentError(f"{matrix.path} has a scale in {weight_format.name} that is NaN or infinite")
        return codes

    def floats(matrix: Matrix, first: int, count: int) -> NDArray[np.float32]:
        wanted = slice(first, first + count)
        return read(matrix).floats(columns=wanted).T if matrix.transposed else read(matrix).floats(wanted)

    for matrix in (matrix_of(spec, module) for module in spec.modules):
        if weight_format.holds(tensors, matrix):
            name, shape = f"{matrix.path}.weight", (matrix.rows, matrix.columns)
            shape = shape[::-1] if matrix.transposed else shape
            source = stored(tensors, weight_format.codes_name(tensors, matrix))
            compute, codes = partial(floats, matrix), partial(read, matrix)
            yield name, QuantisedTensor(name, "F32", shape, -1, 0, compute, codes=codes, source=source)


def stored(tensors: Tensors, name: str, *shape: int) -> StoredTensor:
    """Returns the checkpoint's tensor of this name, which must have the shape if one is given."""
    if name not in tensors:
        raise InvalidArgumentError(f"the model's weights lack {name}, which its config.json implies")
    if shape and (found := tensors[name].shape) != shape:
        raise InvalidArgumentError(f"{name} has shape {list(found)}, but config.json implies {list(shape)}")
    return tensors[name]
