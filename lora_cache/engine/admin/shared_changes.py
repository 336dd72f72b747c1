"""Changes when replicas share the store: this one's take their turn, and the others' are followed."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from itertools import islice

from lora_cache.catalog.stored_catalog import StoredCatalog
from lora_cache.engine.admin.stored_changes import StoredChanges
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.errors import LoraCacheError
from lora_cache.scheduler.disk_queue import DiskQueue
from lora_cache.store.shared import SharedStore

logger = logging.getLogger("lora_cache")

POLL_SECONDS = 0.25  # docs/store.md promises a second, which leaves time for the reads and for a step
_RECHECK_SECONDS = 0.01
_PINS_RETRIED_AT_ONCE = 16  # on the engine's thread


class SharedChanges(StoredChanges):
    _store: SharedStore

    def __init__(
        self, loop: Loop, catalog: StoredCatalog, queue: DiskQueue, store: SharedStore, models: Sequence[ServedModel]
    ) -> None:
        self._turn_lock, self._has_turn = threading.RLock(), False
        self._closed = threading.Event()
        super().__init__(loop, catalog, queue, store, models)
        self.catch_up()  # with what happened while the model loaded
        threading.Thread(target=self._poll, name="lora-cache shared store", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        super().close()

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """The turn comes before `lock`, so that a replica which waits for it still follows the others."""
        with self._turn_lock, contextlib.ExitStack() as held:
            if not self._has_turn:
                held.enter_context(self._store.turn())
                held.enter_context(super().uninterrupted())
                self._store.catch_up(self._follow)
                self._has_turn = True
                held.callback(setattr, self, "_has_turn", False)
            yield

    def catch_up(self) -> None:
        # A change of ours may hold the lock for long, but it catches up first. So look again, and do not just wait.
        while not (self._has_turn or self._closed.is_set()) and self._store.is_behind():
            if self.lock.acquire(timeout=_RECHECK_SECONDS):
                try:
                    with super().uninterrupted():
                        return self._store.catch_up(self._follow)
                finally:
                    self.lock.release()

    def may_be_elsewhere(self, lora_task_id: int) -> bool:
        return self._catalog.stored_weights(lora_task_id) is None

    def _poll(self) -> None:
        last_problem = ""
        while not self._closed.wait(POLL_SECONDS):
            try:
                self.catch_up()
                if self._mirror.unapplied_pins:  # there may be room by now
                    with self.lock:
                        self._follow({*islice(self._mirror.unapplied_pins, _PINS_RETRIED_AT_ONCE)})
                last_problem = ""
            except LoraCacheError as error:
                if str(error) != last_problem and not self._closed.is_set():
                    logger.warning("This replica serves its adapters as it last saw them: %s", error)
                last_problem = str(error)

    def _follow(self, ids: set[int]) -> None:
        self._loop.call(lambda now: self._mirror.update(ids, now))
