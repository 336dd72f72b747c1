"""Matches PEFT's `rank_pattern` and `alpha_pattern`.

These regexes come from uploads, so their number, length and matching time are all limited.
"""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import regex

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import quoted

MAX_PATTERNS = 2048  # EVA's initialisation writes a pattern for each module.
MAX_PATTERN_LENGTH = 512
MAX_REPEATS = 256
MAX_SECONDS = 1.0
_PATHS_PER_SECOND = 1024  # An adapter with keys for each expert may have thousands of paths, and so gets longer.

ValueT = TypeVar("ValueT")


def match_patterns(patterns: Mapping[str, ValueT], paths: Sequence[str], default: ValueT, what: str) -> list[ValueT]:
    """Returns, for each path, the value of the first pattern that matches the whole path or its end after a dot."""
    if len(patterns) > (most_patterns := max(MAX_PATTERNS, len(paths))):
        raise InvalidArgumentError(f"{what} has {len(patterns)} patterns; the limit is {most_patterns}")
    seconds = MAX_SECONDS * max(1, len(paths) // _PATHS_PER_SECOND)
    deadline, whole_paths = time.thread_time() + seconds, set(paths)
    matched: dict[str, ValueT] = {}
    for pattern, value in patterns.items():
        if pattern in whole_paths:  # No module's path matches another's.
            matched.setdefault(pattern, value)
            continue
        matches = _compile(pattern, what)
        try:
            for path in paths:
                if path not in matched and matches(path, deadline):
                    matched[path] = value
            if time.thread_time() > deadline:
                raise TimeoutError
        except TimeoutError:
            raise InvalidArgumentError(
                f"{what} takes too long to match (over {seconds:g} s, at {quoted(pattern)}); use plain module names"
            ) from None
    return [matched.get(path, default) for path in paths]


def _compile(pattern: str, what: str) -> Callable[[str, float], bool]:
    def refusal(problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{what}: the pattern {quoted(pattern)} {problem}; use plain module names")

    if len(pattern) > MAX_PATTERN_LENGTH:
        raise refusal(f"is longer than {MAX_PATTERN_LENGTH} characters")
    # The `regex` library unrolls counted repeats while it compiles, where no timeout applies. It also reads some syntax
    # differently from `re`, which PEFT uses.
    counted = r"\{(\d*)(?:,\d*)?\}"
    if math.prod(max(1, int(least or 1)) for least in re.findall(counted, pattern)) > MAX_REPEATS:
        raise refusal(f"repeats more than {MAX_REPEATS} times")
    if "{" in re.sub(counted, "", pattern) or "[:" in pattern or re.search(r"\(\?[a-zA-Z-]*x", pattern):
        raise refusal("uses a literal brace, a POSIX class or verbose mode")
    whole = rf"(.*\.)?({pattern})$"
    try:
        as_peft_reads_it = re.compile(whole)
        if re.fullmatch(r"\^?[\w.]*", pattern):  # A plain name cannot backtrack, and `re` is quicker.
            return lambda path, deadline: as_peft_reads_it.match(path) is not None
        return partial(_match_in_time, regex.compile(whole, cache_pattern=False))
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise refusal(f"is not a valid regex ({quoted(str(error))})") from None


def _match_in_time(pattern: "regex.Pattern[str]", path: str, deadline: float) -> bool:
    if time.thread_time() > deadline:
        raise TimeoutError
    try:
        return pattern.match(path, concurrent=True, timeout=MAX_SECONDS) is not None
    except MemoryError:  # The library raises this at its own limit on backtracking.
        raise TimeoutError from None
