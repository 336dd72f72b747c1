"""An adapter's weights, whichever format they came in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from lora_cache.adapters.layout import LoraShape, SavedLayout
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.spec import Module
from lora_cache.models.tensor_file import StoredTensor


@dataclass(frozen=True, kw_only=True)
class ModuleWeights:
    """One module's adapter weights. Their shapes have been checked, and their values are still in the file."""

    module: Module
    scale: float
    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    bias: StoredTensor | None = None
    magnitude: StoredTensor | None = None  # This is DoRA's magnitude vector, m.
    gain: StoredTensor | None = None  # TensorRT-LLM saves this instead: m already divided by the norm.
    row_order: tuple[int, ...] | None = None  # This reorders B and the vectors, as `Module.row_order` does.

    @property
    def shape(self) -> LoraShape:
        has_gain = self.magnitude is not None or self.gain is not None
        return LoraShape(self.a.shape[0], self.scale, has_gain, self.bias is not None)

    def product_is_zero(self) -> bool:
        """Says whether the scale, A or B is all zero. For a trained module, it reads only one block of each matrix."""
        return not (self.scale and all(any(floats(b).any() for _, b in each.blocks()) for each in (self.a, self.b)))


@dataclass(frozen=True)
class AdapterWeights:
    modules: list[ModuleWeights]
    saved_layout: SavedLayout | None = None
    saved_tensors: Sequence[StoredTensor] = ()  # End to end, these make the piece that `saved_layout` describes.
    saved_names: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def floats(stored: StoredTensor) -> NDArray[np.float32]:
    stored.require_floats()
    return stored.read(torch.float32).numpy()


def dora_gain(weights: ModuleWeights, magnitude: StoredTensor, base: Mapping[str, StoredTensor]) -> NDArray[np.float64]:
    """Computes DoRA's factor, m / rownorm(W + scale * B A), reading W one block at a time."""
    module = weights.module
    matrix = base.get(f"{module.path}.weight")
    shape = (module.inputs, module.outputs) if module.stored_transposed else (module.outputs, module.inputs)
    if matrix is None or matrix.shape != shape:
        raise InvalidArgumentError(f"DoRA needs the base weights of {module.path}, which the model's files lack")
    a, b = floats(weights.a), floats(weights.b)
    squares = np.zeros(module.outputs)
    for first, block in matrix.blocks():
        rows = slice(first, first + block.shape[0])
        if module.stored_transposed:
            squares += np.square(floats(block) + weights.scale * (b @ a[:, rows]).T).sum(axis=0, dtype=np.float64)
        else:
            squares[rows] = np.square(floats(block) + weights.scale * (b[rows] @ a)).sum(axis=1, dtype=np.float64)
    return np.where(np.isfinite(squares), floats(magnitude) / np.sqrt(squares), np.nan)
