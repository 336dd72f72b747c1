"""Computes the frequencies of rotary position embeddings (RoPE).

The arithmetic is in torch's float32, exactly as in transformers, because a large position magnifies a difference in the
last bit.
"""

import math

import torch
from torch import Tensor

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import Fields, quoted
from lora_cache.models.spec import ModelSpec, RopeSpec

ORIGINAL_LENGTH = "original_max_position_embeddings"


def rope_fields(config: Fields) -> Fields:
    """Returns the config's `rope_parameters`, or builds them from the older `rope_scaling` and related fields."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    values = {
        "rope_type": section.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10_000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        ORIGINAL_LENGTH: config.get("max_position_embeddings"),
    } | section.values
    if config.get(ORIGINAL_LENGTH):
        values[ORIGINAL_LENGTH] = config.get(ORIGINAL_LENGTH)
    return Fields(values, section.what)


def max_positions(config: Fields) -> int:
    """Returns the longest sequence that the model takes.

    Model cards tell people to add YaRN to a config without raising its declared length, so YaRN's own length counts
    too.
    """
    declared, rope = config.count("max_position_embeddings"), rope_fields(config)
    if rope.get("rope_type") == "yarn":
        return max(declared, int(rope.count(ORIGINAL_LENGTH) * rope.number("factor", 1.0)))
    return declared


def rope_spec(config: Fields, head_size: int) -> RopeSpec:
    rope = rope_fields(config)
    size = int(head_size * rope.number("partial_rotary_factor", 1.0))
    if size % 2 or not 0 < size <= head_size:
        raise InvalidArgumentError(f"config.json: RoPE cannot turn {size} of a head's {head_size} values")
    periods = rope.number("rope_theta", above=1.0) ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    magnitude = 1.0
    match rope.get("rope_type"):
        case "default":
            frequencies = 1.0 / periods
        case "linear":
            frequencies = 1.0 / periods / rope.number("factor")
        case "llama3":
            frequencies = _llama3(rope, 1.0 / periods)
        case "yarn":
            factor = rope.number("factor", config.count("max_position_embeddings") / rope.count(ORIGINAL_LENGTH))
            frequencies, magnitude = _yarn(rope, periods, factor), _yarn_magnitude(rope, factor)
        # In other families, transformers keeps the KV from before the switch, so an answer depends on the cache.
        case "longrope" if config.get("model_type") == "phi3":
            return _longrope(rope, periods, config.count("max_position_embeddings"))
        case other:
            raise InvalidArgumentError(
                f"the RoPE type {quoted(other)} is not supported; default, linear, llama3 and yarn are, "
                "and longrope in phi3 models"
            )
    return RopeSpec(tuple(frequencies.tolist()), magnitude)


def switch_length(spec: ModelSpec) -> int | None:
    """Returns the longest sequence that takes the short frequencies, or None if the model does not have longrope."""
    ropes = (layer.rope for layer in spec.layers if layer.rope and layer.rope.long_frequencies)
    return next((rope.original_length for rope in ropes), None)


def _longrope(rope: Fields, periods: Tensor, declared_length: int) -> RopeSpec:
    """Slows each pair by a factor of its own. Short and long sequences have different factors, but one magnitude."""

    def frequencies(name: str) -> tuple[float, ...]:
        factors = rope.get(name)
        is_whole = isinstance(factors, list) and len(factors) == len(periods)
        if not is_whole or not all(type(each) in (int, float) and 1e-30 < each < 1e30 for each in factors):
            raise rope.wrong(name, f"a list of {len(periods)} numbers above 0, one for each pair that longrope turns")
        return tuple((1.0 / (torch.tensor(factors, dtype=torch.float32) * periods)).tolist())

    length = rope.count(ORIGINAL_LENGTH, least=2)
    factor = max(rope.number("factor", declared_length / length), 1.0)
    magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(length)))
    return RopeSpec(frequencies("short_factor"), magnitude, length, frequencies("long_factor"))


def _llama3(rope: Fields, frequencies: Tensor) -> Tensor:
    """Applies Llama 3's scaling.

    It slows the pairs that rotate few times within the original length, keeps those that rotate often, and blends the
    ones in between.
    """
    few = rope.number("low_freq_factor")
    often = rope.number("high_freq_factor", above=few)
    turns = rope.count(ORIGINAL_LENGTH) / (2 * math.pi / frequencies)
    kept = ((turns - few) / (often - few)).clamp(0, 1)
    return (1 - kept) * frequencies / rope.number("factor") + kept * frequencies


def _yarn(rope: Fields, periods: Tensor, factor: float) -> Tensor:
    """Applies YaRN's scaling, which is like Llama 3's except that the blend is linear in a pair's index."""
    pairs = len(periods)

    def index_with_turns(name: str, default: float) -> float:
        turns = rope.number(name) if rope.get(name) else default
        return (
            pairs * math.log(rope.count(ORIGINAL_LENGTH) / (turns * 2 * math.pi)) / math.log(rope.number("rope_theta"))
        )

    first, last = index_with_turns("beta_fast", 32), index_with_turns("beta_slow", 1)
    if rope.values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)
    frequencies: Tensor = 1.0 / (factor * periods) * (1 - kept) + 1.0 / periods * kept
    return frequencies


def _yarn_magnitude(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        derived = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    else:
        derived = 1 + growth
    return rope.number("attention_factor", derived)
