"""Follows the changes that other replicas make to a shared store, and takes turns with them."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from itertools import islice

from lora_cache.engine.admin.lock import uninterrupted
from lora_cache.engine.admin.store_sync import StoreSync
from lora_cache.engine.loop import Loop
from lora_cache.errors import LoraCacheError
from lora_cache.store.shared import SharedStore

logger = logging.getLogger("lora_cache")

POLL_SECONDS = 0.25  # docs/store.md promises a second, which leaves time to read the records and to finish a step
_RECHECK_SECONDS = 0.01
_PINS_RETRIED_AT_ONCE = 16  # this bounds how long a retry holds up the engine's thread


class ReplicaFollower:
    """Applies other replicas' changes under the admin's lock: from its own thread, and whenever a caller asks."""

    def __init__(self, loop: Loop, store: SharedStore, sync: StoreSync, lock: threading.RLock) -> None:
        self._loop, self._store, self._sync, self._lock = loop, store, sync, lock
        self._turn_lock, self._has_turn = threading.RLock(), False
        self._closed = threading.Event()

    def start(self) -> None:
        self.catch_up()  # the others may have made changes while the model loaded
        threading.Thread(target=self._poll, name="lora-cache shared store", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Takes this replica's turn to write, then the admin's lock, and catches up. It may be nested.

        The turn comes first, so that a replica which waits for its turn still follows the others.
        """
        with self._turn_lock, contextlib.ExitStack() as held:
            if not self._has_turn:
                held.enter_context(self._store.turn())
                held.enter_context(uninterrupted(self._lock))
                self._store.catch_up(self._follow)
                self._has_turn = True
                held.callback(setattr, self, "_has_turn", False)
            yield

    def catch_up(self) -> None:
        # A change of this replica's may hold the lock for long, but it catches up first. So this does not simply wait
        # for the lock: it keeps looking whether there is still anything to do.
        while not (self._has_turn or self._closed.is_set()) and self._store.is_behind():
            if self._lock.acquire(timeout=_RECHECK_SECONDS):
                try:
                    with uninterrupted(self._lock):
                        return self._store.catch_up(self._follow)
                finally:
                    self._lock.release()

    def _poll(self) -> None:
        last_problem = ""
        while not self._closed.wait(POLL_SECONDS):
            try:
                self.catch_up()
                if self._sync.unapplied_pins:  # there may be room for them by now
                    with self._lock:
                        self._follow({*islice(self._sync.unapplied_pins, _PINS_RETRIED_AT_ONCE)})
                last_problem = ""
            except LoraCacheError as error:
                if str(error) != last_problem and not self._closed.is_set():
                    logger.warning("This replica serves its adapters as it last saw them: %s", error)
                last_problem = str(error)

    def _follow(self, ids: set[int]) -> None:
        self._loop.call(lambda now: self._sync.update(ids, now))
