"""The requests that one call starts together, such as the `n` choices of an OpenAI request."""

from typing import Protocol

from kv.blocks import BlockTable
from lora_cache.step.limits import BLOCK_TOKENS


class ChoiceTokens:
    """The tokens of one choice. The prompt's list is shared with the other choices, and only the output is its own."""

    __slots__ = ("output", "prompt")

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.output: list[int] = []

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    def __getitem__(self, positions: slice) -> list[int]:
        (start, stop, _), split = positions.indices(len(self)), len(self.prompt)
        return self.prompt[start:stop] + self.output[max(start - split, 0) : max(stop - split, 0)]

    def append(self, token_id: int) -> None:
        self.output.append(token_id)


class Member(Protocol):
    """What a group needs to know of a scheduler's request."""

    prompt_ids: list[int]
    token_ids: list[int] | ChoiceTokens
    adapter_digest: str
    table: BlockTable
    next_output_position: int
    was_preempted: bool


class Group:
    """The requests of one call. They count as one when the batch is shared out.

    Requests that were given the same list as their prompt are choices of that prompt. The first of them, the leader,
    computes it. The others wait for that, and then find its full blocks in the prefix cache.
    """

    def __init__(self) -> None:
        self.running = 0
        self._leaders: dict[tuple[int, str], Member] = {}

    def waits_for_leader(self, request: Member) -> bool:
        """Says whether another choice is still computing this one's prompt. If none has begun, this one leads."""
        leader = self._leaders.setdefault(_prompt_key(request), request)
        can_save_work = len(request.prompt_ids) > BLOCK_TOKENS or request.next_output_position == 0
        return leader is not request and can_save_work and len(request.prompt_ids) > 1 and not _has_sampled(leader)

    def follow_leader(self, request: Member) -> None:
        """Spares a choice what its leader has done already, which is to hash the prompt and to score it."""
        leader, prompt_tokens = self._leaders[_prompt_key(request)], len(request.prompt_ids)
        if leader is not request and _has_sampled(leader) and not request.was_preempted:
            request.table.adopt_keys(leader.table, prompt_tokens // BLOCK_TOKENS)
            request.next_output_position = prompt_tokens - 1

    def leave(self, request: Member) -> None:
        """Lets another choice take over from a leader that ends before it has computed the prompt."""
        if self._leaders.get(_prompt_key(request)) is request and not _has_sampled(request):
            del self._leaders[_prompt_key(request)]


def _prompt_key(request: Member) -> tuple[int, str]:
    return id(request.prompt_ids), request.adapter_digest


def _has_sampled(request: Member) -> bool:
    return len(request.token_ids) > len(request.prompt_ids)
