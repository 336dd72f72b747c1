"""The admin, through which every change to the adapters passes, and how it is put together."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import replace

from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.history import describe_history, rollback_target
from lora_cache.engine.admin.disk_loader import DiskLoader
from lora_cache.engine.admin.follower import ReplicaFollower
from lora_cache.engine.admin.lock import uninterrupted
from lora_cache.engine.admin.memory_writer import MemoryWriter
from lora_cache.engine.admin.store_sync import StoreSync
from lora_cache.engine.admin.store_writer import StoreWriter
from lora_cache.engine.admin.writer import Upload, Writer
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.engine.sourcing.finder import Finder
from lora_cache.messages import Adapter, Tier, Version
from lora_cache.owners import OPERATOR, Owner, owner_of, task_id_of
from lora_cache.scheduler.disk_queue import DiskQueue
from lora_cache.store.shared import SharedStore
from lora_cache.store.store import Store

logger = logging.getLogger("lora_cache")
adapter_logger = logger.getChild("adapters")

_PIN_WARNING = "it comes from a source, so its pin reaches no other replica, and ends when this server stops"


class AdapterAdmin:
    """Uploads and changes adapters, one change at a time. Any thread but the engine's may call it.

    The slow work happens in the caller's thread, which calls on the engine's only to read or change the catalog.
    """

    def __init__(
        self,
        loop: Loop,
        catalog: Catalog,
        queue: DiskQueue,
        models: Sequence[ServedModel],
        store: Store | None,
        shared_store: SharedStore | None = None,
        disk_threads: Executor | None = None,
        keep_versions: int = 0,
        finder: Finder | None = None,
    ) -> None:
        """`shared_store` is `store` again, if other replicas use it too."""
        self.lock, self.finder = threading.RLock(), finder
        self._loop, self._catalog = loop, catalog
        self._writer: Writer
        self._follower: ReplicaFollower | None = None
        staging = finder.staging if finder else None
        self._loader = loader = DiskLoader(loop, catalog, queue, store, staging, models, self.catch_up, disk_threads)
        if store or finder:
            loop.call(lambda _: setattr(loop, "before_step", loader.before_step))
        if store is None:
            logger.info("This is a cache: an upload is lost on eviction or restart. --adapter-store keeps them")
            self._writer = MemoryWriter(loop, catalog)
            return
        sync = StoreSync(catalog, store, models)
        catalog.has_store = True
        self._writer = StoreWriter(loop, catalog, store, models, loader, self.lock, keep_versions)
        if shared_store:
            self._follower = ReplicaFollower(loop, shared_store, sync, self.lock)
        loop.call(sync.restore)
        if self._follower:
            self._follower.start()

    def close(self) -> None:
        """Stops the engine's loop, and closes the store."""
        if self._follower:
            self._follower.close()
        self._writer.close()
        self._loader.close()
        if self.finder:
            self.finder.close()

    # Looking up.

    def catch_up(self) -> None:
        """Applies the changes that other replicas have made, if the store is shared."""
        if self._follower:
            self._follower.catch_up()

    def needs_store_lookup(self, lora_task_id: int) -> bool:
        """Whether the id is unknown here, although another replica may have uploaded it."""
        return self._follower is not None and self._catalog.names.version(lora_task_id) is None

    def get(self, lora_task_id: int) -> Adapter:
        self.catch_up()
        with self.lock:
            return self._loop.call(lambda now: self._catalog.get(lora_task_id, now))

    def history(self, lora_task_id: int) -> list[Version]:
        with self.lock:
            return self._loop.call(lambda now: describe_history(self._catalog.names.slot(lora_task_id, now)))

    # Changing.

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps every other change out, on this replica and on all others. It may be nested."""
        return self._follower.turn() if self._follower else uninterrupted(self.lock)

    def upload(self, upload: Upload) -> Adapter:
        with self.exclusive():
            return _logged("uploaded", self._writer.upload(upload))

    def delete(self, lora_task_id: int) -> None:
        with self.exclusive():
            self._check_changeable(lora_task_id)
            self._writer.delete(lora_task_id)
        adapter_logger.info("adapter deleted", extra={"fields": _key_fields(lora_task_id)})

    def roll_back(self, lora_task_id: int, digest: str, owner: Owner) -> Adapter:
        with self.exclusive():
            self._check_changeable(lora_task_id)
            version = self._loop.call(lambda now: rollback_target(self._catalog.names.slot(lora_task_id, now), digest))
            return _logged("rolled back", self._writer.roll_back(version, owner))

    def rename(self, lora_task_id: int, name: str, *, replace: bool) -> Adapter:
        with self.exclusive():
            self._check_changeable(lora_task_id)
            self._loop.call(lambda now: self._catalog.check_rename(lora_task_id, name, now, replace=replace))
            self._writer.rename(lora_task_id, name)
            return _logged("renamed", self.get(lora_task_id))

    def pin(self, lora_task_id: int, tier: Tier | None, owner: Owner = OPERATOR) -> Adapter:
        """Pins an adapter, or unpins it if `tier` is None."""

        def pin_if_fetched(now: float) -> bool:
            if (version := self._catalog.names.slot(lora_task_id, now).version).origin:
                if tier:
                    self._catalog.check_quota(owner, version.size_bytes, version)
                    self._catalog.usable_version(lora_task_id, now)
                self._catalog.pin(lora_task_id, tier, now)
            return version.origin is not None

        with self.exclusive():
            if not (self.finder and self._loop.call(pin_if_fetched)):
                self._writer.pin(lora_task_id, tier)
            # `get` is a second call to the engine's thread, so that the step in between can start the load.
            adapter = _logged(f"pinned in the {tier} tier" if tier else "unpinned", self.get(lora_task_id))
        return replace(adapter, warnings=(*adapter.warnings, _PIN_WARNING)) if adapter.from_source and tier else adapter

    def _check_changeable(self, lora_task_id: int) -> None:
        if self.finder:
            self._loop.call(lambda now: self._catalog.check_changeable(lora_task_id, now))


def _key_fields(key: int) -> dict[str, object]:
    return {"tenant": owner_of(key) or None, "lora_task_id": task_id_of(key)}


def _logged(event: str, adapter: Adapter) -> Adapter:
    fields = _key_fields(adapter.lora_task_id) | {"name": adapter.name, "digest": adapter.digest}
    adapter_logger.info("adapter %s", event, extra={"fields": fields})
    return adapter
