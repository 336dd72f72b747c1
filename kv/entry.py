"""The entries that the tiers hold."""

from array import array
from collections.abc import Sequence
from typing import Protocol

Extent = tuple[int, int]  # An extent is an offset and a size, in bytes.


class OffsetTable(Protocol):
    offsets: "array[int]"


class Entry:
    """An adapter or a KV block. Only the pool may change its fields."""

    __slots__ = (
        "copying",
        "device_pins",
        "discarded",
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
    )

    def __init__(self, piece_bytes: Sequence[int], *, is_adapter: bool, model_index: int = 0) -> None:
        self.piece_bytes = piece_bytes
        self.size_bytes = sum(piece_bytes)
        self.is_adapter = is_adapter
        self.model_index = model_index  # Only the statistics use this. Eviction treats all models alike.
        self.key: bytes | None = None  # A block gets its key when it is published to the prefix cache.

        self.on_device = False
        # These are the pieces' offsets in the device tier. A move updates them in place.
        self.offsets = array("q", [0]) * len(piece_bytes)
        # This maps each block table that lists the entry to its index there, so that a move can update the table.
        self.tables: dict[OffsetTable, int] = {}
        # A copy does not count as a pin, because it must not change the entry's place in the LRU order.
        self.device_pins = 0
        self.extents: Sequence[Extent] = ()  # The entry's bytes lie here in the host tier.
        self.host_pins = 0

        self.copying = False  # A copy is queued or in flight, so the entry cannot be evicted.
        self.frozen = False  # That copy is in flight, so the entry cannot be moved either.
        self.loading = False  # That copy goes to the device, so the entry's bytes there are not valid yet.
        self.discarded = False  # The entry is freed when that copy ends.

    @property
    def on_host(self) -> bool:
        return bool(self.extents)

    @property
    def ready(self) -> bool:
        """Whether a step may read the entry."""
        return self.on_device and not self.loading
