"""The embeddable engine. Its methods do their slow work in the caller's thread, so that no step waits for it."""

import contextlib
import copy
import logging
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import fields
from os import PathLike
from typing import Any, Self, Unpack, overload

from kv.pool import Pool
from lora_cache.adapter_sources.locations import Location, open_sources
from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.adapters.sources import AdapterSource, open_source
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.history import MAX_KEPT_VERSIONS
from lora_cache.engine.admin.admin import AdapterAdmin
from lora_cache.engine.admin.view import AdapterView
from lora_cache.engine.admin.writer import Upload
from lora_cache.engine.generation import Generation, Generations
from lora_cache.engine.handle import EngineHandle
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel, read_chat_template, served_names
from lora_cache.engine.sourcing.finder import Finder
from lora_cache.errors import InvalidArgumentError, NotFoundError
from lora_cache.executor.start import start_executor
from lora_cache.memory_plan import check_available, describe, plan_memory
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
    deadline_seconds,
)
from lora_cache.models.checkpoint import Checkpoint, model_names
from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.settings import DEFAULT_REFRESH_SECONDS, DEFAULT_TIMEOUT_SECONDS, MAX_SOURCE_SECONDS, Settings
from lora_cache.store.shared import SharedStore
from lora_cache.store.store import Store
from lora_cache.tenants import TenantsFile
from lora_cache.validation import (
    check_choices,
    check_digest,
    check_integer,
    check_real,
    check_request_id,
    check_text,
    check_upload_target,
)

logger = logging.getLogger("lora_cache")

# From about this many rows a step is bound by arithmetic, not by reading weights, so more requests gain little.
_BUSY_ROWS = {"cpu": 16, "cuda": 128}


class Engine:
    """Base models, their two cache tiers and the thread that runs them. Threads may share an engine.

    `model` is a hub name or a folder, or a list of them. The keyword arguments are `serve`'s flags: `device`, `dtype`,
    `kv_dtype`, `kernels`, `tensor_parallel`, `device_cache`, `device_memory`, `host_cache`, `watermark`,
    `max_model_len`, `max_batch_size`, `max_batch_tokens`, `max_waiting_requests`, `chat_template`, `served_model_name`,
    and `adapter_store`: a folder in which adapters outlast eviction and restarts, with `keep_versions` earlier versions
    of each. With `shared_store`, other engines may use that folder at the same time.
    `adapter_source` is a folder or a URL, or a list of them, from which unknown adapters are fetched.
    `tenants` is the file that names the parties for which `as_tenant` can act.
    """

    def __init__(
        self,
        model: str | PathLike[str] | Sequence[str | PathLike[str]],
        *,
        adapter_store: str | PathLike[str] | None = None,
        shared_store: bool = False,
        keep_versions: int = 0,
        adapter_source: Location | Sequence[Location] | None = None,
        adapter_source_refresh: float = DEFAULT_REFRESH_SECONDS,
        adapter_source_timeout: float = DEFAULT_TIMEOUT_SECONDS,
        tenants: str | PathLike[str] | TenantsFile | None = None,
        **settings: Any,
    ) -> None:
        if unknown := settings.keys() - {field.name for field in fields(Settings)}:
            raise TypeError(f"Engine() has no setting named {min(unknown)!r}")
        if shared_store and adapter_store is None:
            raise InvalidArgumentError("--shared-store needs --adapter-store")
        if check_integer("keep_versions", keep_versions, MAX_KEPT_VERSIONS) and adapter_store is None:
            raise InvalidArgumentError("--keep-versions needs --adapter-store")
        refresh = check_real("adapter_source_refresh", adapter_source_refresh, 0, MAX_SOURCE_SECONDS)
        timeout = check_real("adapter_source_timeout", adapter_source_timeout, 1, MAX_SOURCE_SECONDS)
        sources = open_sources(adapter_source)
        tenants = tenants if isinstance(tenants, TenantsFile | None) else TenantsFile(tenants)
        chosen = Settings(**settings)
        checkpoints = [Checkpoint(name, chosen.quantize) for name in model_names(model)]
        if not check_integer("max_waiting_requests", chosen.max_waiting_requests):
            raise InvalidArgumentError("max_waiting_requests must be at least 1")
        template = read_chat_template(chosen.chat_template, len(checkpoints))
        names = served_names(chosen.served_model_name, checkpoints)
        memory = plan_memory({each.name: each.spec for each in checkpoints}, chosen)
        check_available(memory)
        for line in describe(memory):
            logger.info("%s", line)
        for warning in memory.warnings:
            logger.warning("%s", warning)
        models = [ServedModel(index, names[index], each, memory, template) for index, each in enumerate(checkpoints)]

        pool = Pool(memory.device_cache_bytes, memory.host_cache_bytes, memory.alignment_bytes)
        catalog = Catalog(pool, models)
        scheduler = Scheduler(
            pool,
            catalog,
            watermark_bytes=memory.watermark_bytes,
            max_waiting=chosen.max_waiting_requests,
            busy_rows=_BUSY_ROWS[memory.device.type],
            max_drafts=chosen.speculate,
        )
        with contextlib.ExitStack() as undo:
            # The store opens before the weights load, so that a refusal comes at once.
            shared = SharedStore(adapter_store) if shared_store and adapter_store is not None else None
            store = shared or (None if adapter_store is None else Store(adapter_store))
            if store:
                undo.callback(store.close)
            executor = start_executor(checkpoints, memory)
            self._loop = undo.enter_context(contextlib.closing(Loop(scheduler, executor)))
            for each in models:
                each.identify()
            self._loop.start()
            parts, finder = (self._loop, catalog, scheduler.disk_queue, models), None
            if sources:
                finder = Finder(*parts, sources, tenants, refresh=refresh, timeout=timeout)
                undo.callback(finder.close)
            admin = AdapterAdmin(*parts, store, shared, keep_versions=keep_versions, finder=finder)
            self._admin = AdapterView(admin, catalog, self._loop, tenants)
            undo.pop_all()
        self._handle = EngineHandle(memory, models, pool, catalog, scheduler, self._loop, self._admin)
        # Each request under way refers to the handle, so an engine that is dropped still finishes those.
        weakref.finalize(self._handle, self._admin.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the requests under way with `UnavailableError`, and gives the memory back."""
        self._admin.close()

    @overload
    def submit(self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]) -> Generation: ...
    @overload
    def submit(self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]) -> Generations: ...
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
    ) -> Generation | Generations:
        """Starts a request without waiting for it. A refusal may come from here or from the first read."""
        handle, task_id, timeout = self._for_request(request_id, lora_task_id, timeout)
        if n is None:
            job = handle.make_job(prompt, task_id, sampling, model, cache_salt, timeout, digest=adapter_digest)
            self._loop.submit(job)
            return job.generation
        jobs = handle.make_choices([prompt], check_choices(n), task_id, sampling, model, cache_salt, adapter_digest)
        return handle.submit_answers(jobs, timeout)

    @overload
    def generate(self, prompt: Prompt, *, n: None = None, **options: Unpack[RequestOptions]) -> Completion: ...
    @overload
    def generate(self, prompt: Prompt, *, n: int, **options: Unpack[RequestOptions]) -> list[Completion]: ...
    def generate(self, prompt: Prompt, *, n: int | None = None, **options: Any) -> Completion | list[Completion]:
        """Returns the whole answer or, with `n`, a list of that many. The options are those of `submit`."""
        return self.submit(prompt, n=n, **options).result()

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Completion]:
        """Yields the answer as it comes. The request starts at the first read; leaving the loop cancels it."""
        yield from self.submit(prompt, **options)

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
        handle, task_id, timeout = self._for_request(request_id, lora_task_id, timeout)
        return handle.submit_classification(
            prompt, task_id, model, cache_salt, timeout, adapter_digest
        ).classification()

    def upload_adapter(
        self,
        source: AdapterSource,
        *,
        lora_task_id: int | str | None = None,
        name: str = "",
        replace: bool = False,
        model: str = "",
    ) -> Adapter:
        """Checks the adapter whole, then puts it in the host tier. Without an id, the engine picks one."""
        served = self._handle.find_model(model)
        task_id, name = check_upload_target(lora_task_id, name)
        with open_source(source) as files, self._prepare(served, files, chosen=bool(model)) as prepared:
            return self._admin.upload(Upload(served, files, prepared, task_id, name, replace))

    def get_adapter(self, lora_task_id: int | str) -> Adapter:
        return self._admin.get(self._handle.find_task_id(lora_task_id))

    def list_adapters(
        self, *, after: int | str | None = None, limit: int | None = None, name: str = ""
    ) -> list[Adapter]:
        """Lists the adapters in order of task id. With a `name`, it lists only the adapter that has it."""
        after = self._handle.find_task_id(after) if isinstance(after, str) else after
        after = None if after is None else check_integer("after", after)
        limit = None if limit is None else check_integer("limit", limit, 2**32)
        if not check_text("name", name):
            if after is None and self._handle.waits_for_sources:
                self._handle.wait_for(self._admin.list_sources())
            return self._admin.list(after, limit)
        if name.isdecimal():
            return []
        try:
            named = self._admin.get(self._handle.find_task_id(name))
        except NotFoundError:
            return []
        return [named][:limit] if after is None or named.lora_task_id > after else []

    def delete_adapter(self, lora_task_id: int | str) -> None:
        """Deletes an adapter. Accepted requests finish on it, and its bytes are freed after the last of them."""
        self._admin.delete(self._handle.find_task_id(lora_task_id))

    def adapter_history(self, lora_task_id: int | str) -> list[Version]:
        """Returns the adapter's current version, and then its kept ones, the last to have served first."""
        return [*self._admin.history(self._handle.find_task_id(lora_task_id))]

    def rollback_adapter(self, lora_task_id: int | str, *, digest: str = "") -> Adapter:
        """Serves the version before the current one again, or the one with this digest. The current one is kept."""
        return self._admin.roll_back(self._handle.find_task_id(lora_task_id), check_digest(digest))

    def rename_adapter(self, lora_task_id: int | str, name: str, *, replace: bool = False) -> Adapter:
        """Gives the adapter another name. With `replace`, it takes the name from any adapter that has it."""
        return self._admin.rename(
            self._handle.find_task_id(lora_task_id), check_text("name", name), replace=bool(replace)
        )

    def pin_adapter(self, lora_task_id: int | str, tier: Tier | str = Tier.DEVICE) -> Adapter:
        """Loads the adapter into a tier and keeps it there until it is unpinned."""
        if tier not in list(Tier):
            raise InvalidArgumentError(f"there is no tier named {tier!r}: choose device or host")
        return self._admin.pin(self._handle.find_task_id(lora_task_id), Tier(tier))

    def unpin_adapter(self, lora_task_id: int | str) -> Adapter:
        return self._admin.pin(self._handle.find_task_id(lora_task_id), None)

    def stats(self) -> CacheStats:
        return self._handle.stats()

    def usage(self) -> list[TenantUsage]:
        """Returns the requests and tokens of the operator and of each tenant. A tenant gets only its own."""
        return self._handle.usage()

    def as_tenant(self, tenant: str, *, request_id: str = "") -> Self:
        """Returns this engine as a tenant sees it, or as the operator does if the name is empty.

        Its requests are logged under `request_id`, if that is given. Closing either engine closes both.
        """
        view = copy.copy(self)
        view._admin = self._admin.of(check_text("tenant", tenant))
        view._admin.settings()  # raises if there is no such tenant
        view._handle = self._handle.acting_for(view._admin, check_text("request_id", request_id))
        return view

    def reload_tenants(self) -> None:
        """Reads the `tenants` file again. If it has a fault, this raises and the tenants stay as they were."""
        if self._admin.tenants is None:
            raise InvalidArgumentError("this engine was started without a tenants file")
        self._admin.tenants.reload()

    def _for_request(
        self, request_id: str, adapter: int | str | None, timeout: float | None
    ) -> tuple[EngineHandle, int | None, float | None]:
        """Returns a handle that logs a request under its id, its adapter's task id, and what is left of its timeout."""
        began, timeout = time.monotonic(), deadline_seconds(timeout)
        handle = self._handle.acting_for(self._admin, request_id) if check_request_id(request_id) else self._handle
        task_id = None if adapter is None else handle.find_task_id(adapter, latest=False, timeout=timeout)
        return handle, task_id, None if timeout is None else max(0, timeout - (time.monotonic() - began))

    def _prepare(self, model: ServedModel, files: AdapterFiles, *, chosen: bool) -> PreparedAdapter:
        """Checks an upload. If its sender could have `chosen` a model and did not, a refusal says so."""
        try:
            return model.prepare_adapter(files)
        except InvalidArgumentError as error:
            if chosen or len(self._handle.models) == 1:
                raise
            hint = f"It was checked against the first model, {model.name!r}: name another with model (--model)"
            raise InvalidArgumentError(f"{str(error).removesuffix('.')}. {hint}") from None
