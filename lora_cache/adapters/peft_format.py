"""Reads an adapter in PEFT's format. Each tensor is applied, shown to be redundant, or named in an error."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from lora_cache.adapters.config import CONFIG_FILE, MERGE_INSTEAD, MLX_REFUSAL, PeftConfig, Scaling
from lora_cache.adapters.experts import SavedLora, fused_paths, with_fused
from lora_cache.adapters.folding import fold
from lora_cache.adapters.saved import read_saved
from lora_cache.adapters.weights import AdapterWeights, ModuleWeights, floats
from lora_cache.errors import InvalidArgumentError
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.families import name_in_spec
from lora_cache.models.json_file import quoted
from lora_cache.models.spec import ModelSpec, Module
from lora_cache.models.tensor_file import StoredTensor

WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "module", "default"}
MAGNITUDE, BIAS = "lora_magnitude_vector", "lora_B.bias"
TRAINING_ONLY = re.compile(r"\.lora_velora_embed$|\.lora_monteclora_sampler\.")
ZERO_3_ADVICE = (
    "as DeepSpeed ZeRO-3 leaves it when the weights are not gathered before saving; gather them and save again"
)


@contextmanager
def read_peft(
    config: PeftConfig, tensors: Mapping[str, StoredTensor], checkpoint: Checkpoint
) -> Iterator[AdapterWeights]:
    """Gives the adapter's weights. The base model's files are opened only if it holds more than LoRA's tensors."""
    spec = checkpoint.spec
    parts: dict[str, SavedLora] = {}
    fused: dict[str, SavedLora] = {}
    saved_whole, mixtures = {}, fused_paths(spec)
    for key, (saved_key, tensor) in _by_clean_key(tensors, spec).items():
        path, found, part = key.partition(".lora_")
        if not found:
            saved_whole[key] = tensor
        elif path in mixtures or path in spec.module_paths:
            by_path, path_as_trained = fused if path in mixtures else parts, saved_key.partition(".lora_")[0]
            by_path.setdefault(path, SavedLora(path_as_trained, {})).parts[found[1:] + part] = tensor
        else:
            raise InvalidArgumentError(
                f"{quoted(tensor.name)} adapts {quoted(path)}, which is not a linear layer or the token embedding of "
                f"{checkpoint.name}; was the adapter trained on another model?"
            )
    if not parts and not fused:
        raise InvalidArgumentError("the weights hold no LoRA tensors; save the PeftModel with save_pretrained")
    with ExitStack() as files:
        base = files.enter_context(checkpoint.tensors()) if saved_whole else {}
        saved = read_saved(config, saved_whole, base, spec)
        if saved.labels and spec.head.path in parts:
            raise InvalidArgumentError(f"a classifier has no {spec.head.path}; remove the LoRA tensors that adapt it")
        # LoRA on the embedding or the head has the shape of the adapter's own vocabulary.
        trained = replace(
            spec,
            embedding=replace(spec.embedding, inputs=saved.vocab_size),
            head=replace(spec.head, outputs=saved.vocab_size),
        )
        targets = [trained.targets[spec.target_index[path]] for path in parts]
        names = [_name_as_trained(*each, config) for each in zip(targets, parts.values(), strict=True)]
        modules = {
            module.path: _module_weights(trained, module, parts[module.path].parts, scaling, config)
            for module, scaling in zip(targets, config.scalings(names), strict=True)
        }
        modules, warnings = with_fused(modules, fused, spec, config)
        if config.ensure_weight_tying and spec.tied_head and not saved.labels:
            _require_tied(modules.get(spec.embedding.path), modules.get(spec.head.path))
        yield replace(fold(modules, saved, checkpoint.as_served(base), spec), warnings=warnings)


def _by_clean_key(tensors: Mapping[str, StoredTensor], spec: ModelSpec) -> dict[str, tuple[str, StoredTensor]]:
    """Maps the spec's name for each tensor to its saved name and the tensor.

    The saved name is stripped of the wrappers that trainers leave in it.
    """
    if not tensors:
        raise InvalidArgumentError(f"the weights file holds no tensors, {ZERO_3_ADVICE}")
    clean: dict[str, tuple[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        if name.endswith((".lora_a", ".lora_b")):
            raise InvalidArgumentError(f"{quoted(name)}: {MLX_REFUSAL}")
        if name.endswith((".lora_a.weight", ".lora_b.weight")):
            raise InvalidArgumentError(
                f"{quoted(name)}: this is a native torchtune adapter, whose rows are in another order, so renaming its "
                "keys gives wrong output; upload the adapter_model file in PEFT's format that torchtune also saves"
            )
        if TRAINING_ONLY.search(name):
            continue
        if 0 in tensor.shape:
            raise InvalidArgumentError(f"{quoted(name)} is empty (shape {list(tensor.shape)}), {ZERO_3_ADVICE}")
        saved = ".".join(part for part in name.split(".") if part not in WRAPPERS).removeprefix("base_model.model.")
        key = name_in_spec(spec, saved.replace(f"{MAGNITUDE}.weight", MAGNITUDE))
        if key is None:
            continue
        if key in clean:
            raise InvalidArgumentError(
                f"{quoted(clean[key][1].name)} and {quoted(name)} collide: they name the same tensor, so remove one"
            )
        clean[key] = saved, tensor
    return clean


def _name_as_trained(module: Module, lora: SavedLora, config: PeftConfig) -> str:
    """Returns the name that PEFT matches against `rank_pattern` and `alpha_pattern`."""
    if not config.targets_parameter(parameter := f"{lora.path_as_trained}.weight"):
        return lora.path_as_trained
    if module.stored_transposed:
        raise InvalidArgumentError(
            f"target_parameters lists {quoted(parameter)}, whose inputs and outputs PEFT swaps; {MERGE_INSTEAD}"
        )
    return parameter


def _module_weights(
    spec: ModelSpec, module: Module, parts: dict[str, StoredTensor], scaling: Scaling, config: PeftConfig
) -> ModuleWeights:
    a, b = ("lora_embedding_A", "lora_embedding_B") if module is spec.embedding else ("lora_A.weight", "lora_B.weight")
    expected: dict[str, tuple[int, ...]] = {a: (scaling.rank, module.inputs), b: (module.outputs, scaling.rank)}
    if config.use_dora:
        expected[MAGNITUDE] = (module.outputs,)
    if config.lora_bias and module is not spec.embedding:
        expected[BIAS] = (module.outputs,)
    switches = {MAGNITUDE: "use_dora", BIAS: "lora_bias"}
    for part, tensor in parts.items():
        if part in switches and part not in expected:
            raise InvalidArgumentError(
                f"{quoted(tensor.name)} needs {switches[part]}, which {CONFIG_FILE} does not set"
            )
        if part not in expected:
            raise InvalidArgumentError(f"{quoted(tensor.name)} is unknown; {module.path} takes {', '.join(expected)}")
        tensor.require_floats()
        if tensor.shape != expected[part]:
            raise InvalidArgumentError(
                f"{quoted(tensor.name)} has shape {quoted(list(tensor.shape))}, not {list(expected[part])}: "
                + _why_shape_differs(spec, module, tensor, scaling.rank, rank_axis={a: 0, b: 1}.get(part))
            )
    for part in expected:
        if part not in parts:
            reason = f", which {switches[part]} needs" if part in switches else ""
            raise InvalidArgumentError(f"the weights lack {module.path}.{part}{reason}")
    return ModuleWeights(
        module=module,
        scale=scaling.scale,
        a=parts[a],
        b=parts[b],
        bias=parts.get(BIAS),
        magnitude=parts.get(MAGNITUDE),
        row_order=module.row_order,
    )


def _why_shape_differs(spec: ModelSpec, module: Module, tensor: StoredTensor, rank: int, rank_axis: int | None) -> str:
    if rank_axis is not None and len(tensor.shape) == 2:
        if tensor.shape[rank_axis] != rank:
            return f"its rank is {tensor.shape[rank_axis]}, but r and rank_pattern in {CONFIG_FILE} give {rank}"
        if module is (spec.embedding, spec.head)[rank_axis]:
            return "for a resized vocabulary, save the adapter with save_embedding_layers=True"
    return "was the adapter trained on another model?"


def _require_tied(embedding: ModuleWeights | None, head: ModuleWeights | None) -> None:
    """Refuses tied adapters of the embedding and the head that differ.

    PEFT loads both into the same memory, so one would overwrite the other.
    """
    if embedding is None and head is None:
        return
    if embedding and head:
        pairs = ((embedding.a, head.b), (embedding.b, head.a))
        if all(np.array_equal(floats(one), floats(other).T) for one, other in pairs):
            return
    raise InvalidArgumentError(
        "ensure_weight_tying is set, but the adapters of the embedding and the head are not each other's transpose; "
        "set it to false to apply them as they are saved"
    )
