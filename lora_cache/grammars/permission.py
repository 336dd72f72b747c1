"""Lets a front find out that a request has a grammar to compile, without waiting for that on its event loop."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

may_compile = ContextVar("may_compile", default=True)


class NotCompiledError(Exception):
    """The request's grammar is not in the cache. Nothing has been started, so the call can be made again."""


def without_compiling(call: Callable[[], T]) -> T:
    """Calls a function that makes requests. It raises `NotCompiledError` where it would have compiled a grammar."""
    before = may_compile.set(False)
    try:
        return call()
    finally:
        may_compile.reset(before)
