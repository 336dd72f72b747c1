"""Reads and parses a request's JSON body, within limits on its size and on the time that it takes to arrive."""

import json
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from lora_cache.units import format_bytes
from lora_cache.wire import MAX_REQUEST_BYTES
from server.context import ServerContext
from server.http.replies import BadRequestError
from server.limits import SMALL_BODY_BYTES, RequestSizes, body_time_limit, current_claim

T = TypeVar("T")

# The number of JSON values is limited because parsing holds the GIL, and a parsed value takes many times the memory
# of its text. The limit leaves room for a million token ids.
MAX_JSON_VALUES = 2_000_000

# The decoder for large bodies calls Python for each number and object, which lets other threads take the GIL.
_YIELDING_DECODER = json.JSONDecoder(
    parse_int=lambda text: int(text), parse_float=lambda text: float(text), object_hook=lambda members: members
)


async def read_body(request: Request) -> bytearray:
    """Reads the whole body. It counts against the budget as it arrives, so a length that is only declared is free."""
    _check_size(int(request.headers.get("content-length", 0)))
    body, claim = bytearray(), current_claim.get()
    async with body_time_limit():
        async for chunk in request.stream():
            _check_size(size_bytes := len(body) + len(chunk))
            claim.resize(size_bytes)
            body += chunk
    return body


async def parse_body(request: Request, body: bytearray, validate: Callable[[object], T]) -> T:
    """Parses a body, and returns what `validate` makes of it. A large body is handled off the event loop."""
    if len(body) <= SMALL_BODY_BYTES:
        return validate(_parse(lambda: json.loads(body)))
    context: ServerContext = request.state.context
    sizes = RequestSizes.of(context.loaded_engine)
    return await context.run_codec(lambda: validate(_parse(lambda: _parse_large(body, sizes))))


def _parse(parse: Callable[[], object]) -> object:
    try:
        return parse()
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"the body is not valid JSON: {error}", code="invalid_json") from None


def _parse_large(body: bytearray, sizes: RequestSizes) -> object:
    """Counts a body's values, which is many times faster than building them, and parses it if they are few enough."""
    if sum(body.count(mark) for mark in b",[{") > MAX_JSON_VALUES:
        raise _too_large(f"{MAX_JSON_VALUES:,} commas and opening brackets")
    text = body.decode(json.detect_encoding(body), "surrogatepass")
    if (quotes := text.count('"')) // 2 > sizes.json_strings:
        escaped_quotes = text.replace("\\\\", "").count('\\"')
        if (strings := (quotes - escaped_quotes) // 2) > sizes.json_strings:
            raise BadRequestError(
                f"the body has {strings:,} strings and keys; the limit is {sizes.json_strings:,}, as {sizes.describe()}"
            )
    return _YIELDING_DECODER.decode(text)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise _too_large(format_bytes(MAX_REQUEST_BYTES))


def _too_large(limit: str) -> BadRequestError:
    return BadRequestError(f"the body has more than {limit}, which is the limit", code="request_too_large", http=413)
