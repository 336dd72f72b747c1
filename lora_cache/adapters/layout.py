"""Describes where an adapter's values lie in memory.

An adapter is a list of *pieces* that the pool places one by one. Piece j is *rank row* j: for each module whose rank
exceeds j, row j of A and then column j of B. Modules are ordered by falling rank, so a module has the same offset in
every row that holds it. A last piece holds the DoRA and bias vectors, if there are any. Nothing is padded.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lora_cache.models.spec import ModelSpec

# These are the columns of `Layout.modules`. Offsets count values, and a missing vector's offset is ABSENT.
RANK, ROW_OFFSET, GAIN_OFFSET, BIAS_OFFSET = range(4)
MODULE_COLUMNS = 4
ABSENT = -1


@dataclass(frozen=True)
class LoraShape:
    """The form of one module's adapter, which computes y = (1 + gain) * (Wx + scale * (B A x + bias)) + b."""

    rank: int
    scale: float
    # DoRA has a gain. Its factor is stored minus one, because 16-bit floats are most precise near zero.
    has_gain: bool = False
    has_bias: bool = False


@dataclass(frozen=True, eq=False)
class Layout:
    """The offsets of an adapter's modules. Adapters of the same shape share one layout, so compare by identity."""

    # The shape is [targets, MODULE_COLUMNS]. A module that the adapter does not target has rank 0.
    modules: NDArray[np.int64]
    scales: NDArray[np.float32]  # [targets]
    piece_values: tuple[int, ...]
    max_rank: int  # This is also the index of the piece that holds the vectors.


def lay_out(spec: ModelSpec, shapes: Mapping[str, LoraShape]) -> Layout:
    """Returns the layout of an adapter. `shapes` is keyed by module path."""
    targeted = sorted((spec.target_index[path], shape) for path, shape in shapes.items())
    sized = tuple((index, spec.targets[index].inputs, spec.targets[index].outputs, shape) for index, shape in targeted)
    return _shared_layout(len(spec.targets), sized)


@lru_cache(maxsize=256)
def _shared_layout(targets: int, sized: tuple[tuple[int, int, int, LoraShape], ...]) -> Layout:
    modules = np.tile(np.array([0, 0, ABSENT, ABSENT], np.int64), (targets, 1))
    scales = np.zeros(targets, np.float32)
    max_rank = max(shape.rank for *_, shape in sized)
    row_values = np.zeros(max_rank, np.int64)
    vector_values = 0
    for index, inputs, outputs, shape in sorted(sized, key=lambda module: -module[-1].rank):
        modules[index, RANK], modules[index, ROW_OFFSET], scales[index] = shape.rank, row_values[0], shape.scale
        row_values[: shape.rank] += inputs + outputs
        for column, present in ((GAIN_OFFSET, shape.has_gain), (BIAS_OFFSET, shape.has_bias)):
            if present:
                modules[index, column] = vector_values
                vector_values += outputs
    pieces = (*row_values.tolist(), *([vector_values] if vector_values else []))
    return Layout(modules, scales, pieces, max_rank)


@dataclass(frozen=True, kw_only=True)
class AdapterDescription:
    """Everything about a checked adapter except its values."""

    digest: str
    layout: Layout
    piece_bytes: tuple[int, ...]
    target_modules: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    labels: int = 0  # This is how many logits a classifier gives. Any other adapter has 0.
    invocation_tokens: tuple[int, ...] = ()  # An activated LoRA acts from the last place where a prompt has these.

    @property
    def size_bytes(self) -> int:
        return sum(self.piece_bytes)
