"""Places the pieces of entries in the device tier.

    | KV blocks and holes ->        gap        <- adapters' pieces and holes |

KV blocks and adapters each keep to their own zone, so that the holes in a zone are interchangeable. Free bytes pass
between the zones through the gap, which widens when the piece at a zone's edge moves into one of that zone's holes.
"""

from collections.abc import Callable

from kv.entry import Entry
from kv.holes import Holes
from kv.transfers import Run, join_runs


class Zone:
    """One end of the arena. A *depth* counts bytes from that end, so the same code serves both zones."""

    def __init__(self, top: int | None) -> None:
        self.edge = 0  # The last piece ends at this depth.
        self.holes = Holes()
        self._top = top  # This is the arena's size in the zone that grows downwards, and otherwise None.
        # This maps the depth at which a piece ends to its entry and its index there.
        self._ending_at: dict[int, tuple[Entry, int]] = {}

    def put(self, entry: Entry, piece: int, depth: int) -> None:
        size = entry.piece_bytes[piece]
        entry.offsets[piece] = self._mirror(depth, size)
        for table, index in entry.tables.items():
            table.offsets[index] = entry.offsets[piece]
        self._ending_at[depth + size] = entry, piece
        self.edge = max(self.edge, depth + size)

    def remove(self, entry: Entry, piece: int) -> None:
        size = entry.piece_bytes[piece]
        depth = self._mirror(entry.offsets[piece], size)
        del self._ending_at[depth + size]
        if depth + size == self.edge:
            self.edge = self.holes.take_ending_at(depth)
        else:
            self.holes.add(depth, depth + size)

    def move_edge_piece(self) -> Run | None:
        """Moves the piece at the zone's edge into a hole, and returns the move.

        Returns None if no hole fits, or if a copy is using the piece.
        """
        if not self.edge:
            return None
        entry, piece = self._ending_at[self.edge]
        size, source = entry.piece_bytes[piece], entry.offsets[piece]
        if entry.frozen or (depth := self.holes.take(size)) is None:
            return None
        self.remove(entry, piece)
        self.put(entry, piece, depth)
        return Run(source, entry.offsets[piece], size)

    def compact(self) -> list[Run]:
        """Moves the pieces together, and returns the moves.

        A piece that a copy is using stays in place, so a hole may remain behind it.
        """
        pieces = sorted(self._ending_at.items())
        self.edge, self.holes, self._ending_at = 0, Holes(), {}
        moves = []
        for end, (entry, piece) in pieces:
            size, source = entry.piece_bytes[piece], entry.offsets[piece]
            depth = end - size if entry.frozen else self.edge
            if depth > self.edge:
                self.holes.add(self.edge, depth)
            self.put(entry, piece, depth)
            if entry.offsets[piece] != source:
                moves.append(Run(source, entry.offsets[piece], size))
        # The pieces nearest the zone's end must move first, or others would overwrite them.
        return sorted(join_runs(moves), reverse=self._top is not None)

    def _mirror(self, position: int, size_bytes: int) -> int:
        """Converts a depth to an offset, or an offset to a depth."""
        return position if self._top is None else self._top - position - size_bytes


class Arena:
    def __init__(self, size_bytes: int) -> None:
        self.moves: list[Run] = []  # These moves are decided, but not yet handed to the executor.
        self._size_bytes = size_bytes
        self._blocks = Zone(top=None)
        self._adapters = Zone(top=size_bytes)

    def place(self, entry: Entry, make_room: Callable[[], bool]) -> bool:
        """Sets the offsets of the entry's pieces, and returns whether they all fit.

        While a piece fits nowhere, this calls `make_room`. If that returns False, no piece of the entry stays placed.
        """
        zone = self._zone(entry)
        count = len(entry.piece_bytes)
        # The adapters' zone grows downwards, so placing the last piece first keeps the pieces in the host tier's order.
        pieces = range(count)[::-1]

        if count > 1 and (depth := self._find(zone, entry.size_bytes)) is not None:
            for piece in pieces:
                zone.put(entry, piece, depth)
                depth += entry.piece_bytes[piece]
            return True

        for piece in pieces:
            while (depth := self._find(zone, entry.piece_bytes[piece])) is None:
                if not (self._widen_gap(zone) or make_room()):
                    for placed in range(piece + 1, count):
                        zone.remove(entry, placed)
                    return False
            zone.put(entry, piece, depth)
        return True

    def remove(self, entry: Entry) -> None:
        zone = self._zone(entry)
        for piece in range(len(entry.piece_bytes)):
            zone.remove(entry, piece)

    def compact(self) -> bool:
        """Compacts both zones, and returns whether anything moved."""
        moves = [run for zone in (self._blocks, self._adapters) if zone.holes.largest_bytes for run in zone.compact()]
        self.moves += moves
        return bool(moves)

    def _zone(self, entry: Entry) -> Zone:
        return self._adapters if entry.is_adapter else self._blocks

    def _find(self, zone: Zone, size_bytes: int) -> int | None:
        depth = zone.holes.take(size_bytes)
        if depth is None and size_bytes <= self._size_bytes - self._blocks.edge - self._adapters.edge:
            return zone.edge
        return depth

    def _widen_gap(self, zone: Zone) -> bool:
        other = self._blocks if zone is self._adapters else self._adapters
        if move := other.move_edge_piece() or zone.move_edge_piece():
            self.moves.append(move)
        return move is not None
