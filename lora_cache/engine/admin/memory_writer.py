"""The writer of an engine without a store. The host tier holds the only copy of each adapter."""

from lora_cache.catalog.catalog import Catalog, HostUpload
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.admin.writer import Upload, call_when_copies_allow
from lora_cache.engine.loop import Loop
from lora_cache.messages import Adapter, Tier
from lora_cache.owners import Owner


class MemoryWriter:
    def __init__(self, loop: Loop, catalog: Catalog) -> None:
        self._loop, self._catalog = loop, catalog

    def upload(self, upload: Upload) -> Adapter:
        """Has the engine's thread reserve the bytes, and writes them in this one, so that no step waits.

        New requests for the id are deferred meanwhile, because the upload may be overwriting the old version.
        """
        loop, catalog = self._loop, self._catalog

        def begin(now: float) -> tuple[HostUpload, list[memoryview]]:
            begun = catalog.begin_upload(
                upload.prepared.description,
                upload.model,
                lora_task_id=upload.lora_task_id,
                name=upload.name,
                replace=upload.replace,
                now=now,
                owner=upload.owner,
            )
            loop.defer_requests(begun.version.lora_task_id)
            return begun, loop.host_views(begun.extents)

        def finish(now: float) -> Adapter:
            adapter = catalog.finish_upload(begun, now)
            loop.accept_deferred(adapter.lora_task_id)
            return adapter

        def abort(_: float) -> None:
            catalog.abort_upload(begun)
            loop.accept_deferred(begun.version.lora_task_id)

        begun, views = call_when_copies_allow(loop, begin)
        try:
            if views:
                upload.prepared.write_to(views)
        except BaseException:
            loop.call(abort)
            raise
        return loop.call(finish)

    def delete(self, lora_task_id: int) -> None:
        self._loop.call(lambda now: self._catalog.delete(lora_task_id, now))

    def pin(self, lora_task_id: int, tier: Tier | None) -> None:
        self._loop.call(lambda now: self._catalog.pin(lora_task_id, tier, now))

    def rename(self, lora_task_id: int, name: str) -> None:
        self._loop.call(lambda now: self._catalog.rename(lora_task_id, name, now))

    def roll_back(self, version: AdapterVersion, owner: Owner) -> Adapter:
        """Changes nothing, because the current version is the only one."""
        return self._loop.call(lambda now: self._catalog.get(version.lora_task_id, now))

    def close(self) -> None:
        self._loop.close()
