"""What a sampler remembers of one request."""

import copy
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_cache.messages import Sampling

_NO_IDS = np.empty(0, np.int64)
_DENSE_BIAS_TOKENS = 4096  # from this many, adding a whole row is faster than finding each token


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


class SamplingState:
    """What one request's choices depend on, beside the logits. Nothing here depends on the rest of the batch."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], ending_ids: Collection[int]) -> None:
        self.sampling = sampling
        self.counts_penalised = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.repeats_penalised = sampling.repetition_penalty not in (0, 1)
        self.bias = Bias(sampling.logit_bias) if sampling.logit_bias else None
        self._ending_ids = np.fromiter(ending_ids, np.int64) if sampling.min_tokens else _NO_IDS
        self._take_prompt(prompt)
        self._begin(sampling.seed)

    def fork(self, prompt: Sequence[int], seed: int | None) -> "SamplingState":
        """Returns a fresh state for another answer with the same settings. The two share all that never changes."""
        state = copy.copy(self)
        if prompt is not self._prompt:
            state._take_prompt(prompt)
        state._begin(seed)
        return state

    def _take_prompt(self, prompt: Sequence[int]) -> None:
        self._prompt = prompt
        self._in_prompt = frozenset(prompt if self.repeats_penalised else ())
        self._ids_in_prompt = np.fromiter(self._in_prompt, np.int64)

    def _begin(self, seed: int | None) -> None:
        self.output_counts: Counter[int] = Counter()
        self._only_in_output: set[int] = set()
        self._random = random.Random(seed)
        self.output_tokens = 0

    @property
    def seen_ids(self) -> NDArray[np.int64]:
        """The tokens that the repetition penalty applies to, each once."""
        return np.concatenate([self._ids_in_prompt, np.fromiter(self._only_in_output, np.int64)])

    @property
    def top_logprobs(self) -> int:
        return self.sampling.top_logprobs

    @property
    def banned_ids(self) -> NDArray[np.int64]:
        return self._ending_ids if self.output_tokens < self.sampling.min_tokens else _NO_IDS

    def draw(self) -> float:
        """Returns the uniform number that picks the next token from the cumulative distribution, in token order."""
        return self._random.random()

    def prompt_token(self, position: int) -> KnownToken:
        return KnownToken(self._prompt[position], self.sampling.top_logprobs)

    def record(self, token_id: int) -> None:
        self.output_tokens += 1
        if self.counts_penalised:
            self.output_counts[token_id] += 1
        if self.repeats_penalised and token_id not in self._in_prompt:
            self._only_in_output.add(token_id)


# What a sampler needs to know of one row of logits.
RowState = SamplingState | KnownToken
