"""Puts into words what a larger tier would buy."""

from dataclasses import replace

from lora_cache.messages import HitRates, TierStats
from lora_cache.units import format_bytes

LEAST_GAIN = 0.02  # A smaller rise in a hit rate is not worth more memory.
ENOUGH_OF_THE_GAIN = 0.8  # The advice names the smallest size that has this share of what the largest would gain.


def cache_advice(device: TierStats, host: TierStats, in_memory: tuple[HitRates, ...]) -> str:
    """Names the memory that would raise each tier's hit rates, or says that none would."""
    # An adapter that leaves the host tier leaves the device too. So a larger host tier may gain hits only on the
    # device, and its own curve does not show those.
    on_host = _gain(host, "on the host") or _gain(replace(host, hit_rates=in_memory), "on the host")
    if sentences := [*filter(None, (_gain(device, "on the device"), on_host))]:
        return " ".join(sentences)
    has_lookups = any(each.hits + each.misses for each in (device.adapters, device.kv_blocks))
    return "More cache would not help the hit rates." if has_lookups else ""


def _gain(tier: TierStats, where: str) -> str:
    points = [point for point in tier.hit_rates if point.capacity_bytes >= tier.capacity_bytes]
    if not tier.capacity_bytes or not (most := _rises(points[0], points[-1])):
        return ""

    def is_enough(point: HitRates) -> bool:
        rises = _rises(points[0], point)
        return bool(rises) and _total(rises) >= ENOUGH_OF_THE_GAIN * _total(most)

    point = next(filter(is_enough, points))
    rises = (f"{kind} hits from {low:.0%} to {high:.0%}" for kind, (low, high) in _rises(points[0], point).items())
    return f"{format_bytes(point.capacity_bytes - tier.capacity_bytes)} more {where} would raise {' and '.join(rises)}."


def _rises(own: HitRates, larger: HitRates) -> dict[str, tuple[float, float]]:
    """Returns the rates at both sizes, for each kind of entry that would gain enough to be named."""
    rates = {"adapter": (own.adapter_hit_rate, larger.adapter_hit_rate), "KV": (own.kv_hit_rate, larger.kv_hit_rate)}
    return {kind: (low, high) for kind, (low, high) in rates.items() if high - low >= LEAST_GAIN}


def _total(rises: dict[str, tuple[float, float]]) -> float:
    return sum(high - low for low, high in rises.values())
