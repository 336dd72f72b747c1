"""The state that the fronts of one server share: its engine, its keys, its threads and its limits."""

import asyncio
import functools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Protocol, TypeVar

from lora_cache.engine import handle_of
from lora_cache.errors import ResourceExhaustedError, UnavailableError
from lora_cache.grammars.permission import NotCompiledError, without_compiling
from lora_cache.messages import Adapter
from lora_cache.models.sandbox import MAX_WORKERS
from server.access import Access
from server.caller import current_request_id, current_tenant
from server.lanes import Lanes
from server.limits import BodyBudget
from server.staging import UploadHeader, receive_upload

if TYPE_CHECKING:
    import grpc
    from starlette.types import ASGIApp

    from lora_cache import Engine
    from lora_cache.engine.generation import Generation, Generations

T = TypeVar("T")
Started = TypeVar("Started", bound="Generation | Generations")
P = ParamSpec("P")

MAX_CONCURRENT_UPLOADS = 256
# For a request up to this size, tokenising on the event loop costs less than the trip to another thread.
_INLINE_REQUEST_BYTES = 2048
_UPLOAD_THREADS = 2  # Uploads have their own threads, so that a crowd of them holds up no other call.
_GRAMMAR_THREADS = 4


class FrontOptions(NamedTuple):
    """The flags of `serve` that change only how the fronts answer."""

    public_metrics: bool = False
    # A connection has this many seconds to send each request's headers. That should be longer than clients and load
    # balancers keep an idle connection, so that we do not close one just as they reuse it.
    http_keep_alive: int = 75
    exclude_input_in_output: bool = False


class Relay(Protocol):
    """Answers calls in place of an engine, at the front of a Ray deployment."""

    @property
    def ready(self) -> bool: ...
    @property
    def grpc_handler(self) -> "grpc.GenericRpcHandler": ...
    @property
    def http_app(self) -> "ASGIApp": ...


class ServerContext:
    """Admits calls, and runs their slow work in threads. Its coroutines must run on the fronts' event loop."""

    def __init__(
        self, access: Access | None = None, adapter_root: Path | None = None, options: FrontOptions | None = None
    ) -> None:
        self.options = options or FrontOptions()
        self.access = access or Access()
        self.adapter_root = adapter_root
        self.loaded_engine: Engine | None = None
        self.relay: Relay | None = None
        self.draining = False
        self.calls = 0
        self.uploads = 0
        self._uploads_by_tenant: Counter[str] = Counter()
        self.bodies = BodyBudget()
        self._codec_thread = ThreadPoolExecutor(1, "lora-cache-codec")
        self._upload_lanes = Lanes(_UPLOAD_THREADS, "lora-cache-upload")
        self._adapter_thread = ThreadPoolExecutor(1, "lora-cache-adapters")
        self._tokenizer_thread = ThreadPoolExecutor(1, "lora-cache-tokenizer")
        self._grammar_lanes = Lanes(_GRAMMAR_THREADS, "lora-cache-grammars")
        self.template_lanes = Lanes(MAX_WORKERS, "lora-cache-templates")

    @property
    def engine(self) -> "Engine":
        """The engine as the current call's tenant sees it. On a server with tenants, this raises outside a call."""
        tenant = current_tenant.get() if self.access.tenants else ""
        engine = self.operators_engine.as_tenant(tenant, request_id=current_request_id.get())
        handle_of(engine).waits_for_sources = False
        return engine

    @property
    def operators_engine(self) -> "Engine":
        """The engine as the operator sees it. No call may be answered from this."""
        if self.loaded_engine is None:
            raise UnavailableError("the server is still loading its model")
        return self.loaded_engine

    @property
    def alive(self) -> bool:
        """Whether the server works or may yet: it does while it loads and while it drains."""
        return self.loaded_engine is None or handle_of(self.loaded_engine).failure is None

    @property
    def serving(self) -> bool:
        if self.relay:
            return self.relay.ready and not self.draining
        return self.loaded_engine is not None and not self.draining and self.alive

    @contextmanager
    def call(self, authorization: str | None, *, admin: bool = False, scrape: bool = False) -> Iterator["Engine"]:
        with self.admitted(authorization, admin=admin, scrape=scrape):
            yield self.engine

    @contextmanager
    def admitted(self, authorization: str | None, *, admin: bool, scrape: bool = False) -> Iterator[None]:
        """Checks a call's key, and counts it as under way so that a drain waits for it. Health checks skip this.

        A drain refuses every new call, except a `scrape` of the metrics: that is when an operator most wants them.
        """
        is_public = scrape and self.options.public_metrics
        current_tenant.set("" if is_public else self.access.check(authorization, admin=admin))
        if self.draining and not scrape:
            raise UnavailableError("the server is shutting down")
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1

    async def submit(self, submit: Callable[[], Started], request_bytes: int, task_id: int | None) -> Started:
        """Runs a function that calls `engine.submit`, in a thread if the request is large, or may have to wait.

        If the request has a new grammar, the function is stopped there, and is called again in its tenant's lane.
        """
        engine, attempt = handle_of(self.engine), functools.partial(without_compiling, submit)
        if task_id is not None:
            await answered(engine.look_up(task_id))
        with suppress(NotCompiledError):
            if (lane := engine.template_lane(task_id)) is not None:
                return await _shielded(await self.template_lanes.start(lane, attempt))
            if request_bytes <= _INLINE_REQUEST_BYTES and not engine.needs_store_lookup(task_id):
                return attempt()
            return await _shielded(asyncio.get_running_loop().run_in_executor(None, attempt))
        return await _shielded(await self._grammar_lanes.start(engine.tenant, submit))

    async def run_adapter_call(self, method: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Runs an engine method that may have to wait for a change of adapters.

        These calls take turns on one thread, so that they cannot use up the threads that submit requests.
        """
        call = functools.partial(method, *arguments, **keywords)
        return await asyncio.get_running_loop().run_in_executor(self._adapter_thread, call)

    async def call_on_adapter(self, method: Callable[..., T], adapter: int | str, /, *more: Any, **keywords: Any) -> T:
        """Does as `run_adapter_call`, once the adapter sources have been asked about this task id or name."""
        await answered(handle_of(self.engine).look_up(adapter))
        return await self.run_adapter_call(method, adapter, *more, **keywords)

    async def list_adapters(self, *, after: int | None, limit: int, name: str = "") -> tuple[list[Adapter], list[str]]:
        """Returns a page of adapters. With the first come the reasons why a source's may be missing."""
        engine, is_first = self.engine, after is None and not name
        if name or is_first:
            await answered(handle_of(engine).look_up(name) if name else handle_of(engine).list_sources())
        page = await self.run_adapter_call(engine.list_adapters, after=after, limit=limit, name=name)
        return page, [*handle_of(engine).listing_warnings()] if is_first else []

    async def run_codec(self, call: Callable[[], T]) -> T:
        """Runs a function that decodes a large request or encodes a large reply.

        These calls take turns on one thread, because each further thread would take the GIL from the event loop.
        """
        return await asyncio.get_running_loop().run_in_executor(self._codec_thread, call)

    async def run_tokenizer_call(self, call: Callable[[], T]) -> T:
        """Runs a function that tokenises or spells out a long text, for a reply rather than for the engine.

        These calls take turns on one thread, which bounds their memory and keeps them from delaying new requests.
        """
        return await asyncio.get_running_loop().run_in_executor(self._tokenizer_thread, call)

    async def receive_upload(self, header: UploadHeader, chunks: AsyncIterator[bytes]) -> Adapter:
        """Uploads a safetensors file as it arrives."""
        with self._upload_slot():
            return await receive_upload(self.engine, header, chunks, self._start_upload)

    async def run_upload(self, upload: Callable[[], T]) -> T:
        """Runs, in a thread, a function that calls `engine.upload_adapter` with weights that are already here."""
        with self._upload_slot():
            return await (await self._start_upload(upload))

    async def _start_upload(self, upload: Callable[[], T]) -> "asyncio.Future[T]":
        """Starts an upload's check. A tenant's take turns, so that slow ones leave a thread for everyone else."""
        return await self._upload_lanes.start(current_tenant.get("") or object(), upload)

    def close(self) -> None:
        """Stops the threads, once the work that they have been handed is done."""
        self._adapter_thread.shutdown()
        self._codec_thread.shutdown()
        self._upload_lanes.close()
        self._tokenizer_thread.shutdown()
        self._grammar_lanes.close()
        self.template_lanes.close()

    @contextmanager
    def _upload_slot(self) -> Iterator[None]:
        """Takes a place for an upload. A tenant gets one only while it holds fewer than are free."""
        tenant = current_tenant.get("")
        if tenant and self._uploads_by_tenant[tenant] >= MAX_CONCURRENT_UPLOADS - self.uploads:
            raise ResourceExhaustedError("this tenant may start no more uploads at once: retry later")
        if self.uploads >= MAX_CONCURRENT_UPLOADS:
            raise ResourceExhaustedError(f"{self.uploads} uploads are under way, which is the limit: retry later")
        self.uploads += 1
        self._uploads_by_tenant[tenant] += 1
        try:
            yield
        finally:
            self.uploads -= 1
            self._uploads_by_tenant[tenant] -= 1


async def answered(look_up: Future[None] | None) -> None:
    """Waits for the adapter sources without holding a thread, so that a slow one holds up nobody else."""
    if look_up:
        await asyncio.wrap_future(look_up)


async def _shielded(submitting: "asyncio.Future[Started]") -> Started:
    try:
        return await asyncio.shield(submitting)
    except asyncio.CancelledError:
        submitting.add_done_callback(cancel_orphan)
        raise


def cancel_orphan(submitting: "asyncio.Future[Started]") -> None:
    """Cancels a request whose caller left while a thread was submitting it."""
    if not submitting.cancelled() and submitting.exception() is None:
        submitting.result().cancel()
