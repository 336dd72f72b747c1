"""Which weights each task id and name stand for: uploads, replaces, deletes and explicit pins."""

import builtins
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from sortedcontainers import SortedSet

from kv.entry import Extent
from kv.pool import Outcome, Pool
from lora_cache.adapters.layout import AdapterDescription
from lora_cache.catalog.departures import Departures
from lora_cache.catalog.leases import AdapterVersion, DeviceRoom, Lease
from lora_cache.errors import AlreadyExistsError, InvalidArgumentError, ResourceExhaustedError
from lora_cache.messages import Adapter, Tier
from lora_cache.step.plan import ScheduledModel

# The server picks the id after the highest seen below this. Larger ones, such as hashes, would use up the range.
_SMALL_IDS = 2**32
# Far from where clients count: one that sends id 1 expects a miss, not an adapter that someone uploaded by name.
FIRST_PICKED_ID = 1_000_000_001
MAX_NAME_LENGTH = 256


class CopiesInFlightError(ResourceExhaustedError):
    """The upload will fit once the copies now in flight have ended. Try again after each step."""


@dataclass(eq=False)
class AdapterSlot:
    """A known id. Without a store its weights are in the host tier, but for while a replace reuses their bytes."""

    weights: AdapterVersion
    name: str = ""
    pinned_in: Tier | None = None


@dataclass(frozen=True, eq=False)
class Upload:
    lora_task_id: int
    name: str
    extents: list[Extent]  # of the host tier, to be filled with the pieces end to end; empty for a no-op
    weights: AdapterVersion
    fallback: AdapterVersion | None  # the old weights, kept in case it is aborted
    began_at: float


class Catalog:
    def __init__(self, pool: Pool, models: Sequence[ScheduledModel]) -> None:
        self.models = models
        self.room = DeviceRoom(pool.device.ledger.capacity_bytes, max(model.block_bytes for model in models))
        self.departures = Departures()
        self.pins_to_load: dict[AdapterVersion, None] = {}  # device pins that have no place yet, oldest first
        self._pool = pool
        self._tasks: dict[int, AdapterSlot] = {}
        self._sorted_ids = SortedSet()
        self._ids_by_name: dict[str, int] = {}
        self._uploads: dict[int, Upload] = {}
        self._next_id = FIRST_PICKED_ID
        self._large_ids_seen: set[int] = set()

    # Looking up.

    def get(self, lora_task_id: int, now: float) -> Adapter:
        return self._describe(self._task(lora_task_id, now))

    def list(self, after: int | None = None, limit: int | None = None) -> list[Adapter]:
        ids = self._sorted_ids.irange(after, inclusive=(False, True))
        return [self._describe(self._tasks[lora_task_id]) for lora_task_id in islice(ids, limit)]

    def id_of(self, name: str, now: float) -> int:
        if name not in self._ids_by_name:
            raise self.departures.not_found(name, now)
        return self._ids_by_name[name]

    def known_id(self, name: str) -> int | None:
        """One read of a dict, so any thread may call it."""
        return self._ids_by_name.get(name)

    def known_model(self, lora_task_id: int) -> ScheduledModel | None:
        """Any thread may call it. Uploads are read first, because one that ends meanwhile is a task by then."""
        held = self._uploads.get(lora_task_id) or self._tasks.get(lora_task_id)
        return held.weights.model if held else None

    def labels(self, adapters: Iterable[AdapterVersion]) -> builtins.list[str]:
        """Each one's name, or else its task id. Weights that were deleted or replaced have none."""
        tasks = ((weights, self._tasks.get(weights.lora_task_id)) for weights in dict.fromkeys(adapters))
        return [task.name or str(weights.lora_task_id) for weights, task in tasks if task and task.weights is weights]

    def weights_of(self, lora_task_id: int, now: float) -> AdapterVersion:
        weights = self._task(lora_task_id, now).weights
        if not weights.on_host:
            raise ResourceExhaustedError(f"adapter {lora_task_id} is being replaced")
        return weights

    # Uploading.

    def id_for_upload(
        self, description: AdapterDescription, model: ScheduledModel, lora_task_id: int | None, name: str
    ) -> int:
        check_name(name)
        if any(name == each.name for each in self.models):
            raise InvalidArgumentError(f"{name!r} names the base model, which would answer instead: choose another")
        self._check_size(description.size_bytes, model)
        if lora_task_id is None:
            return self._ids_by_name[name] if name in self._ids_by_name else self._unused_id()
        return lora_task_id

    def begin_upload(
        self,
        description: AdapterDescription,
        model: ScheduledModel,
        *,
        lora_task_id: int | None,
        name: str,
        replace: bool,
        now: float,
    ) -> Upload:
        """Reserves host bytes, evicting if need be, or raises and changes nothing."""
        lora_task_id = self.id_for_upload(description, model, lora_task_id, name)
        task = self._tasks.get(lora_task_id)
        same = task is not None and task.weights.description.digest == description.digest
        self._check_conflicts(lora_task_id, model, name, same=same, replace=replace)
        if task and same:
            self.hold(task.weights)
            upload = Upload(lora_task_id, name, [], task.weights, None, now)
        else:
            weights = AdapterVersion(lora_task_id, description, model)
            fallback = self._store(weights, task)
            self.note_evictions(f"the upload of adapter {lora_task_id} needed {weights.size_bytes} bytes", now)
            upload = Upload(lora_task_id, name, [*weights.extents], weights, fallback, now)
        self._uploads[lora_task_id] = upload
        self.note_id(lora_task_id)
        return upload

    def finish_upload(self, upload: Upload, now: float) -> Adapter:
        task = self._swap_in(upload.weights, upload.name)
        del self._uploads[upload.lora_task_id]
        self._let_go_of_upload(upload)
        return self._describe(task)

    def abort_upload(self, upload: Upload) -> None:
        """The old weights stay, unless the upload had taken their bytes."""
        del self._uploads[upload.lora_task_id]
        if task := self._tasks.get(upload.lora_task_id):
            if task.weights.on_host:
                self._claim(task, task.pinned_in)
            else:
                self._remove(task, upload.began_at, "lost", "a replace reused its bytes and then failed")
        self._let_go_of_upload(upload)

    def delete(self, lora_task_id: int, now: float) -> None:
        """Accepted requests finish on the weights, whose bytes are freed after the last."""
        self._remove(self._task(lora_task_id, now), now, "deleted")

    # Pinning.

    def pin(self, lora_task_id: int, tier: Tier | None, now: float) -> Adapter:
        """None unpins. An adapter pinned in the device tier starts to load before the next step."""
        task = self._task(lora_task_id, now)
        check_pin_tier(tier)
        self._claim(task, tier)
        self._drop_pin(task)
        task.pinned_in = tier
        self._take_pin(task)
        return self._describe(task)

    def load_pins(self, now: float) -> Outcome:
        """Gives new device pins their bytes, in order, until one cannot have them yet."""
        for weights in [*self.pins_to_load]:
            outcome = self._pool.acquire([weights], urgent=True)
            self.note_evictions(f"pinning adapter {weights.lora_task_id} needed {weights.size_bytes} bytes", now)
            if outcome is not Outcome.GRANTED:
                return outcome
            del self.pins_to_load[weights]
        return Outcome.GRANTED

    # Serving.

    def lease(self, weights: AdapterVersion | None, kv_bytes: int) -> Lease:
        """`kv_bytes` must be within `room.kv_bytes_beside(weights)`. `hold` keeps the weights in the host tier."""
        lease = Lease(weights, kv_bytes)
        self.room.leases.add(lease)
        if weights:
            weights.requests += 1
        return lease

    def end_lease(self, lease: Lease) -> None:
        self.room.leases.remove(lease)
        if lease.weights:
            lease.weights.requests -= 1
            self._free_if_unused(lease.weights)

    def note_evictions(self, reason: str, now: float) -> None:
        """Call after whatever may have made the pool evict, saying what needed the bytes."""
        for weights, from_host in self._pool.take_evicted_adapters():
            assert isinstance(weights, AdapterVersion)
            self.departures.list_eviction(weights.lora_task_id, Tier.HOST if from_host else Tier.DEVICE, now, reason)
            if from_host:
                self._evicted_from_host(weights, now, reason)

    def _evicted_from_host(self, weights: AdapterVersion, now: float, reason: str) -> None:
        self._remove(self._tasks[weights.lora_task_id], now, "evicted from the host tier", reason)

    # Holding weights.

    def _swap_in(self, weights: AdapterVersion, name: str) -> AdapterSlot:
        task = self._tasks.setdefault(weights.lora_task_id, AdapterSlot(weights))
        self._sorted_ids.add(weights.lora_task_id)
        if task.weights is not weights:
            self._drop_pin(task)
            task.weights = weights
            self._claim(task, task.pinned_in)  # no more than was claimed during the upload, so it cannot be refused
            self._take_pin(task)
        if name:
            self._rename(task, name)
        self.departures.forget(weights.lora_task_id, name)
        return task

    def _store(self, weights: AdapterVersion, replacing: AdapterSlot | None) -> AdapterVersion | None:
        """Gives the weights host bytes, held once. Returns the old weights, held too, unless their bytes were taken."""
        old = replacing.weights if replacing else None
        # Old weights that no request uses go before any other adapter does.
        doomed = old if old and not old.requests and weights.size_bytes > self._pool.host.spare_bytes else None
        self._check_host_room(weights.size_bytes, doomed)
        if replacing:
            self._claim(replacing, replacing.pinned_in, incoming=weights)
            if doomed:
                self._drop_pin(replacing)
                self._pool.discard(doomed)
            else:
                self.hold(replacing.weights)
        self._pool.store(weights)
        weights.holders = 1
        return None if doomed else old

    def hold(self, weights: AdapterVersion) -> None:
        weights.holders += 1
        self._pool.host.pin(weights)

    def let_go(self, weights: AdapterVersion) -> None:
        weights.holders -= 1
        self._pool.host.unpin(weights)
        self._free_if_unused(weights)

    def _let_go_of_upload(self, upload: Upload) -> None:
        self.let_go(upload.weights)
        if upload.fallback:
            self.let_go(upload.fallback)

    def _free_if_unused(self, weights: AdapterVersion) -> None:
        task = self._tasks.get(weights.lora_task_id)
        if not (weights.holders or weights.requests or (task and task.weights is weights)):
            self._free(weights)

    def _free(self, weights: AdapterVersion) -> None:
        self._pool.discard(weights)

    def _claim(self, task: AdapterSlot, tier: Tier | None, incoming: AdapterVersion | None = None) -> None:
        """Books the device bytes of a pin in `tier`, or raises. During a replace, enough for either weights."""
        weights = task.weights
        if upload := self._uploads.get(weights.lora_task_id):
            incoming = upload.weights
        if tier is not Tier.DEVICE:
            self.room.drop_claim(weights.lora_task_id)
        elif incoming is None or incoming is weights:
            self.room.claim(weights.lora_task_id, weights.size_bytes, weights)
        else:
            self.room.claim(weights.lora_task_id, max(weights.size_bytes, incoming.size_bytes), None)

    def _take_pin(self, task: AdapterSlot) -> None:
        weights = task.weights
        if task.pinned_in and weights.resident:
            weights.pinned_in = task.pinned_in
            self.hold(weights)
        if weights.pinned_in is Tier.DEVICE:
            if weights.on_device:
                self._pool.device.pin(weights)
            else:
                self.pins_to_load[weights] = None

    def _drop_pin(self, task: AdapterSlot) -> None:
        weights = task.weights
        if weights in self.pins_to_load:
            del self.pins_to_load[weights]
        elif weights.pinned_in is Tier.DEVICE:
            self._pool.release([weights])
        if weights.pinned_in:
            weights.pinned_in = None
            self.let_go(weights)

    # Checks.

    def _task(self, lora_task_id: int, now: float) -> AdapterSlot:
        if lora_task_id not in self._tasks:
            raise self.departures.not_found(lora_task_id, now)
        return self._tasks[lora_task_id]

    def _check_size(self, size_bytes: int, model: ScheduledModel) -> None:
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

    def _check_host_room(self, size_bytes: int, doomed: AdapterVersion | None) -> None:
        unpinning_bytes = doomed.size_bytes if doomed and doomed.host_pins else 0
        outcome = self._pool.ask_to_store(size_bytes, unpinning_bytes=unpinning_bytes)
        if outcome is Outcome.REFUSED:
            ledger = self._pool.host.ledger
            raise ResourceExhaustedError(
                f"the adapter takes {size_bytes} bytes, but pins and accepted requests hold {ledger.pinned_bytes} of "
                f"the host tier's {ledger.capacity_bytes}. Retry later, unpin an adapter, or raise --host-cache"
            )
        if outcome is Outcome.DEFERRED or (doomed and doomed.copying):
            raise CopiesInFlightError("copies between the tiers hold the bytes that the adapter needs: retry")

    def _check_conflicts(
        self, lora_task_id: int, model: ScheduledModel, name: str, *, same: bool, replace: bool
    ) -> None:
        if lora_task_id in self._uploads or (name and any(name == other.name for other in self._uploads.values())):
            raise ResourceExhaustedError("another upload of this id or name is in progress")
        task = self._tasks.get(lora_task_id)
        # Even against `replace`: a model and its fine-tune have the same shapes, so nothing else would notice a slip.
        if task and task.weights.model is not model:
            raise AlreadyExistsError(
                f"adapter {lora_task_id} belongs to the model {task.weights.model.name!r}, not {model.name!r}: "
                "name that model (--model), or delete the adapter first"
            )
        if replace:
            return
        if (owner := self._ids_by_name.get(name, lora_task_id)) != lora_task_id:
            raise AlreadyExistsError(
                f"the name {name!r} belongs to adapter {owner}: set replace (--replace) to take it over"
            )
        if task and not same:
            named = f" ({task.name!r})" if task.name else ""
            raise AlreadyExistsError(
                f"adapter {lora_task_id}{named} holds other weights: set replace (--replace) to swap them"
            )

    # Ids and names.

    def _unused_id(self) -> int:
        while self._next_id in self._large_ids_seen:
            self._next_id += 1
        return self._next_id

    def note_id(self, lora_task_id: int) -> None:
        if lora_task_id < _SMALL_IDS or lora_task_id == self._next_id:
            self._next_id = max(self._next_id, lora_task_id + 1)
        elif lora_task_id < 2 * _SMALL_IDS:  # the server would need billions of uploads to count beyond these
            self._large_ids_seen.add(lora_task_id)

    def _rename(self, task: AdapterSlot, name: str) -> None:
        if name in self._ids_by_name:
            self._tasks[self._ids_by_name[name]].name = ""
        self._ids_by_name.pop(task.name, None)
        self._ids_by_name[name] = task.weights.lora_task_id
        task.name = name

    def _remove(self, task: AdapterSlot, now: float, how: str, why: str = "") -> None:
        lora_task_id = task.weights.lora_task_id
        self._claim(task, None)
        self._drop_pin(task)
        del self._tasks[lora_task_id]
        self._sorted_ids.remove(lora_task_id)
        self._ids_by_name.pop(task.name, None)
        self.departures.record(lora_task_id, task.name, now, how, why)
        self._free_if_unused(task.weights)

    def _describe(self, task: AdapterSlot) -> Adapter:
        weights, description = task.weights, task.weights.description
        return Adapter(
            lora_task_id=weights.lora_task_id,
            name=task.name,
            model=weights.model.name,
            digest=description.digest,
            size_bytes=weights.size_bytes,
            max_rank=description.layout.max_rank,
            target_modules=description.target_modules,
            tiers=(Tier.DEVICE,) * weights.ready + (Tier.HOST,) * weights.resident,
            pinned_in=task.pinned_in,
            active_requests=weights.requests,
            warnings=description.warnings,
        )


def check_pin_tier(tier: Tier | None) -> None:
    if tier is Tier.DISK:
        raise InvalidArgumentError("an adapter can be pinned in the device tier or the host tier, not on disk")


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"an adapter's name has at most {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not name.isprintable():
        raise InvalidArgumentError(f"the name {name!r} has a character that cannot be printed")
    if name.isdecimal():
        raise InvalidArgumentError(f"the name {name!r} would be taken for a task id: give it as the id instead")
