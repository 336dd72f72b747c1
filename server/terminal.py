"""Prints text that came from users, adapters or models in such a way that it cannot steer the terminal."""

import re
import sys

from rich.console import Console

# This matches control characters other than tab and newline, marks that break or reorder text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns the text with its control characters spelt out."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(re.sub(r"\s*\n\s*", " ", text.strip()))


def console(*, stderr: bool = False) -> Console:
    """Returns a console that reads no markup in strings. If piped, it is wide enough to keep a table's cells whole."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else 160)


def print_error(message: str) -> None:
    print(f"error: {one_line(message)}", file=sys.stderr)


def print_warning(message: str) -> None:
    print(f"warning: {one_line(message)}", file=sys.stderr)
