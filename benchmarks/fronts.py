"""Compares streaming over HTTP with streaming over gRPC.

One server runs the `distinct` workload over both in every round, so that the machine's drift affects both alike.
"""

import argparse
import statistics

from servers import DEFAULT_MODEL, HOST, free_port, lora_cache_server

from lora_cache.client.blocking import Client
from lora_cache.models.checkpoint import read_spec
from server.bench.adapters import uploaded_adapters
from server.bench.driver import drive, warm_up
from server.bench.targets import GrpcTarget, OpenAiTarget
from server.bench.workloads import Load, Workload, adapter_ranks, make_users


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--users", type=int, default=Load.users)
    arguments = parser.parse_args()
    load, spec, port = Load(users=arguments.users), read_spec(arguments.model), free_port()

    with (
        lora_cache_server(arguments.model, "--http-port", port) as server,
        Client(server.address) as client,
        uploaded_adapters(client, spec, adapter_ranks(Workload.DISTINCT, load)) as adapters,
    ):
        targets = {"gRPC": GrpcTarget(client, spec.vocab_size), "HTTP": OpenAiTarget(f"http://{HOST}:{port}")}
        targets["HTTP"].vocab_size = spec.vocab_size  # The HTTP API does not report it.

        def tokens_per_second(name: str) -> float:
            users = make_users(Workload.DISTINCT, load, spec.vocab_size)
            return drive(targets[name], users, adapters).tokens_per_second

        for target in targets.values():
            warm_up(target, Workload.DISTINCT, load, adapters)
        ratios = []
        for turn in range(arguments.rounds):
            speeds = {name: tokens_per_second(name) for name in sorted(targets, reverse=turn % 2 == 1)}
            ratios.append(speeds["HTTP"] / speeds["gRPC"])
            print("; ".join(f"{name} {speeds[name]:.1f} tokens/s" for name in targets), flush=True)

    ratio = statistics.median(ratios)
    print(f"HTTP reaches {ratio:.1%} of gRPC's throughput ({min(ratios):.1%} to {max(ratios):.1%} by round)")


if __name__ == "__main__":
    main()
