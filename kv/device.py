"""The device tier: its byte counts, its LRU order and its arena."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from kv.arena import Arena
from kv.entry import Entry
from kv.ledger import Ledger, Lru

# Holes that are too small to use may waste this share of the tier before it is compacted.
_WASTE_SHARE = 1 / 16


class DeviceTier:
    def __init__(self, capacity_bytes: int, alignment_bytes: int) -> None:
        self.ledger = Ledger(capacity_bytes)
        self.arena = Arena(capacity_bytes - capacity_bytes % alignment_bytes)
        # The LRU order is kept in two parts. Blocks in the cold part were already considered for offload to the host.
        self._cold = Lru()
        self._warm = Lru()
        self.adapters: dict[Entry, None] = {}
        self._adapters_by_size: Counter[int] = Counter()

    def idle(self) -> Iterator[Entry]:
        """Yields the entries that have no pins, least recently used first."""
        return chain(self._cold, self._warm)

    def grow_cold_part(self, wanted_bytes: int) -> list[Entry]:
        """Grows the cold part of the LRU order until it and the free bytes reach `wanted_bytes`.

        Returns the entries that were added to it.
        """
        newly_cold = []
        wanted_bytes -= self.ledger.free_bytes
        while self._cold.size_bytes < wanted_bytes and self._warm.size_bytes:
            entry = self._warm.oldest()
            self._warm.discard(entry)
            self._cold.add(entry)
            newly_cold.append(entry)
        return newly_cold

    def victims(self, needed_bytes: int, *, skip_copying: bool) -> list[Entry] | None:
        """Returns the entries to evict so that `needed_bytes` are free, or None if a copy must end first."""
        victims = []
        missing = needed_bytes - self.ledger.free_bytes
        for entry in self.idle():
            if missing <= 0 or (entry.copying and not skip_copying):
                break
            if not entry.copying:
                victims.append(entry)
                missing -= entry.size_bytes
        return victims if missing <= 0 else None

    def extra_victim(self) -> Entry | None:
        """Returns an entry to evict when enough bytes are free but no hole fits, or None if compacting is better."""
        victim = next(self.idle(), None)
        if not victim or victim.copying or self.ledger.free_bytes > self.ledger.capacity_bytes * _WASTE_SHARE:
            return None
        if victim.is_adapter and len(self._adapters_by_size) == 1:
            return None  # The tier must hold exactly budget // size equal adapters.
        return victim

    def charge(self, entry: Entry) -> None:
        self.ledger.charge(entry)
        if entry.is_adapter:
            self.adapters[entry] = None
            self._adapters_by_size[entry.size_bytes] += 1

    def refund(self, entry: Entry) -> None:
        self.ledger.refund(entry)
        if entry.is_adapter:
            del self.adapters[entry]
            self._adapters_by_size[entry.size_bytes] -= 1
            if not self._adapters_by_size[entry.size_bytes]:
                del self._adapters_by_size[entry.size_bytes]

    def remove(self, entry: Entry) -> None:
        self.arena.remove(entry)
        self.refund(entry)
        self._cold.discard(entry)
        self._warm.discard(entry)
        entry.on_device = False

    def pin(self, entry: Entry) -> None:
        entry.device_pins += 1
        if entry.device_pins == 1:
            self.ledger.pinned_bytes += entry.size_bytes
            self._cold.discard(entry)
            self._warm.discard(entry)

    def unpin(self, entry: Entry) -> None:
        entry.device_pins -= 1
        if not entry.device_pins:
            self.ledger.pinned_bytes -= entry.size_bytes
            self._warm.add(entry)
