"""Measures the time that a full adapter store adds to a start, and the time to load a stored adapter."""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from servers import DEFAULT_MODEL

from lora_cache import Engine, Sampling
from lora_cache.engine import handle_of
from lora_cache.models.checkpoint import read_spec
from lora_cache.store.store import CONFIG, WEIGHTS, Store
from server.bench.adapters import random_adapter


def fill(folder: Path, count: int) -> None:
    """Repeats the store's one adapter under other ids, with hard links, so that it takes no more room."""
    with closing(Store(folder)) as store:
        (first,) = store.records.values()
    for lora_task_id in range(2, count + 1):
        record = replace(first, lora_task_id=lora_task_id, name=f"tenant-{lora_task_id}", folder=f"{lora_task_id:032x}")
        (folder / "weights" / record.folder).mkdir()
        for name in (CONFIG, WEIGHTS):
            os.link(folder / "weights" / first.folder / name, folder / "weights" / record.folder / name)
        (folder / "records" / f"{lora_task_id}.record").write_bytes(record.encode())


def forget_cached_records(folder: Path) -> None:
    """Drops the record files from Linux's page cache, as a reboot would. The folder's own entries stay cached."""
    os.sync()
    for path in (folder / "records").iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--adapters", type=int, default=10_000)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--work", help="a folder on the disk to measure")
    options = parser.parse_args()

    def start(store: Path | None) -> Engine:
        sizes = {"device_cache": "256MiB", "host_cache": "256MiB", "max_model_len": 256}
        return Engine(options.model, adapter_store=store, kernels=options.kernels, **sizes)

    with tempfile.TemporaryDirectory(dir=options.work) as work:
        folder = Path(work, "store")
        with start(folder) as engine:
            adapter = random_adapter(read_spec(options.model), options.rank, 0, Path(work, "adapter"))
            engine.upload_adapter(adapter, lora_task_id=1)
        fill(folder, options.adapters)

        cases = {"no store": None, "records cached": folder, "records on disk": folder}
        starts: dict[str, list[tuple[float, float]]] = {case: [] for case in cases}
        for _ in range(options.repeats):
            for case, store in cases.items():
                if case == "records on disk":
                    forget_cached_records(folder)
                began, cpu_began = time.perf_counter(), time.process_time()
                with start(store) as engine:
                    starts[case].append((time.perf_counter() - began, time.process_time() - cpu_began))
                    assert len(engine.list_adapters()) == (options.adapters if store else 0)
                    assert not engine.stats().host.adapter_bytes
        medians = {case: [*map(statistics.median, zip(*times, strict=True))] for case, times in starts.items()}
        print(f"Start with {options.adapters:,} stored adapters, median of {options.repeats}")
        for case, (seconds, cpu_seconds) in medians.items():
            added, cpu_added = seconds - medians["no store"][0], cpu_seconds - medians["no store"][1]
            print(f"  {case:16}{seconds:6.2f} s  adds {added:5.2f} s ({cpu_added:.2f} s of CPU)")

        with start(folder) as engine:
            for lora_task_id in range(1, 1 + (reads := min(20, options.adapters))):
                engine.generate([5], lora_task_id=lora_task_id, sampling=Sampling(max_tokens=1))
            milliseconds = 1000 * handle_of(engine).timings.disk_read.total_seconds / reads
            size = engine.get_adapter(1).size_bytes
            print(f"From the store's cached files to the host tier: {milliseconds:.1f} ms for {size:,} bytes")


if __name__ == "__main__":
    main()
