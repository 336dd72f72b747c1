"""Collects the tokenizer's files that a trainer saves beside an adapter. This runs in the client.

The vocabulary is nearly all of their size, and the server only needs to know whether it is the base model's. So it
travels as a hash.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import parse_object

TOKENIZER, TOKENIZER_CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
GENERATION_CONFIG, TEMPLATE_JSON = "generation_config.json", "chat_template.json"
STORED_SETTINGS = "text_settings.json"  # The store keeps this in place of all the others.
# These hold the vocabulary of a tokenizer that was saved without tokenizer.json.
VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
TEXT_FILES = (
    TOKENIZER,
    TOKENIZER_CONFIG,
    TEMPLATE,
    TEMPLATE_JSON,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    GENERATION_CONFIG,
    STORED_SETTINGS,
    *VOCABULARY_FILES,
)
MAX_TOKENIZER_BYTES, MAX_OTHER_BYTES = 64 << 20, 4 << 20
_HASH_PREFIX = b"sha256:"
_RECENT_TOKENIZERS = 4
_abridged_by_hash: dict[bytes, bytes] = {}


def max_bytes_of(name: str) -> int:
    return MAX_TOKENIZER_BYTES if name in (TOKENIZER, *VOCABULARY_FILES) else MAX_OTHER_BYTES


def read_text_files(folder: Path, check_path: Callable[[Path], Path] = Path) -> dict[str, bytes]:
    """Returns the folder's text files by name, abridged. Each path passes through `check_path` before it is opened."""
    files: dict[str, bytes] = {}
    for name in TEXT_FILES:
        if (folder / name).is_file() and not (name in VOCABULARY_FILES and TOKENIZER in files):
            with check_path(folder / name).open("rb") as file:
                files[name] = abridge(name, file.read(max_bytes_of(name) + 1))
    return files


def abridge(name: str, data: bytes) -> bytes:
    """Replaces the vocabulary in a text file with its hash. A file that is already abridged stays as it is."""
    if name not in TEXT_FILES:
        raise InvalidArgumentError(f"{name!r:.80} is not one of an adapter's text files: {', '.join(TEXT_FILES)}")
    if len(data) > max_bytes_of(name):
        raise InvalidArgumentError(f"the adapter's {name} has more than {max_bytes_of(name):,} bytes")
    if name == TOKENIZER:
        return abridge_tokenizer(data)
    if name not in VOCABULARY_FILES or data.startswith(_HASH_PREFIX):
        return data
    if name == "vocab.json":
        data = json.dumps(parse_object(data, f"the adapter's {name}"), sort_keys=True).encode()
    elif name == "merges.txt":
        data = b"\n".join(line for line in data.splitlines() if line and b"#version" not in line)
    return _HASH_PREFIX + hashlib.sha256(data).hexdigest().encode()


def abridge_tokenizer(data: bytes) -> bytes:
    # A folder of adapters usually holds the same tokenizer many times, and hashing is much faster than parsing.
    if (abridged := _abridged_by_hash.get(key := hashlib.sha256(data).digest())) is None:
        if len(_abridged_by_hash) >= _RECENT_TOKENIZERS:
            _abridged_by_hash.clear()
        abridged = _abridged_by_hash[key] = _abridge_tokenizer(data)
    return abridged


def _abridge_tokenizer(data: bytes) -> bytes:
    tokenizer = parse_object(data, f"the adapter's {TOKENIZER}")
    try:
        if not isinstance(model := tokenizer["model"], str):
            tokenizer["model"] = _hash_vocabulary(model)
    except (KeyError, TypeError, AttributeError):
        raise InvalidArgumentError(f"the adapter's {TOKENIZER} has no model with a vocabulary") from None
    if len(abridged := json.dumps(tokenizer).encode()) > MAX_OTHER_BYTES:
        raise InvalidArgumentError(
            f"the adapter's {TOKENIZER} has over {MAX_OTHER_BYTES:,} bytes beside its vocabulary"
        )
    return abridged


def _hash_vocabulary(model: dict[str, Any]) -> str:
    # Older releases of the tokenizers library write a merge as one string, and newer ones as a pair.
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", ())]
    return hashlib.sha256(json.dumps([model["vocab"], merges], sort_keys=True).encode()).hexdigest()
