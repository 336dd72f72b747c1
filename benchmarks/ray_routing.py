"""Measures the device hit rate of two Ray replicas, with routing by adapter and with random routing.

The adapters fit in the two device tiers together, but not in one.

python benchmarks/ray_routing.py
"""

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from servers import DEFAULT_MODEL

sys.path.append(str(Path(__file__).parents[1]))  # The deploy folder is not installed with the package.

from deploy.ray_deployment import LOCAL_CLUSTER, deployment, is_isolated
from lora_cache import Client, Sampling, Tier
from lora_cache.models.checkpoint import Checkpoint, read_spec
from lora_cache.step.limits import BLOCK_TOKENS
from server.bench.adapters import adapter_values, random_adapter

_RANK = 8
_VALUE_BYTES = 2
_PROMPT_TOKENS = 8


def found_in(clients: Sequence[Client], options: argparse.Namespace, seed: int) -> Counter[Tier | None]:
    """Sends requests for random adapters through random clients, and counts the tiers where they were found."""
    draw = random.Random(seed)
    requests = [(draw.choice(clients), draw.randrange(options.adapters)) for _ in range(options.requests)]

    def send(client: Client, task_id: int) -> Tier | None:
        answer = client.generate(list(range(_PROMPT_TOKENS)), lora_task_id=task_id, sampling=Sampling(max_tokens=2))
        assert answer.usage
        return answer.usage.adapter_found_in

    with ThreadPoolExecutor(options.users) as users:
        return Counter(users.map(send, *zip(*requests, strict=True)))


def measure(options: argparse.Namespace, folder: Path) -> None:
    spec = read_spec(options.model)
    adapter_bytes = adapter_values(spec, _RANK) * _VALUE_BYTES
    kv_bytes = options.users * BLOCK_TOKENS * spec.kv_values_per_token * _VALUE_BYTES
    sizes = {
        "device_cache": options.on_device * adapter_bytes + kv_bytes,
        "host_cache": options.adapters * adapter_bytes,
        "max_model_len": 2 * BLOCK_TOKENS,
        "watermark": 0,
    }
    with deployment(folder, model=options.model, dtype="bfloat16", **sizes) as running, ExitStack() as clients:
        front = clients.enter_context(Client(running.address))
        replicas = [clients.enter_context(Client(replica.address)) for replica in running.replicas()]
        for task_id in range(options.adapters):
            front.upload_adapter(random_adapter(spec, _RANK, task_id, folder / "adapter"), lora_task_id=task_id)
        print(
            f"{options.adapters} adapters, and room for {options.on_device} on each of {len(replicas)} devices; "
            f"{options.users} users; {options.requests} requests after as many to warm up"
        )
        print(f"{'routing':<8}  {'device':>6}  {'host':>6}  {'disk':>6}")
        # Random routing goes first, so that routing by adapter starts from caches that are full of duplicates.
        for routing, targets in (("random", replicas), ("affinity", [front])):
            found_in(targets, options, seed=0)
            tiers = found_in(targets, options, seed=1)
            print(f"{routing:<8}", *(f"{tiers[tier] / options.requests:6.1%}" for tier in Tier), sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--adapters", type=int, default=64)
    parser.add_argument("--on-device", type=int, default=36, help="how many adapters fit in one device tier")
    parser.add_argument("--users", type=int, default=4)
    parser.add_argument("--requests", type=int, default=500)
    options = parser.parse_args()
    if not is_isolated():
        _ = Checkpoint(options.model).weight_files  # This downloads the model while there is still a network.
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.execv(LOCAL_CLUSTER, [LOCAL_CLUSTER, sys.executable, *sys.argv])
    with tempfile.TemporaryDirectory() as folder:
        measure(options, Path(folder))


if __name__ == "__main__":
    main()
