"""Finds a row of the launch table for this GPU, one setting at a time. Each trial compiles, so it takes a while.

PYTHONPATH=. python benchmarks/gpu_tune.py
"""

import statistics
from dataclasses import asdict, replace
from functools import partial

import torch
from gpu_model import RandomModel, median_seconds, require_gpu
from triton.runtime.errors import OutOfResources

from lora_cache.kernels.triton.launch_table import LaunchSettings, launch_settings
from tests.support.kernel_cases import LLAMA_3_8B

CANDIDATES = {
    "programs_per_processor": (2, 3, 4, 6),
    "tile_rows": (16, 32, 64),
    "max_shrink_splits": (4, 8, 16, 32),
    "shrink_block_bytes": (4096, 8192, 16384),
    "shrink_warps": (2, 4, 8),
    "shrink_stages": (1, 2, 3, 4),
    "vector_columns": (256, 512, 1024),
    "tile_columns": (64, 128, 256),
    "expand_warps": (4, 8),
    "query_block_bytes": (8192, 16384),
    "key_block_bytes": (8192, 16384),
    "min_split_keys": (128, 256, 512),
    "attention_warps": (4, 8),
    "attention_stages": (2, 3, 4),
}
LEAST_GAIN = 0.005  # less is noise
REQUESTS, LENGTH = 64, 4096


def step_seconds(model: RandomModel, arena: torch.Tensor, settings: LaunchSettings) -> float:
    """The geometric mean over decode with many adapters and with one, a long context alone, and prefill."""
    try:
        kernels = model.load(arena, settings=settings)
    except OutOfResources:
        return float("inf")
    distinct, everyone, length = model.adapters("distinct"), range(model.requests), model.limits.max_model_len
    batches = [
        model.batch(distinct, everyone, length // 16),
        model.batch(model.adapters("identical"), everyone, length // 16),
        model.batch(distinct, range(1), length - 1),
        model.batch(distinct, range(2), length // 2, tokens=length // 4),
    ]
    seconds = statistics.geometric_mean(median_seconds(partial(kernels.run, batch)) for batch in batches)
    kernels.close()
    return seconds


def main() -> None:
    device = require_gpu()
    model = RandomModel(replace(LLAMA_3_8B, layers=LLAMA_3_8B.layers[:8]), REQUESTS, LENGTH)
    arena = torch.empty(model.size_bytes, dtype=torch.uint8, device=device)
    capability = torch.cuda.get_device_capability(device)
    best = launch_settings(capability)
    best_seconds = step_seconds(model, arena, best)
    print(f"The table as it is: {best_seconds * 1e3:.3f} ms")
    for name, values in CANDIDATES.items():
        for value in [value for value in values if value != getattr(best, name)]:
            trial = replace(best, **{name: value})
            seconds = step_seconds(model, arena, trial)
            print(f"{name}={value}: {seconds * 1e3:.3f} ms", flush=True)
            if seconds < best_seconds * (1 - LEAST_GAIN):
                best, best_seconds = trial, seconds
    changes = [f"{name}={value}" for name, value in asdict(best).items() if value != getattr(LaunchSettings(), name)]
    print(
        f"\nFor LAUNCH_TABLE, at {best_seconds * 1e3:.3f} ms:\n    {capability}: LaunchSettings({', '.join(changes)}),"
    )


if __name__ == "__main__":
    main()
