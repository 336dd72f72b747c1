"""How busy the engine keeps a device whose steps take a fixed time, with overlap and without. No GPU is needed.

    python benchmarks/overlap.py

The engine, the tokenizer, the step's tables and the HTTP front are the real ones. The device is a stand-in that only
keeps time, so the figures leave out the host time of CUDA's own calls. Every request has its own adapter.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import torch
from servers import DEFAULT_MODEL, HOST

from lora_cache import Engine, Sampling
from lora_cache.executor.step import LaunchedStep
from lora_cache.executor.tiers import RamTiers
from lora_cache.kernels.triton.launch_table import LaunchSettings
from lora_cache.kernels.triton.tables import Tiler
from lora_cache.memory_plan import MemoryPlan
from lora_cache.models.checkpoint import read_spec
from lora_cache.step.batch import Batch
from lora_cache.step.plan import StepPlan
from lora_cache.step.result import Choice, plain_choice
from server.bench.adapters import uploaded_adapters
from server.bench.driver import drive
from server.bench.targets import OpenAiTarget
from server.bench.workloads import Load, Workload, make_users
from server.fronts import Fronts
from server.gc_tuning import tune_gc_for_serving

EMBEDDED_REQUESTS, HTTP_STREAMS = 256, 64
H100_PROCESSORS = 132


class StandInExecutor:
    """A device that runs its steps one after another, each for `step_seconds`, and samples random tokens."""

    def __init__(self, memory: MemoryPlan, step_seconds: float) -> None:
        spec, limits = memory.models[0].spec, memory.models[0].limits
        self.overlaps = True
        self.failure = Future()
        self.tiers = RamTiers(memory.device_cache_bytes, memory.host_cache_bytes)
        self.step_seconds = step_seconds
        self.step_ends: list[float] = []
        self._tiler = Tiler(
            spec, limits, LaunchSettings(), H100_PROCESSORS, decode_tokens=4, prefill_tokens=32, value_bytes=2
        )
        self._vocab_size, self._random = spec.vocab_size, np.random.default_rng(0)
        self._last_step: LaunchedStep | None = None

    def launch(self, plan: StepPlan) -> LaunchedStep:
        self._last_step = LaunchedStep(plan, self._last_step, self._forward, self._sample)
        return self._last_step

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def close(self) -> None:
        self.tiers.close()

    def busy_share(self, work: Callable[[], object]) -> float:
        """The share of the time that the device works, from the start of the work's first step to its last's end."""
        self.step_ends = []
        work()
        return len(self.step_ends) * self.step_seconds / (self.step_ends[-1] - self.step_ends[0] + self.step_seconds)

    def _forward(self, model_index: int, batch: Batch, last_tokens: torch.Tensor | None) -> None:
        self._tiler.tile(batch)
        self.step_ends.append(max([time.perf_counter(), *self.step_ends[-1:]]) + self.step_seconds)

    def _sample(self, logits: None, rows: Sequence[object]) -> "StandInChoices":
        self.step_ends[-1] = max(self.step_ends[-1], time.perf_counter())  # the device waits if it is told late
        return StandInChoices(self._random.integers(self._vocab_size, size=len(rows)).tolist(), self.step_ends[-1])


class StandInChoices:
    token_ids = torch.zeros(0)

    def __init__(self, token_ids: list[int], ready_at: float) -> None:
        self._sampled, self._ready_at = token_ids, ready_at

    def wait(self) -> list[Choice]:
        time.sleep(max(self._ready_at - time.perf_counter(), 0))
        return list(map(plain_choice, self._sampled))


def run_embedded(engine: Engine, load: Load, vocab_size: int, adapters: list[str]) -> None:
    sampling = Sampling(max_tokens=load.output_tokens, ignore_eos=True)
    requests = [user.requests[0] for user in make_users(Workload.DISTINCT, load, vocab_size)]
    running = [
        engine.submit(each.prompt, lora_task_id=int(adapters[each.adapter]), sampling=sampling) for each in requests
    ]
    for generation in running:
        generation.result()


def run_streams(url: str, load: Load, vocab_size: int, adapters: list[str]) -> None:
    drive(OpenAiTarget(url), make_users(Workload.DISTINCT, load, vocab_size), adapters)


def report(name: str, executor: StandInExecutor, rounds: int, work: Callable[[], object]) -> None:
    shares: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(rounds):
        for executor.overlaps, measured in shares.items():
            measured.append(executor.busy_share(work))
    for overlaps, measured in shares.items():
        print(
            f"{name}, {'with' if overlaps else 'without'} overlap: busy {statistics.harmonic_mean(measured):.1%} "
            f"of the time ({min(measured):.1%} to {max(measured):.1%} by round)",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer and its shapes")
    parser.add_argument("--step-ms", type=float, default=8)
    parser.add_argument("--output-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    spec, executors = read_spec(options.model), []

    def start_stand_in(checkpoints: object, memory: MemoryPlan) -> StandInExecutor:
        executors.append(StandInExecutor(memory, options.step_ms / 1000))
        return executors[0]

    # The KV is never written, so its tier takes no RAM. The host tier has room only for the adapters, so that no
    # block is saved to it: the stand-in would make that copy on the engine's thread, where a GPU makes it by itself.
    sizes = {"device_cache": "8GiB", "host_cache": "160MiB", "max_batch_tokens": 2048}
    with mock.patch("lora_cache.engine.engine.start_executor", start_stand_in):
        engine = Engine(options.model, device="cpu", **sizes)
    embedded, streams = (Load(users=n, output_tokens=options.output_tokens) for n in (EMBEDDED_REQUESTS, HTTP_STREAMS))
    with engine, uploaded_adapters(engine, spec, [1] * EMBEDDED_REQUESTS) as adapters:
        name, work = (
            f"{EMBEDDED_REQUESTS} embedded requests",
            partial(run_embedded, engine, embedded, spec.vocab_size, adapters),
        )
        report(name, executors[0], options.rounds, work)
        tune_gc_for_serving()  # as `serve` does
        report(f"{name} with the garbage collector tuned", executors[0], options.rounds, work)
        with (
            Fronts(HOST, 0, http_port=0) as fronts,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        ):
            fronts.serve(engine)
            call = run_streams, fronts.http_url, streams, spec.vocab_size, adapters
            report(f"{HTTP_STREAMS} HTTP streams", executors[0], options.rounds, lambda: clients.submit(*call).result())


if __name__ == "__main__":
    main()
