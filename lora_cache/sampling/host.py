"""Chooses each request's next token from its logits, on the host."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_cache.sampling.state import KnownToken, RowState, SamplingState, allowed_by
from lora_cache.step.result import Choice, plain_choice

Row = NDArray[np.float32]
# A function like `reference_draw`. It may overwrite the row.
Draw = Callable[[Row, float, float, float, float, float, float], int]

_FIRST_CANDIDATES = 256
_TINY = float(np.finfo(np.float32).tiny)


def reference_draw(
    row: Row, peak: float, temperature: float, least_logit: float, top_p: float, min_p: float, uniform: float
) -> int:
    """Returns the kept token at which the cumulative distribution, in token order, passes `uniform`.

    `peak` is the row's largest logit, and `least_logit` is the smallest that top-k keeps.
    """
    weights = np.exp((row - peak) / temperature)
    ids = np.flatnonzero(row >= least_logit)
    if 0 < top_p < 1:
        ids = ids[weights[ids] >= _nucleus_floor(weights[ids], top_p)]
    if min_p:
        ids = ids[weights[ids] >= min_p]
    cumulative = weights[ids].cumsum(dtype=np.float64)
    return int(ids[cumulative.searchsorted(uniform * cumulative[-1], side="right")])


class HostChoices:
    """Chooses a token for each row at once, and overwrites the logits.

    It works in numpy, because torch's CPU argmax is several times slower and wakes a pool of spinning threads.
    """

    def __init__(self, logits: Tensor, states: Sequence[RowState], draw: Draw = reference_draw) -> None:
        with np.errstate(over="ignore"):
            self._choices = [_choose(row, state, draw) for row, state in zip(logits.numpy(), states, strict=True)]

    @property
    def token_ids(self) -> Tensor:
        return torch.tensor([choice.token_id if choice else 0 for choice in self._choices])

    def wait(self) -> list[Choice | None]:
        return self._choices


def _choose(row: Row, state: RowState, draw: Draw) -> Choice | None:
    token_id = int(row.argmax())  # NaN counts as the largest
    if not np.isfinite(row[token_id]):
        return None
    if isinstance(state, KnownToken):
        return _with_logprobs(state.token_id, _log_softmax(row, row[token_id]), state.top_logprobs)
    sampling = state.sampling
    logprobs = _log_softmax(row, row[token_id]) if sampling.logprobs or sampling.top_logprobs else None
    if _adjust(row, state):
        token_id = int(row.argmax())
        if not np.isfinite(row[token_id]):  # a penalty took it out of range
            return None
    if sampling.temperature > 0:
        token_id = _draw(row, float(row[token_id]), state, draw)
    return plain_choice(token_id) if logprobs is None else _with_logprobs(token_id, logprobs, sampling.top_logprobs)


def _log_softmax(row: Row, peak: np.float32) -> Row:
    logprobs = row - peak
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def _with_logprobs(token_id: int, logprobs: Row, alternatives: int) -> Choice:
    return Choice(token_id, float(logprobs[token_id]), _likeliest(logprobs, alternatives))


def _adjust(row: Row, state: SamplingState) -> bool:
    """Applies penalties, biases, bans and the mask in place. Returns whether there were any."""
    sampling, counts, banned = state.sampling, state.output_counts, state.banned_ids
    if state.repeats_penalised:
        ids, penalty = state.seen_ids, sampling.repetition_penalty
        row[ids] = np.where(row[ids] > 0, row[ids] / penalty, row[ids] * penalty)
    if counts:
        times = np.fromiter(counts.values(), np.float32)
        row[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * times
    if bias := state.bias:
        row[slice(len(bias.values)) if bias.token_ids is None else bias.token_ids] += bias.values
    if len(banned):
        row[banned] = -np.inf
    if state.mask is not None:
        np.putmask(row, ~allowed_by(state.mask, len(row)), -np.inf)
    return bool(state.repeats_penalised or counts or bias or len(banned) or state.mask is not None)


def _draw(row: Row, peak: float, state: SamplingState, draw: Draw) -> int:
    """Temperature, top-k, top-p and then min-p, as in transformers. Tokens that tie with the last one kept are kept."""
    sampling = state.sampling
    least = float(np.partition(row, -sampling.top_k)[-sampling.top_k]) if 0 < sampling.top_k < len(row) else -np.inf
    return draw(row, peak, max(sampling.temperature, _TINY), least, sampling.top_p, sampling.min_p, state.draw())


def _nucleus_floor(weights: Row, top_p: float) -> float:
    """The least weight among the heaviest that hold top_p of the mass. It sorts only as many as that takes."""
    mass, count = top_p * weights.sum(dtype=np.float64), _FIRST_CANDIDATES
    while True:
        count = min(count, len(weights))
        heaviest = np.sort(np.partition(weights, -count)[-count:])[::-1]
        last = int(heaviest.cumsum(dtype=np.float64).searchsorted(mass))
        if last < count or count == len(weights):
            return float(heaviest[min(last, count - 1)])
        count *= 8


def _likeliest(logprobs: Row, count: int) -> dict[int, float] | None:
    if count == 0:
        return None
    count = min(count, len(logprobs))
    ids = np.argpartition(logprobs, -count)[-count:]
    return {int(token_id): float(logprobs[token_id]) for token_id in ids[np.argsort(-logprobs[ids])]}
