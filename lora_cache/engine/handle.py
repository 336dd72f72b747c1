"""What the server's fronts need of an engine beyond its public methods. None of this is a promise to users."""

import contextlib
import itertools
import time
from dataclasses import replace

from kv.pool import Pool
from lora_cache.adapters.files import AdapterFiles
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
from lora_cache.memory_plan import MemoryPlan
from lora_cache.messages import CacheStats, Prompt, Sampling, Tier, deadline_seconds
from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.validation import check_integer, check_salt, check_sampling

DEFAULT_MAX_TOKENS = 256


class EngineHandle:
    """A running engine, as `Engine` and the fronts use it. Get it with `handle_of`. Any thread may call it."""

    def __init__(
        self,
        memory: MemoryPlan,
        models: list[ServedModel],
        pool: Pool,
        catalog: Catalog,
        scheduler: Scheduler,
        loop: Loop,
        admin: AdapterAdmin,
    ) -> None:
        self.memory, self.models = memory, models
        self._pool, self._catalog, self._scheduler = pool, catalog, scheduler
        self._loop, self._admin = loop, admin
        self._request_ids = itertools.count()

    @property
    def timings(self) -> Timings:
        return self._loop.timings

    @property
    def failure(self) -> LoraCacheError | None:
        """Why the engine's thread has died, if it has."""
        return self._loop.failure

    def needs_store_lookup(self, lora_task_id: int | None) -> bool:
        """Whether `submit` and `find_model` would read a shared store for this id, and so block an event loop."""
        return lora_task_id is not None and self._admin.needs_store_lookup(lora_task_id)

    def find_model(self, name: str = "", lora_task_id: int | None = None) -> ServedModel:
        """Returns the base model of this name. Without a name, it returns the adapter's own, or else the first."""
        if self.needs_store_lookup(lora_task_id):
            self._admin.catch_up()
        if not name:
            known = None if lora_task_id is None else self._catalog.known_model(lora_task_id)
            return self.models[known.index if known else 0]
        for model in self.models:
            if model.name == name:
                return model
        served = ", ".join(repr(model.name) for model in self.models)
        raise NotFoundError(f"the model {name!r:.200} is not served here; only {served}")

    def make_job(
        self,
        prompt: Prompt,
        lora_task_id: int | None,
        sampling: Sampling | None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
    ) -> Job:
        """Checks and tokenises a request, in the caller's thread."""
        now = time.monotonic()
        task_id = None if lora_task_id is None else check_integer("lora_task_id", lora_task_id)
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

    def submit_with_adapter(
        self,
        prompt: Prompt,
        sampling: Sampling,
        lora_task_id: int,
        files: contextlib.AbstractContextManager[AdapterFiles],
        digest: str | None,
    ) -> tuple[Generation, str]:
        """Uploads an adapter over the id's own and starts a request on it, with no eviction or replace in between.

        It also returns the adapter's digest. If the id has the given `digest` already, `files` is never opened.
        """
        job = self.make_job(prompt, lora_task_id, sampling)
        served, job.brought_weights = self.models[job.model.index], True
        with self._admin.lock, contextlib.suppress(NotFoundError):
            if digest and (known := self._admin.get(lora_task_id)).digest == digest and Tier.HOST in known.tiers:
                self._loop.submit(job)
                return job.generation, digest
        with files as opened, served.prepare_adapter(opened) as prepared:
            with self._admin.exclusive():
                self._admin.upload(Upload(served, opened, prepared, lora_task_id, "", replace=True))
                self._loop.submit(job)
            return job.generation, prepared.description.digest

    def known_task_id(self, name: str) -> int | None:
        """Returns the name's id without waiting for a step. The answer may lag behind other replicas."""
        return self._catalog.names.known_id(name)

    def task_id_of(self, name: str) -> int:
        """Returns the name's id as of now on every replica, or raises an error that says why there is none."""
        return self._admin.id_of(name)

    def held_task_ids(self) -> tuple[set[int], set[int]]:
        """Returns the ids in the device tier, and then those together with the evictable ones in the host tier."""

        def observe(_: float) -> tuple[set[int], set[int]]:
            on_device, idle_on_host = (
                {entry.lora_task_id for entry in entries if isinstance(entry, AdapterVersion)}
                for entries in (self._pool.device.adapters, self._pool.host.idle_adapters)
            )
            return on_device, on_device | idle_on_host

        return self._loop.call(observe)

    def stats(self) -> CacheStats:
        return self._loop.call(self._stats)

    def activity(self) -> Activity:
        """Returns the statistics, with the adapters that are on the device and those that requests wait for."""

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
