"""Reads a request's body, within limits on its size and on the time that it takes to arrive."""

import asyncio
import json

from starlette.requests import Request

from lora_cache.errors import DeadlineExceededError
from lora_cache.units import format_bytes
from lora_cache.wire import MAX_REQUEST_BYTES
from server.http.replies import BadRequestError

BODY_SECONDS = 60
# The number of JSON values is limited because parsing holds the GIL, and a parsed value takes many times the memory
# of its text. The limit leaves room for a million token ids.
MAX_JSON_VALUES = 2_000_000


async def read_body(request: Request) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        raise DeadlineExceededError(f"the body did not arrive within {BODY_SECONDS} seconds") from None
    return body


def parse_json(body: bytearray) -> object:
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
        raise _too_large(f"{MAX_JSON_VALUES:,} commas and opening brackets")
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"the body is not valid JSON: {error}", code="invalid_json") from None


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise _too_large(format_bytes(MAX_REQUEST_BYTES))


def _too_large(limit: str) -> BadRequestError:
    return BadRequestError(f"the body has more than {limit}, which is the limit", code="request_too_large", http=413)
