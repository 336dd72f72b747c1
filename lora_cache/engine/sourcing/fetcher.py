"""Looks for one adapter in the sources, and turns its files into weights that have passed an upload's checks."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from lora_cache.adapter_sources.download import ChangedError, downloaded, files_to_fetch
from lora_cache.adapter_sources.interface import MARKS, SILENCE_SECONDS, Origin, Source
from lora_cache.adapters.base_model import base_model_of
from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.engine.model import ServedModel
from lora_cache.engine.sourcing.calls import SourceCalls

# Files are read only once none has changed for this long, so that a writer can finish the rest of the folder.
SETTLE_SECONDS = 2.0
_MOST_SETTLINGS = 5
_CONVERTING_THREADS = 2
_ROOM_POLL_SECONDS = 0.02


class Fetcher:
    """Belongs to the finder's event loop. `has_room` says whether more weights may be staged."""

    def __init__(
        self, sources: Sequence[Source], models: Sequence[ServedModel], timeout: float, has_room: Callable[[], bool]
    ) -> None:
        self.calls = {source: SourceCalls(source) for source in sources}
        self._models, self._timeout, self._has_room = models, timeout, has_room
        self._converting = ThreadPoolExecutor(_CONVERTING_THREADS, "lora-cache converting")
        self._tenants_turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def close(self) -> None:
        self._converting.shutdown(wait=False, cancel_futures=True)

    async def look(self, owner: str, name: str) -> Origin | None:
        """Returns the adapter's files in the first source that has any. A source that fails is never passed over."""
        for source in self.calls:
            if MARKS.intersection((origin := await self._look_in(source, owner, name)).files):
                return origin
        return None

    async def settled(self, owner: str, origin: Origin) -> Origin | None:
        """Waits until the folder has been left alone for a moment, and returns it as it is then."""
        for _ in range(_MOST_SETTLINGS):
            newest = max(file.modified_at for file in origin.files.values())
            if (seconds := min(newest + SETTLE_SECONDS - time.time(), SETTLE_SECONDS)) <= 0:
                return origin
            await asyncio.sleep(seconds)
            if (later := await self.look(owner, origin.name)) is None or later == origin:
                return later
            origin = later
        raise ChangedError

    async def fetch(self, owner: str, origin: Origin) -> tuple[ServedModel, PreparedAdapter]:
        calls = self.calls[origin.source]
        wanted = files_to_fetch(origin.files, max(model.max_weights_file_bytes for model in self._models))

        def download() -> tuple[AdapterFiles, contextlib.ExitStack]:
            copy = contextlib.ExitStack()  # If the call has been given up, the copy goes when this is collected.
            return copy.enter_context(downloaded(origin, wanted, time.monotonic() + self._timeout)), copy

        async with calls.turn("download", owner):
            while not self._has_room():
                await asyncio.sleep(_ROOM_POLL_SECONDS)
            files, copy = await calls.run(download, self._timeout)
            with copy:
                if await self._look_in(origin.source, owner, origin.name) != origin:
                    raise ChangedError
                # A tenant's checks take turns, so that slow ones leave a thread for everyone else.
                async with self._tenants_turns[owner] if owner else contextlib.nullcontext():
                    return await asyncio.wrap_future(self._converting.submit(self._convert, files))

    async def _look_in(self, source: Source, owner: str, name: str) -> Origin:
        async with (calls := self.calls[source]).turn("look", owner):
            files = await calls.run(lambda: source.look(owner, name), min(self._timeout, SILENCE_SECONDS))
        return Origin(source, name, files)

    def _convert(self, files: AdapterFiles) -> tuple[ServedModel, PreparedAdapter]:
        by_name = {model.checkpoint.name: model for model in self._models}
        model = by_name[base_model_of(files, [*by_name])]
        return model, model.prepare_adapter(files)
