"""The pool: two tiers of memory that adapters and KV blocks share. docs/cache.md states its rules."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kv.copies import CopyQueue, PendingCopy
from kv.device import DeviceTier
from kv.entry import Entry
from kv.host import HostTier
from kv.transfers import Copy, Transfers

# Blocks are offloaded before their device bytes are needed, so for a while they lie in both tiers. Such blocks may take
# at most these shares of the device tier, and of the host tier's room for KV.
_SAVE_AHEAD_DEVICE_SHARE = 1 / 8
_SAVE_AHEAD_HOST_SHARE = 1 / 4


class Outcome(Enum):
    GRANTED = auto()
    REFUSED = auto()  # The pinned bytes and the needed bytes exceed the budget. Nothing has changed.
    DEFERRED = auto()  # There is enough room, but copies must end first. The caller should ask again.


class EvictedAdapter(NamedTuple):
    entry: Entry
    from_host: bool


class Pool:
    def __init__(self, device_bytes: int, host_bytes: int, alignment_bytes: int) -> None:
        self.device = DeviceTier(device_bytes, alignment_bytes)
        self.host = HostTier(host_bytes, alignment_bytes)
        # This is the prefix cache's index. It maps a key to a written block in either tier.
        self.published: dict[bytes, Entry] = {}
        self.copies = CopyQueue()
        self._evicted: list[EvictedAdapter] = []
        self._upload_is_waiting = False

    # Adapters enter and leave through the host tier.

    def ask_to_store(self, size_bytes: int, *, unpinning_bytes: int = 0) -> Outcome:
        """Says whether `store` can take an adapter of this size, once the caller has unpinned `unpinning_bytes`."""
        host = self.host
        if size_bytes > host.ledger.reclaimable_bytes + unpinning_bytes + host.copying_kv_bytes:
            return Outcome.REFUSED
        if size_bytes > host.spare_bytes and host.copying_kv_bytes:
            self._upload_is_waiting = True  # KV never causes an adapter's eviction, even while the KV is being copied.
            return Outcome.DEFERRED
        return Outcome.GRANTED

    def store(self, entry: Entry, may_evict: Callable[[Entry], bool] | None = None) -> None:
        """Allocates an entry in the host tier, evicting others if it must, and pins it there once.

        Adapters for which `may_evict` is false are spared. The caller has made sure that there is room without them.
        """
        while self.host.ledger.free_bytes < entry.size_bytes:
            self._evict_from_host(self.host.next_victim(may_evict))
        self.host.add(entry)
        self.host.pin(entry)

    def evict_first(self, entry: Entry) -> None:
        """Makes an adapter that is idle in the host tier the least recently used one there."""
        self.host.idle_adapters.make_oldest(entry)

    def discard(self, entry: Entry) -> None:
        """Frees an entry in both tiers, now or when its copy ends. The entry must have no other pins."""
        entry.discarded = entry.copying
        if not entry.copying:
            if entry.on_device:
                self.device.remove(entry)
            if entry.on_host:
                self._remove_from_host(entry)

    def take_evicted_adapters(self) -> list[EvictedAdapter]:
        """Returns the adapters that were evicted since the last call, in order."""
        evicted, self._evicted = self._evicted, []
        return evicted

    # Requests hold entries in the device tier.

    def acquire(self, entries: Sequence[Entry], *, spare_bytes: int = 0, urgent: bool = False) -> Outcome:
        """Pins all the entries in the device tier, or none of them.

        New blocks are placed, and entries that are only in the host tier start to load. At least `spare_bytes` must
        stay unpinned. Unless the call is `urgent`, it is deferred until the blocks that it would evict are offloaded.
        """
        if unpinned_bytes(entries) + spare_bytes > self.device.ledger.reclaimable_bytes:
            return Outcome.REFUSED
        present = [entry for entry in entries if entry.on_device]
        absent = [entry for entry in entries if not entry.on_device]
        stored = [entry for entry in absent if entry.on_host]
        for entry in present:
            self.device.pin(entry)
        for entry in stored:
            self.host.pin(entry)

        if absent and not (self._free_device_bytes(absent, urgent) and self._place(absent)):
            self.release(present)
            for entry in reversed(stored):
                self.host.unpin(entry)
            return Outcome.DEFERRED

        for entry in absent:
            entry.on_device = True
            self.device.pin(entry)
        # The adapter and the blocks get separate copies, because other requests may be waiting for the adapter alone.
        for is_adapter in (True, False) if stored else ():
            if loads := [entry for entry in stored if entry.is_adapter == is_adapter]:
                self.copies.add(PendingCopy(loads, to_device=True))
        return Outcome.GRANTED

    def release(self, entries: Sequence[Entry]) -> None:
        """Undoes `acquire`. It releases the last entry first, so that a suffix is evicted before its prefix."""
        for entry in reversed(entries):
            self.device.unpin(entry)
            if not entry.is_adapter and entry.key is None:
                self.device.remove(entry)

    def publish(self, block: Entry, key: bytes) -> Entry:
        """Adds a written block to the prefix cache, and returns the block that the caller should use.

        If an equal block is already on the device, the caller's pin moves to that one and the new block is freed.
        """
        duplicate = self.published.get(key)
        if duplicate and duplicate.ready:
            self.device.pin(duplicate)
            self.release([block])
            return duplicate
        if duplicate and duplicate.loading:
            return block  # The block stays out of the prefix cache.
        if duplicate:
            self.discard(duplicate)
        block.key = key
        self.published[key] = block
        return block

    # These methods copy bytes between the tiers.

    def save_ahead(self, needed_bytes: int) -> None:
        """Offloads to the host tier the blocks that would be evicted to free `needed_bytes`, and a margin more."""
        if self._upload_is_waiting:
            return
        kv_room = self.host.ledger.capacity_bytes - self.host.ledger.adapters.size_bytes
        newly_cold = self.device.grow_cold_part(needed_bytes + self.save_ahead_bytes(kv_room))
        # The newest blocks go first. They are the prefixes, and a suffix is useless without its prefix.
        blocks = [entry for entry in reversed(newly_cold) if not entry.is_adapter]
        already_saved = [block for block in blocks if block.on_host]
        for block in already_saved:
            self.host.pin(block)
        saves = []
        for block in blocks:
            if not block.on_host and block.size_bytes <= self.host.spare_bytes:
                self.store(block)
                saves.append(block)
        for block in reversed(already_saved):
            self.host.unpin(block)
        if saves:
            self.copies.add(PendingCopy(saves, to_device=False))

    def save_ahead_bytes(self, kv_room_bytes: int) -> int:
        """Returns the margin of `save_ahead`, for a host tier that has this much room for KV."""
        device_bytes = self.device.ledger.capacity_bytes
        return int(min(device_bytes * _SAVE_AHEAD_DEVICE_SHARE, kv_room_bytes * _SAVE_AHEAD_HOST_SHARE))

    def take_transfers(self) -> Transfers:
        """Returns the moves and copies decided since the last call. Report each copy's end to `copy_finished`."""
        self._upload_is_waiting = False
        moves, self.device.arena.moves = self.device.arena.moves, []
        return Transfers(moves, self.copies.start())

    def copy_finished(self, copy: Copy) -> None:
        pending = self.copies.end(copy)
        for entry in reversed(pending.entries):
            self.host.unpin(entry)
            if entry.discarded:
                self.discard(entry)
            elif not entry.is_adapter and pending.to_device:
                self._remove_from_host(entry)  # The block is on the device now, so another can use its host bytes.

    def device_pinned_bytes(self) -> int:
        """Returns the device bytes that cannot be evicted, including those that only a copy is using."""
        return self.device.ledger.pinned_bytes + unpinned_bytes(self.copies.entries())

    # These methods make room in the tiers.

    def _free_device_bytes(self, entries: list[Entry], urgent: bool) -> bool:
        needed = sum(entry.size_bytes for entry in entries)
        if not urgent:
            self.save_ahead(needed)
        victims = self.device.victims(needed, skip_copying=urgent)
        for victim in victims or ():
            self._evict_from_device(victim)
        return victims is not None

    def _place(self, entries: list[Entry]) -> bool:
        for entry in entries:
            self.device.charge(entry)
        for count, entry in enumerate(entries):
            if not self.device.arena.place(entry, self._defragment):
                for placed in entries[:count]:
                    self.device.arena.remove(placed)
                for charged in entries:
                    self.device.refund(charged)
                return False
        return True

    def _defragment(self) -> bool:
        victim = self.device.extra_victim()
        if victim is None:
            return self.device.arena.compact()
        self._evict_from_device(victim)
        return True

    def _evict_from_device(self, entry: Entry) -> None:
        self.device.remove(entry)
        self.device.ledger.tally(entry).evictions += 1
        if entry.is_adapter:
            self._evicted.append(EvictedAdapter(entry, from_host=False))
        self._unpublish_if_gone(entry)

    def _evict_from_host(self, entry: Entry) -> None:
        if entry.is_adapter:
            if entry.on_device:
                self._evict_from_device(entry)
            self._evicted.append(EvictedAdapter(entry, from_host=True))
        self.host.ledger.tally(entry).evictions += 1
        self._remove_from_host(entry)

    def _remove_from_host(self, entry: Entry) -> None:
        self.host.remove(entry)
        self._unpublish_if_gone(entry)

    def _unpublish_if_gone(self, entry: Entry) -> None:
        if entry.key is not None and not entry.on_device and not entry.on_host:
            del self.published[entry.key]


def unpinned_bytes(entries: Iterable[Entry]) -> int:
    """Returns the bytes that pinning these entries would add to the device tier's pinned bytes."""
    return sum(entry.size_bytes for entry in entries if not entry.device_pins)
