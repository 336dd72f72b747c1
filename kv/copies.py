"""Tracks each copy between the tiers, from when it is decided until it ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from kv.entry import Entry
from kv.transfers import Copy, Run, join_runs


@dataclass
class PendingCopy:
    """The entries that one copy carries, and its direction."""

    entries: list[Entry]
    to_device: bool


class CopyQueue:
    def __init__(self) -> None:
        self._queued: list[PendingCopy] = []
        self._in_flight: dict[Copy, PendingCopy] = {}

    def __bool__(self) -> bool:
        return bool(self._queued or self._in_flight)

    def entries(self) -> Iterator[Entry]:
        return chain.from_iterable(pending.entries for pending in (*self._queued, *self._in_flight.values()))

    def add(self, pending: PendingCopy) -> None:
        for entry in pending.entries:
            entry.copying, entry.loading = True, pending.to_device
        self._queued.append(pending)

    def start(self) -> list[Copy]:
        """Turns the queued entries into copies.

        Their offsets are read only now, so an entry may move while it is queued.
        """
        copies = []
        for pending in self._queued:
            runs: list[Run] = []
            for entry in pending.entries:
                entry.frozen = True
                runs += _runs(entry, pending.to_device)
            copies.append(Copy(pending.to_device, join_runs(runs), pending.entries[0].is_adapter))
            self._in_flight[copies[-1]] = pending
        self._queued.clear()
        return copies

    def end(self, copy: Copy) -> PendingCopy:
        pending = self._in_flight.pop(copy)
        for entry in pending.entries:
            entry.copying = entry.frozen = entry.loading = False
        return pending


def _runs(entry: Entry, to_device: bool) -> Iterator[Run]:
    """Yields the byte ranges to copy for an entry.

    Its pieces lie end to end in its host extents, so a range ends wherever a piece or an extent does.
    """
    extents = iter(entry.extents)
    host = extent_left = 0
    for device, piece_left in zip(entry.offsets, entry.piece_bytes, strict=True):
        while piece_left:
            if not extent_left:
                host, extent_left = next(extents)
            size = min(piece_left, extent_left)
            yield Run(host, device, size) if to_device else Run(device, host, size)
            host, extent_left = host + size, extent_left - size
            device, piece_left = device + size, piece_left - size
