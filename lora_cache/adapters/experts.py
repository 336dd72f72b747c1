"""Reads LoRA that PEFT's `target_parameters` has put on all of a layer's experts at once.

PEFT saves one A and one B for a fused parameter. With E experts and rank r, expert e has rows e * r to (e + 1) * r of
A, and every E-th column of B from column e. A is [E * r, inputs] and B is [outputs, r * E].

Up to version 0.19.0, PEFT took the parameter's outputs for its inputs. In that *swapped* form A is [E * r, outputs], B
is [inputs, r * E], and an expert's change is the transpose of their product.
"""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_cache.adapters.config import CONFIG_FILE, PeftConfig
from lora_cache.adapters.weights import ModuleWeights, floats
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.experts import FUSED_DOWN, FUSED_UP, UP_NAMES
from lora_cache.models.json_file import quoted
from lora_cache.models.spec import MixtureSpec, ModelSpec, Stack
from lora_cache.models.tensor_file import ComputedTensor, StoredTensor

_A, _B = "lora_A.weight", "lora_B.weight"
_LAST_SWAPPED_PEFT, _FIRST_UNSWAPPED_PEFT = (0, 19, 0), (0, 19, 1)
_SWAPPED_BY_VERSION = (
    "the experts' square matrices are read with their inputs and outputs swapped, as PEFT saved them at this "
    "peft_version; if a release after 0.19.0 trained the adapter from an older config, set peft_version to that release"
)


class SavedLora(NamedTuple):
    """The LoRA tensors that were saved under one path."""

    path_as_trained: str
    parts: dict[str, StoredTensor]


class _Fused(NamedTuple):
    parameter: str  # This is its name in training, which rank_pattern and alpha_pattern are matched against.
    modules: Stack  # There is one for each expert.
    a: StoredTensor
    b: StoredTensor
    swapped: bool | None  # A square matrix does not show it.


def fused_paths(spec: ModelSpec) -> dict[str, MixtureSpec]:
    """Returns the paths under which such LoRA is saved.

    PEFT wraps the experts' module once for each parameter, and names no parameter. Granite once had a module for each.
    """
    endings = "", ".base_layer", f".{FUSED_UP}", f".{FUSED_DOWN}"
    return {mixture.path + ending: mixture for mixture in spec.mixtures for ending in endings}


def with_fused(
    modules: Mapping[str, ModuleWeights], saved: Mapping[str, SavedLora], spec: ModelSpec, config: PeftConfig
) -> tuple[dict[str, ModuleWeights], tuple[str, ...]]:
    """Returns `modules` with each expert's own weights, and any warning. The keys of `saved` are in `fused_paths`."""
    added, mixtures = dict(modules), fused_paths(spec)
    found = [_identify(path, lora, mixtures[path], config) for path, lora in saved.items()]
    swapped = bool(found) and _is_swapped(found, config)
    for weights in _by_expert(found, swapped, config):
        expert, _, name = weights.module.path.rpartition(".")
        for part in (name, *(UP_NAMES if name == FUSED_UP else ())):
            if other := added.get(f"{expert}.{part}"):
                raise InvalidArgumentError(
                    f"{quoted(other.a.name)} and {quoted(weights.a.name)} collide: both adapt {expert}.{part}, so "
                    "remove one"
                )
        added[weights.module.path] = weights
    return added, (_SWAPPED_BY_VERSION,) if swapped and not any(each.swapped for each in found) else ()


def _by_expert(found: list[_Fused], swapped: bool, config: PeftConfig) -> list[ModuleWeights]:
    @lru_cache(maxsize=2)  # The image is written a layer at a time.
    def matrices(index: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Returns A as [experts, rank, inputs] and B as [experts, outputs, rank]."""
        _, modules, a, b, _ = found[index]
        rows = floats(a).reshape(len(modules), -1, a.shape[1])
        columns = np.ascontiguousarray(floats(b).reshape(b.shape[0], -1, len(modules)).T)
        rows, columns = (columns, rows) if swapped else (rows, columns)
        return rows, columns.swapaxes(1, 2)

    def rows_of(index: int, side: int, expert: int, first: int, count: int) -> NDArray[np.float32]:
        return matrices(index)[side][expert, first : first + count]

    weights, scalings = [], config.scalings([each.parameter for each in found])
    for index, (fused, scaling) in enumerate(zip(found, scalings, strict=True)):
        if (rank := fused.a.shape[0] // len(fused.modules)) != scaling.rank:
            raise InvalidArgumentError(
                f"{quoted(fused.a.name)} has rank {rank} for each expert, but r and rank_pattern in {CONFIG_FILE} give "
                f"{scaling.rank} for {quoted(fused.parameter)}"
            )
        a_name, b_name = (fused.b.name, fused.a.name) if swapped else (fused.a.name, fused.b.name)
        for expert, module in enumerate(fused.modules):
            a = ComputedTensor.of(a_name, (rank, module.inputs), partial(rows_of, index, 0, expert))
            b = ComputedTensor.of(b_name, (module.outputs, rank), partial(rows_of, index, 1, expert))
            weights.append(ModuleWeights(module=module, scale=scaling.scale, a=a, b=b))
    return weights


def _identify(path: str, lora: SavedLora, mixture: MixtureSpec, config: PeftConfig) -> _Fused:
    """Finds the parameter from the shapes, which always differ between the two."""
    for part, tensor in lora.parts.items():
        if part not in (_A, _B):
            raise InvalidArgumentError(f"{quoted(tensor.name)} is unknown; fused experts take {_A} and {_B}")
        tensor.require_floats()
    if missing := {_A, _B} - lora.parts.keys():
        raise InvalidArgumentError(f"the weights lack {path}.{missing.pop()}")
    a, b, count = lora.parts[_A], lora.parts[_B], len(mixture.experts)
    if config.use_dora or config.lora_bias:
        raise InvalidArgumentError(
            f"{CONFIG_FILE} sets use_dora or lora_bias, which PEFT does not define for {quoted(a.name)}"
        )
    candidates = {
        FUSED_UP: tuple(each.fused_up for each in mixture.experts if each.fused_up),
        FUSED_DOWN: tuple(each.down for each in mixture.experts),
    }
    is_lora = len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] and a.shape[0] % count == 0
    for name, modules in candidates.items():
        sides = modules[0].inputs, modules[0].outputs
        if is_lora and (a.shape[1], b.shape[0]) in (sides, sides[::-1]):
            owner = lora.path_as_trained.removesuffix(".base_layer")
            parameter = f"{owner}.weight" if path.endswith(tuple(candidates)) else f"{owner}.{name}"
            return _Fused(parameter, modules, a, b, None if sides[0] == sides[1] else a.shape[1] != sides[0])
    raise InvalidArgumentError(
        f"{quoted(a.name)} has shape {quoted(list(a.shape))} and its B {quoted(list(b.shape))}, which fit neither "
        f"{FUSED_UP} nor {FUSED_DOWN} of the model's {count} experts: was the adapter trained on another model?"
    )


def _is_swapped(found: list[_Fused], config: PeftConfig) -> bool:
    """One version of PEFT wrote the whole file, so any matrix that is not square shows the form of all."""
    shown = {each.swapped: each.a.name for each in found if each.swapped is not None}
    if len(shown) == 2:
        raise InvalidArgumentError(
            f"{quoted(shown[True])} has its inputs and outputs swapped, as PEFT saved them up to 0.19.0, but "
            f"{quoted(shown[False])} does not; save the adapter again"
        )
    if shown:
        return True in shown
    version = config.peft_version
    # The change was made while the version was 0.19.1.dev0.
    if version is None or (version == _FIRST_UNSWAPPED_PEFT and not config.is_peft_release):
        raise InvalidArgumentError(
            f"{quoted(found[0].a.name)} adapts square matrices, and PEFT swapped their inputs and outputs up to "
            f"0.19.0. Set peft_version in {CONFIG_FILE} to the release that trained the adapter, such as "
            "0.17.1 or 0.19.1"
        )
    if version <= _LAST_SWAPPED_PEFT and config.is_from_peft_0_20:
        raise InvalidArgumentError(
            f"{quoted(found[0].a.name)} adapts square matrices, whose inputs and outputs PEFT swapped at the "
            f"peft_version in {CONFIG_FILE}, but a later release has saved that file. Set peft_version to the release "
            "that last trained the adapter, or if it is right remove velora_config"
        )
    return version <= _LAST_SWAPPED_PEFT
