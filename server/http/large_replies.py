"""Encodes and sends a large JSON reply in small steps, none of which holds the GIL or the event loop for long."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import islice

from starlette.types import Send

from lora_cache.units import MIB
from server.http.replies import to_json

_ITEMS_AT_ONCE = 128


def to_json_in_steps(value: object) -> str:
    """Returns what `to_json` does. An iterator's items are made, encoded and dropped a few at a time."""
    return "".join(_pieces(value))


def _pieces(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for index, (name, member) in enumerate(value.items()):
            yield ("," if index else "{") + to_json(str(name)) + ":"
            yield from _pieces(member)
        yield "}"
    elif isinstance(value, list) and len(value) == 1:  # An event's one choice may itself be large.
        yield "["
        yield from _pieces(value[0])
        yield "]"
    elif isinstance(value, list | Iterator):
        items, separator = iter(value), ""
        yield "["
        while batch := list(islice(items, _ITEMS_AT_ONCE)):
            yield separator + to_json(batch)[1:-1]
            separator = ","
        yield "]"
    else:
        yield to_json(value)


async def send_json(parts: Sequence[str], send: Send) -> None:
    """Sends a reply that consists of these parts, which are ASCII. A large one is never copied whole."""
    size_bytes = sum(map(len, parts))
    headers = [(b"content-length", b"%d" % size_bytes), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if size_bytes <= MIB:
        return await send({"type": "http.response.body", "body": "".join(parts).encode()})
    for part in parts:
        for start in range(0, len(part), MIB):
            await send({"type": "http.response.body", "body": part[start : start + MIB].encode(), "more_body": True})
            await asyncio.sleep(0)
    await send({"type": "http.response.body"})
