"""The catalog when a store lies under the host tier: an id outlives its place in memory. It is pure, too."""

from collections.abc import Sequence
from dataclasses import replace

from kv.pool import Pool
from lora_cache.adapters.layout import AdapterDescription
from lora_cache.catalog.catalog import AdapterSlot, Catalog
from lora_cache.catalog.leases import AdapterVersion
from lora_cache.errors import AlreadyExistsError, LoraCacheError, NotFoundError, ResourceExhaustedError
from lora_cache.messages import Adapter, Tier
from lora_cache.step.plan import ScheduledModel
from lora_cache.store.record import Record


class StoredWeights(AdapterVersion):
    __slots__ = ("problem", "record", "retired_elsewhere")

    def __init__(
        self, lora_task_id: int, description: AdapterDescription, model: ScheduledModel, record: Record | None = None
    ) -> None:
        super().__init__(lora_task_id, description, model)
        self.record = record  # says where the files are; None if it is damaged, or not written yet
        self.problem = ""  # why the last read failed
        self.retired_elsewhere = False  # another replica has replaced or deleted them, and removes the files


class StoredCatalog(Catalog):
    def __init__(self, pool: Pool, models: Sequence[ScheduledModel]) -> None:
        super().__init__(pool, models)
        self.pins_to_read: dict[AdapterVersion, None] = {}  # pinned, and not yet in the host tier
        self._other_models: dict[int | str, str] = {}  # by the id and the name of adapters stored and not served
        self._other_names: dict[int, str] = {}
        self._retired: list[Record] = []
        self._host_claims: dict[int, int] = {}  # the bytes of each pin, whether it has been read or not
        self._claimed_host_bytes = 0

    def stored_weights(self, lora_task_id: int) -> StoredWeights | None:
        task = self._tasks.get(lora_task_id)
        return task.weights if task and isinstance(task.weights, StoredWeights) else None

    def id_of(self, name: str, now: float) -> int:
        self._refuse_other_model(name, NotFoundError)
        return super().id_of(name, now)

    def weights_of(self, lora_task_id: int, now: float) -> AdapterVersion:
        weights = self._task(lora_task_id, now).weights
        if not weights.resident:
            self.check_readable(weights)
        return weights

    def take_retired(self) -> list[Record]:
        """The records whose files nothing will read again."""
        retired, self._retired = self._retired, []
        return retired

    # An upload takes no host bytes until it is stored, so the old weights serve until then.

    def begin_change(self, weights: StoredWeights, name: str, *, same: bool, replace: bool) -> None:
        """Raises and changes nothing, or else `install` cannot be refused. `abort_change` undoes it."""
        for key in (weights.lora_task_id, name):
            self._refuse_other_model(key, AlreadyExistsError)
        old = self.stored_weights(weights.lora_task_id)
        model = old.model if old and not old.record else weights.model  # a damaged record's model is unknown
        self._check_conflicts(weights.lora_task_id, model, name, same=same, replace=replace)
        if task := self._tasks.get(weights.lora_task_id):
            self._claim(task, task.pinned_in, incoming=weights)

    def abort_change(self, lora_task_id: int) -> None:
        if task := self._tasks.get(lora_task_id):
            self._claim(task, task.pinned_in)

    def install(self, weights: StoredWeights, name: str) -> None:
        old = self.stored_weights(weights.lora_task_id)
        self._swap_in(weights, name)
        self.note_id(weights.lora_task_id)
        if old:
            self._free_if_unused(old)

    # Following the records.

    def unname(self, lora_task_id: int) -> None:
        task = self._tasks[lora_task_id]
        self._ids_by_name.pop(task.name, None)
        task.name = ""

    def note_other_model(self, lora_task_id: int, name: str, model: str) -> None:
        self.note_id(lora_task_id)
        self._other_models |= dict.fromkeys((lora_task_id, name or lora_task_id), model)
        self._other_names[lora_task_id] = name

    def forget_other_model(self, lora_task_id: int) -> None:
        for key in (lora_task_id, self._other_names.pop(lora_task_id, "")):
            self._other_models.pop(key, None)

    # Reading into the host tier.

    def check_readable(self, weights: AdapterVersion) -> None:
        """Raises if no amount of waiting would bring the weights into the host tier."""
        assert isinstance(weights, StoredWeights)
        if weights.record is None:
            raise LoraCacheError(weights.problem)
        self._check_size(weights.size_bytes, weights.model)
        if not self._is_claimed(weights):
            self._check_beside_pins(weights.size_bytes, self._claimed_host_bytes)

    def begin_read(self, weights: AdapterVersion, now: float) -> None:
        """Reserves host bytes, evicting if need be, or raises and changes nothing."""
        self._check_host_room(weights.size_bytes, None)
        self._pool.store(weights)
        weights.holders += 1
        weights.reading = True
        self.note_evictions(f"reading adapter {weights.lora_task_id} needed {weights.size_bytes} bytes", now)

    def finish_read(self, weights: StoredWeights, description: AdapterDescription) -> None:
        weights.describe(description)
        weights.reading, weights.problem = False, ""
        if (task := self._tasks.get(weights.lora_task_id)) and task.weights is weights:
            self._take_pin(task)
        self.let_go(weights)

    def abort_read(self, weights: StoredWeights, problem: str) -> None:
        """A pin is not tried again until something else asks for the weights."""
        weights.reading, weights.problem = False, problem
        self.pins_to_read.pop(weights, None)
        self.let_go(weights)
        self._pool.discard(weights)

    # Where it differs from a cache.

    def _task(self, lora_task_id: int, now: float) -> AdapterSlot:
        self._refuse_other_model(lora_task_id, NotFoundError)
        return super()._task(lora_task_id, now)

    def _evicted_from_host(self, weights: AdapterVersion, now: float, reason: str) -> None:
        """Nothing is lost."""

    def _free(self, weights: AdapterVersion) -> None:
        super()._free(weights)
        if isinstance(weights, StoredWeights) and weights.record and not weights.retired_elsewhere:
            self._retired.append(weights.record)

    def _claim(self, task: AdapterSlot, tier: Tier | None, incoming: AdapterVersion | None = None) -> None:
        lora_task_id = task.weights.lora_task_id
        size_bytes = max(task.weights.size_bytes, incoming.size_bytes if incoming else 0) if tier else 0
        others_bytes = self._claimed_host_bytes - self._host_claims.get(lora_task_id, 0)
        self._check_beside_pins(size_bytes, others_bytes)
        replacing = incoming not in (None, task.weights)
        if tier and (replacing or not task.pinned_in):
            self._check_none_stranded(others_bytes + size_bytes, task.weights, replacing)
        super()._claim(task, tier, incoming)
        self._host_claims[lora_task_id], self._claimed_host_bytes = size_bytes, others_bytes + size_bytes
        if not size_bytes:
            del self._host_claims[lora_task_id]

    def _take_pin(self, task: AdapterSlot) -> None:
        super()._take_pin(task)
        if task.pinned_in and not task.weights.resident:
            self.pins_to_read[task.weights] = None
        else:
            self.pins_to_read.pop(task.weights, None)

    def _drop_pin(self, task: AdapterSlot) -> None:
        self.pins_to_read.pop(task.weights, None)
        super()._drop_pin(task)

    def _describe(self, task: AdapterSlot) -> Adapter:
        assert isinstance(task.weights, StoredWeights)
        adapter, problem = super()._describe(task), task.weights.problem
        return replace(
            adapter, tiers=(*adapter.tiers, Tier.DISK), warnings=adapter.warnings + (problem,) * bool(problem)
        )

    def _is_claimed(self, weights: AdapterVersion) -> bool:
        return weights.lora_task_id in self._host_claims and self.stored_weights(weights.lora_task_id) is weights

    def _check_none_stranded(self, claimed_bytes: int, pinned: AdapterVersion, replacing: bool) -> None:
        """Pins may not take the bytes that an accepted request is waiting for."""
        room_bytes = self._pool.host.ledger.capacity_bytes - claimed_bytes
        for weights in {lease.weights for lease in self.room.leases if lease.weights}:
            waits = not weights.resident or weights.holders < weights.requests
            has_room = not replacing if weights is pinned else self._is_claimed(weights)
            if waits and not has_room and weights.size_bytes > room_bytes:
                raise ResourceExhaustedError(
                    f"the pin of adapter {pinned.lora_task_id} would leave no room in the host tier for an accepted "
                    f"request of adapter {weights.lora_task_id}. Retry later, or raise --host-cache"
                )

    def _check_beside_pins(self, size_bytes: int, pinned_bytes: int) -> None:
        if size_bytes + pinned_bytes > (capacity_bytes := self._pool.host.ledger.capacity_bytes):
            raise ResourceExhaustedError(
                f"the adapter takes {size_bytes} bytes, but pinned adapters take {pinned_bytes} of the host tier's "
                f"{capacity_bytes}. Unpin one, or raise --host-cache"
            )

    def _refuse_other_model(self, id_or_name: int | str, error: type[LoraCacheError]) -> None:
        if (model := self._other_models.get(id_or_name)) is not None:
            raise error(
                f"the store's adapter {id_or_name!r} belongs to another base model, {model!r}, "
                "and only a server of that model can use, replace or delete it"
            )
