"""Keeps one party's slow work, such as a chat template or an upload's check, from holding up anyone else's."""

import asyncio
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Lanes:
    """Runs calls in threads of their own, one at a time for each lane. A call that waits holds no thread."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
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
