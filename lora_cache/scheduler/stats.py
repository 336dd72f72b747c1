"""Counts what requests find in the tiers, and turns the pool's ledgers into statistics."""

from dataclasses import replace

from kv.ledger import Ledger, Tally
from kv.pool import Pool
from lora_cache.catalog.forecast import Forecast
from lora_cache.catalog.version import AdapterVersion
from lora_cache.messages import EntryStats, HitRates, ModelStats, Tier, TierStats
from lora_cache.scheduler.lanes import Lane
from lora_cache.scheduler.request import Request


def count_adapter_lookup(pool: Pool, forecast: Forecast, lora_task_id: int, version: AdapterVersion | None) -> Tier:
    """Counts a request for an adapter, or for an unknown id, and returns the nearest tier that can have it."""
    forecast.count_adapter(lora_task_id, version)
    device, host = pool.device.ledger.adapters, pool.host.ledger.adapters
    if version and version.ready:
        device.hits += 1
        return Tier.DEVICE
    device.misses += 1
    if version and version.resident:
        host.hits += 1
        return Tier.HOST
    host.misses += 1
    return Tier.DISK


def count_admission(pool: Pool, forecast: Forecast, request: Request, was_on_device: list[bool]) -> None:
    """Counts a request's reusable blocks, unless it is resuming. `was_on_device` has an item for each cached one."""
    keys = request.table.keys(request.reusable_blocks)
    if not request.was_preempted:
        forecast.count_prefix(keys, was_on_device)
        device, host, hits = pool.device.ledger.blocks, pool.host.ledger.blocks, sum(was_on_device)
        device.hits += hits
        device.misses += len(keys) - hits
        host.hits += len(was_on_device) - hits
        host.misses += len(keys) - len(was_on_device)
    forecast.admit(request.version, keys)


def model_stats(fixed: ModelStats, lane: Lane, pool: Pool) -> ModelStats:
    device, host, index = pool.device.ledger, pool.host.ledger, lane.model.index
    return replace(
        fixed,
        running_requests=lane.running,
        waiting_requests=lane.waiting,
        device_adapter_bytes=device.adapters.bytes_by_model[index],
        device_kv_bytes=device.blocks.bytes_by_model[index],
        host_adapter_bytes=host.adapters.bytes_by_model[index],
        host_kv_bytes=host.blocks.bytes_by_model[index],
        step_seconds=lane.step_seconds,
    )


def tier_stats(ledger: Ledger, pinned_bytes: int, hit_rates: tuple[HitRates, ...]) -> TierStats:
    return TierStats(
        capacity_bytes=ledger.capacity_bytes,
        adapter_bytes=ledger.adapters.size_bytes,
        kv_bytes=ledger.blocks.size_bytes,
        free_bytes=ledger.free_bytes,
        pinned_bytes=pinned_bytes,
        adapters=_entry_stats(ledger.adapters),
        kv_blocks=_entry_stats(ledger.blocks),
        hit_rates=hit_rates,
    )


def _entry_stats(tally: Tally) -> EntryStats:
    return EntryStats(resident=tally.resident, hits=tally.hits, misses=tally.misses, evictions=tally.evictions)
