"""Capacity, uploads, replaces, deletes and pins."""

import pytest

from lora_cache.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    LoraCacheError,
    NotFoundError,
    ResourceExhaustedError,
)
from lora_cache.messages import Tier
from tests.support.simulator.rig import BLOCK, Rig

SIZE = 64  # of the rig's default adapter


def prompt(seed, blocks):
    return [seed] * (16 * blocks + 1)


@pytest.mark.parametrize(("host_bytes", "held"), [(SIZE, 1), (3 * SIZE - 1, 2), (3 * SIZE, 3), (3 * SIZE + 1, 3)])
def test_the_host_tier_holds_exactly_what_divides_however_much_kv_passes(host_bytes, held):
    rig = Rig(SIZE + 4 * BLOCK, host_bytes)
    for lora_task_id in range(5):
        rig.upload(lora_task_id)
        for seed in range(3):
            rig.generate(prompt(seed, 3), lora_task_id)
        assert rig.ids() == list(range(lora_task_id + 1))[-held:]


def test_with_room_for_two_both_are_served_and_nothing_is_evicted():
    rig = Rig(2 * SIZE + BLOCK, 2 * SIZE)
    rig.upload(1), rig.upload(2)
    found = [rig.generate([1], lora_task_id).adapter_found_in for lora_task_id in (1, 2, 1, 2)]
    assert found == [Tier.HOST, Tier.HOST, Tier.DEVICE, Tier.DEVICE]
    stats = rig.stats()
    assert stats.adapter_evictions == ()
    assert (stats.device.adapters.hits, stats.device.adapters.misses, stats.host.adapters.hits) == (2, 2, 2)


@pytest.mark.parametrize(
    ("device_bytes", "host_bytes", "flag"),
    [(SIZE + BLOCK - 1, SIZE, "--device-cache"), (SIZE + BLOCK, SIZE - 1, "--host-cache")],
)
def test_an_adapter_that_can_never_fit_is_invalid(device_bytes, host_bytes, flag):
    with pytest.raises(InvalidArgumentError, match=f"{SIZE} bytes.*{flag}"):
        Rig(device_bytes, host_bytes).upload(1)


def test_an_evicted_id_says_when_and_what_needed_the_room():
    rig = Rig(host_bytes=2 * SIZE)
    rig.upload(1), rig.upload(2, name="second")
    rig.generate([1], 1)  # so 2 is the least recently used
    rig.upload(3)
    rig.now += 12
    why = "evicted from the host tier 12.0 s ago: the upload of adapter 3 needed 64 bytes"
    with pytest.raises(NotFoundError, match=why):
        rig.submit([1], 2)
    with pytest.raises(NotFoundError, match=why):
        rig.catalog.names.id_of("second", rig.now)
    [eviction] = rig.stats().adapter_evictions
    assert (eviction.lora_task_id, eviction.tier, eviction.seconds_ago) == (2, Tier.HOST, pytest.approx(12))
    assert rig.stats().host.adapters.misses == 1


def test_a_device_eviction_is_listed_with_its_reason():
    rig = Rig(SIZE + BLOCK)
    rig.upload(1), rig.upload(2)
    rig.generate([1], 1), rig.generate([1], 2)
    [eviction] = rig.stats().adapter_evictions
    assert (eviction.lora_task_id, eviction.tier) == (1, Tier.DEVICE)
    assert eviction.reason == f"a request for adapter 2 needed {SIZE + BLOCK} bytes"


def test_an_eviction_keeps_both_names_and_outlasts_routine_ones():
    rig = Rig(SIZE + BLOCK, 2 * SIZE)
    for task_id, name in enumerate(("pirate", "butler", "json")):
        rig.upload(task_id, name=name)
    for index in range(100):
        rig.generate([1], 1 + index % 2)
    rig.delete(1), rig.upload(0, name="newcomer")
    *routine, lost = rig.stats().adapter_evictions
    assert (lost.name, lost.tier, lost.reason) == ("pirate", Tier.HOST, "the upload of adapter 'json' needed 64 bytes")
    assert len(routine) == 64
    assert (routine[0].name, routine[0].reason) == ("butler", "a request for adapter 'json' needed 96 bytes")


def test_an_id_never_uploaded_is_not_found():
    with pytest.raises(NotFoundError, match="no adapter with task id 0"):
        Rig().submit([1], 0)


def test_a_waiting_request_keeps_its_adapter_in_the_host_tier():
    rig = Rig(host_bytes=SIZE)
    rig.upload(1)
    rig.submit([1], 1)
    with pytest.raises(ResourceExhaustedError, match="hold 64 of the host tier's 64"):
        rig.upload(2)
    rig.drain()
    rig.upload(2)
    assert rig.ids() == [2]


def test_kv_in_flight_delays_an_upload_and_costs_no_adapter_its_place():
    rig = Rig(4 * BLOCK, 2 * SIZE)
    rig.upload(1)
    rig.generate(prompt(0, 3))
    rig.submit(prompt(1, 3))
    rig.step_with_slow_copies()
    assert rig.machine.in_flight
    upload = rig.begin_upload(2)
    with pytest.raises(AssertionError, match="waits for a step"):
        rig.complete(upload)
    rig.step()
    rig.complete(upload)
    assert rig.ids() == [1, 2]


def test_a_delete_frees_both_tiers_after_the_last_request():
    rig = Rig()
    rig.upload(1)
    client = rig.submit([1], 1, max_tokens=5)
    rig.step()
    rig.delete(1)
    with pytest.raises(NotFoundError, match="was deleted"):
        rig.submit([1], 1)
    assert rig.stats().device.adapter_bytes == rig.stats().host.adapter_bytes == SIZE
    rig.drain()
    assert len(client.output) == 5
    assert rig.stats().device.adapter_bytes == rig.stats().host.adapter_bytes == 0


def test_the_same_weights_are_a_no_op_under_their_id_and_a_second_entry_under_another():
    rig = Rig()
    rig.upload(1, version="v")
    again = rig.begin_upload(1, version="v")
    rig.complete(again, until="the write")
    assert again.done()
    assert rig.stats().host.adapter_bytes == SIZE
    rig.upload(2, version="v")
    assert rig.stats().host.adapter_bytes == 2 * SIZE


def test_other_weights_or_a_taken_name_need_replace():
    rig = Rig()
    rig.upload(1, name="a")
    for lora_task_id, name in ((1, ""), (None, "a"), (2, "a")):
        with pytest.raises(AlreadyExistsError):
            rig.upload(lora_task_id, name=name, version="other")
    assert rig.upload(None, name="a", version="other", replace=True).lora_task_id == 1
    rig.upload(2, name="a", replace=True)
    assert [adapter.name for adapter in rig.catalog.list()] == ["", "a"]
    assert rig.catalog.names.id_of("a", rig.now) == 2


@pytest.mark.parametrize("name", ["12", "a\nb", "\x1b[31m", "a" * 257])
def test_a_name_must_be_short_printable_and_not_a_number(name):
    with pytest.raises(InvalidArgumentError, match="name"):
        Rig().upload(1, name=name)


@pytest.mark.parametrize("tier", [None, Tier.HOST, Tier.DEVICE])
def test_a_replace_works_in_tiers_of_exactly_one_adapter_and_keeps_pin_and_name(tier):
    rig = Rig(SIZE + BLOCK, SIZE)
    old = rig.upload(1, name="a")
    rig.pin(1, tier)
    rig.generate([1], 1)
    new = rig.upload(1, version="new", replace=True)
    assert (new.name, new.pinned_in) == ("a", tier)
    assert rig.generate([1], 1).adapter_digest == new.digest != old.digest


def test_a_replace_in_a_full_tier_evicts_no_other_adapter():
    rig = Rig(host_bytes=2 * SIZE)
    rig.upload(1), rig.upload(2)
    rig.upload(2, version="new", replace=True)
    assert rig.ids() == [1, 2]


def test_accepted_requests_finish_on_the_old_weights():
    rig = Rig()
    old = rig.upload(1)
    before = rig.submit([1], 1, max_tokens=20)
    new = rig.upload(1, version="new", replace=True)
    after = rig.submit([1], 1, max_tokens=20)
    rig.drain()
    assert (before.request.adapter_digest, after.request.adapter_digest) == (old.digest, new.digest)
    assert before.output != after.output
    assert rig.stats().host.adapter_bytes == SIZE


def test_an_aborted_replace_keeps_the_old_weights_unless_it_had_taken_their_bytes():
    roomy, tight = Rig(host_bytes=2 * SIZE), Rig(host_bytes=SIZE)
    for rig in (roomy, tight):
        old = rig.upload(1)
        upload = rig.begin_upload(1, version="new", replace=True)
        rig.complete(upload, until="the write")
        rig.resume(upload, fail=True)
        with pytest.raises(LoraCacheError, match="the simulated write failed"):
            rig.complete(upload)
    assert roomy.generate([1], 1).adapter_digest == old.digest
    with pytest.raises(NotFoundError, match="a replace reused its bytes"):
        tight.submit([1], 1)


def test_a_picked_id_is_never_one_seen_before():
    rig = Rig()
    seen = [0, 2**64 - 1, 2**32 + 1, 2**32 - 1, 7]
    for lora_task_id in seen:
        rig.upload(lora_task_id)
        rig.delete(lora_task_id)
    assert [rig.upload(None, version="v").lora_task_id for _ in range(2)] == [2**32, 2**32 + 2]


def test_listing_pages_by_id():
    rig = Rig()
    for lora_task_id in (5, 0, 9, 3):
        rig.upload(lora_task_id)
    pages = [rig.catalog.list(after, 2) for after in (None, 0, 4, 9)]
    assert [[adapter.lora_task_id for adapter in page] for page in pages] == [[0, 3], [3, 5], [5, 9], []]


def test_a_device_pin_loads_in_the_next_step_and_outlasts_any_churn():
    rig = Rig(2 * SIZE + BLOCK, 2 * SIZE)
    rig.upload(1)
    rig.generate(prompt(0, 4))
    assert rig.pin(1, Tier.DEVICE).tiers == (Tier.HOST,)
    assert not rig.scheduler.idle
    rig.step()
    for lora_task_id in range(2, 6):
        assert rig.catalog.get(1, rig.now).tiers == (Tier.DEVICE, Tier.HOST)
        rig.upload(lora_task_id)
        rig.generate([1], lora_task_id)
    rig.pin(1, None)
    assert rig.stats().device.pinned_bytes == rig.stats().host.pinned_bytes == 0


def test_pins_must_leave_room_for_one_request():
    rig = Rig(2 * SIZE + BLOCK - 1)
    rig.upload(1), rig.upload(2)
    rig.pin(1, Tier.DEVICE)
    with pytest.raises(ResourceExhaustedError, match="no room to run one request"):
        rig.pin(2, Tier.DEVICE)
    with pytest.raises(ResourceExhaustedError, match="pinned adapters take 64 bytes"):
        rig.submit([1], 2)
    assert rig.catalog.get(2, rig.now).pinned_in is None


def test_a_pin_may_not_take_the_room_of_an_accepted_request():
    rig = Rig(SIZE + 2 * BLOCK)
    rig.upload(1)
    rig.submit([1], max_tokens=33)
    with pytest.raises(ResourceExhaustedError, match="an accepted request"):
        rig.pin(1, Tier.DEVICE)
    rig.drain()
    rig.pin(1, Tier.DEVICE)
    assert rig.generate([1], max_tokens=33).max_tokens == 32
