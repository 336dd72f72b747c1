"""Receives an upload into a temporary file, outside the tiers. Only a whole file reaches the engine."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING

from lora_cache.adapters.config import PeftConfig, parse_config
from lora_cache.adapters.files import TENSORRT_CONFIG, AdapterFiles
from lora_cache.catalog.names import check_name
from lora_cache.engine import handle_of
from lora_cache.errors import DeadlineExceededError, InvalidArgumentError, ResourceExhaustedError
from lora_cache.messages import Adapter
from lora_cache.units import MIB, format_exact

if TYPE_CHECKING:
    from lora_cache import Engine

STALL_SECONDS = 60.0  # Each MiB must arrive within this time, so that a trickle cannot hold an upload's place for ever.
_WRITE_BYTES = MIB  # Smaller chunks are gathered, because each write is a trip to another thread.
_OPEN_FILES = "/proc/self/fd"  # A file that has no name can still be opened through this folder.


@dataclass(frozen=True, kw_only=True)
class UploadHeader:
    config: bytes
    text: dict[str, bytes] = field(default_factory=dict)  # These are the tokenizer's files, by name.
    weights_bytes: int
    size_is_exact: bool = True  # If this is false, `weights_bytes` is only an upper bound.
    lora_task_id: int | None
    name: str
    replace: bool
    model: str


@contextlib.asynccontextmanager
async def stall_limit() -> AsyncIterator[Callable[[], None]]:
    """Ends an upload that stalls. It yields a function to call on progress, which restarts the timer."""
    try:
        async with asyncio.timeout(STALL_SECONDS) as limit:
            yield lambda: limit.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except TimeoutError:
        raise DeadlineExceededError(f"the upload has stalled: less than 1 MiB came in {STALL_SECONDS:g} s") from None


async def receive_upload(
    engine: "Engine",
    header: UploadHeader,
    chunks: AsyncIterator[bytes],
    start_in_thread: Callable[[Callable[[], Adapter]], Awaitable["asyncio.Future[Adapter]"]],
) -> Adapter:
    """Stages and installs an upload. It holds about two chunks in memory, and never leaves a file behind."""
    try:
        staged = await asyncio.to_thread(_admit, engine, header)
    except OSError as error:
        raise _no_room(error) from None
    try:
        async with stall_limit() as on_progress:
            await _copy(chunks, header, staged, on_progress)
        installing = await start_in_thread(lambda: _install(engine, header, staged))
    except BaseException:
        await asyncio.shield(asyncio.to_thread(_discard, staged))
        raise
    # From here on the thread owns the file. A caller who leaves must not have it removed while the engine reads it.
    try:
        return await asyncio.shield(installing)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await asyncio.shield(installing)  # The upload counts against the limit until its file is gone.
        raise


def _admit(engine: "Engine", header: UploadHeader) -> IO[bytes]:
    """Opens the file to stage an upload in. An upload that could never work is refused now, before it is all sent."""
    check_name(header.name)
    model = handle_of(engine).find_model(header.model)
    if (config := parse_config(header.config)).values != TENSORRT_CONFIG:
        PeftConfig(config)
    if header.weights_bytes == 0:
        raise InvalidArgumentError("the weights file is empty: the upload's header says that weights_bytes is 0")
    memory = handle_of(engine).memory
    if header.weights_bytes > model.max_weights_file_bytes:
        raise InvalidArgumentError(
            f"a weights file of {format_exact(header.weights_bytes)} can never fit: "
            f"the host tier holds {format_exact(memory.host_cache_bytes)} (--host-cache)"
        )
    if header.weights_bytes > (free_bytes := shutil.disk_usage(tempfile.gettempdir()).free):
        raise ResourceExhaustedError(
            f"the upload takes {format_exact(header.weights_bytes)}, "
            f"but the server's temporary folder (TMPDIR) has {format_exact(free_bytes)} free"
        )
    # A file that has no name is not left behind even if the server is killed.
    return tempfile.TemporaryFile() if os.path.isdir(_OPEN_FILES) else tempfile.NamedTemporaryFile()


async def _copy(
    chunks: AsyncIterator[bytes], header: UploadHeader, file: IO[bytes], on_progress: Callable[[], None]
) -> None:
    """Copies the chunks to the file. Each write runs in a thread while the next chunks arrive."""
    loop, expected_bytes = asyncio.get_running_loop(), header.weights_bytes
    writing = loop.create_future()
    writing.set_result(None)
    unwritten: list[bytes] = []
    received_bytes = written_bytes = 0
    try:
        async for chunk in chunks:
            if not chunk:
                continue
            received_bytes += len(chunk)
            if received_bytes > expected_bytes:
                raise InvalidArgumentError(f"the upload has more than the {expected_bytes:,} bytes of its header")
            unwritten.append(chunk)
            if received_bytes >= min(written_bytes + _WRITE_BYTES, expected_bytes):
                on_progress()
                await writing
                writing = loop.run_in_executor(None, _write, file, unwritten)
                unwritten, written_bytes = [], received_bytes
        await writing
        if unwritten:
            await loop.run_in_executor(None, _write, file, unwritten)
    finally:
        writing.cancel()
    if header.size_is_exact and received_bytes < expected_bytes:
        raise InvalidArgumentError(
            f"the upload ended after {received_bytes:,} of the {expected_bytes:,} bytes of its header"
        )


def _write(file: IO[bytes], chunks: list[bytes]) -> None:
    try:
        file.writelines(chunks)
        file.flush()
    except OSError as error:
        raise _no_room(error) from None


def _no_room(error: OSError) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"the server cannot write to its temporary folder (TMPDIR): {error.strerror}")


def _install(engine: "Engine", header: UploadHeader, staged: IO[bytes]) -> Adapter:
    path = staged.name if isinstance(staged.name, str) else f"{_OPEN_FILES}/{staged.fileno()}"
    with staged:
        return engine.upload_adapter(
            AdapterFiles(header.config, Path(path), header.text),
            lora_task_id=header.lora_task_id,
            name=header.name,
            replace=header.replace,
            model=header.model,
        )


def _discard(staged: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, closing fails as the write did, but it still removes the file.
        staged.close()
