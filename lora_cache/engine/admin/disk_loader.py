"""Brings stored adapters into the host tier. The engine's thread only reserves the bytes; other threads read."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from lora_cache.adapters.layout import AdapterDescription
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.catalog.leases import AdapterVersion
from lora_cache.catalog.stored_catalog import StoredCatalog, StoredWeights
from lora_cache.engine.loop import Loop
from lora_cache.errors import LoraCacheError, ResourceExhaustedError
from lora_cache.scheduler.disk_queue import DiskQueue
from lora_cache.store.store import DamagedError

logger = logging.getLogger("lora_cache")

# Bytes are reserved only for these, so a long queue evicts nothing before it must.
MAX_READS = 4


class DiskLoader:
    """Its methods are for the engine's thread, but for `fill`."""

    def __init__(
        self,
        loop: Loop,
        catalog: StoredCatalog,
        queue: DiskQueue,
        read_files: Callable[[StoredWeights, list[memoryview]], AdapterDescription],
        remove_folder: Callable[[str], None],
        threads: Executor | None = None,
    ) -> None:
        self._loop, self._catalog, self._queue = loop, catalog, queue
        self._read_files, self._remove_folder = read_files, remove_folder
        self._reads: dict[AdapterVersion, Future[None]] = {}
        self._threads = threads or ThreadPoolExecutor(MAX_READS + 1, "lora-cache store")

    def close(self) -> None:
        self._threads.shutdown(wait=False)  # a read under way keeps its bytes alive, and then finds the loop closed

    def before_step(self, now: float) -> None:
        if self._queue.requests:
            self._queue.start_reads(MAX_READS - len(self._reads), lambda weights: self._try_to_read(weights, now))
        # One at a time and behind the requests, so that many pins do not slow a server that has just started.
        if not self._reads and (pinned := next(iter(self._catalog.pins_to_read), None)):
            self._try_to_read(pinned, now)
        for record in self._catalog.take_retired():
            self._threads.submit(self._remove_folder, record.folder)

    def read(self, weights: AdapterVersion, now: float) -> Future[None] | None:
        """The read under way, which it starts if need be. Raises if the weights do not fit now."""
        assert isinstance(weights, StoredWeights)
        if not weights.on_host:
            views = self.reserve(weights, now)
            self._reads[weights] = self._threads.submit(self.fill, weights, views)
        return self._reads.get(weights)

    def reserve(self, weights: StoredWeights, now: float) -> list[memoryview]:
        self._catalog.begin_read(weights, now)
        return self._loop.host_views(weights.extents)

    def fill(self, weights: StoredWeights, views: list[memoryview], upload: PreparedAdapter | None = None) -> None:
        """Writes what `reserve` gave, from the store or from an upload that is still at hand."""
        assert weights.record
        started = self._loop.clock()
        try:
            if upload:
                upload.write_to(views)
            description = upload.description if upload else self._read_files(weights, views)
        except BaseException as cause:
            error = unreadable(weights.lora_task_id, weights.record.name, cause)
            self._loop.call(lambda _: self._abort(weights, error))
            raise error if isinstance(cause, Exception) else cause from None

        def finish(now: float) -> None:
            if self._reads.pop(weights, None):
                self._loop.timings.disk_read.observe(now - started)
            self._catalog.finish_read(weights, description)
            self._queue.arrived(weights)

        self._loop.call(finish)

    def _try_to_read(self, weights: AdapterVersion, now: float) -> bool:
        try:
            self._catalog.check_readable(weights)
        except LoraCacheError as error:  # pins have taken its room since it was asked for
            self._catalog.pins_to_read.pop(weights, None)
            self._fail_requests(weights, error)
            return True
        try:
            self.read(weights, now)
        except ResourceExhaustedError:
            return False
        return True

    def _abort(self, weights: StoredWeights, error: LoraCacheError) -> None:
        self._reads.pop(weights, None)
        self._catalog.abort_read(weights, str(error))
        if self._catalog.stored_weights(weights.lora_task_id) is weights:
            logger.warning("%s", error)
            self._loop.timings.disk_read_failures += 1
            self._fail_requests(weights, error)
        else:  # these requests have computed nothing yet, so they may as well have come after the replace or delete
            for request in self._queue.waiting_for(weights):
                self._loop.accept_again(request.request_id)

    def _fail_requests(self, weights: AdapterVersion, error: LoraCacheError) -> None:
        for request in self._queue.waiting_for(weights):
            self._loop.fail(request.request_id, type(error)(*error.args))


def unreadable(lora_task_id: int, name: str, cause: BaseException) -> LoraCacheError:
    subject = f"adapter {lora_task_id}" + (f" ({name!r})" if name else "")
    if isinstance(cause, DamagedError):
        return LoraCacheError(f"{subject} is damaged in the store: {cause}. Upload it again")
    # A refusal of the weights themselves, as under a narrower dtype, keeps its kind.
    kind = type(cause) if isinstance(cause, LoraCacheError) else LoraCacheError
    return kind(f"{subject} cannot be read from the store: {getattr(cause, 'strerror', None) or cause}")
