"""What a benchmark sends, as plain data."""

import random
from dataclasses import dataclass, replace
from enum import StrEnum

RANK = 16
_SAMPLED_TOP_P = 0.9
_MIXED_RANKS = (8, 16, 4, 32)
_CHAT_ADAPTERS, _CHAT_TURNS, _CHAT_SYSTEM_PROMPTS = 4, 3, 4


class Workload(StrEnum):
    SINGLE_BASE = "single-base"
    SINGLE = "single"
    BASE = "base"
    IDENTICAL = "identical"
    DISTINCT = "distinct"
    ZIPF = "zipf"
    CHAT = "chat"
    SAMPLED = "sampled"


# These workloads send all their requests at once.
BATCH_WORKLOADS = (Workload.SINGLE_BASE, Workload.SINGLE, Workload.BASE, Workload.IDENTICAL, Workload.DISTINCT)


@dataclass(frozen=True, kw_only=True)
class Load:
    users: int = 32
    prompt_tokens: int = 64
    output_tokens: int = 64
    arrivals_per_second: float = 2.0
    zipf_adapters: int = 48


@dataclass(frozen=True)
class Request:
    adapter: int | None  # This is an index into the run's adapters.
    prompt: list[int]
    output_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0


@dataclass(frozen=True)
class User:
    """A simulated user, who arrives and then sends each request once the one before it is answered."""

    requests: list[Request]
    arrival_seconds: float = 0.0


def adapter_ranks(workload: Workload, load: Load) -> list[int]:
    """Returns one rank for each adapter that the workload needs."""
    if workload is Workload.ZIPF:
        return [_MIXED_RANKS[index % len(_MIXED_RANKS)] for index in range(load.zipf_adapters)]
    counts = {Workload.SINGLE: 1, Workload.IDENTICAL: 1, Workload.DISTINCT: load.users, Workload.CHAT: _CHAT_ADAPTERS}
    return [RANK] * counts.get(Workload.DISTINCT if workload is Workload.SAMPLED else workload, 0)


def batch_adapters(workload: Workload, users: int) -> list[int | None]:
    """Returns each request's adapter, for one of BATCH_WORKLOADS."""
    adapters: dict[Workload, list[int | None]] = {
        Workload.SINGLE_BASE: [None],
        Workload.SINGLE: [0],
        Workload.BASE: [None] * users,
        Workload.IDENTICAL: [0] * users,
        Workload.DISTINCT: list(range(users)),
    }
    return adapters[workload]


def make_users(workload: Workload, load: Load, vocab_size: int, run: int = 0) -> list[User]:
    """Returns the users of one run.

    Their arrivals and adapters depend on `run` alone, so every server gets the same traffic. Their prompts are new on
    every call.
    """
    traffic = random.Random(run)

    def request(adapter: int | None, history: list[int]) -> Request:
        return Request(adapter, history + random_prompt(load.prompt_tokens, vocab_size), load.output_tokens)

    def conversation(adapter: int, system_prompt: list[int]) -> list[Request]:
        turns = [request(adapter, system_prompt)]
        while len(turns) < _CHAT_TURNS:
            # Not every server returns token ids, so random ones stand in for its answer.
            turns.append(request(adapter, turns[-1].prompt + random_prompt(load.output_tokens, vocab_size)))
        return turns

    if workload in BATCH_WORKLOADS:
        return [User([request(adapter, [])]) for adapter in batch_adapters(workload, load.users)]
    if workload is Workload.SAMPLED:
        return [User([replace(request(each, []), temperature=1.0, top_p=_SAMPLED_TOP_P)]) for each in range(load.users)]
    if workload is Workload.ZIPF:
        visits = [[request(adapter, [])] for adapter in zipf_choices(load.zipf_adapters, load.users, traffic)]
    else:
        system_prompt = random_prompt(_CHAT_SYSTEM_PROMPTS * load.prompt_tokens, vocab_size)
        visits = [conversation(user % _CHAT_ADAPTERS, system_prompt) for user in range(load.users)]
    users, arrival_seconds = [], 0.0
    for requests in visits:
        users.append(User(requests, arrival_seconds))
        arrival_seconds += traffic.expovariate(load.arrivals_per_second)
    return users


def zipf_choices(adapters: int, count: int, generator: random.Random) -> list[int]:
    """Draws adapters at random, with adapter i in proportion to 1 / (i + 1)."""
    return generator.choices(range(adapters), [1 / place for place in range(1, adapters + 1)], k=count)


def random_prompt(tokens: int, vocab_size: int) -> list[int]:
    """Returns random token ids. They are never seeded, as a repeated prompt would measure the server's prefix cache."""
    # Both ends of the vocabulary are avoided, because special tokens lie there.
    return random.Random().choices(range(vocab_size // 50, vocab_size * 4 // 5), k=tokens)
