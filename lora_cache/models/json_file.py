"""Parses users' JSON within limits, and quotes their values safely in messages."""

import json
import math
import reprlib
from pathlib import Path
from typing import Any

from lora_cache.errors import InvalidArgumentError

MAX_NESTING = 16

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 160


def quoted(value: object) -> str:
    """Formats a user's value for a message, shortened and with its control characters escaped."""
    return _SHORT.repr(value)


def refuse_lfs_pointer(start: bytes, what: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise InvalidArgumentError(f"{what} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def decode_text(data: bytes, what: str) -> str:
    """Decodes a text file, with or without a byte-order mark. Line ends become newlines, as Jinja would make them."""
    refuse_lfs_pointer(data, what)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{what} is not UTF-8 text") from None


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    refuse_lfs_pointer(data, what)
    try:
        value = json.loads(data)  # Given bytes, json detects byte-order marks and UTF-16.
    except RecursionError:
        raise InvalidArgumentError(f"{what} is nested more than {MAX_NESTING} deep") from None
    except ValueError as error:
        raise InvalidArgumentError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{what} must be a JSON object, not {quoted(value)}")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return value
    raise InvalidArgumentError(f"{what} is nested more than {MAX_NESTING} deep")


def read_object(path: Path) -> dict[str, Any]:
    try:
        return parse_object(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None


class Fields:
    """A JSON object whose fields are checked as they are read. A missing or null field takes the default."""

    def __init__(self, values: dict[str, Any], what: str) -> None:
        self.values, self.what = values, what

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def number(self, name: str, default: float | None = None, *, above: float = 1e-30) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not max(above, -1e30) < value < 1e30:
            raise self.wrong(name, "a finite number" + (f" above {above:g}" if math.isfinite(above) else ""))
        return float(value)

    def count(self, name: str, default: int | None = None, *, least: int = 1, most: int = 2**31) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.wrong(name, f"a whole number from {least} to {most}")
        return int(value)

    def flag(self, name: str) -> bool:
        value = self.get(name, False)
        if value not in (True, False):
            raise self.wrong(name, "true or false")
        return bool(value)

    def section(self, name: str) -> "Fields":
        value = self.get(name) or {}
        if not isinstance(value, dict):
            raise self.wrong(name, "an object")
        return Fields(value, f"{self.what}: {name}")

    def wrong(self, name: str, expected: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.what}: {quoted(name)} must be {expected}, not {quoted(self.get(name))}")
