"""Describes where an adapter's values lie in memory.

An adapter is a list of *pieces* that the pool places one by one. Piece j is *rank row* j: for each module whose rank
exceeds j, row j of A and then column j of B. Modules are ordered by falling rank, so a module has the same offset in
every row that holds it. The next piece holds the DoRA and bias vectors, and a last piece the saved modules, if there
are any. Nothing is padded.
"""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from lora_cache.models.spec import ModelSpec
from lora_cache.models.text_settings import TextSettings

# These are the columns of `Layout.modules`. Offsets count values, and a missing vector's offset is ABSENT.
RANK, ROW_OFFSET, GAIN_OFFSET, BIAS_OFFSET = range(4)
MODULE_COLUMNS = 4
ABSENT = -1

# Every row of logits has room for this many tokens beyond the base model's.
MAX_ADDED_TOKENS = 1024
# A token id is stored as this many digits in base 256, which every serving dtype holds exactly.
TOKEN_DIGITS = 3


@dataclass(frozen=True)
class LoraShape:
    """The form of one module's adapter, which computes y = (1 + gain) * (Wx + scale * (B A x + bias)) + b."""

    rank: int
    scale: float
    # DoRA has a gain. Its factor is stored minus one, because 16-bit floats are most precise near zero.
    has_gain: bool = False
    has_bias: bool = False


@dataclass(frozen=True)
class SavedRows:
    """The rows of the embedding or the head that an adapter replaces or adds.

    The rows of the `listed` tokens come first. The rest belong to the *tail*: consecutive tokens that end the
    vocabulary, and so need no list. Added tokens are a tail, and so is a matrix that is saved whole.
    """

    ids_offset: int = 0  # The listed tokens are here in rising order, as [TOKEN_DIGITS, listed], lowest digit first.
    rows_offset: int = 0
    listed: int = 0
    first_tail: int = 0
    tail: int = 0

    @property
    def count(self) -> int:
        return self.listed + self.tail


@dataclass(frozen=True)
class SavedLayout:
    """The offsets of the saved modules in an adapter's last piece. Under tensor parallelism every device has it all."""

    values: int  # With none, there is no such piece: the adapter only has a smaller vocabulary.
    norms: tuple[int, ...]  # This is empty, or has the offsets of a weight and a bias for each of `ModelSpec.norms`.
    embedding: SavedRows
    head: SavedRows
    vocab_size: int
    labels: int  # A classifier's head has a row for each label, and none for tokens.

    @property
    def logit_columns(self) -> int:
        return self.labels or self.vocab_size


@dataclass(frozen=True, eq=False)
class Layout:
    """The offsets of an adapter's modules. Adapters of the same shape share one layout, so compare by identity."""

    # The shape is [targets, MODULE_COLUMNS]. A module that the adapter does not target has rank 0.
    modules: NDArray[np.int64]
    scales: NDArray[np.float32]  # [targets]
    piece_values: tuple[int, ...]
    max_rank: int  # This is also the index of the piece that holds the vectors.
    saved: SavedLayout | None = None

    @property
    def has_gains(self) -> bool:
        return bool((self.modules[:, GAIN_OFFSET] != ABSENT).any())


_IN_USE: WeakValueDictionary[Hashable, Layout] = WeakValueDictionary()


def lay_out(spec: ModelSpec, shapes: Mapping[str, LoraShape], saved: SavedLayout | None = None) -> Layout:
    """Returns the layout of an adapter. `shapes` is keyed by module path."""
    targeted = sorted((spec.target_index[path], shape) for path, shape in shapes.items())
    sized = [(index, spec.targets[index].inputs, spec.targets[index].outputs, shape) for index, shape in targeted]
    targets = len(spec.targets)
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
    pieces = (*row_values.tolist(), *filter(None, (vector_values, saved.values if saved else 0)))
    key = hashlib.sha256(modules.tobytes() + scales.tobytes()).digest(), pieces, saved
    return _IN_USE.setdefault(key, Layout(modules, scales, pieces, max_rank, saved))


@dataclass(frozen=True, kw_only=True)
class AdapterDescription:
    """Everything about a checked adapter except its values."""

    digest: str
    layout: Layout
    piece_bytes: tuple[int, ...]
    target_modules: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    saved_modules: tuple[str, ...] = ()  # These are the saved modules that differ from the base model's.
    vocab_size: int | None = None  # This is set if the adapter has resized the vocabulary.
    labels: int = 0  # This is how many logits a classifier gives. Any other adapter has 0.
    invocation_tokens: tuple[int, ...] = ()  # An activated LoRA acts from the last place where a prompt has these.
    text: TextSettings | None = None  # This is set if the adapter's tokenizer differs from the base model's.

    @property
    def size_bytes(self) -> int:
        return sum(self.piece_bytes)
