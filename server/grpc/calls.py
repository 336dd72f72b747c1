"""Helpers for all the gRPC services: finding a call's key, and turning an error into a status."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import grpc

from lora_cache.errors import LoraCacheError
from server.caller import REQUEST_ID_HEADER, take_request_id

logger = logging.getLogger("lora_cache")

# gRPC may drop a status whose metadata passes 8 KiB, and percent-encoding can triple each byte.
MAX_DETAILS_BYTES = 2400

Call: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


def authorization(call: Call) -> str | None:
    return find_authorization(call.invocation_metadata())


def find_authorization(metadata: Any) -> str | None:
    return _find(metadata, "authorization")


def _find(metadata: Any, wanted: str) -> str | None:
    return next((value for name, value in metadata or () if name == wanted), None)


def rpc(
    handler: Callable[[Any, _Request, Call], Awaitable[_Response]],
) -> Callable[[Any, _Request, Call], Awaitable[_Response]]:
    """Wraps a service's method, so that the call has a request id, and an error ends it with the matching status."""

    @functools.wraps(handler)
    async def handle(self: Any, request: _Request, call: Call) -> _Response:
        try:
            request_id = take_request_id(_find(call.invocation_metadata(), REQUEST_ID_HEADER))
            call.set_trailing_metadata(((REQUEST_ID_HEADER, request_id),))
            return await handler(self, request, call)
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None  # The client left while we were writing to it.
        except Exception as error:
            status = rpc_status(error)
        await call.abort(*status)

    return handle


def rpc_status(error: Exception) -> tuple[grpc.StatusCode, str]:
    """Returns an error's status and text. A long text loses its middle, as the cause and the advice are at its ends."""
    if not isinstance(error, LoraCacheError):
        logger.error("a call failed", exc_info=error)
        error = LoraCacheError(f"the server failed with {type(error).__name__}; see its log")
    encoded = str(error).encode(errors="backslashreplace")
    if len(encoded) > MAX_DETAILS_BYTES:
        encoded = encoded[: MAX_DETAILS_BYTES // 2] + b" ... " + encoded[-MAX_DETAILS_BYTES // 2 :]
    return grpc.StatusCode[error.status], encoded.decode(errors="ignore")
