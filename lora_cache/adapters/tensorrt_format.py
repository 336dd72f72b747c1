"""Reads an adapter in TensorRT-LLM's format, which is two arrays.

`lora_config` has a row of (module id, layer, rank[, is_dora]) for each module. `lora_weights` has a matching row of
values, padded with zeros.
"""

from collections.abc import Iterator, Mapping

from lora_cache.adapters.config import MAX_RANK
from lora_cache.adapters.weights import ModuleWeights, floats
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.spec import LayerSpec, MlpSpec, ModelSpec, Stack
from lora_cache.models.tensor_file import StoredTensor


def read_tensorrt(tensors: Mapping[str, StoredTensor], spec: ModelSpec) -> list[ModuleWeights]:
    if tensors.keys() != {"lora_weights", "lora_config"}:
        raise InvalidArgumentError("a TensorRT-LLM adapter must hold lora_weights and lora_config, and nothing else")
    values, table = _matrix(tensors["lora_weights"]), _matrix(tensors["lora_config"])
    values.require_floats()
    if table.dtype not in ("I32", "I64") or table.shape[1] not in (3, 4):
        raise InvalidArgumentError(
            "lora_config must hold integer rows of module id, layer, rank and optionally is_dora"
        )
    if not table.shape[0] == values.shape[0] <= len(spec.targets):
        raise InvalidArgumentError(
            f"lora_config has {table.shape[0]} rows and lora_weights has {values.shape[0]}; "
            f"each needs one for each adapted module, of which the model has {len(spec.targets)}"
        )
    modules: dict[str, ModuleWeights] = {}
    for index, entry in enumerate(table.read().tolist()):
        for weights in _read_row(spec, values.rows(index, 1), f"row {index} of lora_config", *entry):
            if modules.setdefault(weights.module.path, weights) is not weights:
                raise InvalidArgumentError(f"row {index} of lora_config adapts {weights.module.path} a second time")
    return list(modules.values())


def _matrix(tensor: StoredTensor) -> StoredTensor:
    if len(tensor.shape) < 2 or tensor.shape[:-2] not in ((), (1,)) or 0 in tensor.shape:
        raise InvalidArgumentError(f"{tensor.name} must have shape [1, rows, columns], not {list(tensor.shape[:8])}")
    return StoredTensor(tensor.name, tensor.dtype, tensor.shape[-2:], tensor.descriptor, tensor.offset_bytes)


def _modules_by_id(layer: LayerSpec, gated: bool) -> dict[int, Stack]:
    """Maps TensorRT-LLM's module ids to a layer's modules.

    Id 5 is the gate and id 7 is the up projection, as NVIDIA's converter writes them. Its manual has them swapped.
    In a fused gate and up projection NVIDIA's engines put the up half first. That has id 18, and the converter gives it
    id 5 if the model itself has it fused.
    """
    by_id = {0: layer.qkv, 4: (layer.attention_out,)}
    up: Stack = ()
    if isinstance(layer.mlp, MlpSpec):
        up = layer.mlp.up
        by_id |= {6: (layer.mlp.down,), 5: up} | ({18: up[::-1]} if gated else {})
    for ids, stack in (((1, 2, 3), layer.qkv), ((5, 7), up)):
        if len(stack) == len(ids):
            by_id |= {module_id: (module,) for module_id, module in zip(ids, stack, strict=True)}
    return by_id


def _read_row(
    spec: ModelSpec, row: StoredTensor, what: str, module_id: int, layer: int, rank: int, is_dora: int = 0
) -> Iterator[ModuleWeights]:
    """Yields the modules of one row of `lora_weights`.

    A row holds A, then B already scaled, then DoRA's gain if any, then zeros. The modules of a fused id share one A.
    """
    if not 0 <= layer < len(spec.layers):
        raise InvalidArgumentError(f"{what} names layer {layer}, but the model has {len(spec.layers)} layers")
    by_id = _modules_by_id(spec.layers[layer], spec.gated)
    if module_id not in by_id:
        raise InvalidArgumentError(f"{what} has module id {module_id}, but this model's are {sorted(by_id)}")
    if not 1 <= rank <= MAX_RANK or is_dora not in (0, 1):
        raise InvalidArgumentError(f"{what} has rank {rank} (must be 1 to {MAX_RANK}) and is_dora {is_dora} (0 or 1)")
    stack = by_id[module_id]
    inputs, outputs = stack[0].inputs, sum(module.outputs for module in stack)
    next_b, next_gain = rank * inputs, rank * (inputs + outputs)
    used, width = next_gain + is_dora * outputs, row.shape[1]
    if used > width or any(floats(block).any() for _, block in row.part(used, width - used).blocks()):
        raise InvalidArgumentError(
            f"{what} needs {used} values and then only zeros, which its row of lora_weights ({width} wide) does not "
            "hold; was the adapter converted for another model?"
        )
    has_up_half_first = spec.gated and stack == spec.layers[layer].mlps[0].up and len(stack) == 1
    row_order = (*range(outputs // 2, outputs), *range(outputs // 2)) if has_up_half_first else None
    for module in stack:
        a, b = row.part(0, rank, inputs), row.part(next_b, module.outputs, rank)
        yield ModuleWeights(
            module=module,
            scale=1.0,
            a=a,
            b=b,
            gain=row.part(next_gain, module.outputs) if is_dora else None,
            row_order=row_order,
        )
        next_b, next_gain = next_b + module.outputs * rank, next_gain + module.outputs
