"""Uploads, deletes and pins. They run in the caller's thread, which visits the engine's only to change the catalog."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from signal import SIGINT, getsignal, signal
from typing import TypeVar

from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.catalog.catalog import Catalog, CopiesInFlightError, Upload
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.messages import Adapter, Tier

T = TypeVar("T")


class AdapterAdmin:
    """Hold `lock` around each."""

    def __init__(self, loop: Loop, catalog: Catalog) -> None:
        self.lock = threading.RLock()
        self._loop, self._catalog = loop, catalog

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Holds the lock, and puts off Ctrl-C: a change takes several visits, and half of one would lock its id."""
        with self.lock, contextlib.ExitStack() as afterwards:
            if threading.current_thread() is threading.main_thread() and callable(handler := getsignal(SIGINT)):
                deferred = afterwards.enter_context(contextlib.ExitStack())
                afterwards.callback(signal, SIGINT, handler)
                signal(SIGINT, lambda *arguments: deferred.callback(handler, *arguments))
            yield

    def close(self) -> None:
        self._loop.close()

    def catch_up(self) -> None:
        """With the changes of other replicas, if any. It needs no lock, and is not for the engine's thread."""

    def may_be_elsewhere(self, lora_task_id: int) -> bool:
        """Whether only `catch_up` can tell if the id exists."""
        return False

    def upload(
        self,
        model: ServedModel,
        files: AdapterFiles,
        prepared: PreparedAdapter,
        task_id: int | None,
        name: str,
        replace: bool,
    ) -> Adapter:
        """The engine's thread reserves the bytes, and this one writes them, so that no step waits for it."""

        def begin(now: float) -> tuple[Upload, list[memoryview]]:
            upload = self._catalog.begin_upload(
                prepared.description, model, lora_task_id=task_id, name=name, replace=replace, now=now
            )
            self._loop.defer_requests(upload.lora_task_id)
            return upload, self._loop.host_views(upload.extents)

        def finish(now: float) -> Adapter:
            try:
                return self._catalog.finish_upload(upload, now)
            finally:
                self._loop.accept_deferred(upload.lora_task_id)

        def abort(_: float) -> None:
            self._catalog.abort_upload(upload)
            self._loop.accept_deferred(upload.lora_task_id)

        upload, views = self._call_between_copies(begin)
        try:
            if views:
                prepared.write_to(views)
        except BaseException:
            self._loop.call(abort)
            raise
        return self._loop.call(finish)

    def delete(self, task_id: int) -> None:
        self._loop.call(lambda now: self._catalog.delete(task_id, now))

    def pin(self, task_id: int, tier: Tier | None) -> Adapter:
        self._loop.call(lambda now: self._catalog.pin(task_id, tier, now))
        return self._get(task_id)  # a step lies between the two calls, and it starts the load

    def _get(self, task_id: int) -> Adapter:
        return self._loop.call(lambda now: self._catalog.get(task_id, now))

    def _call_between_copies(self, function: Callable[[float], T]) -> T:
        while True:
            with contextlib.suppress(CopiesInFlightError):
                return self._loop.call(function)
