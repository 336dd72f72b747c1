"""`lora-cache plan`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from lora_cache.errors import InvalidArgumentError
from lora_cache.settings import Settings
from lora_cache.units import GIB, parse_size
from server.commands.options import AsJson, with_settings
from server.terminal import console, one_line, print_warning

_DEFAULT_RANK, _DEFAULT_TARGETS = 16, "all-linear"


@with_settings
def plan(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="A hub name or a folder. Only config.json is read.")
    ],
    settings: Settings,
    rank: Annotated[
        int | None, Option(min=1, max=8192, metavar="R", help=f"Size adapters of this rank (or {_DEFAULT_RANK}).")
    ] = None,
    targets: Annotated[
        str | None, Option(metavar="all-linear|q_proj,v_proj", help="Size adapters on these modules (or all-linear).")
    ] = None,
    adapter: Annotated[str | None, Option(metavar="SOURCE", help="Instead, size this adapter.")] = None,
    device_size: Annotated[
        str | None, Option(metavar="SIZE", help="Plan for a GPU with this much memory; with --device cpu, for RAM.")
    ] = None,
    for_adapters: Annotated[int, Option(min=0, metavar="N", help="Also give the budgets that N adapters need.")] = 0,
    for_sequences: Annotated[int, Option(min=0, metavar="M", help="... and M sequences at once,")] = 0,
    for_tokens: Annotated[int, Option(min=0, metavar="L", help="... of L tokens each, prompt and output.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Show how a server would divide its memory, and what would fit, without weights or a GPU."""
    if adapter is not None and (rank, targets) != (None, None):
        raise InvalidArgumentError("Give --adapter, or --rank and --targets, not both.")
    if bool(for_sequences) != bool(for_tokens):
        raise InvalidArgumentError("Give --for-sequences and --for-tokens together.")
    total_bytes = None if device_size is None else parse_size(device_size, "--device-size")
    if total_bytes == 0:
        raise InvalidArgumentError("--device-size must be more than 0.")

    from lora_cache import memory_plan
    from lora_cache.models.checkpoint import Checkpoint, model_names, read_spec
    from server.commands import planning
    from server.commands.plan_verdict import judge

    specs = {name: read_spec(name) for name in model_names(models)}
    memory = memory_plan.plan_memory(specs, settings, device_total_bytes=total_bytes)
    warnings = list(memory.warnings)
    try:
        # No device is ever wholly free, so a suggested size leaves more room than the minimum that a server demands.
        room_bytes = (total_bytes or memory_plan.total_memory_bytes(memory.device)) - memory_plan.RUNTIME_BYTES
        memory_plan.check_fits(memory, room_bytes, slack_bytes=GIB - memory_plan.RUNTIME_BYTES)
    except InvalidArgumentError as error:
        if total_bytes:
            raise
        warnings.append(f"This would not start on this machine. {error}")

    rank, targets = rank or _DEFAULT_RANK, _DEFAULT_TARGETS if targets is None else targets
    shapes = dict(zip(specs, planning.shapes_of_targets(list(specs.values()), rank, targets), strict=True))
    labels = dict.fromkeys(specs, f"rank {rank}, {one_line(targets)}")
    sizes = {model.name: planning.adapter_size_bytes(model, shapes[model.name]) for model in memory.models}
    if adapter is not None:
        from lora_cache.adapters.base_model import base_model_of
        from lora_cache.adapters.prepare import read_layout
        from lora_cache.adapters.shards import values_by_devices
        from lora_cache.adapters.sources import open_source

        with open_source(adapter) as files:
            name = base_model_of(files, models)
            values = values_by_devices(specs[name], read_layout(files, Checkpoint(name)))[memory.tensor_parallel]
        sizes[name] = values * next(model.dtype.itemsize for model in memory.models if model.name == name)
        labels[name] = one_line(adapter)
    sized = [planning.SizedModel(model, sizes[model.name], labels[model.name]) for model in memory.models]
    for each in sized:
        longest = min(settings.max_model_len or each.model.spec.max_positions, each.model.spec.max_positions)
        found = planning.adapter_warnings(memory, each)
        found += [f"A request may have only {longest:,} tokens."] if for_tokens > longest else []
        warnings += [f"{each.model.name}: {warning}" if len(sized) > 1 else warning for warning in found]

    needed = verdict = None
    if for_adapters or for_sequences:
        needed = planning.needed_for(
            memory, settings.watermark, sized, adapters=for_adapters, sequences=for_sequences, tokens=for_tokens
        )
        verdict = judge(memory, settings.watermark, sized, needed)
    if for_sequences > (batch_size := memory.models[0].limits.max_batch_size):
        warnings.append(f"Only {batch_size:,} sequences run at once: raise --max-batch-size.")

    if as_json:
        answer = planning.figures(memory, sized) | {"needed": needed and asdict(needed), "warnings": warnings}
        print(json.dumps(answer | {"verdict": verdict and asdict(verdict)}, indent=2))
        return
    output, devices = console(), memory.tensor_parallel
    place = memory.device if devices == 1 else f"each of {devices} {memory.device.type} devices"
    titles = [f"{one_line(model.name)} in {model.dtype_name}" for model in memory.models]
    only = sized[0] if len(sized) == 1 else None
    output.print(f"{titles[0] if only else f'{len(sized)} models'}, on {place}", style="bold", soft_wrap=True)
    output.print(planning.plan_table(memory, only))
    for title, each in zip(titles, sized, strict=True) if not only else ():
        output.print(f"\n{title}", style="bold", soft_wrap=True)
        output.print(planning.model_table(memory, each))
    if needed and verdict:
        load = planning.counted(for_adapters, "adapter")
        if for_sequences:
            load += f" and {planning.counted(for_sequences, 'sequence')} of {planning.counted(for_tokens, 'token')}"
        output.print(f"\nFor {load}{'' if only else ' on each model'}", style="bold")
        output.print(planning.needed_table(needed))
        output.print(verdict.text)
    for warning in warnings:
        print_warning(warning)
