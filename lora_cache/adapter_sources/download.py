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
        if name not in files or (not files[name].size_bytes and name not in TEXT_FILES):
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
                raise incomplete(f"its {name} changed while it was being read")
        try:
            # The folder has no pickle for this to open. What it refuses is JSON or an array that does not parse.
            adapter = opened.enter_context(open_source(Path(folder)))
        except InvalidArgumentError as error:
            raise incomplete(str(error).replace(f"{folder}/", "")) from None
        if _is_cut_short(adapter.weights):
            raise incomplete(f"its {SAFETENSORS_FILE} is cut short or damaged")
        yield adapter


def _is_cut_short(weights: Path) -> bool:
    with weights.open("rb") as file:
        if (start := file.read(9))[8:] not in (b"", b"{") and any(start):
            return False  # It is another kind of file, which the adapter's checks will name.
    try:
        with safe_open(weights, "numpy", backend="pread"):
            return False
    except SafetensorError:
        return True
