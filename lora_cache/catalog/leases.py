"""Who keeps an adapter's weights alive, and the promise that every accepted request will have room to finish."""

from dataclasses import dataclass
from typing import NamedTuple

from kv.entry import Entry
from lora_cache.adapters.layout import AdapterDescription
from lora_cache.errors import ResourceExhaustedError
from lora_cache.messages import Tier
from lora_cache.step.plan import PlacedAdapter, ScheduledModel


class AdapterVersion(Entry):
    """One upload's weights. They outlive a replace or a delete for as long as a request holds them."""

    __slots__ = ("description", "holders", "lora_task_id", "model", "pinned_in", "placed", "reading", "requests")

    def __init__(self, lora_task_id: int, description: AdapterDescription, model: ScheduledModel) -> None:
        super().__init__(description.piece_bytes, is_adapter=True, model_index=model.index)
        self.model = model
        self.lora_task_id = lora_task_id
        self.description = description
        self.placed = PlacedAdapter(description.layout, self.offsets)
        self.holders = 0  # requests, uploads, a read and an explicit pin; each has a host pin
        self.requests = 0  # with those that wait for the host tier, and hold nothing yet
        self.reading = False  # from the store, into host bytes that mean nothing yet
        self.pinned_in: Tier | None = None  # the explicit pin, which a replace passes on to other weights

    @property
    def resident(self) -> bool:
        return self.on_host and not self.reading

    def describe(self, description: AdapterDescription) -> None:
        """Stored weights are known only by their size until they are read."""
        assert description.size_bytes == self.size_bytes and not self.on_device
        unplaced = AdapterVersion(self.lora_task_id, description, self.model)
        self.description, self.piece_bytes = description, unplaced.piece_bytes
        self.offsets, self.placed = unplaced.offsets, unplaced.placed


@dataclass(frozen=True, eq=False)
class Lease:
    """An accepted request's claim on its weights, and the most KV that it will ever need."""

    weights: AdapterVersion | None
    kv_bytes: int


class _Claim(NamedTuple):
    size_bytes: int
    weights: (
        AdapterVersion | None
    )  # None during a replace, when requests on the old weights are about to need their own room


class DeviceRoom:
    """Explicit pins may claim only the device bytes that no accepted request needs when it runs alone."""

    def __init__(self, capacity_bytes: int, block_bytes: int) -> None:
        self.leases: set[Lease] = set()
        self.claimed_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._block_bytes = block_bytes
        self._claims: dict[int, _Claim] = {}

    def kv_bytes_beside(self, weights: AdapterVersion | None) -> int:
        """The most KV that a request on these weights can hold."""
        room = self._capacity_bytes - self.claimed_bytes
        if weights is None:
            return room
        claim = self._claims.get(weights.lora_task_id)
        return room if claim and claim.weights is weights else room - weights.size_bytes

    def claim(self, lora_task_id: int, size_bytes: int, weights: AdapterVersion | None) -> None:
        """Sets what an id's pin takes, or raises and changes nothing."""
        before = self._claims.get(lora_task_id)
        self._set(lora_task_id, _Claim(size_bytes, weights))
        shortfall = max(
            lease.kv_bytes - self.kv_bytes_beside(lease.weights)
            for lease in (Lease(None, self._block_bytes), *self.leases)
        )
        if shortfall > 0:
            claimed = self.claimed_bytes
            self._set(lora_task_id, before)
            victim = "one request" if claimed + self._block_bytes > self._capacity_bytes else "an accepted request"
            raise ResourceExhaustedError(
                f"pinning adapter {lora_task_id} would leave no room to run {victim}: pins would hold {claimed} of the "
                f"device tier's {self._capacity_bytes} bytes, which is {shortfall} too many. "
                "Unpin another adapter, or raise --device-cache"
            )

    def drop_claim(self, lora_task_id: int) -> None:
        self._set(lora_task_id, None)

    def _set(self, lora_task_id: int, claim: _Claim | None) -> None:
        if before := self._claims.pop(lora_task_id, None):
            self.claimed_bytes -= before.size_bytes
        if claim:
            self._claims[lora_task_id] = claim
            self.claimed_bytes += claim.size_bytes
