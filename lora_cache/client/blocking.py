"""The client for ordinary, blocking programs."""

from collections.abc import Generator, Iterator
from typing import Any, Generic, Self, TypeVar, Unpack, overload

import grpc

from lora_cache import wire
from lora_cache.adapters.sources import AdapterSource
from lora_cache.client.common import (
    Listing,
    Target,
    found_adapter,
    open_upload,
    pin_request,
    rename_request,
    rollback_request,
)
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


class RemoteGeneration(Generic[Result]):
    """A request under way on a server. Iterate over it or wait for its result. Stopping early cancels it."""

    def __init__(self, call: Any, target: Target, request: Request) -> None:
        self._call, self._target, self._request = call, target, request

    def __iter__(self) -> Iterator[Completion]:
        return map(self._request.decode, self._read())

    def result(self) -> Result:
        result: Result = self._request.join(list(self._read()))
        return result

    def cancel(self) -> None:
        """Frees all that the request holds. Does nothing once it has ended."""
        self._call.cancel()

    def _read(self) -> Iterator[pb.GenerateResponse]:
        try:
            with self._target.calling(self._request.id):
                yield from map(self._request.checked, self._call)
            self._request.check_end()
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

    @overload
    def submit(
        self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]
    ) -> RemoteGeneration[Completion]: ...
    @overload
    def submit(
        self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]
    ) -> RemoteGeneration[list[Completion]]: ...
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
    ) -> RemoteGeneration[Any]:
        """Starts a request and returns at once. The server's refusal comes from the first read."""
        request = Request(
            self._target, prompt, lora_task_id, sampling, model, cache_salt, timeout, adapter_digest, n, request_id
        )
        return self._start(request)

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]) -> Completion: ...
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]) -> list[Completion]: ...
    def generate(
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
        """Returns the whole answer or, with `n`, a list of them. Without `lora_task_id`, the base model answers."""
        request = Request(
            self._target, prompt, lora_task_id, sampling, model, cache_salt, timeout, adapter_digest, n, request_id
        )
        if n is not None:
            answers: list[Completion] = self._start(request).result()
            return answers
        with self._target.calling(request.id):
            return request.decode(request.checked(self._stub.Generate(request.message, **request.options)))

    def stream(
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
    ) -> Generator[Completion, None, None]:
        """Yields the answer piece by piece. The request starts at the first read, and leaving the loop cancels it."""
        request = Request(
            self._target, prompt, lora_task_id, sampling, model, cache_salt, timeout, adapter_digest, n, request_id
        )
        yield from self._start(request)

    def classify(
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
        """Returns what a classifier or a reward model says of the prompt."""
        request = Request(
            self._target, prompt, lora_task_id, None, model, cache_salt, timeout, adapter_digest, None, request_id
        )
        with self._target.calling(request.id):
            response = self._stub.Classify(wire.as_classify_request(request.message), **request.options)
        return wire.decode_classification(response, request.id)

    def upload_adapter(
        self,
        source: AdapterSource,
        *,
        lora_task_id: int | str | None = None,
        name: str = "",
        replace: bool = False,
        model: str = "",
    ) -> Adapter:
        """Reads an adapter on this machine and sends it. Without `lora_task_id`, the server picks an unused id."""
        with open_upload(source, lora_task_id, name, replace, model) as messages:
            return wire.decode_adapter(self._call(self._stub.UploadAdapter, messages))

    def get_adapter(self, lora_task_id: int | str) -> Adapter:
        request = pb.GetAdapterRequest(**wire.adapter_fields(lora_task_id))
        return found_adapter(request, self._call(self._stub.GetAdapter, request))

    def list_adapters(
        self, *, after: int | str | None = None, limit: int | None = None, name: str = ""
    ) -> list[Adapter]:
        """Returns the adapters in order of task id, starting after the id `after`. A `name` picks one."""
        listing = Listing(self._id_of(after) if isinstance(after, str) else after, limit, name)
        while (request := listing.next_request()) is not None:
            listing.add(self._call(self._stub.ListAdapters, request))
        return listing.adapters

    def delete_adapter(self, lora_task_id: int | str) -> None:
        """Deletes an adapter. Requests that the server has already accepted still finish on it."""
        request = pb.DeleteAdapterRequest(lora_task_id=self._id_of(lora_task_id))
        self._call(self._stub.DeleteAdapter, request)

    def adapter_history(self, lora_task_id: int | str) -> list[Version]:
        """Returns the adapter's current version, and then its kept ones, the last to have served first."""
        request = pb.GetAdapterHistoryRequest(lora_task_id=self._id_of(lora_task_id))
        return wire.decode_history(self._call(self._stub.GetAdapterHistory, request))

    def rollback_adapter(self, lora_task_id: int | str, *, digest: str = "") -> Adapter:
        """Serves the version before the current one again, or the one with this digest. The current one is kept."""
        request = rollback_request(self._id_of(lora_task_id), digest)
        return wire.decode_adapter(self._call(self._stub.RollbackAdapter, request))

    def rename_adapter(self, lora_task_id: int | str, name: str, *, replace: bool = False) -> Adapter:
        """Gives the adapter another name. With `replace`, it takes the name from any adapter that has it."""
        request = rename_request(self._id_of(lora_task_id), name, replace)
        return wire.decode_adapter(self._call(self._stub.RenameAdapter, request))

    def pin_adapter(self, lora_task_id: int | str, tier: Tier = Tier.DEVICE) -> Adapter:
        """Loads the adapter into a tier and keeps it there until it is unpinned."""
        request = pin_request(self._id_of(lora_task_id), tier)
        return wire.decode_adapter(self._call(self._stub.PinAdapter, request))

    def unpin_adapter(self, lora_task_id: int | str) -> Adapter:
        request = pb.PinAdapterRequest(lora_task_id=self._id_of(lora_task_id))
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

    def _start(self, request: Request) -> RemoteGeneration[Any]:
        with self._target.calling(request.id):
            call = self._stub.GenerateStream(request.message, **request.options)
        return RemoteGeneration(call, self._target, request)

    def _id_of(self, id_or_name: int | str) -> int:
        adapter = check_adapter(id_or_name)
        return (self.get_adapter(adapter)).lora_task_id if isinstance(adapter, str) else adapter

    def _call(self, method: Any, request: object) -> Any:
        with self._target.calling():
            return method(request, metadata=self._target.metadata)
