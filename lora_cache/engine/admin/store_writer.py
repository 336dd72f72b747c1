"""The writer of an engine with a store.

Each change has three stages: the catalog agrees to it, the store is written, and only then do requests see it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lora_cache.adapters.layout import AdapterDescription
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.history import versions_to_keep
from lora_cache.catalog.pins import check_pin_tier
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.admin.disk_loader import DiskLoader, unreadable
from lora_cache.engine.admin.writer import Upload, call_when_copies_allow
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.errors import InvalidArgumentError, LoraCacheError, ResourceExhaustedError
from lora_cache.messages import Adapter, Tier
from lora_cache.owners import Owner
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
        keep_versions: int,
    ) -> None:
        self._loop, self._catalog, self._store = loop, catalog, store
        self._models, self._loader, self._lock = models, loader, lock
        self._keep_versions = keep_versions

    def upload(self, upload: Upload) -> Adapter:
        """Stores the upload and then installs it. It takes no host bytes before that, so the old version serves on."""
        catalog, model, name, description = self._catalog, upload.model, upload.name, upload.prepared.description
        task_id = self._loop.call(
            lambda _: catalog.id_for_upload(description, model, upload.lora_task_id, name, upload.owner)
        )
        old = catalog.names.uploaded(task_id)  # only the holder of the lock changes it
        same, intact = self._compare(old, description.digest) if old and not upload.replace else (False, False)
        version = old if old and old.model is model and same and intact else AdapterVersion(task_id, description, model)
        earlier: Sequence[AdapterVersion]
        earlier = others = catalog.names.versions(task_id)[1 if same else 0 :]
        if version is not old:  # The same weights are never kept twice, so a repeated upload pushes no version out.
            others = [each for each in others if each.record and description.digest not in each.digests]
            earlier = versions_to_keep(catalog.names, others, self._keep_versions, upload.owner)

        self._loop.call(lambda _: catalog.names.check_upload(version, name, same_weights=same, replace=upload.replace))
        with self._replacing(version):
            if version is old:
                self._store.amend(task_id, name=name)
            else:
                fields = _summary(model, description) | {"history": _history(earlier)}
                self._store.put(upload.files, upload.prepared.source_stamp, task_id, name, **fields)
        self._install(version, upload, earlier)
        return _with_shortfall(self._get(task_id), len(earlier), len(others[: self._keep_versions]))

    def roll_back(self, version: AdapterVersion, owner: Owner) -> Adapter:
        """Swaps a kept version for the current one, which is kept in its turn. Damaged files are refused."""
        catalog, task_id = self._catalog, version.lora_task_id
        current, *_ = versions = catalog.names.versions(task_id)
        if version is current:
            return self._get(task_id)
        assert version.record
        try:
            self._store.files(version.record)
        except (DamagedError, OSError) as cause:
            raise unreadable(task_id, catalog.names.name_of(task_id), cause) from None
        catalog.residency.check_size(version.size_bytes, version.model)
        catalog.check_quota(owner, version.size_bytes, current)
        others = [each for each in versions if each is not version]
        earlier = versions_to_keep(catalog.names, others, max(self._keep_versions, len(others)), owner)
        with self._replacing(version):
            self._store.roll_back(version.record, _history(earlier))
        self._call_and_remove_files(lambda _: catalog.install(version, "", earlier))
        return _with_shortfall(self._get(task_id), len(earlier), len(others))

    def rename(self, lora_task_id: int, name: str) -> None:
        if lora_task_id not in self._store.records:
            raise LoraCacheError(*self._get(lora_task_id).warnings)  # Its record is damaged.
        self._store.amend(lora_task_id, name=name)
        self._catalog.names.versions(lora_task_id)[0].record = self._store.records[lora_task_id]
        self._loop.call(lambda now: self._catalog.rename(lora_task_id, name, now))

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

    @contextlib.contextmanager
    def _replacing(self, version: AdapterVersion) -> Iterator[None]:
        """Surrounds the write that makes a version current. It books the room that the id's pin will need."""
        self._loop.call(lambda _: self._catalog.pins.begin_replace(version))
        try:
            yield
        except BaseException:
            self._loop.call(lambda _: self._catalog.pins.abort_replace(version.lora_task_id))
            raise
        version.record = self._store.records[version.lora_task_id]

    def _install(self, version: AdapterVersion, upload: Upload, earlier: Sequence[AdapterVersion]) -> None:
        """Serves a version that is now stored. Unless it is pinned, it takes only free bytes of the host tier."""
        views: list[memoryview] = []

        def install(now: float) -> None:
            self._catalog.install(version, upload.name, earlier)
            if version.resident:  # uploading the same weights again makes them the most recently used
                self._catalog.residency.retain(version)
                self._catalog.residency.release(version)
            elif not version.on_host:
                version.set_description(upload.prepared.description)
                self._catalog.forecast.note_import(version)
                if self._catalog.pins.of(version) or self._catalog.residency.is_free(version.size_bytes):
                    with contextlib.suppress(ResourceExhaustedError):  # then it is read when there is room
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


def _history(earlier: Sequence[AdapterVersion]) -> list[dict[str, Any]]:
    return [version.record.version_fields for version in earlier if version.record]


def _with_shortfall(adapter: Adapter, kept: int, wanted: int) -> Adapter:
    """Adds a warning if the owner's quota has cost the adapter some of its versions."""
    if kept >= wanted:
        return adapter
    warning = f"{kept} earlier versions are kept, not {wanted}: the tenant's kept versions have reached their limit"
    return replace(adapter, warnings=(*adapter.warnings, warning))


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
        "digests": {model.digest_key(description.layout.has_gains): description.digest},
        "has_dora": description.layout.has_gains,
        "text": description.text.to_json() if description.text else "",
        "vocab_size": description.vocab_size,
        "labels": description.labels,
        "invocation_tokens": list(description.invocation_tokens),
    }
