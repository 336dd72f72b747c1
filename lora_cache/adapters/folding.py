"""Folds an adapter's saved modules and its LoRA into the few forms that the kernels know.

- A trained bias becomes part of its module's LoRA bias. A module that has no LoRA gets one of rank zero.
- A saved router becomes a LoRA of full rank, whose A is the change and whose B is the identity.
- A saved row of the embedding or the head has that module's LoRA merged into it, so it replaces the whole result. What
  remains of the LoRA is cut or padded to the base model's vocabulary.
- A classifier's head is a saved head with a row for each label.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lora_cache.adapters.layout import ABSENT, TOKEN_DIGITS, SavedLayout, SavedRows
from lora_cache.adapters.saved import OwnMatrix, SavedModules
from lora_cache.adapters.weights import AdapterWeights, ModuleWeights, dora_gain, floats
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.spec import ModelSpec, Module
from lora_cache.models.tensor_file import ComputedTensor, StoredTensor

_LARGEST_ALIGNMENT = 8

Floats = NDArray[np.float32]


def fold(
    lora: Mapping[str, ModuleWeights], saved: SavedModules, base: Mapping[str, StoredTensor], spec: ModelSpec
) -> AdapterWeights:
    """Returns the adapter as it is served. No values are read until its image is written."""
    modules, piece = dict(lora), _Piece()
    for path, change in saved.bias_changes.items():
        modules[path] = _with_bias(lora.get(path), spec.targets[spec.target_index[path]], change, base)
    for path, change in saved.router_changes.items():
        modules[path] = _as_lora(lora.get(path), spec.targets[spec.target_index[path]], change)
    keys = (f"{norm.path}.{kind}" for norm in spec.norms for kind in ("weight", "bias")) if saved.norms else ()
    norms = tuple(piece.add(saved.norms[key]) if key in saved.norms else ABSENT for key in keys)

    tables: list[SavedRows] = []
    last_matrix = None
    for end in (spec.embedding, spec.head):
        matrix = saved.matrices.get(end.path)
        if matrix and end.path in lora and (len(matrix.tokens) or saved.vocab_size != spec.vocab_size):
            matrix, modules[end.path] = _merged(matrix, lora[end.path], end)
        if matrix is None:
            tables.append(SavedRows(first_tail=spec.vocab_size))
        else:  # A head that is still tied shares the embedding's rows.
            tables.append(tables[0] if matrix is last_matrix else piece.add_rows(matrix))
        last_matrix = matrix

    layout = None
    if piece.values or saved.vocab_size != spec.vocab_size:
        layout = SavedLayout(piece.values, norms, tables[0], tables[1], saved.vocab_size, saved.labels)
    names = [path for path, matrix in saved.matrices.items() if len(matrix.tokens)]
    names = ["score" if saved.labels and path == spec.head.path else path for path in names]
    names += [key.rpartition(".")[0] for key in saved.norms] + ["bias"] * bool(saved.bias_changes)
    names += saved.router_changes
    saved_names = tuple(sorted({name.rpartition(".")[2] for name in names}))
    return AdapterWeights(list(modules.values()), layout, piece.tensors, saved_names)


class _Piece:
    """Collects the tensors of an adapter's last piece."""

    def __init__(self) -> None:
        self.tensors: list[StoredTensor] = []
        self.values = 0

    def add(self, tensor: StoredTensor) -> int:
        offset = self.values
        self.tensors.append(tensor)
        self.values += int(np.prod(tensor.shape))
        return offset

    def add_rows(self, matrix: OwnMatrix) -> SavedRows:
        (size, hidden), tokens = matrix.values.shape, matrix.tokens
        tail = int(np.count_nonzero(tokens == np.arange(size - len(tokens), size)))
        listed = tokens[: len(tokens) - tail]
        if len(listed) * (hidden + TOKEN_DIGITS) >= (size - tail) * hidden:  # Keeping every row takes less room.
            tokens, listed, tail = np.arange(size), listed[:0], size
        digits = (listed >> 8 * np.arange(TOKEN_DIGITS)[:, None] & 0xFF).ravel().astype(np.float32)
        padded = np.pad(digits, (0, -len(digits) % _LARGEST_ALIGNMENT))
        ids_offset = self.add(ComputedTensor.whole(matrix.values.name, padded.shape, lambda: padded))
        rows_offset = self.add(_some_rows(matrix.values, tokens))
        return SavedRows(ids_offset, rows_offset, len(listed), size - tail, tail)


def _some_rows(matrix: StoredTensor, tokens: NDArray[np.int64]) -> StoredTensor:
    def compute(first: int, count: int) -> Floats:
        wanted = tokens[first : first + count]
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        return np.concatenate([floats(matrix.rows(int(run[0]), len(run))) for run in runs])

    return ComputedTensor.of(matrix.name, (len(tokens), matrix.shape[1]), compute)


def _with_bias(
    lora: ModuleWeights | None, module: Module, change: StoredTensor, base: Mapping[str, StoredTensor]
) -> ModuleWeights:
    """Returns a module's weights with a change of its bias. Kernels multiply a LoRA bias by the scale and the gain."""
    if lora is None:
        a, b = _zeros(change.name, 0, module.inputs), _zeros(change.name, module.outputs, 0)
        return ModuleWeights(module=module, scale=1.0, a=a, b=b, bias=change, row_order=module.row_order)
    weights = lora if lora.scale else replace(lora, scale=1.0, b=_zeros(lora.b.name, *lora.b.shape), bias=None)

    def bias() -> Floats:
        gain = dora_gain(weights, weights.magnitude, base) if weights.magnitude else 1.0
        own = floats(weights.bias) if weights.bias else 0.0
        return np.asarray(own + floats(change) / (weights.scale * gain), np.float32)

    return replace(weights, bias=ComputedTensor.whole(change.name, change.shape, bias))


def _as_lora(lora: ModuleWeights | None, module: Module, change: StoredTensor) -> ModuleWeights:
    if lora is not None:
        raise InvalidArgumentError(f"{module.path} is both saved whole and adapted by LoRA; remove one of the two")
    size = module.outputs
    identity = ComputedTensor.whole(change.name, (size, size), lambda: np.eye(size, dtype=np.float32))
    return ModuleWeights(module=module, scale=1.0, a=change, b=identity)


def _merged(matrix: OwnMatrix, lora: ModuleWeights, end: Module) -> tuple[OwnMatrix, ModuleWeights]:
    """Returns the embedding or the head with its LoRA merged in, and that LoRA in the base model's shape."""
    if lora.bias and len(matrix.tokens):
        raise InvalidArgumentError(
            f"lora_bias on {end.path} cannot be served with added or changed rows of it; "
            "train with that module in modules_to_save instead of target_modules"
        )
    is_embedding, rank = end.stored_transposed, lora.a.shape[0]
    a, b = cache(lambda: floats(lora.a)), cache(lambda: floats(lora.b))

    @cache
    def gain() -> Floats:
        if lora.magnitude is None:
            return np.ones(lora.module.outputs, np.float32)
        return dora_gain(lora, lora.magnitude, {f"{end.path}.weight": matrix.values}).astype(np.float32)

    def compute(first: int, count: int) -> Floats:
        rows, values = slice(first, first + count), floats(matrix.values.rows(first, count))
        if is_embedding:
            return np.asarray(gain() * (values + lora.scale * (b() @ a()[:, rows]).T), np.float32)
        return np.asarray(gain()[rows, None] * (values + lora.scale * (b()[rows] @ a())), np.float32)

    def fitted(source: StoredTensor, values: Callable[[], Floats], *shape: int) -> StoredTensor:
        def resized() -> Floats:
            kept = values()[tuple(map(slice, shape))]
            return np.pad(kept, [(0, wanted - has) for wanted, has in zip(shape, kept.shape, strict=True)])

        return ComputedTensor.whole(source.name, shape, resized)

    bias = lora.bias
    served = ModuleWeights(
        module=end,
        scale=lora.scale,
        a=fitted(lora.a, a, rank, end.inputs),
        b=fitted(lora.b, b, end.outputs, rank),
        bias=bias and fitted(bias, lambda: floats(bias), end.outputs),
        gain=lora.magnitude and fitted(lora.magnitude, gain, end.outputs),
    )
    return replace(matrix, values=ComputedTensor.of(matrix.values.name, matrix.values.shape, compute)), served


def _zeros(name: str, *shape: int) -> StoredTensor:
    return ComputedTensor.whole(name, shape, lambda: np.zeros(shape, np.float32))
