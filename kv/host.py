"""The host tier. No kernel reads it, so an entry may be split over any extents and never has to move."""

from collections.abc import Callable

from kv.entry import Entry
from kv.holes import Holes
from kv.ledger import Ledger, Lru


class HostTier:
    def __init__(self, capacity_bytes: int, alignment_bytes: int) -> None:
        self.ledger = Ledger(capacity_bytes)
        self.idle_adapters = Lru()
        self.idle_blocks = Lru()
        self._holes = Holes()
        if usable_bytes := capacity_bytes - capacity_bytes % alignment_bytes:
            self._holes.add(0, usable_bytes)

    @property
    def spare_bytes(self) -> int:
        """The bytes that can be allocated now without evicting an adapter."""
        return self.ledger.free_bytes + self.idle_blocks.size_bytes

    @property
    def copying_kv_bytes(self) -> int:
        """The bytes of the KV blocks that are being copied. Nothing else pins a block in this tier."""
        return self.ledger.blocks.size_bytes - self.idle_blocks.size_bytes

    def next_victim(self, may_evict: Callable[[Entry], bool] | None = None) -> Entry:
        """Returns the entry to evict next. KV can be recomputed, so every block is evicted before any adapter."""
        return self.idle_blocks.oldest() if self.idle_blocks.size_bytes else next(filter(may_evict, self.idle_adapters))

    def add(self, entry: Entry) -> None:
        """Allocates the entry's extents. The caller must have freed enough bytes."""
        extents = []
        missing = entry.size_bytes
        while missing:
            size = min(missing, self._holes.largest_bytes)
            offset = self._holes.take(size)
            assert offset is not None
            extents.append((offset, size))
            missing -= size
        entry.extents = tuple(extents)
        self.ledger.charge(entry)
        self._idle(entry).add(entry)

    def remove(self, entry: Entry) -> None:
        for offset, size in entry.extents:
            self._holes.add(offset, offset + size)
        entry.extents = ()
        self.ledger.refund(entry)
        self._idle(entry).discard(entry)

    def pin(self, entry: Entry) -> None:
        entry.host_pins += 1
        if entry.host_pins == 1:
            self.ledger.pinned_bytes += entry.size_bytes
            self._idle(entry).discard(entry)

    def unpin(self, entry: Entry) -> None:
        entry.host_pins -= 1
        if not entry.host_pins:
            self.ledger.pinned_bytes -= entry.size_bytes
            self._idle(entry).add(entry)

    def _idle(self, entry: Entry) -> Lru:
        return self.idle_adapters if entry.is_adapter else self.idle_blocks
