"""How well a server with `--tenants` keeps its tenants apart, and what that costs.

    python benchmarks/fairness.py

A flood keeps several requests under way, each with a long prompt of its own and many choices. Two servers run side by
side, one with tenants and one without, and only one of them is busy at a time.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from random import Random

import httpx2
import numpy as np
from servers import DEFAULT_MODEL, HOST, free_port, lora_cache_server

WEIGHTS = {"light": 1, "one": 1, "three": 3}  # Each tenant's key is its name.
FLOOD_CALLS = 6
LIGHT_PROMPT_TOKENS = 16


class Load:
    """Sends completions to one server. Every prompt is new, so none is found in the prefix cache."""

    def __init__(self, port: int, options: argparse.Namespace) -> None:
        self._client = httpx2.AsyncClient(base_url=f"http://{HOST}:{port}", timeout=None, trust_env=False)
        self._options, self._random = options, Random(0)

    async def wait_until_ready(self) -> None:
        """A server refuses a call without a key even while it loads, so only its health says that it is ready."""
        while (await self._client.get("/health")).is_error:
            await asyncio.sleep(0.1)

    async def complete(self, tenant: str, prompt_tokens: int, max_tokens: int = 1, choices: int = 1) -> int:
        """Returns the request's prompt and output tokens."""
        prompt = [self._random.randrange(10, 250) for _ in range(prompt_tokens)]
        body = {"model": self._options.model, "prompt": prompt, "max_tokens": max_tokens, "n": choices}
        body |= {"temperature": 0, "ignore_eos": True}
        reply = await self._client.post("/v1/completions", json=body, headers={"authorization": f"Bearer {tenant}"})
        return reply.raise_for_status().json()["usage"]["total_tokens"]

    async def seconds(self, tenant: str, prompt_tokens: int) -> float:
        """Returns the time to the first and only token of a request."""
        start = time.perf_counter()
        await self.complete(tenant, prompt_tokens)
        return time.perf_counter() - start

    async def heavy_call(self, tenant: str) -> int:
        return await self.complete(tenant, self._options.prompt_tokens, self._options.max_tokens, self._options.n)

    @asynccontextmanager
    async def flood(self, *tenants: str) -> AsyncIterator[dict[str, list[tuple[float, int]]]]:
        """Yields each tenant's history: when each of its requests ended, and its tokens until then."""
        histories: dict[str, list[tuple[float, int]]] = {tenant: [] for tenant in tenants}

        async def repeat(tenant: str) -> None:
            history = histories[tenant]
            while True:
                tokens = await self.heavy_call(tenant)
                history.append((time.perf_counter(), tokens + (history[-1][1] if history else 0)))

        tasks = [asyncio.create_task(repeat(tenant)) for tenant in tenants for _ in range(FLOOD_CALLS)]
        yield histories
        for task in tasks:
            if not task.cancel():
                task.result()  # It can only have ended with an error.
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.complete("light", 1)  # This waits for the step that is under way.

    async def tokens_per_second(self) -> float:
        """Times a fixed amount of work from both flooding tenants, from an idle server to an idle server."""
        start = time.perf_counter()
        tokens = await asyncio.gather(*map(self.heavy_call, ["one", "three", "three"]))
        return sum(tokens) / (time.perf_counter() - start)

    async def close(self) -> None:
        await self._client.aclose()


async def light_latency(load: Load, options: argparse.Namespace) -> None:
    await load.seconds("one", options.step_tokens)  # The first step touches memory for the first time.
    # A full step is timed as the mean over a flood's prompt, because attention makes later steps slower.
    steps = max(options.prompt_tokens // options.step_tokens, 1)
    step = statistics.median([await load.seconds("one", steps * options.step_tokens) / steps for _ in range(3)])
    waits, random = [], Random(0)
    async with load.flood("three"):
        end = time.perf_counter() + options.seconds
        while time.perf_counter() < end:
            await asyncio.sleep(step * random.random())
            waits.append(await load.seconds("light", LIGHT_PROMPT_TOKENS) / step)
    print(
        f"a light tenant's time to first token, in full steps of {step:.3f} s: median {np.median(waits):.2f}, "
        f"99th percentile {np.percentile(waits, 99):.2f}, most {max(waits):.2f}, of {len(waits)} requests"
    )


async def shares(load: Load, options: argparse.Namespace) -> None:
    """Each tenant's rate is the slope of its finished tokens over time, which needs no count of unfinished requests."""
    async with load.flood("one", "three") as ends:
        await asyncio.sleep(options.seconds)
    if len(ends["one"]) < 3:
        raise SystemExit("too few requests ended to measure the shares: raise --seconds")
    one, three = (statistics.linear_regression(*zip(*points, strict=True)).slope for points in ends.values())
    print(
        f"floods of weights 1 and 3: {one:.0f} and {three:.0f} tokens/s, a ratio of {three / one:.2f} "
        f"({three / one / 3 - 1:+.1%}), from {len(ends['one'])} and {len(ends['three'])} requests"
    )


async def throughput(with_tenants: Load, without: Load, rounds: int) -> None:
    await without.heavy_call("one")
    rates: dict[Load, list[float]] = {with_tenants: [], without: []}
    for index in range(rounds):
        for load in [*rates][:: -1 if index % 2 else 1]:
            rates[load].append(await load.tokens_per_second())
    ratios = [first / second for first, second in zip(*rates.values(), strict=True)]
    print(
        f"throughput: {statistics.median(rates[with_tenants]):.0f} tokens/s with tenants and "
        f"{statistics.median(rates[without]):.0f} without; the median ratio of {rounds} rounds is "
        f"{statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"
    )


async def measure(ports: list[int], options: argparse.Namespace) -> None:
    with_tenants, without = (Load(port, options) for port in ports)
    await with_tenants.wait_until_ready()
    await light_latency(with_tenants, options)
    await shares(with_tenants, options)
    await throughput(with_tenants, without, options.rounds)
    await asyncio.gather(with_tenants.close(), without.close())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=float, default=60, help="for the light tenant, and again for the shares")
    parser.add_argument("--rounds", type=int, default=4, help="for the throughput")
    parser.add_argument("--step-tokens", type=int, default=256, help="the servers' --max-batch-tokens")
    parser.add_argument("--prompt-tokens", type=int, default=769, help="of a flood's requests")
    parser.add_argument("--max-tokens", type=int, default=4, help="of a flood's requests")
    parser.add_argument("-n", type=int, default=32, help="the choices of a flood's requests")
    options = parser.parse_args()

    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tenants.toml")
        file.write_text("".join(f'[tenants.{name}]\nkeys = ["{name}"]\nweight = {w}\n' for name, w in WEIGHTS.items()))
        ports = []
        for flags in (("--tenants", file), ()):
            ports.append(free_port())
            sizes = "--max-batch-tokens", options.step_tokens, "--max-batch-size", 2 * options.n
            stack.enter_context(lora_cache_server(options.model, "--http-port", ports[-1], *sizes, *flags))
        asyncio.run(measure(ports, options))


if __name__ == "__main__":
    main()
