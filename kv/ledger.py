"""How a tier counts its entries, and the order in which it evicts them."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kv.entry import Entry


@dataclass(slots=True)
class Tally:
    """The counters for one kind of entry, adapters or KV blocks, in one tier."""

    size_bytes: int = 0
    resident: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    bytes_by_model: Counter[int] = field(default_factory=Counter)


@dataclass(slots=True)
class Ledger:
    """One tier's capacity, and the counts of what uses it."""

    capacity_bytes: int
    pinned_bytes: int = 0
    adapters: Tally = field(default_factory=Tally)
    blocks: Tally = field(default_factory=Tally)

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.adapters.size_bytes - self.blocks.size_bytes

    @property
    def reclaimable_bytes(self) -> int:
        return self.capacity_bytes - self.pinned_bytes

    def tally(self, entry: Entry) -> Tally:
        return self.adapters if entry.is_adapter else self.blocks

    def charge(self, entry: Entry) -> None:
        tally = self.tally(entry)
        tally.size_bytes += entry.size_bytes
        tally.bytes_by_model[entry.model_index] += entry.size_bytes
        tally.resident += 1

    def refund(self, entry: Entry) -> None:
        tally = self.tally(entry)
        tally.size_bytes -= entry.size_bytes
        tally.bytes_by_model[entry.model_index] -= entry.size_bytes
        tally.resident -= 1


class Lru:
    """An ordered set of entries, oldest first, that also keeps their total size."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Entry, None] = OrderedDict()
        self.size_bytes = 0

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def oldest(self) -> Entry:
        return next(iter(self._entries))

    def add(self, entry: Entry) -> None:
        self._entries[entry] = None
        self.size_bytes += entry.size_bytes

    def make_oldest(self, entry: Entry) -> None:
        self._entries.move_to_end(entry, last=False)

    def discard(self, entry: Entry) -> None:
        if entry in self._entries:
            del self._entries[entry]
            self.size_bytes -= entry.size_bytes
