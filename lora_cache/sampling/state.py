"""What a sampler remembers of one request."""

import copy
import itertools
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_cache.messages import Sampling

# Token t is allowed if bit t % 32 of word t // 32 is set, which is llguidance's layout. No token past the end is.
Bitmask = NDArray[np.int32]
# By request id, a bitmask for each of the rows that the request samples in a step: [rows, words].
Masks = Mapping[int, NDArray[np.int32]]
NO_MASKS: Masks = MappingProxyType({})

_NO_IDS = np.empty(0, np.int64)
_DENSE_BIAS_TOKENS = 4096  # from this many, adding a whole row is faster than finding each token
_serial_numbers = itertools.count()


class KnownToken(NamedTuple):
    """A row of logits that chooses nothing: it gives the log-probability of this token, with some alternatives."""

    token_id: int
    top_logprobs: int


class Bias:
    """A `logit_bias` as arrays. A large one has no `token_ids`, and its values are for every token from the first."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        token_ids, values = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        self.token_ids: NDArray[np.int64] | None = token_ids
        self.values = values
        if len(bias) >= _DENSE_BIAS_TOKENS:
            self.token_ids, self.values = None, np.zeros(token_ids.max() + 1, np.float32)
            self.values[token_ids] = values


def bitmask_of(token_ids: Sequence[int]) -> Bitmask:
    """Returns the shortest mask that allows just these tokens."""
    allowed = np.zeros((max(token_ids) // 32 + 1) * 32, np.bool_)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def allowed_by(mask: Bitmask, vocab_size: int) -> NDArray[np.bool_]:
    """Returns whether the mask allows each token."""
    return np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


class SamplingState:
    """What one request's choices depend on, beside the logits. Nothing here depends on the rest of the batch.

    It describes the request's next position. `at` describes a later position, or one that a mask restricts.
    """

    def __init__(self, sampling: Sampling, prompt: Sequence[int], ending_ids: Collection[int]) -> None:
        self.sampling = sampling
        self.counts_penalised = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.repeats_penalised = sampling.repetition_penalty not in (0, 1)
        self.bias = Bias(sampling.logit_bias) if sampling.logit_bias else None
        self.mask = bitmask_of(sampling.allowed_token_ids) if sampling.allowed_token_ids else None
        self.drafts: Sequence[int] = ()
        self.ending_ids = np.fromiter(ending_ids, np.int64) if sampling.min_tokens else _NO_IDS
        self._take_prompt(prompt)
        self._begin(sampling.seed)

    def fork(self, prompt: Sequence[int], seed: int | None) -> "SamplingState":
        """Returns a fresh state for another answer with the same settings. The two share all that never changes."""
        state = copy.copy(self)
        if prompt is not self._prompt:
            state._take_prompt(prompt)
        state._begin(seed)
        return state

    def at(self, drafts: Sequence[int], mask: Bitmask | None) -> "SamplingState":
        """Returns the state as it would be after `drafts`, with only the tokens allowed that `mask` also allows.

        The result is for one row of one step. It shares this state's history, so nothing may be recorded in it.
        """
        state = object.__new__(SamplingState)  # copy.copy takes five times as long, and this runs for every row
        vars(state).update(vars(self), drafts=drafts)
        if mask is not None:
            own = self.mask
            state.mask = np.ascontiguousarray(mask) if own is None else mask[: len(own)] & own[: len(mask)]
        return state

    def _take_prompt(self, prompt: Sequence[int]) -> None:
        self._prompt = prompt
        self._in_prompt = frozenset(prompt if self.repeats_penalised else ())
        self.ids_in_prompt = np.fromiter(self._in_prompt, np.int64)

    def _begin(self, seed: int | None) -> None:
        self.serial = next(_serial_numbers)  # names this answer to a sampler that keeps something for it
        # If there is a penalty, this has each token of the answer, with its count in `output_counts` at that point.
        self.history: list[tuple[int, int]] = []
        self._output_counts: Counter[int] = Counter()
        self._only_in_output: set[int] = set()
        self._random = random.Random(seed)
        self._uniforms: list[float] = []  # those drawn for the next position and the ones after it
        self.output_tokens = 0

    @property
    def seen_ids(self) -> NDArray[np.int64]:
        """The tokens that the repetition penalty applies to, each once."""
        later = self._only_in_output.union(set(self.drafts) - self._in_prompt) if self.drafts else self._only_in_output
        return np.concatenate([self.ids_in_prompt, np.fromiter(later, np.int64)])

    @property
    def output_counts(self) -> Mapping[int, int]:
        """How often each token is in the answer. It is empty unless a presence or frequency penalty needs it."""
        if not (self.drafts and self.counts_penalised):
            return self._output_counts
        counts = self._output_counts.copy()
        counts.update(self.drafts)
        return counts

    @property
    def top_logprobs(self) -> int:
        return self.sampling.top_logprobs

    @property
    def banned_ids(self) -> NDArray[np.int64]:
        return self.ending_ids if self.output_tokens + len(self.drafts) < self.sampling.min_tokens else _NO_IDS

    def draw(self) -> float:
        """Returns the uniform number that picks this position's token from the cumulative distribution, in token order.

        The nth token of an answer always gets its seed's nth number, however many drafts have missed before it.
        """
        uniforms, ahead = self._uniforms, len(self.drafts)
        while len(uniforms) <= ahead:
            uniforms.append(self._random.random())
        return uniforms[ahead]

    def prompt_token(self, position: int) -> KnownToken:
        return KnownToken(self._prompt[position], self.sampling.top_logprobs)

    def record(self, token_id: int) -> None:
        self.output_tokens += 1
        del self._uniforms[:1]
        if self.counts_penalised:
            self._output_counts[token_id] += 1
        if self.repeats_penalised and token_id not in self._in_prompt:
            self._only_in_output.add(token_id)
        if self.counts_penalised or self.repeats_penalised:
            self.history.append((token_id, self._output_counts[token_id]))


# What a sampler needs to know of one row of logits.
RowState = SamplingState | KnownToken
