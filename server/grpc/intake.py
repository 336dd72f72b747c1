"""Checks a gRPC message's size before it is decoded, and follows each call until gRPC has sent its status."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from lora_cache import wire
from lora_cache.errors import InvalidArgumentError, LoraCacheError
from server.context import ServerContext
from server.grpc.calls import Call, rpc_status
from server.grpc.counting import find_long_list
from server.limits import SMALL_BODY_BYTES, BodyClaim, RequestSizes, body_time_limit

Decode = Callable[[bytes], Message]

# These calls stay open while they are idle, so a drain does not wait for them to end.
_STANDING_METHODS = ("/Watch", "/ServerReflectionInfo", "/ModelStreamInfer")
_FRAMING_BYTES = 16  # This is more than protobuf adds to a chunk of an upload.
_QUIET_SECONDS = 0.1
_MOST_QUIET_WAITS = 10


class Intake(grpc.aio.ServerInterceptor):
    """The first stop of every gRPC call."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._handlers: dict[str, Any] = {}
        self._held_calls: set[asyncio.Task[Any]] = set()
        self._closing = False
        self._arrivals = 0

    @property
    def held_calls(self) -> int:
        """How many calls from before the drain are still receiving their request, running or sending their answer."""
        return len(self._held_calls)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        method = details.method
        if method not in self._handlers:
            if (handler := await continuation(details)) is None:
                return None
            self._handlers[method] = self._checked(handler)
        if self._closing:
            self._arrivals += 1
            serialize = self._handlers[method].response_serializer
            return grpc.stream_stream_rpc_method_handler(_wait_for_the_end, None, serialize)
        # gRPC runs the whole call in this task, until its status has been sent.
        if not (self._context.draining or method.endswith(_STANDING_METHODS)) and (task := asyncio.current_task()):
            self._held_calls.add(task)
            task.add_done_callback(self._held_calls.discard)
        return self._handlers[method]

    async def close(self) -> None:
        """Leaves new calls unanswered from now on, and returns when they have stopped coming.

        When gRPC stops, a call that we have accepted gets UNAVAILABLE, but one that is still in gRPC's own queue gets
        CANCELLED, which clients do not retry. Refusing calls at once would keep that queue busy with their retries.
        """
        self._closing = True
        for _ in range(_MOST_QUIET_WAITS):
            arrivals = self._arrivals
            await asyncio.sleep(_QUIET_SECONDS)
            if arrivals == self._arrivals:
                return

    def _checked(self, handler: Any) -> Any:
        """Returns a handler that takes its requests as bytes. KServe's and Ray's already do, and check them."""
        if (decode := handler.request_deserializer) is None or handler.stream_stream:
            return handler

        async def take_one(_: object, call: Call) -> Any:
            with self._context.bodies.claim() as claim:
                try:
                    request = await self._receive(decode, call, claim)
                except LoraCacheError as error:
                    status = rpc_status(error)
                else:
                    return await (handler.unary_unary or handler.unary_stream)(request, call)
            await call.abort(*status)  # Inside `except`, this would keep the message until a garbage collection.

        async def take_many(parts: AsyncIterator[bytes], call: Call) -> Any:
            return await handler.stream_unary(_DecodedParts(decode, parts), call)

        # A request is read as a stream, which is the same on the wire. Otherwise gRPC would wait for it for ever.
        take, serialize = take_many if handler.stream_unary else take_one, handler.response_serializer
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(take, None, serialize)
        return grpc.stream_unary_rpc_method_handler(take, None, serialize)

    async def _receive(self, decode: Decode, call: Call, claim: BodyClaim) -> Message:
        async with body_time_limit():
            encoded = await call.read()
        if not isinstance(encoded, bytes):
            raise InvalidArgumentError("the call has no request")
        if len(encoded) <= SMALL_BODY_BYTES:
            return _decode(decode, encoded)
        claim.resize(wire.check_message_size(len(encoded)))
        sizes = RequestSizes.of(self._context.loaded_engine)
        return await self._context.run_codec(lambda: _decode_large(decode, encoded, sizes))


class _DecodedParts(AsyncIterator[Message]):
    """The messages of an upload. gRPC's iterator is not started early, as it warns if it then goes unread."""

    def __init__(self, decode: Decode, parts: AsyncIterator[bytes]) -> None:
        self._decode, self._parts = decode, parts

    async def __anext__(self) -> Message:
        if len(encoded := await anext(aiter(self._parts))) > wire.MAX_REQUEST_BYTES + _FRAMING_BYTES:
            wire.check_message_size(len(encoded))
        return _decode(self._decode, encoded)


async def _wait_for_the_end(_: object, call: Call) -> None:
    await asyncio.Event().wait()


def _decode(decode: Decode, encoded: bytes) -> Message:
    try:
        return decode(encoded)
    except DecodeError as error:
        raise InvalidArgumentError(f"the request is not valid: {error}") from None


def _decode_large(decode: Decode, encoded: bytes, sizes: RequestSizes) -> Message:
    if len(encoded) > sizes.message_bytes:
        raise InvalidArgumentError(
            f"the request takes {len(encoded):,} bytes; the limit is {sizes.message_bytes:,}, as {sizes.describe()}"
        )

    def count_and_decode(encoded: bytes) -> Message:
        if name := find_long_list(encoded, decode(b""), sizes.list_items):
            raise InvalidArgumentError(f"there are over {sizes.list_items:,} items in {name}, but {sizes.describe()}")
        return decode(encoded)

    return _decode(count_and_decode, encoded)
