"""Decode steps of the whole engine, and then its kernels alone, against the time that reading their bytes takes.

PYTHONPATH=. python benchmarks/gpu_speed.py [--toy]

The model has Llama-3-8B's shape and random weights, so nothing is downloaded. It needs 36 GiB of GPU memory.
The mixtures of experts have Qwen3-30B-A3B's shape.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from gpu_model import (
    DTYPE,
    LLAMA_3_8B,
    MIXTURE,
    QWEN_3_30B_A3B,
    RANK,
    RandomModel,
    graph_seconds,
    layer_products,
    median_seconds,
    random_tensor,
    require_gpu,
    with_mixtures,
)
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from kv.transfers import Copy, Run, Transfers
from lora_cache import Engine, Sampling
from lora_cache.device import Download
from lora_cache.executor.cuda_tiers import CudaTiers
from lora_cache.kernels.triton.attention import attend, merge
from lora_cache.kernels.triton.backend import TritonKernels
from lora_cache.kernels.triton.expand import expand, expand_heads
from lora_cache.kernels.triton.launch_table import launch_settings
from lora_cache.kernels.triton.program import capture, launches
from lora_cache.kernels.triton.sgmv import shrink
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.families import spec_from_config
from lora_cache.models.spec import ModelSpec
from lora_cache.step.batch import Batch

SAMPLINGS = {
    "greedy": Sampling(),
    "temperature 1": Sampling(temperature=1),  # what OpenAI's clients ask for by default
    "top-p 0.9": Sampling(temperature=1, top_p=0.9),
}


@dataclass(frozen=True)
class Size:
    config: dict
    mixture_config: dict
    requests: int = 64
    prompt_tokens: int = 1000
    timed_steps: int = 128
    step_tokens: int = 2048
    copy_bytes: int = 1 << 30
    repeats: int = 10

    @property
    def spec(self) -> ModelSpec:
        return spec_from_config(self.config)

    @property
    def untimed_steps(self) -> int:
        """A few steps pass before the clock starts, so that no prompt is still being read."""
        return self.timed_steps // 8

    @property
    def length(self) -> int:
        """Room for the first request, which decodes while the others' prompts are read, to outlast the timed steps."""
        prompt_steps = self.requests * self.prompt_tokens // self.step_tokens
        return self.prompt_tokens + 2 * (prompt_steps + self.timed_steps) + 32

    @property
    def adapter_bytes(self) -> int:
        return RANK * sum(module.inputs + module.outputs for module in self.spec.targets[1:-1]) * DTYPE.itemsize

    def kv_bytes(self, tokens: float) -> int:
        return int(tokens * self.spec.kv_values_per_token * DTYPE.itemsize)

    def step_bytes(self, adapters: int, context_tokens: float) -> int:
        """The least that a decode step reads: the weights but for the embedding, each adapter once, and the KV."""
        weight_values = self.spec.weight_values - self.spec.vocab_size * self.spec.hidden_size
        return weight_values * DTYPE.itemsize + adapters * self.adapter_bytes + self.kv_bytes(context_tokens)


TOY_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 128}
TOY_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TOY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 6, "moe_intermediate_size": 32, "norm_topk_prob": False}
TOY = Size(
    LLAMA_3_8B | TOY_SHAPE,
    with_mixtures(QWEN_3_30B_A3B | TOY_SHAPE | TOY_EXPERTS, 1),
    requests=2,
    prompt_tokens=8,
    timed_steps=2,
    step_tokens=16,
    copy_bytes=1 << 16,
    repeats=1,
)


def copy_bandwidth(size: Size, device: torch.device) -> float:
    """The bytes that a copy within the GPU reads and writes in a second."""
    source, target = random_tensor(device, "copied", (2, size.copy_bytes // DTYPE.itemsize))
    return 2 * size.copy_bytes / median_seconds(partial(target.copy_, source), size.repeats)


def start_engine(size: Size, folder: Path, device: torch.device) -> Engine:
    """The weights are made on the GPU, which saves writing 16 GB to disk and reading it back."""
    (folder / "config.json").write_text(json.dumps(size.config))
    words = models.WordLevel({f"w{index}": index for index in range(size.spec.vocab_size)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    adapters_bytes = size.requests * size.adapter_bytes
    read = mock.Mock(side_effect=partial(random_tensor, device))
    with (
        mock.patch.object(Checkpoint, "reader", return_value=nullcontext(read)),
        mock.patch("lora_cache.engine.model.model_fingerprint", return_value="random"),
    ):
        return Engine(
            folder,
            device=str(device),
            device_cache=adapters_bytes + size.kv_bytes(size.requests * (size.length + 32)),
            host_cache=adapters_bytes + adapters_bytes // 8,
            max_model_len=size.length,
            max_batch_size=4 * size.requests,
            max_batch_tokens=size.step_tokens,
        )


def upload_adapters(engine: Engine, size: Size) -> list[int]:
    """The adapters differ in one matrix, which is enough to give each its own bytes in the tiers."""
    modules, matrix = size.spec.targets[1:-1], partial(random_tensor, torch.device("cpu"), "adapter")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    config["target_modules"] = sorted({module.path.rpartition(".")[2] for module in modules})
    tensors = {
        f"base_model.model.{module.path}.lora_{side}.weight": matrix(shape)
        for module in modules
        for side, shape in (("A", (RANK, module.inputs)), ("B", (module.outputs, RANK)))
    }
    name, first = next(iter(tensors.items()))
    sources = [(config, tensors | {name: matrix(first.shape)}) for _ in range(size.requests)]
    with ThreadPoolExecutor(8) as threads:
        return [adapter.lora_task_id for adapter in threads.map(engine.upload_adapter, sources)]


def time_requests(engine: Engine, size: Size, task_ids: list, sampling: Sampling) -> tuple[float, float, float]:
    """Gives the seconds until every prompt is read, those of a decode step, and the tokens of KV that it reads."""
    sampling = replace(sampling, max_tokens=size.length - size.prompt_tokens, ignore_eos=True)
    prompts = [random.choices(range(size.spec.vocab_size), k=size.prompt_tokens) for _ in task_ids]
    submitted = time.perf_counter()
    streams = [
        iter(engine.submit(prompt, lora_task_id=task_id, sampling=sampling))
        for prompt, task_id in zip(prompts, task_ids, strict=True)
    ]
    counts = [len(next(stream).token_ids) for stream in streams]
    prompt_seconds = time.perf_counter() - submitted

    def read_last_request(tokens: int) -> tuple[float, int]:
        wanted = counts[-1] + tokens
        while counts[-1] < wanted:
            counts[-1] += len(next(streams[-1]).token_ids)
        return time.perf_counter(), counts[-1]

    start, first_count = read_last_request(size.untimed_steps + 1)
    stop, last_count = read_last_request(size.timed_steps)
    for index, stream in enumerate(streams[:-1]):
        counts[index] += len(next(stream).token_ids)
    for stream in streams:
        stream.close()
    steps = last_count - first_count
    context = size.prompt_tokens + statistics.mean(counts) - steps / 2
    return prompt_seconds, (stop - start) / steps, context * len(streams)


def report_engine(size: Size, device: torch.device, bandwidth: float) -> None:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, start_engine(size, Path(folder), device) as engine:
        ready = time.perf_counter()
        task_ids = upload_adapters(engine, size)
        print(
            f"The engine started in {ready - started:.1f} s, and the uploads took {time.perf_counter() - ready:.1f} s"
        )
        for task_id in task_ids:
            engine.pin_adapter(task_id)
        everyone = size.requests
        cases = [(task_ids, name) for name in SAMPLINGS]
        cases += [(ids, "greedy") for ids in (task_ids[:1] * everyone, [None] * everyone, task_ids[:1], [None])]
        print("\nrequests  adapters  sampling       context  step ms  floor ms  floor/step  tokens/s  prompt tokens/s")
        for ids, name in cases:
            prompt_seconds, seconds, context_tokens = time_requests(engine, size, ids, SAMPLINGS[name])
            adapters = len(set(ids) - {None})
            floor = size.step_bytes(adapters, context_tokens) / bandwidth
            print(
                f"{len(ids):8}  {adapters:8}  {name:13}  {context_tokens / len(ids):7.0f}  {seconds * 1e3:7.2f}  "
                f"{floor * 1e3:8.2f}  {floor / seconds:10.0%}  {len(ids) / seconds:8.0f}  "
                f"{len(ids) * size.prompt_tokens / prompt_seconds:15.0f}",
                flush=True,
            )


def report_kernels(size: Size, device: torch.device, bandwidth: float) -> None:
    context = size.prompt_tokens + size.prompt_tokens // 10
    model = RandomModel(size.config, device, size.requests, context, size.step_tokens)
    kernels, batch = model.record(), model.batch(size.requests, size.requests, context - 1)
    lora, attention = (shrink, expand, expand_heads), (attend, merge)
    parts = {
        "shrink and expand": (launches(kernels.operations, lora), model.adapter_bytes),
        "attention": (launches(kernels.operations, attention), size.kv_bytes(size.requests * context)),
        "the forward pass": (kernels.operations, size.step_bytes(size.requests, size.requests * context)),
    }
    print(f"\nThe kernels alone, for {size.requests} requests of {context} tokens, each with its own adapter:")
    for name, (operations, size_bytes) in parts.items():
        seconds = graph_seconds(kernels, operations, batch, size.repeats)
        rate = size_bytes / seconds
        print(f"  {name:18}{seconds * 1e3:7.2f} ms {rate / 1e9:6.0f} GB/s, {rate / bandwidth:.0%} of the bandwidth")
    report_copies(size, device, kernels, batch)
    kernels.close()


def report_quantised(size: Size, device: torch.device, bandwidth: float) -> None:
    """Times a few layers, which are enough to outgrow the GPU's cache."""
    layers, context = min(size.config["num_hidden_layers"], 8), size.prompt_tokens + size.prompt_tokens // 10
    config = size.config | {"num_hidden_layers": layers, "vocab_size": 128}
    settings = replace(launch_settings(torch.cuda.get_device_capability(device)), shrinks_beside=True)
    row_counts = [rows for rows in (1, 16, 64, 256, 512, 2048) if rows <= size.step_tokens]
    print("\nA layer's base matmuls in microseconds, by the step's tokens, and the bandwidth that one token reaches:")
    print(f"  {'weights':10}{''.join(f'{rows:9}' for rows in row_counts)}")
    for quantize in (None, "int8", "int4", "nf4"):
        model = RandomModel(config, device, 1, size.step_tokens, size.step_tokens, quantize)
        kernels = model.record(settings)
        batches = [model.batch(1, 0, 0, rows) for rows in row_counts]
        times = [graph_seconds(kernels, layer_products(kernels), batch, size.repeats) for batch in batches]
        share = model.spec.weight_bytes(DTYPE.itemsize) / times[0] / bandwidth
        print(f"  {quantize or 'bfloat16':10}{''.join(f'{each * 1e6 / layers:9.1f}' for each in times)}{share:7.0%}")
        kernels.close()
    print(f"\nA layer's attention, for {size.requests} requests of {context} tokens:")
    for name in ("bfloat16", "int8"):
        model = RandomModel(config, device, size.requests, context, size.step_tokens, int8_kv=name == "int8")
        kernels, batch = model.record(), model.batch(size.requests, 0, context - 1)
        seconds = graph_seconds(kernels, launches(kernels.operations, (attend, merge)), batch, size.repeats)
        share = size.requests * context * model.spec.kv_bytes_per_token(DTYPE.itemsize) / seconds / bandwidth
        print(f"  KV in {name:9}{seconds * 1e6 / layers:9.1f} microseconds, {share:.0%} of the bandwidth")
        kernels.close()


def report_mixtures(size: Size, device: torch.device, bandwidth: float) -> None:
    """The floor is the time to read the experts that evenly spread rows would choose, and their pairs' adapters."""
    model = RandomModel(size.mixture_config, device, size.requests, size.step_tokens, size.step_tokens)
    kernels, mixtures = model.record(), model.spec.mixtures
    experts, active, modules = len(mixtures[0].experts), mixtures[0].active, mixtures[0].experts[0]
    expert_bytes = sum(each.inputs * each.outputs for each in (*modules.up, modules.down)) * DTYPE.itemsize
    lora_bytes = sum(each.inputs + each.outputs for each in (*modules.up, modules.down)) * RANK * DTYPE.itemsize

    def chosen_by(rows: float) -> float:
        return experts * (1 - (1 - active / experts) ** rows)

    print("\nA layer's mixture of experts, with its kernels one after another:")
    print("  requests  tokens each  adapters  microseconds  floor/time")
    for requests, tokens in ((1, 1), (size.requests, 1), (1, size.step_tokens)):
        for adapters in (0, requests):
            batch = model.batch(requests, adapters, 0, tokens)
            seconds = graph_seconds(kernels, launches(kernels.operations, MIXTURE), batch, size.repeats) / len(mixtures)
            floor = (
                chosen_by(requests * tokens) * expert_bytes + adapters * chosen_by(tokens) * lora_bytes
            ) / bandwidth
            print(f"  {requests:8}  {tokens:11}  {adapters:8}  {seconds * 1e6:12.1f}  {floor / seconds:10.0%}")
    kernels.close()


def report_copies(size: Size, device: torch.device, kernels: TritonKernels, batch: Batch) -> None:
    """A step's tables and tokens cross the same bus as the tiers' copies, which here go on throughout."""
    tiers, step = CudaTiers(size.copy_bytes, size.copy_bytes, device), kernels.tiler.tile(batch)
    graph = capture(kernels.operations, [step.shape])[step.shape]
    runs = [Run(0, 0, size.copy_bytes)] * 2 * size.repeats
    print("\nThe same step with its upload and its download, one at a time:")
    for name, copies in {"no copies": [], "loads": [Copy(True, runs)], "saves": [Copy(False, runs)]}.items():
        Download(kernels.logits(batch).argmax(dim=1)).wait()
        tiers.start(Transfers([], copies))
        start = time.perf_counter()
        for _ in range(size.repeats):
            kernels.stage(step)
            graph.replay()
            Download(kernels.logits(batch).argmax(dim=1)).wait()
        print(f"  beside {name:11}{(time.perf_counter() - start) / size.repeats * 1e3:7.2f} ms")
        torch.cuda.synchronize()
    tiers.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="a tiny model, only to show that the benchmark runs")
    size = TOY if parser.parse_args().toy else Size(LLAMA_3_8B, with_mixtures(QWEN_3_30B_A3B, 4))
    device = require_gpu()
    bandwidth = copy_bandwidth(size, device)
    print(f"A copy within the GPU reads and writes {bandwidth / 1e9:.0f} GB/s")
    report_engine(size, device, bandwidth)
    report_kernels(size, device, bandwidth)
    report_quantised(size, device, bandwidth)
    report_mixtures(size, device, bandwidth)


if __name__ == "__main__":
    main()
