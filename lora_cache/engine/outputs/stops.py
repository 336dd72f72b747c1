"""Stop strings that contain special tokens, which an answer's text leaves out."""

import copy
import re
from collections.abc import Mapping, Sequence

from lora_cache.models.detokenizer import StopStrings
from lora_cache.models.tokenizer import Tokenizer

# A special token is searched for as a pair of lone surrogates, which neither a stop nor a decoded text can contain.
_MARKS = re.compile("[\ud800-\udfff]")


def special_tokens_in(stops: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the special tokens that the stop strings spell out, with their spellings."""
    token_ids = {token_id for stop in stops for token_id in tokenizer.encode(stop, add_special_tokens=False)}
    # A token is decoded twice over, because a decoder may drop a space at the start of a text.
    hidden = (token_id for token_id in token_ids if not tokenizer.decode([token_id] * 2))
    spellings = {token_id: tokenizer.piece(token_id) for token_id in hidden}
    return {token_id: text for token_id, text in spellings.items() if text and any(text in stop for stop in stops)}


class Stops:
    """Ends an answer at a stop string, whether its special tokens are generated as such or spelt out as text."""

    def __init__(self, stops: Sequence[str], special_tokens: Mapping[int, str], *, keep: bool = False) -> None:
        self._marks = {token_id: _mark(index) for index, token_id in enumerate(special_tokens)}
        marked = list(stops) if special_tokens else []
        for token_id, text in sorted(special_tokens.items(), key=lambda item: -len(item[1])):
            marked = [stop.replace(text, self._marks[token_id]) for stop in marked]
        self._strings = StopStrings([*stops, *(stop for stop in marked if stop not in stops)], keep=keep)
        self.stopped = False

    def fork(self) -> "Stops":
        """Returns the same stops for another answer. It must be called before any text is pushed."""
        stops = copy.copy(self)
        stops._strings = copy.copy(self._strings)
        return stops

    def push(self, token_id: int, text: str, *, may_stop: bool) -> str:
        """Takes a token and the text that it completes, and returns the text that can no longer be part of a stop."""
        released = self._strings.push(text + self._marks.get(token_id, ""), may_stop=may_stop)
        self.stopped = self._strings.stopped
        return _MARKS.sub("", released) if self._marks else released

    def flush(self) -> str:
        return _MARKS.sub("", self._strings.flush())


def _mark(index: int) -> str:
    high, low = divmod(index, 1024)
    return chr(0xD800 + high) + chr(0xDC00 + low)
