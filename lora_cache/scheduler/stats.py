"""Counts what requests find in the tiers, and turns the pool's ledgers into statistics."""

from dataclasses import replace

from kv.ledger import Ledger, Tally
from kv.pool import Pool
from lora_cache.catalog.version import AdapterVersion
from lora_cache.messages import EntryStats, ModelStats, Tier, TierStats
from lora_cache.scheduler.lanes import Lane


def count_adapter_lookup(pool: Pool, version: AdapterVersion | None) -> Tier:
    """Counts a request for an adapter, or for an unknown id, and returns the nearest tier that can have it."""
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


def count_prefix_lookup(pool: Pool, wanted: int, found: int, from_host: int) -> None:
    device, host = pool.device.ledger.blocks, pool.host.ledger.blocks
    device.hits += found - from_host
    device.misses += wanted - found + from_host
    host.hits += from_host
    host.misses += wanted - found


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


def tier_stats(ledger: Ledger, pinned_bytes: int) -> TierStats:
    return TierStats(
        capacity_bytes=ledger.capacity_bytes,
        adapter_bytes=ledger.adapters.size_bytes,
        kv_bytes=ledger.blocks.size_bytes,
        free_bytes=ledger.free_bytes,
        pinned_bytes=pinned_bytes,
        adapters=_entry_stats(ledger.adapters),
        kv_blocks=_entry_stats(ledger.blocks),
    )


def _entry_stats(tally: Tally) -> EntryStats:
    return EntryStats(resident=tally.resident, hits=tally.hits, misses=tally.misses, evictions=tally.evictions)
