"""What the tiers hold."""

from array import array
from collections.abc import Sequence
from typing import Protocol

Extent = tuple[int, int]  # an offset and a size in bytes


class OffsetTable(Protocol):
    offsets: "array[int]"


class Entry:
    """An adapter or a KV block. Only the pool changes one."""

    __slots__ = (
        "copying",
        "device_pins",
        "extents",
        "frozen",
        "host_pins",
        "is_adapter",
        "key",
        "loading",
        "model_index",
        "offsets",
        "on_device",
        "piece_bytes",
        "size_bytes",
        "tables",
        "unwanted",
    )

    def __init__(self, piece_bytes: Sequence[int], *, is_adapter: bool, model_index: int = 0) -> None:
        self.piece_bytes = piece_bytes
        self.size_bytes = sum(piece_bytes)
        self.is_adapter = is_adapter
        self.model_index = model_index  # only for the accounts: eviction treats all models alike
        self.key: bytes | None = None  # of a published block

        self.on_device = False
        self.offsets = array("q", [0]) * len(piece_bytes)  # of the pieces, in the device tier; moves update it in place
        self.tables: dict[OffsetTable, int] = {}  # the tables that list this block, and where; moves update them too
        self.device_pins = 0  # not counting a copy, which must leave the entry's place in the LRU order alone
        self.extents: Sequence[Extent] = ()  # in the host tier
        self.host_pins = 0

        self.copying = False  # a copy is queued or in flight: not evictable
        self.frozen = False  # that copy is in flight: not even movable
        self.loading = False  # that copy is to the device, whose bytes mean nothing yet
        self.unwanted = False  # to be freed when that copy ends

    @property
    def on_host(self) -> bool:
        return bool(self.extents)

    @property
    def ready(self) -> bool:
        """Whether a step may read it."""
        return self.on_device and not self.loading
