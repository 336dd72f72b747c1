"""Measures how fast a large adapter uploads to an idle server, and how an upload slows requests that are decoding.

python benchmarks/upload.py
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

from servers import DEFAULT_MODEL, lora_cache_server

from lora_cache import Client, Sampling
from lora_cache.errors import RequestCancelledError
from lora_cache.models.checkpoint import read_spec
from server.bench.adapters import adapter_values, random_adapter

_WATCH_SECONDS = 2.0


def upload(client: Client, folder: Path) -> tuple[float, float]:
    """Uploads the adapter, and returns the start and end times.

    The adapter is then deleted, because the server would skip its final copy if it already had the same weights.
    """
    start = time.perf_counter()
    adapter = client.upload_adapter(folder)
    end = time.perf_counter()
    client.delete_adapter(adapter.lora_task_id)
    return start, end


def beside_requests(client: Client, folder: Path, requests: int, runs: int) -> None:
    sampling = Sampling(max_tokens=client.stats().models[0].max_model_len - 8, ignore_eos=True)
    running = [client.submit([index + 1] * 8, sampling=sampling) for index in range(requests)]
    arrivals: list[list[tuple[float, int]]] = [[] for _ in running]

    def watch(index: int) -> None:
        try:
            for delta in running[index]:
                arrivals[index].append((time.perf_counter(), len(delta.token_ids)))
        except RequestCancelledError:
            return
        raise SystemExit("A request ended before the uploads did: lower --runs.")

    with ThreadPoolExecutor(requests) as threads:
        watching = [threads.submit(watch, index) for index in range(requests)]
        try:
            while not all(arrivals) and not any(each.done() for each in watching):
                time.sleep(0.05)
            start = time.perf_counter()
            time.sleep(_WATCH_SECONDS)
            windows = {"no upload": [(start, time.perf_counter())]}
            windows["during an upload"] = [upload(client, folder) for _ in range(runs)]
        finally:
            for generation in running:
                generation.cancel()
        for each in watching:
            each.result()

    print(f"{requests} requests decoding:")
    for name, spans in windows.items():
        seconds = sum(end - start for start, end in spans)
        tokens, pauses = 0, []
        for start, end in spans:
            for stream in arrivals:
                inside = [(moment, count) for moment, count in stream if start <= moment <= end]
                tokens += sum(count for _, count in inside)
                pauses += [later - moment for moment, later in pairwise([start, *(at for at, _ in inside), end])]
        print(
            f"  {name:17} {tokens / seconds:7.1f} tokens/s over {seconds / len(spans):.2f} s; "
            f"longest wait for a token {1000 * max(pauses):.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--megabytes", type=int, default=100, help="the size of the adapter's float16 file")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--requests", type=int, default=4, help="how many decode beside the upload; 0 skips that part")
    options = parser.parse_args()

    spec = read_spec(options.model)
    rank = -(-options.megabytes * 10**6 // (2 * adapter_values(spec, 1)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_adapter(spec, rank, 0, Path(scratch))
        megabytes = (folder / "adapter_model.safetensors").stat().st_size / 1e6
        flags = ("--host-cache", f"{3 * options.megabytes + 100}MB")
        with lora_cache_server(options.model, *flags) as server, Client(server.address) as client:
            print(f"A rank {rank} adapter of {megabytes:.1f} MB in float16, served in {client.stats().models[0].dtype}")
            idle_peak_bytes = server.peak_resident_bytes()
            rates = [megabytes / (end - start) for start, end in (upload(client, folder) for _ in range(options.runs))]
            each = ", ".join(f"{rate:.0f}" for rate in rates)
            print(f"To an idle server: median {median(rates):.0f} MB/s ({each})")
            print(f"Peak resident memory rose by {(server.peak_resident_bytes() - idle_peak_bytes) / 1e6:.0f} MB")
            if options.requests:
                beside_requests(client, folder, options.requests, options.runs)


if __name__ == "__main__":
    main()
