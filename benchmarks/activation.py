"""Measures how much sooner activated adapters reach their first token than plain ones, on a context that the base read.

Both kinds have the same weights and get the same prompt: the context, and then the invocation. All the adapters of a
kind are asked at once. Each round has a new context.

python benchmarks/activation.py
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from servers import DEFAULT_MODEL, lora_cache_server

from lora_cache import Client, Sampling
from lora_cache.models.checkpoint import read_spec
from lora_cache.models.spec import ModelSpec
from lora_cache.step.limits import BLOCK_TOKENS
from server.bench.adapters import random_adapter
from server.bench.workloads import random_prompt

INVOCATION = [11, 12, 13, 14]
ONE_TOKEN = Sampling(max_tokens=1)


def upload(client: Client, spec: ModelSpec, rank: int, seed: int, invocation: list[int] | None) -> int:
    with tempfile.TemporaryDirectory() as folder:
        config = random_adapter(spec, rank, seed, Path(folder)) / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"alora_invocation_tokens": invocation}))
        return client.upload_adapter(folder).lora_task_id


def first_token_seconds(client: Client, task_ids: list[int], prompt: list[int], cached_tokens: int) -> list[float]:
    """Times a request to each adapter, and exits unless each of them reused exactly `cached_tokens`."""

    def ask(task_id: int) -> float:
        usage = client.generate(prompt, lora_task_id=task_id, sampling=ONE_TOKEN).usage
        if usage.cached_prompt_tokens != cached_tokens:
            raise SystemExit(f"Expected {cached_tokens} cached tokens, but there were {usage.cached_prompt_tokens}.")
        return time.perf_counter() - start

    with ThreadPoolExecutor(len(task_ids)) as threads:
        start = time.perf_counter()
        return list(threads.map(ask, task_ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context-tokens", type=int, default=1024)
    parser.add_argument("--adapters", type=int, default=8, help="of each kind")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    spec, tokens = read_spec(options.model), options.context_tokens
    with lora_cache_server(options.model, "--device-cache", "1GiB") as server, Client(server.address) as client:
        task_ids = {
            kind: [upload(client, spec, options.rank, seed, invocation) for seed in range(options.adapters)]
            for kind, invocation in (("plain", None), ("activated", INVOCATION))
        }
        for ids in task_ids.values():  # This warms the server up, and brings the adapters to the device tier.
            first_token_seconds(client, ids, INVOCATION, 0)
        rounds: dict[str, list[list[float]]] = {kind: [] for kind in task_ids}
        for _ in range(options.rounds):
            context = random_prompt(tokens, spec.vocab_size)
            client.generate(context, sampling=ONE_TOKEN)
            for kind, cached_tokens in (("activated", tokens - tokens % BLOCK_TOKENS), ("plain", 0)):
                rounds[kind].append(first_token_seconds(client, task_ids[kind], context + INVOCATION, cached_tokens))

    print(f"First tokens of {options.adapters} rank-{options.rank} adapters, after the base read {tokens:,} tokens:")
    print(f"{'':10}{'plain':>12}{'activated':>12}{'sooner':>9}")
    for name, pick in (("earliest", min), ("median", median), ("latest", max)):
        plain, activated = (median(map(pick, rounds[kind])) for kind in task_ids)
        print(f"{name:10}{1000 * plain:9.0f} ms{1000 * activated:9.0f} ms{plain / activated:8.1f}x")


if __name__ == "__main__":
    main()
