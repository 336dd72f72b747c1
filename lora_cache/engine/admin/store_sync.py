"""Brings the catalog into line with the store's records: all at a start, and later those that other replicas change."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from lora_cache.adapters.layout import AdapterDescription, Layout
from lora_cache.adapters.prepare import read_layout
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.admin.disk_loader import unreadable
from lora_cache.engine.model import ServedModel
from lora_cache.errors import LoraCacheError
from lora_cache.messages import Tier
from lora_cache.models.text_settings import TextSettings
from lora_cache.store.record import Record
from lora_cache.store.store import DamagedError, Store, file_stem

logger = logging.getLogger("lora_cache")

_NO_MODULES, _NO_SCALES = np.zeros(0, np.int64), np.zeros(0, np.float32)


class StoreSync:
    """Runs on the engine's thread, while its caller keeps the store still. The adapters' files are read later."""

    def __init__(self, catalog: Catalog, store: Store, models: Sequence[ServedModel]) -> None:
        self._fingerprints = {model: model.fingerprint for model in models}
        self.unapplied_pins: dict[int, str] = {}  # why each stored pin does not fit, by id, in the order last tried
        self._catalog, self._store, self._models = catalog, store, models

    def restore(self, now: float) -> None:
        store = self._store
        others = Counter(record.model for record in store.records.values() if not self._model_of(record))
        logger.info("Adapter store: %s, with %d adapters to serve", store.path, len(store.records) - others.total())
        for other, count in others.items():
            advice = ". If this is a quantised copy of it, run `lora-cache adapters carry-over`"
            message = "%d stored adapters belong to another base model, %r: kept, but not served%s"
            logger.warning(message, count, other, advice * any(each.memory.spec.weight_format for each in self._models))
        self.update({*store.records, *store.damaged, *store.deleted_ids}, now)

    def update(self, changed_ids: Iterable[int], now: float) -> None:
        """Applies the records of these ids.

        Names and room may have passed from one id to another, so everything outdated goes before anything is added.
        """
        ids = sorted(changed_ids)
        for lora_task_id in ids:
            self._remove_outdated(lora_task_id, now)
        served = [record for lora_task_id in ids if (record := self._add(lora_task_id))]
        logged = {lora_task_id for lora_task_id in ids if self.unapplied_pins.pop(lora_task_id, None)}
        for record in (record for tier in (Tier.DEVICE, Tier.HOST) for record in served if record.pinned_in == tier):
            try:
                self._catalog.usable_version(lora_task_id := record.key, now)
                if not self._catalog.get(lora_task_id, now).pinned_in:
                    self._catalog.pin(lora_task_id, Tier(record.pinned_in), now)
            except LoraCacheError as error:
                self.unapplied_pins[record.key] = str(error)
                if record.key not in logged:
                    logger.warning("The pin of adapter %s stays in the store, unapplied: %s", record.key, error)

    def _remove_outdated(self, lora_task_id: int, now: float) -> None:
        catalog, record = self._catalog, self._store.records.get(lora_task_id)
        catalog.names.forget_other_model(lora_task_id)
        if not (version := catalog.names.version(lora_task_id)):
            return
        served = catalog.get(lora_task_id, now)
        for each in catalog.names.versions(lora_task_id):
            each.retired_by_replica = not (record and each.record and each.record.folder in record.folders)
        if record and version.record and record.folder == version.record.folder:
            if served.pinned_in != record.pinned_in:
                catalog.pin(lora_task_id, None, now)
        else:
            if not (self._model_of(record) if record else lora_task_id in self._store.damaged):
                return catalog.delete(lora_task_id, now)
            catalog.pin(lora_task_id, None, now)
        if not record or served.name != record.name:
            catalog.names.remove_name(lora_task_id)

    def _add(self, lora_task_id: int) -> Record | None:
        """Puts the id in the catalog as the store has it. Returns its record, if that is sound and is served here."""
        catalog, store = self._catalog, self._store
        if record := store.records.get(lora_task_id):
            if model := self._model_of(record):
                known = {each.record.folder: each for each in catalog.names.versions(lora_task_id) if each.record}
                version, *earlier = (
                    known.get(each.folder) or self._unread_version(lora_task_id, model, each)
                    for each in (record, *record.earlier)
                )
                version.record = record
                catalog.install(version, record.name, earlier)
                return record
            catalog.names.note_other_model(lora_task_id, record.name, record.model)
        elif (name := store.damaged.get(lora_task_id)) is not None:
            cause = DamagedError(
                f"records/{file_stem(lora_task_id)}.record is unreadable or does not match its checksum"
            )
            version = self._unread_version(lora_task_id, self._models[0], None)
            version.read_error = str(unreadable(lora_task_id, name, cause))
            logger.warning("%s", version.read_error)
            catalog.install(version, name)
        elif lora_task_id in store.deleted_ids:
            catalog.names.note_id(lora_task_id)
        return None

    def _model_of(self, record: Record) -> ServedModel | None:
        """Finds a record's base model by its fingerprint. The name only decides between two with one fingerprint."""
        same = [model for model, fingerprint in self._fingerprints.items() if fingerprint == record.model_fingerprint]
        return min(same, key=lambda model: model.name != record.model, default=None)

    def _unread_version(self, lora_task_id: int, model: ServedModel, record: Record | None) -> AdapterVersion:
        """Makes a version from its record alone, with the right size and a placeholder for its layout."""
        values = self._values(model, record) if record else 0
        description = AdapterDescription(
            digest=record.digests.get(model.digest_key(record.has_dora), "") if record else "",
            layout=Layout(_NO_MODULES, _NO_SCALES, (values,), record.max_rank if record else 0),
            piece_bytes=(values * model.dtype.itemsize,),
            target_modules=tuple(record.target_modules if record else ()),
            warnings=tuple(record.warnings if record else ()),
            text=TextSettings.from_json(record.text) if record and record.text else None,
            vocab_size=record.vocab_size if record else None,
            labels=record.labels if record else 0,
            invocation_tokens=tuple(record.invocation_tokens if record else ()),
        )
        return AdapterVersion(lora_task_id, description, model, record)

    def _values(self, model: ServedModel, record: Record) -> int:
        """Returns how many values the adapter takes on each device."""
        if str(devices := model.memory.spec.devices) in record.device_values:
            return record.device_values[str(devices)]
        if devices > 1:
            with contextlib.suppress(LoraCacheError, OSError):  # the first request for it will report the error
                layout = read_layout(self._store.files(record), model.checkpoint)
                return model.values_by_devices(layout)[devices]
        return record.values
