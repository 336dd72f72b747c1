"""Which tokens are drafted, and when a step has room for them."""

from random import Random

import pytest

from lora_cache.scheduler.drafter import Drafter
from lora_cache.scheduler.tenant import Tenant
from tests.support.simulator.rig import BLOCK, Rig

PROMPT = [0] * 40


@pytest.fixture
def predictable(monkeypatch):
    """Makes the simulated model answer with zeros, so that every draft is accepted."""
    for module in ("stepping", "client"):
        monkeypatch.setattr(f"tests.support.simulator.{module}.choose", lambda state: 0)


def test_the_longest_match_is_followed_and_then_the_latest():
    assert Drafter([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 1, 2, 3]).guess(8) == [4, 5, 6]
    assert Drafter([2, 3, 4, 5, 2, 3, 7, 8, 2, 3]).guess(8) == [7, 8]
    assert Drafter([1, 2, 3, 4, 5, 6, 1, 2, 3]).guess(8, unknown=1) == [5, 6]
    assert Drafter([1, 2] * 6).guess(5) == [1, 2, 1, 2, 1]
    assert Drafter([1, 2, 3, 1]).guess(8) == Drafter([1]).guess(8) == []


def test_drafting_stops_while_it_misses_and_starts_again_when_the_text_repeats():
    noise = Random(0).choices(range(10), k=600)
    text, tokens, drafted_at = noise + noise[:60], noise[:100], []
    drafter = Drafter(tokens)
    while len(tokens) < len(text) - 8:
        drafts = drafter.guess(7)
        accepted = next(at for at, draft in enumerate([*drafts, None]) if draft != text[len(tokens) + at])
        if drafts:
            drafted_at.append(len(tokens))
            drafter.learn(accepted)
        tokens += text[len(tokens) : len(tokens) + accepted + 1]
    assert 0 < sum(position < len(noise) for position in drafted_at) < 25
    assert accepted == 7


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_request_gets_all_its_drafts_across_the_ends_of_blocks(predictable, overlaps):
    rig = Rig(max_drafts=6, overlaps=overlaps)
    client, lengths = rig.submit(PROMPT, max_tokens=60), []
    while not client.ended:
        lengths += [len(span.token_ids) for span in rig.step().spans]
    assert lengths == [40, *[7] * 8, 3]
    assert rig.stats().draft_acceptance_rate == 1


@pytest.mark.parametrize(("requests", "drafts"), [(1, [6]), (3, [2, 2, 3]), (9, [0] * 8 + [1]), (10, [0] * 10)])
def test_requests_share_the_rows_that_a_step_has_to_spare(predictable, requests, drafts):
    rig = Rig(max_drafts=6, busy_rows=10, max_batch_size=16, max_batch_tokens=512)
    for _ in range(requests):
        rig.submit(PROMPT, max_tokens=20)
    rig.step()
    assert [len(span.drafts) for span in rig.step().spans] == drafts


def test_drafts_take_no_block_while_a_request_waits(predictable):
    rig = Rig(device_bytes=8 * BLOCK, max_drafts=6)
    running = rig.submit(PROMPT, max_tokens=30)
    rig.submit([1] * 100)
    ends = [span.end_position for _ in range(4) for span in rig.step().spans]
    assert ends == [40, 47, 48, 55]
    assert rig.scheduler.running == [running.request]


def test_a_tenant_is_charged_as_it_is_without_speculation():
    def served(max_drafts):
        rig = Rig(max_drafts=max_drafts)
        request = rig.generate(Random(0).choices(range(4), k=60), max_tokens=80, tenant=Tenant("a", weight=2))
        assert (0 < rig.stats().draft_acceptance_rate < 1) == bool(max_drafts)
        return request.share.served

    assert served(4) == served(0)
