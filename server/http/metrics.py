"""Renders the Prometheus metrics. A router scrapes them twenty times a second, so a scrape reuses all it can."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client import Metric, generate_latest

from lora_cache.catalog.usage import Counts
from lora_cache.engine.timings import BUCKET_SECONDS, Activity, Histogram, Timings
from lora_cache.errors import LoraCacheError
from lora_cache.messages import CacheStats, FinishReason

if TYPE_CHECKING:
    from lora_cache.engine.handle import EngineHandle

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_LIST_CHARACTERS = 1 << 17  # This limits each label that lists adapters.

# The engine's thread takes each snapshot, at a cost that grows with its adapters. So a larger one is kept for longer.
_FRESH_SECONDS = 0.125
_FRESH_SECONDS_PER_ADAPTER = 0.0001
# When a snapshot has been out of date for this long, a scrape waits up to _MAX_WAIT_SECONDS for the next one.
_STALE_SECONDS = 0.25
_MAX_WAIT_SECONDS = 0.5
_DETAIL_SECONDS = 1.0  # Under load and frequent scrapes, the metrics that no router reads are renewed only this often.

_BOUNDS = [*map(str, BUCKET_SECONDS), "+Inf"]
_OUTCOMES = [*map(str, FinishReason), "internal", *(kind.status.lower() for kind in LoraCacheError.__subclasses__())]

_Sample = tuple[str, dict[str, str], float]  # A sample is the suffix of its name, its labels and its value.


@dataclass(frozen=True)
class _Family:
    """A Prometheus collector of one metric. Two that compare equal render to the same text."""

    name: str
    kind: str
    help: str
    samples: list[_Sample]

    def collect(self) -> Iterator[Metric]:
        metric = Metric(self.name, self.help, self.kind)
        for suffix, labels, value in self.samples:
            metric.add_sample(self.name + suffix, labels, value)
        yield metric


class Metrics:
    """Keeps a recent snapshot of the engine and its rendering.

    It is for one tenant, or for the operator. Use it only on the fronts' event loop.
    """

    def __init__(self, engine: "EngineHandle") -> None:
        self._engine = engine
        self._activity: Activity | None = None
        self._fresh_until = 0.0
        self._refresh: asyncio.Task[None] | None = None
        self._wait_until = 0.0
        self._page = b""
        self._page_of: Activity | None = None
        self._details, self._details_until = b"", 0.0
        self._texts: dict[str, tuple[_Family, bytes]] = {}
        self._lists: tuple[list[str], list[str], int] | None = None
        self._lists_text = b""

    async def activity(self) -> Activity:
        """Returns a recent snapshot. A caller waits out a long step only if there is no snapshot at all."""
        engine, now = self._engine, time.monotonic()
        if now >= self._fresh_until and self._refresh is None:
            self._refresh = asyncio.create_task(self._take_snapshot(engine))
            # Nobody may await the task, so its error is collected here to keep asyncio from logging it.
            self._refresh.add_done_callback(lambda task: task.cancelled() or task.exception())
            if now > self._fresh_until + _STALE_SECONDS:
                self._wait_until, self._details_until = now + _MAX_WAIT_SECONDS, 0.0
            else:
                self._wait_until = now
        if (refresh := self._refresh) and (self._activity is None or now < self._wait_until):
            await asyncio.wait([refresh], timeout=None if self._activity is None else self._wait_until - now)
            if refresh.done():
                refresh.result()
        assert self._activity is not None
        return self._activity

    async def render(self) -> bytes:
        """Returns the page, in Prometheus's text format."""
        activity, engine = await self.activity(), self._engine
        if activity is not self._page_of:
            stats, now = activity.stats, time.monotonic()
            if now >= self._details_until or not stats.running_requests:
                of_server = () if engine.tenant else _requests(stats, engine.timings)
                families = (*_cache(stats), *_models(stats), *of_server, *_usage(engine.usage_totals()))
                self._details, self._details_until = b"".join(map(self._text, families)), now + _DETAIL_SECONDS
            routing = *map(self._text, _routing(stats)), self._adapter_lists(engine, activity)
            self._page = b"".join([self._details, *routing])
            self._page_of = activity
        return self._page

    async def _take_snapshot(self, engine: "EngineHandle") -> None:
        try:
            self._activity = activity = await asyncio.to_thread(engine.activity)
            adapters = len(activity.device_adapters) + activity.stats.waiting_requests
            self._fresh_until = time.monotonic() + _FRESH_SECONDS + adapters * _FRESH_SECONDS_PER_ADAPTER
        except BaseException:
            self._activity = None  # An engine that has ended must not look healthy.
            raise
        finally:
            self._refresh = None

    def _text(self, family: _Family) -> bytes:
        if family.name not in self._texts or self._texts[family.name][0] != family:
            self._texts[family.name] = family, generate_latest(family)
        return self._texts[family.name][1]

    def _adapter_lists(self, engine: "EngineHandle", activity: Activity) -> bytes:
        lists = activity.device_adapters, activity.waiting_adapters, _adapter_capacity(engine, activity.stats)
        if lists != self._lists:
            labels = {
                "max_lora": str(lists[2]),
                "running_lora_adapters": _comma_separated(engine, lists[0][::-1]),
                "waiting_lora_adapters": _comma_separated(engine, lists[1]),
            }
            meaning = "The adapters on the device and those of waiting requests. The value is when they last changed."
            self._lists = lists
            self._lists_text = generate_latest(_gauge("vllm:lora_requests_info", meaning, time.time(), **labels))
        return self._lists_text


def _adapter_capacity(engine: "EngineHandle", stats: CacheStats) -> int:
    """Returns how many adapters of the mean size the device tier holds. This stands in for vLLM's count of slots."""
    if not stats.host.adapter_bytes:
        return engine.models[0].limits.max_batch_size
    return stats.device.capacity_bytes * stats.host.adapters.resident // stats.host.adapter_bytes


def _comma_separated(engine: "EngineHandle", names: Sequence[str]) -> str:
    """Joins adapters' names for a label.

    A router splits the label at commas and trims each name, with no escapes. So a name that this would change is listed
    by its task id.
    """
    labels = (name if "," not in name and name == name.strip() else engine.known_task_id(name) for name in names)
    joined = ",".join(str(label) for label in labels if label is not None)
    return joined if len(joined) <= MAX_LIST_CHARACTERS else joined[: MAX_LIST_CHARACTERS + 1].rpartition(",")[0]


def _cache(stats: CacheStats) -> Iterator[_Family]:
    tiers = {"device": stats.device, "host": stats.host}
    by_kind: list[_Sample] = [
        ("", {"tier": name, "kind": kind}, size_bytes)
        for name, tier in tiers.items()
        for kind, size_bytes in (("adapter", tier.adapter_bytes), ("kv", tier.kv_bytes), ("free", tier.free_bytes))
    ]
    yield _Family("lora_cache_tier_bytes", "gauge", "Each tier's bytes by kind. They add up to its capacity.", by_kind)
    for field, meaning in (("capacity_bytes", "Each tier's budget."), ("pinned_bytes", "What cannot be evicted now.")):
        by_tier: list[_Sample] = [("", {"tier": name}, getattr(tier, field)) for name, tier in tiers.items()]
        yield _Family(f"lora_cache_tier_{field}", "gauge", meaning, by_tier)
    for metric, field, suffix, meaning in (
        ("entries", "resident", "", "Adapters and KV blocks in each tier."),
        ("hits", "hits", "_total", "Adapters and KV blocks that requests found in each tier."),
        ("misses", "misses", "_total", "Adapters and KV blocks that requests did not find in each tier."),
        ("evictions", "evictions", "_total", "Adapters and KV blocks evicted from each tier."),
    ):
        samples: list[_Sample] = [
            (suffix, {"tier": name, "kind": kind}, getattr(entries, field))
            for name, tier in tiers.items()
            for kind, entries in (("adapter", tier.adapters), ("kv", tier.kv_blocks))
        ]
        yield _Family(f"lora_cache_{metric}", "counter" if suffix else "gauge", meaning, samples)


def _models(stats: CacheStats) -> Iterator[_Family]:
    held: list[_Sample] = [
        ("", {"model": model.name, "tier": tier, "kind": kind}, getattr(model, f"{tier}_{kind}_bytes"))
        for model in stats.models
        for tier in ("device", "host")
        for kind in ("adapter", "kv")
    ]
    yield _Family("lora_cache_model_bytes", "gauge", "What each base model holds of each tier.", held)
    requests: list[_Sample] = [
        ("", {"model": model.name, "state": state}, getattr(model, f"{state}_requests"))
        for model in stats.models
        for state in ("running", "waiting")
    ]
    yield _Family("lora_cache_model_requests", "gauge", "Each base model's requests.", requests)
    seconds: list[_Sample] = [("_total", {"model": model.name}, model.step_seconds) for model in stats.models]
    yield _Family("lora_cache_model_step_seconds", "counter", "The time that each base model's steps took.", seconds)


def _requests(stats: CacheStats, timings: Timings) -> Iterator[_Family]:
    outcomes = dict.fromkeys(_OUTCOMES, 0) | dict(timings.outcomes)
    ended: list[_Sample] = [("_total", {"outcome": outcome}, count) for outcome, count in outcomes.items()]
    yield _Family("lora_cache_requests", "counter", "Requests that reached the engine, by how they ended.", ended)
    for name, meaning, count in (
        ("preemptions", "Times that a running request gave up its place on the device.", stats.preemptions),
        ("prompt_tokens", "Prompt tokens, cached or not, of requests that got a first token.", timings.prompt_tokens),
        ("output_tokens", "Tokens generated.", timings.output_tokens),
        ("draft_tokens", "Tokens that speculation guessed, and that a step verified.", stats.draft_tokens),
        ("accepted_draft_tokens", "Guessed tokens that were right.", stats.accepted_draft_tokens),
        ("disk_read_failures", "Adapters that could not be read from the store.", timings.disk_read_failures),
        ("source_failures", "Look-ups and fetches in the adapter sources that failed.", timings.source_failures),
    ):
        yield _Family(f"lora_cache_{name}", "counter", meaning, [("_total", {}, count)])
    yield _histogram("adapter_load", "An adapter's copy from the host tier to the device tier.", timings.adapter_load)
    yield _histogram("disk_read", "An adapter's way from the store to the host tier.", timings.disk_read)
    yield _histogram("source_fetch", "An adapter's download from its source, and its checks.", timings.source_fetch)
    yield _histogram("queue", "From a request's arrival to the start of its first step.", timings.queue)
    yield _histogram("time_to_first_token", "From a request's arrival to its first token.", timings.first_token)
    yield _histogram("time_between_tokens", "From one token of a request to its next.", timings.between_tokens)


def _usage(by_tenant: dict[str, Counts]) -> Iterator[_Family]:
    for field, meaning in (
        ("requests", "Each tenant's accepted requests that have ended."),
        ("prompt_tokens", "The prompt tokens, cached or not, that those requests read."),
        ("cached_prompt_tokens", "The prompt tokens that those requests found in the prefix cache."),
        ("output_tokens", "The tokens that those requests generated."),
    ):
        samples: list[_Sample] = [
            ("_total", {"tenant": name}, getattr(each, field)) for name, each in by_tenant.items()
        ]
        yield _Family(f"lora_cache_tenant_{field}", "counter", meaning, samples)


def _routing(stats: CacheStats) -> Iterator[_Family]:
    """Yields the gauges that the Gateway API Inference Extension reads, under vLLM's names."""
    model, device = stats.models[0], stats.device
    yield _gauge("vllm:num_requests_waiting", "Requests in the queue.", stats.waiting_requests)
    yield _gauge("vllm:num_requests_running", "Requests in the batch.", stats.running_requests)
    usage = device.pinned_bytes / device.capacity_bytes
    yield _gauge("vllm:kv_cache_usage_perc", "The share of the device tier that cannot be reclaimed, 0 to 1.", usage)
    blocks = device.capacity_bytes // (model.kv_block_tokens * model.kv_bytes_per_token)
    labels = {"block_size": str(model.kv_block_tokens), "num_gpu_blocks": str(blocks)}
    yield _gauge("vllm:cache_config_info", "Tokens in a KV block, and blocks that the device tier holds.", 1, **labels)


def _gauge(name: str, meaning: str, value: float, **labels: str) -> _Family:
    return _Family(name, "gauge", meaning, [("", labels, value)])


def _histogram(name: str, meaning: str, histogram: Histogram) -> _Family:
    counts = list(accumulate(histogram.counts))
    samples: list[_Sample] = [("_bucket", {"le": bound}, count) for bound, count in zip(_BOUNDS, counts, strict=True)]
    samples += [("_count", {}, counts[-1]), ("_sum", {}, histogram.total_seconds)]
    return _Family(f"lora_cache_{name}_seconds", "histogram", meaning, samples)
