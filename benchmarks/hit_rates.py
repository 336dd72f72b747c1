"""Checks the hit rates that `stats` predicts, by running the same traffic again with a tier of half and twice the size.

    python benchmarks/hit_rates.py [accuracy] [cost]

Hit rates do not depend on what a model computes, so `accuracy` runs the real engine and store on a tiny random model.
`cost` serves the real model, and compares the time spent in the forecast with that of the whole run.
"""

import argparse
import random
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import NamedTuple

from servers import DEFAULT_MODEL
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from lora_cache import CacheStats, Engine, Sampling
from lora_cache.catalog.forecast import OWN, Forecast
from lora_cache.models.checkpoint import read_spec
from server.bench.adapters import random_adapter

RANKS = (4, 8, 16, 32)
KIB = 1024


class Ask(NamedTuple):
    lora_task_id: int
    prompt: list[int]


def zipf_traffic(adapters: int, draw: random.Random) -> Iterator[Ask]:
    """Each request has its adapter's system prompt and a new question. The kth adapter gets a share of 1 / k."""
    system = [tokens(draw, 48) for _ in range(adapters)]
    while True:
        yield Ask(adapter := popular(adapters, draw), system[adapter] + tokens(draw, draw.randint(4, 24)))


def chat_traffic(adapters: int, draw: random.Random) -> Iterator[Ask]:
    """Users return at random to 48 open conversations, each of which ends after about eight turns."""
    chats = [Ask(popular(adapters, draw), []) for _ in range(48)]
    while True:
        index = draw.randrange(len(chats))
        if draw.random() < 1 / 8 or len(chats[index].prompt) > 400:
            chats[index] = Ask(popular(adapters, draw), [])
        chats[index] = chats[index]._replace(prompt=chats[index].prompt + tokens(draw, draw.randint(16, 48)))
        yield chats[index]


def popular(adapters: int, draw: random.Random) -> int:
    return draw.choices(range(adapters), [1 / (index + 1) for index in range(adapters)])[0]


def tokens(draw: random.Random, count: int) -> list[int]:
    return draw.choices(range(100, 1000), k=count)


def serve(engine: Engine, traffic: Iterator[Ask], requests: int, users: int, output_tokens: int) -> CacheStats:
    sampling, running = Sampling(max_tokens=output_tokens, ignore_eos=True), deque()
    for _, ask in zip(range(requests), traffic, strict=False):
        running.append(engine.submit(ask.prompt, lora_task_id=ask.lora_task_id, sampling=sampling))
        if len(running) == users:
            running.popleft().result()
    for generation in running:
        generation.result()
    return engine.stats()


def upload_adapters(engine: Engine, model: str, count: int, folder: Path) -> None:
    for seed in range(count):
        engine.upload_adapter(
            random_adapter(read_spec(model), RANKS[seed % len(RANKS)], seed, folder), lora_task_id=seed
        )


def accuracy(options: argparse.Namespace, folder: Path) -> None:
    model, adapters = str(folder / "model"), 128
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.save_pretrained(model)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **shape)).save_pretrained(model)
    settings = {"device": "cpu", "adapter_store": folder / "store", "max_batch_size": 8, "max_batch_tokens": 512}
    with Engine(model, **settings) as engine:
        upload_adapters(engine, model, adapters, folder / "adapter")

    def run(traffic: Callable[[int, random.Random], Iterator[Ask]], sizes: dict[str, int]) -> CacheStats:
        with Engine(model, device_cache=sizes["device"], host_cache=sizes["host"], **settings) as engine:
            return serve(engine, traffic(adapters, random.Random(options.seed)), options.requests, 4, 2)

    sizes, errors = {"device": options.device_kib * KIB, "host": options.host_kib * KIB}, []
    print(f"{'':20}{'adapter hits':>27}{'KV hits':>30}\n{'':20}" + f"{'now':>8}{'predicted':>11}{'measured':>10}" * 2)
    for name, traffic in (("zipf", zipf_traffic), ("chat", chat_traffic)):
        stats = run(traffic, sizes)
        for tier in sizes:
            for scale, level in ((0.5, OWN - 1), (2, OWN + 1)):
                again = getattr(run(traffic, sizes | {tier: int(sizes[tier] * scale)}), tier)
                now, predicted = (getattr(stats, tier).hit_rates[each] for each in (OWN, level))
                line = f"{name}, {tier} x {scale}".ljust(20)
                for field, entries in (("adapter_hit_rate", again.adapters), ("kv_hit_rate", again.kv_blocks)):
                    measured = entries.hits / (entries.hits + entries.misses)
                    errors.append(abs(getattr(predicted, field) - measured))
                    line += f"{getattr(now, field):8.1%}{getattr(predicted, field):11.1%}{measured:10.1%}"
                print(line, flush=True)
    print(f"The largest error is {100 * max(errors):.1f} points, and the mean {100 * sum(errors) / len(errors):.1f}.")


def cost(options: argparse.Namespace, folder: Path) -> None:
    spent = []

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        @wraps(method)
        def wrapper(*arguments: object) -> None:
            start = time.perf_counter()
            method(*arguments)
            spent.append(time.perf_counter() - start)

        return wrapper

    for name in ("count_adapter", "count_prefix", "admit", "release", "retain", "unretain"):
        setattr(Forecast, name, timed(getattr(Forecast, name)))
    with Engine(options.model, device="cpu", device_cache="128MiB", host_cache="512MiB") as engine:
        upload_adapters(engine, options.model, 16, folder / "adapter")
        spent.clear()
        start = time.perf_counter()
        serve(engine, chat_traffic(16, random.Random(options.seed)), requests := 128, 16, 8)
        seconds = time.perf_counter() - start
    print(
        f"The forecast took {1e6 * sum(spent) / requests:.0f} us a request, or {sum(spent) / seconds:.3%} of the run."
    )


def main() -> None:
    parts = {"accuracy": accuracy, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="accuracy|cost", help="by default, both")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="`accuracy` takes only its tokenizer")
    parser.add_argument("--requests", type=int, default=1000, help="in each run of `accuracy`")
    parser.add_argument("--device-kib", type=int, default=2048)
    parser.add_argument("--host-kib", type=int, default=6144)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if set(options.parts) - set(parts):
        parser.error(f"the parts are {' and '.join(parts)}")
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
