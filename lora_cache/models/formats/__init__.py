"""The formats of quantised weights. Each has a small class, and all are held in memory as `Packing` describes."""

from collections.abc import Mapping
from dataclasses import replace

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.formats.base import WeightFormat, with_format
from lora_cache.models.formats.rounding import Int4, Int8, Nf4
from lora_cache.models.json_file import quoted
from lora_cache.models.spec import ModelSpec, Packing

ROUNDINGS: dict[str, WeightFormat] = {each.name: each for each in (Int8(), Int4(), Nf4())}


def rounding_for(quantize: str | None) -> WeightFormat | None:
    """Returns the format that the value of --quantize names."""
    if quantize is None:
        return None
    if (name := str(quantize).strip().lower()) not in ROUNDINGS:
        raise InvalidArgumentError(f"--quantize must be one of {', '.join(ROUNDINGS)}, not {quoted(quantize)}.")
    return ROUNDINGS[name]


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
    integers = [name for name, spec in specs.items() if any(_is_integer(each.packing) for each in spec.targets)]
    if chosen == "int8" and kernels != "cpu":
        raise InvalidArgumentError(f"--activations int8 needs the cpu kernels, and these are {kernels}: leave it out.")
    if chosen == "int8" and not integers:
        raise InvalidArgumentError(
            "--activations int8 needs weights that are integers: give --quantize int8 or int4, or leave it out."
        )
    if chosen == "int8" or (chosen == "auto" and rounding and kernels == "cpu"):
        specs |= {name: replace(specs[name], activations="int8") for name in integers}
    return specs


def _is_integer(packing: Packing | None) -> bool:
    return packing is not None and packing.table not in ("nf4", "fp4", "e4m3")
