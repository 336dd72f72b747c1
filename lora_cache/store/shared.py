"""A store that several servers use at once. The records are the only truth; the log says which to read again."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from typing import IO

from lora_cache.errors import InvalidArgumentError, UnavailableError
from lora_cache.store.change_log import SLOTS, ChangeLog
from lora_cache.store.files import refresh_folder, sync_folder
from lora_cache.store.store import FORMAT_VERSION, Store, explain_write_errors


class SharedStore(Store):
    """A store whose changes must be made inside `turn`, after `catch_up`. Any thread may call `is_behind`."""

    _changes_seen: int

    @contextlib.contextmanager
    def turn(self, *, wait: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            with explain_write_errors():
                held.enter_context(self._log.turn(wait=wait))
                self._next_change, abandoned = divmod(self._log.ticks(), 2)
                if abandoned:  # a writer was killed during a change, which stands if it got as far as the rename
                    sync_folder(self._records)
                    self._end_change()
            yield

    def is_behind(self) -> bool:
        with _explain_read_errors():
            if (ticks := self._log.ticks()) % 2:
                with contextlib.suppress(UnavailableError), self.turn(wait=False):
                    ticks = self._log.ticks()
        return ticks // 2 != self._changes_seen

    def catch_up(self, follow: Callable[[set[int]], None]) -> None:
        """Reads the records that may have changed, and gives their ids to `follow`.

        Outside a turn it may meet a change that has not ended. That record is read again when it has.
        """
        with _explain_read_errors():
            if (end := self._log.ticks() // 2) == self._changes_seen:
                return
            refresh_folder(self._records)
            if (ids := self._log.ids_between(self._changes_seen, end)) is None:
                ids = {*self.records, *self.damaged, *(lora_task_id for lora_task_id, _ in self._list())}
            contents = {
                lora_task_id: self._read_record(lora_task_id) for lora_task_id in ids | self._ids_with_stale_names
            }
        for lora_task_id in contents:
            self._forget(lora_task_id)
        for lora_task_id, data in contents.items():
            if data is not None:
                self._load(lora_task_id, data)
            elif os.path.exists(self._mark_path(lora_task_id)):
                self.deleted_ids.add(lora_task_id)
        self._drop_taken_names_of_damaged()
        self.deleted_ids -= self._needless_marks()
        follow({*contents, *self._ids_with_stale_names})
        self._changes_seen = end

    def _lock(self, file: IO[bytes]) -> None:
        """Joins the replicas. It migrates an older store first, inside a turn, so that several may start at once."""
        if self._check_format() < FORMAT_VERSION:
            with ChangeLog(self.path).turn():
                refresh_folder(self.path)
                if (version := self._check_format()) < FORMAT_VERSION:
                    try:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        raise InvalidArgumentError(
                            f"servers of an earlier release are using the adapter store {self.path}, which has format "
                            f"version {version}: stop them all, so that this one can bring it to version "
                            f"{FORMAT_VERSION}"
                        ) from None
                    try:
                        self._migrate()
                    finally:
                        fcntl.flock(file, fcntl.LOCK_UN)
        self._take_lock(file, fcntl.LOCK_SH)

    def _open(self) -> None:
        """Opens the store. The scan may take long, so it happens outside a turn.

        Leftovers are removed inside a turn, when no upload can be under way and be mistaken for one.
        """
        self._log = ChangeLog(self.path)
        with self._log.turn():
            refresh_folder(self.path)
            self._create()
            self._log.create()
            self._changes_seen = self._log.ticks() // 2
        temporary_files, folders = self._scan()
        with self.turn():
            self.catch_up(lambda _: None)
            self._remove_leftovers(temporary_files, folders)

    @contextlib.contextmanager
    def _announced(self, lora_task_id: int) -> Iterator[None]:
        if self._log.ticks() != 2 * self._next_change:
            raise OSError(errno.ENOLCK, "the file system has given this replica's lock to another")
        self._log.begin(self._next_change, lora_task_id)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # if this fails, the next replica to take a turn ends the change
                if (ticks := self._log.ticks()) != 2 * self._next_change + 1:
                    self._next_change = ticks // 2 + SLOTS  # the lock was lost, so make all replicas read everything
                self._end_change()

    def _end_change(self) -> None:
        self._log.end(self._next_change)
        self._next_change += 1

    def _read_record(self, lora_task_id: int, attempts: int = 5) -> bytes | None:
        try:
            return self._record_path(lora_task_id).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno == errno.ESTALE and attempts:  # on NFS, another machine has just replaced the file
                return self._read_record(lora_task_id, attempts - 1)
            raise


@contextlib.contextmanager
def _explain_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"cannot read the other replicas' changes to the adapter store: {error}") from None
