"""Uploads, deletes and pins with a store: the catalog agrees, the store changes, and only then does what is served."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.layout import AdapterDescription
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.catalog.catalog import check_pin_tier
from lora_cache.catalog.stored_catalog import StoredCatalog, StoredWeights
from lora_cache.engine.admin.admin import AdapterAdmin
from lora_cache.engine.admin.disk_loader import DiskLoader
from lora_cache.engine.admin.store_sync import StoreSync
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.errors import InvalidArgumentError, LoraCacheError, ResourceExhaustedError
from lora_cache.messages import Adapter, Tier
from lora_cache.scheduler.disk_queue import DiskQueue
from lora_cache.store.record import Record
from lora_cache.store.store import DamagedError, Store


class StoredChanges(AdapterAdmin):
    _catalog: StoredCatalog

    def __init__(
        self,
        loop: Loop,
        catalog: StoredCatalog,
        queue: DiskQueue,
        store: Store,
        models: Sequence[ServedModel],
        disk_threads: Executor | None = None,
    ) -> None:
        super().__init__(loop, catalog)
        self._store, self._models = store, models
        self._mirror = StoreSync(catalog, store, models)
        self._reader = DiskLoader(loop, catalog, queue, self._read, store.remove_folder, disk_threads)

        def start(now: float) -> None:
            self._mirror.restore(now)
            loop.before_step = self._reader.before_step

        loop.call(start)

    def close(self) -> None:
        with self.lock:  # a change under way ends before another server can have the folder
            super().close()
            self._reader.close()
            self._store.close()

    def upload(
        self,
        model: ServedModel,
        files: AdapterFiles,
        prepared: PreparedAdapter,
        task_id: int | None,
        name: str,
        replace: bool,
    ) -> Adapter:
        catalog, description = self._catalog, prepared.description
        chosen_id = self._loop.call(lambda _: catalog.id_for_upload(description, model, task_id, name))
        old = catalog.stored_weights(chosen_id)  # only the holder of the lock changes it
        same, intact = self._compare(old, description.digest) if old and not replace else (False, False)
        weights = (
            old if old and old.model is model and same and intact else StoredWeights(chosen_id, description, model)
        )

        self._loop.call(lambda _: catalog.begin_change(weights, name, same=same, replace=replace))
        try:
            if weights is old:
                self._store.amend(chosen_id, name=name)
            else:
                self._store.put(files, prepared.source_stamp, chosen_id, name, **self._summary(model, description))
        except BaseException:
            self._loop.call(lambda _: catalog.abort_change(chosen_id))
            raise
        weights.record = self._store.records[chosen_id]

        views: list[memoryview] = []

        def install(now: float) -> None:
            catalog.install(weights, name)
            if weights.resident:  # it counts as a use
                catalog.hold(weights)
                catalog.let_go(weights)
            elif not weights.on_host:
                weights.describe(description)
                with contextlib.suppress(ResourceExhaustedError):  # then it is read when a request needs it
                    views.extend(self._reader.reserve(weights, now))

        self._call_and_clean_up(install)
        if views:
            with contextlib.suppress(LoraCacheError):  # it is stored, whatever becomes of this copy
                self._reader.fill(weights, views, prepared)
        return self._get(chosen_id)

    def delete(self, task_id: int) -> None:
        self._get(task_id)
        self._store.delete(task_id)
        self._call_and_clean_up(lambda now: self._catalog.delete(task_id, now))

    def pin(self, task_id: int, tier: Tier | None) -> Adapter:
        before = self._get(task_id).pinned_in
        check_pin_tier(tier)
        if tier is None:
            if task_id in self._store.records:
                self._store.amend(task_id, pinned_in="")
            return super().pin(task_id, None)
        # The stronger of the two pins stands while the store is written, since giving one up cannot be refused.
        weights = self._loop.call(lambda now: self._catalog.weights_of(task_id, now))
        super().pin(task_id, Tier.DEVICE if before is Tier.DEVICE else tier)
        try:
            if reading := self._call_between_copies(lambda now: self._reader.read(weights, now)):
                reading.result()
            self._store.amend(task_id, pinned_in=tier.value)
        except BaseException:
            super().pin(task_id, before)
            raise
        return super().pin(task_id, tier)

    def _call_and_clean_up(self, change: Callable[[float], None]) -> None:
        """Files that no request needs are gone before the caller hears, so that a delete makes room at once."""

        def change_and_retire(now: float) -> list[Record]:
            change(now)
            return self._catalog.take_retired()

        for record in self._loop.call(change_and_retire):
            self._store.remove_folder(record.folder)

    def _read(self, weights: StoredWeights, views: list[memoryview]) -> AdapterDescription:
        assert weights.record
        try:
            return self._models[weights.model_index].read_adapter(self._store.files(weights.record), views)
        except Exception:
            self.catch_up()  # another replica may have replaced or deleted them, which is no damage
            raise

    def _compare(self, old: StoredWeights, digest: str) -> tuple[bool, bool]:
        """Whether the id holds these weights, as far as anyone can tell, and whether its files are intact."""
        if old.record:
            try:
                with self._models[old.model_index].prepare_adapter(self._store.files(old.record)) as stored:
                    return stored.description.digest == digest, True
            except InvalidArgumentError:  # this server cannot serve them, so they are others
                return False, True
            except (DamagedError, OSError):
                pass
        return old.description.digest in (digest, ""), False

    def _summary(self, model: ServedModel, description: AdapterDescription) -> dict[str, object]:
        values = model.values_by_devices(description.layout)
        return {
            "model": model.name,
            "model_fingerprint": model.fingerprint,
            "values": values[1],
            "device_values": {str(devices): count for devices, count in values.items()},
            "max_rank": description.layout.max_rank,
            "target_modules": list(description.target_modules),
            "warnings": list(description.warnings),
            "digests": {model.stats.dtype: description.digest},
        }
