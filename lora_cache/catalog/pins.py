"""Explicit pins, and the rule that they never take the room that an accepted request was promised."""

from dataclasses import dataclass, replace

from kv.pool import Outcome, Pool
from lora_cache.catalog.residency import Residency
from lora_cache.catalog.version import AdapterVersion, Lease
from lora_cache.errors import InvalidArgumentError, ResourceExhaustedError
from lora_cache.messages import Tier


@dataclass(eq=False)
class Pin:
    """One task id's pin. Its bytes are booked at once, though the weights may take a while to reach the tier."""

    tier: Tier
    version: AdapterVersion
    replacement: AdapterVersion | None = None  # the version that is being uploaded, and will inherit the pin
    reached: Tier | None = None  # the highest tier in which the pin holds the weights so far

    @property
    def size_bytes(self) -> int:
        return max(self.version.size_bytes, self.replacement.size_bytes if self.replacement else 0)


class Pins:
    """Every pin, by task id. A pin books bytes in the host tier, and a device pin in the device tier too."""

    def __init__(self, pool: Pool, residency: Residency, block_bytes: int) -> None:
        self.device_bytes = self.host_bytes = 0  # booked by all the pins
        # These two queues list the pinned versions that are on their way, oldest first.
        self.to_read: dict[AdapterVersion, None] = {}  # from the store into the host tier
        self.to_load: dict[AdapterVersion, None] = {}  # from the host tier into the device tier
        self._pool, self._residency = pool, residency
        self._smallest_lease = Lease(None, block_bytes)
        self._by_id: dict[int, Pin] = {}

    def of(self, version: AdapterVersion) -> Pin | None:
        pin = self._by_id.get(version.lora_task_id)
        return pin if pin and pin.version is version else None

    def from_sources(self) -> list[AdapterVersion]:
        return [pin.version for pin in self._by_id.values() if pin.version.origin]

    def kv_bytes_beside(self, version: AdapterVersion | None) -> int:
        """Returns the most KV that a request on this version can hold in the device tier, when it runs alone."""
        free_bytes = self._pool.device.ledger.capacity_bytes - self.device_bytes
        return (
            free_bytes
            if version is None or self._booked_in(version) is Tier.DEVICE
            else free_bytes - version.size_bytes
        )

    def check_fits_beside(self, version: AdapterVersion) -> None:
        """Raises if the pins leave too little of the host tier for this version ever to be read."""
        if not self.of(version):
            self._check_host_capacity(version.size_bytes, self.host_bytes)

    # Pinning and unpinning.

    def pin(self, version: AdapterVersion, tier: Tier) -> None:
        """Pins the current version of an id or changes its pin's tier, or else raises and changes nothing."""
        check_pin_tier(tier)
        self._switch(self._book_or_refuse(pin := Pin(tier, version)), pin)

    def unpin(self, lora_task_id: int) -> None:
        self._switch(self._book(lora_task_id, None), None)

    # A replace passes the pin on. Each of these does nothing for an id that is not pinned.

    def begin_replace(self, replacement: AdapterVersion) -> None:
        """Books enough for either version, or else raises and changes nothing."""
        if (pin := self._by_id.get(replacement.lora_task_id)) and pin.version is not replacement:
            self._book_or_refuse(replace(pin, replacement=replacement))

    def vacate(self, version: AdapterVersion) -> None:
        """Lets the version leave both tiers so that its replacement can have its bytes. The booking stays."""
        self._switch(self.of(version), None)

    def finish_replace(self, replacement: AdapterVersion) -> None:
        if (old := self._by_id.get(replacement.lora_task_id)) and old.version is not replacement:
            self._book(replacement.lora_task_id, new := Pin(old.tier, replacement))
            self._switch(old, new)

    def abort_replace(self, lora_task_id: int) -> None:
        if pin := self._by_id.get(lora_task_id):
            self._book(lora_task_id, replace(pin, replacement=None))

    # The way from the store to the pin's tier.

    def read_finished(self, version: AdapterVersion) -> None:
        self.to_read.pop(version, None)
        self._switch(None, self.of(version))

    def read_failed(self, version: AdapterVersion) -> None:
        """Stops trying to read a pinned version. The pin takes hold when a request or a new pin has it read."""
        self.to_read.pop(version, None)

    def load(self, version: AdapterVersion) -> Outcome:
        """Tries to place one of `to_load` in the device tier, evicting what it must."""
        outcome = self._pool.acquire([version], urgent=True)
        if outcome is Outcome.GRANTED:
            del self.to_load[version]
            self._by_id[version.lora_task_id].reached = Tier.DEVICE
        return outcome

    def _switch(self, old: Pin | None, new: Pin | None) -> None:
        """Releases what the old pin holds, and takes the new one as far as its weights have come."""
        if old:
            self.to_read.pop(old.version, None)
            self.to_load.pop(old.version, None)
            if old.reached is Tier.DEVICE:
                self._pool.release([old.version])
            if old.reached:
                self._residency.release(old.version)
            old.reached = None
        if new and not new.version.resident:
            self.to_read[new.version] = None
        elif new:
            self._residency.retain(new.version)
            new.reached = Tier.HOST
            if new.tier is Tier.DEVICE and new.version.on_device:
                self._pool.device.pin(new.version)
                new.reached = Tier.DEVICE
            elif new.tier is Tier.DEVICE:
                self.to_load[new.version] = None

    # Booking bytes.

    def _book(self, lora_task_id: int, pin: Pin | None) -> Pin | None:
        """Sets or removes the id's pin and updates the totals. Returns the pin that the id had."""
        old = self._by_id.pop(lora_task_id, None)
        if pin:
            self._by_id[lora_task_id] = pin
        for each, sign in ((old, -1), (pin, 1)):
            if each:
                self.host_bytes += sign * each.size_bytes
                self.device_bytes += sign * each.size_bytes * (each.tier is Tier.DEVICE)
        return old

    def _book_or_refuse(self, pin: Pin) -> Pin | None:
        lora_task_id = pin.version.lora_task_id
        old = self._book(lora_task_id, pin)
        try:
            self._check_host_capacity(pin.size_bytes, self.host_bytes - pin.size_bytes)
            if pin.replacement or not old:
                self._check_room_for_reads(lora_task_id)
            if pin.tier is Tier.DEVICE:
                self._check_room_for_kv(lora_task_id)
        except ResourceExhaustedError:
            self._book(lora_task_id, old)
            raise
        return old

    def _booked_in(self, version: AdapterVersion) -> Tier | None:
        """Returns the tier in which a pin pays for the version. One that is being replaced will need its own room."""
        pin = self.of(version)
        return pin.tier if pin and not pin.replacement else None

    def _check_host_capacity(self, size_bytes: int, pinned_bytes: int) -> None:
        if size_bytes + pinned_bytes > (capacity_bytes := self._pool.host.ledger.capacity_bytes):
            raise ResourceExhaustedError(
                f"the adapter takes {size_bytes} bytes, but pinned adapters take {pinned_bytes} of the host tier's "
                f"{capacity_bytes}. Unpin one, or raise --host-cache"
            )

    def _check_room_for_reads(self, pinned_id: int) -> None:
        """Raises if a request in the disk queue could no longer get its adapter into the host tier."""
        free_bytes = self._pool.host.ledger.capacity_bytes - self.host_bytes
        for version in (lease.version for lease in self._residency.leases if lease.version):
            is_awaited = not version.resident or version.host_references < version.requests
            if is_awaited and not self._booked_in(version) and version.size_bytes > free_bytes:
                raise ResourceExhaustedError(
                    f"the pin of adapter {pinned_id} would leave no room in the host tier for an accepted "
                    f"request of adapter {version.lora_task_id}. Retry later, or raise --host-cache"
                )

    def _check_room_for_kv(self, pinned_id: int) -> None:
        """Raises if an accepted request, or the smallest possible one, could no longer finish even alone."""
        leases = self._smallest_lease, *self._residency.leases
        if (shortfall := max(lease.kv_bytes - self.kv_bytes_beside(lease.version) for lease in leases)) > 0:
            victim = (
                "one request" if self._smallest_lease.kv_bytes > self.kv_bytes_beside(None) else "an accepted request"
            )
            raise ResourceExhaustedError(
                f"pinning adapter {pinned_id} would leave no room to run {victim}: pins would hold {self.device_bytes} "
                f"of the device tier's {self._pool.device.ledger.capacity_bytes} bytes, which is {shortfall} too many. "
                "Unpin another adapter, or raise --device-cache"
            )


def check_pin_tier(tier: Tier | None) -> None:
    if tier is Tier.DISK:
        raise InvalidArgumentError("an adapter can be pinned in the device tier or the host tier, not on disk")
