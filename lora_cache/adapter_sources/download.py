"""Copies an adapter from its source to a temporary folder, and makes sure that the copy is whole."""

import contextlib
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from lora_cache.adapter_sources.interface import SERVED_WEIGHTS, TENSORRT_FILES, File, Origin
from lora_cache.adapters.config import CONFIG_FILE, MAX_CONFIG_BYTES
from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.sources import SAFETENSORS_FILE, WEIGHT_FILES, open_source
from lora_cache.adapters.text_files import TEXT_FILES, TOKENIZER, VOCABULARY_FILES, max_bytes_of
from lora_cache.errors import InvalidArgumentError, UnavailableError


class ChangedError(UnavailableError):
    """The files changed during their download. That says nothing against them, so it is worth trying again."""

    def __init__(self) -> None:
        super().__init__("its files keep changing: retry")


def incomplete(cause: str) -> UnavailableError:
    return UnavailableError(f"{cause}. If its folder is still being written, retry")


def files_to_fetch(files: Mapping[str, File], max_weights_bytes: int) -> dict[str, File]:
    """Returns the files that make up the adapter, or raises if some are missing or could never be served."""
    weights = next((name for name in SERVED_WEIGHTS if name in files), None)
    if weights == SAFETENSORS_FILE:
        needed = {weights: max_weights_bytes, CONFIG_FILE: MAX_CONFIG_BYTES}
        texts = (name for name in TEXT_FILES if not (name in VOCABULARY_FILES and TOKENIZER in files))
        needed |= {name: max_bytes_of(name) for name in texts if name in files}
    elif weights:
        table = next((name for name in TENSORRT_FILES[1:] if name in files), TENSORRT_FILES[1])
        needed = dict.fromkeys((weights, table), max_weights_bytes)
    elif other := next((name for name in WEIGHT_FILES if name in files), None):
        raise InvalidArgumentError(
            f"its weights are in {other}, and a server never unpickles or converts a file: save them as "
            f"{SAFETENSORS_FILE}, or use `adapters upload`"
        )
    else:
        raise incomplete(f"it has no {SAFETENSORS_FILE}")
    for name, most_bytes in needed.items():
        if name not in files or (not files[name].size_bytes and name not in VOCABULARY_FILES):
            raise incomplete(f"its {name} is missing or empty")
        if (size_bytes := files[name].size_bytes) > most_bytes:
            raise InvalidArgumentError(f"its {name} has {size_bytes:,} bytes; the most that can fit is {most_bytes:,}")
    return {name: files[name] for name in needed}


@contextlib.contextmanager
def downloaded(origin: Origin, files: Mapping[str, File], deadline: float) -> Iterator[AdapterFiles]:
    """Gives a copy of the files, which lasts until the context ends. `deadline` is by `time.monotonic`."""
    with tempfile.TemporaryDirectory(prefix="lora-cache-") as folder, contextlib.ExitStack() as opened:
        for name, file in files.items():
            for _ in origin.source.download(file, Path(folder, name)):
                if time.monotonic() > deadline:
                    raise TimeoutError
            if Path(folder, name).stat().st_size != file.size_bytes:
                raise ChangedError
            if _is_cut_short(Path(folder, name)):
                raise incomplete(f"its {name} is cut short or damaged")
        try:
            adapter = opened.enter_context(open_source(Path(folder)))  # The folder has no pickle for this to open.
        except InvalidArgumentError as error:
            cause = str(error).replace(f"{folder}/", "")
            raise InvalidArgumentError(cause) if SAFETENSORS_FILE in files else incomplete(cause) from None
        yield adapter


def _is_cut_short(path: Path) -> bool:
    """Whether a file lacks its end. One that is wrong in any other way is left to the adapter's checks to name."""
    if path.suffix == ".json":
        return not path.read_bytes().rstrip(b" \t\r\n\0").endswith(b"}")
    if path.suffix != ".safetensors":
        return False
    with path.open("rb") as file:
        if (start := file.read(9))[8:] not in (b"", b"{") and any(start):
            return False
    try:
        with safe_open(path, "numpy", backend="pread"):
            return False
    except SafetensorError:
        return True
