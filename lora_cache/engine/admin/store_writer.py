"""The writer of an engine with a store.

Each change has three stages: the catalog agrees to it, the store is written, and only then do requests see it.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence

from lora_cache.adapters.layout import AdapterDescription
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.pins import check_pin_tier
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.admin.disk_loader import DiskLoader
from lora_cache.engine.admin.writer import Upload, call_when_copies_allow
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.errors import InvalidArgumentError, LoraCacheError, ResourceExhaustedError
from lora_cache.messages import Adapter, Tier
from lora_cache.store.record import Record
from lora_cache.store.store import DamagedError, Store


class StoreWriter:
    def __init__(
        self,
        loop: Loop,
        catalog: Catalog,
        store: Store,
        models: Sequence[ServedModel],
        loader: DiskLoader,
        lock: threading.RLock,
    ) -> None:
        self._loop, self._catalog, self._store = loop, catalog, store
        self._models, self._loader, self._lock = models, loader, lock

    def upload(self, upload: Upload) -> Adapter:
        """Stores the upload and then installs it. It takes no host bytes before that, so the old version serves on."""
        catalog, model, name, description = self._catalog, upload.model, upload.name, upload.prepared.description
        task_id = self._loop.call(
            lambda _: catalog.id_for_upload(description, model, upload.lora_task_id, name, upload.owner)
        )
        old = catalog.names.version(task_id)  # only the holder of the lock changes it
        same, intact = self._compare(old, description.digest) if old and not upload.replace else (False, False)
        version = old if old and old.model is model and same and intact else AdapterVersion(task_id, description, model)

        def agree(_: float) -> None:
            catalog.names.check_upload(version, name, same_weights=same, replace=upload.replace)
            catalog.pins.begin_replace(version)

        self._loop.call(agree)
        try:
            if version is old:
                self._store.amend(task_id, name=name)
            else:
                self._store.put(
                    upload.files, upload.prepared.source_stamp, task_id, name, **_summary(model, description)
                )
        except BaseException:
            self._loop.call(lambda _: catalog.pins.abort_replace(task_id))
            raise
        version.record = self._store.records[task_id]
        self._install(version, upload)
        return self._get(task_id)

    def delete(self, lora_task_id: int) -> None:
        self._get(lora_task_id)  # raises if there is no such adapter
        self._store.delete(lora_task_id)
        self._call_and_remove_files(lambda now: self._catalog.delete(lora_task_id, now))

    def pin(self, lora_task_id: int, tier: Tier | None) -> None:
        """Stores a pin once its adapter is in the host tier."""

        def set_pin(tier: Tier | None) -> None:
            self._loop.call(lambda now: self._catalog.pin(lora_task_id, tier, now))

        before = self._get(lora_task_id).pinned_in
        check_pin_tier(tier)
        if tier is None:
            if lora_task_id in self._store.records:
                self._store.amend(lora_task_id, pinned_in="")
            return set_pin(None)
        version = self._loop.call(lambda now: self._catalog.usable_version(lora_task_id, now))
        # The stronger of the two pins stands while the store is written, since going to the weaker cannot be refused.
        set_pin(Tier.DEVICE if before is Tier.DEVICE else tier)
        try:
            if reading := call_when_copies_allow(self._loop, lambda now: self._loader.read(version, now)):
                reading.result()
            self._store.amend(lora_task_id, pinned_in=tier.value)
        except BaseException:
            set_pin(before)
            raise
        set_pin(tier)

    def close(self) -> None:
        with self._lock:  # a change under way must end before another server can have the folder
            self._loop.close()
            self._loader.close()
            self._store.close()

    def _get(self, lora_task_id: int) -> Adapter:
        return self._loop.call(lambda now: self._catalog.get(lora_task_id, now))

    def _install(self, version: AdapterVersion, upload: Upload) -> None:
        """Serves a version that is now stored, and copies the upload into the host tier if there is room."""
        views: list[memoryview] = []

        def install(now: float) -> None:
            self._catalog.install(version, upload.name)
            if version.resident:  # uploading the same weights again makes them the most recently used
                self._catalog.residency.retain(version)
                self._catalog.residency.release(version)
            elif not version.on_host:
                version.set_description(upload.prepared.description)
                with contextlib.suppress(ResourceExhaustedError):  # then it is read when a request needs it
                    views.extend(self._loader.reserve(version, now))

        self._call_and_remove_files(install)
        if views:
            with contextlib.suppress(LoraCacheError):  # the upload is stored, whatever becomes of this copy
                self._loader.fill(version, views, upload.prepared)

    def _call_and_remove_files(self, change: Callable[[float], None]) -> None:
        """Makes a change and removes the files that it retires, so that a delete has made room when it answers."""

        def change_and_retire(now: float) -> list[Record]:
            change(now)
            return self._catalog.residency.take_retired()

        for record in self._loop.call(change_and_retire):
            self._store.remove_folder(record.folder)

    def _compare(self, old: AdapterVersion, digest: str) -> tuple[bool, bool]:
        """Returns whether the old version has this digest, as far as can be told, and whether its files are intact."""
        if old.record:
            try:
                with self._models[old.model_index].prepare_adapter(self._store.files(old.record)) as stored:
                    return stored.description.digest == digest, True
            except InvalidArgumentError:  # this server refuses the old weights and took the new, so they differ
                return False, True
            except (DamagedError, OSError):
                pass
        return old.description.digest in (digest, ""), False


def _summary(model: ServedModel, description: AdapterDescription) -> dict[str, object]:
    """Returns the fields of a record that let a server list the adapter without reading its files."""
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
        "text": description.text.to_json() if description.text else "",
        "vocab_size": description.vocab_size,
        "labels": description.labels,
        "invocation_tokens": list(description.invocation_tokens),
    }
