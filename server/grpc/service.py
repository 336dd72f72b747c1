"""The LoraCache gRPC service. It only translates: every decision is the engine's."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, cast

from lora_cache import wire
from lora_cache.engine import handle_of
from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import Completion
from lora_cache.v1 import lora_cache_pb2 as pb
from server.context import ServerContext
from server.grpc.calls import Call, authorization, rpc
from server.limits import release_body
from server.names import find_task_id
from server.staging import UploadHeader, stall_limit

if TYPE_CHECKING:
    from lora_cache import Engine
    from lora_cache.engine.generation import Generation, Generations

_INLINE_POSITIONS = 256  # The alternatives of more tokens than this are encoded off the event loop.
_TWO_ADAPTERS = "set lora_task_id or adapter_name, not both"


class LoraCacheService:
    """The service's methods. gRPC cancels one's task when its client cancels, disconnects or passes its deadline."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context

    @rpc
    async def Generate(self, request: pb.GenerateRequest, call: Call) -> pb.GenerateResponse:
        with self._context.call(authorization(call)) as engine:
            if request.n > 1:
                raise InvalidArgumentError("Generate gives one answer: for an n over 1, call GenerateStream")
            generation = cast("Generation", await self._submit(engine, request))
            return await self._encode(await generation.result_async())

    @rpc
    async def GenerateStream(self, request: pb.GenerateRequest, call: Call) -> None:
        with self._context.call(authorization(call)) as engine:
            generation = await self._submit(engine, request)
            try:
                # This writes instead of yielding, because gRPC leaves a cancelled generator to the garbage collector.
                async for delta in generation:
                    await call.write(await self._encode(delta) if _is_large(delta) else wire.encode_completion(delta))
            finally:
                generation.cancel()

    @rpc
    async def Classify(self, request: pb.ClassifyRequest, call: Call) -> pb.ClassifyResponse:
        with self._context.call(authorization(call)) as engine:
            task_id = await _task_id_in(request, engine)

            def submit() -> "Generation":
                prompt = wire.decode_prompt(request)
                return handle_of(engine).submit_classification(
                    prompt, task_id, request.model, request.cache_salt, digest=request.adapter_digest
                )

            generation = await self._context.submit(submit, request.ByteSize(), task_id)
            release_body()
            return wire.encode_classification(await generation.classification_async())

    async def _encode(self, completion: Completion) -> pb.GenerateResponse:
        if _is_large(completion):
            return await self._context.run_codec(lambda: wire.encode_completion(completion))
        return wire.encode_completion(completion)

    async def _submit(self, engine: "Engine", request: pb.GenerateRequest) -> "Generation | Generations":
        task_id = await _task_id_in(request, engine)

        def submit() -> "Generation | Generations":
            return engine.submit(
                wire.decode_prompt(request),
                lora_task_id=task_id,
                sampling=wire.decode_sampling(request.sampling),
                model=request.model,
                cache_salt=request.cache_salt,
                adapter_digest=request.adapter_digest,
                n=request.n if request.n > 1 else None,
            )

        generation = await self._context.submit(submit, request.ByteSize(), task_id)
        release_body()
        return generation

    @rpc
    async def UploadAdapter(self, parts: AsyncIterator[pb.UploadAdapterRequest], call: Call) -> pb.Adapter:
        with self._context.call(authorization(call), admin=True):
            async with stall_limit():
                first = await anext(parts := aiter(parts), None)
            if first is None or not first.HasField("header"):
                raise InvalidArgumentError("the first message of an upload must be its header")
            header = UploadHeader(
                config=first.header.config,
                text=dict(first.header.text_files),
                weights_bytes=first.header.weights_bytes,
                lora_task_id=first.header.lora_task_id if first.header.HasField("lora_task_id") else None,
                name=first.header.name,
                replace=first.header.replace,
                model=first.header.model,
            )
            return wire.encode_adapter(await self._context.receive_upload(header, _weights(parts)))

    @rpc
    async def GetAdapter(self, request: pb.GetAdapterRequest, call: Call) -> pb.Adapter:
        with self._context.call(authorization(call)) as engine:
            if request.adapter_name and request.lora_task_id:
                raise InvalidArgumentError(_TWO_ADAPTERS)
            adapter = request.adapter_name or request.lora_task_id
            return wire.encode_adapter(await self._context.call_on_adapter(engine.get_adapter, adapter))

    @rpc
    async def ListAdapters(self, request: pb.ListAdaptersRequest, call: Call) -> pb.ListAdaptersResponse:
        size = min(request.page_size or wire.DEFAULT_PAGE_SIZE, wire.MAX_PAGE_SIZE)
        with self._context.call(authorization(call)):
            after = _last_id(request.page_token)
            found, warnings = await self._context.list_adapters(after=after, limit=size + 1, name=request.name)
        return pb.ListAdaptersResponse(
            adapters=map(wire.encode_adapter, found[:size]),
            next_page_token=str(found[size - 1].lora_task_id) if len(found) > size else "",
            warnings=warnings,
        )

    @rpc
    async def DeleteAdapter(self, request: pb.DeleteAdapterRequest, call: Call) -> pb.DeleteAdapterResponse:
        with self._context.call(authorization(call), admin=True) as engine:
            await self._context.call_on_adapter(engine.delete_adapter, request.lora_task_id)
        return pb.DeleteAdapterResponse()

    @rpc
    async def PinAdapter(self, request: pb.PinAdapterRequest, call: Call) -> pb.Adapter:
        with self._context.call(authorization(call), admin=True) as engine:
            if (tier := wire.decode_tier(request.tier)) is None:
                return wire.encode_adapter(
                    await self._context.call_on_adapter(engine.unpin_adapter, request.lora_task_id)
                )
            return wire.encode_adapter(
                await self._context.call_on_adapter(engine.pin_adapter, request.lora_task_id, tier)
            )

    @rpc
    async def GetAdapterHistory(self, request: pb.GetAdapterHistoryRequest, call: Call) -> pb.GetAdapterHistoryResponse:
        with self._context.call(authorization(call)) as engine:
            versions = await self._context.call_on_adapter(engine.adapter_history, request.lora_task_id)
        return wire.encode_history(versions)

    @rpc
    async def RollbackAdapter(self, request: pb.RollbackAdapterRequest, call: Call) -> pb.Adapter:
        with self._context.call(authorization(call), admin=True) as engine:
            adapter = await self._context.call_on_adapter(
                engine.rollback_adapter, request.lora_task_id, digest=request.digest
            )
        return wire.encode_adapter(adapter)

    @rpc
    async def RenameAdapter(self, request: pb.RenameAdapterRequest, call: Call) -> pb.Adapter:
        with self._context.call(authorization(call), admin=True) as engine:
            adapter = await self._context.call_on_adapter(
                engine.rename_adapter, request.lora_task_id, request.name, replace=request.replace
            )
        return wire.encode_adapter(adapter)

    @rpc
    async def GetCacheStats(self, request: pb.GetCacheStatsRequest, call: Call) -> pb.CacheStats:
        with self._context.call(authorization(call)) as engine:
            return wire.encode_stats(await asyncio.to_thread(engine.stats))

    @rpc
    async def GetUsage(self, request: pb.GetUsageRequest, call: Call) -> pb.GetUsageResponse:
        with self._context.call(authorization(call)) as engine:
            return await asyncio.to_thread(lambda: wire.encode_usage(engine.usage()))


async def _task_id_in(request: pb.GenerateRequest | pb.ClassifyRequest, engine: "Engine") -> int | None:
    if not request.adapter_name:
        return request.lora_task_id if request.HasField("lora_task_id") else None
    if request.HasField("lora_task_id"):
        raise InvalidArgumentError(_TWO_ADAPTERS)
    return await find_task_id(engine, request.adapter_name)


def _is_large(completion: Completion) -> bool:
    return len(completion.top_logprobs) + len(completion.prompt_top_logprobs) > _INLINE_POSITIONS


async def _weights(parts: AsyncIterator[pb.UploadAdapterRequest]) -> AsyncIterator[bytes]:
    async for part in parts:
        if not part.HasField("weights"):
            found = "a second header" if part.HasField("header") else "an empty message"
            raise InvalidArgumentError(f"only weights may follow the header of an upload, not {found}")
        wire.check_message_size(len(chunk := part.weights))
        yield chunk


def _last_id(page_token: str) -> int | None:
    """Reads a page token. It is the last task id of the page before, so that paging survives uploads and deletes."""
    if not page_token:
        return None
    if not re.fullmatch("[0-9]{1,20}", page_token) or int(page_token) > wire.MAX_TASK_ID:
        raise InvalidArgumentError(f"{page_token!r:.80} is not a page_token of this server")
    return int(page_token)
