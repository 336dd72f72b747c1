"""Who owns an adapter, and the key that tells two owners' adapters apart when both use one task id.

A key is one integer. Its low 64 bits are the task id, and the bits above them spell the owner's name. The operator's
name is empty, so the operator's keys are plain task ids. Inside the engine every `lora_task_id` is such a key, and so a
task id that nobody has turned into a key can never reach a tenant's adapter.
"""

import re
from typing import NamedTuple

MAX_OWNER_CHARACTERS = 40
OWNER_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9_.-]{{0,{MAX_OWNER_CHARACTERS - 1}}}")
KEY_BYTES = 8 + MAX_OWNER_CHARACTERS
LAST_TASK_ID = 2**64 - 1


class Owner(NamedTuple):
    """The party that an upload is for: a tenant, or by default the operator."""

    name: str = ""
    max_adapter_bytes: int | None = None


OPERATOR = Owner()


class _TenantKey(int):
    """The key of a tenant's adapter. It prints as its task id, so that messages speak in the tenant's own terms."""

    def __repr__(self) -> str:
        return str(task_id_of(self))


def adapter_key(owner: str, task_id: int) -> int:
    return _TenantKey(int.from_bytes(owner.encode(), "little") << 64 | task_id) if owner else task_id


def task_id_of(key: int) -> int:
    return key & LAST_TASK_ID


def owner_of(key: int) -> str:
    return (key >> 64).to_bytes(MAX_OWNER_CHARACTERS, "little").rstrip(b"\0").decode("ascii", "replace")
