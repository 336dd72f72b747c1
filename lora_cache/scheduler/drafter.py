"""Guesses a request's next tokens from its own prompt and output."""

from array import array
from itertools import cycle, islice

from kv.blocks import Tokens

_TOKEN_BYTES = array("I").itemsize
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 32


class Drafter:
    """Finds where a request's last tokens occurred before, and guesses that what followed there will follow again.

    A longer match earns more drafts. Each miss makes it ask for a longer match, so it soon stops drafting for text that
    does not repeat. It goes on looking, which costs the device nothing, and starts again when the text does repeat.
    """

    __slots__ = ("_history", "_least_match", "_token_ids", "is_hitting")

    def __init__(self, token_ids: Tokens) -> None:
        self.is_hitting = False  # whether any of its last drafts was accepted
        self._token_ids = token_ids  # The request appends to this list.
        # The tokens are searched as bytes. That needs no index, and reads 4 bytes of a token where attention reads
        # thousands.
        self._history = bytearray()
        self._least_match = _SHORTEST_MATCH

    def guess(self, most: int, unknown: int = 0) -> list[int]:
        """Returns at most `most` drafts, to follow the known tokens and `unknown` more that are being sampled."""
        self._history += array("I", self._token_ids[len(self._history) // _TOKEN_BYTES :])
        matched, end = self._longest_match()
        if not matched:
            return []
        count = min(unknown + most, matched - self._least_match + _SHORTEST_MATCH)
        # If the match is so recent that the tokens after it run out, the text is going round a loop.
        return list(islice(cycle(self._token_ids[end : end + count]), unknown, count))

    def learn(self, accepted: int) -> None:
        """Takes note of how many of its last drafts were accepted."""
        self.is_hitting = accepted > 0
        change = -accepted if accepted else 1
        self._least_match = min(max(self._least_match + change, _SHORTEST_MATCH), _LONGEST_MATCH)

    def _longest_match(self) -> tuple[int, int]:
        """Returns the length of the longest suffix that occurred before, and where it last ended; or two zeros."""
        history, matched, end = self._history, 0, len(self._history) - _TOKEN_BYTES
        # Each search goes on from where the last one stopped, so together they make one pass.
        for length in range(self._least_match, _LONGEST_MATCH + 1):
            start = history.rfind(history[-length * _TOKEN_BYTES :], 0, end)
            if start < 0:
                break
            matched, end = length, start + length * _TOKEN_BYTES
        return (matched, end // _TOKEN_BYTES) if matched else (0, 0)
