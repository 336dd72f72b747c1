"""How a front passes on a replica's stream of events."""

import asyncio
import json

import pytest

from lora_cache import UnavailableError
from server.http.replies import error_ending
from server.ray.http_relay import pass_events

WHOLE = b'event: a\ndata: {"sequence_number":0}\n\nevent: b\ndata: {"sequence_number":1}\n\n'


@pytest.mark.parametrize("piece_bytes", [1, 7, 1000])
def test_a_stream_that_breaks_in_an_event_ends_with_whole_events_and_a_numbered_error(piece_bytes):
    scope, sent, received = {"path": "/v1/responses", "state": {}}, [], WHOLE + b'event: c\ndata: {"seq'

    async def pieces():
        for start in range(0, len(received), piece_bytes):
            yield received[start : start + piece_bytes]
        raise ConnectionResetError

    async def send(message):
        sent.append(message["body"])

    with pytest.raises(ConnectionResetError):
        asyncio.run(pass_events(pieces(), scope, send))
    assert b"".join(sent) == WHOLE
    ending = error_ending(UnavailableError("the replica is gone"), scope)
    assert json.loads(ending.partition("data: ")[2])["sequence_number"] == 2
