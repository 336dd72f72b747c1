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

    def evict_first(self, entry):
        self._host_stamps[entry] = -next(self._clock)
        super().evict_first(entry)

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

    reachable = {*device, *host, *current, *(request.version for request in on_disk), *pool.published.values()}
    assert pool.entries <= reachable, "bytes are held by something that nobody can reach"

    for model, lane in scheduler._lanes.of.items():
        own = [request for request in live if request.model is model]
        own.sort(key=lambda request: rig.clients[request.request_id].acceptance)
        assert [each.arrival for each in own] == sorted(each.arrival for each in own), "a model's line is out of order"
        assert (lane.requests, lane.running) == (len(own), len(set(own) & set(scheduler.running))), "a lane miscounts"
        for request in own:
            for counted, part in ((request.share, "share"), (request.group, "group")):
                running = sum(getattr(each, part) is counted for each in scheduler.running)
                assert counted is None or counted.running == running, f"a {part} miscounts"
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


@contextmanager
def limits_count_only_the_tenants_own(rig, job):
    """A request is refused by a limit if its own tenant has reached that limit, and only then."""
    own = [
        client.request
        for client in rig.clients.values()
        if client.job.tenant_name == job.tenant_name and client.job.request_id in rig.scheduler._requests
    ]
    waiting = sum(request.model is job.model and request not in rig.scheduler.running for request in own)
    most = job.tenant.max_requests if job.tenant else None
    reached = {"max_requests": most is not None and len(own) >= most, "queue is full": waiting >= rig.max_waiting}
    try:
        yield
    except LoraCacheError as refusal:
        assert all(reached[limit] for limit in reached if limit in str(refusal)), "refused for another tenant's load"
        raise
    assert not any(reached.values()), "a tenant passed its limit"


def check_admissions(rig, were_running):
    running = rig.scheduler.running
    admitted = [request for request in running if request not in were_running]
    preempted = [request for request in rig.scheduler.waiting if request in were_running]
    if admitted and len(running) > 1:
        assert rig.pool.device.ledger.reclaimable_bytes >= rig.watermark_bytes, "admission crossed the watermark"
    everyone = [*running, *rig.scheduler.waiting]
    if len({request.share.tenant.name for request in everyone}) == 1 and not any(each.group for each in everyone):
        assert not (admitted and preempted), "a step both preempted and admitted"
        assert all(other.arrival < each.arrival for each in preempted for other in running), "not the youngest"
    for request in rig.scheduler.waiting:
        client = rig.clients[request.request_id]
        # Any request may pass a choice, or one of another share. A much shorter one may pass one that waits for tokens.
        passing = [other for other in admitted if other.arrival > request.arrival and other.share is request.share]
        if request.is_scoring:  # It may be waiting for output rows, which only another scored prompt takes from it.
            passing = [other for other in passing if other.is_scoring]
        client.times_overtaken += sum(
            2 * other.num_tokens > request.num_tokens for other in passing if not request.group
        )
        assert max(client.times_overtaken, request.times_overtaken) <= MAX_OVERTAKES, (
            "a request was overtaken too often"
        )
