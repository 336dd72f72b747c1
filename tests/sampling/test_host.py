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
from lora_cache.kernels.cpu.draw import compiled_draw
from lora_cache.sampling.host import HostChoices, reference_draw
from lora_cache.sampling.state import SamplingState

LOGITS = 2 * torch.randn(1, 3000, generator=torch.Generator().manual_seed(0))
RANKED = LOGITS[0].argsort(descending=True).tolist()


@pytest.fixture(params=["reference", "compiled"])
def draw(request):
    return compiled_draw() if request.param == "compiled" else reference_draw


def choose(state, logits=LOGITS, draw=reference_draw):
    return HostChoices(logits.clone(), [state], draw).wait()[0]


@pytest.mark.parametrize(
    "temperature, top_k, top_p, penalty",
    [(1, 0, 0, 0), (0.5, 40, 0, 0), (1.3, 0, 0.9, 0), (0.8, 50, 0.7, 1.4), (1, 0, 1e-9, 0), (2, 9999, 1, 0.8)],
)
@pytest.mark.parametrize("min_p", [0, 0.1])
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p, min_p, penalty, draw):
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
        assert choose(state, draw=draw).token_id == torch.searchsorted(cumulative, uniform, right=True)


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


def test_a_vanishing_temperature_is_greedy(draw):
    assert choose(SamplingState(Sampling(temperature=1e-60), [], ()), draw=draw).token_id == RANKED[0]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_fail_their_own_row(bad):
    logits = LOGITS.repeat(2, 1)
    logits[0, 1234] = bad
    first, second = HostChoices(logits, [SamplingState(Sampling(), [], ()) for _ in range(2)]).wait()
    assert first is None
    assert second.token_id == RANKED[0]


@pytest.mark.parametrize("width", [1, 7, 1030, 49152])
@pytest.mark.parametrize("shape", ["peaked", "flat", "ties", "equal", "masked", "huge"])
def test_the_compiled_draw_picks_the_references_token(width, shape):
    """The two add in different orders. So a draw may cross one token's edge, if it is within rounding of that edge."""
    rng = np.random.default_rng(width)
    normal = rng.standard_normal(width, np.float32)
    masked = np.where(normal >= min(2, normal.max()), normal, -np.inf)
    rows = {"peaked": 5 * normal, "flat": normal / 9, "ties": normal.round(), "equal": 0 * normal, "masked": masked}
    row = rows.get(shape, 5e37 * normal)
    for _ in range(40):
        least = rng.choice([-np.inf, -np.inf, np.sort(row)[-min(40, width)]])
        filters = rng.choice([0, 1e-9, 0.53, 0.9, 0.999]), rng.choice([0, 0, 0.02, 1])
        settings = tuple(map(float, (row.max(), rng.choice([1e-30, 0.6, 1]), least, *filters)))
        for uniform in (rng.random(), 0.0, 1 - 2**-53):
            token_id = compiled_draw()(row.copy(), *settings, uniform)
            with np.errstate(over="ignore"):
                near = [reference_draw(row, *settings, np.clip(uniform + by, 0, 1 - 2**-53)) for by in (-1e-6, 1e-6)]
            assert near[0] <= token_id <= near[1] and row[token_id] >= max(least, -3e38)
