"""Who gets the tokens, the places and the bytes when clients compete, and faults planted in each rule."""

import pytest

from lora_cache.errors import ResourceExhaustedError
from lora_cache.scheduler import budget, fairness, victims
from lora_cache.scheduler.fairness import Fairness
from lora_cache.scheduler.group import Group
from lora_cache.scheduler.tenant import Tenant
from tests.support.simulator.contention import Contention
from tests.support.simulator.rig import BLOCK, Rig

LIGHT = Tenant("light")
ROOMY = {"device_bytes": 400 * BLOCK, "max_batch_size": 16, "max_batch_tokens": 64, "max_waiting": 400}
# Each flood uses up one thing: the server's settings, and then the flood's.
FLOODS = {
    "tokens": (ROOMY, {"calls": 4, "prompt_tokens": 150, "max_tokens": 2, "choices": 4}),
    "places": (ROOMY, {"calls": 20, "prompt_tokens": 3, "max_tokens": 30}),
    "bytes": (ROOMY | {"device_bytes": 30 * BLOCK}, {"calls": 12, "prompt_tokens": 40, "max_tokens": 24}),
    "rows": (ROOMY, {"calls": 4, "prompt_tokens": 100, "prompt_logprobs": True}),
}
both_loops = pytest.mark.parametrize("overlaps", [False, True], ids=["alone", "overlapped"])


def computed_tokens(rig):
    tokens = 0
    while rig.clients:
        tokens += sum(len(span.token_ids) for span in rig.step().spans)
    return tokens


# Without tenants.


@both_loops
@pytest.mark.parametrize("long_prompts", [1, 3])
def test_short_requests_start_at_once_behind_long_prompts(long_prompts, overlaps):
    server = Contention(**ROOMY, overlaps=overlaps)
    longs = [client for _ in range(long_prompts) for client in server.call(None, 1900)]
    server.step()
    assert {server.steps_to_first_token(None, tokens) for tokens in (1, 20, 30) * 4} == {1 + overlaps}
    assert not any(client.output for client in longs)


@both_loops
@pytest.mark.parametrize("scored_prompts", [1, 20])
@pytest.mark.parametrize(("tokens", "choices"), [(10, 1), (600, 1), (20, 8)])
def test_scored_prompts_leave_the_rest_of_each_step_to_other_requests(tokens, choices, scored_prompts, overlaps):
    def steps_behind(scored_prompts):
        server = Contention(**ROOMY | {"max_batch_tokens": 512}, overlaps=overlaps)
        for _ in range(scored_prompts):
            server.call(None, 1000, prompt_logprobs=True)
        server.step()
        clients = server.call(None, tokens, max_tokens=3, choices=choices)
        return server.steps_until(lambda: all(client.ended for client in clients), most=100)

    assert steps_behind(scored_prompts) <= steps_behind(0) + 1


def test_the_advice_names_the_output_rows_when_scored_prompts_wait():
    server = Contention(**ROOMY | {"max_batch_tokens": 512})
    server.flood(None, calls=3, prompt_tokens=1000, prompt_logprobs=True)
    server.step(10)
    assert "to be scored, at 32 tokens a step" in server.rig.stats().advice


def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_each_step():
    server = Contention(**ROOMY)
    [long] = server.call(None, 640)
    server.flood(None, calls=10, prompt_tokens=20)
    assert server.steps_until(lambda: long.ended, most=50) <= 640 / 32, "a long prompt starves"


@both_loops
@pytest.mark.parametrize("limit", [{}, {"device_bytes": 12 * BLOCK}, {"max_batch_size": 256}], ids=str)
def test_a_request_starts_at_once_behind_256_choices(limit, overlaps):
    server = Contention(**ROOMY | limit, overlaps=overlaps)
    choices = server.call(None, 20, max_tokens=100, choices=256)
    server.step(12)
    assert max(server.steps_to_first_token(None, 10) for _ in range(20)) <= 2 + overlaps
    assert sum(client.ended for client in choices) < 16


@both_loops
@pytest.mark.parametrize("scored", [False, True])
def test_choices_compute_their_prompt_once(scored, overlaps):
    rig = Rig(max_batch_tokens=64, overlaps=overlaps)
    clients = rig.submit_choices(20, [1] * 161, max_tokens=3, prompt_logprobs=scored)
    assert computed_tokens(rig) == 160 + 20 * 3
    assert [(len(client.output), len(client.scores)) for client in clients] == [(3, 160 * scored)] * 20


def test_another_choice_takes_over_from_a_leader_that_is_cancelled():
    rig = Rig(max_batch_tokens=64)
    leader, *others = rig.submit_choices(3, [1] * 161, prompt_logprobs=True)
    rig.step()
    rig.cancel(leader)
    assert computed_tokens(rig) == 160 + 2
    assert [len(client.scores) for client in others] == [160, 160]


def test_equal_requests_fill_their_steps_in_order():
    rig = Rig(**ROOMY | {"max_batch_size": 32})
    for seed in range(32):
        rig.submit([seed] * 32)
    assert [[span.request_id for span in rig.step().spans] for _ in range(16)] == [[n, n + 1] for n in range(0, 32, 2)]


# Tenants.


@pytest.mark.parametrize(("scarce", "overlaps"), [*((scarce, False) for scarce in FLOODS), ("bytes", True)])
def test_floods_are_served_by_weight_and_lose_no_throughput(scarce, overlaps):
    options, shape = FLOODS[scarce]
    served = []
    for names in (("a", "b"), (None, None)):
        server = Contention(**options, overlaps=overlaps)
        server.flood(names[0], 1, **shape), server.flood(names[1], 3, **shape)
        server.step(60)
        served.append(server.tokens_in(360))
    assert served[0]["b"] == pytest.approx(3 * served[0]["a"], rel=0.1), "the shares are not those of the weights"
    assert served[0].total() >= 0.95 * served[1].total()


def test_shares_are_counted_in_tokens_whatever_the_requests_shape():
    server = Contention(**ROOMY)
    (
        server.flood("prompts", calls=20, prompt_tokens=60),
        server.flood("answers", calls=20, prompt_tokens=1, max_tokens=9),
    )
    server.step(700)  # what the second cannot use goes to the first, until the lead that is remembered is full
    server.flood("late", calls=20, prompt_tokens=20, max_tokens=2)
    server.step(200)
    served = server.tokens_in(200)
    assert served["late"] == pytest.approx(served["prompts"], rel=0.1)


def test_an_idle_tenants_share_goes_to_the_others_and_is_not_saved_up():
    server = Contention(**ROOMY)
    server.steps_to_first_token(Tenant("b"), 1)
    server.flood("a", calls=8, prompt_tokens=32)
    server.step()
    assert server.tokens_in(100)["a"] == 100 * (64 + 2)
    server.flood("b", calls=8, prompt_tokens=32)
    served = server.tokens_in(40)
    assert served["b"] == pytest.approx(served["a"], rel=0.15), "the shares are not those of the weights"


def test_a_new_weight_applies_to_the_requests_under_way():
    server = Contention(**ROOMY)
    [first], [second] = server.call(Tenant("a"), 3000), server.call(Tenant("b"), 3000)
    server.step(20)
    server.rig.scheduler.fairness.update(Tenant("b", weight=4))
    before = first.request.num_computed_tokens, second.request.num_computed_tokens
    server.step(40)
    gains = first.request.num_computed_tokens - before[0], second.request.num_computed_tokens - before[1]
    assert gains[1] / gains[0] == pytest.approx(4, rel=0.1)


@both_loops
@pytest.mark.parametrize("scarce", FLOODS)
def test_a_light_tenant_starts_in_the_next_step_beside_a_flood(scarce, overlaps):
    options, shape = FLOODS[scarce]
    server = Contention(**options, overlaps=overlaps)
    server.flood("flood", 10, **shape)
    server.step(10)
    for pause in range(20):
        server.step(5 + pause % 3)
        assert server.steps_to_first_token(LIGHT, 12, max_tokens=2) <= 2 + overlaps, "a light tenant waited"
    assert server.tokens["flood"]


@both_loops
def test_one_request_that_holds_the_whole_tier_gives_way_and_still_ends(overlaps):
    server = Contention(**ROOMY | {"device_bytes": 20 * BLOCK, "host_bytes": 0}, overlaps=overlaps)
    [giant] = server.call(Tenant("giant"), 305, max_tokens=15)
    server.step(7)
    assert server.steps_to_first_token(LIGHT, 12) == 1 + overlaps
    for _ in range(300):  # each light request takes its room and evicts the end of its KV
        if [*server.rig.clients.values()] == [giant] and server.rig.scheduler.running:
            server.call(LIGHT, 200)
        server.step()
    assert giant.ended, "a request starves"


def test_a_request_that_needs_the_whole_tier_gets_in_beside_floods():
    server = Contention(**ROOMY | {"device_bytes": 20 * BLOCK})
    (
        server.flood("a", 2, calls=20, prompt_tokens=5, max_tokens=7),
        server.flood("b", calls=1, prompt_tokens=5, max_tokens=9),
    )
    server.step(5)
    giants = [client for _ in range(2) for client in server.call(Tenant("giant"), 310)]
    server.steps_until(lambda: giants[0].ended, most=400)


def test_limits_refuse_one_tenant_alone_and_tell_nothing_of_the_others():
    def refusal(rig, tenant, accepted):
        for _ in range(accepted):
            rig.submit([0], tenant=tenant)
        with pytest.raises(ResourceExhaustedError) as refused:
            rig.submit([0], tenant=tenant)
        return str(refused.value)

    rig, limited = Rig(max_waiting=5), Tenant("limited", max_requests=2)
    assert "the queue is full: 5 " in refusal(rig, Tenant("flood"), 5)
    assert refusal(rig, limited, 2) == refusal(Rig(), limited, 2)
    assert refusal(rig, LIGHT, 5) == refusal(Rig(max_waiting=5), LIGHT, 5)
    assert "max_requests" in refusal(rig, limited, 0)
    rig.drain()
    assert "max_requests" in refusal(rig, limited, 2)


# Planted faults.


def ignore_the_weights(patch):
    join = Fairness.join
    patch(Fairness, "join", lambda self, tenant, model: join(self, Tenant(tenant.name), model))
    test_floods_are_served_by_weight_and_lose_no_throughput("tokens", False)


def admit_the_most_served_first(patch):
    in_order = Fairness._in_order
    patch(Fairness, "_in_order", lambda self, shares: in_order(self, shares)[::-1])
    patch(fairness, "_CLAIM_STEPS", 10**6)  # claims alone would put the shares right
    test_floods_are_served_by_weight_and_lose_no_throughput("places", False)


def let_idle_time_be_saved_up(patch):
    patch(fairness, "_CREDIT_STEPS", 10**6)
    test_an_idle_tenants_share_goes_to_the_others_and_is_not_saved_up()


def never_make_a_flood_give_way(patch):
    patch(victims.Claim, "__bool__", lambda self: False)
    test_a_light_tenant_starts_in_the_next_step_beside_a_flood("places", False)


def preempt_a_request_that_has_made_no_progress(patch):
    patch(victims, "_has_progressed", lambda request: True)
    test_one_request_that_holds_the_whole_tier_gives_way_and_still_ends(False)


def serve_only_the_shortest_prompts(patch):
    patch(budget, "_OLDEST_PROMPT_PART", 0)
    test_a_stream_of_short_prompts_leaves_a_long_one_half_of_each_step()


def never_stop_overtaking(patch):
    patch("lora_cache.scheduler.scheduler.MAX_OVERTAKES", 10**9)
    test_a_request_that_needs_the_whole_tier_gets_in_beside_floods()


def let_every_choice_compute_the_prompt(patch):
    waits = Group.waits_for_leader
    patch(Group, "waits_for_leader", lambda self, request: waits(self, request) and False)
    test_choices_compute_their_prompt_once(False, False)


def ignore_max_requests(patch):
    check = Fairness.check_room
    patch(Fairness, "check_room", lambda self, tenant, model: check(self, Tenant(tenant.name), model))
    test_limits_refuse_one_tenant_alone_and_tell_nothing_of_the_others()


def share_one_queue(patch):
    check = Fairness.check_room

    def check_every_queue(self, tenant, model):
        for name in (tenant.name, *self._shares):
            check(self, Tenant(name), model)

    patch(Fairness, "check_room", check_every_queue)
    test_limits_refuse_one_tenant_alone_and_tell_nothing_of_the_others()


FAULTS = {
    ignore_the_weights: "not those of the weights",
    admit_the_most_served_first: "not those of the weights",
    let_idle_time_be_saved_up: "not those of the weights",
    never_make_a_flood_give_way: "a light tenant waited",
    preempt_a_request_that_has_made_no_progress: "starves",
    serve_only_the_shortest_prompts: "starves",
    never_stop_overtaking: "overtaken too often",
    let_every_choice_compute_the_prompt: r"160 \+",
    ignore_max_requests: "passed its limit",
    share_one_queue: "another tenant's load",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    with pytest.raises(AssertionError, match=FAULTS[fault]):
        fault(monkeypatch.setattr)
