"""Keeps the scales that --quantize has searched for, because each DoRA adapter needs the quantised weights again."""

import contextlib
import os
import tempfile
import threading
import weakref
from functools import cached_property
from typing import IO

import numpy as np
from numpy.typing import NDArray

_WRITING = threading.Lock()  # It is not an attribute, because a checkpoint is pickled for the other ranks.


class ScaleFile:
    """Float16 scales by their module's path. They are in a temporary file, since the plan gives them no memory."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}  # Each is a size and an offset, in bytes.

    def get(self, path: str) -> NDArray[np.float32] | None:
        if path not in self._places:
            return None
        return np.frombuffer(os.pread(self._file.fileno(), *self._places[path]), np.float16).astype(np.float32)

    def keep(self, path: str, scales: NDArray[np.float32]) -> None:
        data = scales.astype(np.float16).tobytes()
        with _WRITING, contextlib.suppress(OSError):  # Without room for them, they are searched for again.
            offset_bytes = self._file.seek(0, os.SEEK_END)
            if path not in self._places and self._file.write(data) == len(data):
                self._places[path] = len(data), offset_bytes

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
