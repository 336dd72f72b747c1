"""Draws a server's stats for a terminal."""

from itertools import accumulate, pairwise

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from lora_cache.messages import CacheStats, ModelStats, Tier, TierStats
from lora_cache.units import format_bytes
from server.terminal import one_line

# Each part has its own glyph, so that the bars read without colour.
_PARTS = (("adapters", "█", "magenta"), ("KV", "▒", "cyan"), ("free", "·", "dim"))
_WIDEST_BAR = 100
_EVICTIONS_OF_EACH_TIER = 3
_HEIGHTS = "▁▂▃▄▅▆▇█"


def stats_view(stats: CacheStats, width: int) -> RenderableType:
    lines: list[RenderableType] = []
    for model in stats.models:
        lines.append(Text.assemble((one_line(model.name), "bold"), f" in {one_line(model.dtype)}"))
        lines.append(
            f"Weights {format_bytes(model.weight_bytes)}, KV {model.kv_bytes_per_token:,} bytes a token, "
            f"up to {model.max_model_len:,} tokens a request"
        )
        if len(stats.models) > 1:
            lines += [*_share(model), ""]
    if stats.tensor_parallel > 1:
        lines.append(f"Sizes are for each of {stats.tensor_parallel} devices")
    lines = lines[:-1] if lines[-1] == "" else lines
    for name, tier in (("Device", stats.device), ("Host", stats.host)):
        lines += ["", *_tier(name, tier, min(width, _WIDEST_BAR)), *_curves(tier)]
    requests = f"{stats.running_requests:,} running, {stats.waiting_requests:,} waiting"
    lines += [
        "",
        _counters(stats),
        "",
        Text.assemble(
            f"{requests}, {stats.preemptions:,} preemptions. ",
            (f"Bottleneck: {stats.bottleneck.replace('_', ' ')}", "bold"),
        ),
        one_line(stats.advice),
    ]
    if stats.draft_tokens:
        lines.append(f"Speculation: {stats.draft_acceptance_rate:.0%} of {stats.draft_tokens:,} drafts accepted")
    for source in (Tier.HOST, Tier.DEVICE):  # An eviction from the host tier matters more: it can lose the adapter.
        for eviction in [each for each in stats.adapter_evictions if each.tier is source][:_EVICTIONS_OF_EACH_TIER]:
            left = f"Adapter {eviction.name or eviction.lora_task_id!r} left the {source} tier"
            lines.append(Text(one_line(f"{left} {eviction.seconds_ago:,.0f} s ago: {eviction.reason}"), style="dim"))
    return Group(*lines)


def bar_cells(sizes: tuple[int, ...], width: int) -> list[int]:
    """Shares `width` among the sizes. A size above zero gets a cell, so a tier looks full or empty only if it is."""
    spare, total = max(0, width - sum(map(bool, sizes))), sum(sizes) or 1
    edges = [spare * reached // total for reached in accumulate(sizes, initial=0)]
    return [end - start + bool(size) for (start, end), size in zip(pairwise(edges), sizes, strict=True)]


def _share(model: ModelStats) -> list[str]:
    return [
        f"Device: adapters {format_bytes(model.device_adapter_bytes)}, KV {format_bytes(model.device_kv_bytes)}. "
        f"Host: adapters {format_bytes(model.host_adapter_bytes)}, KV {format_bytes(model.host_kv_bytes)}",
        f"{model.running_requests:,} running, {model.waiting_requests:,} waiting, {model.step_seconds:,.1f} s in steps",
    ]


def _tier(name: str, tier: TierStats, width: int) -> list[Text]:
    sizes = (tier.adapter_bytes, tier.kv_bytes, tier.free_bytes)
    bar, legend = Text(), Text()
    for (part, glyph, style), size_bytes, cells in zip(_PARTS, sizes, bar_cells(sizes, width), strict=True):
        bar.append(glyph * cells, style)
        legend.append(glyph, style).append(f" {part} {format_bytes(size_bytes)}   ")
    title = f"{name} tier, {format_bytes(tier.capacity_bytes)}"
    return [Text.assemble((title, "bold"), f" ({format_bytes(tier.pinned_bytes)} pinned)"), bar, legend]


def _curves(tier: TierStats) -> list[Table]:
    """Draws the hit rates that the tier would have at other sizes, for the kinds of entry that were looked up."""
    kinds = (
        ("adapter hits", tier.adapters, [point.adapter_hit_rate for point in tier.hit_rates]),
        ("KV hits", tier.kv_blocks, [point.kv_hit_rate for point in tier.hit_rates]),
    )
    sizes = (
        Column(format_bytes(size), justify="right", style="bold" if size == tier.capacity_bytes else "")
        for size in (point.capacity_bytes for point in tier.hit_rates)
    )
    table = Table("at a size of", *sizes, box=None, pad_edge=False, header_style="dim")
    for label, entries, rates in kinds:
        if entries.hits + entries.misses and rates and tier.capacity_bytes:
            table.add_row(label, *(f"{rate:.0%} {_HEIGHTS[round(rate * (len(_HEIGHTS) - 1))]}" for rate in rates))
    return [table] if table.rows else []


def _counters(stats: CacheStats) -> Table:
    columns = (Column(heading, justify="right") for heading in ("resident", "hits", "misses", "hit rate", "evictions"))
    table = Table("", *columns, box=None, pad_edge=False, header_style="dim")
    for name, tier in (("Device", stats.device), ("Host", stats.host)):
        for kind, entries in (("adapters", tier.adapters), ("KV blocks", tier.kv_blocks)):
            lookups = entries.hits + entries.misses
            counts = (f"{count:,}" for count in (entries.resident, entries.hits, entries.misses))
            hit_rate = f"{entries.hits / lookups:.0%}" if lookups else "-"
            table.add_row(f"{name} {kind}", *counts, hit_rate, f"{entries.evictions:,}")
    return table
