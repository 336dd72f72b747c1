"""Follows answers through their grammars, and gives the masks under which their next tokens are sampled."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from lora_cache.machine import usable_cores

_MAX_THREADS = 8


class Grammar(NamedTuple):
    """A grammar that is compiled for one vocabulary. Requests share it."""

    what: str  # names the request's parameters, for an error
    start: LLMatcher  # it is only ever copied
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

    @cached_property
    def matcher(self) -> LLMatcher:
        """It is made at the first token, so that a request that waits holds no copy of the grammar."""
        return self.grammar.start.deep_copy()

    def advance(self, token_id: int) -> bool:
        """Takes a token that does not end the answer. Returns whether the text is complete, and nothing can follow."""
        return self.matcher.consume_token(token_id) and self.matcher.is_stopped()

    def add_endings(self, mask: NDArray[np.int32]) -> None:
        """Completes a mask that llguidance has filled. If the matcher has failed, it allows nothing."""
        if self.matcher.is_error():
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
        if self._last_mask is not None and not self._last_mask[:-1].any():
            return f"{self.grammar.what} allows no token here: check stop_token_ids and ignore_eos"
        return ""


class _Walk(NamedTuple):
    constraint: Constraint
    drafts: Sequence[int]
    masks: NDArray[np.int32]  # one row for the next token, and one after each draft


class MaskMaker:
    """Makes the masks of a step on several threads, giving up the GIL once for all the requests."""

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(usable_cores(), _MAX_THREADS))

    def masks(self, requests: Iterable[tuple[int, Constraint, Sequence[int]]]) -> dict[int, NDArray[np.int32]]:
        """Takes each request's id, constraint and drafts, and returns its masks by its id."""
        masks, by_width = {}, defaultdict(list)
        for request_id, constraint, drafts in requests:
            # The rows that the answer cannot reach allow every token. Their choices are dropped.
            masks[request_id] = np.full((1 + len(drafts), constraint.grammar.mask_words), -1, np.int32)
            by_width[constraint.grammar.mask_words].append(_Walk(constraint, drafts, masks[request_id]))
        for walks in by_width.values():
            self._walk(walks)
        return masks

    def _walk(self, walks: list[_Walk]) -> None:
        """Takes each matcher along its drafts for as long as they are allowed, and then back to where it was."""
        depth = 0
        while walks:
            rows = np.zeros((len(walks), walks[0].masks.shape[1]), np.int32)
            matchers = [(walk.constraint.matcher, index) for index, walk in enumerate(walks)]
            fill_next_token_bitmask_par(self._threads, matchers, rows)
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
