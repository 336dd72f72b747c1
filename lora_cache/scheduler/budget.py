"""How one tenant's requests share the tokens and output rows that it gets in a step."""

from collections.abc import Iterable, Sequence
from math import ceil

from lora_cache.scheduler.request import Request
from lora_cache.step.limits import BatchLimits

_DECODES_PART = 3 / 4
_OLDEST_PROMPT_PART = 1 / 2


class Budget:
    """The tokens and output rows that a step has left, and the tokens that it has granted to each request."""

    def __init__(self, limits: BatchLimits) -> None:
        self.tokens, self.rows = limits.max_batch_tokens, limits.max_output_rows
        self.grants: dict[Request, int] = {}

    def serve(self, decodes: Sequence[Request], prefills: Sequence[Request], tokens: int, rows: int) -> None:
        """Grants at most `tokens` and `rows` to these requests.

        Decodes come first, but leave a part to the prompts. The oldest prompt gets a part of what remains, so that it
        is sure to end. The rest goes to the shortest prompts, so that they do not wait for a long one.
        """
        kept_tokens, kept_rows = max(self.tokens - tokens, 0), max(self.rows - rows, 0)

        def grant(requests: Iterable[Request], part: float = 1) -> None:
            self._grant(requests, ceil((self.tokens - kept_tokens) * part), ceil((self.rows - kept_rows) * part))

        grant(decodes, _DECODES_PART)
        grant(prefills, _OLDEST_PROMPT_PART)
        grant(sorted(prefills, key=lambda request: request.num_unscheduled_tokens))
        grant(decodes)

    def _grant(self, requests: Iterable[Request], tokens: int, rows: int) -> None:
        for request in requests:
            if not tokens:
                return
            granted = self.grants.get(request, 0)
            first = request.num_scheduled_tokens + granted
            first_output = max(first, request.next_output_position)
            end = min(request.num_tokens, first + tokens, first_output + rows)
            if end > first:
                used_tokens, used_rows = end - first, max(end - first_output, 0)
                self.grants[request] = granted + used_tokens
                tokens, self.tokens = tokens - used_tokens, self.tokens - used_tokens
                rows, self.rows = rows - used_rows, self.rows - used_rows
