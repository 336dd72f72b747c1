"""What every kind of adapter source does, and what it finds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from lora_cache.adapters.config import CONFIG_FILE
from lora_cache.adapters.sources import SAFETENSORS_FILE, TENSORRT_TABLES, TENSORRT_WEIGHTS, WEIGHT_FILES
from lora_cache.adapters.text_files import TEXT_FILES

TENSORRT_FILES = tuple(f"model.{name}" for name in (TENSORRT_WEIGHTS, *TENSORRT_TABLES))
SERVED_WEIGHTS = (SAFETENSORS_FILE, TENSORRT_FILES[0])
# A folder with any of these is an adapter's, even if it is not whole or cannot be served.
MARKS = frozenset({CONFIG_FILE, *WEIGHT_FILES, *TENSORRT_FILES})
KNOWN_FILES = MARKS | {*TEXT_FILES}
SILENCE_SECONDS = 10  # A source that sends nothing for this long has failed.
CHUNK_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class File:
    """One file of an adapter, as a source has it now. Two are equal if they have the same contents."""

    size_bytes: int
    tag: str  # It changes whenever the contents do.
    address: str = field(compare=False)  # It means something only to the source.
    modified_at: float = field(compare=False, default=0.0)  # It is 0 if the source changes all its files at once.


class Source(Protocol):
    """A tree of folders. Its methods block, and raise whatever their library raises if the source fails.

    A `prefix` is a tenant's name, or empty. Nothing outside it is read. A `name` has passed `is_source_name`.
    """

    def look(self, prefix: str, name: str) -> dict[str, File]:
        """Returns those of `KNOWN_FILES` that the folder has. It returns none only if that is certain."""

    def download(self, file: File, target: Path) -> Iterator[None]:
        """Copies a file that `look` gave. It yields now and then, so that the caller can give up."""

    def walk(self, prefix: str) -> Iterator[str]:
        """Yields the path of every file, relative to the prefix."""


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a version came from."""

    source: Source
    name: str  # the folder under its owner's prefix: the adapter's name, or its task id in digits
    files: Mapping[str, File]

    @property
    def adapter_name(self) -> str:
        return "" if self.name.isdecimal() else self.name


def joined(*parts: str) -> str:
    return "/".join(filter(None, parts))
