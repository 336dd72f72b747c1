"""Decides which of several base models an adapter is for, when nobody has said."""

from collections.abc import Sequence
from pathlib import PurePath

from lora_cache.adapters.config import parse_config
from lora_cache.adapters.files import AdapterFiles
from lora_cache.errors import InvalidArgumentError


def base_model_of(files: AdapterFiles, names: Sequence[str]) -> str:
    """Returns the model that the adapter's config names.

    This never guesses from the shapes, because a model and its fine-tune would both accept the adapter.
    """
    base = str(parse_config(files.config).get("base_model_name_or_path") or "")
    if len(names) == 1 or base in names:
        return base if base in names else names[0]
    alike = [name for name in names if base and PurePath(name).name.lower() == PurePath(base).name.lower()]
    if len(alike) != 1:
        raise InvalidArgumentError(
            f"base_model_name_or_path in its config is {base!r:.200}, which does not tell which of the models it is "
            f"for. Set it to one of {', '.join(map(repr, names))}, or use `adapters upload --model`"
        )
    return alike[0]
