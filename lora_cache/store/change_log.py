"""How the replicas of a shared store take turns, and learn which records the others have changed.

The log has a fixed size and is written in place, so a full disk does not stop a delete. Reading it takes no lock. It is
opened afresh for every use, which is what makes an NFS client show what another has written and closed.
"""

import contextlib
import errno
import fcntl
import logging
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from lora_cache.errors import UnavailableError
from lora_cache.owners import KEY_BYTES, adapter_key, owner_of, task_id_of
from lora_cache.store.files import overwrite, replace_file

logger = logging.getLogger("lora_cache")

LOG, WRITER_LOCK, NEXT_LOCK = "lora-cache-store.changes", "lora-cache-store.writer.lock", "lora-cache-store.next.lock"
SLOTS = 65_536
TURN_TIMEOUT_SECONDS = 30.0

_RETRY_SECONDS = 0.01
_NUMBER = struct.Struct("<Q")
_MOST_TICKS = 2**48  # No store lives to count this far, so a larger counter is damage.


class ChangeLog:
    """A counter and a ring of adapters' keys. The counter ticks before and after a change: it is odd during one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / LOG

    def create(self) -> None:
        """Makes the log, or replaces a damaged one. Nothing is lost, as the other replicas then read every record."""
        if self._path.exists():
            if self._path.stat().st_size == _offset(0) + KEY_BYTES * SLOTS and self._read_counter() < _MOST_TICKS:
                return
            logger.warning("%s is damaged, and is made anew", self._path)
        replace_file(self._path, bytes(_offset(0) + KEY_BYTES * SLOTS))

    def ticks(self) -> int:
        if (ticks := self._read_counter()) >= _MOST_TICKS:
            raise OSError(errno.EIO, f"{LOG} is damaged: start or restart one replica, which makes it anew")
        return ticks

    def _read_counter(self) -> int:
        with self._path.open("rb", buffering=0) as file:
            return int.from_bytes(file.read(_NUMBER.size), "little")

    def ids_between(self, first: int, end: int) -> set[int] | None:
        """Returns the ids of the changes numbered from `first` up to `end`, or None if the ring has lost some."""
        if not 0 <= end - first < SLOTS:
            return None
        with self._path.open("rb", buffering=0) as file:
            slots = [os.pread(file.fileno(), KEY_BYTES, _offset(number)) for number in range(first, end)]
        numbers = (int.from_bytes(slot, "little") for slot in slots)
        return (
            {adapter_key(owner_of(each), task_id_of(each)) for each in numbers}
            if self.ticks() // 2 - first < SLOTS
            else None
        )

    def begin(self, number: int, lora_task_id: int) -> None:
        overwrite(
            self._path, {_offset(number): lora_task_id.to_bytes(KEY_BYTES, "little"), 0: _NUMBER.pack(2 * number + 1)}
        )

    def end(self, number: int) -> None:
        overwrite(self._path, {0: _NUMBER.pack(2 * number + 2)})

    @contextlib.contextmanager
    def turn(self, *, wait: bool = True) -> Iterator[None]:
        """Takes the right to write. Whoever is next holds `NEXT_LOCK`, so a busy replica cannot take every turn."""
        deadline = time.monotonic() + TURN_TIMEOUT_SECONDS * wait
        with contextlib.ExitStack() as held:
            with _locked(self._folder / NEXT_LOCK, deadline):
                held.enter_context(_locked(self._folder / WRITER_LOCK, deadline))
            yield


def _offset(number: int) -> int:
    return _NUMBER.size + KEY_BYTES * (number % SLOTS)


@contextlib.contextmanager
def _locked(path: Path, deadline: float) -> Iterator[None]:
    """Holds a file's lock. It polls, because a blocking flock has no time limit and NFS may wake it 30 s late."""
    with path.open("ab") as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise UnavailableError(
                    f"other replicas have kept the adapter store busy for {TURN_TIMEOUT_SECONDS:g} s, so nothing has "
                    "changed: retry later"
                )
            time.sleep(_RETRY_SECONDS)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # closing the file would not unlock it if the process has forked
