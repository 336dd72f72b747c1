"""Each family turns a config.json into a `ModelSpec`, with the defaults that transformers gives missing fields."""

from collections.abc import Callable, Iterable
from typing import Any

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.families import (
    gemma,
    gpt2,
    granite,
    internlm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo,
    phi3,
    qwen,
    smollm3,
    vision,
)
from lora_cache.models.json_file import Fields, quoted
from lora_cache.models.spec import ModelSpec

# This maps each `model_type` to its causal LM class, its config's defaults, and the function that reads its config.
FAMILIES: dict[str, tuple[str, dict[str, Any], Callable[[Fields], ModelSpec]]] = {
    "llama": ("LlamaForCausalLM", llama.DEFAULTS, llama.spec),
    "mistral": ("MistralForCausalLM", mistral.DEFAULTS, mistral.spec),
    "qwen2": ("Qwen2ForCausalLM", qwen.QWEN2_DEFAULTS, qwen.qwen2_spec),
    "qwen3": ("Qwen3ForCausalLM", qwen.QWEN3_DEFAULTS, qwen.qwen3_spec),
    "gemma2": ("Gemma2ForCausalLM", gemma.GEMMA2_DEFAULTS, gemma.gemma2_spec),
    "gemma3_text": ("Gemma3ForCausalLM", gemma.GEMMA3_DEFAULTS, gemma.gemma3_spec),
    "gemma3": ("Gemma3ForConditionalGeneration", {"tie_word_embeddings": True}, gemma.gemma3_with_vision_spec),
    "phi3": ("Phi3ForCausalLM", phi3.DEFAULTS, phi3.spec),
    "internlm2": ("InternLM2ForCausalLM", internlm2.DEFAULTS, internlm2.spec),
    "gpt2": ("GPT2LMHeadModel", gpt2.DEFAULTS, gpt2.spec),
    "smollm3": ("SmolLM3ForCausalLM", smollm3.DEFAULTS, smollm3.spec),
    "olmo2": ("Olmo2ForCausalLM", olmo.OLMO2_DEFAULTS, olmo.olmo2_spec),
    "olmo3": ("Olmo3ForCausalLM", olmo.OLMO3_DEFAULTS, olmo.olmo3_spec),
    "ministral3": ("Ministral3ForCausalLM", ministral3.DEFAULTS, ministral3.spec),
    "mistral3": ("Mistral3ForConditionalGeneration", {"tie_word_embeddings": True}, ministral3.with_vision_spec),
    "granite": ("GraniteForCausalLM", granite.DEFAULTS, granite.spec),
    "granitemoe": ("GraniteMoeForCausalLM", granite.MOE_DEFAULTS, granite.moe_spec),
    "mixtral": ("MixtralForCausalLM", mixtral.DEFAULTS, mixtral.spec),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen.QWEN3_MOE_DEFAULTS, qwen.qwen3_moe_spec),
}
# For these families, some parts of a saved name stand for other parts in the spec's.
_RENAMES = {"granitemoe": granite.MOE_RENAMES, "mixtral": mixtral.RENAMES}


def spec_from_config(values: dict[str, Any]) -> ModelSpec:
    """Returns the spec with plain weights. `formats.read_config` adds what the config says of quantisation."""
    config = Fields(values, "config.json")
    family, architectures = config.get("model_type"), config.get("architectures", [])
    if not isinstance(family, str) or family not in FAMILIES:
        raise InvalidArgumentError(
            f"the architecture {quoted(architectures)} with model_type {quoted(family)} is not supported; "
            f"the supported model types are {', '.join(FAMILIES)}"
        )
    architecture, defaults, build = FAMILIES[family]
    # Early Llama checkpoints spell it LLaMAForCausalLM.
    if architectures and architecture.lower() not in str(architectures).lower():
        raise InvalidArgumentError(f"the architecture {quoted(architectures)} is not supported; {architecture} is")
    return build(Fields(defaults | values, config.what))


def name_in_spec(spec: ModelSpec, saved_name: str) -> str | None:
    """Returns the spec's name for a saved module or tensor, or None if text never passes through it."""
    if spec.family in vision.FAMILIES:
        return vision.name_in_text_model(saved_name)
    return _renamed(saved_name, _RENAMES.get(spec.family, {}).items())


def saved_names(spec: ModelSpec, path: str) -> tuple[str, ...]:
    """Returns every name that a checkpoint may have for the spec's module."""
    if spec.family in vision.FAMILIES:
        return vision.names_with_vision(path)
    older = _renamed(path, ((new, old) for old, new in _RENAMES.get(spec.family, {}).items()))
    return (path,) if older == path else (path, older)


def _renamed(name: str, renames: Iterable[tuple[str, str]]) -> str:
    for old, new in renames:
        name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
    return name
