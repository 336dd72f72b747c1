"""Who is calling, and the call's request id. Both follow the task that serves the call."""

import os
import re
from contextvars import ContextVar

from lora_cache.errors import InvalidArgumentError

REQUEST_ID_HEADER = "x-request-id"
_MAX_REQUEST_ID_CHARACTERS = 256
REQUEST_ID = re.compile(f"[ -~]{{1,{_MAX_REQUEST_ID_CHARACTERS}}}")

current_tenant: ContextVar[str] = ContextVar("current_tenant")  # It is empty for the operator, and unset outside calls.
current_request_id: ContextVar[str] = ContextVar("current_request_id", default="")


def take_request_id(sent: str | None) -> str:
    """Makes the id that a client sent, or else a new one, the current call's, and returns it."""
    if sent and not REQUEST_ID.fullmatch(sent):
        raise InvalidArgumentError(
            f"{REQUEST_ID_HEADER} must be at most {_MAX_REQUEST_ID_CHARACTERS} printable ASCII characters"
        )
    current_request_id.set(request_id := sent or os.urandom(16).hex())
    return request_id
