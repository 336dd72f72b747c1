"""A base model's files, from a folder or the hub."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from torch import Tensor

from lora_cache.errors import InvalidArgumentError
from lora_cache.machine import usable_cores
from lora_cache.models import hub
from lora_cache.models.experts import with_separate_experts
from lora_cache.models.families import name_in_spec, saved_names
from lora_cache.models.formats import read_config, rounding_for, with_rounding
from lora_cache.models.formats.base import QuantisedTensor, quantised_tensors
from lora_cache.models.formats.packed import PackedMatrix
from lora_cache.models.formats.scale_file import ScaleFile
from lora_cache.models.json_file import Fields, quoted, read_object
from lora_cache.models.spec import Cut, ModelSpec, Module
from lora_cache.models.tensor_file import DTYPES, StoredTensor, bits, cast, open_tensors, scratch

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
# If the hub's cache has these files, no request goes to the network.
USUAL_FILES = (CONFIG, GENERATION_CONFIG, "tokenizer.json", "tokenizer_config.json")
OTHER_FILES = (
    "chat_template.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_SIGNS_OF_QUANTISATION = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "weight.absmax", "SCB")


def read_spec(model: str) -> ModelSpec:
    """Returns the spec of the model with this hub name or folder. It reads only config.json."""
    return read_config(read_object(_locate(model, (CONFIG,)) / CONFIG))[0]


def model_names(given: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[str]:
    """Returns the names by which requests refer to the given model or models."""
    names = [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    if not names:
        raise InvalidArgumentError("give at least one model")
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"the model {max(names, key=names.count)!r} is given twice")
    return names


# A ReadTensor returns the checkpoint's tensor of a given name and shape, on the CPU and in the serving dtype.
ReadTensor = Callable[[str, tuple[int, ...]], Tensor]


@dataclass(frozen=True)
class WeightReader:
    """Reads one tensor at a time, either whole or only the part that a shard holds. It is a `ReadTensor`.

    Each tensor is read into fresh memory, so the caller holds the only copy.
    """

    model: str
    spec: ModelSpec
    dtype: torch.dtype
    tensors: dict[str, StoredTensor]
    advance: Callable[[int], None]  # This is told how many values were read.

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        stored, index = self._find(name), self.spec.target_index.get(name.rpartition(".")[0])
        stored.require_floats()
        if cut := None if index is None else self.spec.targets[index].cut:
            sides = (cut.whole.outputs, cut.whole.inputs)[: len(shape)]
            shape = sides[::-1] if cut.whole.stored_transposed else sides
        if stored.shape != shape:
            raise InvalidArgumentError(
                f"{name} of {self.model} has shape {list(stored.shape)}, but config.json implies {list(shape)}"
            )
        values = _read_cut(stored, cut, self.dtype) if cut else _read_whole(stored, self.dtype)
        self.advance(values.numel())
        return values

    def packed(self, module: Module) -> PackedMatrix:
        """Reads the matrix of a module that has a packing, with its rows in the order in which they are served."""
        stored, cut = self._find(f"{module.path}.weight"), module.cut
        if not isinstance(stored, QuantisedTensor) or module.packing is None:
            raise InvalidArgumentError(
                f"{module.path} of {self.model} is not saved as {self.spec.weight_format}, as config.json says it is: "
                "add it to the modules that quantization_config leaves unquantised"
            )
        rows: NDArray[np.integer] | slice = slice(None)
        if module.path == self.spec.embedding.path:
            rows, inputs = np.array(cut.inputs) if cut else rows, range(module.outputs)
        elif cut:
            rows, inputs = _stored_rows(cut), cut.inputs
        else:
            rows, inputs = rows if module.row_order is None else np.array(module.row_order), range(module.inputs)
        self.advance(module.inputs * module.outputs)
        return stored.codes().packed(module.packing, rows, inputs)

    def _find(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            path, _, kind = name.rpartition(".")
            names = " or ".join(f"{each}.{kind}" for each in saved_names(self.spec, path))
            fused = ", and have no fused tensor for that layer's experts" if ".experts." in path else ""
            raise InvalidArgumentError(
                f"the weights of {self.model} lack {names}, which its config.json implies{fused}"
            )
        return self.tensors[name]


class Checkpoint:
    """A base model's files. The config and the tokenizer are fetched at once, and the weights on first use."""

    def __init__(self, model: str, quantize: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = _locate(self.name, USUAL_FILES, OTHER_FILES)
        self._from_hub = _local_folder(self.name) is None
        config = read_object(self.folder / CONFIG)
        rounding = rounding_for(quantize)
        self.quantize = rounding.name if rounding else None
        self._scale_file = ScaleFile()
        spec, self._saved_format = read_config(config)
        self.spec = with_rounding(spec, rounding, self.name)
        generation = self.folder / GENERATION_CONFIG
        generation_config = read_object(generation) if generation.exists() else {}
        self.eos_token_ids = eos_token_ids(generation_config, GENERATION_CONFIG) or eos_token_ids(config, CONFIG)

    @contextmanager
    def reader(
        self, dtype: torch.dtype, shard: ModelSpec | None = None, *, progress: bool = False
    ) -> Iterator[WeightReader]:
        """Gives a reader of the weights as they are served, or of the part of them that `shard` holds."""
        spec = shard or self.spec
        columns = ("Loading weights", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        screen = Console(stderr=True)  # The progress bar is drawn only on a terminal, since a log may have to be JSON.
        bar = Progress(*columns, console=screen, disable=not (progress and screen.is_terminal), redirect_stdout=False)
        with self.tensors() as tensors, bar:
            if spec.shard is None or spec.shard.rank == 0:
                self._check_tie(tensors)
            task = bar.add_task("", total=spec.weight_values)
            served = self.as_served(tensors, threads=max(1, usable_cores() // spec.devices), keep_scales=False)
            yield WeightReader(self.name, spec, dtype, served, partial(bar.advance, task))

    @contextmanager
    def tensors(self) -> Iterator[dict[str, StoredTensor]]:
        """Opens the weight files, and gives their tensors under the names that the spec uses.

        A matrix that is saved quantised is given as the plain weight that it stands for.
        """
        with ExitStack() as files:
            tensors: dict[str, StoredTensor] = {}
            for path in self.weight_files:
                shard = files.enter_context(open_tensors(path, str(path), len(self.spec.targets)))
                tensors |= {name: each for saved, each in shard.items() if (name := name_in_spec(self.spec, saved))}
            embedding, head = f"{self.spec.embedding.path}.weight", f"{self.spec.head.path}.weight"
            trunk, _, bare_embedding = embedding.partition(".")
            if bare_embedding in tensors:  # The model was saved without its head, as GPT-2 was.
                tensors = {name if name == head else f"{trunk}.{name}": each for name, each in tensors.items()}
            tensors = with_separate_experts(tensors, self.spec)
            if self._saved_format:
                tensors = tensors | dict(quantised_tensors(self.spec, self._saved_format, tensors))
            self._refuse_undescribed(tensors)
            if self.spec.tied_head and (shared := tensors.get(embedding) or tensors.get(head)):
                tensors = {embedding: shared, head: shared} | tensors
            yield tensors

    def as_served(
        self, tensors: dict[str, StoredTensor], threads: int = 1, *, keep_scales: bool = True
    ) -> dict[str, StoredTensor]:
        """Takes the result of `tensors`, and gives each matrix the values that --quantize rounds it to."""
        rounding = rounding_for(self.quantize, threads, self._scale_file if keep_scales else None)
        return tensors | dict(quantised_tensors(self.spec, rounding, tensors)) if rounding else tensors

    def _refuse_undescribed(self, tensors: dict[str, StoredTensor]) -> None:
        """Refuses a quantised matrix that no format has read. Without its scales, FP8 would pass for plain floats."""
        for module in self.spec.modules:
            signs = [sign for key in _SIGNS_OF_QUANTISATION if (sign := f"{module.path}.{key}") in tensors]
            if signs and not isinstance(tensors.get(f"{module.path}.weight"), QuantisedTensor):
                raise InvalidArgumentError(
                    f"{self.name} has the quantised weights {signs[0]}, which quantization_config in its config.json "
                    "does not describe: copy that field from the model as it was published, or serve the model that "
                    "it was made from"
                )

    def _check_tie(self, tensors: dict[str, StoredTensor]) -> None:
        embedding, head = (tensors.get(f"{module.path}.weight") for module in (self.spec.embedding, self.spec.head))
        if self.spec.tied_head and embedding and head and embedding is not head and not same_values(head, embedding):
            raise InvalidArgumentError(
                f"{self.name} ties its head to its embedding, yet their weights differ: "
                "set tie_word_embeddings to false in config.json"
            )

    @cached_property
    def weight_files(self) -> list[Path]:
        """The paths of the weight files, which are downloaded on first use."""
        if not (self.folder / SHARD_INDEX).exists():
            self._fetch([WEIGHTS], also=[SHARD_INDEX])
        if (self.folder / WEIGHTS).exists():
            return [self.folder / WEIGHTS]
        if not (self.folder / SHARD_INDEX).exists():
            raise InvalidArgumentError(
                f"{self.name} has neither {WEIGHTS} nor {SHARD_INDEX}. Pickled (pytorch_model.bin) and GGUF weights "
                "are not read: load the model in transformers and call save_pretrained"
            )
        index = Fields(read_object(self.folder / SHARD_INDEX), SHARD_INDEX)
        shards = sorted({str(name) for name in index.section("weight_map").values.values()})
        if not shards or any(Path(name).name != name for name in shards):
            raise index.wrong("weight_map", "a map from tensors to files in the model's folder")
        self._fetch(shards, also=[])
        return [self.folder / name for name in shards]

    def _fetch(self, names: list[str], also: list[str]) -> None:
        if self._from_hub and not all((self.folder / name).exists() for name in names):
            hub.download(self.name, names + also, revision=self.folder.name)  # A snapshot is named after its commit.


def _read_whole(stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    values = scratch(stored.shape, dtype)
    for first, block in stored.blocks():
        bits(values)[first : first + block.shape[0]] = bits(block.read(dtype))
    return values


def _stored_rows(cut: Cut) -> NDArray[np.integer]:
    """Returns the checkpoint's row for each of a cut's outputs."""
    outputs = np.concatenate(cut.outputs)
    return outputs if cut.whole.row_order is None else np.array(cut.whole.row_order)[outputs]


def _read_cut(stored: StoredTensor, cut: Cut, dtype: torch.dtype) -> Tensor:
    """Reads one device's part of a matrix or a bias. Blocks that hold none of that part are skipped."""
    inputs, outputs = np.array(cut.inputs), _stored_rows(cut)
    if len(stored.shape) == 1:
        return stored.read(dtype)[outputs] if cut.adds_biases else torch.zeros(len(outputs), dtype=dtype)
    rows, columns = (inputs, outputs) if cut.whole.stored_transposed else (outputs, inputs)
    values = scratch((len(rows), len(columns)), dtype)
    for first, block in stored.blocks():
        if (wanted := (first <= rows) & (rows < first + block.shape[0])).any():
            part = block.read_bits()[rows[wanted] - first].take(columns, axis=1)
            bits(values)[wanted] = bits(cast(torch.from_numpy(part).view(DTYPES[stored.dtype]), dtype))
    return values


def same_values(copy: StoredTensor, original: StoredTensor, loaded_as: torch.dtype | None = None) -> bool:
    """Says whether `copy` equals `original` after it is loaded as `loaded_as` and saved in the copy's dtype."""
    copy.require_floats()
    original.require_floats()
    if copy.shape != original.shape or not copy.shape:
        return False
    for first, block in copy.blocks():
        values = block.read()
        if not (bits(values) == bits(cast(original.rows(first, len(values)).read(loaded_as), values.dtype))).all():
            return False
    return True


def _local_folder(model: str) -> Path | None:
    path = os.path.expanduser(model)
    return Path(path) if os.path.isdir(path) else None


def _locate(model: str, needed: tuple[str, ...], optional: tuple[str, ...] = ()) -> Path:
    folder = _local_folder(model)
    if folder is None:
        if os.path.exists(model) or not hub.could_be_hub_name(os.fspath(model)):
            hint = ": give the folder that holds it" if os.path.isfile(model) else ""
            raise InvalidArgumentError(f"the model {quoted(os.fspath(model))} is neither a folder nor a hub name{hint}")
        folder = hub.cached_snapshot(model) or hub.download(model, (CONFIG,))
        commit = folder.name  # A snapshot is named after its commit.

        def is_missing(name: str) -> bool:
            return not (folder / name).exists() and not hub.is_known_to_lack(model, name, commit)

        if missing := [*filter(is_missing, needed)]:
            # The needed files are fetched last, because a later start that finds them assumes that it has everything.
            hub.download(model, optional, commit)
            for name in missing:
                hub.fetch_if_present(model, name, commit)
        config = folder / "tokenizer_config.json"
        if optional and is_missing(CHAT_TEMPLATE) and config.exists() and "chat_template" not in read_object(config):
            hub.fetch_if_present(model, CHAT_TEMPLATE, commit)  # Another program may have filled the cache.
    if not (folder / CONFIG).exists():
        hint = ": it is an adapter, so serve its base model" if (folder / "adapter_config.json").exists() else ""
        raise InvalidArgumentError(f"{model} has no {CONFIG}{hint}")
    return folder


def eos_token_ids(config: dict[str, object], what: str) -> frozenset[int]:
    fields = Fields(config, what)
    value = fields.get("eos_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(each) is int for each in ids):
        raise fields.wrong("eos_token_id", "a token id or a list of them")
    return frozenset(each for each in ids if each >= 0)  # Some configs write -1 to mean that there is none.
