"""Turns generated tokens into text, one token at a time."""

from collections.abc import Callable, Sequence
from functools import lru_cache

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MOST_CONTEXT_TOKENS = 16


@lru_cache(maxsize=8)
def _known_texts(decode: Callable[[Sequence[int]], str]) -> dict[int, str]:
    """Returns the table, shared by a tokenizer's requests, of what each token adds after a complete character."""
    return {}


class Detokenizer:
    """Decodes a stream of tokens, and returns each character once, when it is complete.

    A token's text depends on the tokens before it, which may decide a leading space or hold the first bytes of a
    character. So each token is decoded together with a few earlier ones. Most tokens are whole characters that follow
    other whole characters, and those are decoded only once for all requests.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode, self._known_texts = decode, _known_texts(decode)
        tails = (list(prompt[-length:]) for length in range(1, _MOST_CONTEXT_TOKENS + 1))
        self._context = next((tail for tail in tails if (text := decode(tail)) and _REPLACEMENT not in text), [])
        self._pending: list[int] = []
        self._given_characters = 0  # of the pending tokens' text

    def push(self, token_id: int) -> str:
        follows_whole_text = self._context and not self._pending
        if follows_whole_text and (known := self._known_texts.get(token_id)):
            self._context = [token_id]
            return known
        self._pending.append(token_id)
        text = self._pending_text()
        whole = text.rstrip(_REPLACEMENT)
        new = whole[self._given_characters :]
        self._given_characters += len(new)
        if len(whole) == len(text):
            if new:
                if follows_whole_text:
                    self._known_texts[token_id] = new
                self._context, self._pending, self._given_characters = self._pending, [], 0
            elif len(self._pending) == 1 and not self._decode([token_id, token_id]):
                self._pending = []  # This is a special token, which has no text in any context.
        return new

    def flush(self) -> str:
        """Returns the text that is left at the end. An unfinished character becomes replacement characters."""
        return self._pending_text()[self._given_characters :]

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class StopStrings:
    """Ends the text before the first stop string, and holds back any text that could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, new: str, *, may_stop: bool) -> str:
        text, searched = self._held + new, len(self._held)
        if may_stop:
            # Only a match that ends in the new text counts. An earlier match came while the request was not allowed to
            # stop.
            starts = [text.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops]
            if found := [start for start in starts if start >= 0]:
                self._held, self.stopped = "", True
                return text[: min(found)]
        cut = min((_start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
