"""The client for asyncio programs."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import cached_property, partial
from typing import Any, Self

import grpc

from lora_cache import wire
from lora_cache.adapters.sources import AdapterSource
from lora_cache.client.blocking import Client
from lora_cache.client.common import Listing, Target, join, pin_request, rename_request, rollback_request
from lora_cache.errors import RequestCancelledError
from lora_cache.messages import (
    Adapter,
    CacheStats,
    Classification,
    Completion,
    Prompt,
    Sampling,
    TenantUsage,
    Tier,
    Version,
    deadline_seconds,
)
from lora_cache.security import Tls
from lora_cache.v1 import lora_cache_pb2 as pb
from lora_cache.v1.lora_cache_pb2_grpc import LoraCacheStub


@contextmanager
def _awaiting(target: Target) -> Iterator[None]:
    """Translates the errors of an awaited call.

    For a cancelled call, grpc.aio raises CancelledError even in a task that nobody has cancelled. That case becomes
    RequestCancelledError.
    """
    try:
        with target.calling():
            yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RequestCancelledError("the request was cancelled") from None


class AsyncRemoteGeneration:
    """A request under way on a server. Use `async for` or await its result. Stopping early cancels it."""

    def __init__(self, call: Any, target: Target) -> None:
        self._call, self._target = call, target

    async def __aiter__(self) -> AsyncGenerator[Completion, None]:
        with self._reading():
            async for response in self._call:
                yield wire.decode_completion(response)

    async def result_async(self) -> Completion:
        with self._reading():
            return join([response async for response in self._call])

    def cancel(self) -> None:
        """Frees all that the request holds. Does nothing once it has ended."""
        self._call.cancel()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with _awaiting(self._target):
                yield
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

    def submit(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | None = None,
        sampling: Sampling | None = None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
    ) -> AsyncRemoteGeneration:
        request = wire.encode_request(prompt, lora_task_id, sampling, model, cache_salt, adapter_digest)
        with self._target.calling():
            call = self._stub.GenerateStream(request, timeout=deadline_seconds(timeout), metadata=self._target.metadata)
        return AsyncRemoteGeneration(call, self._target)

    async def generate(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | None = None,
        sampling: Sampling | None = None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
    ) -> Completion:
        request = wire.encode_request(prompt, lora_task_id, sampling, model, cache_salt, adapter_digest)
        return wire.decode_completion(await self._call(self._stub.Generate, request, deadline_seconds(timeout)))

    async def stream(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | None = None,
        sampling: Sampling | None = None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
    ) -> AsyncGenerator[Completion, None]:
        generation = self.submit(
            prompt,
            lora_task_id=lora_task_id,
            sampling=sampling,
            model=model,
            cache_salt=cache_salt,
            timeout=timeout,
            adapter_digest=adapter_digest,
        )
        async with aclosing(generation.__aiter__()) as deltas:
            async for delta in deltas:
                yield delta

    async def classify(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
    ) -> Classification:
        request = wire.encode_classify_request(prompt, lora_task_id, model, cache_salt, adapter_digest)
        return wire.decode_classification(await self._call(self._stub.Classify, request, deadline_seconds(timeout)))

    async def upload_adapter(
        self,
        source: AdapterSource,
        *,
        lora_task_id: int | None = None,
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

    async def get_adapter(self, lora_task_id: int) -> Adapter:
        request = pb.GetAdapterRequest(lora_task_id=wire.task_id(lora_task_id))
        return wire.decode_adapter(await self._call(self._stub.GetAdapter, request))

    async def list_adapters(
        self, *, after: int | None = None, limit: int | None = None, name: str = ""
    ) -> list[Adapter]:
        listing = Listing(after, limit, name)
        while (request := listing.next_request()) is not None:
            listing.add(await self._call(self._stub.ListAdapters, request))
        return listing.adapters

    async def delete_adapter(self, lora_task_id: int) -> None:
        await self._call(self._stub.DeleteAdapter, pb.DeleteAdapterRequest(lora_task_id=wire.task_id(lora_task_id)))

    async def adapter_history(self, lora_task_id: int) -> list[Version]:
        request = pb.GetAdapterHistoryRequest(lora_task_id=wire.task_id(lora_task_id))
        return wire.decode_history(await self._call(self._stub.GetAdapterHistory, request))

    async def rollback_adapter(self, lora_task_id: int, *, digest: str = "") -> Adapter:
        return wire.decode_adapter(await self._call(self._stub.RollbackAdapter, rollback_request(lora_task_id, digest)))

    async def rename_adapter(self, lora_task_id: int, name: str, *, replace: bool = False) -> Adapter:
        request = rename_request(lora_task_id, name, replace)
        return wire.decode_adapter(await self._call(self._stub.RenameAdapter, request))

    async def pin_adapter(self, lora_task_id: int, tier: Tier = Tier.DEVICE) -> Adapter:
        return wire.decode_adapter(await self._call(self._stub.PinAdapter, pin_request(lora_task_id, tier)))

    async def unpin_adapter(self, lora_task_id: int) -> Adapter:
        request = pb.PinAdapterRequest(lora_task_id=wire.task_id(lora_task_id))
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

    async def _call(self, method: Any, request: object, timeout: float | None = None) -> Any:
        with _awaiting(self._target):
            return await method(request, timeout=timeout, metadata=self._target.metadata)
