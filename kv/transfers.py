"""The byte movements that the pool asks for and the executor carries out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Run(NamedTuple):
    """A range of consecutive bytes, with its offsets in the source tier and the target tier."""

    source: int
    target: int
    size_bytes: int


@dataclass(frozen=True, eq=False)
class Copy:
    """A copy between the tiers. It runs alongside the steps, and copies may finish at any later time, in any order."""

    to_device: bool
    runs: list[Run]
    is_adapter: bool = False


@dataclass
class Transfers:
    """The work that the pool hands to the executor at one time.

    The executor makes the moves first, in order, and then starts the copies. Both come after every step that is already
    committed.
    """

    # A move stays within the device tier, and its source and target may overlap.
    moves: list[Run] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)


def join_runs(runs: Iterable[Run]) -> list[Run]:
    """Merges adjacent runs, and returns them in the order of their sources."""
    joined: list[Run] = []
    for run in sorted(runs):
        if joined:
            source, target, size = joined[-1]
            if (run.source, run.target) == (source + size, target + size):
                joined[-1] = Run(source, target, size + run.size_bytes)
                continue
        joined.append(run)
    return joined
