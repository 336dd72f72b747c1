"""Makes the host sampler's choices on the device, where the logits are. Only reading the results waits for it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lora_cache.device import Download, on_device, upload
from lora_cache.sampling.state import Bias, KnownToken, RowState, SamplingState, allowed_by
from lora_cache.step.limits import BatchLimits
from lora_cache.step.result import Choice

# Sorting and float64 sums take many times the logits' own memory, so they take a chunk at a time.
_CHUNK_LOGITS = 1 << 22
_CHUNK_BYTES_PER_LOGIT = 72


def sampling_bytes(limits: BatchLimits, vocab_size: int) -> int:
    """A bound on the device memory that sampling takes beside the logits."""
    logits = limits.max_output_rows * vocab_size
    return 4 * logits + _CHUNK_BYTES_PER_LOGIT * min(logits, max(_CHUNK_LOGITS, vocab_size))


class DeviceChoices:
    """Queues the choice of a token for each row, and overwrites the logits."""

    def __init__(self, logits: Tensor, states: Sequence[RowState]) -> None:
        self._states = states
        with on_device(logits.device):
            self.token_ids, results = queue_choices(logits, states)
            self._results = Download(results)

    def wait(self) -> list[Choice | None]:
        return [
            _choice(result, state) for result, state in zip(self._results.wait().tolist(), self._states, strict=True)
        ]


def queue_choices(logits: Tensor, states: Sequence[RowState]) -> tuple[Tensor, Tensor]:
    """Returns the tokens, and a table for the host. It never waits for the device.

    A row of the table holds the token, or -1 if the logits are not finite; its logprob; the top ids; their logprobs.
    """
    sampled = {row: state for row, state in enumerate(states) if isinstance(state, SamplingState)}
    vocab_size = logits.shape[1]
    peaks, tokens = logits.max(dim=1)  # NaN counts as the largest
    finite = peaks.isfinite()
    logprobs = logits.log_softmax(dim=1) if any(map(_wants_logprobs, states)) else None
    if _adjust(logits, sampled):
        peaks, tokens = logits.max(dim=1)
        finite &= peaks.isfinite()
    draws, chunk_rows = _draws(sampled, vocab_size), max(_CHUNK_LOGITS // vocab_size, 1)
    for first in range(0, len(draws), chunk_rows):
        chunk = np.array(draws[first : first + chunk_rows], np.float64)
        rows, *settings, _ = _columns(chunk, logits)[:, :, None]
        rows = rows.flatten().long()
        tokens.index_copy_(0, rows, _draw(logits.index_select(0, rows), int(chunk[-1, -1]), *settings))
    if known := [(row, state.token_id) for row, state in enumerate(states) if isinstance(state, KnownToken)]:
        tokens.index_copy_(0, *_columns(np.array(known, np.float64), logits).long())

    columns = [torch.where(finite, tokens, -1)[:, None]]
    if logprobs is not None:
        likeliest = logprobs.topk(min(max(state.top_logprobs for state in states), vocab_size))
        columns += [logprobs.gather(1, tokens[:, None]), likeliest.indices, likeliest.values]
    return tokens, torch.cat([column.double() for column in columns], dim=1)


def _wants_logprobs(state: RowState) -> bool:
    return isinstance(state, KnownToken) or state.sampling.logprobs or state.top_logprobs > 0


def _choice(result: list[float], state: RowState) -> Choice | None:
    token_id = int(result[0])
    if token_id < 0:
        return None
    if not _wants_logprobs(state):
        return Choice(token_id)
    middle = 1 + len(result) // 2
    likeliest = dict(zip(map(int, result[2:middle][: state.top_logprobs]), result[middle:], strict=False))
    return Choice(token_id, result[1], likeliest or None)


def _columns(table: NDArray[np.float64], logits: Tensor) -> Tensor:
    """Uploads a table, and returns its columns. Float64 holds indexes exactly."""
    return upload(table, logits.new_empty(table.shape, dtype=torch.float64)).T


def _adjust(logits: Tensor, states: Mapping[int, SamplingState]) -> bool:
    """Applies penalties, biases and bans in place, in that order. Returns whether there were any."""
    tables: list[list[NDArray[np.float64]]] = [[], [], [], []]
    repeats, counted, biases, bans = tables
    rows_of_large_biases: dict[Bias, list[int]] = {}

    def add(table: list[NDArray[np.float64]], row: int, token_ids: NDArray[np.int64], values: ArrayLike) -> None:
        if len(token_ids):
            pairs = np.empty((len(token_ids), 2))
            pairs[:, 0], pairs[:, 1] = token_ids + row * logits.shape[1], values
            table.append(pairs)

    for row, state in states.items():
        sampling, counts = state.sampling, state.output_counts
        if state.repeats_penalised:
            add(repeats, row, state.seen_ids, sampling.repetition_penalty)
        if counts:
            times = np.fromiter(counts.values(), np.float32)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * times
            add(counted, row, np.fromiter(counts, np.int64), -penalties)
        if bias := state.bias:
            if bias.token_ids is None:
                rows_of_large_biases.setdefault(bias, []).append(row)
            else:
                add(biases, row, bias.token_ids, bias.values)
        add(bans, row, state.banned_ids, -np.inf)

    flat = logits.view(-1)
    for table in filter(None, tables):
        pairs = np.concatenate(table)
        for first in range(0, len(pairs), _CHUNK_LOGITS):
            indexes, values = _columns(pairs[first : first + _CHUNK_LOGITS], logits)
            indexes, values = indexes.long(), values.float()
            old = flat.index_select(0, indexes)
            new = torch.where(old > 0, old / values, old * values) if table is repeats else old + values
            flat.index_copy_(0, indexes, new)
    for bias, rows in rows_of_large_biases.items():  # a banned token stays at minus infinity
        whole_row = upload(bias.values, logits.new_empty(len(bias.values)))
        for row in rows:
            logits[row, : len(whole_row)].add_(whole_row)
    masks = {row: state.mask for row, state in states.items() if state.mask is not None}
    for row, mask in masks.items():
        banned = ~allowed_by(mask, logits.shape[1])
        logits[row].masked_fill_(upload(banned, logits.new_empty(len(banned), dtype=torch.bool)), -torch.inf)
    return any(tables) or bool(rows_of_large_biases or masks)


def _draws(states: Mapping[int, SamplingState], vocab_size: int) -> list[tuple[float, ...]]:
    """(row, temperature, top-k, top-p, min-p, uniform number, logits to sort), in order of the last."""
    draws = []
    for row, state in states.items():
        sampling = state.sampling
        if sampling.temperature > 0:
            top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
            top_p = sampling.top_p if 0 < sampling.top_p < 1 else 0
            temperature = max(sampling.temperature, torch.finfo(torch.float32).tiny)
            candidates = top_k or (vocab_size if top_p else 0)
            draws.append((row, temperature, top_k, top_p, sampling.min_p, state.draw(), candidates))
    return sorted(draws, key=lambda draw: draw[-1])


def _draw(
    logits: Tensor, candidates: int, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
) -> Tensor:
    """Temperature, then top-k, then top-p, each given as a column. Tokens that tie with the last one kept are kept."""
    weights = ((logits - logits.amax(dim=1, keepdim=True)) / temperature.float()).exp_()
    if candidates:
        largest, token_ids = logits.topk(candidates)
        floor = largest.gather(1, (top_k.long() - 1).clamp_(min=0))
        weights.masked_fill_((logits < floor) & (top_k > 0), 0)
        heaviest = weights.gather(1, token_ids)
        mass = top_p * weights.sum(dim=1, keepdim=True, dtype=torch.float64)
        last = torch.searchsorted(heaviest.cumsum(dim=1, dtype=torch.float64), mass).clamp_(max=candidates - 1)
        weights.masked_fill_((weights < heaviest.gather(1, last)) & (top_p > 0), 0)
    weights.masked_fill_(weights < min_p.float(), 0)
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    # A row of NaN is refused later. Until then its index must stay in range: a device assertion ends the process.
    chosen = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return chosen.clamp_(max=logits.shape[1] - 1).flatten()
