"""Follows answers through their grammars, and gives the masks under which their next tokens are sampled."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_cache.machine import usable_cores

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_MAX_THREADS = 8
# Every request in a step waits for its masks. A schema's takes about 0.1 ms, and an ambiguous grammar's ever longer.
# So an answer ends with an error once its masks have taken `_SPARE_SECONDS` more than `MASK_SECONDS` each.
MASK_SECONDS = 0.01
_SPARE_SECONDS = 0.2
_USUAL_MASK_SECONDS = 0.001


class Grammar(NamedTuple):
    """A grammar that is compiled for one vocabulary. Requests share it."""

    what: str  # names the request's parameters, for an error
    start: "LLMatcher"  # it is only ever copied
    mask_words: int
    cost: int  # the milliseconds that compiling took, which stand for its memory


class Constraint:
    """One answer's place in its grammar. Only the engine's thread uses it, once it is made.

    The tokens that end the answer are allowed exactly where the grammar may end.
    """

    def __init__(self, grammar: Grammar, ending_ids: Collection[int]) -> None:
        self.grammar, self.ending_ids = grammar, ending_ids
        self._ending_mask = np.zeros(grammar.mask_words, np.int32)
        ids = np.fromiter(ending_ids, np.uint32)
        np.bitwise_or.at(self._ending_mask.view(np.uint32), ids // 32, np.uint32(1) << ids % 32)
        self._last_mask: NDArray[np.int32] | None = None
        self._excess_seconds = 0.0

    @cached_property
    def matcher(self) -> "LLMatcher":
        """It is made at the first token, so that a request that waits holds no copy of the grammar."""
        return self.grammar.start.deep_copy()

    def advance(self, token_id: int) -> bool:
        """Takes a token that does not end the answer. Returns whether the text is complete, and nothing can follow."""
        return self.matcher.consume_token(token_id) and self.matcher.is_stopped()

    def charge(self, seconds: float) -> None:
        """Counts the processor time that one of its masks took."""
        if self._excess_seconds <= _SPARE_SECONDS:
            self._excess_seconds = max(0, self._excess_seconds + seconds - MASK_SECONDS)

    def add_endings(self, mask: NDArray[np.int32]) -> None:
        """Completes a mask that llguidance has filled. If the grammar has passed a limit, it allows nothing."""
        if self.matcher.is_error() or self._excess_seconds > _SPARE_SECONDS:
            mask[:] = 0
        elif self.matcher.is_accepting():
            mask |= self._ending_mask
        else:
            mask &= ~self._ending_mask
        self._last_mask = mask

    def problem(self) -> str:
        """Explains why no token could be sampled, or returns nothing if the grammar is not the reason."""
        if self.matcher.is_error():
            return f"{self.grammar.what} cannot be followed any further: {summary(self.matcher.get_error())}"
        if self._excess_seconds > _SPARE_SECONDS:
            return (
                f"{self.grammar.what} takes more than {1000 * MASK_SECONDS:g} ms a token to follow: "
                "make it less ambiguous, and match runs of characters with terminals rather than rules"
            )
        if self._last_mask is not None and not self._last_mask[:-1].any():
            return f"{self.grammar.what} allows no token here: check stop_token_ids and ignore_eos"
        return ""


class _Walk(NamedTuple):
    constraint: Constraint
    drafts: Sequence[int]
    masks: NDArray[np.int32]  # one row for the next token, and one after each draft


class MaskMaker:
    """Makes the masks of a step on several threads, giving up the GIL once for all the requests."""

    def __init__(self) -> None:
        self._was_slow = False

    @cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(usable_cores(), _MAX_THREADS))

    def masks(self, requests: Iterable[tuple[int, Constraint, Sequence[int]]]) -> dict[int, NDArray[np.int32]]:
        """Takes each request's id, constraint and drafts, and returns its masks by its id."""
        masks, by_width = {}, defaultdict(list)
        for request_id, constraint, drafts in requests:
            # The rows that the answer cannot reach allow every token. Their choices are dropped.
            masks[request_id] = np.full((1 + len(drafts), constraint.grammar.mask_words), -1, np.int32)
            by_width[constraint.grammar.mask_words].append(_Walk(constraint, drafts, masks[request_id]))
        started = time.perf_counter()
        for walks in by_width.values():
            self._walk(walks)
        if masks:
            rows = sum(map(len, masks.values()))
            self._was_slow = time.perf_counter() - started > MASK_SECONDS + rows * _USUAL_MASK_SECONDS
        return masks

    def _walk(self, walks: list[_Walk]) -> None:
        """Takes each matcher along its drafts for as long as they are allowed, and then back to where it was."""
        depth = 0
        while walks:
            rows = self._fill([walk.constraint for walk in walks])
            going_on = []
            for walk, row in zip(walks, rows, strict=True):
                constraint, taken = walk.constraint, depth
                constraint.add_endings(row)
                walk.masks[depth] = row
                if depth < len(walk.drafts) and _continues(constraint, row, draft := walk.drafts[depth]):
                    taken += 1
                    if not constraint.advance(draft):
                        going_on.append(walk)
                        continue
                if taken:
                    constraint.matcher.rollback(taken)
            walks, depth = going_on, depth + 1

    def _fill(self, constraints: list[Constraint]) -> NDArray[np.int32]:
        """Returns llguidance's mask for each. After a slow step it takes them one by one, to find the slow grammar."""
        from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

        rows = np.zeros((len(constraints), constraints[0].grammar.mask_words), np.int32)
        matchers = [(constraint.matcher, index) for index, constraint in enumerate(constraints)]
        if not self._was_slow:
            fill_next_token_bitmask_par(self._threads, matchers, rows)
            return rows
        for matcher, index in matchers:
            started = time.thread_time()
            fill_next_token_bitmask(matcher, rows, index)
            constraints[index].charge(time.thread_time() - started)
        return rows


def _continues(constraint: Constraint, mask: NDArray[np.int32], token_id: int) -> bool:
    return bool(mask[token_id // 32] >> token_id % 32 & 1) and token_id not in constraint.ending_ids


def summary(error: str) -> str:
    """Shortens one of llguidance's errors, which may quote the grammar at length."""
    if error.startswith("NoExtension"):
        return "no text matches it"
    lines = [line for line in error.splitlines() if line.strip() and not line.startswith("<non-verbose")]
    # Its advice on oneOf names an option that requests cannot set.
    text = " ".join(" ".join(line.split())[:200] for line in lines[:6]).partition(" Enable 'coerce_one_of'")
    return text[0] + " Use anyOf, or give the alternatives different types or constants." * bool(text[1])
