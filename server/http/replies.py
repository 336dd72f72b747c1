"""JSON replies, and errors in OpenAI's shape. Under /v2, an error is only its message, as KServe has it."""

import json
import logging
from collections.abc import Awaitable
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Scope, Send

from lora_cache.errors import InvalidArgumentError, LoraCacheError
from server.caller import REQUEST_ID_HEADER

logger = logging.getLogger("lora_cache")

# The JSON is ASCII only, because some clients split a stream of events at every Unicode line separator. An iterator
# is written as an array.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False, default=list).encode
EVENT_END = b"\n\n"

# For each gRPC status, this gives the HTTP status, and OpenAI's type and code.
_KINDS = {
    "INVALID_ARGUMENT": (400, "invalid_request_error", "invalid_argument"),
    "UNAUTHENTICATED": (401, "authentication_error", "invalid_api_key"),
    "PERMISSION_DENIED": (403, "permission_error", "permission_denied"),
    "NOT_FOUND": (404, "invalid_request_error", "model_not_found"),
    "DEADLINE_EXCEEDED": (408, "invalid_request_error", "timeout"),
    "ALREADY_EXISTS": (409, "invalid_request_error", "already_exists"),
    "RESOURCE_EXHAUSTED": (429, "rate_limit_error", "rate_limit_exceeded"),
    "CANCELLED": (499, "invalid_request_error", "cancelled"),
    "UNAVAILABLE": (503, "server_error", "unavailable"),
}
_FAULT = (500, "server_error", "internal_error")
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    409: {"x-should-retry": "false"},  # OpenAI's clients take a 409 for a lock, and would try again.
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class BadRequestError(InvalidArgumentError):
    """An invalid argument, with the `param`, `code` and status that its HTTP reply should have."""

    def __init__(self, message: str, param: str | None = None, *, code: str = "invalid_argument", http: int = 400):
        super().__init__(message)
        self.param, self.code, self.http = param, code, http


def json_reply(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def returning_request_id(send: Send, request_id: str) -> Send:
    """Returns a `send` that adds the request id to the reply's headers."""

    def send_with_id(message: Message) -> Awaitable[None]:
        if "status" in message:
            message = {**message, "headers": [*message["headers"], (REQUEST_ID_HEADER.encode(), request_id.encode())]}
        return send(message)

    return send_with_id


def with_task_id_as_text(fields: dict[str, Any]) -> dict[str, Any]:
    """Turns `lora_task_id` into a string, because JavaScript would round a 64-bit number."""
    return fields | {"lora_task_id": str(fields["lora_task_id"])}


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """Returns the status and the body of an error's reply. An unexpected error is logged, and its text is hidden."""
    if not isinstance(error, LoraCacheError):
        logger.error("an HTTP request failed", exc_info=error)
        error = LoraCacheError(f"the server failed with {type(error).__name__}; see its log")
    (status, kind, code), param = _KINDS.get(error.status, _FAULT), None
    if isinstance(error, BadRequestError):
        status, code, param = error.http, error.code, error.param
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def send_events(events: bytes, scope: Scope, send: Send) -> Awaitable[None]:
    """Sends whole events of a stream, and counts them so that an error that follows can be numbered."""
    scope["state"]["sent_events"] = scope["state"].get("sent_events", 0) + events.count(EVENT_END)
    return send({"type": "http.response.body", "body": events, "more_body": True})


def error_ending(error: Exception, scope: Scope) -> str:
    """Returns the last events of a stream that an error has ended, in the shape of the request's API."""
    body = _shaped(error, path := scope["path"])[1]
    if path == "/v1/responses":  # Its error event is flat, but OpenAI's client raises only for the member `error`.
        own = {"type": "error", "sequence_number": scope["state"].get("sent_events", 0)}
        return f"event: error\ndata: {to_json(body['error'] | body | own)}\n\n"
    return f"data: {to_json(body)}\n\n" + ("" if _is_kserve(path) else "data: [DONE]\n\n")


def error_reply(error: Exception, path: str = "") -> Response:
    status, body = _shaped(error, path)
    return json_reply(body, status, _HEADERS.get(status))


def _shaped(error: Exception, path: str) -> tuple[int, dict[str, Any]]:
    status, body = describe_error(error)
    return status, {"error": body["error"]["message"]} if _is_kserve(path) else body


def _is_kserve(path: str) -> bool:
    return path.startswith("/v2/")
