"""What keeps a version in the host tier, and when its bytes and its files are freed."""

from collections.abc import Callable
from itertools import accumulate

from kv.entry import Entry
from kv.pool import Outcome, Pool
from lora_cache.catalog.forecast import Forecast
from lora_cache.catalog.version import AdapterVersion, Lease
from lora_cache.errors import InvalidArgumentError, ResourceExhaustedError
from lora_cache.step.plan import ScheduledModel
from lora_cache.store.record import Record


class CopiesInFlightError(ResourceExhaustedError):
    """The adapter will fit once the copies now in flight have ended. Try again after each step."""


class Residency:
    """Counts the users of each version. A version is freed when it is neither current nor kept, and has no user."""

    def __init__(self, pool: Pool, forecast: Forecast) -> None:
        self.leases: dict[Lease, None] = {}  # oldest first
        self._pool, self._forecast = pool, forecast
        self._retired: list[Record] = []

    def lease(self, version: AdapterVersion | None, kv_bytes: int) -> Lease:
        """Keeps a version alive for a request, in whichever tier it is. `kv_bytes` must fit beside the pins."""
        lease = Lease(version, kv_bytes)
        self.leases[lease] = None
        if version:
            version.requests += 1
        return lease

    def end_lease(self, lease: Lease) -> None:
        del self.leases[lease]
        if lease.version:
            lease.version.requests -= 1
            self.free_if_unused(lease.version)

    def allocate(self, version: AdapterVersion) -> None:
        """Gives a version host bytes and retains it, evicting what it must. Call `check_room` first.

        Without a store an evicted upload is lost. So only an upload of the same owner may evict one, and only if the
        adapters that can be fetched again do not make enough room.
        """
        spares_uploads = version.outlasts_eviction or self._makes_room(_outlasts_eviction, version.size_bytes)
        self._pool.store(version, _outlasts_eviction if spares_uploads else _of_owner(version.owner))
        version.host_references += 1

    def retain(self, version: AdapterVersion) -> None:
        """Keeps a version from being evicted from the host tier, until `release`."""
        version.host_references += 1
        self._pool.host.pin(version)
        self._forecast.retain(version)

    def release(self, version: AdapterVersion) -> None:
        version.host_references -= 1
        self._pool.host.unpin(version)
        if not version.host_references:
            self._forecast.unretain(version)
        self.free_if_unused(version)

    def free_if_unused(self, version: AdapterVersion) -> None:
        if not (version.current or version.kept or version.requests or version.host_references):
            self._pool.discard(version)
            if version.record and not version.retired_by_replica:
                self._retired.append(version.record)

    def set_aside(self, version: AdapterVersion) -> None:
        """Frees the bytes of a version that has just been replaced, unless it is in use. Kept files stay."""
        if version.kept and not (version.requests or version.host_references or version.copying):
            self._pool.discard(version)
        self.free_if_unused(version)

    def is_free(self, size_bytes: int) -> bool:
        """Whether the host tier can take this many bytes without evicting anything."""
        return size_bytes <= self._pool.host.ledger.free_bytes

    def evict_first(self, version: AdapterVersion) -> None:
        """Makes a version that nobody has used the next adapter to leave the host tier."""
        if not version.host_pins and version.on_host:
            self._pool.evict_first(version)

    def take_retired(self) -> list[Record]:
        """Returns the records of the versions freed since the last call. Nothing will read their files again."""
        retired, self._retired = self._retired, []
        return retired

    def check_size(self, size_bytes: int, model: ScheduledModel) -> None:
        """Raises if an adapter of this size could not run even in empty tiers."""
        host_bytes, device_bytes = self._pool.host.ledger.capacity_bytes, self._pool.device.ledger.capacity_bytes
        if size_bytes > host_bytes:
            raise InvalidArgumentError(
                f"the adapter takes {size_bytes} bytes, but the host tier has {host_bytes}: raise --host-cache"
            )
        if size_bytes + model.block_bytes > device_bytes:
            raise InvalidArgumentError(
                f"the adapter could never run: it takes {size_bytes} bytes and one KV block {model.block_bytes}, "
                f"but the device tier has {device_bytes}: raise --device-cache"
            )

    def check_room(self, size_bytes: int, overwritten: AdapterVersion | None = None) -> None:
        """Raises unless the host tier can take an adapter now, given that `overwritten` leaves it first."""
        unpinning_bytes = overwritten.size_bytes if overwritten and overwritten.host_pins else 0
        outcome = self._pool.ask_to_store(size_bytes, unpinning_bytes=unpinning_bytes)
        if outcome is Outcome.REFUSED:
            ledger = self._pool.host.ledger
            raise ResourceExhaustedError(
                f"the adapter takes {size_bytes} bytes, but pins and accepted requests hold {ledger.pinned_bytes} of "
                f"the host tier's {ledger.capacity_bytes}. Retry later, unpin an adapter, or raise --host-cache"
            )
        if outcome is Outcome.DEFERRED or (overwritten and overwritten.copying):
            raise CopiesInFlightError("copies between the tiers hold the bytes that the adapter needs: retry")

    def check_owners_room(self, version: AdapterVersion, overwritten: AdapterVersion | None) -> None:
        """Raises unless an upload without a store can be given its bytes with no other owner losing an adapter."""
        if not self._makes_room(_of_owner(version.owner), version.size_bytes, overwritten):
            raise ResourceExhaustedError(
                f"the adapter takes {version.size_bytes} bytes, and the room for it is held by tenants' adapters, "
                "which it may not evict. Raise --host-cache, or set --adapter-store"
            )

    def check_room_beside_uploads(self, version: AdapterVersion) -> None:
        """Raises unless an adapter from a source can be given its bytes now, with no upload being lost."""
        if not self._makes_room(_outlasts_eviction, version.size_bytes):
            raise ResourceExhaustedError("uploads and accepted requests hold the bytes that the adapter needs")

    def _makes_room(
        self, may_evict: Callable[[Entry], bool], size_bytes: int, overwritten: AdapterVersion | None = None
    ) -> bool:
        host = self._pool.host
        spare_bytes = host.spare_bytes + (overwritten.size_bytes if overwritten else 0)
        victims = (entry for entry in filter(may_evict, host.idle_adapters) if entry is not overwritten)
        return any(total >= size_bytes for total in accumulate((e.size_bytes for e in victims), initial=spare_bytes))


def _outlasts_eviction(entry: Entry) -> bool:
    return isinstance(entry, AdapterVersion) and entry.outlasts_eviction


def _of_owner(owner: str) -> Callable[[Entry], bool]:
    """Picks what an owner's upload may evict: that owner's adapters, and those that nobody would lose."""
    return lambda entry: isinstance(entry, AdapterVersion) and (entry.owner == owner or entry.outlasts_eviction)
