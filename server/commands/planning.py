"""The answers of `lora-cache plan`: what fits in a budget, and the budget for a load."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich.table import Column, Table

from lora_cache.adapters.layout import LoraShape, lay_out
from lora_cache.errors import InvalidArgumentError
from lora_cache.memory_plan import MemoryPlan, ModelMemory
from lora_cache.models.spec import ModelSpec
from lora_cache.settings import Size
from lora_cache.step.limits import BLOCK_TOKENS
from lora_cache.units import format_bytes, parse_size

_LARGEST_TIER_BYTES = 2**62

_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")


@dataclass(frozen=True)
class SizedModel:
    """A model, and the size of the adapters that the plan assumes for it."""

    model: ModelMemory
    adapter_bytes: int
    adapter_label: str


@dataclass(frozen=True, kw_only=True)
class NeededBudgets:
    """The smallest budgets that hold these adapters and run these sequences at once, for every model."""

    adapters: int
    sequences: int
    tokens: int
    adapter_bytes: int
    kv_bytes: int
    host_cache_bytes: int
    device_cache_bytes: int  # This holds every adapter on the device.
    device_memory_bytes: int
    min_device_cache_bytes: int  # This holds only one adapter for each sequence on the device.


def shapes_of_targets(specs: Sequence[ModelSpec], rank: int, targets: str) -> list[dict[str, LoraShape]]:
    """Returns the shapes of an adapter for each model.

    Names select modules as in PEFT's `target_modules`, and each name must match in at least one model.
    """

    def matches(spec: ModelSpec, name: str) -> list[str]:
        if name == "all-linear":
            return [module.path for module in spec.layer_modules]
        ending = f".{name.removesuffix('.weight')}"
        # A fused parameter's name has no expert's number in it.
        return [path for path in spec.target_index if f".{_EXPERT_NUMBER.sub('', path)}".endswith(ending)]

    def unmatched(spec: ModelSpec, name: str) -> InvalidArgumentError:
        known = ", ".join(dict.fromkeys(module.path.rpartition(".")[2] for module in spec.targets))
        which = "this" if len(specs) == 1 else f"the {spec.family}"
        return InvalidArgumentError(f"--targets: {which} model has no {name!r}. Write all-linear, or some of {known}.")

    names = list(map(str.strip, targets.strip(", ").split(",")))
    for name in names:
        if not any(matches(spec, name) for spec in specs):
            raise unmatched(specs[0], name)
    found = [{path: LoraShape(rank, scale=1.0) for name in names for path in matches(spec, name)} for spec in specs]
    if not all(found):
        raise unmatched(specs[found.index({})], names[0])
    return [_as_peft_fuses(spec, shapes) for spec, shapes in zip(specs, found, strict=True)]


def _as_peft_fuses(spec: ModelSpec, shapes: dict[str, LoraShape]) -> dict[str, LoraShape]:
    """PEFT turns the gate and the up projection of an expert into one LoRA, of twice the rank."""
    for expert in (expert for mixture in spec.mixtures for expert in mixture.experts):
        if expert.fused_up and all(module.path in shapes for module in expert.up):
            shapes[expert.fused_up.path] = LoraShape(sum(shapes.pop(each.path).rank for each in expert.up), scale=1.0)
    return shapes


def adapter_size_bytes(model: ModelMemory, shapes: dict[str, LoraShape]) -> int:
    return sum(lay_out(model.spec, shapes).piece_values) * model.dtype.itemsize


def adapter_warnings(plan: MemoryPlan, sized: SizedModel) -> list[str]:
    found = []
    if (most := plan.host_cache_bytes // sized.adapter_bytes) < plan.device_cache_bytes // sized.adapter_bytes:
        found.append(f"An adapter on the device is in the host tier too, so --host-cache limits both to {most:,}.")
    if (least_bytes := sized.adapter_bytes + sized.model.kv_bytes(1)) > plan.device_cache_bytes:
        flag, value = plan.flag_for(least_bytes)
        found.append(f"The server would refuse this adapter: with one KV block, it needs {flag} {value}.")
    return found


def needed_for(
    plan: MemoryPlan, watermark: Size, sized: Sequence[SizedModel], *, adapters: int, sequences: int, tokens: int
) -> NeededBudgets:
    adapter_bytes = sum(each.adapter_bytes for each in sized)  # This counts one adapter for each model.
    kv_bytes = sequences * sum(model.kv_bytes(tokens) for model in plan.models)
    token_bytes = max(model.kv_bytes_per_token for model in plan.models)

    def usable_bytes(tier_bytes: int) -> int:
        return tier_bytes - parse_size(watermark, token_bytes=token_bytes, whole_bytes=lambda: tier_bytes)

    def tier_holding(resident_adapters: int) -> int:
        held_bytes = resident_adapters * adapter_bytes + kv_bytes
        if sequences * len(sized) <= 1:  # A request that runs alone may use the watermark's reserve.
            # A server refuses an adapter that leaves no room for a block.
            beside_a_block = (min(resident_adapters, 1) * each.adapter_bytes + each.model.kv_bytes(1) for each in sized)
            return max(held_bytes, *beside_a_block)
        if usable_bytes(_LARGEST_TIER_BYTES) < held_bytes:
            raise InvalidArgumentError(f"No device tier holds that much beside a watermark of {watermark}.")
        return bisect_left(range(_LARGEST_TIER_BYTES), held_bytes, key=usable_bytes)

    return NeededBudgets(
        adapters=adapters,
        sequences=sequences,
        tokens=tokens,
        adapter_bytes=adapters * adapter_bytes,
        kv_bytes=kv_bytes,
        host_cache_bytes=adapters * adapter_bytes,
        device_cache_bytes=tier_holding(adapters),
        device_memory_bytes=plan.weight_bytes + plan.workspace_bytes + tier_holding(adapters),
        min_device_cache_bytes=tier_holding(min(adapters, max(1, sequences))),
    )


def figures(plan: MemoryPlan, sized: Sequence[SizedModel]) -> dict[str, Any]:
    """Returns the server's figures together with its first model's. Each model's figures are also under `models`."""
    models = [
        {
            "model": each.model.name,
            "dtype": each.model.dtype_name,
            "weight_format": each.model.spec.weight_format,
            "activations": each.model.spec.activations,
            "kv_dtype": each.model.kv_dtype_name,
            "weight_bytes": each.model.weight_bytes,
            "workspace_bytes": each.model.workspace_bytes,
            "kv_bytes_per_token": each.model.kv_bytes_per_token,
            "device_kv_token_capacity": each.model.tokens_in(plan.device_cache_bytes),
            **asdict(each.model.limits),
            "adapter_bytes": each.adapter_bytes,
            "host_adapter_capacity": plan.host_cache_bytes // each.adapter_bytes,
            "device_adapter_capacity": plan.device_cache_bytes // each.adapter_bytes,
        }
        for each in sized
    ]
    return models[0] | {
        "device": str(plan.device),
        "tensor_parallel": plan.tensor_parallel,
        "kernels": plan.kernels,
        "weight_bytes": plan.weight_bytes,
        "workspace_bytes": plan.workspace_bytes,
        "device_cache_bytes": plan.device_cache_bytes,
        "device_memory_bytes": plan.device_memory_bytes,
        "watermark_bytes": plan.watermark_bytes,
        "host_cache_bytes": plan.host_cache_bytes,
        "kv_block_tokens": BLOCK_TOKENS,
        "models": models,
    }


def plan_table(plan: MemoryPlan, only: SizedModel | None) -> Table:
    """Returns the table of the server's budgets. With several models, each one's `model_table` shows what fits."""
    in_device, in_host = _what_fits(plan, only) if only else ("shared", "shared")
    return _table(
        ("Weights", plan.weight_bytes, only.model.quantisation if only else ""),
        ("Workspace", plan.workspace_bytes, f"steps of {plan.models[0].limits.max_batch_tokens:,} tokens"),
        ("Device tier", plan.device_cache_bytes, in_device),
        ("  watermark", plan.watermark_bytes, ""),
        ("Device total", plan.device_memory_bytes, ""),
        ("Host tier", plan.host_cache_bytes, in_host),
        *(_unit_rows(only) if only else ()),
    )


def model_table(plan: MemoryPlan, sized: SizedModel) -> Table:
    in_device, in_host = _what_fits(plan, sized)
    return _table(
        ("Weights", sized.model.weight_bytes, sized.model.quantisation),
        ("Workspace", sized.model.workspace_bytes, ""),
        ("Device tier, if alone", plan.device_cache_bytes, in_device),
        ("Host tier, if alone", plan.host_cache_bytes, in_host),
        *_unit_rows(sized),
    )


def _what_fits(plan: MemoryPlan, sized: SizedModel) -> tuple[str, str]:
    in_device, in_host = (
        counted(tier_bytes // sized.adapter_bytes, "adapter")
        for tier_bytes in (plan.device_cache_bytes, plan.host_cache_bytes)
    )
    return f"{sized.model.tokens_in(plan.device_cache_bytes):,} KV tokens, or {in_device}", in_host


def _unit_rows(sized: SizedModel) -> list[tuple[str, int, str]]:
    model = sized.model
    token = "One int8 KV token" if model.spec.int8_kv else "One KV token"
    return [
        (token, model.kv_bytes_per_token, f"up to {model.limits.max_model_len:,} in a request"),
        ("One adapter", sized.adapter_bytes, sized.adapter_label),
    ]


def needed_table(needed: NeededBudgets) -> Table:
    rows = [
        ("--host-cache", needed.host_cache_bytes, "the adapters"),
        ("--device-cache", needed.device_cache_bytes, "with every adapter on the device"),
        ("  or --device-memory", needed.device_memory_bytes, "with weights and workspace"),
    ]
    if needed.min_device_cache_bytes < needed.device_cache_bytes:
        rows.append(("Least --device-cache", needed.min_device_cache_bytes, "only the adapters in use"))
    return _table(*rows)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _table(*rows: tuple[str, int, str]) -> Table:
    sizes = (Column(justify="right", no_wrap=True) for _ in range(2))
    table = Table.grid(Column(no_wrap=True), *sizes, Column(style="dim", overflow="fold"), padding=(0, 2))
    for label, size_bytes, note in rows:
        table.add_row(label, format_bytes(size_bytes), f"{size_bytes:,}", note)
    return table
