"""The caller's end of a request."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from lora_cache.errors import LoraCacheError
from lora_cache.messages import Completion

if TYPE_CHECKING:
    from lora_cache.engine.model import ServedModel

Waiter = threading.Event | asyncio.Future[None]


class Generation:
    """A request under way, for one reader. Iterate over it, with `for` or `async for`, or wait for its result.

    The engine never waits for the reader: what it has not read is joined into one message. A reader that stops early
    cancels the request.
    """

    def __init__(
        self, request_id: int, model: "ServedModel", prompt_ids: list[int], cancel: Callable[[], None]
    ) -> None:
        self.request_id = request_id
        self.model = model
        self.prompt_ids = prompt_ids
        self._cancel = cancel
        self._lock = threading.Lock()
        self._unread: list[Completion] = []
        self._error: LoraCacheError | None = None
        self._ended = False
        self._waiter: Waiter | None = None
        self._wants_whole = False

    def __iter__(self) -> Generator[Completion, None, None]:
        try:
            while (delta := self._read(whole=False)).finish_reason is None:
                yield delta
            yield delta
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncGenerator[Completion, None]:
        try:
            while (delta := await self._read_async(whole=False)).finish_reason is None:
                yield delta
            yield delta
        finally:
            self.cancel()

    def result(self) -> Completion:
        try:
            return self._read(whole=True)
        finally:
            self.cancel()

    async def result_async(self) -> Completion:
        try:
            return await self._read_async(whole=True)
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Frees all that the request holds. Does nothing once it has ended."""
        if not self._ended:
            self._cancel()

    def _read(self, *, whole: bool) -> Completion:
        while (output := self._take(event := threading.Event(), whole)) is None:
            event.wait()
        return output

    async def _read_async(self, *, whole: bool) -> Completion:
        while (output := self._take(future := asyncio.get_running_loop().create_future(), whole)) is None:
            await future
        return output

    def _take(self, waiter: Waiter, whole: bool) -> Completion | None:
        """Returns what is unread. If that is not enough, returns None and keeps `waiter` to be woken later."""
        with self._lock:
            if self._error is not None and (whole or not self._unread):
                raise self._error
            if not self._ended and (whole or not self._unread):
                self._waiter, self._wants_whole = waiter, whole
                return None
            deltas, self._unread = self._unread, []
        if not deltas:
            raise RuntimeError("this generation has already been read to its end")
        if len(deltas) == 1:
            return deltas[0]
        return replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
            logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
            top_logprobs=[likeliest for delta in deltas for likeliest in delta.top_logprobs],
            prompt_logprobs=deltas[0].prompt_logprobs,
            prompt_top_logprobs=deltas[0].prompt_top_logprobs,
        )


class Outbox:
    """The engine's end of the generations. It wakes their readers together, when the engine does not need the GIL."""

    def __init__(self) -> None:
        self._waiters: list[Waiter] = []

    def send(self, generation: Generation, output: Completion | LoraCacheError) -> None:
        with generation._lock:
            if isinstance(output, Completion):
                generation._unread.append(output)
                generation._ended = output.finish_reason is not None
            else:
                generation._error, generation._ended = output, True
            if generation._waiter is not None and (generation._ended or not generation._wants_whole):
                self._waiters.append(generation._waiter)
                generation._waiter = None

    def wake_readers(self) -> None:
        futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        for waiter in self._waiters:
            if isinstance(waiter, threading.Event):
                waiter.set()
            else:
                futures[waiter.get_loop()].append(waiter)
        self._waiters = []
        for loop, waiting in futures.items():
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                loop.call_soon_threadsafe(_resolve, waiting)


def _resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
