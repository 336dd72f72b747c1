"""What a step gives back."""

from typing import NamedTuple


class Choice(NamedTuple):
    token_id: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
