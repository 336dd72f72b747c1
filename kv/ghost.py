"""A ghost cache: it remembers keys and sizes without the bytes, to tell what a cache of another size would hold."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import accumulate

MAX_KEYS = 1 << 16


class GhostLru:
    """Stands for several LRU caches of growing sizes at once.

    A larger LRU cache holds all that a smaller one does. So the keys lie in one order, cut into a segment for each
    size, and a key's *level* is the index of the smallest size that holds it. A key that none holds has the level
    `levels`. Keys that are in use are taken out, and their bytes are given to `trim` as `reserved_bytes`.
    """

    def __init__(self, levels: int) -> None:
        self._segments: list[OrderedDict[Hashable, int]] = [OrderedDict() for _ in range(levels)]  # oldest first
        self.bytes_by_level = [0] * levels
        self._levels: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._levels)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._levels

    def level(self, key: Hashable) -> int:
        return self._levels.get(key, len(self._segments))

    def take(self, key: Hashable) -> None:
        """Removes a key, if it is here."""
        if (level := self._levels.pop(key, None)) is not None:
            self.bytes_by_level[level] -= self._segments[level].pop(key)

    def add(self, key: Hashable, size_bytes: int, level: int = 0) -> None:
        """Makes a key the most recently used one of its level."""
        self.take(key)
        self._levels[key], self._segments[level][key] = level, size_bytes
        self.bytes_by_level[level] += size_bytes
        if len(self._levels) > MAX_KEYS:
            self.take(next(iter(next(filter(None, reversed(self._segments))))))

    def add_where_free(self, key: Hashable, size_bytes: int, capacities: Sequence[float]) -> None:
        """Makes a key the least recently used one of the smallest size that has room for it, if any has."""
        self.take(key)
        for level, held_bytes in enumerate(accumulate(self.bytes_by_level)):
            if held_bytes + size_bytes <= capacities[level] and len(self._levels) < MAX_KEYS:
                self.add(key, size_bytes, level)
                self._segments[level].move_to_end(key, last=False)
                return

    def trim(self, capacities: Sequence[float], reserved_bytes: int = 0) -> list[list[tuple[Hashable, int]]]:
        """Evicts from each size until it fits its capacity, and returns the keys that left each, with their sizes."""
        left: list[list[tuple[Hashable, int]]] = []
        held_bytes, levels = reserved_bytes, self._levels
        for level, (segment, capacity) in enumerate(zip(self._segments, capacities, strict=True)):
            left.append([])
            while segment and held_bytes + self.bytes_by_level[level] > capacity:
                key, size_bytes = segment.popitem(last=False)
                self.bytes_by_level[level] -= size_bytes
                left[level].append((key, size_bytes))
                if level + 1 < len(capacities):
                    levels[key], self._segments[level + 1][key] = level + 1, size_bytes
                    self.bytes_by_level[level + 1] += size_bytes
                else:
                    del levels[key]
            held_bytes += self.bytes_by_level[level]
        return left
