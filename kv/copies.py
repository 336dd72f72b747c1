"""The copies between the tiers, from when they are decided until they end."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from kv.entry import Entry
from kv.transfers import Copy, Run, join_runs


@dataclass
class Shipment:
    """Entries that travel in one copy."""

    entries: list[Entry]
    to_device: bool


class CopyQueue:
    def __init__(self) -> None:
        self._queued: list[Shipment] = []
        self._in_flight: dict[Copy, Shipment] = {}

    def __bool__(self) -> bool:
        return bool(self._queued or self._in_flight)

    def entries(self) -> Iterator[Entry]:
        return chain.from_iterable(shipment.entries for shipment in (*self._queued, *self._in_flight.values()))

    def add(self, shipment: Shipment) -> None:
        for entry in shipment.entries:
            entry.copying, entry.loading = True, shipment.to_device
        self._queued.append(shipment)

    def start(self) -> list[Copy]:
        """Offsets are read only now, so a queued entry is still free to move."""
        copies = []
        for shipment in self._queued:
            runs: list[Run] = []
            for entry in shipment.entries:
                entry.frozen = True
                runs += _runs(entry, shipment.to_device)
            copies.append(Copy(shipment.to_device, join_runs(runs), shipment.entries[0].is_adapter))
            self._in_flight[copies[-1]] = shipment
        self._queued.clear()
        return copies

    def end(self, copy: Copy) -> Shipment:
        shipment = self._in_flight.pop(copy)
        for entry in shipment.entries:
            entry.copying = entry.frozen = entry.loading = False
        return shipment


def _runs(entry: Entry, to_device: bool) -> Iterator[Run]:
    """The pieces lie end to end in the extents, so a run stops wherever either does."""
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
