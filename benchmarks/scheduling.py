"""What the scheduler and the pool cost in Python time, and what placement costs in bytes. No model is needed.

    python benchmarks/scheduling.py

Times are this thread's CPU time. Sizes are those of Llama-3.1-8B in 16 bits.
"""

import argparse
from itertools import count
from random import Random
from time import thread_time

import numpy as np

from kv.entry import Entry
from kv.pool import Outcome, Pool
from lora_cache.adapters.layout import AdapterDescription, Layout
from lora_cache.catalog.catalog import Catalog
from lora_cache.scheduler.scheduler import Scheduler
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BatchLimits
from lora_cache.step.plan import ScheduledModel
from lora_cache.step.result import Choice, StepResult
from server.gc_tuning import tune_gc_for_serving

GIB = 2**30
ALIGNMENT_BYTES = 256
BLOCK_BYTES = 2 * 2**20
ALL_LINEAR_ROW_BYTES = 5_242_880
Q_V_ROW_BYTES = 851_968
ATTENTION_ROW_BYTES = 1_703_936


class Server:
    """The engine's loop without a model. Copies end at once, and every finished request is replaced."""

    def __init__(
        self, device_bytes: int, shapes: list[list[int]], running: int, prompt_tokens: int, output_tokens: int
    ) -> None:
        self.pool = Pool(device_bytes, sum(map(sum, shapes)) + device_bytes, ALIGNMENT_BYTES)
        limits = BatchLimits(max_batch_size=running, max_batch_tokens=8192, max_model_len=8192)
        self._model = model = ScheduledModel(0, "model", BLOCK_BYTES, limits)
        catalog = Catalog(self.pool, [model])
        self.scheduler = Scheduler(self.pool, catalog, watermark_bytes=device_bytes // 100, max_waiting=running)
        for lora_task_id, rows in enumerate(shapes):
            layout = Layout(np.zeros((1, 4), np.int64), np.ones(1, np.float32), tuple(rows), len(rows))
            description = AdapterDescription(
                digest=str(lora_task_id), layout=layout, piece_bytes=tuple(rows), target_modules=()
            )
            upload = catalog.begin_upload(description, model, lora_task_id=lora_task_id, name="", replace=False, now=0)
            catalog.finish_upload(upload, now=0)

        self.moved_bytes = self.loaded_bytes = 0
        self._adapters, self._prompt_tokens, self._output_tokens = len(shapes), prompt_tokens, output_tokens
        self._random, self._ids = Random(0), count()
        self._tokens_left: dict[int, int] = {}
        for _ in range(running):
            self._submit()

    def step(self) -> tuple[float, float]:
        """The seconds spent planning (all that comes before the kernels, tables included), and in the whole step."""
        started = thread_time()
        transfers = self.scheduler.prepare(now=0)
        for copy in transfers.copies:
            self.scheduler.copy_finished(copy)
        plan = self.scheduler.plan()
        build_batch(plan.spans)
        planning_seconds = thread_time() - started
        sampling = [span.request_id for span in plan.spans if span.output_rows]
        self.scheduler.commit(plan, StepResult(sampled=dict.fromkeys(sampling, (Choice(7),))), seconds=0, now=0)
        finished = [request_id for request_id in sampling if self._tokens_left[request_id] == 1]
        for request_id in finished:
            self.scheduler.finish(request_id)
        seconds = thread_time() - started

        for request_id in sampling:
            self._tokens_left[request_id] -= 1
        for _ in finished:
            self._submit()
        self.moved_bytes += sum(run.size_bytes for run in transfers.moves)
        self.loaded_bytes += sum(run.size_bytes for copy in transfers.copies if copy.to_device for run in copy.runs)
        return planning_seconds, seconds

    def fill(self) -> None:
        """Runs until the device tier is full of cached KV, as it is in a server that has been up for a while."""
        while not self.pool.device.ledger.blocks.evictions:
            self.step()

    def _submit(self) -> None:
        request_id, random = next(self._ids), self._random
        request = self.scheduler.add(
            request_id,
            [request_id] * random.randint(self._prompt_tokens // 2, self._prompt_tokens * 3 // 2),
            model=self._model,
            max_tokens=random.randint(self._output_tokens // 2, self._output_tokens * 3 // 2),
            lora_task_id=random.randrange(self._adapters),
            salt="",
            now=0,
        )
        self._tokens_left[request_id] = request.max_tokens


def step_milliseconds(running: int, output_tokens: int, steps: int) -> np.ndarray:
    """Prompts of about 256 tokens on 1,000 adapters of rank 16, in a tier that is always evicting and offloading."""
    device_bytes = GIB + running * (16 * ALL_LINEAR_ROW_BYTES + (256 + output_tokens) // 16 * BLOCK_BYTES)
    server = Server(device_bytes, [[ALL_LINEAR_ROW_BYTES] * 16] * 1000, running, 256, output_tokens)
    server.fill()
    return 1e3 * np.array([server.step() for _ in range(steps)]).T


def operation_microseconds(entries: int, operations: int) -> float:
    """An operation is a hit at random, then a new block that evicts the oldest. Both tiers are full."""
    pool, random, keys = Pool(entries * BLOCK_BYTES, entries * BLOCK_BYTES, ALIGNMENT_BYTES), Random(0), count()
    blocks: list[Entry] = []

    def operate() -> None:
        if blocks and (hit := blocks[-random.randint(1, min(len(blocks), entries // 2))]).on_device:
            pool.acquire([hit])
            pool.release([hit])
        blocks.append(Entry((BLOCK_BYTES,), is_adapter=False))
        outcome = pool.acquire(blocks[-1:], urgent=True)
        assert outcome is Outcome.GRANTED
        pool.release([pool.publish(blocks[-1], next(keys).to_bytes(32))])
        pool.save_ahead(BLOCK_BYTES)
        for copy in pool.take_transfers().copies:
            pool.copy_finished(copy)

    while not pool.host.ledger.blocks.evictions:
        operate()
    started = thread_time()
    for _ in range(operations):
        operate()
    return 1e6 * (thread_time() - started) / operations


def placement_costs(row_bytes: list[int], steps: int) -> tuple[float, float]:
    """Bytes moved for each one loaded, and the share left idle, in 8 GiB churned by 500 adapters of ranks 8 to 64."""
    random = Random(0)
    shapes = [[random.choice(row_bytes)] * random.choice((8, 16, 32, 64)) for _ in range(500)]
    server = Server(8 * GIB, shapes, running=16, prompt_tokens=64, output_tokens=64)
    server.fill()
    server.moved_bytes = server.loaded_bytes = 0
    idle = []
    for _ in range(steps):
        server.step()
        idle.append(server.pool.device.ledger.free_bytes / (8 * GIB))
    return server.moved_bytes / server.loaded_bytes, sum(idle) / len(idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    tune_gc_for_serving()  # as `serve` does once it has started
    # With outputs of 256 tokens, a full batch also admits a request and loads its adapter in nearly every step.
    for running, output_tokens in ((1, 256), (256, 2048), (256, 256)):
        planning, whole = step_milliseconds(running, output_tokens, steps)
        for part, times in (("planning", planning), ("with commit", whole)):
            print(
                f"{running:3} running, outputs of {output_tokens:4}, {part:11}: mean {times.mean():.3f} ms, "
                f"median {np.median(times):.3f} ms, 99th percentile {np.percentile(times, 99):.3f} ms"
            )

    small, large = (operation_microseconds(entries, 10 * steps) for entries in (10_000, 100_000))
    print(f"a pool operation: {small:.1f} us at 10,000 entries, {large:.1f} us at 100,000 ({large / small:.2f}x)")

    mixes = {"the same": [ALL_LINEAR_ROW_BYTES], "mixed": [ALL_LINEAR_ROW_BYTES, ATTENTION_ROW_BYTES, Q_V_ROW_BYTES]}
    for name, row_bytes in mixes.items():
        moved, idle = placement_costs(row_bytes, 5 * steps)
        print(f"placement with {name} targets: {moved:.2f} bytes moved for each one loaded, {idle:.1%} idle")


if __name__ == "__main__":
    main()
