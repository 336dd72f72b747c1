"""What a sampler remembers of one request."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lora_cache.messages import Sampling


class KnownToken(NamedTuple):
    """A row of logits that chooses nothing: it gives the log-probability of this token, with some alternatives."""

    token_id: int
    top_logprobs: int


class SamplingState:
    """What one request's choices depend on, beside the logits. Nothing here depends on the rest of the batch."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], ending_ids: Collection[int]) -> None:
        self.sampling = sampling
        self._prompt = prompt
        self.counts_penalised = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.output_counts: Counter[int] = Counter()
        self.repeats_penalised = sampling.repetition_penalty not in (0, 1)
        self.seen_ids = set(prompt) if self.repeats_penalised else set()
        self._ending_ids = list(ending_ids)
        self._random = random.Random(sampling.seed)
        self.output_tokens = 0

    @property
    def top_logprobs(self) -> int:
        return self.sampling.top_logprobs

    @property
    def banned_ids(self) -> list[int]:
        return self._ending_ids if self.output_tokens < self.sampling.min_tokens else []

    def draw(self) -> float:
        """Returns the uniform number that picks the next token from the cumulative distribution, in token order."""
        return self._random.random()

    def prompt_token(self, position: int) -> KnownToken:
        return KnownToken(self._prompt[position], self.sampling.top_logprobs)

    def record(self, token_id: int) -> None:
        self.output_tokens += 1
        if self.counts_penalised:
            self.output_counts[token_id] += 1
        if self.repeats_penalised:
            self.seen_ids.add(token_id)


# What a sampler needs to know of one row of logits.
RowState = SamplingState | KnownToken
