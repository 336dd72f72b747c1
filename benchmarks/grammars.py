"""Measures what a JSON schema on every request costs, and what a hostile schema does to the other requests.

One server runs the `distinct` workload with schemas and without in every round, so that the machine's drift affects
both alike. Each request has a schema of its own that the server has never seen, so the time includes compiling it.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from servers import DEFAULT_MODEL, lora_cache_server

from lora_cache import Client, InvalidArgumentError, OutputFormat, Sampling
from lora_cache.models.checkpoint import read_spec
from server.bench.adapters import uploaded_adapters
from server.bench.driver import Run, drive, warm_up
from server.bench.targets import GrpcTarget
from server.bench.workloads import Load, Request, Workload, adapter_ranks, make_users

HOSTILE_SCHEMAS = {
    "40 overlapping patterns": {"allOf": [{"type": "string", "pattern": f"a.{{{n}}}b"} for n in range(40)]},
    "a chain of 3,000 references": {
        "$ref": "#/$defs/0",
        "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {}},
    },
    "4^14 alternatives": {
        "allOf": [{"anyOf": [{"properties": {f"a{n}": {"const": value}}} for value in range(4)]} for n in range(14)]
    },
}


def people_schema(number: int) -> dict[str, Any]:
    """Returns a schema for a list that is too long to end within the workload's tokens."""
    properties = {
        "name": {"type": "string", "maxLength": 40},
        f"age{number}": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "notes": {"type": "string"},
    }
    person = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "array", "items": person, "minItems": 50}


class SchemaTarget(GrpcTarget):
    _numbers = itertools.count()

    def sampling(self, request: Request) -> Sampling:
        wanted = OutputFormat(json_schema=people_schema(next(self._numbers)))
        return Sampling(max_tokens=request.output_tokens, ignore_eos=True, output_format=wanted)


def refusal_seconds(client: Client, schema: dict[str, Any]) -> float:
    start = time.perf_counter()
    try:
        client.generate("Hello", sampling=Sampling(max_tokens=1, output_format=OutputFormat(json_schema=schema)))
    except InvalidArgumentError:
        return time.perf_counter() - start
    raise RuntimeError("a hostile schema was accepted")


def waits_ms(run: Run, start: float, end: float) -> list[float]:
    """Returns the waits between tokens that overlap a span of time."""
    pairs = (pair for answer in run.answers for pair in itertools.pairwise(at for at, _ in answer.chunks))
    return [1000 * (later - earlier) for earlier, later in pairs if later > start and earlier < end]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--users", type=int, default=Load.users)
    arguments = parser.parse_args()
    load, spec = Load(users=arguments.users), read_spec(arguments.model)

    with (
        lora_cache_server(arguments.model) as server,
        Client(server.address) as client,
        uploaded_adapters(client, spec, adapter_ranks(Workload.DISTINCT, load)) as adapters,
        ThreadPoolExecutor(1) as thread,
    ):
        targets = {"without": GrpcTarget(client, spec.vocab_size), "with": SchemaTarget(client, spec.vocab_size)}

        def run(name: str, load: Load = load) -> Run:
            return drive(targets[name], make_users(Workload.DISTINCT, load, spec.vocab_size), adapters)

        for target in targets.values():
            warm_up(target, Workload.DISTINCT, load, adapters)
        ratios = []
        for turn in range(arguments.rounds):
            speeds = {name: run(name).tokens_per_second for name in sorted(targets, reverse=turn % 2 == 1)}
            ratios.append(speeds["with"] / speeds["without"])
            print("; ".join(f"{name} schemas {speeds[name]:.1f} tokens/s" for name in targets), flush=True)
        ratio = statistics.median(ratios)
        print(f"With schemas, {ratio:.1%} of the throughput ({min(ratios):.1%} to {max(ratios):.1%} by round)")

        decoding = thread.submit(run, "without", Load(users=load.users, prompt_tokens=2, output_tokens=160))
        time.sleep(1)
        start = time.perf_counter()
        for name, schema in HOSTILE_SCHEMAS.items():
            print(f"A schema with {name} is refused in {refusal_seconds(client, schema):.2f} s")
        end = time.perf_counter()
        if decoding.done():
            raise RuntimeError("the other requests ended before the hostile schemas were refused")
        for name, span in (("Meanwhile", (start, end)), ("Afterwards", (end, float("inf")))):
            waits = waits_ms(decoding.result(), *span)
            print(f"{name} the others wait {statistics.median(waits):.0f} ms for a token, and {max(waits):.0f} at most")


if __name__ == "__main__":
    main()
