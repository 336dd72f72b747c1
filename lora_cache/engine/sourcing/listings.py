"""The names of the adapters that the sources hold. A source is walked only when somebody asks for a listing."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lora_cache.adapter_sources.interface import SILENCE_SECONDS, TENSORRT_FILES, Source
from lora_cache.adapter_sources.naming import is_source_name, task_id_for
from lora_cache.adapters.config import CONFIG_FILE
from lora_cache.adapters.sources import SAFETENSORS_FILE
from lora_cache.engine.sourcing.calls import SourceCalls, SourceError

_RENEWAL_SECONDS = 1
_REST_FACTOR = 10  # A listing serves for at least this many times as long as it took, however often clients ask.


class Listing(NamedTuple):
    """One owner's adapters, over all the sources."""

    names: Mapping[int, str] = {}  # each folder, by task id
    task_ids: Sequence[int] = ()  # in order


@dataclass
class _Walk:
    """The latest walk of one source for one owner, and what the last that succeeded has found."""

    names: Mapping[int, str]
    began_at: float
    error: SourceError | None = None
    task: "asyncio.Task[None] | None" = None  # until it ends
    seconds: float = 0.0  # how long the last one took, if it succeeded

    @property
    def waited_for_until(self) -> float:
        return self.began_at + (_RENEWAL_SECONDS if self.seconds else SILENCE_SECONDS)


class Listings:
    """Belongs to the finder's event loop, but any thread may call `of` and `problems`."""

    def __init__(self, calls: Sequence[SourceCalls], timeout: float, may_serve: Callable[[str, str], bool]) -> None:
        self._calls, self._timeout, self._may_serve = calls, timeout, may_serve
        self._walks: dict[tuple[str, SourceCalls], _Walk] = {}
        self._listings: dict[str, Listing] = {}

    def of(self, owner: str) -> Listing:
        return self._listings.get(owner, Listing())

    def problems(self, owner: str) -> list[SourceError]:
        """Returns the reasons why the owner's listing may lack some adapters."""
        walks = ((calls, self._walks.get((owner, calls))) for calls in self._calls)
        return [
            walk.error or SourceError(f"{calls.source}: it is still being listed")
            for calls, walk in walks
            if walk and (walk.error or (walk.task and time.monotonic() - walk.began_at >= SILENCE_SECONDS))
        ]

    async def refresh(self, owner: str, max_age: float, *, patient: bool) -> None:
        """Walks the sources whose listings are too old.

        Unless it is `patient`, it waits only a while for each: less for one that has been listed before, and not at
        all for one that failed the last time.
        """
        walks = [self._start_if_old(owner, calls, max_age) for calls in self._calls]
        for walk in walks:
            if walk.task and (patient or not walk.error):
                seconds = None if patient else max(0, walk.waited_for_until - time.monotonic())
                await asyncio.wait([walk.task], timeout=seconds)

    def _start_if_old(self, owner: str, calls: SourceCalls, max_age: float) -> _Walk:
        walk, now = self._walks.setdefault((owner, calls), _Walk({}, float("-inf"))), time.monotonic()
        if not walk.task and now - walk.began_at >= max(max_age, _REST_FACTOR * walk.seconds):
            walk.began_at, walk.task = now, asyncio.create_task(self._walk(owner, calls, walk))
        return walk

    async def _walk(self, owner: str, calls: SourceCalls, walk: _Walk) -> None:
        try:
            async with calls.turn("walk", owner):
                walk.names = await calls.run(lambda: self._adapters_in(calls.source, owner), self._timeout)
        except SourceError as error:
            walk.error, walk.seconds = SourceError(error.cause), 0
        else:
            walk.error, walk.seconds = None, time.monotonic() - walk.began_at
            names = {key: name for each in self._calls for key, name in self._walks[owner, each].names.items()}
            self._listings[owner] = Listing(names, sorted(names))
        finally:
            walk.task = None

    def _adapters_in(self, source: Source, owner: str) -> dict[int, str]:
        deadline = time.monotonic() + self._timeout
        folders: dict[str, set[str]] = {name: set() for name in (CONFIG_FILE, SAFETENSORS_FILE, TENSORRT_FILES[0])}
        for path in source.walk(owner):
            folder, _, file = path.rpartition("/")
            if file in folders:
                folders[file].add(folder)
            if time.monotonic() > deadline:
                raise TimeoutError
        whole = folders[CONFIG_FILE] & folders[SAFETENSORS_FILE] | folders[TENSORRT_FILES[0]]
        return {task_id_for(name): name for name in whole if is_source_name(name) and self._may_serve(owner, name)}
