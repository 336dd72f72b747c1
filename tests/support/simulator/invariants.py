"""What must hold after every event, worked out afresh from what the clients and the machine know."""

from collections import Counter
from contextlib import contextmanager
from itertools import count, pairwise

from kv.pool import Pool
from lora_cache.errors import LoraCacheError
from lora_cache.messages import Tier
from lora_cache.scheduler.scheduler import MAX_OVERTAKES


class WatchedPool(Pool):
    """Stamps each entry when its last pin goes, and holds every victim against a naive search of those stamps."""

    def __init__(self, device_bytes, host_bytes, alignment_bytes):
        super().__init__(device_bytes, host_bytes, alignment_bytes)
        self.alignment_bytes = alignment_bytes
        self.entries = set()  # every one in either tier
        self._clock = count()
        self._device_stamps, self._host_stamps = self._watch(self.device), self._watch(self.host)
        self._leaving_host = None

    def _watch(self, tier):
        stamps, pin, unpin = {}, tier.pin, tier.unpin

        def watched_pin(entry):
            self.entries.add(entry)
            pin(entry)

        def watched_unpin(entry):
            stamps[entry] = next(self._clock)
            unpin(entry)

        tier.pin, tier.unpin = watched_pin, watched_unpin
        return stamps

    def _evict_from_device(self, entry):
        evictable = [other for other in self.entries if other.on_device and not (other.device_pins or other.copying)]
        assert entry in evictable, "a pinned entry was evicted from the device tier"
        if entry is not self._leaving_host:
            assert entry is min(evictable, key=self._device_stamps.get), "the device tier's victim is not the LRU"
        super()._evict_from_device(entry)

    def _evict_from_host(self, entry):
        evictable = [other for other in self.entries if other.on_host and not other.host_pins]
        if not getattr(entry, "stored", True):  # without a store, an upload evicts among one owner's adapters
            evictable = [other for other in evictable if not other.is_adapter or other.owner == entry.owner]
        naive = min(evictable, key=lambda other: (other.is_adapter, self._host_stamps[other]))
        assert entry is naive, "the host tier's victim is not the LRU, KV first"
        assert not (entry.is_adapter and any(e.on_host and not e.is_adapter for e in self.entries)), "KV outstayed"
        self._leaving_host = entry
        super()._evict_from_host(entry)


def check_pool(pool):
    """Bytes sum to the budget, and no byte has two owners."""
    pool.entries = {entry for entry in pool.entries if entry.on_device or entry.on_host}
    on_device = [entry for entry in pool.entries if entry.on_device]
    on_host = [entry for entry in pool.entries if entry.on_host]
    pieces = [piece for entry in on_device for piece in zip(entry.offsets, entry.piece_bytes, strict=True)]
    extents = [extent for entry in on_host for extent in entry.extents]

    for ledger, entries, ranges in ((pool.device.ledger, on_device, pieces), (pool.host.ledger, on_host, extents)):
        for tally, is_adapter in ((ledger.adapters, True), (ledger.blocks, False)):
            sizes = [entry.size_bytes for entry in entries if entry.is_adapter == is_adapter]
            assert (tally.size_bytes, tally.resident) == (sum(sizes), len(sizes)), "the ledger is wrong"
            by_model = Counter()
            for entry in entries:
                by_model[entry.model_index] += entry.size_bytes * (entry.is_adapter == is_adapter)
            assert +by_model == +tally.bytes_by_model, "a model's account is wrong"
        assert sum(size for _, size in ranges) + ledger.free_bytes == ledger.capacity_bytes, "bytes are lost"
        bounded = [(0, 0), *sorted(ranges), (ledger.capacity_bytes, 0)]
        assert all(start + size <= after for (start, size), (after, _) in pairwise(bounded)), "extents overlap"
        assert not any(start % pool.alignment_bytes for start, _ in ranges), "an offset is not aligned"

    assert all(entry.on_host for entry in on_device if entry.is_adapter), "an adapter is on the device alone"
    keyed = {entry for entry in pool.entries if entry.key is not None}
    assert set(pool.published.values()) == keyed, "the prefix index is wrong"
    assert pool.device.ledger.pinned_bytes == sum(e.size_bytes for e in on_device if e.device_pins), "pinned bytes"
    assert pool.host.ledger.pinned_bytes == sum(e.size_bytes for e in on_host if e.host_pins), "pinned bytes"


def check_state(rig):
    pool, scheduler, catalog = rig.pool, rig.scheduler, rig.catalog
    check_pool(pool)
    live = [client.request for client in rig.clients.values() if client.request]
    on_disk = [*scheduler.disk_queue.requests]
    assert Counter(scheduler.running + scheduler.waiting + on_disk) == Counter(live), "a request is lost or has stayed"
    # The pool's pins are those of live requests, copies, uploads, disk reads and explicit pins.
    device = Counter(entry for r in scheduler.running for entry in (r.version, *r.table.blocks) if entry)
    host = Counter(request.version for request in live if request.version and request not in on_disk)
    host.update(pool.copies.entries())
    if upload := catalog.host_upload:
        host.update(filter(None, (upload.version, upload.fallback)))
    host.update(entry for entry in pool.entries if entry.is_adapter and entry.reading)
    current = [slot.version for slot in catalog.names.page(None, None)]
    pinned = {version: pin.tier for version in current if (pin := catalog.pins.of(version))}
    for version, tier in pinned.items():
        host[version] += version.resident  # it is not before it is read, or while a replace reuses its bytes
        device[version] += tier is Tier.DEVICE and version.resident and version not in catalog.pins.to_load
    assert +device == {e: e.device_pins for e in pool.entries if e.device_pins}, "device pins differ from holders"
    assert +host == {e: e.host_pins for e in pool.entries if e.host_pins}, "host pins differ from holders"
    assert all(entry.on_device for entry in +device) and all(entry.on_host for entry in +host), "a pin holds nothing"

    reachable = {*device, *host, *current, *pool.published.values()}
    assert pool.entries <= reachable, "bytes are held by something that nobody can reach"

    for model, lane in scheduler._lanes.of.items():
        own = [request for request in live if request.model is model]
        own.sort(key=lambda request: rig.clients[request.request_id].acceptance)
        assert [each.arrival for each in own] == sorted(each.arrival for each in own), "a model's line is out of order"
        assert (lane.requests, lane.running) == (len(own), len(set(own) & set(scheduler.running))), "a lane miscounts"
        blocks = [block for request in own if request not in on_disk for block in request.table.blocks]
        assert all(block.model_index == model.index for block in blocks), "foreign KV"


@contextmanager
def refusals_change_nothing(rig):
    def snapshot():
        pool = rig.pool
        places = {entry: (entry.on_device, entry.extents, *entry.offsets) for entry in pool.entries}
        order = [*pool.device.idle(), *pool.host.idle_blocks, *pool.host.idle_adapters]
        return places, order, rig.catalog.list(), rig.catalog.pins.device_bytes, rig.catalog.pins.host_bytes

    before = snapshot()
    try:
        yield
    except LoraCacheError:
        assert snapshot() == before, "a refusal changed something"
        raise


def check_admissions(rig, were_running, preempted):
    admitted = [request for request in rig.scheduler.running if request not in were_running]
    assert not (admitted and preempted), "a step both preempted and admitted"
    if admitted and len(rig.scheduler.running) > 1:
        assert rig.pool.device.ledger.reclaimable_bytes >= rig.watermark_bytes, "admission crossed the watermark"
    for request in rig.scheduler.waiting:
        client = rig.clients[request.request_id]
        # Another model's requests may pass one that only waits for a place in its own model's batch.
        passing = [other for other in admitted if other.arrival > request.arrival]
        client.times_overtaken += sum(other.model is request.model for other in passing)
        assert max(client.times_overtaken, request.times_overtaken) <= MAX_OVERTAKES, (
            "a request was overtaken too often"
        )
        if request in were_running:
            assert all(other.arrival < request.arrival for other in rig.scheduler.running), "not the youngest"
