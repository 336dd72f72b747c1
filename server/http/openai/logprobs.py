"""Writes log-probabilities in three shapes: OpenAI's for chats, OpenAI's for completions, and vLLM's for prompts."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from lora_cache.messages import Completion
from server.http.openai.spelling import Spelling

_IMPOSSIBLE = -9999.0  # OpenAI writes this for minus infinity, which JSON lacks.


class ScoredToken(NamedTuple):
    token_id: int
    logprob: float
    likeliest: dict[int, float]  # The likeliest tokens at this position, in order.


def answer_scores(delta: Completion, alternatives: int) -> list[ScoredToken]:
    return _scored(delta.token_ids, delta.logprobs, delta.top_logprobs, alternatives)


def prompt_scores(prompt_ids: list[int], first_delta: Completion, alternatives: int) -> list[ScoredToken]:
    """Returns the prompt's tokens from the second on. Nothing precedes the first, so it has no probability."""
    return _scored(prompt_ids[1:], first_delta.prompt_logprobs, first_delta.prompt_top_logprobs, alternatives)


def _scored(
    token_ids: list[int], logprobs: list[float], top_logprobs: list[dict[int, float]], alternatives: int
) -> list[ScoredToken]:
    return [
        ScoredToken(
            token_id,
            max(logprob, _IMPOSSIBLE),
            {each: max(value, _IMPOSSIBLE) for each, value in islice(likeliest.items(), alternatives)},
        )
        for token_id, logprob, likeliest in zip(token_ids, logprobs, top_logprobs or [{}] * len(token_ids), strict=True)
    ]


def for_chat(spelling: Spelling, scores: Sequence[ScoredToken]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        token = spelling.token(token_id)
        return {"token": token.text, "logprob": logprob, "bytes": list(token.utf8)}

    # The entries are made while they are encoded. All together, they would slow down every garbage collection.
    content = (
        entry(token_id, logprob) | {"top_logprobs": [entry(*each) for each in likeliest.items()]}
        for token_id, logprob, likeliest in scores
    )
    return {"content": content, "refusal": None}


def for_completion(
    spelling: Spelling, scores: Sequence[ScoredToken], offsets: list[int], unscored_ids: Sequence[int] = ()
) -> dict[str, Any]:
    """Returns four parallel lists. Any `unscored_ids` come first in them, with null for their log-probabilities."""
    nulls = [None] * len(unscored_ids)
    top_logprobs = [_by_text(spelling, *score) for score in scores]
    return {
        "tokens": [spelling.token(each).text for each in (*unscored_ids, *(score.token_id for score in scores))],
        "token_logprobs": [*nulls, *(score.logprob for score in scores)],
        "top_logprobs": [*nulls, *top_logprobs],
        "text_offset": offsets,
    }


def _by_text(spelling: Spelling, token_id: int, logprob: float, likeliest: dict[int, float]) -> dict[str, float]:
    """Returns a position's token and its alternatives, keyed by their text.

    Tokens can have the same text, as `A` and `<0x41>` do. The position's own token keeps it, or else the likeliest one.
    The others are written as `token_id:N`, which is vLLM's way to show a token by its id.
    """
    owners, by_text = {spelling.token(token_id).text: token_id}, {}
    for each, value in (likeliest | {token_id: logprob}).items():
        text = spelling.token(each).text
        by_text[text if owners.setdefault(text, each) == each else f"token_id:{each}"] = value
    return by_text


def for_prompt(spelling: Spelling, scores: Sequence[ScoredToken]) -> Iterator[dict[int, Any] | None]:
    """Yields vLLM's `prompt_logprobs`: null for the first token, and then an object keyed by token id for each.

    The prompt's own token comes first in its object. Its rank is null unless it is one of the alternatives.
    """

    def position(token_id: int, logprob: float, likeliest: dict[int, float]) -> dict[int, Any]:
        ranks = {each: rank for rank, each in enumerate(likeliest, 1)}
        return {
            each: {"logprob": value, "rank": ranks.get(each), "decoded_token": spelling.token(each).text}
            for each, value in ({token_id: logprob} | likeliest).items()
        }

    yield None
    yield from (position(*score) for score in scores)
