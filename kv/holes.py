"""The free ranges of a tier."""

from bisect import bisect_left, insort


class Holes:
    """A best-fit free list. Neighbouring holes merge, and an allocation takes the smallest hole that fits."""

    def __init__(self) -> None:
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        # This holds (size, start) pairs in order. A full tier has few holes, so a plain list is fastest.
        self._by_size: list[tuple[int, int]] = []

    @property
    def largest_bytes(self) -> int:
        return self._by_size[-1][0] if self._by_size else 0

    def add(self, start: int, end: int) -> None:
        if start in self._start_of:
            start = self.take_ending_at(start)
        if end in self._end_of:
            end = self._remove(end)
        self._insert(start, end)

    def take(self, size_bytes: int) -> int | None:
        """Takes that many bytes from a hole, and returns their start. Returns None if no hole is large enough."""
        index = bisect_left(self._by_size, (size_bytes, 0))
        if index == len(self._by_size):
            return None
        start = self._by_size.pop(index)[1]
        end = self._end_of.pop(start)
        del self._start_of[end]
        if start + size_bytes < end:
            self._insert(start + size_bytes, end)
        return start

    def take_ending_at(self, end: int) -> int:
        """Removes the hole that ends at `end`, and returns its start. Returns `end` if there is no such hole."""
        start = self._start_of.get(end, end)
        if start < end:
            self._remove(start)
        return start

    def _insert(self, start: int, end: int) -> None:
        self._end_of[start] = end
        self._start_of[end] = start
        insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end
