"""The device's sampler against the host's, for the same draws."""

import random

import pytest
import torch

from lora_cache import Sampling
from lora_cache.sampling import device as device_sampling
from lora_cache.sampling.device import DeviceChoices, queue_choices
from lora_cache.sampling.host import HostChoices
from lora_cache.sampling.labels import LabelLogits, PooledRow
from lora_cache.sampling.state import KnownToken, SamplingState
from tests.support.triton_rig import DEVICE

VOCABULARY = 300


def random_states(count, seed):
    rng, states = random.Random(seed), []
    for _ in range(count):
        sampling = Sampling(
            temperature=rng.choice([0, 1e-60, 0.4, 1, 2]),
            top_k=rng.choice([0, 0, 1, 7, VOCABULARY, 10**9]),
            top_p=rng.choice([0, 0, 1e-9, 0.51, 0.93, 1]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            allowed_token_ids=rng.choice([(), (), (), range(20, 200)]),
            repetition_penalty=rng.choice([0, 0, 0.7, 1.8]),
            presence_penalty=rng.choice([0, 0, -1.5, 2]),
            frequency_penalty=rng.choice([0, 0, 0.9]),
            logit_bias=rng.choice([{}, {}, {3: 4.5, 299: -100, 0: 6}]),
            min_tokens=rng.choice([0, 3]),
            logprobs=rng.random() < 0.3,
            top_logprobs=rng.choice([0, 0, 1, 5]),
            seed=rng.getrandbits(32),
        )
        states.append(SamplingState(sampling, rng.sample(range(VOCABULARY), 80), ending_ids=range(0, VOCABULARY, 3)))
    return states


def assert_same_choices(logits, make_states, steps=6):
    host_states, device_states = make_states(), make_states()
    for _ in range(steps):
        expected = HostChoices(logits.clone(), host_states).wait()
        choices = DeviceChoices(logits.to(DEVICE, copy=True), device_states).wait()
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


def random_logits(rows):
    return 2 * torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(rows))


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("chunk_logits", [100, 7 * VOCABULARY, 1 << 22])
def test_any_mix_of_settings(ties, chunk_logits, monkeypatch):
    monkeypatch.setattr(device_sampling, "_CHUNK_LOGITS", chunk_logits)
    logits = random_logits(100)
    assert_same_choices(logits.round() if ties else logits, lambda: random_states(100, chunk_logits))


def test_each_setting_alone():
    for seed in range(60):
        assert_same_choices(random_logits(1), lambda seed=seed: random_states(1, seed), steps=2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_rows_that_are_not_finite(value):
    logits = random_logits(60)
    logits[::3, 17], logits[1::3] = value, value
    assert_same_choices(logits, lambda: random_states(60, seed=1), steps=2)


@pytest.mark.parametrize(("sampler", "device"), [(HostChoices, "cpu"), (DeviceChoices, DEVICE)])
def test_known_tokens_are_scored_beside_rows_that_sample(sampler, device):
    logits, known = random_logits(5), {0: KnownToken(7, 0), 3: KnownToken(299, 3)}
    states = [known.get(row, state) for row, state in enumerate(random_states(5, seed=3))]
    alone = HostChoices(logits.clone(), random_states(5, seed=3)).wait()
    choices = sampler(logits.to(device, copy=True), states)
    assert choices.token_ids.tolist() == [known.get(row, choice).token_id for row, choice in enumerate(alone)]
    for row, (token_id, alternatives) in known.items():
        choice, logprobs = choices.wait()[row], logits[row].log_softmax(0)
        assert (choice.token_id, choice.logprob) == (token_id, pytest.approx(logprobs[token_id].item(), abs=1e-5))
        assert list(choice.top_logprobs or ()) == logprobs.topk(alternatives).indices.tolist()


@pytest.mark.parametrize(("sampler", "device"), [(HostChoices, "cpu"), (DeviceChoices, DEVICE)])
def test_labels_are_read_beside_rows_that_sample(sampler, device):
    logits, rows = random_logits(9), [PooledRow(10, 0, 3), PooledRow(11, 4, 2), PooledRow(12, 8, 1)]
    states = random_states(9, seed=4)
    for _, row, labels in rows:
        logits[row, labels:], states[row] = -torch.inf, SamplingState(Sampling(), (), ())
    logits[4, 1] = -torch.inf
    overwritten = logits.to(device, copy=True)
    sampler(overwritten, states)
    assert LabelLogits(overwritten, rows).wait() == {10: logits[0, :3].tolist(), 12: logits[8, :1].tolist()}


def test_no_rows():
    assert DeviceChoices(torch.empty(0, VOCABULARY, device=DEVICE), []).wait() == []


def test_nothing_is_read_back_before_the_results():
    """Meta tensors have no values, so whatever would wait for a GPU raises."""
    states = random_states(50, seed=2)
    for state in states:
        state.record(5)
    assert queue_choices(torch.empty(50, VOCABULARY, device="meta"), states)[1].shape == (50, 2 + 2 * 5)


@pytest.mark.parametrize("biased_tokens", [100, 9000])
def test_a_shared_bias_is_added_to_each_row_and_a_large_one_needs_no_indexes(biased_tokens):
    generator = torch.Generator().manual_seed(0)
    logits, bias = torch.randn(4, 10_000, generator=generator), torch.zeros(10_000)
    token_ids = torch.randperm(9500, generator=generator)[:biased_tokens]
    bias[token_ids] = 3 * torch.randn(biased_tokens, generator=generator)
    sampling = Sampling(logit_bias=dict(zip(token_ids.tolist(), bias[token_ids].tolist(), strict=True)))
    first = SamplingState(sampling, (), ())
    states = [first, SamplingState(Sampling(), (), ()), first.fork((), None), first.fork((), None)]
    assert states[3].bias is first.bias and (first.bias.token_ids is None) == (biased_tokens == 9000)
    expected = logits + bias * torch.tensor([[1], [0], [1], [1]])
    for sampler in (HostChoices, DeviceChoices):
        choices = sampler(adjusted := logits.clone(), states).wait()
        assert torch.equal(adjusted, expected)
        assert [choice.token_id for choice in choices] == expected.argmax(1).tolist()
