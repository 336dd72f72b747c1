"""Compares the `sampled` workload (temperature 1, top-p 0.9) with `distinct`, which is the same but greedy.

In each round two servers run one workload each, in turns of a tenth of a second as in `against.py`, so that the
machine's drift affects both alike. The servers swap workloads after every round.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from against import median_interval, serve
from servers import DEFAULT_MODEL, time_in_turns

from lora_cache.models.checkpoint import read_spec
from server.bench.driver import drive
from server.bench.workloads import Load, Workload, make_users

THIS_TREE = Path(__file__).resolve().parents[1]


def time_rounds(model: str, workloads: tuple[Workload, Workload], load: Load, rounds: int) -> Iterator[list[float]]:
    """Yields the seconds that each of the two workloads took, in each round."""
    spec = read_spec(model)
    with serve(THIS_TREE, model, spec, load) as first, serve(THIS_TREE, model, spec, load) as second:
        for turn in range(rounds):
            servers = (first, second) if turn % 2 else (second, first)
            traffic = dict(zip(servers, (make_users(each, load, spec.vocab_size) for each in workloads), strict=True))
            work = {
                each.pid: partial(drive, each.target, traffic[each], each.adapters, stream=False)
                for each in (first, second)
            }
            seconds = time_in_turns(work)
            yield [seconds[each.pid] for each in servers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--users", type=int, default=Load.users)
    options = parser.parse_args()
    workloads, ratios = (Workload.DISTINCT, Workload.SAMPLED), []
    for greedy, sampled in time_rounds(options.model, workloads, Load(users=options.users), options.rounds):
        ratios.append(greedy / sampled)
        print(f"greedy {greedy:.2f} s; sampled {sampled:.2f} s", flush=True)
    print(
        f"Sampling reaches {median(ratios):.1%} of greedy throughput ({min(ratios):.1%} to {max(ratios):.1%} by round)"
    )
    if bounds := median_interval(ratios):
        print(f"The median's 90% interval is {bounds[0]:.1%} to {bounds[1]:.1%}")


if __name__ == "__main__":
    main()
