"""The `inference.GRPCInferenceService` methods.

gRPC reads a unary request before its handler runs, and a request here may be huge. So every method is registered as
taking a stream, which is the same on the wire, and reads nothing until the key is checked.
"""

import asyncio
import contextlib
import importlib.metadata
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from lora_cache.errors import InvalidArgumentError, NotFoundError, UnauthenticatedError
from server.context import ServerContext
from server.grpc.calls import Call, authorization, rpc, rpc_status
from server.kserve import kserve_pb2 as pb
from server.kserve.exchange import Exchange, SharedState
from server.kserve.models import MODELS, VERSION, Model, find_model

SERVICE_NAME = "inference.GRPCInferenceService"
MAX_REQUESTS_PER_STREAM = 4096  # Past this many, a client must read answers before more of its requests are read.


def add_kserve(server: grpc.aio.Server, context: ServerContext) -> str:
    """Adds the service to a server, and returns its name for health checks. Reflection cannot describe this service."""
    service = _Service(context)
    unary: dict[str, Any] = {
        "ServerLive": service.server_live,
        "ServerReady": service.server_ready,
        "ModelReady": service.model_ready,
        "ServerMetadata": service.server_metadata,
        "ModelMetadata": service.model_metadata,
        "ModelConfig": service.model_config,
        "RepositoryIndex": service.repository_index,
        "ModelInfer": service.infer,
    }
    handlers: dict[str, Any] = {
        name: grpc.stream_unary_rpc_method_handler(method, None, _serialize) for name, method in unary.items()
    }
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(service.stream_infer, None, _serialize)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])
    return SERVICE_NAME


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


class _Service:
    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._shared = SharedState(context)

    @rpc
    async def server_live(self, _: object, call: Call) -> pb.Verdict:
        return pb.Verdict(yes=self._context.alive)

    @rpc
    async def server_ready(self, _: object, call: Call) -> pb.Verdict:
        return pb.Verdict(yes=self._context.serving)

    @rpc
    async def model_ready(self, _: object, call: Call) -> pb.Verdict:
        try:
            await self._named_model(call)
        except NotFoundError:
            return pb.Verdict(yes=False)
        except UnauthenticatedError:
            pass  # A probe without a key is answered unread, as all the models are ready together.
        return pb.Verdict(yes=self._context.serving)

    @rpc
    async def server_metadata(self, _: object, call: Call) -> pb.ServerMetadata:
        self._check_key(call)
        version = importlib.metadata.version("lora-cache")
        return pb.ServerMetadata(name="lora-cache", version=version, extensions=["model_configuration"])

    @rpc
    async def model_metadata(self, _: object, call: Call) -> pb.ModelMetadata:
        return (await self._named_model(call)).metadata()

    @rpc
    async def model_config(self, _: object, call: Call) -> pb.ModelConfigResponse:
        return (await self._named_model(call)).config()

    @rpc
    async def repository_index(self, _: object, call: Call) -> pb.RepositoryIndex:
        self._check_key(call)
        state = "READY" if self._context.serving else "UNAVAILABLE"
        models = [pb.RepositoryIndex.Model(name=name, version=VERSION, state=state) for name in MODELS]
        return pb.RepositoryIndex(models=models)

    @rpc
    async def infer(self, _: object, call: Call) -> pb.InferResponse:
        self._check_key(call)
        if (exchange := await self._next_exchange(call)) is None:
            raise InvalidArgumentError("the call has no request")
        async with contextlib.aclosing(exchange.responses(on_start=None)) as responses:
            return await anext(responses)

    @rpc
    async def stream_infer(self, _: object, call: Call) -> None:
        """Answers a stream's requests side by side. They start in order, so each can use weights sent before it."""
        self._check_key(call)
        writing, room = asyncio.Lock(), asyncio.Semaphore(MAX_REQUESTS_PER_STREAM)

        async def send(response: pb.InferResponse, error: str = "") -> None:
            async with writing:
                try:
                    await call.write(pb.StreamResponse(infer_response=response, error_message=error))
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    raise asyncio.CancelledError from None  # The client has left.

        async def answer(exchange: Exchange, started: asyncio.Event) -> None:
            try:
                async with contextlib.aclosing(exchange.responses(started.set)) as responses:
                    async for response in responses:
                        await send(response)
            except Exception as error:
                await send(exchange.labelled(pb.InferResponse(), final=True), rpc_status(error)[1])
            finally:
                started.set()
                room.release()

        async with asyncio.TaskGroup() as answers:
            while await room.acquire() and (exchange := await self._next_exchange(call)):
                answers.create_task(answer(exchange, started := asyncio.Event()))
                await started.wait()

    def _check_key(self, call: Call) -> None:
        self._context.access.check(authorization(call), admin=False)

    async def _next_exchange(self, call: Call) -> Exchange | None:
        message = await call.read()
        return Exchange(self._shared, message, authorization(call), call.peer()) if isinstance(message, bytes) else None

    async def _named_model(self, call: Call) -> Model:
        self._check_key(call)
        message = await call.read()
        try:
            model = pb.ModelName.FromString(message if isinstance(message, bytes) else b"")
        except DecodeError:
            raise InvalidArgumentError("the message does not name a model") from None
        return find_model(model.name, model.version)
