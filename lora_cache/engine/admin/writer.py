"""What a writer does for the admin. There are two: one keeps adapters in memory, and the other in a store."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.catalog.residency import CopiesInFlightError
from lora_cache.catalog.version import AdapterVersion
from lora_cache.engine.loop import Loop
from lora_cache.engine.model import ServedModel
from lora_cache.messages import Adapter, Tier
from lora_cache.owners import OPERATOR, Owner

T = TypeVar("T")


@dataclass(frozen=True)
class Upload:
    """An adapter that has passed its checks, and what its sender asked for."""

    model: ServedModel
    files: AdapterFiles
    prepared: PreparedAdapter
    lora_task_id: int | None
    name: str
    replace: bool
    owner: Owner = OPERATOR


class Writer(Protocol):
    """Carries out changes in the caller's thread, which holds the admin's lock. A change happens whole or raises."""

    def upload(self, upload: Upload) -> Adapter: ...

    def delete(self, lora_task_id: int) -> None: ...

    def pin(self, lora_task_id: int, tier: Tier | None) -> None:
        """Pins an adapter, or unpins it if `tier` is None."""

    def rename(self, lora_task_id: int, name: str) -> None:
        """Gives an adapter a name that the catalog has agreed to."""

    def roll_back(self, version: AdapterVersion, owner: Owner) -> Adapter:
        """Makes one of an id's versions the current one."""

    def close(self) -> None:
        """Stops the engine's loop, and then whatever the writer has open. The caller need not hold the lock."""


def call_when_copies_allow(loop: Loop, function: Callable[[float], T]) -> T:
    """Calls a function on the engine's thread, again after each step, until no copy is in the way of its bytes."""
    while True:
        with contextlib.suppress(CopiesInFlightError):
            return loop.call(function)
