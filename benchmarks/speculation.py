"""Compares a server that speculates with one that does not, on text that repeats its prompt and on text that does not.

Both get the same requests, and take turns to run. Times include the prompt, which is never found in the prefix cache.
The benchmark fails if any answer differs between the two.

python benchmarks/speculation.py
"""

import argparse
from functools import partial
from statistics import median
from typing import NamedTuple

from servers import DEFAULT_MODEL, lora_cache_server, time_in_turns

from lora_cache import Client, Sampling

EDIT = '''Rename the variable `total` to `amount` in this code. Reply with the whole code, and change nothing else.

```python
def invoice(order, prices, tax_rate=0.2):
    """Returns the lines of an invoice, and what the customer must pay."""
    lines = []
    total = 0
    for name, count in sorted(order.items()):
        if name not in prices:
            raise KeyError(f"There is no price for {name}.")
        cost = prices[name] * count
        if count >= 10:
            cost = round(cost * 0.95, 2)
        lines.append(f"{count} x {name}: {cost:.2f}")
        total += cost
    tax = round(total * tax_rate, 2)
    lines.append(f"Tax: {tax:.2f}")
    return lines, total + tax
```'''
CORRECTION = """Correct the spelling in this text. Reply with the whole text, and change nothing else.

The ferry leaves the harbour at seven each morning, and reaches the island about ninety minutes later. Passengers with \
bicycles should arive half an hour early, because the lower deck is loaded first. Tickets can be bought at the kiosk \
beside the lighthouse, but not on board. In winter the crossing is often canceled at short notice, so ring the office \
before you set out. Dogs travel free if they are kept on a lead. The cafe serves tea, soup and sandwiches until the \
boat begins to dock, and the last sailing back to the mainland is at a quarter past six."""
STORY = "Write a story about a lighthouse keeper."


class Workload(NamedTuple):
    prompt: str
    requests: int
    tokens: int  # A greedy answer may end sooner.
    temperature: float


WORKLOADS = {
    "edit": Workload(EDIT, 1, 180, 0),
    "correction": Workload(CORRECTION, 1, 120, 0),
    "story": Workload(STORY, 1, 128, 1),
    "4-stories": Workload(STORY, 4, 64, 1),
    "32-stories": Workload(STORY, 32, 32, 1),
}


def ask(workload: Workload, most_tokens: int, turn: int, client: Client, answers: list[list[int]]) -> None:
    prompt = [{"role": "user", "content": workload.prompt}]
    settings = {"max_tokens": min(workload.tokens, most_tokens), "temperature": workload.temperature}
    running = [
        client.submit(
            prompt,
            sampling=Sampling(**settings, seed=1000 * turn + index, ignore_eos=workload.temperature > 0),
            cache_salt=f"{turn} {workload}",
        )
        for index in range(workload.requests)
    ]
    answers += [generation.result().token_ids for generation in running]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--speculate", type=int, default=11)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--most-tokens", type=int, default=1000, help="cuts every answer short")
    options = parser.parse_args()
    with (
        lora_cache_server(options.model) as plain,
        lora_cache_server(options.model, "--speculate", options.speculate) as speculating,
        Client(plain.address) as plain_client,
        Client(speculating.address) as client,
    ):
        clients = {plain.pid: plain_client, speculating.pid: client}
        print(f"{'Workload':12}{'Speed':>7}{'All rounds':>16}{'Tokens from drafts':>20}{'Drafts accepted':>17}")
        for name in options.workloads:
            ratios, tokens, before = [], 0, client.stats()
            for turn in range(options.rounds):
                answers: dict[int, list[list[int]]] = {pid: [] for pid in sorted(clients, reverse=turn % 2 == 1)}
                send = partial(ask, WORKLOADS[name], options.most_tokens, turn)
                seconds = time_in_turns({pid: partial(send, clients[pid], answers[pid]) for pid in answers})
                if answers[plain.pid] != answers[speculating.pid]:
                    raise SystemExit(f"Speculation changed an answer in round {turn + 1} of {name}.")
                ratios.append(seconds[plain.pid] / seconds[speculating.pid])
                tokens += sum(map(len, answers[plain.pid]))
            after = client.stats()
            accepted = after.accepted_draft_tokens - before.accepted_draft_tokens
            rate = f"{accepted} of {after.draft_tokens - before.draft_tokens}"
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name:12}{median(ratios):6.3f}x{spread:>16}{accepted / tokens:20.0%}{rate:>17}", flush=True)


if __name__ == "__main__":
    main()
