"""Brings stored and fetched adapters into the host tier. The engine's thread reserves the bytes; others fill them."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from lora_cache.adapters.layout import AdapterDescription
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.engine.sourcing.staging import Staging
from lora_cache.errors import LoraCacheError, ResourceExhaustedError
from lora_cache.scheduler.disk_queue import DiskQueue
from lora_cache.store.store import DamagedError, Store

logger = logging.getLogger("lora_cache")

# Only the reads under way have host bytes reserved, so a long queue evicts nothing before it must.
MAX_READS = 4


class DiskLoader:
    """Starts reads for the disk queue and for pins. Only `fill` and `close` run outside the engine's thread."""

    def __init__(
        self,
        loop: Loop,
        catalog: Catalog,
        queue: DiskQueue,
        store: Store | None,
        staging: Staging | None,
        models: Sequence[ServedModel],
        catch_up: Callable[[], None],
        threads: Executor | None = None,
    ) -> None:
        self._loop, self._catalog, self._queue = loop, catalog, queue
        self._store, self._models, self._catch_up = store, models, catch_up
        self._staging = staging
        self._reads: dict[AdapterVersion, Future[None]] = {}
        self._threads = threads or ThreadPoolExecutor(MAX_READS + 1, "lora-cache store")

    def close(self) -> None:
        self._threads.shutdown(wait=False)  # a read under way keeps its bytes alive, and then finds the loop closed

    def before_step(self, now: float) -> None:
        if self._queue.requests:
            self._queue.start_reads(MAX_READS - len(self._reads), lambda version: self._try_to_read(version, now))
        # Pins are read one at a time and after the requests, so that many do not slow a server that has just started.
        if not self._reads and (pinned := next((e for e in self._catalog.pins.to_read if not e.fetching), None)):
            self._try_to_read(pinned, now)
        for record in self._catalog.residency.take_retired():
            assert self._store
            self._threads.submit(self._store.remove_folder, record.folder)

    def read(self, version: AdapterVersion, now: float) -> Future[None] | None:
        """Returns the version's read, if any. It starts one if the version has no host bytes, or else raises."""
        if not version.on_host:
            views = self.reserve(version, now)
            fetched = self._staging.take(version) if self._staging and version.origin else None
            self._reads[version] = self._threads.submit(self.fill, version, views, fetched)
        return self._reads.get(version)

    def reserve(self, version: AdapterVersion, now: float) -> list[memoryview]:
        self._catalog.begin_read(version, now)
        return self._loop.host_views(version.extents)

    def fill(self, version: AdapterVersion, views: list[memoryview], upload: PreparedAdapter | None = None) -> None:
        """Fills the bytes that `reserve` gave, from the store or from an upload or a fetch that is at hand."""
        started = self._loop.clock()
        try:
            if upload:
                upload.write_to(views)
            description = upload.description if upload else self._read_files(version, views)
        except BaseException as cause:
            error = unreadable(version.lora_task_id, version.record.name if version.record else "", cause)
            self._loop.call(lambda _: self._abort(version, error))
            raise error if isinstance(cause, Exception) else cause from None
        finally:
            if upload and version.origin:
                upload.close()

        def finish(now: float) -> None:
            if self._reads.pop(version, None) and not version.origin:
                self._loop.timings.disk_read.observe(now - started)
            self._catalog.finish_read(version, description)
            self._queue.arrived(version)
            if upload and not version.origin:
                self._catalog.residency.evict_first(version)

        self._loop.call(finish)

    def _read_files(self, version: AdapterVersion, views: list[memoryview]) -> AdapterDescription:
        assert version.record and self._store
        try:
            return self._models[version.model_index].read_adapter(self._store.files(version.record), views)
        except Exception:
            self._catch_up()  # another replica may have replaced or deleted the version, and that is not damage
            raise

    def _try_to_read(self, version: AdapterVersion, now: float) -> bool:
        """Starts a read, or fails the requests if it can never succeed. Returns False if it must wait for room."""
        try:
            self._catalog.check_readable(version)
        except LoraCacheError as error:  # pins have taken the room since the read was asked for
            self._catalog.pins.read_failed(version)
            self._fail_requests(version, error)
            return True
        if self._staging and version.origin and not (version.on_host or self._staging.has_or_fetches(version)):
            return True
        try:
            self.read(version, now)
        except ResourceExhaustedError:
            return False
        return True

    def _abort(self, version: AdapterVersion, error: LoraCacheError) -> None:
        self._reads.pop(version, None)
        self._catalog.abort_read(version, str(error))
        if version.current or version.kept:
            logger.warning("%s", error)
            self._loop.timings.disk_read_failures += 1
            self._fail_requests(version, error)
        else:  # these requests have computed nothing yet, so they may as well have come after the replace or delete
            for request in self._queue.waiting_for(version):
                self._loop.accept_again(request.request_id)

    def _fail_requests(self, version: AdapterVersion, error: LoraCacheError) -> None:
        for request in self._queue.waiting_for(version):
            self._loop.fail(request.request_id, type(error)(*error.args))


def unreadable(lora_task_id: int, name: str, cause: BaseException) -> LoraCacheError:
    """Returns the error that a request gets for an adapter whose read failed."""
    subject = f"adapter {lora_task_id}" + (f" ({name!r})" if name else "")
    if isinstance(cause, DamagedError):
        return LoraCacheError(f"{subject} is damaged in the store: {cause}. Upload it again")
    # If the files are sound but their values are refused, as under a narrower dtype, the error keeps its type.
    kind = type(cause) if isinstance(cause, LoraCacheError) else LoraCacheError
    return kind(f"{subject} cannot be read from the store: {getattr(cause, 'strerror', None) or cause}")
