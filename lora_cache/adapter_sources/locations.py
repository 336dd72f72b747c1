"""Turns each value of `--adapter-source` into a source. Nothing is listed or fetched yet."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from lora_cache.adapter_sources.bucket import BucketSource
from lora_cache.adapter_sources.folder import FolderSource
from lora_cache.adapter_sources.hub import HUB_PART, HubSource
from lora_cache.adapter_sources.interface import MARKS, Source
from lora_cache.errors import InvalidArgumentError

Location: TypeAlias = str | os.PathLike[str]
_BUCKET = re.compile(r"\w[\w.-]*", re.ASCII)
_TOP_NAMES = {"s3": _BUCKET, "gs": _BUCKET, "hf": HUB_PART}
_FORMS = "a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or hf://ORGANISATION"


def open_sources(locations: Location | Sequence[Location] | None) -> list[Source]:
    given = [locations] if isinstance(locations, str | os.PathLike) else locations or ()
    return [_open(location) for location in dict.fromkeys(os.fspath(each) for each in given)]


def check_url(location: str) -> tuple[str, str, str] | None:
    """Returns a URL's scheme, its bucket or organisation, and its prefix. It returns None for a folder."""
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return None
    top, _, prefix = rest.rstrip("/").partition("/")
    if "@" in top:  # The value is not repeated, because it may hold a key.
        raise InvalidArgumentError("--adapter-source takes no keys or revision in its URL: keys go in the environment")
    if scheme not in _TOP_NAMES or not _TOP_NAMES[scheme].fullmatch(top):
        raise InvalidArgumentError(f"--adapter-source takes {_FORMS}, not {location!r:.200}")
    if prefix and {"", ".", ".."}.intersection(prefix.split("/")):
        raise InvalidArgumentError(f"--adapter-source {location!r:.200} has an empty part, . or .. in its prefix")
    return scheme, top, prefix


def _open(location: str) -> Source:
    if url := check_url(location):
        scheme, top, prefix = url
        try:
            return HubSource(top, prefix) if scheme == "hf" else BucketSource(scheme, top, prefix)
        except Exception as error:  # obstore has errors of its own for each setting that it reads.
            raise InvalidArgumentError(f"--adapter-source {location}: {str(error).splitlines()[0]}") from None
    folder = Path(os.path.expanduser(location)).absolute()
    if not location or not os.path.isdir(folder):
        raise InvalidArgumentError(f"--adapter-source {location!r:.200} is not a folder: it takes {_FORMS}")
    if any(os.path.exists(folder / name) for name in MARKS):
        raise InvalidArgumentError(
            f"--adapter-source {location!r:.200} is one adapter: give the folder above it, or use --adapter NAME=FOLDER"
        )
    return FolderSource(folder)
