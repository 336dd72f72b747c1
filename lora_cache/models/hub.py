"""Fetches files from the Hugging Face Hub. Its client is slow to import, so it is imported only when needed."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import quoted


def could_be_hub_name(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None


def cached_snapshot(repository: str) -> Path | None:
    """Returns the cache's folder for the repository's main branch, or None if it has not been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def is_known_to_lack(repository: str, name: str, commit: str) -> bool:
    """Whether the cache has recorded that this commit has no such file."""
    from huggingface_hub import try_to_load_from_cache

    return not isinstance(try_to_load_from_cache(repository, name, revision=commit), str | None)


def fetch_if_present(repository: str, name: str, commit: str) -> None:
    """Downloads one file if it can. If the commit has no such file, the cache records that."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    with contextlib.suppress(EntryNotFoundError, HfHubHTTPError):  # Without a network, this is the first kind.
        hf_hub_download(repository, name, revision=commit)


def download(repository: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Downloads the repository's files that match the patterns, and returns their folder.

    Without a network, it uses the cache.
    """
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        cause = " ".join(str(error).split())[:300]
        name = quoted(repository if revision is None else f"{repository}@{revision}")
        raise InvalidArgumentError(f"{name} is not on this machine, and the hub did not give it: {cause}") from None
