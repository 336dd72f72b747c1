"""Cuts an adapter's image into the images of its shards, one for each device."""

import io
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lora_cache.adapters.layout import ABSENT, BIAS_OFFSET, GAIN_OFFSET, RANK, Layout
from lora_cache.models.sharding import shard_spec, workable_device_counts
from lora_cache.models.spec import ModelSpec

# These are the columns of a table of runs. A run is a range of the whole image, and a shard's runs make up its image.
_START, _SIZE, _ZEROED = range(3)


class ShardWriter(io.BufferedIOBase):
    """A file that accepts the whole image, in any order, and writes the shards' images end to end into `target`."""

    def __init__(
        self, target: io.BufferedIOBase, layout: Layout, spec: ModelSpec, devices: int, value_bytes: int
    ) -> None:
        self._target, self._position = target, 0
        self._shards, shard_start = [], 0
        for rank in range(devices):
            runs = _runs(layout, shard_spec(spec, devices, rank))
            starts, sizes = runs[:, _START] * value_bytes, runs[:, _SIZE] * value_bytes
            self._shards.append((starts, starts + sizes, runs[:, _ZEROED], shard_start + sizes.cumsum() - sizes))
            shard_start += sizes.sum()

    def seek(self, position: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = position
        return position

    def write(self, data: Any, /) -> int:
        given, start = memoryview(data).cast("B"), self._position
        self._position += len(given)
        for starts, ends, zeroed, targets in self._shards:
            met = slice(ends.searchsorted(start, "right"), starts.searchsorted(self._position))
            if met.start < met.stop:
                lows, highs = ((bounds[met] - start).clip(0, len(given)).tolist() for bounds in (starts, ends))
                parts = zip(lows, highs, zeroed[met].tolist(), strict=True)
                self._target.seek(int(targets[met.start] + max(0, start - starts[met.start])))
                self._target.write(
                    b"".join(bytes(high - low) if zero else given[low:high] for low, high, zero in parts)
                )
        return len(given)


def _runs(layout: Layout, shard: ModelSpec) -> NDArray[np.int64]:
    """Returns the ranges of the whole image that make up a shard's image, counted in values.

    They are in rising order, because both layouts order the modules alike and a shard keeps the order of outputs.
    """
    in_a_row, vectors = [], []
    for module, (rank, offset, gain_offset, bias_offset) in zip(shard.targets, layout.modules.tolist(), strict=True):
        cut = module.cut
        assert cut is not None
        if rank:
            in_a_row.append((offset + cut.inputs.start, len(cut.inputs), False, rank))
            in_a_row += [(offset + cut.whole.inputs + each.start, len(each), False, rank) for each in cut.outputs]
        for first, zeroed in ((gain_offset, False), (bias_offset, not cut.adds_biases)):
            if first != ABSENT:
                vectors += [(first + each.start, len(each), zeroed) for each in cut.outputs]
    row = np.array(sorted(in_a_row), np.int64)
    pieces = [row[row[:, -1] > index, :-1] for index in range(layout.max_rank)]
    pieces.append(np.array(sorted(vectors), np.int64).reshape(-1, 3))
    for piece, piece_start in zip(pieces, accumulate(layout.piece_values, initial=0), strict=False):
        piece[:, _START] += piece_start
    if layout.saved and (values := layout.saved.values):
        pieces.append(np.array([(sum(layout.piece_values) - values, values, False)], np.int64))
    return np.concatenate(pieces)


def values_by_devices(spec: ModelSpec, layout: Layout) -> dict[int, int]:
    """Maps each workable number of devices to the adapter's values on one device. `layout` may be any shard's."""
    ranks, vectors = layout.modules[:, RANK], (layout.modules[:, [GAIN_OFFSET, BIAS_OFFSET]] != ABSENT).sum(axis=1)
    saved = layout.saved.values if layout.saved else 0
    return {
        devices: int(ranks @ (inputs + outputs) + vectors @ outputs) + saved
        for devices, (inputs, outputs) in _sides_by_devices(spec).items()
    }


@lru_cache(maxsize=16)
def _sides_by_devices(spec: ModelSpec) -> dict[int, NDArray[np.int64]]:
    shards = {devices: shard_spec(spec, devices) for devices in workable_device_counts(spec)}
    return {n: np.array([(each.inputs, each.outputs) for each in shard.targets]).T for n, shard in shards.items()}
