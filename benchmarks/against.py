"""Compares this checkout's CPU speed with another checkout's, in one run of about four minutes.

    git worktree add ../before main
    python benchmarks/against.py ../before

A shared machine's speed drifts by more than most changes gain or lose. So in each round both servers get the same
requests, and take turns to run for a tenth of a second while the other is suspended. A server's time is the sum of
its turns. To see how much noise is left, compare this checkout with itself.
"""

import argparse
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from servers import DEFAULT_MODEL, lora_cache_server, time_in_turns

from lora_cache import Client
from lora_cache.models.checkpoint import read_spec
from lora_cache.models.spec import ModelSpec
from server.bench.adapters import uploaded_adapters
from server.bench.driver import drive, warm_up
from server.bench.targets import GrpcTarget
from server.bench.workloads import Load, User, Workload, adapter_ranks, make_users

_THIS_TREE = Path(__file__).resolve().parents[1]
_WORKLOADS = ("distinct", "identical", "base", "single", "long-prefill")
_CONFIDENCE = 0.9
# One request is over in a few turns, which is too few to even out the noise. So `single` sends several in a row.
_SINGLE_REQUESTS = 3
# These variables keep a server from writing compiled code into its checkout.
_LEAVE_TREE_UNCHANGED = {"NUMBA_CACHE_DIR": str(_THIS_TREE / "build/benchmarks/numba"), "PYTHONDONTWRITEBYTECODE": "1"}


@dataclass(frozen=True, eq=False)
class Server:
    pid: int
    target: GrpcTarget
    adapters: list[str]


@contextmanager
def serve(tree: Path, model: str, spec: ModelSpec, load: Load) -> Iterator[Server]:
    """Starts the server of the checkout at `tree`, uploads the adapters, and warms it up."""
    variables = {} if tree == _THIS_TREE else _LEAVE_TREE_UNCHANGED
    with (
        lora_cache_server(model, "--device", "cpu", variables=variables, tree=tree) as running,
        Client(running.address) as client,
        uploaded_adapters(client, spec, adapter_ranks(Workload.DISTINCT, load)) as adapters,
    ):
        target = GrpcTarget(client, spec.vocab_size)
        warm_up(target, Workload.DISTINCT, load, adapters)
        yield Server(running.pid, target, adapters)


def make_traffic(name: str, load: Load, long_tokens: int, vocab_size: int) -> list[User]:
    if name == "long-prefill":
        return make_users(Workload.SINGLE_BASE, replace(load, prompt_tokens=long_tokens, output_tokens=1), vocab_size)
    if name == "single":
        return [User([make_users(Workload.SINGLE, load, vocab_size)[0].requests[0] for _ in range(_SINGLE_REQUESTS)])]
    return make_users(Workload(name), load, vocab_size)


def time_traffic(servers: Sequence[Server], users: Sequence[User]) -> dict[Server, float]:
    """Sends every server the same traffic, and returns the seconds that each one needed."""
    work = {each.pid: partial(drive, each.target, users, each.adapters, stream=False) for each in servers}
    seconds = time_in_turns(work)
    return {server: seconds[server.pid] for server in servers}


def measure(options: argparse.Namespace) -> dict[str, list[float]]:
    """Returns, for each workload and round, this checkout's speed divided by the other's."""
    spec = read_spec(options.model)
    load = Load(users=options.users, prompt_tokens=options.prompt_tokens, output_tokens=options.output_tokens)
    ratios: dict[str, list[float]] = {name: [] for name in options.workloads}
    trees, rounds = {"this": _THIS_TREE, "other": options.other_tree}, 0
    # A process can be lucky in the memory that it gets, so both servers are restarted halfway, in the opposite order.
    for start_order in (("this", "other"), ("other", "this")):
        with ExitStack() as stack:
            servers = {side: stack.enter_context(serve(trees[side], options.model, spec, load)) for side in start_order}
            this, other = servers["this"], servers["other"]
            deadline = time.perf_counter() + options.seconds / 2
            while time.perf_counter() < deadline:
                rounds += 1
                for name, values in ratios.items():
                    users = make_traffic(name, load, options.long_tokens, spec.vocab_size)
                    seconds = time_traffic((this, other) if rounds % 2 else (other, this), users)
                    values.append(seconds[other] / seconds[this])
                latest = ", ".join(f"{name} {values[-1]:.3f}" for name, values in ratios.items())
                print(f"Round {rounds}: {latest}", flush=True)
    return ratios


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Returns the sign test's confidence interval for the median, or None if there are too few values for one."""
    ordered, interval, tail = sorted(values), None, 0.0
    for index in range(len(ordered) // 2):
        tail += math.comb(len(ordered), index) / 2 ** len(ordered)
        if 1 - 2 * tail >= _CONFIDENCE:
            interval = ordered[index], ordered[-1 - index]
    return interval


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other_tree", type=lambda text: Path(text).resolve(), help="the other checkout's folder")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    parser.add_argument("--seconds", type=float, default=180, help="how long to keep starting rounds (%(default)s)")
    parser.add_argument("--users", type=int, default=Load.users)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=32)
    parser.add_argument("--long-tokens", type=int, default=1024, help="the prompt's length in long-prefill")
    options = parser.parse_args()
    if not (options.other_tree / "server/cli.py").is_file():
        parser.error(f"{options.other_tree} is not a checkout of lora-cache")
    if min(options.seconds, options.users, options.prompt_tokens, options.output_tokens, options.long_tokens) <= 0:
        parser.error("the seconds, users and tokens must be above 0")

    print(f"The speed of {_THIS_TREE} divided by that of {options.other_tree}. Above 1, the first is faster.")
    ratios = measure(options)
    print(f"\n{'Workload':12}  {'Median':>6}  {f'{_CONFIDENCE:.0%} interval':14}  All rounds")
    for name, values in ratios.items():
        bounds = median_interval(values)
        interval = f"{bounds[0]:.3f} to {bounds[1]:.3f}" if bounds else "too few rounds"
        print(f"{name:12}  {median(values):6.3f}  {interval:14}  {min(values):.3f} to {max(values):.3f}")


if __name__ == "__main__":
    main()
