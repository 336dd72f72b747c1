"""Parses and formats sizes such as "100MiB"."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from lora_cache.errors import InvalidArgumentError

MIB, GIB = 2**20, 2**30

_BINARY_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB")
_UNIT_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_SIZE = re.compile(r"(\d(?:_?\d){0,24}(?:\.\d{1,24})?|\.\d{1,24})\s*([a-z]*|%)", re.ASCII)
# This matches figures as our tables and messages print them. Commas are not accepted before a larger unit, where one
# may be a decimal point.
_GROUPED = re.compile(r"\d{1,3}(,\d{3})+\s*(bytes|tokens)?", re.ASCII)
_SPELLINGS = "Write bytes (39976960), a unit (100MiB, 1.5GB), KV tokens (10000tokens) or a share (45%)."


def parse_size(
    size: int | str,
    name: str = "the size",
    *,
    token_bytes: int | None = None,
    whole_bytes: Callable[[], int] | None = None,
) -> int:
    """Returns the size in bytes, rounded down.

    A size in tokens needs `token_bytes`. A percentage needs `whole_bytes`, which is called only in that case.
    """

    def refusal(reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{name} cannot be {size!r}. {reason}")

    text = str(size).strip().lower()
    match = _SIZE.fullmatch(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    if match is None:
        raise refusal(_SPELLINGS)
    number, unit = match.groups()
    amount = Fraction(number)
    if unit == "%":
        if whole_bytes is None:
            raise refusal("There is nothing here to take a share of: write bytes, such as 24GiB.")
        if amount > 100:
            raise refusal("A share is at most 100%.")
        return amount * whole_bytes() // 100
    if unit in ("token", "tokens"):
        if token_bytes is None:
            raise refusal("Tokens have no size here: write bytes, such as 24GiB.")
        if amount.denominator != 1:
            raise refusal("Tokens come in whole numbers.")
        return int(amount) * token_bytes
    # A larger number is taken as bytes that came out of float arithmetic.
    if not unit and "." in number and amount < MIB:
        share = f"{float(100 * amount if amount <= 1 else amount):g}% or " if amount <= 100 else ""
        raise refusal(f"A bare fraction has no unit: did you mean {share}{number}GiB?")
    if unit in tuple("kmgtp"):
        # Docker reads 8G as binary, and Kubernetes as decimal.
        raise refusal(f"Did you mean {number}{unit.upper()}iB (powers of 1024) or {number}{unit.upper()}B (of 1000)?")
    if unit not in _UNIT_BYTES:
        raise refusal(_SPELLINGS)
    return int(amount * _UNIT_BYTES[unit])


def format_bytes(size_bytes: int) -> str:
    """Formats a size rounded for reading, such as "1.5 MiB"."""
    amount, unit = Decimal(int(size_bytes)), "B"  # A mistyped flag can overflow a float.
    for larger_unit in _BINARY_UNITS:
        if abs(amount) < Decimal("1023.95"):  # A larger amount would be printed as 1024.
            break
        amount, unit = amount / 1024, larger_unit
    return f"{amount:.1f}".removesuffix(".0") + f" {unit}"


def format_exact(size_bytes: int) -> str:
    """Formats a size that a reader may need to the byte, such as "1,572,864 bytes (1.5 MiB)"."""
    exact = f"{size_bytes:,} byte{'' if size_bytes == 1 else 's'}"
    return exact if size_bytes < 1024 else f"{exact} ({format_bytes(size_bytes)})"
