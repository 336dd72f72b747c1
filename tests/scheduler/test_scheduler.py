"""The policy, case by case. The rig itself compares every output with that of the request run alone."""

import pytest

from lora_cache.errors import InvalidArgumentError, ResourceExhaustedError
from lora_cache.messages import Bottleneck, Tier
from lora_cache.scheduler.diagnosis import WINDOW_SECONDS
from lora_cache.scheduler.scheduler import MAX_OVERTAKES
from lora_cache.step.plan import LAST_SAMPLE
from tests.support.simulator.rig import BLOCK, Rig

SIZE = 64  # of the rig's default adapter
BIG = (4 * BLOCK, 4 * BLOCK)  # an adapter's pieces
ROOM_FOR_ONE_BIG = 15 * BLOCK


def prompt(seed, blocks):
    """Fills that many blocks, and starts one more."""
    return [seed] * (16 * blocks + 1)


def tokens_by_request(plan):
    return [(span.request_id, len(span.token_ids)) for span in plan.spans]


# Batching.


def test_decodes_go_first_and_prefills_share_what_is_left():
    rig = Rig(max_batch_tokens=20)
    rig.submit([0], max_tokens=9)
    rig.submit([1] * 45)
    rig.submit([2] * 30)
    assert [tokens_by_request(rig.step()) for _ in range(5)] == [
        [(0, 1), (1, 19)],
        [(0, 1), (1, 19)],
        [(0, 1), (1, 7), (2, 12)],
        [(0, 1), (2, 18)],
        [(0, 1)],
    ]


def test_the_queue_is_bounded():
    rig = Rig(max_waiting=2)
    rig.submit([0]), rig.submit([0])
    with pytest.raises(ResourceExhaustedError, match="queue is full"):
        rig.submit([0])


def test_a_prompt_that_can_never_fit_is_refused_with_both_figures():
    rig = Rig(49 * BLOCK + SIZE)
    rig.upload(1)
    with pytest.raises(InvalidArgumentError, match="needs 63 KV blocks, but the device tier holds 49"):
        rig.submit([0] * 1000, 1)


def test_max_tokens_is_lowered_to_what_the_tier_holds_whatever_the_watermark():
    rig = Rig(3 * BLOCK + SIZE, watermark_bytes=3 * BLOCK)
    rig.upload(1)
    client = rig.submit([0] * 40, 1, max_tokens=1000)
    rig.drain()
    assert len(client.output) == client.request.max_tokens == 9


# The prefix cache.


def test_no_hit_across_adapters_salts_or_replaced_weights():
    rig = Rig()
    digest = rig.upload(1, name="a").digest
    rig.upload(2)
    askers = [(1, ""), (2, ""), (None, ""), (None, "a"), (None, digest), (1, digest)]
    for expected in (0, 48):
        for lora_task_id, salt in askers:
            assert rig.generate(prompt(0, 3), lora_task_id, salt=salt).num_cached_prompt_tokens == expected
    rig.upload(1, version="new", replace=True)
    assert rig.generate(prompt(0, 3), 1).num_cached_prompt_tokens == 0


def test_the_same_weights_hit_under_any_id():
    rig = Rig()
    rig.upload(1, version="v"), rig.upload(2, version="v")
    rig.generate(prompt(0, 3), 1)
    assert rig.generate(prompt(0, 3), 2).num_cached_prompt_tokens == 48


def test_the_last_prompt_token_is_always_computed():
    rig = Rig()
    assert [rig.generate([0] * 32).num_cached_prompt_tokens for _ in range(2)] == [0, 16]


def test_generated_tokens_are_cached_for_the_next_turn():
    rig = Rig()
    first = rig.generate([0] * 10, max_tokens=30)
    assert rig.generate([*first.token_ids, 1]).num_cached_prompt_tokens == 32


def test_samples_of_one_prompt_share_its_blocks_even_when_they_start_together():
    rig = Rig()
    for _ in range(3):
        rig.submit(prompt(0, 4), max_tokens=5)
    rig.step()
    assert rig.stats().device.pinned_bytes == (4 + 3) * BLOCK


def test_suffixes_are_evicted_first_and_the_adapter_last():
    rig = Rig(SIZE + 5 * BLOCK, host_bytes=SIZE)
    rig.upload(1)
    rig.generate(prompt(0, 4), 1)
    rig.generate(prompt(1, 2))
    again = rig.generate(prompt(0, 4), 1)
    assert (again.num_cached_prompt_tokens, again.adapter_found_in) == (32, Tier.DEVICE)


def test_an_evicted_prefix_comes_back_from_the_host_tier_in_a_few_runs():
    rig = Rig(65 * BLOCK, 200 * BLOCK, max_batch_tokens=2048)
    rig.generate(prompt(0, 64)), rig.generate(prompt(1, 64))
    client = rig.submit(prompt(0, 64))
    assert not rig.step().spans  # what it evicts is saved first
    rig.step_with_slow_copies()
    [restore] = [copy for copy in rig.machine.in_flight if copy.to_device]
    assert len(restore.runs) <= 4
    assert tokens_by_request(rig.step()) == [(2, 1)]
    assert client.request.num_cached_prompt_tokens == 1024
    assert rig.stats().host.kv_blocks.hits == 64


def test_a_small_host_tier_keeps_the_start_of_a_prefix():
    rig = Rig(9 * BLOCK, 3 * BLOCK)
    rig.generate(prompt(0, 8))
    rig.generate(prompt(1, 8), max_tokens=1)
    assert rig.generate(prompt(0, 8)).num_cached_prompt_tokens == 48


def test_a_tier_full_of_cached_kv_costs_no_step_and_loses_no_block():
    rig = Rig(40 * BLOCK, 400 * BLOCK)
    rig.upload(1)
    for seed in range(12):
        rig.generate(prompt(seed, 4))
    for seed in range(100, 104):
        rig.submit([seed], 1 if seed == 100 else None, max_tokens=100)
    assert [len(rig.step().spans) for _ in range(100)] == [4] * 100
    assert rig.stats().preemptions == 0
    assert [rig.generate(prompt(seed, 4)).num_cached_prompt_tokens for seed in range(12)] == [64] * 12


# Wrong weights.


def test_adapters_may_come_and_go_while_two_requests_decode():
    rig = Rig(3 * SIZE + 7 * BLOCK, 3 * SIZE)
    rig.upload(1), rig.upload(2)
    clients = [rig.submit([0], lora_task_id, max_tokens=40) for lora_task_id in (1, 2)]
    for lora_task_id in range(3, 13):
        rig.upload(lora_task_id, [4 + lora_task_id % 4 * 4] * 4)
        rig.submit([0], lora_task_id)
        for _ in range(4):
            rig.step()
    assert [len(client.output) for client in clients] == [40, 40]
    assert rig.stats().host.adapters.evictions >= 5


# Leaks.


@pytest.mark.parametrize("state", ["waiting", "loading", "prefilling", "decoding"])
def test_cancelling_leaves_nothing_pinned(state):
    rig = Rig(max_batch_tokens=20)
    rig.upload(1)
    clients = [rig.submit(prompt(0, 2), 1, max_tokens=50) for _ in range(3)]
    if state == "loading":
        rig.step_with_slow_copies()
    for _ in range({"prefilling": 1, "decoding": 10}.get(state, 0)):
        rig.step()
    assert bool(clients[0].output) == (state == "decoding")
    for client in clients:
        rig.cancel(client)
    assert rig.stats().device.pinned_bytes == (SIZE if state == "loading" else 0)
    rig.step()
    assert rig.stats().device.pinned_bytes == rig.stats().host.pinned_bytes == 0
    assert rig.scheduler.idle


# Hangs.


def rig_with_room_for_one():
    rig = Rig(ROOM_FOR_ONE_BIG)
    rig.upload(1, BIG), rig.upload(2, BIG)
    return rig


def test_a_stream_for_one_adapter_overtakes_another_exactly_up_to_the_bound():
    rig = rig_with_room_for_one()
    rig.submit([0], 1, max_tokens=4)
    starved = rig.submit([0], 2)
    for _ in range(MAX_OVERTAKES + 5):
        rig.submit([0], 1, max_tokens=4)
        rig.step()
    assert starved.ended
    assert starved.times_overtaken == MAX_OVERTAKES


def test_a_base_request_passes_those_waiting_for_room_for_their_adapter():
    rig = rig_with_room_for_one()
    rig.submit([0], 1, max_tokens=40)
    for _ in range(50):
        rig.submit([0], 2)
    rig.step()
    base = rig.submit([0])
    rig.step()
    assert base.ended


def test_a_base_request_runs_while_an_adapter_loads():
    rig = Rig(max_batch_tokens=16)
    rig.upload(1)
    cold, base = rig.submit(prompt(0, 4), 1), rig.submit([0])
    rig.step_with_slow_copies()
    assert base.ended and not cold.ended


def test_a_preempted_request_gives_up_its_adapter_to_one_that_waits():
    rig = Rig(ROOM_FOR_ONE_BIG)
    rig.upload(1, BIG), rig.upload(2, BIG)
    rig.submit([0], max_tokens=100)
    preempted, waiting = rig.submit([1], 1, max_tokens=100), rig.submit([2], 2)
    while not rig.scheduler.preemptions:
        rig.step()
    assert rig.scheduler.waiting == [preempted.request, waiting.request]
    rig.step(), rig.step()
    assert waiting.ended
    rig.drain()
    assert len(preempted.output) == 100


@pytest.mark.parametrize(("host_blocks", "recomputes"), [(0, True), (40, False)])
def test_a_preempted_request_resumes_from_the_host_tier_or_recomputes(host_blocks, recomputes):
    rig = Rig(9 * BLOCK, host_blocks * BLOCK)
    rig.submit([0], max_tokens=140)
    youngest = rig.submit([1], max_tokens=100)
    computed = 0
    while not youngest.ended:
        computed += dict(tokens_by_request(rig.step())).get(1, 0)
    assert rig.stats().preemptions == 1
    assert computed == (164 if recomputes else 100)
    assert youngest.request.num_cached_prompt_tokens == 0


@pytest.mark.parametrize(("watermark_bytes", "running"), [(0, 4), (BLOCK, 3), (BLOCK + 1, 2), (9 * BLOCK, 1)])
def test_admission_leaves_the_watermark_unless_nothing_runs(watermark_bytes, running):
    rig = Rig(4 * BLOCK, watermark_bytes=watermark_bytes)
    for seed in range(5):
        rig.submit([seed], max_tokens=5)
    assert len(rig.step().spans) == running


# The diagnosis.


@pytest.mark.parametrize(
    ("options", "requests", "prompt_tokens", "bottleneck", "advice"),
    [
        ({"device_bytes": 100 * BLOCK}, 1, 5, Bottleneck.LOW_CONCURRENCY, "more requests at once"),
        ({}, 8, 5, Bottleneck.COMPUTE, "--device "),
        ({"max_batch_tokens": 8}, 2, 200, Bottleneck.COMPUTE, "--max-batch-tokens"),
        ({"max_batch_size": 2}, 3, 5, Bottleneck.BATCH_LIMIT, "--max-batch-size"),
        ({"device_bytes": 2 * BLOCK}, 3, 5, Bottleneck.DEVICE_CACHE, "Raise --device-cache"),
        ({"device_bytes": 3 * BLOCK, "watermark_bytes": BLOCK}, 3, 5, Bottleneck.DEVICE_CACHE, "Lower --watermark"),
    ],
)
def test_the_advice_names_what_would_help(options, requests, prompt_tokens, bottleneck, advice):
    rig = Rig(**options)
    for seed in range(requests):
        rig.submit([seed] * prompt_tokens, max_tokens=11)
    for _ in range(10):
        rig.step()
    assert rig.stats().bottleneck is bottleneck
    assert advice in rig.stats().advice


def test_the_diagnosis_follows_the_last_few_seconds():
    rig = Rig()
    assert rig.stats().bottleneck is Bottleneck.IDLE
    rig.upload(1)
    rig.submit([0], 1, max_tokens=400)
    for _ in range(500):  # five seconds in which the load does not end
        rig.step_with_slow_copies()
    assert rig.stats().bottleneck is Bottleneck.ADAPTER_LOADING
    rig.drain()
    assert rig.stats().bottleneck is Bottleneck.LOW_CONCURRENCY
    rig.now += WINDOW_SECONDS + 0.1
    assert rig.stats().bottleneck is Bottleneck.IDLE


# Scoring and overlap.


def test_a_scored_prompt_shares_the_output_rows_and_holds_up_no_other():
    rig = Rig()
    rig.submit([0] * 50, prompt_logprobs=True)
    rig.submit([1] * 10, max_tokens=2)
    steps = [[(span.request_id, len(span.token_ids), span.output_rows) for span in rig.step().spans] for _ in range(2)]
    assert steps == [[(0, 31, 31), (1, 10, 1)], [(1, 1, 1), (0, 18, 18), (0, 1, 1)]]
    rig.drain()


def test_an_overlapped_request_gets_no_step_past_its_last_token():
    rig = Rig(overlaps=True)
    client = rig.submit([0] * 5, max_tokens=3)
    steps = [[span.token_ids for span in rig.step().spans] for _ in range(4)]
    assert steps == [[[0] * 5], [[LAST_SAMPLE]], [[LAST_SAMPLE]], []]
    assert client.ended
