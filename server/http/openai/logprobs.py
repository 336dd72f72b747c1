"""Log-probabilities in OpenAI's two shapes, which show tokens as text."""

import codecs
import functools
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from lora_cache.messages import Completion

if TYPE_CHECKING:
    from lora_cache.models.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, as JSON has no infinity
# A byte-level vocabulary writes each unprintable byte as a character from U+0100 up, and the others as themselves.
_UNPRINTABLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_STAND_INS = dict(enumerate(_UNPRINTABLE_BYTES, 0x100))


class Token(NamedTuple):
    text: str
    utf8: bytes
    is_special: bool


class Spelling:
    """How each token reads in the middle of a text."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self.token = functools.lru_cache(1 << 15)(self._token)

    def _token(self, token_id: int) -> Token:
        # Decoded behind itself, because a decoder may drop the space at the start of a text.
        once, twice = (self._tokenizer.decode([token_id] * count, skip_special_tokens=False) for count in (1, 2))
        text = twice[len(once) :]
        if "\N{REPLACEMENT CHARACTER}" not in once:
            return Token(text, text.encode(), is_special=not self._tokenizer.decode([token_id] * 2))
        piece = self._tokenizer.piece(token_id)
        if one_byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            utf8 = bytes.fromhex(one_byte[1])
        elif max(latin := piece.translate(_STAND_INS)) <= "\xff":
            utf8 = latin.encode("latin-1")
        else:
            return Token(text, text.encode(), is_special=False)
        # Part of a character. OpenAI spells such tokens out, which keeps them apart as keys.
        return Token("bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8), utf8, is_special=False)


class Logprobs:
    """Those of one choice, whole or a delta at a time."""

    def __init__(self, spelling: Spelling) -> None:
        self._token = spelling.token
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def for_chat(self, delta: Completion) -> dict[str, Any]:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            token = self._token(token_id)
            return {"token": token.text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(token.utf8)}

        content = [
            entry(token_id, logprob) | {"top_logprobs": [entry(*each) for each in likeliest.items()]}
            for token_id, logprob, likeliest in _positions(delta)
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, delta: Completion) -> dict[str, Any]:
        tokens = [self._token(token_id) for token_id in delta.token_ids]
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [max(logprob, _IMPOSSIBLE) for logprob in delta.logprobs],
            "top_logprobs": [
                {self._token(each).text: max(value, _IMPOSSIBLE) for each, value in (top | {chosen: logprob}).items()}
                for chosen, logprob, top in _positions(delta)
            ],
            "text_offset": [self._offset_of(token) for token in tokens],
        }

    def _offset_of(self, token: Token) -> int:
        offset = self._characters
        self._characters += 0 if token.is_special else len(self._decoder.decode(token.utf8))
        return offset


def _positions(delta: Completion) -> "zip[tuple[int, float, dict[int, float]]]":
    return zip(delta.token_ids, delta.logprobs, delta.top_logprobs or [{}] * len(delta.token_ids), strict=True)
