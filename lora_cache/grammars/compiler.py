"""Compiles grammars in the caller's thread, and keeps them for later requests."""

import hashlib
import json
import threading
import time
from collections.abc import Collection, Hashable
from pathlib import Path

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits

from lora_cache.errors import InvalidArgumentError
from lora_cache.grammars.constraint import Grammar, summary
from lora_cache.grammars.permission import NotCompiledError, may_compile
from lora_cache.grammars.source import Source
from lora_cache.grammars.vocabulary import Vocabularies
from lora_cache.models.sandbox import Sandbox
from lora_cache.models.tokenizer import Tokenizer

TRIAL_CPU_SECONDS = 0.4
_TRIAL_WORKERS = 4
# A grammar's memory cannot be read, but it grows with the time that compiling takes. So the cache counts milliseconds.
_CACHE_COST = 2048
_LEAST_COST = 4

_trials = Sandbox(Path(__file__).with_name("trial_worker.py"), "grammars", TRIAL_CPU_SECONDS, _TRIAL_WORKERS)


class GrammarCompiler:
    """Compiles the grammars of one base model and its adapters. Threads may share it."""

    def __init__(self, base: Tokenizer, markers: Collection[str]) -> None:
        self._vocabularies = Vocabularies(base, markers)
        self._cache = LRUCache[Hashable, Grammar](_CACHE_COST, getsizeof=lambda grammar: grammar.cost)
        self._lock = threading.Lock()

    def compile(self, source: Source, tokenizer: Tokenizer, vocab_size: int, tenant: str) -> Grammar:
        """Returns the grammar, or raises an error that says why it cannot be enforced.

        Tenants share no entry of the cache, because a quick answer would tell one what another has asked for.
        """
        key = (tenant, source.what, hashlib.sha256(source.text.encode()).digest(), tokenizer.changes, vocab_size)
        with self._lock:
            grammar = self._cache.get(key)
        if grammar is None:
            if not may_compile.get():
                raise NotCompiledError
            grammar = self._compile(source, tokenizer, vocab_size)
            with self._lock:
                self._cache[key] = grammar
        return grammar

    def _compile(self, source: Source, tokenizer: Tokenizer, vocab_size: int) -> Grammar:
        trial = _trials.ask(json.dumps({"source": source.text}).encode())
        if "error" in trial:
            raise _refusal(source, trial["error"])
        vocabulary, started = self._vocabularies.of(tokenizer, vocab_size), time.thread_time()
        matcher = LLMatcher(vocabulary, trial["text"], log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # Every copy then has what the first mask needs.
        if matcher.is_error():
            raise _refusal(source, matcher.get_error())
        cost = min(_LEAST_COST + round(1000 * (time.thread_time() - started)), _CACHE_COST)
        return Grammar(source.what, matcher, vocabulary.vocab_size // 32, cost)


def _refusal(source: Source, error: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{source.what} cannot be enforced: {summary(error)}")
