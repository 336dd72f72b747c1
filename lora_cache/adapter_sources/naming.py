"""Which names a source may be asked for, and the task id that each has."""

import hashlib

from lora_cache.owners import LAST_TASK_ID
from lora_cache.validation import MAX_NAME_LENGTH, is_printable, parse_task_id

# A name's task id is a hash of it, so every replica gives it the same one, now and after a restart. These ids are far
# above those that the server picks, and JavaScript still holds them exactly.
HASHED_IDS = range(2**52, 2**53)


def is_source_name(name: str) -> bool:
    """Whether the name is a path that goes only downwards, through no hidden folder, or is a task id as it prints."""
    if len(name) > MAX_NAME_LENGTH or not is_printable(name) or "\\" in name:
        return False
    if name.isdecimal():
        return (task_id := parse_task_id(name)) is not None and task_id <= LAST_TASK_ID and str(task_id) == name
    return all(part and not part.startswith(".") for part in name.split("/"))


def task_id_for(name: str) -> int:
    if name.isdecimal():
        return int(name)
    return HASHED_IDS[int.from_bytes(hashlib.sha256(name.encode()).digest()) % len(HASHED_IDS)]
