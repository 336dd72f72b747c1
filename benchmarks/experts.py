"""Measures a mixture of experts: `distinct` against `base`, and `single-base` against the memory's bandwidth.

The adapters are on the attention and on every expert. One server runs the workloads in turns.
"""

import argparse
from statistics import median

from hardware import measure_hardware, token_values
from servers import lora_cache_server

from lora_cache.client.blocking import Client
from lora_cache.models.checkpoint import read_spec
from server.bench.adapters import adapter_values, uploaded_adapters
from server.bench.driver import drive, warm_up
from server.bench.targets import GrpcTarget
from server.bench.workloads import RANK, Load, Workload, adapter_ranks, make_users

_VALUE_BYTES = 2
_KV_BYTES = 1 << 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    spec, load = read_spec(options.model), Load()
    token_bytes = _VALUE_BYTES * (token_values(spec) + spec.head.inputs * spec.head.outputs)
    tier_bytes = _VALUE_BYTES * load.users * adapter_values(spec, RANK) + _KV_BYTES
    flags = "--device", "cpu", "--dtype", "bfloat16", "--device-cache", tier_bytes, "--host-cache", tier_bytes
    ratios: dict[str, list[float]] = {"distinct, against base": [], "single-base, against the bandwidth": []}
    with (
        lora_cache_server(options.model, *flags) as running,
        Client(running.address) as client,
        uploaded_adapters(client, spec, adapter_ranks(Workload.DISTINCT, load)) as adapters,
    ):
        target = GrpcTarget(client, spec.vocab_size)
        warm_up(target, Workload.DISTINCT, load, adapters)
        print(f"A token reads {token_bytes / 1e6:.0f} MB of weights. The figures are tokens/s, prefill included.")
        workloads = [Workload.BASE, Workload.DISTINCT, Workload.SINGLE_BASE]
        for turn in range(options.rounds):
            speeds = {
                workload: drive(target, make_users(workload, load, spec.vocab_size), adapters).tokens_per_second
                for workload in (workloads if turn % 2 else reversed(workloads))
            }
            limit = measure_hardware().bytes_per_second / token_bytes
            base, distinct, single = (speeds[each] for each in workloads)
            for values, ratio in zip(ratios.values(), (distinct / base, single / limit), strict=True):
                values.append(ratio)
            print(f"base {base:.1f}, distinct {distinct:.1f}, single-base {single:.1f} of {limit:.1f}", flush=True)
    for name, values in ratios.items():
        print(f"{name}: {median(values):.1%} ({min(values):.1%} to {max(values):.1%} by round)")


if __name__ == "__main__":
    main()
