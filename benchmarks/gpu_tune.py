"""Finds a row of the launch table for this GPU. Every core compiles the trials, and they are then timed one by one.

PYTHONPATH=. python benchmarks/gpu_tune.py [GROUP ...]

A group is some settings that concern the same kernels. Those kernels are timed alone, on layers of Llama-3-8B's shape,
or of Qwen3-30B-A3B's for experts. The times are for one layer, or for one call of the sampler.
"""

import argparse
import gc
import itertools
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import torch
from gpu_model import (
    LLAMA_3_8B,
    MIXTURE,
    PENALISED,
    QWEN_3_30B_A3B,
    RandomModel,
    graph_seconds,
    require_gpu,
    sampling_states,
    with_mixtures,
)
from triton.runtime.errors import OutOfResources

from lora_cache.kernels.triton.attention import attend, merge
from lora_cache.kernels.triton.expand import expand, expand_heads
from lora_cache.kernels.triton.launch_table import LaunchSettings, launch_settings
from lora_cache.kernels.triton.norm import add_and_normalise
from lora_cache.kernels.triton.packed import add_splits, multiply
from lora_cache.kernels.triton.program import launches
from lora_cache.kernels.triton.sample import choose
from lora_cache.kernels.triton.sampler import DeviceSampler
from lora_cache.kernels.triton.sgmv import shrink

LAYERS, REQUESTS, LENGTH, STEP_TOKENS, REPEATS = 8, 64, 1104, 2048, 5
KERNELS = (
    expand_heads,
    expand,
    attend,
    shrink,
    multiply,
    merge,
    add_and_normalise,
    add_splits,
    *MIXTURE,
)  # the slowest to compile come first
HELD_CYCLES = 10_000_000
LEAST_GAIN = 0.01  # less is noise
# Each is the arguments of `RandomModel.batch`: requests, adapters, the first position, and tokens for each request.
STEPS = {
    "distinct": (64, 64, 1099),
    "identical": (64, 1, 1099),
    "sixteen": (16, 16, 1099),
    "single": (1, 1, 1099),
    "long": (1, 1, 32768),
    "turn": (1, 1, 32768, 16),
    "rows-128": (1, 1, 0, 128),
    "rows-256": (1, 1, 0, 256),
    "rows-512": (1, 1, 0, 512),
    "prompts": (2, 2, 0, 1024),
    "chunk": (1, 1, 8192, 2048),
}

SAMPLED_ROWS = {"1 row": 1, "64 rows": 64, "256 rows": 256}


class Group(NamedTuple):
    kernels: tuple[object, ...]  # if there are none, the whole forward pass is timed
    steps: tuple[str, ...]
    choices: dict[str, tuple[object, ...]]  # every combination is tried
    quantize: str | None = None


GROUPS = {
    "shrink": Group(
        (shrink,),
        ("distinct", "sixteen", "single", "prompts"),
        {"shrink_programs": (2, 4, 8), "shrink_block_bytes": (8192, 16384), "shrink_stages": (1, 3, 4)},
    ),
    "vectors": Group(
        (expand, expand_heads),
        ("distinct", "sixteen", "single"),
        {"expand_programs": (3, 4, 6), "vector_columns": (512, 1024), "expand_waves": (1, 4)},
    ),
    "tiles": Group(
        (shrink, expand, expand_heads),
        ("identical", "prompts"),
        {"tile_rows": (16, 32), "tile_columns": (128, 256)},
    ),
    "decode": Group(
        (attend, merge),
        ("distinct", "sixteen", "single", "long"),
        {"decode_key_bytes": (4096, 8192, 16384), "decode_warps": (1, 2, 4), "decode_stages": (2, 3, 4)},
    ),
    "prefill": Group(
        (attend, merge),
        ("prompts", "chunk", "turn"),
        {
            "prefill_lines": (64, 128),
            "prefill_key_bytes": (16384, 32768),
            "prefill_warps": (4, 8),
            "prefill_stages": (2, 3),
        },
    ),
    "splits": Group(
        (attend, merge),
        ("sixteen", "single", "long", "turn"),
        {"attention_programs": (2, 4, 8), "min_split_keys": (64, 128, 256)},
    ),
    "packed": Group(
        (multiply, add_splits),
        ("distinct", "sixteen", "single"),
        {
            "packed_programs": (2, 4, 8),
            "packed_outputs": (64, 128),
            "packed_columns": (128, 256),
            "packed_stages": (3, 4),
        },
        "int4",
    ),
    "unpacking": Group((), ("rows-128", "rows-256", "rows-512"), {"in_place_rows": (64, 128, 256, 512)}, "int4"),
    "experts": Group(
        MIXTURE,
        ("distinct", "sixteen", "single"),
        {"expert_outputs": (64, 128), "expert_columns": (128, 256), "expert_stages": (3, 4, 5)},
    ),
    "expert-prompts": Group(MIXTURE, ("prompts", "chunk"), {"expert_pairs": (64, 128)}),
    "expert-lora": Group(MIXTURE, ("distinct", "single", "prompts"), {"expert_lora_programs": (2, 3, 4)}),
    "sampler": Group((choose,), tuple(SAMPLED_ROWS), {"sample_block": (2048, 4096, 8192), "sample_warps": (16, 32)}),
    "order": Group(
        (),
        ("distinct", "identical", "single", "prompts"),
        {"shrinks_beside": (False, True), "launches_early": (False, True)},
    ),
}


def trials(group: Group, start: LaunchSettings) -> list[LaunchSettings]:
    """The first is `start` itself."""
    combinations = (dict(zip(group.choices, each, strict=True)) for each in itertools.product(*group.choices.values()))
    return list(dict.fromkeys([start, *(replace(start, **changes) for changes in combinations)]))


def random_model(device: torch.device, layers: int, group: Group) -> RandomModel:
    """Packed weights are made on the host for each trial, so a quantised model gets a small vocabulary."""
    config = LLAMA_3_8B | {"num_hidden_layers": layers} | ({"vocab_size": 1024} if group.quantize else {})
    if group.kernels is MIXTURE:
        config = with_mixtures(QWEN_3_30B_A3B, layers)
    return RandomModel(config, device, REQUESTS, LENGTH, STEP_TOKENS, group.quantize)


def operations_of(group: Group, kernels) -> list:
    """The embedding's and the head's SGMV are left out, since a step has one of each and dozens of the others."""
    if not group.kernels:
        return kernels.operations
    return launches(kernels.operations[2:-2], group.kernels)


def compile_trial(name: str, settings: LaunchSettings, kind: int) -> None:
    """Fills Triton's cache on disk with the launches of `KERNELS[kind]`. Its tensors take no memory."""
    operations = operations_of(GROUPS[name], random_model(torch.device("meta"), 1, GROUPS[name]).record(settings))
    for launch in launches(operations, KERNELS[kind : kind + 1]):
        launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.options)


def time_sampler(device: torch.device, settings: LaunchSettings) -> list[float]:
    """The sampler's time on the GPU for each of SAMPLED_ROWS, with top-p and penalties."""
    width, times = LLAMA_3_8B["vocab_size"], []
    for rows in SAMPLED_ROWS.values():
        logits, states = 3 * torch.randn(rows, width, device=device), sampling_states(rows, PENALISED)
        sample = partial(DeviceSampler(device, rows, width, settings), logits, states)
        times.append(min(seconds_on_gpu(sample) for _ in range(REPEATS)))
    return times


def seconds_on_gpu(action: Callable[[], object]) -> float:
    """The GPU is held up while the host queues the work, so that the host's time does not count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HELD_CYCLES)
    start.record()
    action()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def time_layer(model: RandomModel, group: Group, settings: LaunchSettings) -> list[float]:
    """The time of the group's kernels in one layer, for each of its steps."""
    kernels = model.record(settings)
    operations = operations_of(group, kernels)
    try:
        return [graph_seconds(kernels, operations, model.batch(*STEPS[step]), REPEATS) / LAYERS for step in group.steps]
    except OutOfResources:
        return [float("inf")] * len(group.steps)
    finally:
        kernels.close()


def time_trial(model: RandomModel, device: torch.device, group: Group, settings: LaunchSettings) -> float:
    """The geometric mean of the group's steps, in microseconds."""
    times = time_sampler(device, settings) if group is GROUPS["sampler"] else time_layer(model, group, settings)
    micros = [seconds * 1e6 for seconds in times]
    values = " ".join(f"{getattr(settings, setting)!s:>6}" for setting in group.choices)
    print(f"  {values} |{''.join(f'{each:9.1f}' for each in micros)}", flush=True)
    return statistics.geometric_mean(micros)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default")
    names = parser.parse_args().groups or list(GROUPS)
    if unknown := set(names) - GROUPS.keys():
        parser.error(f"there is no group named {min(unknown)!r}")
    device = require_gpu()
    capability = torch.cuda.get_device_capability(device)
    best = start = launch_settings(capability)
    plan = {name: trials(GROUPS[name], start) for name in names}
    if capability < (9, 0):
        plan = {name: [each for each in settings if not each.launches_early] for name, settings in plan.items()}
    jobs = [
        (name, settings, kind)
        for kind, kernel in enumerate(KERNELS)
        for name in plan
        for settings in plan[name]
        if kernel in (GROUPS[name].kernels or KERNELS)
    ]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_trial, *zip(*jobs, strict=True)))

    gc.freeze()  # each capture collects garbage, which would otherwise take most of the time
    for name in names:
        group = GROUPS[name]
        model = random_model(device, LAYERS, group)
        print(f"\n{name}: {', '.join(group.choices)} | microseconds for {', '.join(group.steps)}")
        times = {settings: time_trial(model, device, group, settings) for settings in plan[name]}
        winner = min(times, key=times.__getitem__)
        if times[winner] < times[start] * (1 - LEAST_GAIN):
            best = replace(best, **{setting: getattr(winner, setting) for setting in group.choices})
    changes = [f"{name}={value}" for name, value in asdict(best).items() if value != getattr(LaunchSettings(), name)]
    print(f"\nFor LAUNCH_TABLE:\n    {capability}: LaunchSettings({', '.join(changes)}),")


if __name__ == "__main__":
    main()
