"""The client for ordinary, blocking programs."""

from collections.abc import Generator, Iterator
from typing import Any, Self

import grpc

from lora_cache import wire
from lora_cache.adapters.sources import AdapterSource
from lora_cache.client.common import Listing, Target, join, open_upload, pin_request, rename_request, rollback_request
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


class RemoteGeneration:
    """A request under way on a server. Iterate over it or wait for its result. Stopping early cancels it."""

    def __init__(self, call: Any, target: Target) -> None:
        self._call, self._target = call, target

    def __iter__(self) -> Iterator[Completion]:
        return map(wire.decode_completion, self._read())

    def result(self) -> Completion:
        return join(list(self._read()))

    def cancel(self) -> None:
        """Frees all that the request holds. Does nothing once it has ended."""
        self._call.cancel()

    def _read(self) -> Iterator[pb.GenerateResponse]:
        try:
            with self._target.calling():
                yield from self._call
        except grpc.FutureCancelledError:
            raise RequestCancelledError("the request was cancelled") from None
        finally:
            self.cancel()


class Client:
    """Offers the methods of `Engine` for the server at "HOST:PORT". Any number of threads may share one client."""

    def __init__(self, address: str = "127.0.0.1:50051", *, api_key: str | None = None, tls: Tls | None = None) -> None:
        self._target = Target(address, api_key, tls)
        self._channel = self._target.open_channel(grpc)
        self._stub = LoraCacheStub(self._channel)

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
    ) -> RemoteGeneration:
        """Starts a request and returns at once. The server's refusal comes from the first read."""
        request = wire.encode_request(prompt, lora_task_id, sampling, model, cache_salt, adapter_digest)
        with self._target.calling():
            call = self._stub.GenerateStream(request, timeout=deadline_seconds(timeout), metadata=self._target.metadata)
        return RemoteGeneration(call, self._target)

    def generate(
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
        """Returns the whole answer. Without `lora_task_id`, the base model answers."""
        request = wire.encode_request(prompt, lora_task_id, sampling, model, cache_salt, adapter_digest)
        return wire.decode_completion(self._call(self._stub.Generate, request, deadline_seconds(timeout)))

    def stream(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | None = None,
        sampling: Sampling | None = None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
    ) -> Generator[Completion, None, None]:
        """Yields the answer piece by piece. The request starts at the first read, and leaving the loop cancels it."""
        yield from self.submit(
            prompt,
            lora_task_id=lora_task_id,
            sampling=sampling,
            model=model,
            cache_salt=cache_salt,
            timeout=timeout,
            adapter_digest=adapter_digest,
        )

    def classify(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        adapter_digest: str = "",
    ) -> Classification:
        """Returns what a classifier or a reward model says of the prompt."""
        request = wire.encode_classify_request(prompt, lora_task_id, model, cache_salt, adapter_digest)
        return wire.decode_classification(self._call(self._stub.Classify, request, deadline_seconds(timeout)))

    def upload_adapter(
        self,
        source: AdapterSource,
        *,
        lora_task_id: int | None = None,
        name: str = "",
        replace: bool = False,
        model: str = "",
    ) -> Adapter:
        """Reads an adapter on this machine and sends it. Without `lora_task_id`, the server picks an unused id."""
        with open_upload(source, lora_task_id, name, replace, model) as messages:
            return wire.decode_adapter(self._call(self._stub.UploadAdapter, messages))

    def get_adapter(self, lora_task_id: int) -> Adapter:
        request = pb.GetAdapterRequest(lora_task_id=wire.task_id(lora_task_id))
        return wire.decode_adapter(self._call(self._stub.GetAdapter, request))

    def list_adapters(self, *, after: int | None = None, limit: int | None = None, name: str = "") -> list[Adapter]:
        """Returns the adapters in order of task id, starting after the id `after`. A `name` picks one."""
        listing = Listing(after, limit, name)
        while (request := listing.next_request()) is not None:
            listing.add(self._call(self._stub.ListAdapters, request))
        return listing.adapters

    def delete_adapter(self, lora_task_id: int) -> None:
        """Deletes an adapter. Requests that the server has already accepted still finish on it."""
        self._call(self._stub.DeleteAdapter, pb.DeleteAdapterRequest(lora_task_id=wire.task_id(lora_task_id)))

    def adapter_history(self, lora_task_id: int) -> list[Version]:
        """Returns the adapter's current version, and then its kept ones, the last to have served first."""
        request = pb.GetAdapterHistoryRequest(lora_task_id=wire.task_id(lora_task_id))
        return wire.decode_history(self._call(self._stub.GetAdapterHistory, request))

    def rollback_adapter(self, lora_task_id: int, *, digest: str = "") -> Adapter:
        """Serves the version before the current one again, or the one with this digest. The current one is kept."""
        return wire.decode_adapter(self._call(self._stub.RollbackAdapter, rollback_request(lora_task_id, digest)))

    def rename_adapter(self, lora_task_id: int, name: str, *, replace: bool = False) -> Adapter:
        """Gives the adapter another name. With `replace`, it takes the name from any adapter that has it."""
        request = rename_request(lora_task_id, name, replace)
        return wire.decode_adapter(self._call(self._stub.RenameAdapter, request))

    def pin_adapter(self, lora_task_id: int, tier: Tier = Tier.DEVICE) -> Adapter:
        """Loads the adapter into a tier and keeps it there until it is unpinned."""
        return wire.decode_adapter(self._call(self._stub.PinAdapter, pin_request(lora_task_id, tier)))

    def unpin_adapter(self, lora_task_id: int) -> Adapter:
        request = pb.PinAdapterRequest(lora_task_id=wire.task_id(lora_task_id))
        return wire.decode_adapter(self._call(self._stub.PinAdapter, request))

    def stats(self) -> CacheStats:
        return wire.decode_stats(self._call(self._stub.GetCacheStats, pb.GetCacheStatsRequest()))

    def usage(self) -> list[TenantUsage]:
        return wire.decode_usage(self._call(self._stub.GetUsage, pb.GetUsageRequest()))

    def close(self) -> None:
        """Closes the connection, which cancels this client's requests."""
        self._target.closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: Any, request: object, timeout: float | None = None) -> Any:
        with self._target.calling():
            return method(request, timeout=timeout, metadata=self._target.metadata)
