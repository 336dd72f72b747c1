"""Checks what callers send. The checks run in the caller's thread, before the engine sees the request."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import OutputFormat, Sampling

REQUEST_ID_HEADER = "x-request-id"
MAX_CHOICES = 256  # the most answers that one call may ask for
MAX_REQUEST_ID_CHARACTERS = 256
MAX_NAME_LENGTH = 256
MAX_SALT_CHARACTERS = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20
_MAX_UINT32, _MAX_UINT64 = 2**32 - 1, 2**64 - 1
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}\N{MONGOLIAN VOWEL SEPARATOR}"

_REAL_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}
_LEAST_REPETITION_PENALTY = 0.001  # The penalty divides the logits, which must stay finite.
_INTEGER_LIMITS = {
    "max_tokens": _MAX_UINT32,
    "min_tokens": _MAX_UINT32,
    "top_k": _MAX_UINT32,
    "top_logprobs": MAX_TOP_LOGPROBS,
}


def check_sampling(sampling: object, vocab_size: int) -> Sampling:
    """Checks the sampling parameters, and returns them as plain ints and floats.

    Numpy's numbers would overflow, or change the type of the results that they are used in.
    """
    if not isinstance(sampling, Sampling):
        raise InvalidArgumentError(f"sampling must be a Sampling, not a {type(sampling).__name__}")
    numbers: dict[str, Any] = {
        **{name: check_real(name, getattr(sampling, name), *bounds) for name, bounds in _REAL_RANGES.items()},
        **{name: check_integer(name, getattr(sampling, name), limit) for name, limit in _INTEGER_LIMITS.items()},
        "seed": None if sampling.seed is None else check_integer("seed", sampling.seed),
    }
    if sampling.truncate_prompt_tokens != -1:
        kept = check_integer("truncate_prompt_tokens, unless -1,", sampling.truncate_prompt_tokens, _MAX_UINT32)
        numbers["truncate_prompt_tokens"] = kept
    for name in ("add_special_tokens", "skip_special_tokens", "include_stop_str_in_output"):
        if (switch := getattr(sampling, name)) not in (True, False):
            raise InvalidArgumentError(f"{name} must be True or False, not {switch!r:.80}")
    if sampling.repetition_penalty:
        check_real("repetition_penalty, unless 0,", sampling.repetition_penalty, _LEAST_REPETITION_PENALTY, 100)
    if 0 < sampling.max_tokens < sampling.min_tokens:
        raise InvalidArgumentError(f"min_tokens ({sampling.min_tokens}) exceeds max_tokens ({sampling.max_tokens})")
    if sampling.prompt_only and (sampling.max_tokens or sampling.min_tokens):
        raise InvalidArgumentError("prompt_only generates nothing, so it cannot go with max_tokens or min_tokens")
    if not isinstance(sampling.output_format, OutputFormat | None):
        raise InvalidArgumentError(f"output_format must be an OutputFormat, not {sampling.output_format!r:.80}")
    _check_sizes(sampling, vocab_size)
    stop_token_ids = check_token_ids("stop_token_ids", sampling.stop_token_ids, vocab_size)
    allowed = check_token_ids("allowed_token_ids", sampling.allowed_token_ids, vocab_size)
    biased_ids = check_token_ids("logit_bias", list(sampling.logit_bias), vocab_size)
    biases = [check_real("a logit_bias", bias, -100, 100) for bias in sampling.logit_bias.values()]
    for stop in sampling.stop:
        if not 0 < len(check_text("a stop string", stop)) <= MAX_STOP_STRING_CHARACTERS:
            raise InvalidArgumentError(
                f"a stop string must have 1 to {MAX_STOP_STRING_CHARACTERS:,} characters, not {len(stop):,}"
            )
    logit_bias = dict(zip(biased_ids, biases, strict=True))
    return replace(sampling, **numbers, stop_token_ids=stop_token_ids, allowed_token_ids=allowed, logit_bias=logit_bias)


def _check_sizes(sampling: Sampling, vocab_size: int) -> None:
    """Checks the lengths of the parameters that are lists, so that a huge one is refused before its items are read."""
    if len(sampling.stop) > MAX_STOP_STRINGS:
        raise InvalidArgumentError(f"there are {len(sampling.stop):,} stop strings; the limit is {MAX_STOP_STRINGS}")
    for name, items in (
        ("stop_token_ids", sampling.stop_token_ids),
        ("allowed_token_ids", sampling.allowed_token_ids),
        ("logit_bias entries", sampling.logit_bias),
    ):
        if len(items) > vocab_size:
            raise InvalidArgumentError(f"there are more {name} than the model's {vocab_size:,} tokens")


def is_printable(name: str) -> bool:
    """Tells whether a name is safe to show in a log or on a page.

    Unlike `str.isprintable`, it allows every script's spaces, and the joiners that Persian, Indic scripts and emoji
    need. Controls, line breaks, marks that change the direction of text, and other invisible characters are refused.
    """
    return all(each.isprintable() or each in _JOINERS or unicodedata.category(each) == "Zs" for each in name)


def check_salt(salt: object) -> str:
    if len(salt := check_text("cache_salt", salt)) > MAX_SALT_CHARACTERS:
        raise InvalidArgumentError(f"cache_salt has {len(salt):,} characters; the limit is {MAX_SALT_CHARACTERS:,}")
    return salt


def check_digest(digest: object) -> str:
    """Checks a digest that picks one of an adapter's versions. It may be empty, or cut short as listings show it."""
    if not re.fullmatch("([0-9a-f]{8,64})?", text := check_text("a digest", digest)[:80].lower()):
        raise InvalidArgumentError(f"a digest has 64 hex digits, of which the first 8 or more will do: not {text!r}")
    return text


def check_adapter(id_or_name: object) -> int | str:
    """Checks an argument that is an adapter's task id or its name. No name is empty or all digits."""
    if not isinstance(id_or_name, str):
        return check_integer("lora_task_id", id_or_name)
    if not id_or_name or id_or_name.isdecimal():
        raise InvalidArgumentError(f"lora_task_id is a whole number or an adapter's name, not {id_or_name!r:.80}")
    return check_text("an adapter's name", id_or_name)


def check_upload_target(id_or_name: object, name: object) -> tuple[int | None, str]:
    """Returns an upload's task id, if it has one, and its name, which either argument may give."""
    name, target = check_text("name", name), None if id_or_name is None else check_adapter(id_or_name)
    if not isinstance(target, str):
        return target, name
    if name not in ("", target):
        raise InvalidArgumentError(f"the upload has two names, {target!r:.80} and {name!r:.80}: use rename_adapter")
    return None, target


def check_choices(n: object) -> int:
    if isinstance(n, bool) or not isinstance(n, Integral) or not 1 <= int(n) <= MAX_CHOICES:
        raise InvalidArgumentError(f"n must be a whole number from 1 to {MAX_CHOICES}, not {n!r:.80}")
    return int(n)


def check_request_id(request_id: object) -> str:
    """Checks that an id would pass through a header, and into the log, unchanged."""
    text = check_text("request_id", request_id)
    if len(text) > MAX_REQUEST_ID_CHARACTERS or not (text.isascii() and text.isprintable()) or text != text.strip():
        raise InvalidArgumentError(
            f"request_id must be at most {MAX_REQUEST_ID_CHARACTERS} printable ASCII characters, "
            f"with no space at either end, not {text!r:.80}"
        )
    return text


def check_integer(name: str, value: object, limit: int = _MAX_UINT64) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= limit:
        raise InvalidArgumentError(f"{name} must be a whole number from 0 to {limit}, not {value!r:.80}")
    return int(value)


def check_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise InvalidArgumentError(f"{name} must be text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{name} is not valid Unicode: a lone surrogate at {error.start}") from None
    return text


def check_real(name: str, value: object, low: float, high: float) -> float:
    if not isinstance(value, Real) or not low <= (value if isinstance(value, int) else float(value)) <= high:
        raise InvalidArgumentError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.80}")
    return float(value)


def check_token_ids(name: str, token_ids: Sequence[int], vocab_size: int) -> list[int]:
    return [
        token_id
        if type(token_id) is int and 0 <= token_id < vocab_size
        else check_integer(f"each token id in {name}", token_id, vocab_size - 1)
        for token_id in token_ids
    ]


def parse_task_id(text: str) -> int | None:
    """Returns the task id that `text` spells in digits, or None if `text` is a name."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 100 else None
