"""The record that the store keeps for each task id, and how it is encoded."""

import contextlib
import hashlib
import json
import re
import sys
from dataclasses import dataclass, field, fields, replace
from typing import Any

from lora_cache.owners import adapter_key
from lora_cache.validation import is_printable

FOLDER_NAME = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True, kw_only=True)
class Record:
    """One stored adapter. The fields are the store's format, so none is ever renamed or given another meaning."""

    lora_task_id: int
    name: str
    name_claim: int  # of two records with one name, the higher claim has it
    pinned_in: str  # "device", "host" or ""
    model: str  # the base model's name, for people to read; the fingerprint decides which model it is
    model_fingerprint: str
    folder: str
    config_sha256: str
    weights_sha256: str
    # The rest is what a listing needs, so that it reads no weights.
    values: int
    max_rank: int
    target_modules: list[str]
    warnings: list[str]
    digests: dict[str, str]  # by serving dtype; see also `has_dora`
    device_values: dict[str, int] = field(default_factory=dict)  # by the number of devices
    owner: str = ""  # the tenant's name, or empty for the operator
    # A request is checked and tokenised before its adapter's files are read, which needs these four.
    text: str = ""  # its own text settings as JSON, or empty if it has none
    vocab_size: int | None = None
    labels: int = 0
    invocation_tokens: list[int] = field(default_factory=list)
    has_dora: bool = True  # A DoRA's digest depends on --quantize. Version 1 did not say, so it may be one.
    uploaded_at: float | None = None  # in seconds since 1970; version 1 did not record it
    history: list[dict[str, Any]] = field(default_factory=list)  # its kept versions, the last to have served first

    @property
    def folders(self) -> list[str]:
        """The folders under weights/ that this record needs."""
        return [self.folder, *(earlier["folder"] for earlier in self.history)]

    @property
    def version_fields(self) -> dict[str, Any]:
        """The fields that describe the weights rather than the task id. They are one entry of a `history`."""
        return _of_version(vars(self))

    @property
    def earlier(self) -> list["Record"]:
        """A record for each kept version."""
        return [replace(self, **_of_version(entry), history=[]) for entry in self.history]

    @property
    def key(self) -> int:
        """The task id and the owner as one number. The store's methods take this as their `lora_task_id`."""
        return adapter_key(self.owner, self.lora_task_id)

    def encode(self) -> bytes:
        line = json.dumps(vars(self)).encode()
        return b"%s\n%s\n" % (line, hashlib.sha256(line).hexdigest().encode())


_FIELDS = [each.name for each in fields(Record)]
_VERSION_FIELDS = {*_FIELDS} - {"lora_task_id", "owner", "name", "name_claim", "pinned_in", "history"}


def _of_version(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in _VERSION_FIELDS}


def decode(data: bytes, lora_task_id: int) -> Record | None:
    """Returns the record, or None if it is damaged. Fields that a later release has added are ignored."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        line, checksum = data.splitlines()
        if hashlib.sha256(line).hexdigest().encode() == checksum:
            values = json.loads(line)
            values["text"] = sys.intern(values.get("text", ""))  # Adapters with the same settings share one copy.
            record = Record(**{name: values[name] for name in _FIELDS if name in values})
            if record.key == lora_task_id and all(map(FOLDER_NAME.fullmatch, record.folders)):
                return record
    return None


def legible_name(damaged: bytes) -> str:
    """Returns the name in a damaged record, or "" if it can no longer be read."""
    with contextlib.suppress(ValueError):
        if found := re.search(rb'"name": ("(?:[^"\\]|\\.)*")', damaged):
            name: str = json.loads(found[1])
            return name if is_printable(name) else ""
    return ""
