"""Tells llguidance which bytes each token stands for."""

import threading
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from lora_cache.models.tokenizer import Tokenizer

_KEPT_VOCABULARIES = 8
_SIZE_STEP = 1024  # Sizes are rounded up to this, so that an adapter with a few more special tokens shares the base's.


class Vocabularies:
    """The vocabularies of one base model and of its adapters. Threads may share it.

    Making one holds the GIL for some tenths of a second. So a vocabulary leaves out what adapters most often change:
    special tokens have no bytes in it, which bans them, and a `Constraint` adds the tokens that end its answer.
    """

    def __init__(self, base: Tokenizer, markers: Collection[str]) -> None:
        """`markers` are the special tokens that count as text, because they mark a chat's thinking or its calls."""
        self._base, self._markers = base, markers
        self._lock = threading.Lock()
        self._make = lru_cache(_KEPT_VOCABULARIES)(self._make_afresh)

    def of(self, tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
        added = []
        for token in sorted(tokenizer.added_tokens.values()):
            if not token.special or token.content in self._markers:
                added.append((token.id, tokenizer.token_bytes(token.id)))
            elif token.id < self._base.plain_tokens and token.id not in self._base.added_tokens:
                added.append((token.id, b""))  # The adapter has made an ordinary token special.
        with self._lock:
            return self._make(tuple(added), (vocab_size // _SIZE_STEP + 1) * _SIZE_STEP)

    @cached_property
    def _plain_bytes(self) -> list[bytes]:
        base = self._base
        return [b"" if each in base.added_tokens else base.token_bytes(each) for each in range(base.plain_tokens)]

    def _make_afresh(self, added: Sequence[tuple[int, bytes]], size: int) -> LLTokenizer:
        tokens = dict(enumerate(self._plain_bytes)) | dict(added)
        return LLTokenizer(TokenizerWrapper(_Tokens([tokens.get(token_id, b"") for token_id in range(size - 1)])))


class _Tokens:
    """A tokenizer as llguidance reads one. It needs an end token, and gets one past the model's last."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = [*tokens, b"\xff<end>"], len(tokens)  # 0xff starts a special token

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance tokenises only the text that it forces, and our grammars turn forcing off.
