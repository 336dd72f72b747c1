"""Measures two effects of the cache: the watermark under memory pressure, and restoring a prefix from the host tier.

python benchmarks/cache_effects.py [watermark] [prefix]
"""

import argparse
import random
import time
from statistics import median

from servers import DEFAULT_MODEL, lora_cache_server

from lora_cache import Client, Sampling
from lora_cache.models.checkpoint import read_spec
from lora_cache.step.limits import BLOCK_TOKENS
from server.bench.driver import drive
from server.bench.targets import GrpcTarget
from server.bench.workloads import Request, User, random_prompt

_WATERMARKS = ("0", "1%", "5%")


def watermark(options: argparse.Namespace, vocab_size: int) -> None:
    """Sends requests of mixed lengths all at once, to a device tier that holds a third of them."""
    lengths, mean = random.Random(0), options.request_tokens // 2
    shapes = [[lengths.randint(mean // 2, 3 * mean // 2) for _ in range(2)] for _ in range(options.requests)]
    tier_tokens = max(sum(map(sum, shapes)) // 3, 3 * mean + 2 * BLOCK_TOKENS)
    print(f"{options.requests} requests of about {2 * mean} tokens, half of them output; a tier of {tier_tokens:,}")
    print(f"{'watermark':>9}  {'host tier':>9}  {'preemptions':>11}  {'tokens/s':>8}")
    for host_cache in options.host_cache:
        for size in _WATERMARKS:
            flags = ("--device-cache", f"{tier_tokens}tokens", "--host-cache", host_cache, "--watermark", size)
            with _serve(options, *flags) as server, Client(server.address) as client:
                users = [User([Request(None, random_prompt(prompt, vocab_size), output)]) for prompt, output in shapes]
                run = drive(GrpcTarget(client, vocab_size), users, [], stream=False)
                preemptions = client.stats().preemptions
            print(f"{size:>9}  {host_cache:>9}  {preemptions:11}  {run.tokens_per_second:8.1f}", flush=True)


def prefix(options: argparse.Namespace, vocab_size: int) -> None:
    """Times the first token after a prefix.

    The device tier holds one prompt, so each new prompt pushes the one before it out to the host tier.
    """
    tokens, blocks = options.prefix_tokens, options.prefix_tokens // BLOCK_TOKENS
    flags = (
        "--device-cache",
        f"{tokens + BLOCK_TOKENS}tokens",
        "--host-cache",
        f"{4 * (options.runs + 1) * tokens}tokens",
    )
    with _serve(options, *flags) as server, Client(server.address) as client:

        def first_token_seconds(prefix: list[int], cached_blocks: int) -> float:
            """Times a request, and exits unless exactly `cached_blocks` were reused, all from the host tier."""
            before, start = client.stats(), time.perf_counter()
            usage = client.generate(prefix + random_prompt(1, vocab_size), sampling=Sampling(max_tokens=1)).usage
            seconds, after = time.perf_counter() - start, client.stats()
            found = {
                "reused": usage.cached_prompt_tokens // BLOCK_TOKENS,
                "from the host tier": after.host.kv_blocks.hits - before.host.kv_blocks.hits,
                "from the device tier": after.device.kv_blocks.hits - before.device.kv_blocks.hits,
            }
            if list(found.values()) != [cached_blocks, cached_blocks, 0]:
                raise SystemExit(f"Expected {cached_blocks} blocks from the host tier, but the stats say {found}.")
            return seconds

        prefixes = [random_prompt(tokens, vocab_size) for _ in range(options.runs + 1)]
        # The first request warms the server up, and is left out.
        recomputed = median([first_token_seconds(each, 0) for each in prefixes][1:])
        restored = median([first_token_seconds(each, blocks) for each in prefixes][1:])
    ratio = recomputed / restored
    print(f"First token after a {tokens:,}-token prefix, median of {options.runs}:")
    print(f"  recomputed  {1000 * recomputed:8.1f} ms")
    print(f"  restored    {1000 * restored:8.1f} ms, all {blocks} blocks from the host tier")
    print(f"  {ratio:.1f}x sooner")


def _serve(options: argparse.Namespace, *flags: str):
    return lora_cache_server(options.model, "--kernels", options.kernels, *flags)


def main() -> None:
    effects = {"watermark": watermark, "prefix": prefix}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("effects", nargs="*", metavar="watermark|prefix", help="by default, both")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--requests", type=int, default=64, help="for the watermark")
    parser.add_argument("--request-tokens", type=int, default=96, help="their mean length, prompt and output")
    parser.add_argument(
        "--host-cache",
        nargs="+",
        default=["0"],
        help="host tiers to try the watermarks with; with none, a preempted request must recompute what it loses",
    )
    parser.add_argument("--prefix-tokens", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=3, help="for the prefix")
    options = parser.parse_args()
    if set(options.effects) - set(effects) or options.prefix_tokens % BLOCK_TOKENS:
        parser.error(f"the effects are {' and '.join(effects)}, and a prefix is a multiple of {BLOCK_TOKENS} tokens")
    vocab_size = read_spec(options.model).vocab_size
    for name in options.effects or effects:
        effects[name](options, vocab_size)


if __name__ == "__main__":
    main()
