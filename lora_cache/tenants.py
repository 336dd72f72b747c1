"""Reads the file that `--tenants` names. docs/tenants.md describes its form."""

import hashlib
import re
import tomllib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from lora_cache.errors import InvalidArgumentError
from lora_cache.owners import MAX_OWNER_CHARACTERS, OWNER_NAME
from lora_cache.security import check_key
from lora_cache.units import parse_size

_DIGEST_PREFIX = "sha256:"
_KEY_LISTS = ("keys", "admin_keys")
_LEAST_WEIGHT, _MOST_WEIGHT = 1e-6, 1e6  # beyond these, one tenant's tokens would vanish in the rounding of another's


@dataclass(frozen=True)
class TenantSettings:
    name: str
    weight: float = 1.0
    max_requests: int | None = None
    max_adapter_bytes: int | None = None


class Grant(NamedTuple):
    """What one key allows: whose adapters it reaches, and whether it may change them."""

    tenant: str  # empty for the operator
    admin: bool


class Tenants(NamedTuple):
    """The contents of the file at one time."""

    by_name: Mapping[str, TenantSettings]
    grants: Mapping[bytes, Grant]  # by the digest of the key


class TenantsFile:
    """The file, and what it held when it was last read without a fault. Any thread may read `current`."""

    def __init__(self, path: str | PathLike[str], operator_keys: Iterable[str] = ()) -> None:
        self.path = Path(path).expanduser().absolute()
        self._operator_digests = frozenset(map(key_digest, operator_keys))
        self.reload()

    def reload(self) -> None:
        """Reads the file again, or else raises and keeps what was read before."""
        try:
            text = self.path.read_text("utf-8-sig")
        except OSError as error:
            raise InvalidArgumentError(f"cannot read the tenants file {self.path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InvalidArgumentError(f"{self.path}, line {line}: this is not UTF-8. Save the file as UTF-8") from None
        try:
            self.current = _read(tomllib.loads(text), self._operator_digests)
        except tomllib.TOMLDecodeError as error:
            cause = str(error).replace("at end of document", f"at line {len(text.splitlines())}")
            raise InvalidArgumentError(f"{self.path} is not valid TOML: {cause}") from None
        except _FaultError as fault:
            raise InvalidArgumentError(f"{self.path}, line {_line_of(text, fault.place)}: {fault}") from None


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


class _FaultError(Exception):
    """A fault in the file, with the keys that lead to it. Its message never repeats an API key."""

    def __init__(self, message: str, *place: str) -> None:
        super().__init__(message)
        self.place = place


def _read(document: dict[str, Any], operator_digests: frozenset[bytes]) -> Tenants:
    for name, tables in document.items():
        if name != "tenants" or not isinstance(tables, dict):
            raise _FaultError("everything in this file belongs under a heading such as [tenants.acme]", name)
    if "tenants" not in document:  # An empty file is more often one that is half written than one that is meant.
        raise _FaultError("there is no tenant. Begin one with [tenants.NAME], or write [tenants] alone to have none")
    by_name: dict[str, TenantSettings] = {}
    by_lower_case: dict[str, str] = {}
    grants: dict[bytes, Grant] = {}
    for name, table in document["tenants"].items():
        by_name[name] = _read_settings(name, table)
        if (twin := by_lower_case.setdefault(name.lower(), name)) != name:  # The names become names of files.
            raise _FaultError(f"the names {twin!r} and {name!r} differ only in case", "tenants", name)
        for field in _KEY_LISTS:
            for digest in _read_field(name, table, field, _digests) if field in table else ():
                holder = grants[digest].tenant if digest in grants else name
                if holder != name or digest in operator_digests:
                    other = "the operator" if holder == name else repr(holder)
                    raise _FaultError(f"{name!r} has a key that {other} has too", "tenants", name, field)
                grants[digest] = Grant(name, admin=field == "admin_keys")
    return Tenants(by_name, grants)


def _read_settings(name: str, table: object) -> TenantSettings:
    if not isinstance(table, dict):
        raise _FaultError("a tenant's settings belong under its own heading, such as [tenants.acme]", "tenants", name)
    if not OWNER_NAME.fullmatch(name):
        rule = f"up to {MAX_OWNER_CHARACTERS} ASCII letters, digits and _.-, and begins with a letter or a digit"
        raise _FaultError(f"{name!r:.80} cannot be a tenant's name, which has {rule}", "tenants", name)
    for field in table:
        if field not in (known := (*_KEY_LISTS, *_READERS)):
            raise _FaultError(f"{field!r:.40} is not one of {', '.join(known)}", "tenants", name, field)
    if not table.keys() & set(_KEY_LISTS):
        raise _FaultError(f"{name!r} has neither keys nor admin_keys. Write keys = [] to lock it out", "tenants", name)
    values = {field: _read_field(name, table, field, read) for field, read in _READERS.items() if field in table}
    return TenantSettings(name, **values)


def _read_field(name: str, table: dict[str, Any], field: str, read: Callable[[str, Any], Any]) -> Any:
    try:
        return read(field, table[field])
    except InvalidArgumentError as error:
        raise _FaultError(str(error), "tenants", name, field) from None


def _digests(field: str, keys: object) -> list[bytes]:
    if not isinstance(keys, list):
        raise InvalidArgumentError(f'{field} must be a list, such as ["KEY"]')
    return [_digest(f"entry {number} of {field}", key) for number, key in enumerate(keys, 1)]


def _digest(subject: str, entry: object) -> bytes:
    key = check_key(subject, entry)
    if not key.lower().startswith(_DIGEST_PREFIX):
        return key_digest(key)
    if not re.fullmatch("[0-9a-fA-F]{64}", digits := key[len(_DIGEST_PREFIX) :]):
        raise InvalidArgumentError(f"{subject} must have 64 hexadecimal digits after {_DIGEST_PREFIX}")
    if (digest := bytes.fromhex(digits)) == key_digest(""):
        raise InvalidArgumentError(f"{subject} is the digest of an empty key")
    return digest


def _weight(field: str, value: Any) -> float:
    if type(value) not in (int, float) or not _LEAST_WEIGHT <= value <= _MOST_WEIGHT:
        raise InvalidArgumentError(
            f"{field} must be a number from {_LEAST_WEIGHT:f} to {_MOST_WEIGHT:.0f}, not {value!r:.40}"
        )
    return float(value)


def _count(field: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise InvalidArgumentError(f"{field} must be a whole number of at least 1, not {value!r:.40}")
    return value


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "weight": _weight,
    "max_requests": _count,
    "max_adapter_bytes": lambda field, value: parse_size(value, field),
}


def _line_of(text: str, place: tuple[str, ...]) -> int:
    """Returns the line on which a key is set. Tomllib keeps no positions, so this parses beginnings of the text."""
    lines = text.split("\n")

    def is_set_by(number: int) -> bool:
        """Whether the key is set by the end of the statement that this line is part of."""
        for end in range(number, len(lines) + 1):
            try:
                found: Any = tomllib.loads("\n".join(lines[:end]))
            except tomllib.TOMLDecodeError:
                continue
            for key in place:
                if key not in found:
                    return False
                found = found[key]
            break
        return True

    return 1 + bisect_left(range(1, len(lines) + 1), True, key=is_set_by)
