"""Measures the machine, this server and its peers in one run, and prints the ratios between them.

    python benchmarks/compare.py --llama-server PATH --quantize int4 --chart docs/throughput.svg

Use an idle Linux machine. Only one server runs at a time, and only ratios within a run mean anything.
"""

import argparse
import json
import random
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from statistics import median

import psutil
from hardware import measure_hardware
from scorecard import BOUND, LIMIT, LLAMA, LLAMA_FORMATS, OURS, PEFT, Figures, draw_chart, print_ratios, ratios
from servers import DEFAULT_MODEL, RunningServer, lora_cache_server

from lora_cache import Client, Sampling
from lora_cache.memory_plan import plan_memory
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.settings import Settings
from lora_cache.units import GIB, MIB
from server.bench.adapters import adapter_values, random_adapter, uploaded_adapters
from server.bench.driver import Run, drive, summarise, warm_up
from server.bench.targets import GrpcTarget, Target
from server.bench.workloads import (
    BATCH_WORKLOADS,
    RANK,
    Load,
    Request,
    User,
    Workload,
    batch_adapters,
    make_users,
    random_prompt,
    zipf_choices,
)

ROWS = (*map(str, BATCH_WORKLOADS), "long", "zipf", "start", "check")
_RUNTIME_BYTES = GIB
_ZIPF_RANK, _ZIPF_REQUESTS_PER_USER = 4, 2


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.checkpoint = Checkpoint(options.model)
        self.spec = self.checkpoint.spec
        self.load = Load(users=options.users, prompt_tokens=options.prompt_tokens, output_tokens=options.output_tokens)
        self.workloads = [workload for workload in BATCH_WORKLOADS if workload in options.rows]
        self.settings = self._with_room(
            Settings(device="cpu", dtype="bfloat16", quantize=options.quantize, kernels=options.kernels)
        )
        self.folder = options.work / options.model.strip("/.").replace("/", "--")
        self.figures: Figures = {}
        self.notes: dict[str, object] = {}
        self.started_at = time.perf_counter()

    @cached_property
    def adapter_folders(self) -> list[Path]:
        folders = [self.folder / f"adapter-{seed}" for seed in range(self.load.users)]
        for seed, folder in enumerate(folders):
            if not (folder / "adapter_config.json").exists():  # The config is written last.
                random_adapter(self.spec, RANK, seed, folder)
        return folders

    @cached_property
    def gguf_files(self) -> list[Path]:
        from llama_peer import convert

        return convert(self.checkpoint, self.adapter_folders, self.folder)

    @cached_property
    def llama_files(self) -> list[Path]:
        from llama_peer import quantised

        (model, *adapters), quantize = self.gguf_files, self.options.quantize
        return [quantised(self.options.llama_server, model, LLAMA_FORMATS[quantize]) if quantize else model, *adapters]

    def check_llama(self) -> None:
        """Checks that both servers compute the same thing. It uses 16-bit weights, since each quantises differently."""
        from llama_peer import check_same_work, llama_server

        prompt, ours = random_prompt(8, self.spec.vocab_size), {}
        sampling = Sampling(max_tokens=1, ignore_eos=True, logprobs=True, top_logprobs=20)
        with self._serve(replace(self.settings, quantize=None)) as server, Client(server.address) as client:
            for adapter in (None, 0, self.load.users - 1):
                task_id = None if adapter is None else client.upload_adapter(self.adapter_folders[adapter]).lora_task_id
                ours[adapter] = client.generate(prompt, lora_task_id=task_id, sampling=sampling).top_logprobs[0]
        flags = shlex.split(self.options.llama_flags)
        with llama_server(self.options.llama_server, self.gguf_files, slots=1, slot_tokens=9, flags=flags) as target:
            self.note("llama.cpp's log-probabilities differ by", check_same_work(target, prompt, ours))

    def measure_starts(self) -> None:
        """Times a start that compiles the kernels, and one that finds them cached. The weights are downloaded first."""
        with self.checkpoint.tensors(), tempfile.TemporaryDirectory() as empty:
            for row in ("first-start", "later-start"):
                with self._serve(self.settings, NUMBA_CACHE_DIR=empty) as server:
                    self.record(row, OURS, [server.ready_seconds], "s")

    def measure_ours(self) -> None:
        with self._serve(self.settings) as server, Client(server.address) as client:
            adapters = [str(client.upload_adapter(folder).lora_task_id) for folder in self.adapter_folders]
            target = GrpcTarget(client, self.spec.vocab_size)
            self._measure_workloads(OURS, target, adapters, self.workloads)
            self._measure_long(OURS, target)
            self._record_memory("memory", server, self.settings)

    def measure_llama(self) -> None:
        from llama_peer import llama_server

        options, load = self.options, self.load

        def serve(slots: int, prompt_tokens: int):
            tokens, flags = prompt_tokens + load.output_tokens, shlex.split(options.llama_flags)
            return llama_server(options.llama_server, self.llama_files, slots=slots, slot_tokens=tokens, flags=flags)

        alone = [workload for workload in self.workloads if len(batch_adapters(workload, load.users)) == 1]
        together = [workload for workload in self.workloads if workload not in alone]
        if alone or "long" in options.rows:
            with serve(1, max(load.prompt_tokens, options.long_tokens)) as target:
                self._measure_workloads(LLAMA, target, target.adapters, alone)
                self._measure_long(LLAMA, target)
        if together:
            with serve(load.users, load.prompt_tokens) as target:
                self._measure_workloads(LLAMA, target, target.adapters, together)

    def measure_peft(self) -> None:
        from peft_peer import PeftPeer

        peer = PeftPeer(self.options.model, self.adapter_folders)

        def run(workload: Workload, load: Load) -> float:
            return peer.tokens_per_second([u.requests[0] for u in make_users(workload, load, self.spec.vocab_size)])

        for workload in self.workloads:
            if workload in self.options.peft_rows:
                run(workload, replace(self.load, prompt_tokens=2, output_tokens=1))
                self.record(workload, PEFT, [*self._repeat(lambda _, workload=workload: run(workload, self.load))])

    def measure_zipf(self) -> None:
        """Compares traffic over a few adapters with traffic over many.

        The device tier has room for the few adapters and the requests' KV. The host tier has room for exactly the many.
        """
        load, few, many = self.load, self.options.zipf_few, self.options.zipf_many
        plan = plan_memory({"": self.spec}, self.settings).models[0]
        adapter_bytes = adapter_values(self.spec, _ZIPF_RANK) * plan.dtype.itemsize
        held_bytes = few * adapter_bytes + load.users * plan.kv_bytes(load.prompt_tokens + load.output_tokens)
        watermark_bytes = held_bytes // 99 + 1
        settings = replace(self.settings, device_cache=held_bytes + watermark_bytes, host_cache=many * adapter_bytes)

        def run(count: int, seed: int, shape: Load, requests_per_user: int) -> Run:
            choices = zipf_choices(count, load.users * requests_per_user, random.Random(seed))
            prompts = (random_prompt(shape.prompt_tokens, target.vocab_size) for _ in choices)
            requests = [
                Request(each, prompt, shape.output_tokens) for each, prompt in zip(choices, prompts, strict=True)
            ]
            users = [User(requests[first :: load.users]) for first in range(load.users)]
            return drive(target, users, adapters, stream=False)

        def run_pair(seed: int) -> dict[int, Run]:
            pair = {}
            for count in (few, many):
                # This short run brings the device tier to the steady state of this traffic.
                run(count, 1000 + seed, replace(load, prompt_tokens=1, output_tokens=1), 6)
                pair[count] = run(count, seed, load, _ZIPF_REQUESTS_PER_USER)
            return pair

        with (
            self._serve(settings) as server,
            Client(server.address) as client,
            uploaded_adapters(client, self.spec, [_ZIPF_RANK] * many) as adapters,
        ):
            self.note("Zipf adapters", {"few": few, "many": many, "rank": _ZIPF_RANK})
            target = GrpcTarget(client, self.spec.vocab_size)
            pairs = list(self._repeat(run_pair))
            for row, count in (("zipf-few", few), ("zipf-many", many)):
                summary = summarise([pair[count] for pair in pairs])
                self.record(row, OURS, summary.tokens_per_second_by_run)
                self.note(f"{row} found its adapter on the device", summary.adapter_device_hit_rate)
            self._record_memory("zipf-memory", server, settings)

    def record(self, row: str, who: str, values: list[float], unit: str = "tokens/s") -> None:
        self.figures.setdefault(row, {})[who] = values
        spread = f" ({min(values):,.1f} to {max(values):,.1f} in {len(values)} runs)" if len(values) > 1 else ""
        self._say(f"{row:13} {who:11} {median(values):9,.1f} {unit}{spread}")

    def note(self, name: str, value: object) -> None:
        self.notes[name] = value
        self._say(f"{name}: {json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 3))}")

    def note_other_work(self) -> None:
        """Notes any other load on the machine.

        Both servers' threads spin while they wait for each other, so other work can cost them far more than the CPU
        time that it takes.
        """
        if (cores := sum(psutil.cpu_percent(0.3, percpu=True)) / 100) > 0.25:
            self.note(f"NOT IDLE: cores busy with other work at {time.perf_counter() - self.started_at:.0f} s", cores)

    def _with_room(self, settings: Settings) -> Settings:
        """Enlarges the default tiers if the adapters and the requests' KV would not fit in them."""
        plan, load = plan_memory({"": self.spec}, settings), self.load
        adapter_bytes = adapter_values(self.spec, RANK) * plan.models[0].dtype.itemsize
        kv_bytes = plan.models[0].kv_bytes(load.prompt_tokens + load.output_tokens)
        needed = load.users * (adapter_bytes + kv_bytes) * 11 // 10
        device, host = max(needed, plan.device_cache_bytes), max(needed, plan.host_cache_bytes)
        return replace(settings, device_cache=device, host_cache=host)

    def _measure_workloads(self, who: str, target: Target, adapters: list[str], workloads: Sequence[Workload]) -> None:
        """Measures the workloads in turns, so that a slow minute of the machine affects all of them."""

        def run(workload: Workload, _: int) -> float:
            users = make_users(workload, self.load, target.vocab_size)
            return drive(target, users, adapters, stream=False).tokens_per_second

        for workload in workloads:
            warm_up(target, workload, self.load, adapters)
        rounds = list(zip_longest(*(self._repeat(partial(run, workload)) for workload in workloads)))
        for workload, values in zip(workloads, zip(*rounds, strict=True), strict=True):
            self.record(workload, who, [value for value in values if value is not None])

    def _measure_long(self, who: str, target: Target) -> None:
        if "long" not in self.options.rows:
            return
        load = replace(self.load, prompt_tokens=self.options.long_tokens)
        warm_up(target, Workload.SINGLE_BASE, load, [])
        runs = self._repeat(lambda _: drive(target, make_users(Workload.SINGLE_BASE, load, target.vocab_size), []))
        prefill, decode = [], []
        for (answer,) in (run.answers for run in runs):
            (first_at, first_count), (last_at, _) = answer.chunks[0], answer.chunks[-1]
            prefill.append(load.prompt_tokens / (first_at - answer.sent_at))
            decode.append((load.output_tokens - first_count) / (last_at - first_at))
        self.record("long-prefill", who, prefill, "prompt tokens/s")
        self.record("long-decode", who, decode)

    def _record_memory(self, row: str, server: RunningServer, settings: Settings) -> None:
        plan = plan_memory({"": self.spec}, settings)
        self.record(row, OURS, [server.peak_resident_bytes() / MIB], "MiB")
        self.record(row, BOUND, [(plan.device_memory_bytes + plan.host_cache_bytes + _RUNTIME_BYTES) / MIB], "MiB")

    def _repeat(self, measure: Callable[[int], object]) -> Iterator:
        """Repeats a measurement within --runs and --row-seconds, so the short and noisy ones get the most runs."""
        seconds = 0.0
        for done in range(self.options.runs):
            if done and seconds * (1 + 1 / done) > self.options.row_seconds:
                break
            start, value = time.perf_counter(), measure(done)
            seconds += time.perf_counter() - start
            yield value

    def _serve(self, settings: Settings, **variables: str):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(settings).items() if value is not None]
        return lora_cache_server(self.options.model, *flags, variables=variables)

    def _say(self, line: str) -> None:
        print(f"[{time.perf_counter() - self.started_at:4.0f} s] {line}", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(flag: str, default: object, text: str, **details: object) -> None:
        details.setdefault("type", str if isinstance(default, tuple) else type(default))
        parser.add_argument(flag, default=default, help=text + (" (%(default)s)" if default else ""), **details)

    add("--model", DEFAULT_MODEL, "a hub name or a folder")
    add("--rows", ROWS, "what to measure", nargs="+", choices=ROWS, metavar="ROW")
    add("--peers", ("llama", "peft"), "whom to measure; may be empty", nargs="*", choices=("llama", "peft"))
    add("--peft-rows", ("distinct",), "the rows that PEFT runs", nargs="+", choices=ROWS[:5], metavar="ROW")
    add("--quantize", None, "as for serve; llama.cpp then runs Q4_0 or Q8_0", type=str, choices=("int4", "int8"))
    add("--llama-server", None, "a llama-server built for this machine; without it, llama.cpp is left out", type=Path)
    add("--llama-flags", "", 'more flags for it, as in --llama-flags="-fa off"')
    add("--runs", 5, "report the median of this many runs")
    add("--row-seconds", 100.0, "but start no further run of a row that would end after this long")
    add("--work", Path("build/benchmarks"), "where adapters and GGUF files are kept", type=Path)
    add("--json", None, "where to save the results; by default, in the work folder", type=Path)
    add("--chart", None, "where to draw the chart, as .svg or .png; by default, in the work folder", type=Path)
    parser.add_argument("--prepare", action="store_true", help="only fill the work folder")
    add("--kernels", "auto", "as for serve")
    for name in ("users", "prompt_tokens", "output_tokens"):
        add(f"--{name.replace('_', '-')}", getattr(Load(), name), "the documented figures use the default")
    for flag, default in (("--long-tokens", 2048), ("--zipf-few", 64), ("--zipf-many", 2000)):
        add(flag, default, "the documented figures use the default")
    options = parser.parse_args()
    if options.llama_server and not options.llama_server.is_file():
        parser.error(f"there is no {options.llama_server}")
    return options


def main() -> None:
    options = parse_options()
    comparison = Comparison(options)
    comparison.folder.mkdir(parents=True, exist_ok=True)
    has_llama = "llama" in options.peers and options.llama_server is not None
    files = comparison.llama_files if has_llama else comparison.adapter_folders
    if options.prepare:
        print(f"{len(files)} files are ready in {comparison.folder}")
        return

    comparison.note_other_work()
    hardware = measure_hardware()
    print(f"{hardware.cpu}, {hardware.cores} cores: ", end="")
    print(f"{hardware.flops / 1e9:.0f} GFLOP/s, {hardware.bytes_per_second / 1e9:.1f} GB/s", flush=True)
    for workload in () if options.quantize else comparison.workloads:  # The limit is that of 16-bit weights.
        limit = hardware.limit(comparison.spec, batch_adapters(workload, options.users), comparison.load)
        comparison.record(workload, LIMIT, [limit])

    has_server_rows = bool(comparison.workloads) or "long" in options.rows
    stages = {
        comparison.check_llama: "check" in options.rows and has_llama,
        comparison.measure_starts: "start" in options.rows,
        comparison.measure_ours: has_server_rows,
        comparison.measure_llama: has_server_rows and has_llama,
        comparison.measure_zipf: "zipf" in options.rows,
        # PEFT comes last, because it loads a model into this process.
        comparison.measure_peft: "peft" in options.peers and set(options.peft_rows) & set(options.rows),
    }
    try:
        for stage in filter(stages.get, stages):
            comparison.note_other_work()
            stage()
    finally:  # An interrupted run still saves what it has measured.
        results = {
            "model": options.model,
            "options": vars(options),
            "hardware": asdict(hardware),
            "load": asdict(comparison.load),
            "figures": comparison.figures,
            "ratios": ratios(comparison.figures),
            "notes": comparison.notes,
        }
        print_ratios(comparison.figures)
        path = options.json or comparison.folder / "results.json"
        path.write_text(json.dumps(results, indent=2, default=str) + "\n")
        print(f"Saved {path}")
    if comparison.workloads:
        path = options.chart or comparison.folder / "throughput.svg"
        draw_chart(results, path)
        print(f"Drew {path}")


if __name__ == "__main__":
    main()
