"""Gives a store's adapters to a quantised copy of their base model, which has a fingerprint of its own."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lora_cache.adapters.prepare import prepare_adapter
from lora_cache.adapters.shards import values_by_devices
from lora_cache.adapters.text import with_text
from lora_cache.adapters.weights import floats
from lora_cache.errors import InvalidArgumentError, LoraCacheError
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.formats.base import QuantisedTensor, stored
from lora_cache.models.tensor_file import StoredTensor
from lora_cache.models.text_settings import TextSettings
from lora_cache.store.fingerprint import model_fingerprint
from lora_cache.store.record import Record
from lora_cache.store.store import MARKER, Store, file_stem

# A copy's plain tensors differ from the original's by no more than rounding to bfloat16, and its quantised ones by no
# more than rounding to four bits with a scale for each row. Both are shares of the original's norm.
_PLAIN_ERROR, _QUANTISED_ERROR = 2**-8, 0.5

Pathlike = str | os.PathLike[str]


def carry_over_adapters(adapter_store: Pathlike, old_model: Pathlike, new_model: Pathlike) -> int:
    """Moves every adapter of one model to another copy of it, and returns how many moved. No server may have the store.

    Each adapter is checked against the new model first, and if any fails then none moves. Only records are rewritten.
    """
    if not (Path(adapter_store).expanduser() / MARKER).exists():
        raise InvalidArgumentError(f"{adapter_store} is not an adapter store: it has no {MARKER}")
    old, new = Checkpoint(os.fspath(old_model)), Checkpoint(os.fspath(new_model))
    is_rescaled = _compare(old, new)
    old_fingerprint, new_fingerprint = model_fingerprint(old), model_fingerprint(new)
    if old_fingerprint == new_fingerprint:
        raise InvalidArgumentError(f"{old.name} and {new.name} have the same weights, so they already share adapters")

    def carried(version: Record) -> Record:
        if version.model_fingerprint != old_fingerprint:
            return version
        dtype = new.spec.checkpoint_dtype
        try:
            with prepare_adapter(store.files(version), new, getattr(torch, dtype)) as prepared:
                found = with_text(prepared.description, TextSettings.from_json(version.text) if version.text else None)
        except (LoraCacheError, OSError) as error:
            raise InvalidArgumentError(
                f"nothing was carried over, because adapter {file_stem(version.key)} cannot be served on {new.name}: "
                f"{error}. Delete it, and run this again"
            ) from None
        values = values_by_devices(new.spec, found.layout)
        # DoRA's gains and saved modules are worked out against the model. Other adapters' digests do not depend on it.
        keeps_digests = not (found.layout.has_gains or found.saved_modules) and values[1] == version.values
        return replace(
            version,
            model=new.name,
            model_fingerprint=new_fingerprint,
            values=values[1],
            device_values={str(devices): count for devices, count in values.items()},
            digests=(version.digests if keeps_digests else {}) | {dtype: found.digest},
            has_dora=found.layout.has_gains,
        )

    store = Store(adapter_store)
    try:
        moved = [
            replace(carried(record), history=[carried(each).version_fields for each in record.earlier])
            for record in store.records.values()
            if any(each.model_fingerprint == old_fingerprint for each in (record, *record.earlier))
        ]
        for record in moved:
            store.rewrite(record)
    finally:
        store.close()
    if moved and is_rescaled:
        warnings.warn(
            f"The norms of {old.name} and {new.name} differ, as after AWQ or SmoothQuant, which rescale channels. An "
            "adapter that was trained on one answers differently on the other. Swap the two names to move them back.",
            stacklevel=2,
        )
    return len(moved)


def _compare(old: Checkpoint, new: Checkpoint) -> bool:
    """Refuses two models that are not copies of each other, and says whether one has rescaled its channels."""
    shapes = ([(each.path, each.inputs, each.outputs) for each in model.spec.targets] for model in (old, new))
    if next(shapes) != next(shapes):
        raise InvalidArgumentError(f"{new.name} is not a copy of {old.name}: their modules or shapes differ")
    with old.tensors() as ours, new.tensors() as theirs:

        def agree(path: str) -> bool:
            return _are_close(stored(ours, f"{path}.weight"), stored(theirs, f"{path}.weight"))

        if not agree(old.spec.embedding.path):
            raise InvalidArgumentError(f"{new.name} is not a copy of {old.name}: their token embeddings differ")
        return not all(agree(norm.path) for norm in old.spec.norms)


def _are_close(original: StoredTensor, copy: StoredTensor) -> bool:
    """Compares the first block of rows."""
    if original.shape != copy.shape:
        return False
    expected, found = (floats(next(each.blocks())[1]) for each in (original, copy))
    is_quantised = isinstance(original, QuantisedTensor) or isinstance(copy, QuantisedTensor)
    limit = (_QUANTISED_ERROR if is_quantised else _PLAIN_ERROR) * np.linalg.norm(expected)
    return bool(np.linalg.norm(found - expected) <= limit)
