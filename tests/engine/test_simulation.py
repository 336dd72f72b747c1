"""The simulator passes the real code, and catches each fault planted in it."""

from dataclasses import replace

import pytest

import kv.blocks
import lora_cache.scheduler.request
import lora_cache.scheduler.scheduler
from kv.arena import Zone
from kv.copies import CopyQueue
from kv.device import DeviceTier
from kv.host import HostTier
from lora_cache.catalog.catalog import Catalog
from lora_cache.catalog.pins import Pins
from lora_cache.catalog.residency import Residency
from lora_cache.engine.admin.disk_loader import DiskLoader
from lora_cache.engine.loop import Loop
from lora_cache.scheduler.budget import Budget
from lora_cache.scheduler.disk_queue import DiskQueue
from lora_cache.scheduler.request import Request
from lora_cache.scheduler.rope_switch import RopeSwitch
from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.scheduler.speculation import Speculation
from tests.support.simulator.rig import Rig
from tests.support.simulator.simulation import Simulation

SEEDS = range(100)


@pytest.mark.slow
def test_every_invariant_holds():
    reached = set()
    for seed in SEEDS:
        try:
            rig = Simulation(seed).run()
        except Exception as failure:
            failure.add_note(f"seed {seed}")
            raise
        stats = rig.stats()
        counts = {
            "preemption": stats.preemptions,
            "move": rig.machine.moved_bytes,
            "shared prefix": stats.device.kv_blocks.hits,
            "restored prefix": stats.host.kv_blocks.hits,
            "adapter left the device": stats.device.adapters.evictions,
            "adapter left the host": stats.host.adapters.evictions,
            "KV left the host": stats.host.kv_blocks.evictions,
            "token fed back on the device": rig.machine.fed_back_tokens,
            "draft after a token fed back": rig.machine.drafts_after_fed_back_tokens,
            "accepted draft": stats.accepted_draft_tokens,
            "rejected draft": stats.draft_tokens - stats.accepted_draft_tokens,
            "step of a request that had ended": rig.machine.rows_of_ended_requests,
            "disk read": sum(rig.loop.timings.disk_read.counts),
            "failed disk read": rig.loop.timings.disk_read_failures,
            "deadline": rig.loop.timings.outcomes["deadline_exceeded"],
        }
        reached |= {name for name, count in counts.items() if count}
    assert reached == set(counts)


def test_one_seed_gives_one_trace():
    assert Simulation(1).run().trace == Simulation(1).run().trace != Simulation(2).run().trace


def leak_the_adapters_device_pin(patch):
    def leave_device(self, request):
        self.running.remove(request)
        self._lanes.of[request.model].running -= 1
        request.count_as_running(-1)
        request.table.release()

    patch(Scheduler, "_leave_device", leave_device)


def leave_the_adapter_out_of_the_key(patch):
    patch(kv.blocks.BlockTable, "name_adapter", lambda self, digest, first_position: None)


def leave_the_invocations_position_out_of_the_key(patch):
    name = kv.blocks.BlockTable.name_adapter
    patch(kv.blocks.BlockTable, "name_adapter", lambda self, digest, position: name(self, digest, position // 16 * 16))


def name_an_activated_adapter_a_block_late(patch):
    name = kv.blocks.BlockTable.name_adapter
    patch(kv.blocks.BlockTable, "name_adapter", lambda self, digest, at: name(self, digest, at + 15))


def run_a_span_across_the_invocation(patch):
    patch(Request, "_spans", lambda self, *span: [self._span(*span)])


def leave_the_salt_out_of_the_key(patch):
    patch(lora_cache.scheduler.request, "root_key", lambda model, _, variant: kv.blocks.root_key(model, "", variant))


def give_short_and_long_blocks_one_key(patch):
    patch(lora_cache.scheduler.request, "root_key", lambda model, salt, _: kv.blocks.root_key(model, salt))


def go_on_with_the_short_frequencies(patch):
    def add(self, request):
        request.is_long = request.num_tokens > (request.model.rope_switch_length or request.num_tokens)

    patch(RopeSwitch, "add", add)


def evict_the_source_of_a_copy(patch):
    add = CopyQueue.add

    def add_without_pinning(self, shipment):
        add(self, shipment)
        for entry in shipment.entries:
            entry.copying = shipment.to_device

    patch(CopyQueue, "add", add_without_pinning)
    # Leave it to the machine, which sees only bytes.
    patch("tests.support.simulator.rig.check_state", lambda rig: None)


def move_the_end_of_a_copy(patch):
    start = CopyQueue.start

    def start_without_freezing(self):
        copies = start(self)
        for entry in self.entries():
            entry.frozen = False
        return copies

    patch(CopyQueue, "start", start_without_freezing)


def run_before_the_load_ends(patch):
    patch(Request, "is_loading", lambda self: False)


def keep_offsets_after_a_move(patch):
    put = Zone.put

    def put_unannounced(self, entry, piece, depth):
        tables, entry.tables = entry.tables, {}
        put(self, entry, piece, depth)
        entry.tables = tables

    patch(Zone, "put", put_unannounced)


def compact_in_the_wrong_order(patch):
    compact = Zone.compact
    patch(Zone, "compact", lambda self: compact(self)[::-1])


def evict_the_most_recently_used(patch):
    idle = DeviceTier.idle
    patch(DeviceTier, "idle", lambda self: reversed(list(idle(self))))


def evict_an_adapter_before_kv(patch):
    patch(HostTier, "next_victim", lambda self, _: next(iter([*self.idle_adapters, *self.idle_blocks])))


def never_free_a_replaced_version(patch):
    patch(Residency, "free_if_unused", lambda self, version: None)


def let_pins_take_the_room_of_requests(patch):
    patch(Pins, "kv_bytes_beside", lambda self, version: self._pool.device.ledger.capacity_bytes)


def ignore_the_watermark(patch):
    try_to_admit = Scheduler._try_to_admit
    patch(Scheduler, "_try_to_admit", lambda self, request, watermark, *rest: try_to_admit(self, request, 0, *rest))


def never_stop_overtaking(patch):
    patch(lora_cache.scheduler.scheduler, "MAX_OVERTAKES", 10**9)


def never_expire_a_request(patch):
    patch(Loop, "_expire", lambda self, now: None)


def forget_the_deferred_requests(patch):
    patch(Loop, "accept_deferred", lambda self, lora_task_id: self._deferred.pop(lora_task_id))


def answer_a_request_and_leave_it_scheduled(patch):
    def remove(self, request_id):
        self._deferred.get(self._jobs[request_id].lora_task_id, {}).pop(request_id, None)
        return self._jobs.pop(request_id)

    patch(Loop, "_remove", remove)


def run_before_the_disk_read_ends(patch):
    start_reads = DiskQueue.start_reads

    def start_and_release(self, most, start):
        start_reads(self, most, start)
        for request in [*self.requests]:
            if request.lease.version.reading:
                self.arrived(request.lease.version)

    patch(DiskQueue, "start_reads", start_and_release)


def leave_requests_in_the_disk_queue(patch):
    patch(DiskQueue, "arrived", lambda self, version: None)


def keep_the_bytes_of_a_failed_read(patch):
    def abort_read(self, version, error):
        version.reading = False
        self.residency.release(version)

    patch(Catalog, "abort_read", abort_read)
    patch(DiskLoader, "_fail_requests", lambda self, version, error: self._queue.arrived(version))


def remove_files_at_the_delete(patch):
    delete = Catalog.delete

    def delete_and_retire(self, lora_task_id, *args):
        if (version := self.names.version(lora_task_id)) and version.record:
            self.residency._retired.append(version.record)
        delete(self, lora_task_id, *args)

    patch(Catalog, "delete", delete_and_retire)


def never_remove_files(patch):
    patch(Residency, "take_retired", lambda self: [])


def sample_before_the_last_tokens_are_known(patch):
    def run_overlapped(self, plan):
        previous, self._running = self._running, self._launch(plan) if plan.spans else None
        if self._running:
            self._sample(self._running)
        if previous:
            self._finish(previous)

    patch(Loop, "_run_overlapped", run_overlapped)


def feed_back_the_last_known_token(patch):
    span = Request._span

    def stale_span(self, first, end, *outputs):
        return span(self, first, end, *outputs)._replace(token_ids=self.token_ids[first:end] or self.token_ids[-1:])

    patch(Request, "_span", stale_span)


def lose_the_sample_of_a_preempted_request(patch):
    commit = Scheduler.commit

    def commit_the_running(self, plan, result, *times):
        for request in self.waiting:
            result.sampled.pop(request.request_id, None)
            result.scored.pop(request.request_id, None)
        waiting = {request.request_id for request in self.waiting}
        commit(
            self, replace(plan, spans=[span for span in plan.spans if span.request_id not in waiting]), result, *times
        )

    patch(Scheduler, "commit", commit_the_running)


def plan_before_the_drafts_are_verified(patch):
    plan = Scheduler.plan
    patch(Scheduler, "plan", lambda self: replace(plan(self), has_drafts=False))


def keep_the_kv_of_a_rejected_draft(patch):
    settle = Speculation.settle
    patch(Speculation, "settle", lambda self, request, drafted, accepted: settle(self, request, drafted, drafted))


def take_a_scored_prefix_from_the_cache(patch):
    patch(Request, "reusable_blocks", property(lambda self: (len(self.token_ids) - 1) // 16))


def ignore_the_limit_on_output_rows(patch):
    schedule, grant = Request.schedule, Budget._grant
    patch(Request, "schedule", lambda self, tokens, output_rows: schedule(self, tokens, 10**9))
    patch(Budget, "_grant", lambda self, requests, tokens, rows: grant(self, requests, tokens, 10**9))


def drop_the_pin_at_a_replace(patch):
    patch(Pins, "finish_replace", lambda self, replacement: self.unpin(replacement.lora_task_id))


def forget_the_pin_after_a_disk_read(patch):
    patch(Pins, "read_finished", Pins.read_failed)


FAULTS = {
    sample_before_the_last_tokens_are_known: "penalties would miss",
    feed_back_the_last_known_token: "differs from that of the request run alone|read other KV",
    lose_the_sample_of_a_preempted_request: "was not sampled|scores are wrong|hangs|read other KV",
    plan_before_the_drafts_are_verified: "read other KV|penalties would miss",
    keep_the_kv_of_a_rejected_draft: "read other KV",
    take_a_scored_prefix_from_the_cache: "was not sampled|scores are wrong",
    ignore_the_limit_on_output_rows: "too many output rows",
    leak_the_adapters_device_pin: "device pins differ",
    leave_the_adapter_out_of_the_key: "read other KV",
    name_an_activated_adapter_a_block_late: "read other KV",
    run_a_span_across_the_invocation: "read other weights",
    leave_the_salt_out_of_the_key: "read other KV",
    give_short_and_long_blocks_one_key: "read other KV",
    go_on_with_the_short_frequencies: "differs from that of the request run alone",
    evict_the_source_of_a_copy: "source changed",
    move_the_end_of_a_copy: "a copy's",
    run_before_the_load_ends: "a step read other",
    keep_offsets_after_a_move: "read other KV",
    compact_in_the_wrong_order: "a step read other",
    evict_the_most_recently_used: "not the LRU",
    evict_an_adapter_before_kv: "KV first",
    never_free_a_replaced_version: "nobody can reach|files stayed",
    let_pins_take_the_room_of_requests: "hangs",
    ignore_the_watermark: "crossed the watermark",
    never_stop_overtaking: "overtaken too often",
    never_expire_a_request: "outlived its deadline",
    forget_the_deferred_requests: "hangs|was not answered",
    answer_a_request_and_leave_it_scheduled: "has stayed",
    run_before_the_disk_read_ends: "read other weights|source changed",
    leave_requests_in_the_disk_queue: "hangs|nobody can reach",
    keep_the_bytes_of_a_failed_read: "read other weights|host pins differ",
    remove_files_at_the_delete: "still needed them",
    never_remove_files: "files stayed",
    drop_the_pin_at_a_replace: "not those acknowledged",
    forget_the_pin_after_a_disk_read: "pins differ",
}


@pytest.mark.parametrize("plant", FAULTS, ids=lambda plant: plant.__name__)
def test_a_planted_fault_is_caught(plant, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=FAULTS[plant]):
        for seed in SEEDS:
            Simulation(seed).run()


def test_a_key_without_the_invocations_position_is_caught(monkeypatch):
    """Random prompts seldom share a block in which their adapter starts at different places, so these are chosen."""

    def run():
        rig = Rig()
        rig.upload(1, invocation=(1, 2))
        for last_token in (0, 2):
            rig.generate([1, 2, *[0] * 13, 1, last_token], 1)

    run()
    leave_the_invocations_position_out_of_the_key(monkeypatch.setattr)
    with pytest.raises(AssertionError, match="read other KV"):
        run()
