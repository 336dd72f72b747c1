"""Makes seeded random adapters, and lends them to a server without disturbing the adapters that it already holds."""

import contextlib
import json
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from lora_cache.client.blocking import Client
from lora_cache.errors import NotFoundError, ResourceExhaustedError
from lora_cache.models.experts import FUSED_DOWN, FUSED_UP
from lora_cache.models.sharding import shard_spec
from lora_cache.models.spec import ModelSpec, Module
from lora_cache.units import format_bytes

# These masks turn random bits into float16 values with a random sign and a magnitude from 1/64 to 1/32, which bfloat16
# also holds exactly. That is ten times faster than drawing from a normal distribution.
_RANDOM_BITS, _EXPONENT_BITS = 0x8380, 0x2400


def random_adapter(spec: ModelSpec, rank: int, seed: int, folder: Path) -> Path:
    """Writes a PEFT folder that adapts every linear module of every layer, and every expert, but no router."""
    bits = np.random.default_rng([seed, rank]).integers(2**16, size=adapter_values(spec, rank), dtype=np.uint16)
    values = (bits & _RANDOM_BITS | _EXPONENT_BITS).view(np.float16)
    tensors, start = {}, 0
    for path, module, count in _targets(spec):
        for side, rows, columns in (("A", count * rank, module.inputs), ("B", module.outputs, count * rank)):
            matrix = values[start : start + rows * columns].reshape(rows, columns)
            tensors[f"base_model.model.{path}.lora_{side}.weight"] = matrix
            start += matrix.size
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": sorted(
            {each.path.rpartition(".")[2] for each in spec.layer_modules if not each.mixture_part}
        ),
        "fan_in_fan_out": spec.layer_modules[0].stored_transposed,
    }
    if spec.mixtures:
        config["target_parameters"] = [f"experts.{FUSED_UP}", f"experts.{FUSED_DOWN}"]
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def adapter_values(spec: ModelSpec, rank: int) -> int:
    return rank * sum(count * (module.inputs + module.outputs) for _, module, count in _targets(spec))


@contextlib.contextmanager
def uploaded_adapters(
    client: Client,
    spec: ModelSpec,
    ranks: Sequence[int],
    on_upload: Callable[[], None] = lambda: None,
    *,
    model: str = "",
) -> Iterator[list[str]]:
    """Uploads the adapters, yields their task ids, and then deletes them. It refuses to evict any other adapter."""
    stats = client.stats()
    served, shard = min(stats.models, key=lambda each: each.name != model), shard_spec(spec, stats.tensor_parallel)
    needed_bytes = adapter_values(shard, sum(ranks)) * (4 if served.dtype == "float32" else 2)
    room_bytes = stats.host.capacity_bytes - stats.host.adapter_bytes
    if needed_bytes > room_bytes:
        raise ResourceExhaustedError(
            f"The workload's {len(ranks):,} adapters take {format_bytes(needed_bytes)}, and the host tier has room for "
            f"{format_bytes(room_bytes)} without evicting. Raise the server's --host-cache, lower --users or "
            "--zipf-adapters, or name adapters that it already has with --adapters."
        )
    # The ids are far from any that people choose, before or during the run.
    first_id = 2**62 + secrets.randbits(61)
    task_ids: list[int] = []

    def upload(seed: int, rank: int) -> None:
        task_ids.append(first_id + seed)  # The id is noted first, because an interrupted upload may still have arrived.
        with tempfile.TemporaryDirectory(prefix="lora-cache-bench-") as folder:
            client.upload_adapter(
                random_adapter(spec, rank, seed, Path(folder)), lora_task_id=first_id + seed, model=model
            )

    try:
        # With two threads, one adapter is made while the server checks another.
        with ThreadPoolExecutor(2) as threads:
            for _ in threads.map(upload, range(len(ranks)), ranks):
                on_upload()
        yield [str(first_id + seed) for seed in range(len(ranks))]
    finally:
        for task_id in task_ids:
            with contextlib.suppress(NotFoundError):
                client.delete_adapter(task_id)


def _targets(spec: ModelSpec) -> Iterator[tuple[str, Module, int]]:
    """Yields the path under which PEFT saves each A and B, a module of their shape, and how many such they serve."""
    yield from ((module.path, module, 1) for module in spec.layer_modules if not module.mixture_part)
    for mixture in spec.mixtures:
        expert, count = mixture.experts[0], len(mixture.experts)
        assert expert.fused_up is not None
        yield f"{mixture.path}.base_layer", expert.fused_up, count
        yield mixture.path, expert.down, count
