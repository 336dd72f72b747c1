"""What a step gives back."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple


class Choice(NamedTuple):
    """The token at one position, with the log-probabilities that the request asked for."""

    token_id: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None


@cache
def plain_choice(token_id: int) -> Choice:
    """Returns the choice of a token without log-probabilities.

    All steps share it, because a new object for each row would start Python's garbage collector in every large step.
    The cache grows to at most one entry for each token of the vocabulary.
    """
    return Choice(token_id)


@dataclass(frozen=True)
class StepResult:
    """The outputs of a step by request id, in order of position. It may name requests that have ended since."""

    sampled: dict[int, list[Choice]] = field(default_factory=dict)
    scored: dict[int, list[Choice]] = field(default_factory=dict)
    pooled: dict[int, list[float]] = field(default_factory=dict)  # a classifier's logits, one for each label
    failed: set[int] = field(default_factory=set)  # their logits were not finite, so their outputs mean nothing
