"""Keeps slow chat templates from holding up anyone but their own adapters' requests."""

import asyncio
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lora_cache.models.sandbox import MAX_WORKERS

T = TypeVar("T")


class Lanes:
    """Runs calls in threads of their own, one at a time for each lane. A call that waits holds no thread."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_WORKERS, "lora-cache-templates")
        self._turns: weakref.WeakValueDictionary[Hashable, asyncio.Lock] = weakref.WeakValueDictionary()

    async def start(self, lane: Hashable, call: Callable[[], T]) -> "asyncio.Future[T]":
        """Waits for the lane, and starts the call. Shield the future, or a caller who leaves frees the lane early."""
        turn = self._turns.setdefault(lane, asyncio.Lock())
        await turn.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._threads, call)
        running.add_done_callback(lambda _: turn.release())
        return running

    def close(self) -> None:
        self._threads.shutdown()
