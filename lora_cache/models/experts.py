"""The experts of a mixture, which are always served as separate modules, however a checkpoint stores them."""

from collections.abc import Mapping
from itertools import accumulate

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.spec import MixtureSpec, MlpSpec, ModelSpec, Module
from lora_cache.models.tensor_file import StoredTensor

# In the fused layout these two tensors hold all of a layer's experts, as [experts, outputs, inputs].
FUSED_UP, FUSED_DOWN = "gate_up_proj", "down_proj"
UP_NAMES = "gate_proj", "up_proj"


def mixture_spec(
    router: str, path: str, hidden: int, width: int, *, count: int, active: int, renormalised: bool
) -> MixtureSpec:
    """`router` is the router's path, and `path` that of the experts."""

    def expert(index: int) -> MlpSpec:
        def module(name: str, inputs: int, outputs: int) -> Module:
            return Module(f"{path}.{index}.{name}", inputs, outputs, mixture_part="expert")

        up = tuple(module(name, hidden, width) for name in UP_NAMES)
        return MlpSpec(up, module(FUSED_DOWN, width, hidden), module(FUSED_UP, hidden, 2 * width))

    return MixtureSpec(
        router=Module(router, hidden, count, mixture_part="router"),
        path=path,
        experts=tuple(map(expert, range(count))),
        active=active,
        renormalised=renormalised,
    )


def with_separate_experts(tensors: Mapping[str, StoredTensor], spec: ModelSpec) -> dict[str, StoredTensor]:
    """Adds a tensor for each matrix of each expert that the checkpoint holds in the fused layout."""
    _refuse_unknown(tensors, spec)
    separate = dict(tensors)
    for mixture in spec.mixtures:
        experts = mixture.experts
        ups, downs = [module for each in experts for module in each.up], [each.down for each in experts]
        for name, modules in ((f"{mixture.path}.{FUSED_UP}", ups), (f"{mixture.path}.{FUSED_DOWN}", downs)):
            if (fused := tensors.get(name)) is None:
                continue
            _require_plain(fused, name, tensors)
            outputs, inputs = modules[0].outputs, modules[0].inputs
            if fused.shape != (shape := (len(experts), len(modules) // len(experts) * outputs, inputs)):
                raise InvalidArgumentError(
                    f"{fused.name} has shape {list(fused.shape)}, but config.json implies {list(shape)}"
                )
            for index, module in enumerate(modules):
                if own := tensors.get(f"{module.path}.weight"):
                    raise InvalidArgumentError(f"{fused.name} and {own.name} hold the same expert, so remove one")
                separate[f"{module.path}.weight"] = fused.part(index * outputs * inputs, outputs, inputs)
    return separate


def _refuse_unknown(tensors: Mapping[str, StoredTensor], spec: ModelSpec) -> None:
    """Refuses a tensor in a mixture's block that belongs to none of its modules, such as one of a shared expert."""
    blocks = {mixture.path.rpartition(".")[0] for mixture in spec.mixtures}
    fused = tuple(f"{mixture.path}.{name}" for mixture in spec.mixtures for name in (FUSED_UP, FUSED_DOWN))
    for name, tensor in tensors.items() if blocks else ():
        owners = set(accumulate(name.split("."), "{}.{}".format))
        if owners & blocks and owners.isdisjoint(spec.module_paths) and not name.startswith(fused):
            raise InvalidArgumentError(
                f"the weights have {tensor.name}, which the {spec.family} model in config.json does not: "
                "check its model_type and its number of experts"
            )


def _require_plain(fused: StoredTensor, name: str, tensors: Mapping[str, StoredTensor]) -> None:
    if any(f"{name}{ending}" in tensors for ending in ("_scale", "_scale_inv", ".absmax")) or "F8" in fused.dtype:
        raise InvalidArgumentError(
            f"{fused.name} holds all of a layer's experts quantised together, which is not supported: serve a copy "
            "that has tensors for each expert, or the model that it was made from with --quantize"
        )
    fused.require_floats()
