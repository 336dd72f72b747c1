"""Decides when the sources are asked about an adapter, and makes all the requests for one share the answer."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lora_cache.adapter_sources.download import ChangedError
from lora_cache.adapter_sources.interface import Origin, Source
from lora_cache.adapter_sources.naming import HASHED_IDS, is_source_name, task_id_for
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.engine.sourcing.calls import SourceError
from lora_cache.engine.sourcing.fetcher import Fetcher
from lora_cache.engine.sourcing.listings import Listings
from lora_cache.engine.sourcing.staging import Staging
from lora_cache.errors import InvalidArgumentError, LoraCacheError, TenantLimitError, UnavailableError
from lora_cache.owners import Owner, adapter_key, owner_of, task_id_of
from lora_cache.scheduler.disk_queue import DiskQueue
from lora_cache.tenants import TenantsFile

T = TypeVar("T")

logger = logging.getLogger("lora_cache")
adapter_logger = logger.getChild("adapters")

MISS_SECONDS = 2.0  # A name that no source has is not looked up again for this long.
PATIENCE_SECONDS = 1.0  # how long a request waits to hear whether an adapter that is known here has changed
MAX_CHECKS = 4096  # under way for each owner; as many of its misses and refusals are remembered
MAX_STAGED_BYTES = 256 << 20  # No download starts while this much waits for the host tier.
STAGED_SECONDS = 2.0  # how long fetched weights wait for a request


@dataclass
class _Check:
    """One look at an adapter's files, and the fetch that follows if it is needed."""

    began_at: float
    task: "asyncio.Task[None]" = field(init=False)
    found_change: bool = False


class Finder:
    """Any thread may call its public methods, and none of them waits. The rest runs on an event loop of its own."""

    def __init__(
        self,
        loop: Loop,
        catalog: Catalog,
        queue: DiskQueue,
        models: Sequence[ServedModel],
        sources: Sequence[Source],
        tenants: TenantsFile | None,
        *,
        refresh: float,
        timeout: float,
    ) -> None:
        from cachetools import LRUCache, TTLCache  # An engine without sources runs without this package.

        self._loop, self._catalog, self._names, self._tenants = loop, catalog, catalog.names, tenants
        catalog.departures.advice = "upload it, or put it in an adapter source"
        self._refresh, self._miss_seconds = refresh, min(refresh, MISS_SECONDS)
        self.staging = staging = Staging(loop, catalog, queue, self._fetch_again)
        self._fetcher = Fetcher(sources, models, timeout, lambda: staging.staged_bytes < MAX_STAGED_BYTES)
        self.listings = Listings([*self._fetcher.calls.values()], timeout, self._may_serve)
        self._checks: defaultdict[str, dict[int, _Check]] = defaultdict(dict)  # by owner and key
        self._checked_at: dict[int, float] = {}  # for each adapter that has been fetched
        self._misses: defaultdict[str, TTLCache[int, None]] = defaultdict(
            lambda: TTLCache(MAX_CHECKS, self._miss_seconds)
        )
        self._refusals: defaultdict[str, LRUCache[int, tuple[Origin, LoraCacheError]]] = defaultdict(
            lambda: LRUCache(MAX_CHECKS)
        )
        self._gate, self._closed = threading.RLock(), False
        self._waiting: set[Future[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._events = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="lora-cache sources", daemon=True)
        self._thread.start()
        for source in sources:
            logger.info("Adapter source: %s", source)

    def close(self) -> None:
        with self._gate:
            if not self._closed:
                self._closed = True
                self._events.call_soon_threadsafe(self._events.stop)

    def look_up(self, owner: str, wanted: int | str, is_uploaded: Callable[[], bool]) -> Future[None] | None:
        """Brings the catalog up to date for a task id or a name. It returns None if there is nothing to wait for.

        The future fails if a source does, or if the adapter cannot be served. That no source has it is no failure.
        `is_uploaded` may block, to ask whether another replica has an upload that makes the look-up needless.
        """
        if isinstance(wanted, str) and (wanted.isdecimal() or not is_source_name(wanted)):
            return None
        name = wanted if isinstance(wanted, str) else ""
        key = adapter_key(owner, task_id_for(wanted) if isinstance(wanted, str) else wanted)
        if self._age_of(key) < self._refresh / 2:
            return None
        return self._start(lambda: self._look_up(key, name, is_uploaded))

    def list(self, owner: str) -> Future[None]:
        """Brings the owner's listing up to date, as far as the sources answer."""
        return self._start(lambda: self._list(owner))

    # The event loop.

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._events):  # On leaving, it cancels the tasks.
            self._events.run_forever()
        self._fetcher.close()
        for future in self._waiting:
            future.set_exception(UnavailableError("the engine is closed"))

    def _start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> Future[None]:
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()  # A caller who leaves must not stop what others may share.

        async def run() -> None:
            try:
                await work()
                future.set_result(None)
            except Exception as error:
                future.set_exception(type(error)(*error.args) if isinstance(error, LoraCacheError) else error)
            self._waiting.remove(future)

        with self._gate:
            if self._closed or not self._thread.is_alive():
                future.set_exception(UnavailableError("the engine is closed"))
            else:
                self._waiting.add(future)
                self._events.call_soon_threadsafe(lambda: self._spawn(run()))
        return future

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def forget(task: "asyncio.Task[None]") -> None:
            self._tasks.remove(task)
            if not (task.cancelled() or isinstance(task.exception(), LoraCacheError | None)):
                logger.error("a look-up in the adapter sources has failed", exc_info=task.exception())

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task

    async def _on_engine(self, function: Callable[[float], T]) -> T:
        return await asyncio.shield(asyncio.wrap_future(self._loop.call_soon(function)))

    # What callers wait for.

    async def _look_up(self, key: int, name: str, is_uploaded: Callable[[], bool]) -> None:
        version = self._names.version(key)
        if version is None:
            misses = self._misses[owner_of(key)]
            if key in misses or await asyncio.to_thread(is_uploaded):
                return
            name = name or await self._name_of(key)
            if name and key not in misses and not self._names.version(key):  # Another caller's check may have ended.
                await asyncio.shield(self._check(key, name).task)
        elif version.origin and (age := self._age_of(key)) >= self._refresh / 2:
            # A busy adapter is checked in the background, before its time is up. Only an idle one's requests wait.
            check = self._check(key, version.origin.name)
            if age >= self._refresh:
                await asyncio.wait([check.task], timeout=max(0, check.began_at + PATIENCE_SECONDS - time.monotonic()))
                if check.found_change:
                    await asyncio.wait([check.task])

    async def _name_of(self, key: int) -> str:
        """Returns the folder that a task id stands for. For a name's hash, only a listing can tell."""
        owner, task_id = owner_of(key), task_id_of(key)
        if task_id not in HASHED_IDS:
            return str(task_id)
        if task_id not in self.listings.of(owner).names:
            await self.listings.refresh(owner, self._miss_seconds, patient=True)
        if not (name := self.listings.of(owner).names.get(task_id, "")):
            for problem in self.listings.problems(owner):
                raise _told(problem, owner, str(task_id))
        return name

    async def _list(self, owner: str) -> None:
        await self.listings.refresh(owner, self._refresh, patient=False)
        if not self.listings.problems(owner):  # Those that are known here and not listed have probably been removed.
            listed = self.listings.of(owner).names
            gone = [key for key in self._checked_at if task_id_of(key) not in listed and owner_of(key) == owner]
            await asyncio.gather(*(self._look_up(key, "", lambda: True) for key in gone[: MAX_CHECKS // 2]))

    def _fetch_again(self, version: AdapterVersion) -> None:
        """Fetches an adapter that was evicted, for the requests in the disk queue. The engine's thread calls this."""

        async def fetch() -> None:
            assert version.origin
            error = None
            try:
                while version.fetching and version.current:  # A check that is under way may end without a fetch.
                    await asyncio.shield(self._check(version.lora_task_id, version.origin.name).task)
            except Exception as cause:
                error = cause if isinstance(cause, LoraCacheError) else LoraCacheError(repr(cause))
            if error or not version.current:
                await self._on_engine(lambda _: self.staging.give_up(version, error))

        self._start(fetch)

    # Checking one adapter.

    def _check(self, key: int, name: str) -> _Check:
        """Returns the adapter's check, and starts one if none is under way."""
        checks = self._checks[owner_of(key)]
        if key not in checks:
            if len(checks) >= MAX_CHECKS and not self._names.version(key):
                raise TenantLimitError(f"{MAX_CHECKS} adapters are being looked up, which is the limit: retry later")
            checks[key] = check = _Check(time.monotonic())
            check.task = self._spawn(self._run_check(key, name, check))
        return checks[key]

    async def _run_check(self, key: int, name: str, check: _Check) -> None:
        checked_at, warning = check.began_at, ""
        try:
            try:
                checked_at = await self._update(key, name, check)
            except ChangedError:
                checked_at = await self._update(key, name, check)
        except LoraCacheError as cause:
            self._loop.timings.source_failures += 1
            error, checked_at = _told(cause, owner_of(key), name), time.monotonic()
            warning = f"{error}. Until it is evicted, it is served as it was last fetched"
            raise error from None
        finally:
            del self._checks[owner_of(key)][key]
            if (version := self._names.version(key)) and version.origin:
                if warning and not version.read_error:
                    logger.warning("%s", warning)
                self._checked_at[key], version.read_error = checked_at, warning
            else:
                self._checked_at.pop(key, None)

    async def _update(self, key: int, name: str, check: _Check) -> float:
        """Makes the catalog agree with the sources. Returns a time at which they were as it now says."""
        owner, looked_at = owner_of(key), check.began_at
        origin = await self._fetcher.look(owner, name) if self._may_serve(owner, name) else None
        known = self._names.version(key)
        if known and origin and origin == known.origin and not known.fetching:
            return looked_at
        if origin and (refusal := self._refusals[owner].get(key)) and refusal[0] == origin:
            raise type(refusal[1])(*refusal[1].args)
        check.found_change = not (known and origin == known.origin)
        if origin and check.found_change:
            origin = await self._fetcher.settled(owner, origin)
        if origin is None:
            self._misses[owner][key] = None
            if known:
                await self._on_engine(lambda now: self.staging.remove(key, now))
            return looked_at
        looked_at = time.monotonic()  # The fetch looks again before it ends.
        try:
            await self._fetch(key, origin)
        except (InvalidArgumentError, UnavailableError) as error:
            if not isinstance(error, SourceError | ChangedError):  # The same files would only be refused again.
                self._refusals[owner][key] = origin, type(error)(*error.args)
            raise
        return looked_at

    async def _fetch(self, key: int, origin: Origin) -> None:
        owner, began_at = owner_of(key), time.monotonic()
        model, prepared = await self._fetcher.fetch(owner, origin)
        settings = self._tenants.current.by_name.get(owner) if self._tenants else None
        quota = Owner(owner, settings.max_adapter_bytes if settings else None)
        with contextlib.ExitStack() as unless_staged:
            unless_staged.enter_context(prepared)
            if version := await self._on_engine(lambda _: self.staging.install(key, quota, origin, model, prepared)):
                unless_staged.pop_all()
                self._spawn(self._drop_when_unwanted(version))
        self._loop.timings.source_fetch.observe(time.monotonic() - began_at)
        fields = {"tenant": owner or None, "lora_task_id": task_id_of(key), "name": origin.adapter_name}
        adapter_logger.info("adapter fetched", extra={"fields": fields | {"digest": prepared.description.digest}})

    async def _drop_when_unwanted(self, version: AdapterVersion) -> None:
        await asyncio.sleep(STAGED_SECONDS)
        while await self._on_engine(lambda _: self.staging.drop_unless_wanted(version)):
            await asyncio.sleep(STAGED_SECONDS)

    def _age_of(self, key: int) -> float:
        checked_at = self._checked_at.get(key) if self._names.version(key) else None
        return float("inf") if checked_at is None else time.monotonic() - checked_at

    def _may_serve(self, owner: str, name: str) -> bool:
        """Whether the name can be the owner's adapter. The tenants' folders lie in the operator's, and are not its."""
        is_tenants = not owner and self._tenants and name.partition("/")[0] in self._tenants.current.by_name
        return not is_tenants and all(name != model.name for model in self._catalog.models)


def _told(error: LoraCacheError, owner: str, name: str) -> LoraCacheError:
    """Returns the error as the adapter's owner is told it."""
    if isinstance(error, SourceError):
        return UnavailableError(f"the adapter {name!r} cannot be looked up or fetched: {error.told_to(owner)}")
    kind = UnavailableError if isinstance(error, ChangedError) else type(error)
    return kind(f"the source's adapter {name!r} cannot be served: {error}")
