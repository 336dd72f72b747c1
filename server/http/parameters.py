"""Reading a JSON body, so that no parameter is ever ignored."""

import asyncio
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from starlette.requests import Request

from lora_cache.errors import DeadlineExceededError
from lora_cache.units import format_bytes
from lora_cache.validation import parse_task_id
from lora_cache.wire import MAX_REQUEST_BYTES
from server.http.replies import BadRequestError, to_json

if TYPE_CHECKING:
    from lora_cache import Engine

BODY_SECONDS = 60
# Parsing holds the GIL, and a value takes many times its text in memory. This leaves room for a million token ids.
MAX_JSON_VALUES = 2_000_000

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
REQUIRED: Any = object()


class Parameters:
    """A JSON object whose members are taken one by one. A null counts as left out."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise BadRequestError(f"{path or 'the body'} must be a JSON object", path or None, code="invalid_type")
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    def take(self, name: str, *types: type, default: Any = None) -> Any:
        value, param = self._values.pop(name, default), self._prefix + name
        if value is REQUIRED:
            raise BadRequestError(f"{param} is required", param, code="missing_required_parameter")
        if value is default or type(value) in types or (type(value) is int and float in types and abs(value) < 1e300):
            return value
        if type(value) is float and int in types and value.is_integer():
            return int(value)
        wanted = " or ".join(_TYPE_NAMES[each] for each in types)
        raise BadRequestError(f"{param} must be {wanted}, not {_shown(value)}", param, code="invalid_type")

    def take_count(self, name: str, least: int, most: int, default: int | None = None) -> Any:
        value, param = self.take(name, int, default=default), self._prefix + name
        if value is not None and not least <= value <= most:
            raise BadRequestError(f"{param} must be from {least} to {most}, not {_shown(value)}", param)
        return value

    def refuse_the_rest(self, neutral: Mapping[str, tuple[object, ...]] | None = None) -> None:
        """`neutral` lists the values at which a parameter that we lack asks for nothing."""
        for name, value in self._values.items():
            if value not in (allowed := (neutral or {}).get(name, ())):
                param = self._prefix + name[:80]
                way_out = f"leave it out, or send {to_json(allowed[0])}" if allowed else "leave it out"
                message = f"the parameter {param!r} is not supported: {way_out}"
                raise BadRequestError(message, param, code="unsupported_parameter")


def _shown(value: object) -> str:
    return _TYPE_NAMES[type(value)] if isinstance(value, list | dict) else f"{json.dumps(value):.80}"


async def read_parameters(request: Request) -> tuple[Parameters, int]:
    """The body, and its size in bytes."""
    body = await read_body(request)
    return parse_parameters(body), len(body)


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


def parse_parameters(body: bytearray) -> Parameters:
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
        raise _too_large(f"{MAX_JSON_VALUES:,} commas and opening brackets")
    try:
        return Parameters(json.loads(body))
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"the body is not valid JSON: {error}", code="invalid_json") from None


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise _too_large(format_bytes(MAX_REQUEST_BYTES))


def _too_large(limit: str) -> BadRequestError:
    return BadRequestError(f"the body has more than {limit}, which is the limit", code="request_too_large", http=413)


async def find_task_id(engine: "Engine", id_or_name: str, *, latest: bool = False) -> int:
    """Without `latest`, a name that another replica has just moved may give its old id."""
    task_id = parse_task_id(id_or_name)
    if task_id is None and (latest or (task_id := engine.known_task_id(id_or_name)) is None):
        # Only the engine's thread knows when and why an adapter left. No name is as long as the cut.
        return await asyncio.to_thread(engine.task_id_of, id_or_name[:300])
    return task_id
