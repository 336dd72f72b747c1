"""The host sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lora_cache import Sampling
from lora_cache.sampling.device import DeviceChoices
from lora_cache.sampling.host import HostChoices
from lora_cache.sampling.state import SamplingState

LOGITS = 2 * torch.randn(1, 3000, generator=torch.Generator().manual_seed(0))
RANKED = LOGITS[0].argsort(descending=True).tolist()


def choose(state, logits=LOGITS):
    return HostChoices(logits.clone(), [state]).wait()[0]


@pytest.mark.parametrize(
    "temperature, top_k, top_p, penalty",
    [(1, 0, 0, 0), (0.5, 40, 0, 0), (1.3, 0, 0.9, 0), (0.8, 50, 0.7, 1.4), (1, 0, 1e-9, 0), (2, 9999, 1, 0.8)],
)
@pytest.mark.parametrize("min_p", [0, 0.1])
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p, min_p, penalty):
    prompt = RANKED[:3] + RANKED[-2:]
    scores = LOGITS
    for setting, processor in [
        (float(penalty), RepetitionPenaltyLogitsProcessor),
        (float(temperature), TemperatureLogitsWarper),
        (top_k, TopKLogitsWarper),
        (top_p, TopPLogitsWarper),
        (min_p, MinPLogitsWarper),
    ]:
        scores = processor(setting)(torch.tensor([prompt]), scores) if setting else scores
    cumulative = scores[0].double().softmax(-1).cumsum(-1)
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty)
    state = SamplingState(sampling, prompt, ())
    for uniform in [index / 97 for index in range(1, 97)]:
        state.draw = lambda uniform=uniform: uniform
        assert choose(state).token_id == torch.searchsorted(cumulative, uniform, right=True)


def test_presence_and_frequency_count_the_output_alone():
    logits = torch.tensor([[5.0, 4.5, 3.4, 0.0]])
    state = SamplingState(Sampling(presence_penalty=0.6, frequency_penalty=0.3), [0, 0, 0], ())
    chosen = []
    for _ in range(7):
        chosen.append(choose(state, logits).token_id)
        state.record(chosen[-1])
    assert chosen == [0, 1, 0, 0, 1, 0, 2]


def test_logprobs_are_from_before_temperature_penalties_and_bias():
    sampling = Sampling(temperature=0.1, repetition_penalty=2, logit_bias={7: 100}, logprobs=True, top_logprobs=3)
    choice, expected = choose(SamplingState(sampling, RANKED[:1], ())), LOGITS[0].log_softmax(-1)
    assert choice.token_id == 7
    assert choice.logprob == pytest.approx(expected[7].item(), abs=1e-5)
    assert list(choice.top_logprobs) == RANKED[:3]
    assert list(choice.top_logprobs.values()) == pytest.approx(expected[RANKED[:3]].tolist(), abs=1e-5)


def test_a_vanishing_temperature_is_greedy():
    assert choose(SamplingState(Sampling(temperature=1e-60), [], ())).token_id == RANKED[0]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_fail_their_own_row(bad):
    logits = LOGITS.repeat(2, 1)
    logits[0, 1234] = bad
    first, second = HostChoices(logits, [SamplingState(Sampling(), [], ()) for _ in range(2)]).wait()
    assert first is None
    assert second.token_id == RANKED[0]


@pytest.mark.parametrize("sample", [HostChoices, DeviceChoices])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logit, penalty", [(1e38, 0.001), (-1e38, 100)])
def test_a_penalty_that_overflows_fails_its_own_row(sample, temperature, logit, penalty):
    states = [
        SamplingState(Sampling(temperature=temperature, repetition_penalty=each), [0, 1], ()) for each in (penalty, 0)
    ]
    first, second = sample(torch.full((2, 2), logit), states).wait()
    assert first is None
    assert second.token_id in (0, 1)


@pytest.mark.parametrize("sample", [HostChoices, DeviceChoices])
@pytest.mark.parametrize("temperature", [0, 1])
def test_only_what_the_mask_and_the_request_both_allow_is_chosen(sample, temperature):
    def chosen(mask, **settings):
        states = [SamplingState(Sampling(temperature=temperature, seed=seed, **settings), (), ()) for seed in range(20)]
        logits = torch.zeros(20, 70).index_fill_(1, torch.tensor([0, 69]), 9)
        return {each and each.token_id for each in sample(logits, [state.at((), mask) for state in states]).wait()}

    narrow, wide = np.array([-(2**31), 0b10], np.int32), np.array([0, 0b100, 1 << 6, -1], np.int32)
    assert chosen(narrow) == ({31, 33} if temperature else {31})
    assert chosen(wide) == {34}
    assert chosen(None, allowed_token_ids=[5, 64]) == ({5, 64} if temperature else {5})
    assert chosen(narrow, allowed_token_ids=[0, 33, 69]) == {33}
    assert chosen(wide, allowed_token_ids=[0]) == {None}


@pytest.mark.parametrize("sample", [HostChoices, DeviceChoices])
def test_a_row_after_drafts_is_drawn_as_its_own_position(sample):
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.7}
    sampling, logits = Sampling(temperature=0.7, min_tokens=5, seed=3, **penalties), LOGITS[:, RANKED[:6]]
    alone, drafting, expected = SamplingState(sampling, [1], [0]), SamplingState(sampling, [1], [0]), []
    for _ in range(16):
        expected.append(choose(alone, logits).token_id)
        alone.record(expected[-1])
    assert expected.index(0) >= 5
    for first in range(0, 12, 3):  # Each step looks five positions ahead, and keeps three.
        rows = [drafting.at(expected[first : first + ahead], None) for ahead in range(5)]
        assert [each.token_id for each in sample(logits.repeat(5, 1), rows).wait()] == expected[first : first + 5]
        for token_id in expected[first : first + 3]:
            drafting.record(token_id)
