"""A source that is a folder on this machine, or one that is mounted here."""

import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from lora_cache.adapter_sources.interface import CHUNK_BYTES, KNOWN_FILES, File
from lora_cache.errors import InvalidArgumentError

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


class FolderSource:
    """Follows links only as far as they stay under the owner's prefix. The root itself may be a link that moves."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def __str__(self) -> str:
        return str(self._root)

    def look(self, prefix: str, name: str) -> dict[str, File]:
        top = self._top(prefix)
        if not (folder := Path(os.path.realpath(top / name))).is_relative_to(top):
            raise _leads_outside("its folder")
        try:
            present = KNOWN_FILES.intersection(os.listdir(folder))
        except OSError as error:
            if error.errno in _ABSENT:
                return {}
            raise
        files = {}
        for each in present:
            if not (path := Path(os.path.realpath(folder / each))).is_relative_to(top):
                raise _leads_outside(each)
            if stat.S_ISREG((status := path.stat()).st_mode):
                tag = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
                files[each] = File(status.st_size, tag, str(path), status.st_ctime)
        return files

    def download(self, file: File, target: Path) -> Iterator[None]:
        # The path has no link in it. Each part is opened in turn, so that one which has just become a link is refused.
        descriptor, (*folders, name) = os.open("/", os.O_RDONLY), Path(file.address).parts[1:]
        only_to_pass = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
        try:
            for part, flags in [*((each, only_to_pass) for each in folders), (name, os.O_RDONLY | os.O_NONBLOCK)]:
                parent, descriptor = descriptor, os.open(part, flags | os.O_NOFOLLOW, dir_fd=descriptor)
                os.close(parent)
            with target.open("wb") as copy:
                while copy.tell() <= file.size_bytes and (chunk := os.read(descriptor, CHUNK_BYTES)):
                    copy.write(chunk)
                    yield
        finally:
            os.close(descriptor)

    def walk(self, prefix: str) -> Iterator[str]:
        top = f"{self._top(prefix)}/"
        if f"{os.path.realpath(top)}/" != top:
            return
        unvisited: list[tuple[str, tuple[str, ...]]] = [("", (top,))]  # a folder, and the real paths on the way to it
        while unvisited:
            folder, way = unvisited.pop()
            try:
                entries = [*os.scandir(way[-1])]
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            for entry in entries:
                real = f"{os.path.realpath(entry) if entry.is_symlink() else entry.path}/"
                if entry.name.startswith(".") or not real.startswith(top) or real in way:
                    continue
                if os.path.isdir(real) if entry.is_symlink() else entry.is_dir():
                    unvisited.append((f"{folder}{entry.name}/", (*way, real)))
                else:
                    yield folder + entry.name

    def _top(self, prefix: str) -> Path:
        """Returns the prefix's folder. This raises if the root has gone, as when its disk is no longer mounted."""
        return self._root.resolve(strict=True) / prefix


def _leads_outside(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} is a link that leads outside the source, or outside the tenant's part of it")
