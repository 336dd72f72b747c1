"""Combines each replica's stats, usage and metrics into those of the whole deployment."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from operator import attrgetter
from statistics import fmean
from typing import Any, TypeVar

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from lora_cache.catalog.departures import LISTED_EVICTIONS
from lora_cache.catalog.usage import Counts
from lora_cache.errors import UnavailableError
from lora_cache.v1 import lora_cache_pb2 as pb
from server.ray.affinity import Addresses

T = TypeVar("T")

_ANSWER_SECONDS = 5
_SAME_ON_ALL = ("tensor_parallel", "kv_bytes_per_token", "kv_block_tokens", "max_model_len", "weight_bytes")


async def from_each(running: Mapping[str, Addresses], ask: Callable[[str, Addresses], Awaitable[T]]) -> dict[str, T]:
    """Asks every replica, and returns the answers by replica id. A replica that is lost or slow is left out."""

    async def ask_briefly(replica: str) -> T | None:
        try:
            return await asyncio.wait_for(ask(replica, running[replica]), _ANSWER_SECONDS)
        except (TimeoutError, UnavailableError):
            return None

    answers = zip(running, await asyncio.gather(*map(ask_briefly, running)), strict=True)
    if not (found := {replica: answer for replica, answer in answers if answer is not None}):
        raise UnavailableError("no replica answers: see `serve status`")
    return found


def total_stats(by_replica: Mapping[str, pb.CacheStats]) -> pb.CacheStats:
    """Sums the replicas' bytes and counts. The bottleneck and the advice are those of the busiest replica."""
    total, *others = sorted(by_replica.values(), key=lambda each: -each.running_requests - each.waiting_requests)
    newest = pb.CacheStats(adapter_evictions=_newest_evictions(by_replica.values()))
    hit_rates = {
        tier: _mean_hit_rates([getattr(each, tier) for each in (total, *others)]) for tier in ("device", "host")
    }
    models = {model.name: model for model in total.models}
    for other in others:
        _add(total, other)
        for model in other.models:
            if model.name in models:  # The replicas' models differ while a new config rolls out.
                _add(models[model.name], model)
    total.draft_acceptance_rate = total.accepted_draft_tokens / max(total.draft_tokens, 1)
    total.ClearField("adapter_evictions")
    total.MergeFrom(newest)
    for tier, points in hit_rates.items():
        getattr(total, tier).ClearField("hit_rates")
        getattr(total, tier).hit_rates.extend(points)
    return total


def _newest_evictions(replicas: Iterable[pb.CacheStats]) -> list[pb.Eviction]:
    """Keeps as many evictions from each tier as one replica would list."""
    age = attrgetter("seconds_ago")
    evictions = sorted((eviction for each in replicas for eviction in each.adapter_evictions), key=age)
    by_tier = ([each for each in evictions if each.tier == tier] for tier in (pb.TIER_DEVICE, pb.TIER_HOST))
    return sorted((each for listed in by_tier for each in listed[:LISTED_EVICTIONS]), key=age)


def _mean_hit_rates(tiers: list[pb.TierStats]) -> list[pb.HitRates]:
    """Sums the sizes of one tier's curves, and weighs each replica's rates by its lookups."""

    def mean(rates: Iterable[float], entries: Iterable[pb.EntryStats]) -> float:
        lookups = [each.hits + each.misses for each in entries]
        return fmean([*rates], lookups) if any(lookups) else 0.0

    return [
        pb.HitRates(
            capacity_bytes=sum(point.capacity_bytes for point in points),
            adapter_hit_rate=mean((point.adapter_hit_rate for point in points), (tier.adapters for tier in tiers)),
            kv_hit_rate=mean((point.kv_hit_rate for point in points), (tier.kv_blocks for tier in tiers)),
        )
        for points in zip(*(tier.hit_rates for tier in tiers), strict=False)
    ]


def _add(total: Any, other: Any) -> None:
    for field, value in other.ListFields():
        if hasattr(value, "ListFields"):
            _add(getattr(total, field.name), value)
        elif isinstance(value, int | float) and not field.enum_type and field.name not in _SAME_ON_ALL:
            setattr(total, field.name, getattr(total, field.name) + value)


def total_usage(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sums the replicas' rows of usage, tenants or adapters, that differ only in their counts."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(name) for name in ("tenant", "lora_task_id", "name", "shared")), []).append(row)
    totals = []
    for group in groups.values():
        totals.append(total := group[0] | {name: sum(row[name] for row in group) for name in Counts._fields})
        if "adapters" in total:
            total["adapters"] = total_usage(adapter for row in group for adapter in row["adapters"])
    return totals


class _Families(dict[str, Metric]):
    def collect(self) -> list[Metric]:
        return list(self.values())


def labelled_metrics(pages: Mapping[str, str]) -> bytes:
    """Joins the replicas' pages, and gives each sample the label `replica`.

    Samples are not summed, because a counter's sum would fall whenever a replica is lost.
    """
    families = _Families()
    for replica, page in pages.items():
        for found in text_string_to_metric_families(page):
            family = families.setdefault(found.name, Metric(found.name, found.documentation, found.type))
            for sample in found.samples:
                family.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
    return generate_latest(families)
