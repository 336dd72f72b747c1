"""Estimates the hit rates that each tier would have had at other sizes. docs/cache.md explains the method."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from kv.entry import Entry
from kv.ghost import MAX_KEYS, GhostLru
from kv.pool import Pool
from lora_cache.catalog.version import AdapterVersion
from lora_cache.messages import HitRates

SCALES = (1 / 4, 1 / 2, 1, 2, 4, 8)  # These are the sizes, as multiples of a tier's own. A level is an index here.
OWN = SCALES.index(1)
HALF_LIFE_REQUESTS = 10_000  # Every count is halved after this many requests, so that the estimate follows the traffic.
_LEVELS = range(len(SCALES))


class _Curve:
    """The hits and lookups of one kind of entry in one tier, at each size."""

    def __init__(self) -> None:
        self.hits, self.lookups = [0.0] * len(SCALES), [0.0] * len(SCALES)

    def count(self, level: int, hits: int, lookups: int) -> None:
        self.hits[level] += hits
        self.lookups[level] += lookups

    def count_blocks(self, hits: int, lookups: int, sampled_at: Sequence[int], stride: int) -> None:
        """Counts the real hits, and at other sizes adds what the sampled blocks, counted by level, gained or lost."""
        sampled_hits = [*accumulate(sampled_at)]
        for level in _LEVELS:
            self.count(level, hits + stride * (sampled_hits[level] - sampled_hits[OWN]), lookups)

    def halve(self) -> None:
        self.hits, self.lookups = [each / 2 for each in self.hits], [each / 2 for each in self.lookups]

    def rate(self, level: int) -> float:
        return min(1.0, max(0.0, self.hits[level] / self.lookups[level])) if self.lookups[level] else 0.0


class _Tier:
    def __init__(self, capacity_bytes: int, block_bytes: int) -> None:
        self.capacities = [int(capacity_bytes * scale) for scale in SCALES]
        self.adapters, self.blocks = _Curve(), _Curve()
        # One block in `stride` is followed, and stands for that many. It is a power of two, so that a sparser sample
        # is part of a denser one.
        self.stride = 1 << (self.capacities[-1] // block_bytes // (MAX_KEYS // 2)).bit_length()

    def hit_rates(self) -> tuple[HitRates, ...]:
        return tuple(
            HitRates(
                capacity_bytes=capacity, adapter_hit_rate=self.adapters.rate(level), kv_hit_rate=self.blocks.rate(level)
            )
            for level, capacity in enumerate(self.capacities)
        )


class Forecast:
    """Plays the real traffic through ghost caches. An adapter's key there is its task id, and a block's is its own."""

    def __init__(self, pool: Pool, block_bytes: int) -> None:
        self._pool = pool
        self.device = _Tier(pool.device.ledger.capacity_bytes, block_bytes)
        self.host = _Tier(pool.host.ledger.capacity_bytes, block_bytes)
        self.host.stride = max(self.host.stride, self.device.stride)  # Blocks reach its ghost through the device's.
        self._on_device = GhostLru(len(SCALES))
        # The host tier has two orders, because every block there is evicted before any adapter.
        self._host_adapters, self._host_blocks = GhostLru(len(SCALES)), GhostLru(len(SCALES))
        self._in_memory = _Curve()  # all the requests for adapters, by the size of the host tier
        self._requests = 0

    # Lookups.

    def count_adapter(self, lora_task_id: int, version: AdapterVersion | None) -> None:
        """Counts a request's arrival. `version` is None if the id is unknown, as it is once its adapter is lost."""
        in_use = version is not None and version.device_pins > 0
        on_device = 0 if in_use else self._on_device.level(lora_task_id)
        on_host = 0 if version and version.host_references else self._host_adapters.level(lora_task_id)
        on_host = _agreeing(on_host, is_hit=version is not None and version.resident)
        if version and version.resident:
            on_device = _agreeing(on_device, is_hit=version.ready)
        # The device tier holds an adapter only while the host tier does, and the host tier sees only its misses.
        for level in _LEVELS:
            self.device.adapters.count(level, on_device <= level and on_host <= OWN, 1)
            self._in_memory.count(level, on_host <= level, 1)
            if on_device > OWN or on_host > level:
                self.host.adapters.count(level, on_host <= level, 1)

    def count_prefix(self, keys: Sequence[bytes], on_device: Sequence[bool]) -> None:
        """Counts a prompt's reusable blocks, just before `admit`. `on_device` has an item for each cached one."""
        device_at, host_at = [0] * (len(SCALES) + 1), [0] * (len(SCALES) + 1)
        for index, key in _sample(keys, self.device.stride):
            is_cached = index < len(on_device)
            is_on_device = is_cached and on_device[index]
            # A block that is in the tier and not in its ghost is being used by another request.
            level = 0 if is_on_device and key not in self._on_device else self._on_device.level(key)
            device_at[_agreeing(level, is_hit=is_on_device)] += 1
            if not is_on_device and _is_sampled(key, self.host.stride):
                host_at[_agreeing(0 if level <= OWN else self._host_blocks.level(key), is_hit=is_cached)] += 1
        hits = sum(on_device)
        self.device.blocks.count_blocks(hits, len(keys), device_at, self.device.stride)
        self.host.blocks.count_blocks(len(on_device) - hits, len(keys) - hits, host_at, self.host.stride)
        self._requests += 1
        if self._requests % HALF_LIFE_REQUESTS == 0:
            for curve in (self.device.adapters, self.device.blocks, self.host.adapters, self.host.blocks):
                curve.halve()
            self._in_memory.halve()

    def in_memory_rates(self) -> tuple[HitRates, ...]:
        """Returns, for each size of the host tier, the share of requests whose adapter would be in either tier."""
        return tuple(
            HitRates(capacity_bytes=capacity, adapter_hit_rate=self._in_memory.rate(level), kv_hit_rate=0)
            for level, capacity in enumerate(self.host.capacities)
        )

    # What requests hold on the device.

    def admit(self, version: AdapterVersion | None, keys: Sequence[bytes]) -> None:
        """Notes that a request has pinned its adapter and room for the blocks of these keys."""
        if version and version.current:
            self._on_device.take(version.lora_task_id)
        for _, key in _sample(keys, self.device.stride):
            self._on_device.take(key)
            self._host_blocks.take(key)
        self._trim()

    def release(self, version: AdapterVersion | None, blocks: Iterable[Entry]) -> None:
        """Notes that a request has given back its adapter and these blocks, which are in the order of its tokens."""
        stride = self.device.stride
        for block in reversed([*blocks]):
            if block.key and not block.device_pins and _is_sampled(block.key, stride):
                self._on_device.add(block.key, block.size_bytes * stride)
        if version and version.current and not version.device_pins:
            self._on_device.add(version.lora_task_id, version.size_bytes)
        self._trim()

    # Adapters in the host tier.

    def retain(self, version: AdapterVersion) -> None:
        if version.current:
            self._host_adapters.take(version.lora_task_id)

    def unretain(self, version: AdapterVersion) -> None:
        """Notes that nothing keeps the version in the host tier any more."""
        is_import = version.stored and not version.requests
        if version.current and not is_import:
            self._host_adapters.add(version.lora_task_id, version.size_bytes)
            self._trim()

    def note_import(self, version: AdapterVersion) -> None:
        """Notes an upload to a store, which takes only free bytes of the host tier."""
        self._host_adapters.add_where_free(version.lora_task_id, version.size_bytes, self.host.capacities)

    def forget(self, lora_task_id: int) -> None:
        """Notes a delete or a replace, after which the id's weights would have left a tier of any size."""
        self._on_device.take(lora_task_id)
        self._host_adapters.take(lora_task_id)

    def _trim(self) -> None:
        device, host = self._pool.device, self._pool.host
        evicted = self._on_device.trim(self.device.capacities, device.ledger.pinned_bytes)[OWN]
        for key, size_bytes in evicted:
            if isinstance(key, bytes) and _is_sampled(key, self.host.stride):
                self._host_blocks.add(key, size_bytes * self.host.stride // self.device.stride)
        retained_bytes = host.ledger.pinned_bytes - host.copying_kv_bytes
        self._host_adapters.trim(self.host.capacities, retained_bytes)
        adapter_bytes = accumulate(self._host_adapters.bytes_by_level, initial=retained_bytes)
        next(adapter_bytes)
        rooms = [capacity - used for capacity, used in zip(self.host.capacities, adapter_bytes, strict=True)]
        self._host_blocks.trim([room - self._pool.save_ahead_bytes(room) for room in rooms])


def _agreeing(level: int, *, is_hit: bool) -> int:
    """Moves a level to the side of the tier's own size on which the real lookup fell."""
    return min(level, OWN) if is_hit else max(level, OWN + 1)


def _is_sampled(key: bytes, stride: int) -> bool:
    return not int.from_bytes(key[:4]) % stride


def _sample(keys: Sequence[bytes], stride: int) -> list[tuple[int, bytes]]:
    return [(index, key) for index, key in enumerate(keys) if _is_sampled(key, stride)]
