"""Two tiers of bytes that adapters and KV blocks share. docs/cache.md states the rules that it keeps."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from kv.copies import CopyQueue, Shipment
from kv.device import DeviceTier
from kv.entry import Entry
from kv.host import HostTier
from kv.transfers import Copy, Transfers

# Blocks are saved before their bytes are wanted, and until then they lie in both tiers. These shares bound that.
_SAVE_AHEAD_DEVICE_SHARE = 1 / 8
_SAVE_AHEAD_HOST_SHARE = 1 / 4


class Outcome(Enum):
    GRANTED = auto()
    REFUSED = auto()  # pinned bytes + needed bytes exceed the budget; nothing has changed
    DEFERRED = auto()  # the bytes are there, but copies must end first: ask again


class EvictedAdapter(NamedTuple):
    entry: Entry
    from_host: bool


class Pool:
    def __init__(self, device_bytes: int, host_bytes: int, alignment_bytes: int) -> None:
        self.device = DeviceTier(device_bytes, alignment_bytes)
        self.host = HostTier(host_bytes, alignment_bytes)
        self.published: dict[bytes, Entry] = {}  # the prefix index: every written block in either tier, by key
        self.copies = CopyQueue()
        self._evicted: list[EvictedAdapter] = []
        self._upload_is_waiting = False

    # Adapters enter and leave through the host tier.

    def ask_to_store(self, size_bytes: int, *, unpinning_bytes: int = 0) -> Outcome:
        """Whether `store` can take an adapter, if the caller first lets go of `unpinning_bytes`."""
        host = self.host
        if size_bytes > host.ledger.reclaimable_bytes + unpinning_bytes + host.copying_kv_bytes:
            return Outcome.REFUSED
        if size_bytes > host.spare_bytes and host.copying_kv_bytes:
            self._upload_is_waiting = True  # not even KV in flight may cost an adapter its place
            return Outcome.DEFERRED
        return Outcome.GRANTED

    def store(self, entry: Entry) -> None:
        """Gives an entry host bytes and one host pin, evicting what it must."""
        while self.host.ledger.free_bytes < entry.size_bytes:
            self._evict_from_host(self.host.next_victim())
        self.host.add(entry)
        self.host.pin(entry)

    def discard(self, entry: Entry) -> None:
        """Frees an entry in both tiers: at once, or when its copy ends. Nothing else may pin it."""
        entry.unwanted = entry.copying
        if not entry.copying:
            if entry.on_device:
                self.device.remove(entry)
            if entry.on_host:
                self._remove_from_host(entry)

    def take_evicted_adapters(self) -> list[EvictedAdapter]:
        """Those evicted since the last call, in order."""
        evicted, self._evicted = self._evicted, []
        return evicted

    # Requests hold entries in the device tier.

    def acquire(self, entries: Sequence[Entry], *, spare_bytes: int = 0, urgent: bool = False) -> Outcome:
        """Pins all the entries in the device tier or none, placing new blocks and loading what only the host has.

        It must leave `spare_bytes` reclaimable. It waits until its victims are saved, unless it is `urgent`.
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
        # Apart, because other requests may be waiting for the adapter alone.
        for is_adapter in (True, False) if stored else ():
            if loads := [entry for entry in stored if entry.is_adapter == is_adapter]:
                self.copies.add(Shipment(loads, to_device=True))
        return Outcome.GRANTED

    def release(self, entries: Sequence[Entry]) -> None:
        """Undoes `acquire`, from the last entry to the first: a suffix is evicted before what it depends on."""
        for entry in reversed(entries):
            self.device.unpin(entry)
            if not entry.is_adapter and entry.key is None:
                self.device.remove(entry)

    def publish(self, block: Entry, key: bytes) -> Entry:
        """Makes a written block findable. If its twin got there first, the caller's pin passes to that one."""
        twin = self.published.get(key)
        if twin and twin.ready:
            self.device.pin(twin)
            self.release([block])
            return twin
        if twin and twin.loading:
            return block  # it stays private
        if twin:
            self.discard(twin)
        block.key = key
        self.published[key] = block
        return block

    # Bytes travel between the tiers.

    def save_ahead(self, needed_bytes: int) -> None:
        """Copies to the host tier the blocks that would be evicted for `needed_bytes`, and a margin beyond them."""
        if self._upload_is_waiting:
            return
        kv_room = self.host.ledger.capacity_bytes - self.host.ledger.adapters.size_bytes
        margin = min(self.device.ledger.capacity_bytes * _SAVE_AHEAD_DEVICE_SHARE, kv_room * _SAVE_AHEAD_HOST_SHARE)
        cooled = self.device.cool(needed_bytes + int(margin))
        # Newest first: if the host tier cannot take them all, a prefix is of use and a suffix is not.
        blocks = [entry for entry in reversed(cooled) if not entry.is_adapter]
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
            self.copies.add(Shipment(saves, to_device=False))

    def take_transfers(self) -> Transfers:
        """The moves and copies decided since the last call. Report each copy's end to `copy_finished`."""
        self._upload_is_waiting = False
        moves, self.device.arena.moves = self.device.arena.moves, []
        return Transfers(moves, self.copies.start())

    def copy_finished(self, copy: Copy) -> None:
        shipment = self.copies.end(copy)
        for entry in reversed(shipment.entries):
            self.host.unpin(entry)
            if entry.unwanted:
                self.discard(entry)
            elif not entry.is_adapter and shipment.to_device:
                self._remove_from_host(entry)  # after a load, the room is better spent on a block that is not here

    def device_pinned_bytes(self) -> int:
        """With those that only a copy pins."""
        return self.device.ledger.pinned_bytes + unpinned_bytes(self.copies.entries())

    # Making room.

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
    """What pinning these in the device tier would add to its pinned bytes."""
    return sum(entry.size_bytes for entry in entries if not entry.device_pins)
