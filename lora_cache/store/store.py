"""The store's folder. Each change takes effect at one rename or unlink of a record, so a crash never leaves half."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from lora_cache.adapters.files import AdapterFiles, Stamp
from lora_cache.adapters.text_files import STORED_SETTINGS
from lora_cache.errors import InvalidArgumentError, LoraCacheError, ResourceExhaustedError
from lora_cache.owners import OWNER_NAME, adapter_key, owner_of, task_id_of
from lora_cache.store.change_log import NEXT_LOCK, WRITER_LOCK
from lora_cache.store.files import TEMPORARY, make_folder, read_small_files, replace_file, sync_folder, write_file
from lora_cache.store.record import FOLDER_NAME, Record, decode, legible_name

FORMAT_VERSION = 2
MARKER, LOCK = "lora-cache-store.json", "lora-cache-store.lock"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_RECORD_FILE = re.compile(rf"(0|[1-9][0-9]{{0,19}})(?:@({OWNER_NAME.pattern}))?\.(record|deleted|record\.tmp)")
_CHUNK_BYTES = 1 << 20
# The server counts up from the highest id below the first of these, and can never reach the second.
_SMALL_IDS, _UNREACHABLE_IDS = 2**32, 2**33


class DamagedError(LoraCacheError):
    """A stored file is missing, or is not what was written."""


class Store:
    """An open store. It takes one change at a time, but any thread may call `files` and `remove_folder` meanwhile."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise InvalidArgumentError("--adapter-store needs a folder")
        self.path = Path(os.path.expanduser(path)).absolute()
        self.records: dict[int, Record] = {}
        self.damaged: dict[int, str] = {}  # the ids whose records cannot be read, with their names where legible
        self.deleted_ids: set[int] = set()  # the deleted ids that a server might otherwise pick again
        self._records, self._weights = self.path / "records", self.path / "weights"
        self._ids_by_name: dict[tuple[str, str], int] = {}  # by owner and name
        self._ids_with_stale_names: set[int] = set()  # their files still hold a name that another id took
        try:
            with contextlib.ExitStack() as undo:
                make_folder(self.path)
                self._check_format()  # first, so that nothing is written in somebody else's folder
                lock_file = undo.enter_context((self.path / LOCK).open("a+b"))  # NFS locks need read and write
                self._lock(lock_file)
                self._open()
                self.close = undo.pop_all().close
        except OSError as error:
            raise InvalidArgumentError(f"cannot open the adapter store {self.path}: {error}") from None

    def files(self, record: Record) -> AdapterFiles:
        """Returns an adapter's files, or raises `DamagedError` unless they match their checksums."""
        folder = self._weights / record.folder
        for name, checksum in ((CONFIG, record.config_sha256), (WEIGHTS, record.weights_sha256)):
            try:
                with (folder / name).open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                        raise DamagedError(f"weights/{record.folder}/{name} does not match its checksum")
            except FileNotFoundError:
                raise DamagedError(f"weights/{record.folder}/{name} is missing") from None
        text = {STORED_SETTINGS: record.text.encode()} if record.text else {}
        return AdapterFiles((folder / CONFIG).read_bytes(), folder / WEIGHTS, text)

    def put(self, files: AdapterFiles, checked: Stamp, lora_task_id: int, name: str, **fields: Any) -> Record:
        """Stores an adapter, unless its files have changed since they were `checked`.

        The id keeps its pin, and its name if none is given. It keeps only the versions that `fields` has as
        its `history`, but the folders of the others stay until `remove_folder`.
        """
        folder, old = self._weights / uuid.uuid4().hex, self.records.get(lora_task_id)
        with explain_write_errors(), contextlib.ExitStack() as undo:
            folder.mkdir()
            undo.callback(self.remove_folder, folder.name)
            with files.weights.open("rb") as weights:
                record = Record(
                    lora_task_id=task_id_of(lora_task_id),
                    owner=owner_of(lora_task_id),
                    **self._name_fields(lora_task_id, name),
                    pinned_in=old.pinned_in if old else "",
                    uploaded_at=time.time(),
                    folder=folder.name,
                    config_sha256=write_file(folder / CONFIG, [files.config]),
                    weights_sha256=write_file(folder / WEIGHTS, iter(lambda: weights.read(_CHUNK_BYTES), b"")),
                    **fields,
                )
            if record.text:  # With this copy the folder is a whole adapter, which can be uploaded again.
                write_file(folder / STORED_SETTINGS, [record.text.encode()])
            if files.stamp() != checked:
                raise InvalidArgumentError("the adapter's weights file changed during the upload: upload it again")
            sync_folder(folder)
            sync_folder(self._weights)
            self._commit(record, undo)
        return record

    def amend(self, lora_task_id: int, *, name: str = "", pinned_in: str | None = None) -> None:
        """Changes a record's name or its pin, and leaves the adapter's files alone."""
        old = self.records[lora_task_id]
        pinned_in = old.pinned_in if pinned_in is None else pinned_in
        if (record := replace(old, **self._name_fields(lora_task_id, name), pinned_in=pinned_in)) != old:
            with explain_write_errors():
                self._commit(record, contextlib.ExitStack())

    def roll_back(self, version: Record, history: list[dict[str, Any]]) -> None:
        """Makes a kept version its id's current one. No file of weights is written."""
        self.rewrite(replace(self.records[version.key], **version.version_fields, history=history))

    def rewrite(self, record: Record) -> None:
        """Replaces a record with one that names only folders which the store already has."""
        with explain_write_errors():
            self._commit(record, contextlib.ExitStack())

    def delete(self, lora_task_id: int) -> None:
        """Deletes a record without writing a byte, so even on a full disk. Its folder stays until `remove_folder`."""
        path, mark = self._record_path(lora_task_id), self._mark_path(lora_task_id)
        with explain_write_errors():
            self._rewrite_stale_names()
            with self._announced(lora_task_id):
                try:
                    os.replace(path, mark)
                except FileNotFoundError:  # someone has removed the record by hand
                    mark.touch()
                try:
                    sync_folder(self._records)
                except OSError:
                    os.replace(mark, path)
                    raise
        with contextlib.suppress(OSError):
            os.truncate(mark, 0)  # nothing of a deleted adapter stays, not even its name
        self._forget(lora_task_id)
        self.deleted_ids.add(lora_task_id)
        for needless in self._needless_marks():
            self.deleted_ids.remove(needless)
            with contextlib.suppress(OSError):
                self._mark_path(needless).unlink()

    def remove_folder(self, folder: str) -> None:
        """Removes a folder of weights that no record names. If that fails, the next start removes it."""
        shutil.rmtree(self._weights / folder, ignore_errors=True)

    # Changing a record.

    def _commit(self, record: Record, undo: contextlib.ExitStack) -> None:
        self._rewrite_stale_names()
        path = self._record_path(record.key)
        before = path.read_bytes() if path.exists() else None
        with self._announced(record.key):
            replace_file(path, record.encode())
            undo.pop_all()  # from here on the record may survive any failure, so its folder must stay
            try:
                sync_folder(self._records)
            except OSError:
                if before is None:
                    path.unlink()
                else:
                    replace_file(path, before)
                raise
        self._forget(record.key)
        self._remember(record)
        self._drop_taken_names_of_damaged()
        with contextlib.suppress(OSError):
            self._rewrite_stale_names()

    def _announced(self, lora_task_id: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds each change to a record's file, so that a shared store can tell the other replicas."""
        return contextlib.nullcontext()

    def _name_fields(self, lora_task_id: int, name: str) -> dict[str, Any]:
        old = self.records.get(lora_task_id)
        name = name or (old.name if old else self.damaged.get(lora_task_id, ""))
        holder = self.records.get(self._ids_by_name.get((owner_of(lora_task_id), name), -1))
        return {"name": name, "name_claim": holder.name_claim + (holder is not old) if holder else 0}

    def _remember(self, record: Record) -> None:
        self.records[record.key] = record
        if (record.owner, record.name) in self._ids_by_name:
            rival = self.records[self._ids_by_name[record.owner, record.name]]
            loser, record = sorted((record, rival), key=lambda each: (each.name_claim, each.lora_task_id))
            self.records[loser.key] = replace(loser, name="", name_claim=0)
            self._ids_with_stale_names.add(loser.key)
        if record.name:
            self._ids_by_name[record.owner, record.name] = record.key

    def _forget(self, lora_task_id: int) -> None:
        self.damaged.pop(lora_task_id, None)
        self._ids_with_stale_names.discard(lora_task_id)
        if record := self.records.pop(lora_task_id, None):
            self._ids_by_name.pop((record.owner, record.name), None)

    def _drop_taken_names_of_damaged(self) -> None:
        self.damaged = {
            each: "" if (owner_of(each), name) in self._ids_by_name else name for each, name in self.damaged.items()
        }

    def _rewrite_stale_names(self) -> None:
        """Rewrites the records that have lost their names.

        This comes before any other change, or a name could fall back to its old id when the new one gives it up.
        """
        for lora_task_id in sorted(self._ids_with_stale_names):
            with self._announced(lora_task_id):
                replace_file(self._record_path(lora_task_id), self.records[lora_task_id].encode())
                sync_folder(self._records)
            self._ids_with_stale_names.remove(lora_task_id)

    def _needless_marks(self) -> set[int]:
        """Returns the deleted ids that no server would pick again even without their `.deleted` files."""
        highest = {owner_of(each): each for each in sorted(self.deleted_ids) if task_id_of(each) < _SMALL_IDS}
        large = {each for each in self.deleted_ids if _SMALL_IDS <= task_id_of(each) < _UNREACHABLE_IDS}
        return self.deleted_ids - large - {*highest.values()}

    def _mark_path(self, lora_task_id: int) -> Path:
        return self._records / f"{file_stem(lora_task_id)}.deleted"

    def _record_path(self, lora_task_id: int) -> Path:
        return self._records / f"{file_stem(lora_task_id)}.record"

    # Opening.

    def _lock(self, file: IO[bytes]) -> None:
        self._take_lock(file, fcntl.LOCK_EX)
        self._migrate()

    def _take_lock(self, file: IO[bytes], mode: int) -> None:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, mode | fcntl.LOCK_NB)
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgumentError(
                f"another server is using the adapter store {self.path} alone: stop it, choose another folder, or "
                "start both with --shared-store"
            ) from None
        raise InvalidArgumentError(
            f"other servers are sharing the adapter store {self.path}: add --shared-store, or choose another folder"
        )

    def _open(self) -> None:
        self._create()
        self._remove_leftovers(*self._scan())

    def _migrate(self) -> None:
        """Brings an older store to this format. The caller must be the only server that has it open.

        A version 1 record is also a version 2 record, so only the marker changes, in one rename.
        """
        if self._check_format() < FORMAT_VERSION:
            self._write_marker()

    def _write_marker(self) -> None:
        replace_file(self.path / MARKER, b'{"format_version": %d}\n' % FORMAT_VERSION)

    def _check_format(self) -> int:
        """Returns the store's format version, or raises if this release cannot open the folder."""
        names = os.listdir(self.path)
        if MARKER not in names:
            ours = (LOCK, WRITER_LOCK, NEXT_LOCK, MARKER + TEMPORARY, "lost+found")
            if others := [name for name in names if name not in ours and not name.startswith(".")]:
                raise InvalidArgumentError(
                    f"{self.path} is not an adapter store: it holds {min(others)!r} and has no {MARKER}. "
                    "Give --adapter-store an empty or new folder"
                )
            return FORMAT_VERSION
        try:
            newer = (version := json.loads((self.path / MARKER).read_bytes())["format_version"]) > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise InvalidArgumentError(f"{self.path / MARKER} is damaged: restore it from a backup") from None
        if newer:
            raise InvalidArgumentError(
                f"the adapter store {self.path} has format version {version}, and this release reads versions up to "
                f"{FORMAT_VERSION}: upgrade lora-cache"
            )
        if "records" not in names and "weights" in names:  # every adapter's files would be taken for leftovers
            raise InvalidArgumentError(f"{self._records} is missing: restore it from a backup")
        return int(version)

    def _create(self) -> None:
        if not (self.path / MARKER).exists():
            self._write_marker()
        sync_folder(self.path)
        make_folder(self._records)
        make_folder(self._weights)

    def _list(self) -> list[tuple[int, str]]:
        """Returns the task id and the ending of each of the store's own files in records/."""
        matches = filter(None, map(_RECORD_FILE.fullmatch, os.listdir(self._records)))
        return [(adapter_key(found[2] or "", int(found[1])), found[3]) for found in matches if int(found[1]) < 2**64]

    def _scan(self) -> tuple[list[Path], set[str]]:
        """Reads the records. Returns the temporary files and the folders of weights, which may be left by a crash."""
        # A killed server may have left a rename unsynced, and what follows relies on it.
        sync_folder(self._records)
        paths, temporary_files = {}, []
        for lora_task_id, ending in self._list():
            if ending == "record":
                paths[lora_task_id] = f"{self._records}/{file_stem(lora_task_id)}.record"
            elif ending == "deleted":
                self.deleted_ids.add(lora_task_id)
            else:
                temporary_files.append(self._records / f"{file_stem(lora_task_id)}.{ending}")
        for lora_task_id, data in zip(paths, read_small_files([*paths.values()]), strict=True):
            self._load(lora_task_id, data)
        self._drop_taken_names_of_damaged()
        return temporary_files, set(os.listdir(self._weights))

    def _load(self, lora_task_id: int, data: bytes) -> None:
        if record := decode(data, lora_task_id):
            self._remember(record)
        else:
            self.damaged[lora_task_id] = legible_name(data)

    def _remove_leftovers(self, temporary_files: list[Path], folders: set[str]) -> None:
        for path in temporary_files:
            path.unlink(missing_ok=True)
        if not self.damaged:  # a folder that no record names may belong to a damaged one
            needed = {folder for record in self.records.values() for folder in record.folders}
            for folder in filter(FOLDER_NAME.fullmatch, folders - needed):
                self.remove_folder(folder)


def file_stem(key: int) -> str:
    """Returns how an adapter's files in records/ begin: "7" for the operator's, and "7@acme" for a tenant's."""
    return f"{task_id_of(key)}@{owner_of(key)}".removesuffix("@")


@contextlib.contextmanager
def explain_write_errors() -> Iterator[None]:
    """Turns an `OSError` into the error that the caller of a change gets."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = ". Delete adapters, or make room on its disk" if full else ""
        raise (ResourceExhaustedError if full else LoraCacheError)(
            f"cannot write to the adapter store, so nothing has changed: {error.strerror}{advice}"
        ) from None
