"""Compares a server's start with no adapter source and with a full one, and checks the answers against PEFT's."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from servers import DEFAULT_MODEL
from transformers import AutoModelForCausalLM

from lora_cache import Client, Sampling

PROMPT = [5, 80, 33, 190, 7, 21, 64, 130]
KINDS = 4
TOLERANCE = 1e-3


def save_adapter(model: str, folder: Path, rank: int, seed: int) -> list[float]:
    """Has PEFT save a random adapter and load it again. Returns the log-probabilities that it gives the prompt."""
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    adapted.save_pretrained(str(folder))
    with torch.no_grad():
        logits = PeftModel.from_pretrained(adapted.unload(), folder).eval()(torch.tensor([PROMPT])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()


def name_of(index: int) -> str:
    return f"team-{index % 101}/adapter-{index}"


@contextmanager
def server(model: str, *flags: object) -> Iterator[tuple[Client, float]]:
    """Gives a client of a new server, and the seconds that the server took to be ready."""
    sizes = "--port 0 --http-port off --dtype float32 --device-cache 256MiB --host-cache 256MiB --max-model-len 256"
    command = [sys.executable, "-m", "server.cli", "serve", model, *sizes.split(), "--log-level", "warning"]
    began = time.perf_counter()
    with subprocess.Popen([*command, *map(str, flags)], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            address, seconds = process.stdout.readline().split()[-1], time.perf_counter() - began
            with Client(address) as client:
                yield client, seconds
        finally:
            process.kill()


def serve_some(client: Client, indices: list[int], expected: list[list[float]]) -> None:
    sampling = Sampling(prompt_logprobs=True, prompt_only=True)
    times: dict[str, list[float]] = {"first use": [], "second use": []}
    worst = 0.0
    for index in indices:
        for use, seconds in times.items():
            began = time.perf_counter()
            scores = client.generate(PROMPT, lora_task_id=name_of(index), sampling=sampling).prompt_logprobs
            seconds.append(time.perf_counter() - began)
            errors = [max(abs(ours - its) for ours, its in zip(scores, kind, strict=True)) for kind in expected]
            if [error < TOLERANCE for error in errors] != [kind == index % KINDS for kind in range(KINDS)]:
                sys.exit(f"{name_of(index)}, at its {use}, differs from PEFT's four adapters by {errors}")
            worst = max(worst, errors[index % KINDS])
    print(f"{len(indices):,} adapters by name: log-probabilities within {worst:.1e} of PEFT's")
    for use, seconds in times.items():
        print(f"  {use:12}{1000 * statistics.median(seconds):6.0f} ms, the median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--adapters", type=int, default=10_000)
    parser.add_argument("--served", type=int, default=40, help="how many of them to ask for, at random")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--kernels", default="auto")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        expected = [save_adapter(options.model, Path(work, str(kind)), options.rank, kind) for kind in range(KINDS)]
        source = Path(work, "source")
        for index in range(options.adapters):  # Hard links take no room.
            (folder := source / name_of(index)).mkdir(parents=True)
            for file in ("adapter_config.json", "adapter_model.safetensors"):
                os.link(Path(work, str(index % KINDS), file), folder / file)

        cases = {"no source": (), f"{options.adapters:,} adapters": ("--adapter-source", source)}
        starts: dict[str, list[float]] = {case: [] for case in cases}
        with server(options.model, "--kernels", options.kernels):
            pass  # The first start may have to compile the kernels.
        for repeat in range(options.repeats):
            for case, flags in sorted(cases.items(), reverse=bool(repeat % 2)):
                with server(options.model, "--kernels", options.kernels, *flags) as (client, seconds):
                    starts[case].append(seconds)
                    if flags and repeat == options.repeats - 1:
                        serve_some(client, random.Random(0).sample(range(options.adapters), options.served), expected)
                        began = time.perf_counter()
                        print(f"Listed {len(client.list_adapters()):,} in {time.perf_counter() - began:.2f} s")
        print("Seconds until `serve` is ready")
        for case, times in starts.items():
            print(f"  {case:18}median {statistics.median(times):5.2f}, of {', '.join(f'{each:.2f}' for each in times)}")


if __name__ == "__main__":
    main()
