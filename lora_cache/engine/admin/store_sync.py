"""Makes the catalog say what the store's records do: all at a start, and then those that other replicas change."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from lora_cache.adapters.layout import AdapterDescription, Layout
from lora_cache.adapters.prepare import read_layout
from lora_cache.catalog.stored_catalog import StoredCatalog, StoredWeights
from lora_cache.engine.admin.disk_loader import unreadable
from lora_cache.engine.model import ServedModel
from lora_cache.errors import LoraCacheError
from lora_cache.messages import Tier
from lora_cache.store.record import Record
from lora_cache.store.store import DamagedError, Store

logger = logging.getLogger("lora_cache")

_NO_MODULES, _NO_SCALES = np.zeros(0, np.int64), np.zeros(0, np.float32)


class StoreSync:
    """Its methods are for the engine's thread, while the store does not change. Weights are read later."""

    def __init__(self, catalog: StoredCatalog, store: Store, models: Sequence[ServedModel]) -> None:
        self._fingerprints = {model: model.fingerprint for model in models}
        self.unapplied_pins: dict[int, str] = {}  # by task id, with the reason; the last one tried is last
        self._catalog, self._store, self._models = catalog, store, models

    def restore(self, now: float) -> None:
        store = self._store
        others = Counter(record.model for record in store.records.values() if not self._model_of(record))
        logger.info("Adapter store: %s, with %d adapters to serve", store.path, len(store.records) - others.total())
        for other, count in others.items():
            logger.warning("%d stored adapters belong to another base model, %r: kept, but not served", count, other)
        self.update({*store.records, *store.damaged, *store.deleted_ids}, now)

    def update(self, changed_ids: Iterable[int], now: float) -> None:
        """All give up what they have lost before any takes what is new, since names and room pass between them."""
        ids = sorted(changed_ids)
        for lora_task_id in ids:
            self._take_away(lora_task_id, now)
        served = [record for lora_task_id in ids if (record := self._add(lora_task_id))]
        logged = {lora_task_id for lora_task_id in ids if self.unapplied_pins.pop(lora_task_id, None)}
        for record in (record for tier in (Tier.DEVICE, Tier.HOST) for record in served if record.pinned_in == tier):
            try:
                self._catalog.weights_of(lora_task_id := record.lora_task_id, now)
                if not self._catalog.get(lora_task_id, now).pinned_in:
                    self._catalog.pin(lora_task_id, Tier(record.pinned_in), now)
            except LoraCacheError as error:
                self.unapplied_pins[record.lora_task_id] = str(error)
                if record.lora_task_id not in logged:
                    logger.warning(
                        "The pin of adapter %d stays in the store, unapplied: %s", record.lora_task_id, error
                    )

    def _take_away(self, lora_task_id: int, now: float) -> None:
        catalog, record = self._catalog, self._store.records.get(lora_task_id)
        catalog.forget_other_model(lora_task_id)
        if not (weights := catalog.stored_weights(lora_task_id)):
            return
        served = catalog.get(lora_task_id, now)
        if record and weights.record and record.folder == weights.record.folder:
            if served.pinned_in != record.pinned_in:
                catalog.pin(lora_task_id, None, now)
        else:
            weights.retired_elsewhere = True
            if not (self._model_of(record) if record else lora_task_id in self._store.damaged):
                return catalog.delete(lora_task_id, now)
            catalog.pin(lora_task_id, None, now)
        if not record or served.name != record.name:
            catalog.unname(lora_task_id)

    def _add(self, lora_task_id: int) -> Record | None:
        """Gives the record, if this server serves it."""
        catalog, store = self._catalog, self._store
        if record := store.records.get(lora_task_id):
            if model := self._model_of(record):
                weights = catalog.stored_weights(lora_task_id)
                if weights is None or weights.retired_elsewhere:
                    weights = self._unread(lora_task_id, model, record)
                weights.record = record
                catalog.install(weights, record.name)
                return record
            catalog.note_other_model(lora_task_id, record.name, record.model)
        elif (name := store.damaged.get(lora_task_id)) is not None:
            cause = DamagedError(f"records/{lora_task_id}.record is unreadable or does not match its checksum")
            weights = self._unread(lora_task_id, self._models[0], None)
            weights.problem = str(unreadable(lora_task_id, name, cause))
            logger.warning("%s", weights.problem)
            catalog.install(weights, name)
        elif lora_task_id in store.deleted_ids:
            catalog.note_id(lora_task_id)
        return None

    def _model_of(self, record: Record) -> ServedModel | None:
        """A model is known by its weights. Its name only decides between two that have the same."""
        same = [model for model, fingerprint in self._fingerprints.items() if fingerprint == record.model_fingerprint]
        return min(same, key=lambda model: model.name != record.model, default=None)

    def _unread(self, lora_task_id: int, model: ServedModel, record: Record | None) -> StoredWeights:
        values = self._values(model, record) if record else 0
        description = AdapterDescription(
            digest=record.digests.get(model.stats.dtype, "") if record else "",
            layout=Layout(_NO_MODULES, _NO_SCALES, (values,), record.max_rank if record else 0),
            piece_bytes=(values * model.dtype.itemsize,),
            target_modules=tuple(record.target_modules if record else ()),
            warnings=tuple(record.warnings if record else ()),
        )
        return StoredWeights(lora_task_id, description, model, record)

    def _values(self, model: ServedModel, record: Record) -> int:
        """On each device."""
        if str(devices := model.memory.spec.devices) in record.device_values:
            return record.device_values[str(devices)]
        if devices > 1:
            with contextlib.suppress(LoraCacheError, OSError):  # the first request for it hears what is wrong
                layout = read_layout(self._store.files(record), model.checkpoint)
                return model.values_by_devices(layout)[devices]
        return record.values
