"""Who is calling, and the call's request id. Both follow the task that serves the call."""

import os
import re
from contextvars import ContextVar
from urllib.parse import quote

from lora_cache.validation import MAX_REQUEST_ID_CHARACTERS
from lora_cache.validation import REQUEST_ID_HEADER as REQUEST_ID_HEADER

_PRINTABLE = bytes(range(ord(" "), ord("~") + 1))
REQUEST_ID = re.compile(f"[ -~]{{1,{MAX_REQUEST_ID_CHARACTERS}}}")

current_tenant: ContextVar[str] = ContextVar("current_tenant")  # It is empty for the operator, and unset outside calls.
current_request_id: ContextVar[str] = ContextVar("current_request_id", default="")


def take_request_id(sent: str | None) -> str:
    """Makes the id that a client sent, or else a new one, the current call's, and returns it.

    A proxy may add the header without the client's knowledge, so an odd id is escaped and cut, and never refused.
    """
    escaped = quote(sent or "", _PRINTABLE, "latin-1", "backslashreplace")[:MAX_REQUEST_ID_CHARACTERS].strip()
    current_request_id.set(request_id := escaped or os.urandom(16).hex())
    return request_id
