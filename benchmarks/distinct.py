"""Compares the `distinct` workload with `base`, and with the hardware's limit.

The two run in turns, as in `sampled.py`. The machine's peak is measured again after every third round.
"""

import argparse
from statistics import median

from hardware import measure_hardware
from sampled import time_rounds
from servers import DEFAULT_MODEL

from lora_cache.models.checkpoint import read_spec
from server.bench.workloads import Load, Workload, batch_adapters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    load, spec = Load(), read_spec(options.model)
    ratios: dict[str, list[float]] = {"base": [], "the limit": []}
    rounds = time_rounds(options.model, (Workload.BASE, Workload.DISTINCT), load, options.rounds)
    for turn, seconds in enumerate(rounds):
        if turn % 3 == 0:
            limit = measure_hardware().limit(spec, batch_adapters(Workload.DISTINCT, load.users), load)
        base, distinct = (load.users * load.output_tokens / each for each in seconds)
        ratios["base"].append(distinct / base)
        ratios["the limit"].append(distinct / limit)
        print(f"base {base:.0f}, distinct {distinct:.0f} and its limit {limit:.0f} tokens/s", flush=True)
    for name, values in ratios.items():
        print(f"distinct reaches {median(values):.1%} of {name} ({min(values):.1%} to {max(values):.1%} by round)")


if __name__ == "__main__":
    main()
