"""The formats of quantised weights. Each has a small class, and all are held in memory as `Packing` describes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.families import spec_from_config
from lora_cache.models.formats import bitsandbytes
from lora_cache.models.formats.base import WeightFormat, with_format
from lora_cache.models.formats.compressed_tensors import CompressedTensors
from lora_cache.models.formats.fp8 import Fp8
from lora_cache.models.formats.gptq import Awq, Gptq
from lora_cache.models.formats.published import choice, refuse_set
from lora_cache.models.formats.rounding import Int4, Int8, Nf4
from lora_cache.models.formats.scale_file import ScaleFile
from lora_cache.models.json_file import Fields, quoted
from lora_cache.models.spec import ModelSpec

ROUNDINGS: dict[str, Callable[[int, ScaleFile | None], WeightFormat]] = {each.name: each for each in (Int8, Int4, Nf4)}
# The keys are the values of `quant_method`.
PUBLISHED: dict[str, Callable[[Fields], WeightFormat]] = {
    "bitsandbytes": bitsandbytes.from_config,
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
}


def read_config(values: dict[str, Any]) -> tuple[ModelSpec, WeightFormat | None]:
    """Takes a config.json, and returns the model's spec and the format in which its weights are saved, if any."""
    spec, config = spec_from_config(values), Fields(values, "config.json")
    refuse_set(config, "quantization")  # MLX writes this.
    # The first versions of compressed-tensors had a field of their own.
    settings = config.section("quantization_config" if config.get("quantization_config") else "compression_config")
    if not settings.values:
        return spec, None
    is_early_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = choice(settings, "quant_method", "bitsandbytes" if is_early_bitsandbytes else None, *PUBLISHED)
    origin = {name: config.get(name) for name in ("model_type", "transformers_version")}
    weight_format = PUBLISHED[method](Fields(settings.values | origin, settings.what))
    return with_format(spec, weight_format), weight_format


def rounding_for(quantize: str | None, threads: int = 1, scale_file: ScaleFile | None = None) -> WeightFormat | None:
    """Returns the format that the value of --quantize names."""
    if quantize is None:
        return None
    if (name := str(quantize).strip().lower()) not in ROUNDINGS:
        raise InvalidArgumentError(f"--quantize must be one of {', '.join(ROUNDINGS)}, not {quoted(quantize)}.")
    return ROUNDINGS[name](threads, scale_file)


def with_rounding(spec: ModelSpec, rounding: WeightFormat | None, model: str) -> ModelSpec:
    if rounding is None or spec.weight_format == rounding.name:
        return spec
    if spec.weight_format:
        raise InvalidArgumentError(
            f"{model} is already quantised, as {spec.weight_format}: leave out --quantize, "
            "or serve the model that it was made from."
        )
    return with_format(spec, rounding)


def with_precision(
    specs: Mapping[str, ModelSpec], quantize: str | None, activations: str, kernels: str
) -> dict[str, ModelSpec]:
    """Applies --quantize and --activations to each model's spec."""
    rounding, chosen = rounding_for(quantize), str(activations).strip().lower()
    if chosen not in ("auto", "exact", "int8"):
        raise InvalidArgumentError(f"--activations must be one of auto, exact, int8, not {quoted(activations)}.")
    specs = {name: with_rounding(spec, rounding, name) for name, spec in specs.items()}
    integers = {
        name: rounded
        for name, rounded in ((name, replace(spec, activations="int8")) for name, spec in specs.items())
        if any(each.packing and rounded.rounds_inputs(each.packing) for each in rounded.targets)
    }
    if chosen == "int8" and kernels != "cpu":
        raise InvalidArgumentError(f"--activations int8 needs the cpu kernels, and these are {kernels}: leave it out.")
    if chosen == "int8" and not integers:
        raise InvalidArgumentError(
            "--activations int8 needs weights that are integers: give --quantize int8 or int4, or leave it out."
        )
    if chosen == "int8" or (chosen == "auto" and rounding and kernels == "cpu"):
        specs |= integers
    return specs
