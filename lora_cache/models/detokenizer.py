"""Turns generated tokens into text, one token at a time."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MOST_CONTEXT_TOKENS = 16
_MOST_PENDING_TOKENS = 32
_MOST_CHARACTER_BYTES = 4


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
        self._given_characters = 0  # This many characters of the pending tokens' text have been returned.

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
        if len(self._pending) > _MOST_PENDING_TOKENS:
            new += self._shorten_pending(text)
        return new

    def flush(self) -> str:
        """Returns the text that is left at the end. An unfinished character becomes replacement characters."""
        return self._pending_text()[self._given_characters :]

    def _shorten_pending(self, text: str) -> str:
        """Gives up a long run of stray bytes, which every token would decode again, and returns the run's text.

        The last tokens stay, because they may start a character. The first ones stay too, because SentencePiece
        replaces every byte of a run that begins badly.
        """
        self._pending = [token_id for token_id in self._pending if self._decode([token_id, token_id])]
        if len(self._pending) <= _MOST_PENDING_TOKENS // 2:
            return ""
        del self._pending[_MOST_CHARACTER_BYTES:-_MOST_CHARACTER_BYTES]
        unfinished = text.endswith(_REPLACEMENT)
        settled = text[self._given_characters : len(text) - unfinished]
        self._given_characters = len(self._pending_text()) - unfinished
        return settled

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class StopStrings:
    """Ends the text before the first stop string, and holds back any text that could be the start of one.

    The work is linear in the text: each character is tried once as the end of a stop string, and is given up at most
    once as the start of one. With `keep`, the text ends after the stop string instead.
    """

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._stops, self._keep = tuple(sorted(stops)), keep
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.stopped = False

    def push(self, new: str, *, may_stop: bool) -> str:
        if not self._held and self._first_characters.isdisjoint(new):
            return new
        text, searched = self._held + new, len(self._held)
        # Only a match that ends in the new text counts. An earlier one came while the request was not allowed to stop.
        if may_stop and any(text.endswith(self._stops, 0, end + 1) for end in range(searched, len(text))):
            matches = ((text.find(stop, max(0, searched - len(stop) + 1)), len(stop)) for stop in self._stops)
            start, length = min(match for match in matches if match[0] >= 0)
            self._held, self.stopped = "", True
            return text[: start + length if self._keep else start]
        cut = 0
        while cut < len(text) and not self._starts_a_stop(text[cut:]):
            cut += 1
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held

    def _starts_a_stop(self, text: str) -> bool:
        # In sorted order, the strings that continue a text come right after it.
        index = bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
