"""The LoraCache service at a front: it finds a call's adapter, and passes the bytes to a replica and back."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from lora_cache import wire
from lora_cache.client.common import Target
from lora_cache.errors import InvalidArgumentError
from lora_cache.v1 import lora_cache_pb2 as pb
from server.caller import REQUEST_ID_HEADER, current_request_id
from server.context import ServerContext
from server.grpc.calls import Call, authorization, rpc
from server.grpc.front import SERVICE_NAME
from server.ray.affinity import Addresses
from server.ray.replicas import Replicas
from server.ray.totals import from_each, total_stats, total_usage
from server.staging import stall_limit

_METHODS = pb.DESCRIPTOR.services_by_name["LoraCache"].methods_by_name
_ADMIN_METHODS = ("UploadAdapter", "DeleteAdapter", "PinAdapter", "RollbackAdapter", "RenameAdapter")
_CHANNEL_OPTIONS = {"grpc.enable_http_proxy": 0}


def _total_usage(by_replica: Mapping[str, pb.GetUsageResponse]) -> pb.GetUsageResponse:
    tenants: Any = total_usage(asdict(each) for answer in by_replica.values() for each in wire.decode_usage(answer))
    return pb.GetUsageResponse(tenants=tenants)


# These calls go to every replica, and the answers are added up.
_TOTALS: dict[str, Callable[[Any], Message]] = {"GetCacheStats": total_stats, "GetUsage": _total_usage}


class _Connection:
    def __init__(self, address: str) -> None:
        self.target = target = Target(address, None, None)
        target.channel_options = [*(dict(target.channel_options) | _CHANNEL_OPTIONS).items()]
        self.channel, self.blocking_channel = target.open_channel(grpc.aio), target.open_channel(grpc)


class GrpcRelay:
    def __init__(self, context: ServerContext, replicas: Replicas) -> None:
        self._context, self._replicas = context, replicas
        self._connections: dict[str, _Connection] = {}
        # Every method is registered as a stream of bytes in each direction, which looks the same on the wire.
        self.handler = grpc.method_handlers_generic_handler(
            SERVICE_NAME, {name: grpc.stream_stream_rpc_method_handler(self._handler_of(name)) for name in _METHODS}
        )

    def _handler_of(self, name: str) -> Any:
        async def handle(_: object, call: Call) -> None:
            await self._relay(_METHODS[name], call)

        return handle

    @rpc
    async def _relay(self, method: MethodDescriptor, call: Call) -> None:
        with self._context.admitted(authorization(call), admin=method.name in _ADMIN_METHODS):
            async with stall_limit():
                if not isinstance(first := await call.read(), bytes):
                    raise InvalidArgumentError("the call has no request")
            if method.name in _TOTALS:
                return await call.write(await self._total(method, call))
            async with self._replicas.choose(_adapter_of(method, first)) as (replica, addresses):
                connection = await self._connect(replica, addresses)
                with connection.target.calling():
                    await (_pass_upload if method.client_streaming else _pass_call)(connection, method, first, call)

    async def _total(self, method: MethodDescriptor, call: Call) -> bytes:
        async def ask(replica: str, addresses: Addresses) -> Any:
            connection = await self._connect(replica, addresses)
            with connection.target.calling():
                send = connection.channel.unary_unary(_path(method))
                answer = await send(b"", metadata=_metadata(call))
                return message_factory.GetMessageClass(method.output_type).FromString(answer)

        total = await asyncio.to_thread(_TOTALS[method.name], await from_each(self._replicas.running, ask))
        return total.SerializeToString()

    async def _connect(self, replica: str, addresses: Addresses) -> _Connection:
        """Returns the connection to a replica. Opening a new one also closes those to replicas that have gone."""
        if replica not in self._connections:
            gone = self._connections.keys() - self._replicas.running.keys()
            unused = [self._connections.pop(each) for each in gone if not self._replicas.loads.calls[each]]
            self._connections[replica] = _Connection(addresses.grpc)
            for connection in unused:
                connection.blocking_channel.close()
                await connection.channel.close()
        return self._connections[replica]


def _adapter_of(method: MethodDescriptor, first: bytes) -> int | str | None:
    wire.check_message_size(len(first))
    try:
        request: Any = message_factory.GetMessageClass(method.input_type).FromString(first)
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a {method.input_type.name}") from None
    if method.client_streaming:
        request = request.header
    if name := getattr(request, "adapter_name", ""):
        return str(name)
    if (field := request.DESCRIPTOR.fields_by_name.get("lora_task_id")) is None:
        return getattr(request, "name", None) or None
    if field.has_presence and not request.HasField(field.name):
        return getattr(request, "name", None)
    return int(request.lora_task_id)


async def _pass_call(connection: _Connection, method: MethodDescriptor, request: bytes, call: Call) -> None:
    """Relays a call. A client that cancels, leaves or passes its deadline cancels this task, and so the call too."""
    answers = connection.channel.unary_stream(_path(method))(request, metadata=_metadata(call))
    try:
        async for answer in answers:
            await call.write(answer)
    finally:
        answers.cancel()


async def _pass_upload(connection: _Connection, method: MethodDescriptor, header: bytes, call: Call) -> None:
    """Relays an upload. It uses the blocking channel, because grpc.aio may lose a refusal that comes in mid-stream."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def messages() -> Iterator[bytes]:
        yield header
        with contextlib.suppress(Exception):  # If the client leaves, the replica refuses the short upload.
            while isinstance(chunk := asyncio.run_coroutine_threadsafe(call.read(), loop).result(), bytes):
                yield chunk

    upload = connection.blocking_channel.stream_unary(_path(method)).future(messages(), metadata=_metadata(call))
    upload.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
    try:
        await ended.wait()
        await call.write(upload.result())
    finally:
        upload.cancel()


def _path(method: MethodDescriptor) -> str:
    return f"/{SERVICE_NAME}/{method.name}"


def _metadata(call: Call) -> tuple[tuple[str, str], ...]:
    passed = {"authorization": authorization(call), REQUEST_ID_HEADER: current_request_id.get()}
    return tuple((name, value) for name, value in passed.items() if value)
