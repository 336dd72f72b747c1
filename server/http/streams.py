"""Sends server-sent events, and cancels the generations of a client that has left."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import TYPE_CHECKING

from starlette.types import Receive, Scope, Send

from server.http.replies import error_ending, send_events

if TYPE_CHECKING:
    from lora_cache.engine.generation import Generation

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would hold the tokens back.
]


@contextlib.contextmanager
def cancelling_at_disconnect(receive: Receive, generations: Sequence["Generation"]) -> Iterator[None]:
    """Cancels the generations when the client leaves or the block ends. The request's body must have been read."""

    def cancel() -> None:
        for generation in generations:
            generation.cancel()

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        cancel()


class EventStream:
    """A reply of events, as an ASGI application.

    The headers wait for the first event, because a refusal comes in its place and needs its own status.
    """

    def __init__(self, events: AsyncGenerator[str, None], generations: Sequence["Generation"]) -> None:
        self._events, self._generations = events, generations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["sends_events"], last = True, ""
        with cancelling_at_disconnect(receive, self._generations):
            async with contextlib.aclosing(self._events) as events:
                first = await anext(events)
                await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
                await send_events(first.encode(), scope, send)
                try:
                    async for event in events:
                        await send_events(event.encode(), scope, send)
                except Exception as error:
                    last = error_ending(error, scope)
        await send({"type": "http.response.body", "body": last.encode()})
