"""The engine's side of a fetch: it puts an adapter in the catalog, and holds its weights until the host tier can."""

import logging
from collections.abc import Callable

from lora_cache.adapter_sources.interface import Origin
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.errors import LoraCacheError, ResourceExhaustedError
from lora_cache.owners import Owner
from lora_cache.scheduler.disk_queue import DiskQueue

logger = logging.getLogger("lora_cache")


class Staging:
    """Belongs to the engine's thread. A fetch takes no bytes of a tier, so a slow one evicts and blocks nothing."""

    def __init__(
        self, loop: Loop, catalog: Catalog, queue: DiskQueue, fetch_again: Callable[[AdapterVersion], None]
    ) -> None:
        self.staged_bytes = 0  # Any thread may read this.
        self._loop, self._catalog, self._queue, self._fetch_again = loop, catalog, queue, fetch_again
        self._staged: dict[AdapterVersion, PreparedAdapter] = {}

    # For the disk loader.

    def has_or_fetches(self, version: AdapterVersion) -> bool:
        """Returns whether the version's weights are at hand. If they are not, it has them fetched."""
        if version not in self._staged:
            version.fetching = True
            self._fetch_again(version)
        return version in self._staged

    def take(self, version: AdapterVersion) -> PreparedAdapter:
        self.staged_bytes -= version.size_bytes
        return self._staged.pop(version)

    # For the finder.

    def install(
        self, key: int, owner: Owner, origin: Origin, model: ServedModel, prepared: PreparedAdapter
    ) -> AdapterVersion | None:
        """Serves what was fetched, unless an upload has taken its id. Returns the version if it keeps `prepared`."""
        catalog, description = self._catalog, prepared.description
        if catalog.names.is_claimed(key):
            return None
        version = old = catalog.names.version(key)
        if not (version and version.model is model and version.description.digest == description.digest):
            catalog.residency.check_size(description.size_bytes, model)
            version = AdapterVersion(key, description, model)
            version.origin = origin
            try:
                if old and catalog.pins.of(old):
                    catalog.check_quota(owner, version.size_bytes, old)
                catalog.pins.begin_replace(version)
            except ResourceExhaustedError as error:
                logger.warning("adapter %s has changed in its source, and loses its pin: %s", key, error)
                catalog.pins.unpin(key)
            catalog.install(version, "")
        version.origin, version.fetching, version.read_error = origin, False, ""
        if version.on_host or version in self._staged:
            return None
        self._staged[version] = prepared
        self.staged_bytes += version.size_bytes
        return version

    def drop_unless_wanted(self, version: AdapterVersion) -> bool:
        """Frees staged weights that no request or pin waits for. Returns whether they are still here."""
        if version in self._staged and not (version.requests or version in self._catalog.pins.to_read):
            self.take(version).close()
        return version in self._staged

    def remove(self, key: int, now: float) -> None:
        if (version := self._catalog.names.version(key)) and version.origin:
            self._catalog.delete(key, now, "removed from its source")

    def give_up(self, version: AdapterVersion, error: LoraCacheError | None) -> None:
        """Ends a fetch that did not bring this version back. If there is another by now, its requests get that."""
        version.fetching = False
        if version.on_host or version in self._staged:
            return
        self._catalog.pins.read_failed(version)
        for request in self._queue.waiting_for(version):
            if error and version.current:
                self._loop.fail(request.request_id, type(error)(*error.args))
            else:
                self._loop.accept_again(request.request_id)
