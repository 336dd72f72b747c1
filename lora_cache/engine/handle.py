"""What the server's fronts need of an engine beyond its public methods. None of this is a promise to users."""

import contextlib
import copy
import functools
import itertools
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace

from kv.pool import Pool
from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.layout import AdapterDescription
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.usage import Counts
from lora_cache.catalog.version import AdapterVersion
from lora_cache.chat.reply import Reply, plan_reply
from lora_cache.engine.admin.tenant_stats import tenant_activity
from lora_cache.engine.admin.view import AdapterView
from lora_cache.engine.admin.writer import Upload
from lora_cache.engine.generation import Generation, Generations
from lora_cache.engine.job import Job
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.engine.outputs.classification import drop_padding, without_generation_prompt
from lora_cache.engine.outputs.decoding import decoding
from lora_cache.engine.prompts import prompt_token_ids, settled
from lora_cache.engine.timings import Activity, Timings
from lora_cache.errors import DeadlineExceededError, InvalidArgumentError, LoraCacheError, NotFoundError
from lora_cache.memory_plan import MemoryPlan
from lora_cache.messages import CacheStats, Chat, Prompt, Sampling, TenantUsage, Tier, deadline_seconds
from lora_cache.owners import owner_of
from lora_cache.scheduler.group import Group
from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.scheduler.tenant import Tenant
from lora_cache.validation import (
    MAX_NAME_LENGTH,
    check_adapter,
    check_digest,
    check_integer,
    check_salt,
    check_sampling,
)

DEFAULT_MAX_TOKENS = 256


class EngineHandle:
    """A running engine, as `Engine` and the fronts use it. Get it with `handle_of`. Any thread may call it.

    A handle acts for the operator, or for one tenant. It takes task ids in that party's terms, and `_admin.key` turns
    them into the catalog's keys.
    """

    def __init__(
        self,
        memory: MemoryPlan,
        models: list[ServedModel],
        pool: Pool,
        catalog: Catalog,
        scheduler: Scheduler,
        loop: Loop,
        admin: AdapterView,
    ) -> None:
        self.memory, self.models = memory, models
        self._pool, self._catalog, self._scheduler = pool, catalog, scheduler
        self._loop, self._admin = loop, admin
        self._request_ids = itertools.count()
        self._call_id = ""
        self.waits_for_sources = True  # The fronts turn this off, because they await `look_up` before each call.
        self._parent: EngineHandle | None = None  # which it keeps alive, and so the engine too

    def acting_for(self, admin: AdapterView, call_id: str) -> "EngineHandle":
        """Returns a handle on the same engine that sees these adapters, and logs its requests under this id."""
        view = copy.copy(self)
        view._admin, view._call_id, view._parent = admin, call_id, self
        return view

    @property
    def tenant(self) -> str:
        return self._admin.tenant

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
            known = None if lora_task_id is None else self._catalog.known_model(self._admin.key(lora_task_id))
            return self.models[known.index if known else 0]
        for model in self.models:
            if model.name == name:
                return model
        served = ", ".join(repr(model.name) for model in self.models)
        raise NotFoundError(f"the model {name!r:.200} is not served here; only {served}")

    def find_description(
        self, lora_task_id: int | None, model: ServedModel | None = None, digest: str = ""
    ) -> AdapterDescription | None:
        """Describes the adapter that a request would get now, if there is one, and if it is for this model."""
        version = None if lora_task_id is None else self._catalog.known_version(self._admin.key(lora_task_id), digest)
        return version.description if version and model in (None, version.model) else None

    def template_lane(self, lora_task_id: int | None) -> Hashable | None:
        """Returns who is to wait if this adapter's chat template is slow: its tenant, or else the adapter alone.

        It returns None if no version of the adapter has a template of its own.
        """
        if lora_task_id is None:
            return None
        versions = self._catalog.known_version(key := self._admin.key(lora_task_id)), *self._catalog.names.versions(key)
        texts = (version.description.text for version in versions if version)
        return (owner_of(key) or lora_task_id) if any(text and text.chat_template for text in texts) else None

    def make_job(
        self,
        prompt: Prompt,
        lora_task_id: int | None,
        sampling: Sampling | None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        *,
        digest: str = "",
        brings_weights: bool = False,
    ) -> Job:
        """Checks and tokenises a request, in the caller's thread."""
        now = time.monotonic()
        task_id = None if lora_task_id is None else check_integer("lora_task_id", lora_task_id)
        served = self.find_model(model, task_id)
        timeout = deadline_seconds(timeout)
        if (digest := digest and check_digest(digest)) and task_id is None:
            raise InvalidArgumentError("adapter_digest picks a version of an adapter, but the request names no adapter")
        adapter = None if brings_weights else self.find_description(task_id, served, digest)
        tokenizer, vocab_size = served.tokenizer_for(adapter), served.vocab_size_for(adapter)
        prompt = settled(prompt)
        chat = prompt if isinstance(prompt, Chat) else None
        if task_id is not None and adapter is None and not tokenizer.has_template and chat:
            # The adapter may have had a template, so its absence is the error that the caller can mend.
            raise NotFoundError(f"there is no adapter {task_id} for the model {served.name!r}, which has no template")
        longest = served.limits.max_model_len
        sampling = check_sampling(Sampling() if sampling is None else sampling, vocab_size)
        max_tokens = 0 if sampling.prompt_only else sampling.max_tokens or max(DEFAULT_MAX_TOKENS, sampling.min_tokens)
        prompt_ids = prompt_token_ids(prompt, tokenizer, vocab_size, longest, sampling, max_tokens)
        eos_ids = () if sampling.ignore_eos else served.checkpoint.eos_token_ids | tokenizer.end_token_ids
        ending_ids = frozenset(token_id for token_id in (*eos_ids, *sampling.stop_token_ids) if token_id < vocab_size)
        if sampling.min_tokens and len(ending_ids) == vocab_size:
            raise InvalidArgumentError("every token is a stop token, so min_tokens cannot be met")
        if sampling.min_tokens and sampling.allowed_token_ids and ending_ids.issuperset(sampling.allowed_token_ids):
            raise InvalidArgumentError("every token in allowed_token_ids is a stop token, so min_tokens cannot be met")
        reply = Reply() if sampling.prompt_only else plan_reply(chat, prompt_ids, tokenizer, sampling.output_format)
        source = reply.source()
        for name in ("min_tokens", "allowed_token_ids"):  # Either could leave the grammar no token.
            if source and getattr(sampling, name):
                raise InvalidArgumentError(f"{name} cannot go with an output format or with tools")
        grammar = source and served.grammars.compile(source, tokenizer, vocab_size, self.tenant)
        decode, special_stops = decoding(tokenizer, sampling, reply)
        request_id, limits = next(self._request_ids), self._admin.settings()
        key = None if task_id is None else self._admin.key(task_id)
        generation = Generation(request_id, served, prompt_ids, cancel=lambda: self._loop.cancel(request_id))
        generation.tokenizer, generation.call_id = tokenizer, self._call_id
        return Job(
            request_id=request_id,
            model=served,
            prompt_ids=prompt_ids,
            lora_task_id=key,
            adapter_name="" if key is None else self._catalog.names.name_of(key),
            tenant=Tenant(limits.name, limits.weight, limits.max_requests) if limits else None,
            digest=digest,
            call_id=self._call_id,
            salt=f"{self.tenant}/{check_salt(cache_salt)}",  # No name has a slash, so no salt reaches another's KV.
            sampling=sampling,
            max_tokens=1 if sampling.prompt_only else min(max_tokens, longest - len(prompt_ids)),
            ending_ids=ending_ids,
            special_stops=special_stops,
            reply=reply,
            grammar=grammar,
            arrived_at=now,
            deadline=None if timeout is None else now + timeout,
            decode=decode,
            generation=generation,
            brought_weights=brings_weights,
            checked_for=adapter,
            remake=lambda old: self._take_over(
                old, self.make_job(prompt, task_id, old.sampling, served.name, cache_salt, digest=digest)
            ),
        )

    def _take_over(self, old: Job, fresh: Job) -> Job:
        """Returns a job that has the fresh one's tokens and checks, and answers the old one's caller."""
        if old.classifies:
            drop_padding(fresh.prompt_ids, self.models[fresh.model.index].pad_token_id_for(fresh.checked_for))
        old.generation.prompt_ids, old.generation.tokenizer = fresh.prompt_ids, fresh.generation.tokenizer
        kept = ("request_id", "generation", "arrived_at", "deadline", "classifies", "group", "choice_index")
        return replace(fresh, **{name: getattr(old, name) for name in kept})

    def make_choices(
        self,
        prompts: Sequence[Prompt],
        choices: int,
        lora_task_id: int | None,
        sampling: Sampling | None,
        model: str,
        salt: str,
        digest: str = "",
    ) -> list[Job]:
        """Returns a job for each of several answers to each prompt, in that order, to be started with `submit_jobs`."""
        jobs: list[Job] = []
        group = Group() if len(prompts) * choices > 1 else None
        without_lists = sampling
        if sampling and len(prompts) > 1:
            without_lists = replace(sampling, logit_bias={}, stop=(), stop_token_ids=())
        for prompt in prompts:
            first = self.make_job(prompt, lora_task_id, without_lists if jobs else sampling, model, salt, digest=digest)
            if not jobs:
                self._scheduler.fairness.check_call_fits(len(prompts) * choices, first.tenant)
            elif first.checked_for is jobs[0].checked_for:
                first.adopt_sampling(jobs[0])
            else:  # The adapter has just been replaced, and may have other tokens.
                first = self.make_job(prompt, lora_task_id, sampling, model, salt, digest=digest)
            first.group = group
            jobs.append(first)
            for index in range(1, choices):
                cancel = functools.partial(self._cancel, request_id := next(self._request_ids))
                generation = Generation(request_id, first.generation.model, first.prompt_ids, cancel)
                generation.tokenizer = first.generation.tokenizer
                jobs.append(first.another_choice(generation, index))
        return jobs

    def submit_answers(self, jobs: Sequence[Job], timeout: float | None) -> Generations:
        """Starts the jobs that `make_choices` made for one prompt, for one reader."""
        timeout = deadline_seconds(timeout)
        for job in jobs:
            job.deadline = None if timeout is None else job.arrived_at + timeout
            job.generation.index, job.generation.call_id = job.choice_index, job.call_id
        self._loop.submit(*jobs)
        return Generations([job.generation for job in jobs])

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        self._loop.submit(*jobs)

    def _cancel(self, request_id: int) -> None:
        self._loop.cancel(request_id)

    def submit_classification(
        self,
        prompt: Prompt,
        lora_task_id: int | None,
        model: str = "",
        cache_salt: str = "",
        timeout: float | None = None,
        digest: str = "",
    ) -> Generation:
        """Starts a request for a classifier. The generation's `classification` gives the answer."""
        (job,) = self.make_classifications([prompt], lora_task_id, model, cache_salt, digest)
        self.submit_answers([job], timeout)
        return job.generation

    def make_classifications(
        self,
        prompts: Sequence[Prompt],
        lora_task_id: int | None,
        model: str,
        salt: str,
        digest: str = "",
        *,
        add_special_tokens: bool = True,
    ) -> list[Job]:
        """Returns a job that classifies each prompt, to be started with `submit_jobs`."""
        prompts = [without_generation_prompt(prompt) for prompt in prompts]
        sampling = Sampling(prompt_only=True, add_special_tokens=add_special_tokens)
        jobs = self.make_choices(prompts, 1, lora_task_id, sampling, model, salt, digest)
        for job in jobs:
            job.classifies = True
            drop_padding(job.prompt_ids, self.models[job.model.index].pad_token_id_for(job.checked_for))
        return jobs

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
        job = self.make_job(prompt, lora_task_id, sampling, brings_weights=True)
        served = self.models[job.model.index]
        job.lora_task_id = self._admin.own_key(lora_task_id)  # even if a shared adapter has had the id so far
        job.adapter_name = self._catalog.names.name_of(job.lora_task_id)
        with self._admin.lock, contextlib.suppress(NotFoundError):
            if digest and self._admin.has_in_memory(lora_task_id, digest):
                self._loop.submit(job)
                return job.generation, digest
        with files as opened, served.prepare_adapter(opened) as prepared:
            with self._admin.exclusive():
                self._admin.upload(Upload(served, opened, prepared, lora_task_id, "", replace=True))
                self._loop.submit(job)
            return job.generation, prepared.description.digest

    def find_task_id(self, id_or_name: object, *, latest: bool = True, timeout: float | None = None) -> int:
        """Returns the task id that an argument stands for. A request turns `latest` off, so as to wait for no step."""
        adapter = check_adapter(id_or_name)
        if self.waits_for_sources:
            self.wait_for(self.look_up(adapter), timeout)
        if not isinstance(adapter, str):
            return adapter
        known = None if latest else self.known_task_id(adapter)
        return self.task_id_of(adapter[: MAX_NAME_LENGTH + 1], for_request=not latest) if known is None else known

    def look_up(self, id_or_name: int | str) -> Future[None] | None:
        """Has the adapter sources asked about a task id or a name, if that is due. Returns what to wait for."""
        return self._admin.look_up(id_or_name)

    def list_sources(self) -> Future[None] | None:
        return self._admin.list_sources()

    def listing_warnings(self) -> Sequence[str]:
        return self._admin.listing_warnings()

    def wait_for(self, answer: Future[None] | None, timeout: float | None = None) -> None:
        if answer:
            if not wait([answer], timeout).done:
                raise DeadlineExceededError("the request's deadline passed while its adapter was being fetched")
            answer.result()

    def source_id(self, name: str) -> int | None:
        """Returns the id that the name has if it is in a source. The sources are not asked."""
        return self._admin.source_id(name)

    def known_task_id(self, name: str) -> int | None:
        """Returns the name's id without waiting for a step. The answer may lag behind other replicas."""
        return self._admin.known_id(name)

    def key_of(self, task_id: int) -> int:
        """Returns the number by which `held_task_ids` would list this party's adapter."""
        return self._admin.key(task_id)

    def task_id_of(self, name: str, *, for_request: bool = False) -> int:
        """Returns the name's id as of now on every replica, or raises an error that says why there is none.

        If it is asked `for_request`, an adapter that was evicted and lost counts as a miss.
        """
        try:
            return self._admin.id_of(name)
        except NotFoundError:
            lost_ids = (self._catalog.departures.lost_id((owner, name)) for owner in (self.tenant, ""))
            if for_request and (lost := [each for each in lost_ids if each is not None]):
                self._loop.call_soon(lambda _: self._scheduler.count_miss(lost[0]))
            raise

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
        return self.activity().stats if self.tenant else self._loop.call(self._stats)

    def usage_totals(self) -> dict[str, Counts]:
        """Returns the counts by tenant, without waiting for a step. The operator gets everybody's, and its own."""
        totals, tenants = self._loop.usage.totals.copy(), self._admin.tenants
        names = [self.tenant] if self.tenant else sorted({"", *totals, *(tenants.current.by_name if tenants else ())})
        return {name: totals.get(name, Counts()) for name in names}

    def usage(self) -> list[TenantUsage]:
        names = self.usage_totals()
        return [each.report() for each in self._loop.call(lambda _: [*map(self._loop.usage.snapshot, names)])]

    def activity(self) -> Activity:
        """Returns the statistics, with the adapters that are on the device and those that requests wait for."""

        def observe(now: float) -> Activity:
            if self.tenant:
                jobs = self._loop.jobs_of(self.tenant)
                return tenant_activity(self.tenant, jobs, self._catalog, self._scheduler, self.models, self.memory, now)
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
