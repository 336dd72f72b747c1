"""Works out RoPE's rotations for each row of a step."""

import numpy as np

from lora_cache.models.spec import RopeSpec
from lora_cache.step.batch import Batch


class Rotations:
    """A row of `table` has the cosines, then the sines, and then the factor of the queries."""

    def __init__(self, rope: RopeSpec, most_rows: int) -> None:
        self._rope = rope
        self._short = np.array(rope.inverse_frequencies, np.float32)
        self._long = np.array(rope.long_frequencies or rope.inverse_frequencies, np.float32)
        self.table = np.ones((most_rows, 2 * len(self._short) + 1), np.float32)

    def fill(self, batch: Batch) -> None:
        rope, half, table = self._rope, len(self._short), self.table[: len(batch.positions)]
        frequencies = (
            self._short if batch.long_rows is None else np.where(batch.long_rows[:, None], self._long, self._short)
        )
        angles = batch.positions.astype(np.float32)[:, None] * frequencies
        table[:, :half], table[:, half:-1] = np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude
        if rope.query_growth:
            table[:, -1] = 1 + rope.query_growth * np.log1p(batch.positions // rope.original_length)
