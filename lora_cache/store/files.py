"""Writes that survive power loss: a file is synced before it is named, and a name is synced before it is relied on."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

TEMPORARY = ".tmp"
_FILES_AT_ONCE = 64


def read_small_files(paths: Sequence[str]) -> Iterator[bytes]:
    """Yields each file's contents, or no bytes if it cannot be read.

    Many files are requested at once, because each costs a cold disk a round trip.
    """
    for first in range(0, len(paths), _FILES_AT_ONCE):
        batch = paths[first : first + _FILES_AT_ONCE]
        opened, contents = {}, dict.fromkeys(batch, b"")
        for path in batch:
            with contextlib.suppress(OSError):
                opened[path] = open(path, "rb", buffering=0)  # noqa: SIM115
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(opened[path].fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
        for path, file in opened.items():
            with contextlib.suppress(OSError), file:
                contents[path] = file.readall()
        yield from contents.values()


def write_file(path: Path, chunks: Iterable[bytes]) -> str:
    """Writes and syncs a file, and returns the SHA-256 of its contents."""
    checksum = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            checksum.update(chunk)
        file.flush()
        _sync(file.fileno())
    return checksum.hexdigest()


def replace_file(path: Path, data: bytes) -> None:
    """Replaces a file whole or not at all. The change is sure to survive power loss only after `sync_folder`."""
    temporary = path.with_name(path.name + TEMPORARY)
    try:
        write_file(temporary, [data])
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def overwrite(path: Path, data_by_offset: Mapping[int, bytes]) -> None:
    with path.open("r+b", buffering=0) as file:
        for offset, data in data_by_offset.items():
            os.pwrite(file.fileno(), data, offset)
        _sync(file.fileno())


def refresh_folder(path: Path) -> None:
    """Opens a folder, which makes an NFS client forget what it had cached of the names that are and are not in it."""
    os.close(os.open(path, os.O_RDONLY))


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)
