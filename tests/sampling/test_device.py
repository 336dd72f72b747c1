"""The device's sampler against the host's, for the same draws."""

import random

import numpy as np
import pytest
import torch

from lora_cache import Sampling
from lora_cache.sampling.host import HostChoices
from lora_cache.sampling.labels import LabelLogits, PooledRow
from lora_cache.sampling.state import KnownToken, SamplingState
from tests.support.triton_rig import DEVICE, device_sampler

VOCABULARY = 300
COLUMNS = 20_000


@pytest.fixture(params=["host", "device"])
def sample(request):
    """Gives either sampler, for logits on the CPU."""
    if request.param == "host":
        return lambda logits, states: HostChoices(logits.clone(), states)
    sampler = device_sampler(20, COLUMNS)
    return lambda logits, states: sampler(logits.to(DEVICE), states)


def random_states(count, seed, width=VOCABULARY):
    rng, states = random.Random(seed), []
    for _ in range(count):
        sampling = Sampling(
            temperature=rng.choice([0, 1e-60, 0.4, 1, 2]),
            top_k=rng.choice([0, 0, 0, 1, 7, width // 2, width, 10**9]),
            top_p=rng.choice([0, 0, 1e-9, 0.51, 0.93, 1]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            allowed_token_ids=rng.choice([(), (), (), range(20, width - 100)]),
            repetition_penalty=rng.choice([0, 0, 0.7, 1.8]),
            presence_penalty=rng.choice([0, 0, -1.5, 2]),
            frequency_penalty=rng.choice([0, 0, 0.9]),
            logit_bias=rng.choice([{}, {}, {3: 4.5, width - 1: -100, 0: 6}]),
            min_tokens=rng.choice([0, 2]),
            logprobs=rng.random() < 0.3,
            top_logprobs=rng.choice([0, 0, 1, 5]),
            seed=rng.getrandbits(32),
        )
        states.append(SamplingState(sampling, rng.sample(range(width), width // 4), ending_ids=range(0, width, 3)))
    return states


def assert_same_choices(logits, make_states, steps=3):
    host_states, device_states, sampler = make_states(), make_states(), device_sampler(len(logits), COLUMNS)
    for _ in range(steps):
        expected = HostChoices(logits.clone(), host_states).wait()
        choices = sampler(logits.to(DEVICE), device_states).wait()
        assert [choice and choice.token_id for choice in choices] == [each and each.token_id for each in expected]
        for row, choice, wanted, *states in zip(logits, choices, expected, host_states, device_states, strict=True):
            if choice is None:
                continue
            assert choice.logprob == pytest.approx(wanted.logprob, abs=1e-5)
            assert (choice.top_logprobs is None) == (wanted.top_logprobs is None)
            if choice.top_logprobs:  # ties may name other tokens
                values = list(choice.top_logprobs.values())
                assert values == pytest.approx(list(wanted.top_logprobs.values()), abs=1e-5)
                assert values == pytest.approx(row.log_softmax(0)[list(choice.top_logprobs)].tolist(), abs=1e-5)
            for state in states:
                state.record(choice.token_id)


def random_logits(rows, width=VOCABULARY):
    return 2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(rows))


@pytest.mark.parametrize("ties", [False, True])
def test_any_mix_of_settings(ties):
    logits = random_logits(16)
    assert_same_choices(logits.round() if ties else logits, lambda: random_states(16, seed=ties))


def test_rows_of_several_blocks():
    assert_same_choices(random_logits(8, 9001), lambda: random_states(8, seed=5, width=9001), steps=2)


def test_rows_that_are_not_finite():
    logits = random_logits(7)
    for row, value in enumerate([torch.nan, torch.inf, -torch.inf]):
        logits[row, 17], logits[3 + row] = value, value
    assert_same_choices(logits, lambda: random_states(7, seed=1), steps=1)


def test_known_tokens_are_scored_beside_rows_that_sample(sample):
    logits, known = random_logits(4), {0: KnownToken(7, 0), 3: KnownToken(299, 3)}
    states = [known.get(row, state) for row, state in enumerate(random_states(4, seed=3))]
    alone = HostChoices(logits.clone(), random_states(4, seed=3)).wait()
    choices = sample(logits, states)
    assert choices.token_ids.tolist() == [known.get(row, choice).token_id for row, choice in enumerate(alone)]
    for row, (token_id, alternatives) in known.items():
        choice, logprobs = choices.wait()[row], logits[row].log_softmax(0)
        assert (choice.token_id, choice.logprob) == (token_id, pytest.approx(logprobs[token_id].item(), abs=1e-5))
        assert list(choice.top_logprobs or ()) == logprobs.topk(alternatives).indices.tolist()


def test_the_likeliest_tokens_may_share_a_lane_or_be_fewer_than_asked_for(sample):
    logits, likeliest = random_logits(1, COLUMNS), [5 + 4096, 5, 9, 5 + 3 * 4096]
    logits[0, likeliest] = torch.tensor([23.0, 22, 21, 20])
    assert list(sample(logits, [KnownToken(0, 4)]).wait()[0].top_logprobs) == likeliest
    few = sample(torch.tensor([[-2, -torch.inf, -1]]), [KnownToken(0, 20)]).wait()[0].top_logprobs
    assert list(few) == [2, 0, 1] and few[1] == -torch.inf


def test_labels_are_read_beside_rows_that_sample():
    logits, rows = random_logits(4), [PooledRow(10, 0, 3), PooledRow(11, 2, 2), PooledRow(12, 3, 1)]
    states = random_states(4, seed=4)
    for _, row, labels in rows:
        logits[row, labels:], states[row] = -torch.inf, SamplingState(Sampling(), (), ())
    logits[2, 1] = -torch.inf
    for sampler, device in [(HostChoices, "cpu"), (device_sampler(4, COLUMNS), DEVICE)]:
        sampler(overwritten := logits.to(device, copy=True), states)
        assert LabelLogits(overwritten, rows).wait() == {10: logits[0, :3].tolist(), 12: logits[3, :1].tolist()}


def test_no_rows(sample):
    assert sample(torch.empty(0, VOCABULARY), []).wait() == []


def test_an_answer_that_loses_its_slot_keeps_its_penalties_and_leaves_none_behind():
    """Three answers take turns at two slots, in steps of several widths, as adapters' vocabularies make them."""
    logits, sampler = torch.linspace(3, 2, 9).repeat(2, 1), device_sampler(2, COLUMNS)
    states = [
        SamplingState(Sampling(repetition_penalty=2, logit_bias={2: -9}), [0, 3], ()),
        SamplingState(Sampling(frequency_penalty=0.2, logit_bias={1: 0.3}), [0], ()),
        SamplingState(Sampling(presence_penalty=1), [1], ()),
    ]
    answers = [[], [], []]
    for step in range(6):
        running = [step % 3, (step + 1) % 3]
        choices = sampler(logits.to(DEVICE)[:, : 9 - step % 2], [states[each] for each in running]).wait()
        for each, choice in zip(running, choices, strict=True):
            states[each].record(choice.token_id)
            answers[each].append(choice.token_id)
    assert answers == [[1, 4, 5, 6], [1, 0, 1, 0], [0, 1, 2, 3]]


@pytest.mark.parametrize("biased_tokens", [100, 9000])
def test_answers_share_a_bias_and_a_large_one_needs_no_indexes(sample, biased_tokens):
    generator = torch.Generator().manual_seed(0)
    logits, bias = torch.randn(4, 10_000, generator=generator), torch.zeros(10_000)
    token_ids = torch.randperm(9500, generator=generator)[:biased_tokens]
    bias[token_ids] = 3 * torch.randn(biased_tokens, generator=generator)
    sampling = Sampling(logit_bias=dict(zip(token_ids.tolist(), bias[token_ids].tolist(), strict=True)))
    first = SamplingState(sampling, (), ())
    states = [first, SamplingState(Sampling(), (), ()), first.fork((), None), first.fork((), None)]
    assert states[3].bias is first.bias and (first.bias.token_ids is None) == (biased_tokens == 9000)
    expected = (logits + bias * torch.tensor([[1], [0], [1], [1]])).argmax(1).tolist()
    assert [choice.token_id for choice in sample(logits, states).wait()] == expected != logits.argmax(1).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logit, penalty", [(1e38, 0.001), (-1e38, 100)])
def test_a_penalty_that_overflows_fails_its_own_row(sample, temperature, logit, penalty):
    states = [
        SamplingState(Sampling(temperature=temperature, repetition_penalty=each), [0, 1], ()) for each in (penalty, 0)
    ]
    first, second = sample(torch.full((2, 2), logit), states).wait()
    assert first is None
    assert second.token_id in (0, 1)


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_what_the_mask_and_the_request_both_allow_is_chosen(sample, temperature):
    def chosen(mask, **settings):
        states = [SamplingState(Sampling(temperature=temperature, seed=seed, **settings), (), ()) for seed in (0, 1)]
        logits = torch.zeros(2, 70).index_fill_(1, torch.tensor([0, 69]), 9)
        return {each and each.token_id for each in sample(logits, [state.at((), mask) for state in states]).wait()}

    narrow, wide = np.array([-(2**31), 0b10], np.int32), np.array([0, 0b100, 1 << 6, -1], np.int32)
    assert chosen(narrow) == ({31, 33} if temperature else {31})
    assert chosen(wide) == {34}
    assert chosen(None, allowed_token_ids=[5, 64]) == ({5, 64} if temperature else {5})
    assert chosen(narrow, allowed_token_ids=[0, 33, 69]) == {33}
    assert chosen(wide, allowed_token_ids=[0]) == {None}


def test_a_row_after_drafts_is_drawn_as_its_own_position(sample):
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.7}
    sampling, logits = (
        Sampling(temperature=0.7, min_tokens=5, seed=3, **penalties),
        random_logits(1, 3000).topk(6).values,
    )
    alone, drafting, expected = SamplingState(sampling, [1], [0]), SamplingState(sampling, [1], [0]), []
    for _ in range(16):
        expected.append(HostChoices(logits.clone(), [alone]).wait()[0].token_id)
        alone.record(expected[-1])
    assert expected.index(0) >= 5
    for first in range(0, 12, 3):  # Each step looks five positions ahead, and keeps three.
        rows = [drafting.at(expected[first : first + ahead], None) for ahead in range(5)]
        assert [each.token_id for each in sample(logits.repeat(5, 1), rows).wait()] == expected[first : first + 5]
        for token_id in expected[first : first + 3]:
            drafting.record(token_id)
