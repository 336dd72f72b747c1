"""The accepted requests whose adapter is only in the store or a source, and the order in which those are read."""

from collections.abc import Callable
from itertools import islice

from lora_cache.catalog.pins import Pins
from lora_cache.catalog.version import AdapterVersion
from lora_cache.scheduler.request import Request

MAX_OVERTAKES = 16  # how many younger requests may pass one that does not fit, in either tier


class DiskQueue:
    """Holds each request until its adapter is in the host tier, and then passes it to `release`.

    A request takes no bytes while it is here. If the first adapter in line does not fit, others may pass it only
    `MAX_OVERTAKES` times. After that even requests for resident adapters are held back, so that the tier drains.
    """

    def __init__(self, release: Callable[[Request], None], pins: Pins) -> None:
        self.requests: dict[Request, None] = {}
        self._release, self._pins = release, pins
        self._by_version: dict[AdapterVersion, dict[Request, None]] = {}  # the line, in the order of first request
        self._held_back: dict[Request, None] = {}
        self._blocked: AdapterVersion | None = None  # the first in line, if it did not fit
        self._overtakes = 0

    def add(self, request: Request) -> None:
        version = request.lease.version
        if version is None or (version.resident and self._pins.of(version)):
            self._release(request)
        elif version.resident and (self._blocked is None or self._overtakes < MAX_OVERTAKES):
            self._overtakes += 1
            self._release(request)
        else:
            self.requests[request] = None
            (self._held_back if version.resident else self._by_version.setdefault(version, {}))[request] = None

    def remove(self, request: Request) -> None:
        version = request.lease.version
        assert version
        del self.requests[request]
        if request in self._held_back:
            del self._held_back[request]
        else:
            del self._by_version[version][request]
            if not self._by_version[version]:
                del self._by_version[version]

    def waiting_for(self, version: AdapterVersion) -> list[Request]:
        return [*self._by_version.get(version, ())]

    def arrived(self, version: AdapterVersion) -> None:
        """Releases the requests for a version that is now in the host tier."""
        for request in self._by_version.pop(version, ()):
            del self.requests[request]
            self._release(request)

    def start_reads(self, most: int, start: Callable[[AdapterVersion], bool]) -> None:
        """Offers the versions in line to `start`, until it has taken `most`. It returns False if one must wait."""
        first_blocked = None
        wanted = (version for version in self._by_version if not (version.on_host or version.fetching))
        for version in [*islice(wanted, 1 + MAX_OVERTAKES)]:
            if first_blocked is None and version is not self._blocked:
                self._overtakes = 0
            if most <= 0 or (first_blocked and self._overtakes >= MAX_OVERTAKES):
                if first_blocked is None and version is self._blocked:
                    first_blocked = version  # it was not offered this time, so it still counts as blocked
                break
            if start(version):
                most -= 1
                self._overtakes += 1
            else:
                first_blocked = first_blocked or version
        moved, self._blocked = first_blocked is not self._blocked, first_blocked
        if moved:
            self._release_held_back()

    def _release_held_back(self) -> None:
        """Releases every request that was held back, so that none waits for more than one adapter's turn.

        A request whose adapter was evicted meanwhile joins the line instead.
        """
        held_back, self._held_back = self._held_back, {}
        for request in held_back:
            version = request.lease.version
            assert version
            self._by_version.setdefault(version, {})[request] = None
            if version.resident:
                self.arrived(version)
