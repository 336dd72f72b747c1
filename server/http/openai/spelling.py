"""Shows single tokens as text, and finds where each token starts in a text."""

import codecs
import copy
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from lora_cache.models.tokenizer import Tokenizer


class Token(NamedTuple):
    text: str
    utf8: bytes
    is_special: bool


class Spelling:
    """Tells how each token of one tokenizer reads in the middle of a text."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self.tokenizer = tokenizer
        self.token = functools.lru_cache(1 << 15)(self._token)

    def by_id(self) -> "Spelling":
        """Returns a spelling that writes every token as `token_id:N`. The tokens keep their bytes."""
        spelling = copy.copy(self)
        spelling.token = functools.cache(lambda token_id: self.token(token_id)._replace(text=f"token_id:{token_id}"))
        return spelling

    def _token(self, token_id: int) -> Token:
        text, utf8 = self.tokenizer.token_text(token_id), self.tokenizer.token_bytes(token_id)
        if utf8 == text.encode():
            return Token(text, utf8, is_special=not self.tokenizer.decode([token_id] * 2))
        # The token is only part of a character. OpenAI spells out such a token's bytes, so that no two look alike.
        return Token("bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8), utf8, is_special=False)


class TextCursor:
    """Counts the characters of a text while its tokens' bytes arrive."""

    def __init__(self, start: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = start

    def advance(self, utf8: bytes) -> int:
        """Moves past a token's bytes, and returns the offset of the character in which they start."""
        offset = self._characters
        self._characters += len(self._decoder.decode(utf8))
        return offset


def offsets_in_text(tokenizer: "Tokenizer", text: str, *, add_special_tokens: bool = True) -> list[int]:
    """Returns where each token of a prompt starts in the text that was sent, which tokenising may have normalised."""
    offsets, covered = [], 0
    for start, end in tokenizer.spans(text, add_special_tokens=add_special_tokens):
        # A span may leave out its token's leading spaces. A token that was added, such as BOS, has the span (0, 0).
        after_last_word = covered + len(text[covered:start].rstrip())
        offsets.append(min(start, after_last_word) if end else covered)
        covered = max(covered, end)
    return offsets


def offsets_in_decoded(spelling: Spelling, token_ids: Sequence[int]) -> list[int]:
    """Returns where each token starts in the text that the ids decode to, special tokens included."""
    first = spelling.tokenizer.decode(token_ids[:1], skip_special_tokens=False)
    drops_first_space = spelling.token(token_ids[0]).utf8 == f" {first}".encode()
    cursor = TextCursor(-1 if drops_first_space else 0)
    return [max(0, cursor.advance(spelling.token(token_id).utf8)) for token_id in token_ids]
