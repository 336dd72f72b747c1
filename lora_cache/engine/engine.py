"""The embeddable engine. Its methods do their slow work in the caller's thread, and only then enqueue."""

import contextlib
import itertools
import logging
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from os import PathLike
from typing import Any, Self

from kv.pool import Pool
from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.adapters.sources import AdapterSource, open_source
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.admin.admin import AdapterAdmin
from lora_cache.engine.admin.writer import Upload
from lora_cache.engine.generation import Generation
from lora_cache.engine.job import Job
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.engine.prompts import prompt_token_ids
from lora_cache.engine.timings import Activity, Timings
from lora_cache.errors import InvalidArgumentError, LoraCacheError, NotFoundError
from lora_cache.executor.start import start_executor
from lora_cache.memory_plan import check_available, describe, plan_memory
from lora_cache.messages import Adapter, CacheStats, Completion, Prompt, Sampling, Tier, deadline_seconds
from lora_cache.models.checkpoint import Checkpoint, model_names
from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.settings import Settings
from lora_cache.store.shared import SharedStore
from lora_cache.store.store import Store
from lora_cache.validation import check_integer, check_salt, check_sampling, check_text

logger = logging.getLogger("lora_cache")

DEFAULT_MAX_TOKENS = 256
# From about this many rows a step is bound by arithmetic, not by reading weights, so more requests gain little.
_BUSY_ROWS = {"cpu": 16, "cuda": 128}


class Engine:
    """Base models, their two cache tiers and the thread that runs them. Safe to share between threads.

    `model` is a hub name or a folder, or a list of them. The keyword arguments are `serve`'s flags: `device`, `dtype`,
    `kernels`, `tensor_parallel`, `device_cache`, `device_memory`, `host_cache`, `watermark`, `max_model_len`,
    `max_batch_size`, `max_batch_tokens`, `max_waiting_requests`, and `adapter_store`: a folder in which adapters
    outlast eviction and restarts. With `shared_store`, other engines may use that folder at the same time.
    """

    def __init__(
        self,
        model: str | PathLike[str] | Sequence[str | PathLike[str]],
        *,
        adapter_store: str | PathLike[str] | None = None,
        shared_store: bool = False,
        **settings: Any,
    ) -> None:
        if unknown := settings.keys() - {field.name for field in fields(Settings)}:
            raise TypeError(f"Engine() has no setting named {min(unknown)!r}")
        if shared_store and adapter_store is None:
            raise InvalidArgumentError("--shared-store needs --adapter-store")
        checkpoints = [Checkpoint(name) for name in model_names(model)]
        chosen = Settings(**settings)
        if not check_integer("max_waiting_requests", chosen.max_waiting_requests):
            raise InvalidArgumentError("max_waiting_requests must be at least 1")
        self.memory = memory = plan_memory({each.name: each.spec for each in checkpoints}, chosen)
        check_available(memory)
        for line in describe(memory):
            logger.info("%s", line)
        for warning in memory.warnings:
            logger.warning("%s", warning)
        self.models = [ServedModel(index, checkpoint, memory) for index, checkpoint in enumerate(checkpoints)]

        self._pool = pool = Pool(memory.device_cache_bytes, memory.host_cache_bytes, memory.alignment_bytes)
        self._catalog = Catalog(pool, self.models)
        self._scheduler = Scheduler(
            pool,
            self._catalog,
            watermark_bytes=memory.watermark_bytes,
            max_waiting=chosen.max_waiting_requests,
            busy_rows=_BUSY_ROWS[memory.device.type],
        )
        self._request_ids = itertools.count()
        with contextlib.ExitStack() as undo:
            # The store opens before the weights load, so that a refusal comes at once.
            shared = SharedStore(adapter_store) if shared_store and adapter_store is not None else None
            store = shared or (None if adapter_store is None else Store(adapter_store))
            if store:
                undo.callback(store.close)
            executor = start_executor(checkpoints, memory)
            self._loop = undo.enter_context(contextlib.closing(Loop(self._scheduler, executor)))
            self._loop.start()
            self._admin = AdapterAdmin(
                self._loop, self._catalog, self._scheduler.disk_queue, self.models, store, shared
            )
            undo.pop_all()
        weakref.finalize(self, self._admin.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the requests under way with `UnavailableError`, and gives the memory back."""
        self._admin.close()

    def submit(
        self,
        prompt: Prompt,
        *,
        lora_task_id: int | None = None,
        sampling: Sampling | None = None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> Generation:
        """Starts a request without waiting for it. A refusal may come from here or from the first read."""
        job = self._job(prompt, lora_task_id, sampling, model, cache_salt, timeout)
        self._loop.submit(job)
        return job.generation

    def _job(
        self,
        prompt: Prompt,
        lora_task_id: int | None,
        sampling: Sampling | None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> Job:
        now = time.monotonic()
        task_id = None if lora_task_id is None else _task_id(lora_task_id)
        served = self.find_model(model, task_id)
        timeout = deadline_seconds(timeout)
        vocab_size, longest = served.checkpoint.spec.vocab_size, served.limits.max_model_len
        sampling = check_sampling(Sampling() if sampling is None else sampling, vocab_size)
        prompt_ids = prompt_token_ids(prompt, served.tokenizer, vocab_size, longest, answered=not sampling.prompt_only)
        max_tokens = sampling.max_tokens or max(DEFAULT_MAX_TOKENS, sampling.min_tokens)
        eos_ids = () if sampling.ignore_eos else served.checkpoint.eos_token_ids
        ending_ids = frozenset(token_id for token_id in (*eos_ids, *sampling.stop_token_ids) if token_id < vocab_size)
        if sampling.min_tokens and len(ending_ids) == vocab_size:
            raise InvalidArgumentError("every token is a stop token, so min_tokens cannot be met")
        request_id = next(self._request_ids)
        return Job(
            request_id=request_id,
            model=served,
            prompt_ids=prompt_ids,
            lora_task_id=task_id,
            salt=check_salt(cache_salt),
            sampling=sampling,
            max_tokens=1 if sampling.prompt_only else min(max_tokens, longest - len(prompt_ids)),
            ending_ids=ending_ids,
            arrived_at=now,
            deadline=None if timeout is None else now + timeout,
            decode=served.tokenizer.decode,
            generation=Generation(request_id, served, prompt_ids, cancel=lambda: self._loop.cancel(request_id)),
        )

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """The whole answer. The options are those of `submit`."""
        return self.submit(prompt, **options).result()

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Completion]:
        """The answer as it comes. The request starts at the first read; leaving the loop cancels it."""
        yield from self.submit(prompt, **options)

    def upload_adapter(
        self,
        source: AdapterSource,
        *,
        lora_task_id: int | None = None,
        name: str = "",
        replace: bool = False,
        model: str = "",
    ) -> Adapter:
        """Checks the adapter whole, then puts it in the host tier. Without an id, the engine picks one."""
        served = self.find_model(model)
        task_id, name = None if lora_task_id is None else _task_id(lora_task_id), check_text("name", name)
        with open_source(source) as files, self._prepare(served, files, chosen=bool(model)) as prepared:
            return self._admin.upload(Upload(served, files, prepared, task_id, name, replace))

    def get_adapter(self, lora_task_id: int) -> Adapter:
        return self._admin.get(_task_id(lora_task_id))

    def list_adapters(self, *, after: int | None = None, limit: int | None = None) -> list[Adapter]:
        """In order of task id."""
        after = None if after is None else check_integer("after", after)
        limit = None if limit is None else check_integer("limit", limit, 2**32)
        return self._admin.list(after, limit)

    def delete_adapter(self, lora_task_id: int) -> None:
        """Requests already accepted finish on the adapter; its bytes are freed after the last of them."""
        self._admin.delete(_task_id(lora_task_id))

    def pin_adapter(self, lora_task_id: int, tier: Tier | str = Tier.DEVICE) -> Adapter:
        """Loads the adapter into a tier and keeps it there until it is unpinned."""
        if tier not in list(Tier):
            raise InvalidArgumentError(f"there is no tier named {tier!r}: choose device or host")
        return self._admin.pin(_task_id(lora_task_id), Tier(tier))

    def unpin_adapter(self, lora_task_id: int) -> Adapter:
        return self._admin.pin(_task_id(lora_task_id), None)

    def stats(self) -> CacheStats:
        return self._loop.call(self._stats)

    # For the fronts.

    @property
    def timings(self) -> Timings:
        return self._loop.timings

    @property
    def failure(self) -> LoraCacheError | None:
        """Why the engine's thread has died, if it has."""
        return self._loop.failure

    def may_be_elsewhere(self, lora_task_id: int | None) -> bool:
        """Whether `submit` and `find_model` would look for this id in a shared store: not on an event loop, then."""
        return lora_task_id is not None and self._admin.needs_store_lookup(lora_task_id)

    def find_model(self, name: str = "", lora_task_id: int | None = None) -> ServedModel:
        """Without a name it is the adapter's own, or else the first."""
        if self.may_be_elsewhere(lora_task_id):
            self._admin.catch_up()
        if not name:
            known = None if lora_task_id is None else self._catalog.known_model(lora_task_id)
            return self.models[known.index if known else 0]
        for model in self.models:
            if model.name == name:
                return model
        served = ", ".join(repr(model.name) for model in self.models)
        raise NotFoundError(f"the model {name!r:.200} is not served here; only {served}")

    def submit_with_adapter(
        self,
        prompt: Prompt,
        sampling: Sampling,
        lora_task_id: int,
        files: contextlib.AbstractContextManager[AdapterFiles],
        digest: str | None,
    ) -> tuple[Generation, str]:
        """Replaces the id's weights and starts a request on them, with no eviction or replace in between.

        Gives their digest too. If the caller knows it, and the id has those weights already, `files` is never opened.
        """
        job = self._job(prompt, lora_task_id, sampling)
        served, job.brought_weights = self.models[job.model.index], True
        with self._admin.lock, contextlib.suppress(NotFoundError):
            if digest and (held := self.get_adapter(lora_task_id)).digest == digest and Tier.HOST in held.tiers:
                self._loop.submit(job)
                return job.generation, digest
        with files as opened, served.prepare_adapter(opened) as prepared:
            with self._admin.exclusive():
                self._admin.upload(Upload(served, opened, prepared, lora_task_id, "", replace=True))
                self._loop.submit(job)
            return job.generation, prepared.description.digest

    def known_task_id(self, name: str) -> int | None:
        """Does not wait for a step. `task_id_of` does, is never behind other replicas, and says why there is none."""
        return self._catalog.names.known_id(name)

    def task_id_of(self, name: str) -> int:
        return self._admin.id_of(name)

    def held_task_ids(self) -> tuple[set[int], set[int]]:
        """Those in the device tier, and those in the host tier but for any that are pinned only there."""

        def observe(_: float) -> tuple[set[int], set[int]]:
            on_device, idle_on_host = (
                {entry.lora_task_id for entry in entries if isinstance(entry, AdapterVersion)}
                for entries in (self._pool.device.adapters, self._pool.host.idle_adapters)
            )
            return on_device, on_device | idle_on_host

        return self._loop.call(observe)

    def activity(self) -> Activity:
        def observe(now: float) -> Activity:
            on_device = (
                entry for entry in self._pool.device.adapters if isinstance(entry, AdapterVersion) and entry.ready
            )
            queued = itertools.chain(self._scheduler.waiting, self._scheduler.disk_queue.requests)
            waiting = (request.lease.version for request in queued if request.lease.version)
            stats = self._stats(now)
            pinned = sum(each.size_bytes for each in self._pool.device.adapters if each.device_pins or each.copying)
            pinned_kv = {Tier.DEVICE: stats.device.pinned_bytes - pinned, Tier.HOST: self._pool.host.copying_kv_bytes}
            return Activity(
                stats, self._catalog.names.labels(on_device), self._catalog.names.labels(waiting), pinned_kv
            )

        return self._loop.call(observe)

    def _stats(self, now: float) -> CacheStats:
        stats = self._scheduler.stats(now, [model.stats for model in self.models])
        return replace(stats, tensor_parallel=self.memory.tensor_parallel)

    def _prepare(self, model: ServedModel, files: AdapterFiles, *, chosen: bool) -> PreparedAdapter:
        try:
            return model.prepare_adapter(files)
        except InvalidArgumentError as error:
            if chosen or len(self.models) == 1:
                raise
            hint = f"It was checked against the first model, {model.name!r}: name another with model (--model)"
            raise InvalidArgumentError(f"{str(error).removesuffix('.')}. {hint}") from None


def _task_id(value: object) -> int:
    return check_integer("lora_task_id", value)
