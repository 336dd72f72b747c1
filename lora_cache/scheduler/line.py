"""The order in which one tenant's waiting requests are offered a place in one model's batch."""

from collections.abc import Iterator, Sequence
from math import inf

from lora_cache.scheduler.group import Group
from lora_cache.scheduler.request import Request
from lora_cache.scheduler.tenant import Share

_LARGE_GROUP_PART = 8  # a group is large if it has more than one in this many of its tenant's running requests
_FAILED_CLAIMS = 2  # how many of a line's claims may fail, since each looks at every running request
_BLOCKS_PER_TOKEN = 16  # taking this many blocks counts as one token's work, which bounds a step's admissions


def in_large_group(request: Request) -> bool:
    return request.group is not None and request.group.running > max(1, request.share.running // _LARGE_GROUP_PART)


class Line:
    """Offers waiting requests in order of arrival, while the older running ones leave a step any tokens.

    After that it offers only prompts that are much shorter than those being computed. A scored prompt advances by
    output rows and leaves most of a step's tokens, so it holds back only other scored prompts. The requests of a large
    group come after all others. A line lasts for one step, and both of its lists are ordered from the oldest.
    """

    def __init__(self, share: Share, waiting: Sequence[Request], running: Sequence[Request]) -> None:
        self.claims_left = _FAILED_CLAIMS
        self._waiting = waiting
        step_tokens = share.model.limits.max_batch_tokens
        ready = [request for request in running if not request.loading]
        self.tokens = Backlog(step_tokens, [request for request in ready if not request.is_scoring])
        self.scores = Backlog(step_tokens, [request for request in ready if request.is_scoring])
        self._refused: set[Group] = set()

    def __iter__(self) -> Iterator[tuple["Line", Request]]:
        later = []
        for request in self._waiting:
            if request.num_tokens >= self.tokens.too_long:
                if self.tokens.too_long <= 1:
                    return
            elif in_large_group(request):
                later.append(request)
            elif self._may_offer(request):
                yield self, request
        for request in later:
            if self._may_offer(request) and not (self.tokens.is_full or (request.is_scoring and self.scores.is_full)):
                yield self, request

    def note_admission(self, request: Request) -> None:
        tokens = len(request.table.blocks) // _BLOCKS_PER_TOKEN
        tokens += 0 if request.loading else request.num_unscheduled_tokens
        (self.scores if request.is_scoring else self.tokens).add(tokens)

    def note_refusal(self, request: Request) -> None:
        """Withholds the rest of the request's group, since looking up each one's prefix would cost time."""
        if request.group:
            self._refused.add(request.group)

    def close(self) -> None:
        self.tokens.too_long = 0

    def _may_offer(self, request: Request) -> bool:
        if request.group and (request.group in self._refused or request.group.waits_for_leader(request)):
            return False
        return self.tokens.allows(request) and (not request.is_scoring or self.scores.allows(request))


class Backlog:
    """The tokens that are still to be computed for the running requests ahead of the one on offer."""

    def __init__(self, step_tokens: int, running: Sequence[Request]) -> None:
        self.is_full = False  # whether a request has found a whole step's tokens ahead of it
        self.too_long = inf  # no request with this many tokens is offered
        self._step_tokens = step_tokens
        self._younger = [*reversed(running)]
        self._prefills = [tokens for each in running if (tokens := each.num_unscheduled_tokens) > 1]
        self._tokens = 0

    def add(self, tokens: int) -> None:
        self._tokens += tokens
        self._prefills.append(tokens)
        if self.is_full:
            self._allow_only_short_prompts()

    def allows(self, request: Request) -> bool:
        if not self.is_full:
            while self._younger and self._younger[-1].arrival < request.arrival:
                self._tokens += self._younger.pop().num_unscheduled_tokens
            if self._tokens >= self._step_tokens:
                self.is_full = True
                self._allow_only_short_prompts()
        return request.num_tokens < self.too_long

    def _allow_only_short_prompts(self) -> None:
        """A prompt is short if the running ones of up to twice its length leave it some of half a step."""
        tokens = 0
        for length in sorted(self._prefills):
            tokens += length
            if 2 * tokens >= self._step_tokens:
                self.too_long = min(self.too_long, length / 2)
                return
