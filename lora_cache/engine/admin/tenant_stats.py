"""The statistics that a tenant gets. They describe the server as if that tenant were alone on it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.job import Job
from lora_cache.engine.model import ServedModel
from lora_cache.engine.timings import Activity
from lora_cache.memory_plan import MemoryPlan
from lora_cache.messages import Bottleneck, CacheStats, EntryStats, ModelStats, Tier, TierStats
from lora_cache.scheduler.request import Request
from lora_cache.scheduler.scheduler import Scheduler


def tenant_activity(
    tenant: str,
    jobs: Iterable[Job],
    catalog: Catalog,
    scheduler: Scheduler,
    models: Sequence[ServedModel],
    memory: MemoryPlan,
    now: float,
) -> Activity:
    """Builds every figure from the tenant's own adapters and requests, on the engine's thread.

    Only the bottleneck is taken from the server's statistics, so a figure added to those cannot reach a tenant.
    """
    requests = [job.scheduled for job in jobs]
    in_batch = set(scheduler.running)
    running, waiting = (
        [each for each in requests if each in in_batch],
        [each for each in requests if each not in in_batch],
    )
    on_host = [slot.version for slot in catalog.names.page(None, None, tenant) if slot.version.on_host]
    on_device = [version for version in on_host if version.on_device]
    blocks = {block for request in running for block in request.table.blocks}

    def of_model(model: ServedModel) -> ModelStats:
        def count(some: list[Request]) -> int:
            return sum(request.model is model for request in some)

        return replace(
            model.stats,
            running_requests=count(running),
            waiting_requests=count(waiting),
            device_adapter_bytes=_size(each for each in on_device if each.model is model),
            device_kv_bytes=sum(block.size_bytes for block in blocks if block.model_index == model.index),
            host_adapter_bytes=_size(each for each in on_host if each.model is model),
        )

    kv_bytes = sum(block.size_bytes for block in blocks)
    pinned_on_device = _size(each for each in on_device if each.device_pins)
    bottleneck, advice = Bottleneck.IDLE, "None of this tenant's requests is under way."
    if requests:
        bottleneck = scheduler.stats(now, [model.stats for model in models]).bottleneck
        advice = "These figures are this tenant's alone. The operator's statistics give the advice for the server."
    stats = CacheStats(
        device=_tier(memory.device_cache_bytes, on_device, pinned_on_device, len(blocks), kv_bytes),
        host=_tier(memory.host_cache_bytes, on_host, _size(each for each in on_host if each.host_pins), 0, 0),
        models=tuple(map(of_model, models)),
        running_requests=len(running),
        waiting_requests=len(waiting),
        preemptions=0,
        bottleneck=bottleneck,
        advice=advice,
        adapter_evictions=catalog.departures.evictions(now, tenant),
        tensor_parallel=memory.tensor_parallel,
    )
    return Activity(
        stats,
        catalog.names.labels((version for version in on_device if version.ready), tenant),
        catalog.names.labels((request.version for request in waiting if request.version), tenant),
        {Tier.DEVICE: kv_bytes, Tier.HOST: 0},
    )


def _size(versions: Iterable[AdapterVersion]) -> int:
    return sum(version.size_bytes for version in versions)


def _tier(
    capacity_bytes: int, versions: list[AdapterVersion], pinned_bytes: int, blocks: int, kv_bytes: int
) -> TierStats:
    """Describes a tier. The tiers count their hits, misses and evictions for the whole server only, so those are 0."""
    return TierStats(
        capacity_bytes=capacity_bytes,
        adapter_bytes=_size(versions),
        kv_bytes=kv_bytes,
        free_bytes=capacity_bytes - _size(versions) - kv_bytes,
        pinned_bytes=pinned_bytes + kv_bytes,
        adapters=EntryStats(resident=len(versions), hits=0, misses=0, evictions=0),
        kv_blocks=EntryStats(resident=blocks, hits=0, misses=0, evictions=0),
    )
