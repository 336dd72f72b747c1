"""Measures the throughput that is lost when a router scrapes /metrics every 50 ms.

Requests decode without a break, while short windows with and without scrapes alternate, so that drift cancels out.
"""

import argparse
import re
import socket
import time
from bisect import bisect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import mean, median, stdev

from servers import DEFAULT_MODEL, HOST, free_port, lora_cache_server

from lora_cache import Client, Sampling
from lora_cache.models.checkpoint import read_spec
from server.bench.adapters import uploaded_adapters
from server.bench.workloads import random_prompt

_PERIOD_SECONDS = 0.05
_WINDOW_PERIODS = 10


def scrape(router: socket.socket) -> None:
    """Fetches /metrics on a bare socket. That takes little CPU, as a real router would not use the server's cores."""
    router.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
    head, _, page = router.recv(1 << 20).partition(b"\r\n\r\n")
    page += router.recv(int(re.search(rb"content-length: (\d+)", head)[1]) - len(page), socket.MSG_WAITALL)
    if b"vllm:num_requests_running" not in page:
        raise SystemExit("A scrape failed.")


def costs_in_one_run(
    client: Client, adapters: list[str], tokens: int, vocab_size: int, router: socket.socket
) -> Iterator[float]:
    """Yields the share of throughput that each scraped window loses against the two windows beside it.

    One of the requests is streamed, which shows when each step ends.
    """
    sampling, step_ends = Sampling(max_tokens=tokens, ignore_eos=True), []
    requests = [
        {"prompt": random_prompt(8, vocab_size), "lora_task_id": int(each), "sampling": sampling} for each in adapters
    ]

    def watch() -> None:
        for delta in client.stream(**requests[0]):
            step_ends.extend([time.perf_counter()] * len(delta.token_ids))

    with ThreadPoolExecutor(len(requests)) as threads:
        calls = [threads.submit(watch), *(threads.submit(client.generate, **each) for each in requests[1:])]
        while len(step_ends) < 5 and not calls[0].done():  # This waits until every prompt is computed.
            time.sleep(_PERIOD_SECONDS)
        edges = [time.perf_counter()]
        while not calls[0].done():
            for period in range(1, _WINDOW_PERIODS + 1):
                if len(edges) % 2 == 0:
                    scrape(router)
                time.sleep(max(0, edges[-1] + period * _PERIOD_SECONDS - time.perf_counter()))
            edges.append(time.perf_counter())
        for call in calls:
            call.result()

    def steps_by(moment: float) -> float:
        index = bisect(step_ends, moment)
        return index + (moment - step_ends[index - 1]) / (step_ends[index] - step_ends[index - 1])

    edges = [edge for edge in edges if edge < step_ends[-1]]
    rates = [(steps_by(end) - steps_by(start)) / (end - start) for start, end in pairwise(edges)]
    for scraped in range(1, len(rates) - 1, 2):
        yield 1 - 2 * rates[scraped] / (rates[scraped - 1] + rates[scraped + 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--users", type=int, default=32, help="each with an adapter of its own")
    parser.add_argument("--adapters", type=int, default=0, help="of rank 1, idle on the device")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=8)
    options = parser.parse_args()
    spec, port, costs = read_spec(options.model), free_port(), []
    flags = "--http-port", port, "--device-cache", "3GiB", "--host-cache", "3GiB"
    with (
        lora_cache_server(options.model, *flags) as server,
        Client(server.address) as client,
        uploaded_adapters(client, spec, [16] * options.users + [1] * options.adapters) as adapters,
    ):
        for adapter in adapters:
            client.generate([1], lora_task_id=int(adapter), sampling=Sampling(max_tokens=1))
        for _ in range(options.runs):
            with socket.create_connection((HOST, port)) as router:
                costs += costs_in_one_run(client, adapters[: options.users], options.tokens, spec.vocab_size, router)
    cost, error = mean(costs), stdev(costs) / len(costs) ** 0.5
    print(
        f"Scraping costs {cost:.1%} of throughput (standard error {error:.1%}, median {median(costs):.1%}, "
        f"{len(costs)} windows)"
    )


if __name__ == "__main__":
    main()
