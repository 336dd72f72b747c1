"""Accepted requests whose adapter is in the store, and the order in which they get their place in the host tier."""

from collections.abc import Callable
from itertools import islice

from lora_cache.catalog.leases import AdapterVersion
from lora_cache.scheduler.request import Request

MAX_OVERTAKES = 16  # in either tier, how many younger requests may pass one that does not fit


class DiskQueue:
    """Pure, like the scheduler. Requests pin nothing while they are here; each leaves through `release` or `remove`."""

    def __init__(self, release: Callable[[Request], None]) -> None:
        self.requests: dict[Request, None] = {}
        self._release = release
        self._by_weights: dict[AdapterVersion, dict[Request, None]] = {}  # not resident; the longest wanted first
        self._held_back: dict[Request, None] = {}  # resident, but they would keep the first in line from its bytes
        self._blocked: AdapterVersion | None = None  # the first in line, if it did not fit
        self._overtakes = 0

    def add(self, request: Request) -> None:
        weights = request.weights
        if weights is None or weights.pinned_in:
            self._release(request)
        elif weights.resident and self._may_overtake():
            self._overtakes += 1
            self._release(request)
        else:
            self.requests[request] = None
            (self._held_back if weights.resident else self._by_weights.setdefault(weights, {}))[request] = None

    def remove(self, request: Request) -> None:
        assert request.weights
        del self.requests[request]
        if request in self._held_back:
            del self._held_back[request]
        else:
            del self._by_weights[request.weights][request]
            if not self._by_weights[request.weights]:
                del self._by_weights[request.weights]

    def waiting_for(self, weights: AdapterVersion) -> list[Request]:
        return [*self._by_weights.get(weights, ())]

    def arrived(self, weights: AdapterVersion) -> None:
        for request in self._by_weights.pop(weights, ()):
            del self.requests[request]
            self._release(request)

    def start_reads(self, most: int, start: Callable[[AdapterVersion], bool]) -> None:
        """`start` says whether the weights have left the line: false if they do not fit yet."""
        first_blocked = None
        wanted = (weights for weights in self._by_weights if not weights.on_host)
        for weights in [*islice(wanted, 1 + MAX_OVERTAKES)]:
            if first_blocked is None and weights is not self._blocked:
                self._overtakes = 0
            if most <= 0 or (first_blocked and self._overtakes >= MAX_OVERTAKES):
                if first_blocked is None and weights is self._blocked:
                    first_blocked = weights  # it was not asked, so its refusal stands
                break
            if start(weights):
                most -= 1
                self._overtakes += 1
            else:
                first_blocked = first_blocked or weights
        moved, self._blocked = first_blocked is not self._blocked, first_blocked
        if moved:
            self._release_held_back()

    def _may_overtake(self) -> bool:
        return self._blocked is None or self._overtakes < MAX_OVERTAKES

    def _release_held_back(self) -> None:
        """All of them: they have waited for one adapter's turn, and must not wait for the whole line."""
        held_back, self._held_back = self._held_back, {}
        for request in held_back:
            assert request.weights
            self._by_weights.setdefault(request.weights, {})[request] = None
            if request.weights.resident:
                self.arrived(request.weights)
