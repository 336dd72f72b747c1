"""`lora-cache usage`."""

import json
from dataclasses import asdict

from lora_cache.messages import AdapterUsage, UsageCounts
from server.commands.options import AsJson, Connect, with_client
from server.terminal import one_line

_HEADINGS = ("TENANT", "ADAPTER", "REQUESTS", "PROMPT", "CACHED", "OUTPUT")


@with_client
def usage(connect: Connect, as_json: AsJson = False) -> None:
    """Show the requests and tokens of each tenant and each adapter, since the server started."""
    with connect() as client:
        tenants = client.usage()
    if as_json:
        return print(json.dumps([asdict(each) for each in tenants], indent=2))
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for each in tenants:
        rows.append((each.tenant or "(operator)", "(all)", *_figures(each)))
        rows += [("", _label(adapter), *_figures(adapter)) for adapter in each.adapters]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>>", widths, strict=True)))


def _label(adapter: AdapterUsage) -> str:
    if adapter.lora_task_id is None:
        return "(base model)"
    return f"{adapter.lora_task_id} {one_line(adapter.name)}".strip() + " (shared)" * adapter.shared


def _figures(counts: UsageCounts) -> list[str]:
    figures = counts.requests, counts.prompt_tokens, counts.cached_prompt_tokens, counts.output_tokens
    return [f"{figure:,}" for figure in figures]
