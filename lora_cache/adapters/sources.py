"""Finds and opens an adapter from any source. This runs in the client, and imports torch only if a source needs it."""

import glob
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from lora_cache.adapters.config import CONFIG_FILE, MAX_CONFIG_BYTES, parse_config
from lora_cache.adapters.files import AdapterFiles, tensor_files, tensorrt_files
from lora_cache.adapters.text_files import TEXT_FILES, read_text_files
from lora_cache.errors import InvalidArgumentError
from lora_cache.models import hub
from lora_cache.models.json_file import quoted, refuse_lfs_pointer

__all__ = ["AdapterFiles", "AdapterSource", "find_adapters", "open_source"]

SAFETENSORS_FILE, PICKLE_FILE = "adapter_model.safetensors", "adapter_model.bin"
TENSORRT_WEIGHTS, TENSORRT_TABLES = "lora_weights.npy", ("lora_config.npy", "lora_keys.npy")
# These files are in order of preference. The last three are torchtune's and MLX's, and are listed only so that the
# error can name their format.
WEIGHT_FILES = (
    SAFETENSORS_FILE,
    PICKLE_FILE,
    f"model.{TENSORRT_WEIGHTS}",
    "adapter_model.pt",
    "adapters.safetensors",
    "adapters.npz",
)
HUB_NAME = re.compile(r"(?:hf://)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<subfolder>(?:/[^/@]+)*)/?")
HUB_REVISION = re.compile(r"@(refs/pr/\d+|[^/@]+)")


class PeftModelLike(Protocol):
    peft_config: Any
    active_adapters: Any


# A source is a path, a hub name, a PeftModel, or a pair of a config (a dict or a LoraConfig) and tensors under PEFT's
# names.
AdapterSource: TypeAlias = str | os.PathLike[str] | PeftModelLike | tuple[Any, Mapping[str, Any]] | AdapterFiles


def open_source(source: AdapterSource) -> AbstractContextManager[AdapterFiles]:
    """Opens a source as a config and a safetensors file, which exists until the context ends."""
    if isinstance(source, AdapterFiles):
        return nullcontext(source)
    if isinstance(source, str | os.PathLike):
        try:
            return _open_path(_locate(source))
        except ModuleNotFoundError as error:  # An install for clients alone has no torch, numpy or hub client.
            raise InvalidArgumentError(
                f"reading {quoted(os.fspath(source))} needs another package: pip install {error.name}"
            ) from None
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot read {quoted(str(error.filename or source))}: {error.strerror}"
            ) from None
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping):
        return tensor_files(_config_bytes(source[0]), source[1])
    for model in (source, getattr(source, "module", None)):  # DistributedDataParallel keeps its model in `module`.
        if hasattr(model, "peft_config"):
            return _open_peft_model(model)
    raise InvalidArgumentError(
        f"an adapter is a path, a hub name, a PeftModel or a (config, tensors) pair, not a {type(source).__name__}"
    )


def find_adapters(folder: str | os.PathLike[str]) -> list[Path]:
    """Returns the adapters in a folder of adapters.

    For anything else it returns none, and the caller should try `open_source`.
    """
    path = Path(os.path.expanduser(folder))
    if not os.path.isdir(path) or _is_adapter(path):
        return []
    found = _adapters_in(path)
    # A folder that holds only a trainer's checkpoints is listed too, so that opening it reports them.
    runs = [each for each in path.glob("[!.]*") if each.is_dir() and each not in found and _adapters_in(each)]
    is_one_run = all(re.fullmatch(r"checkpoint-\d+", each.name) for each in found)
    return [] if is_one_run else found + sorted(runs)


def _is_adapter(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (CONFIG_FILE, *WEIGHT_FILES))


def _adapters_in(folder: Path) -> list[Path]:
    def in_counting_order(path: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)

    return sorted(filter(_is_adapter, folder.glob("[!.]*")), key=in_counting_order)


def _locate(source: str | os.PathLike[str]) -> Path:
    text = os.path.expanduser(source)
    if os.path.exists(text):
        return Path(text)
    name = HUB_NAME.fullmatch(HUB_REVISION.sub("", text, count=1)) if isinstance(source, str) else None
    # A mistyped path under a folder that exists is not sent to the hub.
    if name is None or os.path.isdir(text.partition("/")[0]) or ".." in text.split("/"):
        raise InvalidArgumentError(f"no such adapter folder or file: {quoted(text)}")
    subfolder, revision = Path(name["subfolder"].strip("/")), HUB_REVISION.search(text)
    for weights in (SAFETENSORS_FILE, PICKLE_FILE):
        patterns = [glob.escape((subfolder / file).as_posix()) for file in (CONFIG_FILE, weights, *TEXT_FILES)]
        folder = hub.download(name["repository"], patterns, revision[1] if revision else None) / subfolder
        if (folder / weights).exists():
            return folder
    raise InvalidArgumentError(f"the hub has no {SAFETENSORS_FILE} or {PICKLE_FILE} at {quoted(text)}")


def _open_path(path: Path) -> AbstractContextManager[AdapterFiles]:
    if path.is_dir():
        path = _weights_in(path)
    elif path.name == CONFIG_FILE:
        path = _weights_in(path.parent)
    elif not path.is_file():
        raise InvalidArgumentError(f"{quoted(str(path))} is neither a folder nor a regular file")
    if path.name.endswith((TENSORRT_WEIGHTS, *TENSORRT_TABLES)):
        return _open_tensorrt(path)
    if path.suffix in (".zip", ".tar", ".gz", ".tgz"):
        raise InvalidArgumentError(f"{quoted(str(path))} is an archive: unpack it, and give the adapter's folder")
    if not (path.parent / CONFIG_FILE).is_file():
        raise InvalidArgumentError(
            f"there is no {CONFIG_FILE} beside {quoted(str(path))}; the scale is unknown without it"
        )
    with (path.parent / CONFIG_FILE).open("rb") as file:
        config = file.read(MAX_CONFIG_BYTES + 1)
    parse_config(config)
    if path.suffix in (".bin", ".pt", ".pth"):
        return tensor_files(config, _unpickle(path), read_text_files(path.parent))
    return nullcontext(AdapterFiles(config, path, read_text_files(path.parent)))


def _weights_in(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    problem = f"{quoted(str(folder))} has no {SAFETENSORS_FILE} or {PICKLE_FILE}"
    if inside := _adapters_in(folder):
        problem += "; choose one of the adapters inside it: " + ", ".join(quoted(each.name) for each in inside[:100])
    elif (folder / "config.json").exists():
        problem += "; it holds a whole model, not an adapter"
    elif others := sorted(folder.glob("*.safetensors")):
        problem += "; give the path of the weights file: " + ", ".join(quoted(each.name) for each in others[:100])
    raise InvalidArgumentError(problem)


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        refuse_lfs_pointer(file.read(64), quoted(str(path)))


def _unpickle(path: Path) -> Mapping[str, Any]:
    _refuse_pointer(path)
    import torch

    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise any exception.
        raise InvalidArgumentError(
            f"{quoted(str(path))} is damaged or holds more than tensors ({type(error).__name__}); use safetensors"
        ) from None
    if not isinstance(tensors, Mapping):
        raise InvalidArgumentError(f"{quoted(str(path))} holds a {type(tensors).__name__}, not named tensors")
    return tensors


def _open_tensorrt(either: Path) -> AbstractContextManager[AdapterFiles]:
    import numpy as np

    prefix = either.name.rpartition("lora_")[0]
    tables = [either.with_name(prefix + name) for name in TENSORRT_TABLES]
    arrays = []
    for path in (either.with_name(prefix + TENSORRT_WEIGHTS), next(filter(Path.exists, tables), tables[0])):
        _refuse_pointer(path)
        try:
            arrays.append(np.lib.format.open_memmap(path, mode="r"))
        except Exception as error:  # The header is a Python literal, and its parser raises many kinds of error.
            raise InvalidArgumentError(f"{quoted(str(path))} is not a whole .npy array: {quoted(str(error))}") from None
    return tensorrt_files(*arrays)


def _open_peft_model(model: Any) -> AbstractContextManager[AdapterFiles]:
    import peft
    from peft.utils.save_and_load import get_peft_model_state_dict

    try:
        # A transformers model with adapters has a method where a PeftModel has a property.
        active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    except ValueError:
        raise InvalidArgumentError("the model has no adapter of its own: pass the PeftModel that wraps it") from None
    if len(active) != 1:
        raise InvalidArgumentError(f"the model has the active adapters {quoted(active)}; choose one with set_adapter")
    _refuse_rescaled(model, active[0])
    tensors = get_peft_model_state_dict(model, adapter_name=active[0], unwrap_compiled=True)
    config = model.peft_config[active[0]].to_dict()
    if config.get(
        "target_parameters"
    ):  # A loaded config keeps its version, but the installed PEFT lays out the tensors.
        config["peft_version"] = peft.__version__
    return tensor_files(_config_bytes(config), tensors)


def _refuse_rescaled(model: Any, adapter: str) -> None:
    """Refuses a model whose layers were rescaled in place, which neither its config nor its tensors would show."""
    from peft.tuners.lora import LoraLayer

    config = model.peft_config[adapter]
    for path, layer in model.named_modules():
        if config.peft_type == "LORA" and isinstance(layer, LoraLayer) and adapter in layer.scaling:
            configured = layer.lora_alpha[adapter] / layer.r[adapter] ** (0.5 if config.use_rslora else 1)
            if not math.isclose(scale := float(layer.scaling[adapter]), configured, rel_tol=1e-6):
                raise InvalidArgumentError(
                    f"{quoted(path)} was rescaled to {scale:g}, but its config gives {configured:g}; "
                    "undo that, or pass (config, tensors) with the lora_alpha that you want"
                )


def _config_bytes(config: Any) -> bytes:
    def as_json(value: Any) -> Any:
        # A hyperparameter sweep leaves numpy's numbers in a config, and PEFT keeps module names in sets.
        return value.tolist() if hasattr(value, "tolist") else sorted(value)

    values = config.to_dict() if hasattr(config, "to_dict") else config
    try:
        return json.dumps(dict(values), default=as_json).encode()
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"an adapter's config must be a LoraConfig or a dict of JSON values: {error}"
        ) from None
