"""`lora-cache demo`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import lora_cache
from lora_cache.messages import Adapter, CacheStats, Completion
from lora_cache.settings import Settings
from lora_cache.units import MIB, format_bytes
from server.commands.options import DEFAULT_HOST, with_settings
from server.logs import log_to_stderr
from server.terminal import console, printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS_FOLDER = Path(__file__).parents[1] / "demo_adapters"
ADAPTER_NAMES = ("pirate", "butler", "json")
QUESTION = "What is the capital of France?"  # The adapters were not trained on this question.

_ADAPTER_VALUES = 488_448  # Each of the three adapters has this many values.
_MAX_MODEL_LEN = 80  # The KV of this many tokens fits in the device tier beside one adapter.


@with_settings
def demo(settings: Settings) -> None:
    """Ask three adapters of a small model one question.

    Unless you size it, the device tier is one byte too small for the three adapters.
    """
    from server.fronts import Fronts

    log_to_stderr(logging.WARNING)
    print(f"Starting a server for {MODEL}. The first run downloads 270 MB and compiles the kernels.", flush=True)
    with lora_cache.Engine(MODEL, **vars(_with_small_tiers(settings))) as engine, Fronts(DEFAULT_HOST, 0) as fronts:
        fronts.serve(engine)
        with lora_cache.Client(fronts.address) as client:
            adapters = [
                client.upload_adapter(ADAPTERS_FOLDER / name, lora_task_id=task_id, name=name)
                for task_id, name in enumerate(ADAPTER_NAMES, 1)
            ]
            print(f"Uploaded {len(adapters)} adapters over gRPC to {fronts.address}.", flush=True)
            chat = [{"role": "user", "content": QUESTION}]
            generations = {adapter: client.submit(chat, lora_task_id=adapter.lora_task_id) for adapter in adapters}
            answers = {adapter: generation.result() for adapter, generation in generations.items()}
            stats = client.stats()
    _print_answers(answers)
    _print_tiers(stats)
    print(f"\nNext: lora-cache serve {MODEL} --adapter 1=FOLDER_OF_YOUR_ADAPTER")


def _with_small_tiers(settings: Settings) -> Settings:
    if settings.device_cache is None and settings.device_memory is None:
        adapter_bytes = _ADAPTER_VALUES * (4 if settings.dtype == "float32" else 2)
        settings = replace(settings, device_cache=len(ADAPTER_NAMES) * adapter_bytes - 1)
    return replace(
        settings, host_cache=settings.host_cache or 16 * MIB, max_model_len=settings.max_model_len or _MAX_MODEL_LEN
    )


def _print_answers(answers: Mapping[Adapter, Completion]) -> None:
    from rich.table import Column, Table

    columns = (
        Column(f"task {each.lora_task_id}: {each.name}\nrank {each.max_rank}, {format_bytes(each.size_bytes)}", ratio=1)
        for each in answers
    )
    screen = console()
    table = Table(*columns, width=min(screen.width, 100))
    table.add_row(*(printable(answer.text) for answer in answers.values()))
    print(f"\nAsked all at once: {QUESTION}", flush=True)
    screen.print(table)


def _print_tiers(stats: CacheStats) -> None:
    from rich.table import Table

    table = Table("tier", "capacity", "adapters", "KV", "free", "hits", "misses", "evictions")
    for name, tier in (("device", stats.device), ("host", stats.host)):
        sizes = (tier.capacity_bytes, tier.adapter_bytes, tier.kv_bytes, tier.free_bytes)
        counts = (tier.adapters.hits, tier.adapters.misses, tier.adapters.evictions)
        table.add_row(name, *(f"{number:,}" for number in (*sizes, *counts)))
    print("\nThe tiers' bytes, and the adapters' hits, misses and evictions:", flush=True)
    console().print(table)
    for eviction in reversed(stats.adapter_evictions):
        print(f"Adapter {eviction.name or eviction.lora_task_id!r} left the {eviction.tier} tier: {eviction.reason}")
