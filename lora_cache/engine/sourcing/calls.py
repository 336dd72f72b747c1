"""Runs the blocking calls to one source, so that a slow source holds up only the requests that need it."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import TypeVar

from lora_cache.adapter_sources.interface import Source
from lora_cache.errors import LoraCacheError, UnavailableError

T = TypeVar("T")

logger = logging.getLogger("lora_cache")

CALLS_AT_ONCE = 8  # of each kind, to each source; a tenant may make half of them
_MOST_THREADS = 8 * CALLS_AT_ONCE  # for each source, counting the calls that were given up and have not returned
_SLOW_SECONDS = 0.1
_LOG_SECONDS = 10


class SourceError(UnavailableError):
    """The source failed. The text is fit for a tenant, and `cause`, which may name hosts and paths, is not."""

    def __init__(self, cause: str) -> None:
        super().__init__("an adapter source is slow or out of order")
        self.cause = cause

    def told_to(self, owner: str) -> str:
        return str(self) if owner else f"{self} ({self.cause})"


class SourceCalls:
    """The turns and the threads of one source. It belongs to the finder's event loop."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(CALLS_AT_ONCE))
        self._tenants_turns: defaultdict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(CALLS_AT_ONCE // 2)
        )
        self._threads = threading.Semaphore(_MOST_THREADS)
        self._logged_at = float("-inf")
        self._succeeded_at: dict[str, float] = {}  # by kind
        self._slow_failures: dict[tuple[str, str], SourceError] = {}  # by kind and owner, until such a call succeeds

    @contextlib.asynccontextmanager
    async def turn(self, kind: str, owner: str) -> AsyncIterator[None]:
        """Waits for a turn at one kind of call.

        A long line for a source that answers is no fault. But when a call fails slowly and none has succeeded
        meanwhile, those in line behind it fail too, or each would wait for all the others' timeouts.
        """
        known_failure = self._slow_failures.get((kind, owner))
        async with self._tenants_turns[kind, owner] if owner else contextlib.nullcontext(), self._turns[kind]:
            if (failure := self._slow_failures.get((kind, owner))) and failure is not known_failure:
                raise SourceError(failure.cause)
            began = time.monotonic()
            try:
                yield
            except SourceError as error:
                if time.monotonic() - began >= _SLOW_SECONDS and self._succeeded_at.get(kind, began) <= began:
                    self._slow_failures[kind, owner] = SourceError(error.cause)
                raise
            self._slow_failures.pop((kind, owner), None)
            self._succeeded_at[kind] = time.monotonic()

    async def run(self, call: Callable[[], T], seconds: float) -> T:
        """Runs a call to the source. Any fault but one of ours becomes a `SourceError`."""
        try:
            if not self._threads.acquire(blocking=False):
                raise TimeoutError
            async with asyncio.timeout(seconds):
                return await in_thread(call, self._threads.release)
        except LoraCacheError:
            raise
        except Exception as error:  # Each library raises errors of its own.
            first_line = str(error).strip().partition("\n")[0] or type(error).__name__
            cause = f"no whole answer within {seconds:g} s" if type(error) is TimeoutError else first_line[:500]
            if time.monotonic() - self._logged_at >= _LOG_SECONDS:
                self._logged_at = time.monotonic()
                logger.warning("The adapter source %s has failed: %s", self.source, cause)
            raise SourceError(f"{self.source}: {cause}") from error


def in_thread(call: Callable[[], T], on_end: Callable[[], None] = lambda: None) -> "asyncio.Future[T]":
    """Runs a call in a thread of its own. Unlike a pool's thread, one that hangs does not keep the process alive."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        finally:
            on_end()

    threading.Thread(target=run, name="lora-cache source call", daemon=True).start()
    return asyncio.wrap_future(future)
