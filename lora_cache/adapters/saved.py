"""Works out what an adapter saves beside its LoRA: norms, biases, and rows of the embedding and of the head.

Each saved tensor is compared with the base model's, and only what differs is kept.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from lora_cache.adapters.config import CONFIG_FILE, MERGE_INSTEAD, PeftConfig
from lora_cache.adapters.layout import MAX_ADDED_TOKENS
from lora_cache.adapters.weights import floats
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.checkpoint import same_values
from lora_cache.models.families import name_in_spec
from lora_cache.models.json_file import quoted
from lora_cache.models.spec import ModelSpec, Module
from lora_cache.models.tensor_file import ComputedTensor, StoredTensor, bits, cast

SCORE, TOKEN_ROWS = "score.weight", "trainable_tokens_delta"
# PEFT's wrappers put these in a key. The first marks a trained copy, and the others the base model's own tensor.
_COPY, _ORIGINALS = "modules_to_save", {"base_layer", "original_module"}
# Trainers may load a model in 16 bits and then widen it, as prepare_model_for_kbit_training does.
_LOADED_AS = (None, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class OwnMatrix:
    """The adapter's embedding or head, as [tokens, hidden], and the tokens whose rows are not the base model's."""

    values: StoredTensor
    tokens: NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class SavedModules:
    vocab_size: int
    labels: int = 0
    matrices: Mapping[str, OwnMatrix] = field(default_factory=dict)  # The keys are the modules' paths.
    norms: Mapping[str, StoredTensor] = field(default_factory=dict)  # The keys end in .weight or .bias.
    bias_changes: Mapping[str, StoredTensor] = field(default_factory=dict)  # Each is the trained bias minus the base's.
    router_changes: Mapping[str, StoredTensor] = field(default_factory=dict)  # Each is a router's, in the same way.


def read_saved(
    config: PeftConfig, tensors: Mapping[str, StoredTensor], base: Mapping[str, StoredTensor], spec: ModelSpec
) -> SavedModules:
    """Reads the tensors that are not LoRA's. Each is applied, shown to be redundant, or named in an error."""
    listed = tuple(filter(None, (name_in_spec(spec, name) for name in config.modules_to_save)))
    copies, in_place = _copies_and_originals(listed, tensors)
    ends = (spec.embedding,) if SCORE in copies | in_place else (spec.embedding, spec.head)
    _require_listed(listed, copies, [each.path for each in (*ends, *spec.norms, *spec.layer_modules)])
    if spec.tied_head:
        _tie(config, copies, in_place, ends)
    saved = in_place | copies
    score = saved.pop(SCORE, None)
    wholes = {end.path: saved.pop(f"{end.path}.weight", None) for end in ends}
    vocab_size = _vocab_size(wholes, spec)
    trained_rows = _trained_rows(config, saved, ends, spec, vocab_size)
    matrices: dict[str, OwnMatrix] = {}
    for path, whole in wholes.items():
        rows, first = trained_rows.get(path), spec.embedding.path
        if spec.tied_head and first in matrices and whole is wholes[first] and rows is trained_rows.get(first):
            matrices[path] = matrices[first]
        elif whole or rows or vocab_size != spec.vocab_size:
            matrices[path] = _own_matrix(whole, rows or {}, _original(base, f"{path}.weight"), vocab_size)
    if score:
        matrices[spec.head.path] = _classifier(config, score, spec)

    norms, bias_changes, router_changes = {}, {}, {}
    for key, tensor in saved.items():
        path, _, kind = key.rpartition(".")
        if (original := base.get(key)) is None and any(path == mixture.path for mixture in spec.mixtures):
            raise InvalidArgumentError(f"{quoted(tensor.name)} holds experts that were trained whole; {MERGE_INSTEAD}")
        if original is None:
            raise InvalidArgumentError(
                f"{quoted(tensor.name)} is not a LoRA tensor, nor part of the base model; "
                "remove it if text generation does not need it"
            )
        _require_shape(tensor, original.shape)
        if _is_copy(tensor, original):
            continue
        if path in spec.norm_index:
            norms[key] = tensor
        elif kind == "bias" and path in spec.target_index:
            bias_changes[path] = _difference(tensor, original)
        elif kind == "weight" and any(path == mixture.router.path for mixture in spec.mixtures):
            router_changes[path] = _difference(tensor, original)
        else:
            raise InvalidArgumentError(
                f"{quoted(tensor.name)} differs from the base model's weights, and an adapter can replace only norms, "
                f"biases, routers, the token embedding and the head; {MERGE_INSTEAD}"
            )
    labels = score.shape[0] if score else 0
    return SavedModules(
        vocab_size=vocab_size,
        labels=labels,
        matrices=matrices,
        norms=norms,
        bias_changes=bias_changes,
        router_changes=router_changes,
    )


def _copies_and_originals(
    listed: tuple[str, ...], tensors: Mapping[str, StoredTensor]
) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """Separates the copies that `modules_to_save` made from the tensors that PEFT loads over the base model's own.

    A copy takes the place of its original. Both results are keyed by the base model's names.
    """
    copies: dict[str, StoredTensor] = {}
    originals: dict[str, StoredTensor] = {}
    for key, tensor in tensors.items():
        parts = key.split(".")
        name = ".".join(part for part in parts if part not in {_COPY, *_ORIGINALS, "token_adapter"})
        path, _, kind = name.rpartition(".")
        is_copied = path.endswith(listed) or f"{path}.{_COPY}.{kind}" in tensors
        earlier = (copies if is_copied and _ORIGINALS.isdisjoint(parts) else originals).setdefault(name, tensor)
        if earlier is not tensor and not same_values(tensor, earlier):
            raise InvalidArgumentError(
                f"{quoted(earlier.name)} and {quoted(tensor.name)} collide: they name the same tensor, so remove one"
            )
    return copies, originals


def _require_listed(listed: tuple[str, ...], copies: Mapping[str, StoredTensor], paths: list[str]) -> None:
    endings = tuple(f".{name}" for name in listed)
    for path in paths:
        if f".{path}".endswith(endings) and f"{path}.weight" not in copies:
            raise InvalidArgumentError(
                f"modules_to_save lists {path}, but the weights lack {path}.weight; "
                f"save the adapter again, or remove the name from {CONFIG_FILE} if that module was not trained"
            )


def _tie(
    config: PeftConfig, copies: dict[str, StoredTensor], originals: dict[str, StoredTensor], ends: tuple[Module, ...]
) -> None:
    """Gives both ends of a tied model the matrix that was saved for either. A copy of one end unties it."""
    keys = [f"{end.path}.weight" for end in ends]
    tied = originals
    if config.ensure_weight_tying and any(key in copies for key in keys):
        tied = originals | copies
    if not (found := [tied[key] for key in keys if key in tied]):
        return
    if len(found) == 2 and not (_is_copy(found[0], found[1]) or _is_copy(found[1], found[0])):
        names = [end.path.rpartition(".")[2] for end in ends]
        raise InvalidArgumentError(
            f"{quoted(found[0].name)} and {quoted(found[1].name)} differ, but the model ties them; to apply both, "
            f"list {' and '.join(names)} in modules_to_save and set ensure_weight_tying to false"
        )
    (originals if tied is originals else copies).update(dict.fromkeys(keys, found[0]))


def _vocab_size(wholes: Mapping[str, StoredTensor | None], spec: ModelSpec) -> int:
    """Returns the size of the adapter's vocabulary, which only the shapes of its saved matrices show."""
    first = next(filter(None, wholes.values()), None)
    size = first.shape[0] if first and first.shape else spec.vocab_size
    for path, whole in wholes.items():
        if whole:
            _require_shape(whole, (size, spec.hidden_size))
        elif size > spec.vocab_size:
            raise InvalidArgumentError(
                f"the vocabulary was resized to {size:,} tokens, but the weights lack {path}.weight, so the new "
                f"tokens' rows of it are lost; save again with {path.rpartition('.')[2]} in modules_to_save"
            )
    if size > spec.vocab_size + MAX_ADDED_TOKENS:
        raise InvalidArgumentError(
            f"the resized vocabulary adds {size - spec.vocab_size:,} tokens, and the limit is {MAX_ADDED_TOKENS:,}; "
            + MERGE_INSTEAD
        )
    return size


def _trained_rows(
    config: PeftConfig, saved: dict[str, StoredTensor], ends: tuple[Module, ...], spec: ModelSpec, vocab_size: int
) -> dict[str, dict[int, StoredTensor]]:
    """Takes the rows of `trainable_token_indices` out of `saved`, and returns them by module path and token."""
    rows: dict[str, dict[int, StoredTensor]] = {}
    tensors = [saved.pop(f"{end.path}.{TOKEN_ROWS}", None) for end in ends]
    for end, tensor in zip(ends, tensors, strict=True):
        tokens = config.trainable_tokens(end.path, is_embedding=end is spec.embedding)
        # A tied head follows the embedding, unless it has tokens of its own.
        if spec.tied_head and rows and tokens in ([], config.trainable_tokens(spec.embedding.path, is_embedding=True)):
            if tensor and tensors[0] and not same_values(tensor, tensors[0]):
                raise InvalidArgumentError(
                    f"{quoted(tensor.name)} differs from the embedding's rows, but the model ties them; "
                    "use the model that the adapter was trained on"
                )
            rows[end.path] = rows[spec.embedding.path]
            continue
        if tensor is None and not tokens:
            continue
        if tensor is None:
            raise InvalidArgumentError(f"trainable_token_indices is set, but the weights lack {end.path}.{TOKEN_ROWS}")
        if tensor.shape != (len(tokens), spec.hidden_size) or max(tokens) >= vocab_size:
            raise InvalidArgumentError(
                f"{quoted(tensor.name)} has shape {quoted(list(tensor.shape))} in a vocabulary of {vocab_size:,}, but "
                f"trainable_token_indices gives {quoted(tokens)}; use the config that was saved with it, and after a "
                "resize save with save_embedding_layers=True"
            )
        tensor.require_floats()
        rows[end.path] = {token: tensor.rows(index, 1) for index, token in enumerate(tokens)}
    return rows


def _own_matrix(
    whole: StoredTensor | None, trained_rows: Mapping[int, StoredTensor], original: StoredTensor, vocab_size: int
) -> OwnMatrix:
    differs = np.arange(vocab_size) >= original.shape[0]
    if whole:
        for first, block in whole.rows(0, min(vocab_size, original.shape[0])).blocks():
            differs[first : first + block.shape[0]] = _differing_rows(block, original.rows(first, block.shape[0]))
    values = source = whole or original.rows(0, vocab_size)
    if trained_rows:
        tokens = np.array(sorted(trained_rows), np.int64)
        differs[tokens] = True

        def compute(first: int, count: int) -> NDArray[np.float32]:
            rows = floats(source.rows(first, count))
            for token in tokens[tokens.searchsorted(first) : tokens.searchsorted(first + count)].tolist():
                rows[token - first] = floats(trained_rows[token])
            return rows

        values = ComputedTensor.of(trained_rows[tokens[0]].name, source.shape, compute)
    return OwnMatrix(values, np.flatnonzero(differs))


def _is_copy(tensor: StoredTensor, original: StoredTensor) -> bool:
    return any(same_values(tensor, original, loaded_as) for loaded_as in _LOADED_AS)


def _differing_rows(copy: StoredTensor, original: StoredTensor) -> NDArray[np.bool_]:
    values, base = copy.read(), original.read()
    differs = np.ones(len(values), np.bool_)
    for loaded_as in _LOADED_AS:
        if differs.any():
            differs &= (bits(values) != bits(cast(cast(base, loaded_as or base.dtype), values.dtype))).any(axis=1)
    return differs


def _classifier(config: PeftConfig, score: StoredTensor, spec: ModelSpec) -> OwnMatrix:
    """Returns a classifier's head, which takes the place of the model's with a row for each label."""
    if config.task_type not in (None, "SEQ_CLS"):
        raise InvalidArgumentError(
            f"{quoted(score.name)} is a classifier's head, but task_type is {quoted(config.task_type)}; "
            "set it to SEQ_CLS to classify whole texts, or remove the tensor to generate"
        )
    labels = score.shape[0] if score.shape else 1
    _require_shape(score, (labels, spec.hidden_size))
    if labels > (most := spec.vocab_size + MAX_ADDED_TOKENS):
        raise InvalidArgumentError(f"{quoted(score.name)} has {labels:,} labels; the limit for this model is {most:,}")
    return OwnMatrix(score, np.arange(labels))


def _difference(trained: StoredTensor, original: StoredTensor) -> StoredTensor:
    return ComputedTensor.whole(trained.name, trained.shape, lambda: floats(trained) - floats(original))


def _original(base: Mapping[str, StoredTensor], key: str) -> StoredTensor:
    if key not in base:
        raise InvalidArgumentError(f"the adapter's saved modules need the base weights {key}, which the model lacks")
    base[key].require_floats()
    return base[key]


def _require_shape(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    tensor.require_floats()
    if tensor.shape != shape:
        raise InvalidArgumentError(
            f"{quoted(tensor.name)} has shape {quoted(list(tensor.shape))}, not {list(shape)}: "
            "was the adapter trained on another model?"
        )
