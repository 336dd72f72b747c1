"""The client for asyncio programs."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar, Unpack, overload

import grpc

from lora_cache import wire
from lora_cache.adapters.sources import AdapterSource
from lora_cache.client.blocking import Client
from lora_cache.client.common import Listing, Target, found_adapter, pin_request, rename_request, rollback_request
from lora_cache.client.request import Request
from lora_cache.errors import RequestCancelledError
from lora_cache.messages import (
    Adapter,
    CacheStats,
    Classification,
    Completion,
    Prompt,
    RequestOptions,
    Sampling,
    TenantUsage,
    Tier,
    Version,
)
from lora_cache.security import Tls
from lora_cache.v1 import lora_cache_pb2 as pb
from lora_cache.v1.lora_cache_pb2_grpc import LoraCacheStub
from lora_cache.validation import check_adapter

Result = TypeVar("Result", Completion, list[Completion])


@contextmanager
def _awaiting(target: Target, request_id: str = "") -> Iterator[None]:
    """Translates the errors of an awaited call.

    For a cancelled call, grpc.aio raises CancelledError even in a task that nobody has cancelled. That case becomes
    RequestCancelledError.
    """
    try:
        with target.calling(request_id):
            yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RequestCancelledError("the request was cancelled") from None


class AsyncRemoteGeneration(Generic[Result]):
    """A request under way on a server. Use `async for` or await its result. Stopping early cancels it."""

    def __init__(self, call: Any, target: Target, request: Request) -> None:
        self._call, self._target, self._request = call, target, request

    async def __aiter__(self) -> AsyncGenerator[Completion, None]:
        with self._reading():
            async for response in self._call:
                yield self._request.decode(self._request.checked(response))

    async def result_async(self) -> Result:
        with self._reading():
            responses = [self._request.checked(response) async for response in self._call]
        result: Result = self._request.join(responses)
        return result

    def cancel(self) -> None:
        """Frees all that the request holds. Does nothing once it has ended."""
        self._call.cancel()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with _awaiting(self._target, self._request.id):
                yield
            self._request.check_end()
        finally:
            self.cancel()


class AsyncClient:
    """A `Client` whose methods are awaited. It belongs to the event loop of its first call."""

    def __init__(self, address: str = "127.0.0.1:50051", *, api_key: str | None = None, tls: Tls | None = None) -> None:
        self._target = Target(address, api_key, tls)
        self._channel: Any = None
        self._blocking_client = partial(Client, address, api_key=api_key, tls=tls)

    @cached_property
    def _stub(self) -> Any:
        with self._target.calling():
            self._channel = self._target.open_channel(grpc.aio)
        return LoraCacheStub(self._channel)

    @overload
    def submit(
        self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]
    ) -> AsyncRemoteGeneration[Completion]: ...
    @overload
    def submit(
        self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]
    ) -> AsyncRemoteGeneration[list[Completion]]: ...
    def submit(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | str | None = None,
        sampling: Sampling | None = None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
        n: int | None = None,
        request_id: str = "",
    ) -> AsyncRemoteGeneration[Any]:
        request = Request(
            self._target, prompt, lora_task_id, sampling, model, cache_salt, timeout, adapter_digest, n, request_id
        )
        return self._start(request)

    @overload
    async def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]) -> Completion: ...
    @overload
    async def generate(self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]) -> list[Completion]: ...
    async def generate(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | str | None = None,
        sampling: Sampling | None = None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
        n: int | None = None,
        request_id: str = "",
    ) -> Completion | list[Completion]:
        request = Request(
            self._target, prompt, lora_task_id, sampling, model, cache_salt, timeout, adapter_digest, n, request_id
        )
        if n is not None:
            answers: list[Completion] = await self._start(request).result_async()
            return answers
        with _awaiting(self._target, request.id):
            return request.decode(request.checked(await self._stub.Generate(request.message, **request.options)))

    async def stream(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | str | None = None,
        sampling: Sampling | None = None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
        n: int | None = None,
        request_id: str = "",
    ) -> AsyncGenerator[Completion, None]:
        request = Request(
            self._target, prompt, lora_task_id, sampling, model, cache_salt, timeout, adapter_digest, n, request_id
        )
        async with aclosing(self._start(request).__aiter__()) as deltas:
            async for delta in deltas:
                yield delta

    async def classify(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | str,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
        request_id: str = "",
    ) -> Classification:
        request = Request(
            self._target, prompt, lora_task_id, None, model, cache_salt, timeout, adapter_digest, None, request_id
        )
        with _awaiting(self._target, request.id):
            response = await self._stub.Classify(wire.as_classify_request(request.message), **request.options)
        return wire.decode_classification(response, request.id)

    async def upload_adapter(
        self,
        source: AdapterSource,
        *,
        lora_task_id: int | str | None = None,
        name: str = "",
        replace: bool = False,
        model: str = "",
    ) -> Adapter:
        # Uploads go through a blocking client. When a server refuses in mid-stream, grpc.aio may replace the status
        # with "Internal error from Core". Leaving the block cancels the upload.
        with self._target.calling(), self._blocking_client() as client:
            return await asyncio.to_thread(
                client.upload_adapter, source, lora_task_id=lora_task_id, name=name, replace=replace, model=model
            )

    async def get_adapter(self, lora_task_id: int | str) -> Adapter:
        request = pb.GetAdapterRequest(**wire.adapter_fields(lora_task_id))
        return found_adapter(request, await self._call(self._stub.GetAdapter, request))

    async def list_adapters(
        self, *, after: int | str | None = None, limit: int | None = None, name: str = ""
    ) -> list[Adapter]:
        listing = Listing(await self._id_of(after) if isinstance(after, str) else after, limit, name)
        while (request := listing.next_request()) is not None:
            listing.add(await self._call(self._stub.ListAdapters, request))
        return listing.adapters

    async def delete_adapter(self, lora_task_id: int | str) -> None:
        request = pb.DeleteAdapterRequest(lora_task_id=await self._id_of(lora_task_id))
        await self._call(self._stub.DeleteAdapter, request)

    async def adapter_history(self, lora_task_id: int | str) -> list[Version]:
        request = pb.GetAdapterHistoryRequest(lora_task_id=await self._id_of(lora_task_id))
        return wire.decode_history(await self._call(self._stub.GetAdapterHistory, request))

    async def rollback_adapter(self, lora_task_id: int | str, *, digest: str = "") -> Adapter:
        request = rollback_request(await self._id_of(lora_task_id), digest)
        return wire.decode_adapter(await self._call(self._stub.RollbackAdapter, request))

    async def rename_adapter(self, lora_task_id: int | str, name: str, *, replace: bool = False) -> Adapter:
        request = rename_request(await self._id_of(lora_task_id), name, replace)
        return wire.decode_adapter(await self._call(self._stub.RenameAdapter, request))

    async def pin_adapter(self, lora_task_id: int | str, tier: Tier = Tier.DEVICE) -> Adapter:
        request = pin_request(await self._id_of(lora_task_id), tier)
        return wire.decode_adapter(await self._call(self._stub.PinAdapter, request))

    async def unpin_adapter(self, lora_task_id: int | str) -> Adapter:
        request = pb.PinAdapterRequest(lora_task_id=await self._id_of(lora_task_id))
        return wire.decode_adapter(await self._call(self._stub.PinAdapter, request))

    async def stats(self) -> CacheStats:
        return wire.decode_stats(await self._call(self._stub.GetCacheStats, pb.GetCacheStatsRequest()))

    async def usage(self) -> list[TenantUsage]:
        return wire.decode_usage(await self._call(self._stub.GetUsage, pb.GetUsageRequest()))

    async def close(self) -> None:
        self._target.closed = True
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _start(self, request: Request) -> AsyncRemoteGeneration[Any]:
        with self._target.calling(request.id):
            call = self._stub.GenerateStream(request.message, **request.options)
        return AsyncRemoteGeneration(call, self._target, request)

    async def _id_of(self, id_or_name: int | str) -> int:
        adapter = check_adapter(id_or_name)
        return (await self.get_adapter(adapter)).lora_task_id if isinstance(adapter, str) else adapter

    async def _call(self, method: Any, request: object) -> Any:
        with _awaiting(self._target):
            return await method(request, metadata=self._target.metadata)
