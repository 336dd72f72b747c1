"""Turns settings into an exact split of memory. `plan`, `serve` and `Engine` all take their sizes from here."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch

from lora_cache import machine
from lora_cache.device import explain_out_of_memory
from lora_cache.errors import InvalidArgumentError
from lora_cache.kernels.backends import backend_class
from lora_cache.models.formats import with_precision
from lora_cache.models.sharding import shard_spec
from lora_cache.models.spec import ModelSpec
from lora_cache.settings import MAX_SPECULATE, Settings, Size
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits
from lora_cache.units import MIB, format_bytes, format_exact, parse_size
from lora_cache.validation import check_integer

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_KERNELS = {"cpu": ("cpu", "triton", "reference"), "cuda": ("triton", "reference")}  # the default comes first
_DEFAULTS = {
    "cpu": Settings(device_cache="1GiB", host_cache="1GiB", max_batch_size=256, max_batch_tokens=512),
    "cuda": Settings(device_memory="90%", host_cache="4GiB", max_batch_size=256, max_batch_tokens=2048),
}
# After the memory check, the process still needs this much for the tokenizer, the compiled kernels and the servers.
RUNTIME_BYTES = 256 * MIB
# Each worker process needs this much more, for Python, torch and the kernels' compiler.
_WORKER_BYTES = 256 * MIB
# Free memory varies, so a suggested size leaves this margin in order to still work a moment later.
_SUGGESTION_SLACK_BYTES = 64 * MIB


@dataclass(frozen=True, kw_only=True)
class ModelMemory:
    """The memory that one model takes on each device."""

    name: str
    spec: ModelSpec  # This describes the shard on one device.
    dtype: torch.dtype
    limits: BatchLimits
    workspace_bytes: int

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def quantisation(self) -> str:
        """The format of quantised weights and their arithmetic, in words. It is empty for plain weights."""
        return f"{self.spec.weight_format} with {self.spec.activations} activations" if self.spec.weight_format else ""

    @property
    def weight_bytes(self) -> int:
        return self.spec.weight_bytes(self.dtype.itemsize)

    @property
    def kv_dtype_name(self) -> str:
        return "int8" if self.spec.int8_kv else self.dtype_name

    @property
    def kv_bytes_per_token(self) -> int:
        return self.spec.kv_bytes_per_token(self.dtype.itemsize)

    @property
    def alignment_bytes(self) -> int:
        return self.spec.alignment_values * self.dtype.itemsize

    def kv_bytes(self, tokens: int) -> int:
        """Returns the bytes of KV for a sequence of this length, rounded up to whole blocks."""
        return -(-tokens // BLOCK_TOKENS) * BLOCK_TOKENS * self.kv_bytes_per_token

    def tokens_in(self, size_bytes: int) -> int:
        return size_bytes // self.kv_bytes(BLOCK_TOKENS) * BLOCK_TOKENS


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """How a server divides each device's memory.

    The plan depends only on the models, the settings and the total memory, and not on what is free.
    """

    device: torch.device
    tensor_parallel: int
    kernels: str
    models: tuple[ModelMemory, ...]
    device_cache_bytes: int
    host_cache_bytes: int
    watermark_bytes: int
    sized_by_device_memory: bool
    warnings: tuple[str, ...] = ()

    @property
    def devices(self) -> list[torch.device]:
        """The device of each rank. GPUs are numbered upwards from `device`."""
        if self.device.type == "cpu":
            return [self.device] * self.tensor_parallel
        return [torch.device("cuda", self.device.index + rank) for rank in range(self.tensor_parallel)]

    @property
    def weight_bytes(self) -> int:
        return sum(model.weight_bytes for model in self.models)

    @property
    def workspace_bytes(self) -> int:
        return sum(model.workspace_bytes for model in self.models)

    @property
    def device_memory_bytes(self) -> int:
        return self.weight_bytes + self.workspace_bytes + self.device_cache_bytes

    @property
    def alignment_bytes(self) -> int:
        return min(model.alignment_bytes for model in self.models)

    @property
    def largest_block_bytes(self) -> int:
        return max(model.kv_bytes(BLOCK_TOKENS) for model in self.models)

    def flag_for(self, device_cache_bytes: int) -> tuple[str, int]:
        """Returns the flag that the user sized the device with, and its value for a device tier of this size."""
        if self.sized_by_device_memory:
            return "--device-memory", self.weight_bytes + self.workspace_bytes + device_cache_bytes
        return "--device-cache", device_cache_bytes


def plan_memory(
    specs: Mapping[str, ModelSpec], settings: Settings, *, device_total_bytes: int | None = None
) -> MemoryPlan:
    """Checks every setting, fills in the defaults, and returns the plan.

    Give `device_total_bytes` to plan for a device that this machine lacks.
    """
    device = _choose_device(settings.device, assume_gpu=device_total_bytes is not None)
    offered_kernels = _KERNELS[device.type]
    kernels = _choose(f"On {device.type}, --kernels", settings.kernels, offered_kernels, auto=offered_kernels[0])
    specs = with_precision(specs, settings.quantize, settings.activations, kernels)
    defaults = _DEFAULTS[device.type]
    check_integer("--speculate", settings.speculate, MAX_SPECULATE)  # Drafts use spare rows, and take no memory.
    devices = _count("--tensor-parallel", settings.tensor_parallel, 1)
    int8_kv = _choose("--kv-dtype", settings.kv_dtype, ["int8"], auto="auto") == "int8"
    most_positions = max(spec.max_positions for spec in specs.values())
    limits = BatchLimits(
        max_batch_size=_count("--max-batch-size", settings.max_batch_size, defaults.max_batch_size),
        max_batch_tokens=_count("--max-batch-tokens", settings.max_batch_tokens, defaults.max_batch_tokens),
        max_model_len=_count("--max-model-len", settings.max_model_len, most_positions),
    )

    def size_model(name: str, spec: ModelSpec) -> ModelMemory:
        dtype = _DTYPES[_choose("--dtype", settings.dtype, _DTYPES, auto=spec.checkpoint_dtype)]
        try:
            shard = replace(shard_spec(spec, devices), int8_kv=int8_kv)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{_label(name, len(specs))}{error}") from None
        # The workspace is sized before the length is lowered to fit the tier, because the tier's size may depend on the
        # workspace's.
        longest = replace(limits, max_model_len=min(limits.max_model_len, spec.max_positions))
        workspace_bytes = backend_class(kernels).workspace_bytes(shard, dtype, longest)
        return ModelMemory(name=name, spec=shard, dtype=dtype, limits=longest, workspace_bytes=workspace_bytes)

    models = _align_together([size_model(name, spec) for name, spec in specs.items()])
    token_bytes = max(model.kv_bytes_per_token for model in models)

    def total_bytes() -> int:
        return device_total_bytes or total_memory_bytes(device)

    def parse(flag: str, size: Size | None, whole_bytes: Callable[[], int]) -> int:
        return parse_size(str(size), flag, token_bytes=token_bytes, whole_bytes=whole_bytes)

    if settings.device_cache is not None and settings.device_memory is not None:
        raise InvalidArgumentError(
            "Give --device-cache (the device tier) or --device-memory (weights + workspace + device tier), not both."
        )
    budget = defaults if settings.device_cache is None and settings.device_memory is None else settings
    if budget.device_memory is None:
        device_cache_bytes = parse("--device-cache", budget.device_cache, total_bytes)
    else:
        device_cache_bytes = parse("--device-memory", budget.device_memory, total_bytes)
        device_cache_bytes -= sum(model.weight_bytes + model.workspace_bytes for model in models)
    host_cache = defaults.host_cache if settings.host_cache is None else settings.host_cache
    ram_bytes = total_bytes if device.type == "cpu" else machine.total_ram_bytes

    plan = MemoryPlan(
        device=device,
        tensor_parallel=devices,
        kernels=kernels,
        models=models,
        device_cache_bytes=device_cache_bytes,
        host_cache_bytes=parse("--host-cache", host_cache, ram_bytes),
        watermark_bytes=parse("--watermark", settings.watermark, lambda: device_cache_bytes),
        sized_by_device_memory=budget.device_memory is not None,
        warnings=tuple(_label(each.name, len(specs)) + text for each in models for text in each.spec.warnings),
    )
    _check_device_tier(plan)
    if settings.max_model_len is None:
        return _lower_lengths(plan)
    _check_length(plan, settings.max_model_len)
    return plan


def total_memory_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return machine.total_ram_bytes()
    _require_gpu(device)
    # Unlike asking for the free memory, this call opens no CUDA context.
    return int(torch.cuda.get_device_properties(device).total_memory)


def check_available(plan: MemoryPlan) -> None:
    """Refuses a plan that this machine cannot provide now. It allocates nothing. Call it before the weights load."""
    ram_bytes = ram_for_each_rank(plan, machine.available_ram_bytes()) - RUNTIME_BYTES
    if plan.device.type == "cpu":
        check_fits(plan, ram_bytes, slack_bytes=_SUGGESTION_SLACK_BYTES)
        return
    _require_gpu(plan.device)
    if plan.tensor_parallel > 1:
        _require_equal_gpus(plan.devices)
    with explain_out_of_memory(plan.device, "the server", plan.device_memory_bytes), torch.cuda.device(plan.device):
        # The memory that torch has cached in this process counts as free, because the next allocation reuses it.
        free_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    check_fits(plan, free_bytes - RUNTIME_BYTES, slack_bytes=_SUGGESTION_SLACK_BYTES)
    if plan.host_cache_bytes > ram_bytes:
        raise InvalidArgumentError(
            f"The host tier needs {format_exact(plan.host_cache_bytes)} of RAM{_for_each_rank(plan)}, and only "
            f"{format_exact(max(0, ram_bytes))} can be had. "
            + _largest("--host-cache", ram_bytes - _SUGGESTION_SLACK_BYTES)
        )


def ram_for_each_rank(plan: MemoryPlan, ram_bytes: int) -> int:
    return (ram_bytes - (plan.tensor_parallel - 1) * _WORKER_BYTES) // plan.tensor_parallel


def check_fits(plan: MemoryPlan, room_bytes: int, *, slack_bytes: int = 0) -> None:
    """Refuses a plan that needs more than `room_bytes` of its device. On a CPU, the host tier counts too."""
    parts = {"weights": plan.weight_bytes, "workspace": plan.workspace_bytes, "device tier": plan.device_cache_bytes}
    if plan.device.type == "cpu":
        parts["host tier"] = plan.host_cache_bytes
    needed_bytes = sum(parts.values())
    if needed_bytes <= room_bytes:
        return
    excess_bytes = needed_bytes - room_bytes + slack_bytes
    least_tier_bytes = plan.largest_block_bytes
    tiers_bytes = plan.device_cache_bytes + parts.get("host tier", 0) - excess_bytes
    remedies = []
    if plan.device_cache_bytes - excess_bytes >= least_tier_bytes:
        remedies.append(_largest(*plan.flag_for(plan.device_cache_bytes - excess_bytes)))
    if parts.get("host tier", 0) > excess_bytes:
        remedies.append(_largest("--host-cache", plan.host_cache_bytes - excess_bytes))
    if not remedies and tiers_bytes >= 2 * least_tier_bytes:
        flag, value = plan.flag_for(tiers_bytes // 2)
        remedies.append(
            f"The tiers can have {format_bytes(tiers_bytes)} between them, "
            f"such as {flag} {value} --host-cache {tiers_bytes // 2}."
        )
    split = " + ".join(f"{name} {format_bytes(size_bytes)}" for name, size_bytes in parts.items())
    raise InvalidArgumentError(
        f"The server needs {format_exact(needed_bytes)} of {'RAM' if plan.device.type == 'cpu' else plan.device}"
        f"{_for_each_rank(plan)} ({split}), and only {format_exact(max(0, room_bytes))} can be had. "
        + (" ".join(remedies) or "The weights and workspace leave too little for both a cache and the runtime.")
    )


def describe(plan: MemoryPlan) -> list[str]:
    """Returns the lines that a server logs at start, without the plan's warnings."""
    limits, count = plan.models[0].limits, len(plan.models)
    dtypes = " and ".join(dict.fromkeys(model.dtype_name for model in plan.models))
    split = f"; sizes are for each of {plan.tensor_parallel} ranks" if plan.tensor_parallel > 1 else ""
    return [
        f"Device {plan.device}, {dtypes}, {plan.kernels} kernels{split}",
        *(
            f"Weights:     {_label(model.name, count)}{format_exact(model.weight_bytes)}"
            + (f", in {model.quantisation}" if model.quantisation else "")
            for model in plan.models
        ),
        f"Workspace:   {format_exact(plan.workspace_bytes)}, "
        f"for steps of {limits.max_batch_size:,} requests and {limits.max_batch_tokens:,} tokens",
        f"Device tier: {format_exact(plan.device_cache_bytes)}, watermark {format_exact(plan.watermark_bytes)}",
        f"Host tier:   {format_exact(plan.host_cache_bytes)}",
        *(
            f"KV cache:    {_label(model.name, count)}{model.kv_bytes_per_token:,} bytes per token "
            f"in {model.kv_dtype_name}; "
            f"{model.tokens_in(plan.device_cache_bytes):,} tokens fit in the device tier, "
            f"and a request may have {model.limits.max_model_len:,}"
            for model in plan.models
        ),
    ]


def _for_each_rank(plan: MemoryPlan) -> str:
    return f" for each of {plan.tensor_parallel} ranks" if plan.tensor_parallel > 1 else ""


def _label(name: str, models: int) -> str:
    return f"{name}: " if models > 1 else ""


def _align_together(models: list[ModelMemory]) -> tuple[ModelMemory, ...]:
    """Gives every model the smallest alignment among them.

    The models share an arena without padding, so one model's odd sizes shift the others' entries, and their kernels
    must expect that.
    """
    least = min(models, key=lambda model: model.alignment_bytes)
    for model in models:
        if model.dtype.itemsize > least.alignment_bytes:
            raise InvalidArgumentError(
                f"{model.name} in {model.dtype_name} cannot share a tier with {least.name} in {least.dtype_name}, "
                "whose adapters can have an odd number of values: give both one --dtype."
            )
    return tuple(
        replace(model, spec=replace(model.spec, alignment_limit=least.alignment_bytes // model.dtype.itemsize))
        if model.alignment_bytes > least.alignment_bytes
        else model
        for model in models
    )


def _choose_device(name: str, *, assume_gpu: bool) -> torch.device:
    name = str(name).strip().lower()
    if name == "auto":
        name = "cuda" if assume_gpu or torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise InvalidArgumentError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if name == "cuda":
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return torch.device(name)


def _require_gpu(device: torch.device) -> None:
    count = torch.cuda.device_count()
    if device.index >= count:
        raise InvalidArgumentError(
            f"There is no {device}: torch {torch.__version__} sees {count} GPU{'' if count == 1 else 's'}. "
            "Choose another --device, or size one that is not here with `lora-cache plan --device-size`."
        )


def _require_equal_gpus(devices: list[torch.device]) -> None:
    """Refuses GPUs that are missing or differ.

    Every rank must split and pad a step in the same way, and that depends on the kind of GPU.
    """
    wanted = f"--tensor-parallel {len(devices)} needs {devices[0]} to {devices[-1]}"
    if devices[-1].index >= (count := torch.cuda.device_count()):
        raise InvalidArgumentError(f"{wanted}, and torch sees {count} GPU{'' if count == 1 else 's'}.")
    gpus = [torch.cuda.get_device_properties(device) for device in devices]
    if len({(gpu.major, gpu.minor, gpu.multi_processor_count) for gpu in gpus}) > 1:
        raise InvalidArgumentError(f"{wanted} to be of one kind, not {', '.join(gpu.name for gpu in gpus)}.")


def _choose(flag: str, given: str, offered: Collection[str], *, auto: str) -> str:
    name = str(given).strip().lower().removeprefix("torch.")
    name = auto if name == "auto" else name
    if name not in (auto, *offered):
        raise InvalidArgumentError(f"{flag} must be one of auto, {', '.join(offered)}, not {name!r}.")
    return name


def _count(flag: str, given: int | None, default: int | None) -> int:
    count = default if given is None else given
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise InvalidArgumentError(f"{flag} must be a whole number of at least 1, not {count!r}.")
    return count


def _check_device_tier(plan: MemoryPlan) -> None:
    block_bytes = plan.largest_block_bytes
    if plan.device_cache_bytes < block_bytes:
        flag, given_bytes = plan.flag_for(plan.device_cache_bytes)
        fixed = f"the weights, {format_exact(plan.weight_bytes)}, the workspace, {format_exact(plan.workspace_bytes)},"
        raise InvalidArgumentError(
            f"{flag} gives {format_exact(given_bytes)}, too little for "
            f"{f'{fixed} and ' if plan.sized_by_device_memory else ''}one KV block of {BLOCK_TOKENS} tokens, "
            f"{format_exact(block_bytes)}. The smallest that would work is {flag} {plan.flag_for(block_bytes)[1]}."
        )
    if plan.watermark_bytes > plan.device_cache_bytes:
        raise InvalidArgumentError(
            f"--watermark gives {format_exact(plan.watermark_bytes)}, "
            f"more than the device tier that it is a part of, {format_exact(plan.device_cache_bytes)}."
        )


def _lower_lengths(plan: MemoryPlan) -> MemoryPlan:
    models, warnings = [], list(plan.warnings)
    for model in plan.models:
        if model.limits.max_model_len > (capacity := model.tokens_in(plan.device_cache_bytes)):
            flag, enough_bytes = plan.flag_for(model.kv_bytes(model.limits.max_model_len))
            shortage = _shortage(plan, model, model.limits.max_model_len)
            warnings.append(
                f"Lowered --max-model-len to {capacity:,}: {shortage}. {flag} {enough_bytes} would hold them."
            )
            model = replace(model, limits=replace(model.limits, max_model_len=capacity))
        models.append(model)
    return replace(plan, models=tuple(models), warnings=tuple(warnings))


def _check_length(plan: MemoryPlan, length: int) -> None:
    """Refuses a --max-model-len that does not fit.

    With several models, one that has fewer positions than the longest keeps its own limit.
    """
    positions = max(model.spec.max_positions for model in plan.models)

    def wanted(model: ModelMemory) -> int:
        return length if model.spec.max_positions == positions else model.limits.max_model_len

    short = [model for model in plan.models if wanted(model) > model.tokens_in(plan.device_cache_bytes)]
    reasons = [_shortage(plan, model, wanted(model)) for model in short]
    if length > positions:
        reasons.append(f"the {'longest ' * (len(plan.models) > 1)}model has only {positions:,} positions")
    if reasons:
        largest = min([positions, *(model.tokens_in(plan.device_cache_bytes) for model in short)])
        flag, enough_bytes = plan.flag_for(max(model.kv_bytes(wanted(model)) for model in plan.models))
        raise InvalidArgumentError(
            f"--max-model-len {length} does not fit: {'; '.join(reasons)}. "
            f"The largest that would work is --max-model-len {largest}"
            + ("." if length > positions else f"; or give {flag} {enough_bytes}.")
        )


def _shortage(plan: MemoryPlan, model: ModelMemory, tokens: int) -> str:
    whose = f" of {model.name}" if len(plan.models) > 1 else ""
    return (
        f"{tokens:,} tokens{whose} take {format_exact(model.kv_bytes(tokens))} of KV, "
        f"and the device tier has {format_exact(plan.device_cache_bytes)}"
    )


def _largest(flag: str, size_bytes: int) -> str:
    size = f"{size_bytes // MIB}MiB" if size_bytes >= 64 * MIB else max(0, size_bytes)
    return f"The largest {flag} that would work is {size}."
