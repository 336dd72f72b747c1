"""An id's kept versions: finding one by its digest, listing them, and choosing those that a replace keeps."""

from collections.abc import Sequence
from itertools import accumulate

from lora_cache.catalog.names import AdapterSlot, Names
from lora_cache.catalog.version import AdapterVersion
from lora_cache.errors import InvalidArgumentError, NotFoundError
from lora_cache.messages import Version
from lora_cache.owners import Owner

MAX_KEPT_VERSIONS = 100  # Each change rewrites the id's whole record, history and all.


def with_digest(versions: Sequence[AdapterVersion], digest: str) -> list[AdapterVersion]:
    """Returns the versions whose digests begin like this. An empty digest stands for the first, the current one."""
    if not digest:
        return [*versions[:1]]
    return [version for version in versions if any(each.startswith(digest) for each in version.digests)]


def find_version(slot: AdapterSlot, digest: str) -> AdapterVersion:
    found, key = with_digest([slot.version, *slot.earlier], digest), slot.version.lora_task_id
    if not found:
        raise NotFoundError(f"adapter {key} has no version with the digest {digest}: `adapters history` lists them")
    if len({version.digests[0] for version in found if digest}) > 1:
        raise InvalidArgumentError(f"several digests of adapter {key} begin with {digest}: give more of it")
    return found[0]


def rollback_target(slot: AdapterSlot, digest: str) -> AdapterVersion:
    """Returns the version with this digest, or by default the one that served before the current one."""
    if digest:
        return find_version(slot, digest)
    if not slot.earlier:
        raise NotFoundError(
            f"adapter {slot.version.lora_task_id} has no earlier version. A replace keeps one only on a server with "
            "--adapter-store and --keep-versions"
        )
    return slot.earlier[0]


def versions_to_keep(
    names: Names, candidates: Sequence[AdapterVersion], most: int, owner: Owner
) -> Sequence[AdapterVersion]:
    """Returns the first of one id's versions, up to `most`. All that an owner keeps may take `most` times its quota."""
    if not candidates or owner.max_adapter_bytes is None:
        return candidates[:most]
    own_bytes = sum(each.size_bytes for each in names.versions(candidates[0].lora_task_id)[1:])
    room_bytes = most * owner.max_adapter_bytes - (names.kept_bytes_by_owner[owner.name] - own_bytes)
    return candidates[: sum(size <= room_bytes for size in accumulate(each.size_bytes for each in candidates[:most]))]


def describe_history(slot: AdapterSlot) -> list[Version]:
    return [
        Version(
            digest=next(iter(version.digests), ""),
            current=version.current,
            uploaded_at=version.record.uploaded_at if version.record else None,
            size_bytes=version.size_bytes,
            max_rank=version.description.layout.max_rank,
        )
        for version in (slot.version, *slot.earlier)
    ]
