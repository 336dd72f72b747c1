"""Runs the gRPC port, with our service, health checks, reflection and any other service that it is given."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lora_cache.errors import InvalidArgumentError, LoraCacheError
from lora_cache.security import Tls
from lora_cache.v1 import lora_cache_pb2 as pb
from lora_cache.v1.lora_cache_pb2_grpc import add_LoraCacheServicer_to_server
from server.access import Access
from server.caller import current_tenant
from server.context import ServerContext
from server.grpc.calls import Call, find_authorization, rpc_status
from server.grpc.intake import Intake
from server.grpc.service import LoraCacheService
from server.limits import ConnectionLimits

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["LoraCache"].full_name
DEFAULT_MAX_MESSAGE_BYTES = 1 << 30  # The default is large because KServe sends weights as one message.
HANDSHAKE_SECONDS = 20.0

# A function that adds another service to the port, and returns the service's name.
AddService = Callable[[grpc.aio.Server, ServerContext], str]

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise a second server could share the port, and get half of the calls.
    # A client that vanishes without closing its connection must not keep its requests and uploads.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # Our clients ping us every 20 seconds.
    ("grpc.max_connection_idle_ms", 300_000),  # A client connects again by itself for its next call.
    # By default gRPC starts to drop calls when 1,000 wait to be accepted. The engine's queue is the limit here.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class GrpcFront:
    def __init__(self, context: ServerContext, host: str, port: int, tls: Tls | None, max_message_bytes: int) -> None:
        self.port = port
        self._context, self._host = context, host
        self._options = [*_OPTIONS, ("grpc.max_receive_message_length", min(max_message_bytes, 2**31 - 1))]
        self._services = [health.OVERALL_HEALTH, SERVICE_NAME]
        self.intake = Intake(context)
        self._credentials = None
        if tls:
            ca, key, cert = tls.read()
            assert key and cert
            self._credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=ca is not None)

    async def start(self, other_services: Sequence[AddService]) -> None:
        self._health, access = health.aio.HealthServicer(), self._context.access
        gates = [_Gate(access, self._health)] if access.needs_key(admin=False) else []
        options = [
            *self._options,
            ("grpc.max_allowed_incoming_connections", ConnectionLimits.from_open_files().grpc),
            ("grpc.server_handshake_timeout_ms", int(HANDSHAKE_SECONDS * 1000)),
        ]
        self._server = server = grpc.aio.server(options=options, interceptors=[*gates, self.intake])
        if relay := self._context.relay:
            server.add_generic_rpc_handlers([relay.grpc_handler])
        else:
            add_LoraCacheServicer_to_server(LoraCacheService(self._context), server)  # type: ignore[arg-type]
            self._services += [add_service(server, self._context) for add_service in other_services]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        await self.set_health(serving=False)
        address = join_address(self._host, self.port)
        try:
            secure = self._credentials
            self.port = server.add_secure_port(address, secure) if secure else server.add_insecure_port(address)
        except RuntimeError:
            raise InvalidArgumentError(f"cannot listen on {address}") from None
        await server.start()

    async def set_health(self, *, serving: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for service in self._services:
            await self._health.set(service, answers.SERVING if serving else answers.NOT_SERVING)

    async def stop(self) -> None:
        """Stops listening, and ends the calls that are left with UNAVAILABLE."""
        await self._health.enter_graceful_shutdown()
        if self._context.draining:
            await self.intake.close()
        await self._server.stop(None)


class _Gate(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks a key before any message is read, and answers its health checks unread.

    Otherwise gRPC would hold a whole message, however large, before a handler saw the key.
    """

    def __init__(self, access: Access, health_service: Any) -> None:
        self._access, self._health = access, health_service

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        service, _, method = details.method.lstrip("/").partition("/")
        if handler is None or service.startswith("inference."):  # KServe's methods check the key themselves.
            return handler
        try:
            current_tenant.set(self._access.check(find_authorization(details.invocation_metadata), admin=False))
        except LoraCacheError as refusal:
            status = rpc_status(refusal)
        else:
            return handler

        async def answer(_: object, call: Call) -> None:
            if service != health.SERVICE_NAME:
                await call.abort(*status)
            # The services are all as healthy as each other, so it does not matter which one was asked about.
            if method == "Watch":
                await self._health.Watch(health_pb2.HealthCheckRequest(), call)
            else:
                await call.write(await self._health.Check(health_pb2.HealthCheckRequest(), call))

        return grpc.stream_stream_rpc_method_handler(answer, response_serializer=handler.response_serializer)
