"""Counts and latencies that the engine's thread writes and any thread may read."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from lora_cache.messages import CacheStats, Tier

BUCKET_SECONDS = tuple(round(factor * 10.0**power, 6) for power in range(-4, 3) for factor in (1, 2.5, 5))


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)  # the last has no upper bound
        self.total_seconds = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.total_seconds += seconds


@dataclass
class Timings:
    queue: Histogram = field(default_factory=Histogram)  # from a request's arrival to the start of its first step
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    adapter_load: Histogram = field(default_factory=Histogram)  # from the host tier to the device tier
    disk_read: Histogram = field(default_factory=Histogram)  # from the store to the host tier
    disk_read_failures: int = 0
    source_fetch: Histogram = field(default_factory=Histogram)  # The finder's thread writes this and the next.
    source_failures: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)  # a finish reason, or an error's status


@dataclass(frozen=True)
class Activity:
    """The stats, and the adapters that a router cares about, each by its name or else its decimal task id."""

    stats: CacheStats
    device_adapters: list[str]
    waiting_adapters: list[str]
    pinned_kv_bytes: dict[Tier, int]
