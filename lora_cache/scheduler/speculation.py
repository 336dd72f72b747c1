"""Fills the room that a step has to spare with drafts: guessed tokens that the step verifies as it samples."""

from collections.abc import Mapping, Sequence

from kv.pool import Outcome, Pool
from lora_cache.scheduler.drafter import Drafter
from lora_cache.scheduler.request import Request
from lora_cache.step.limits import BatchLimits, blocks_for
from lora_cache.step.plan import LAST_SAMPLE, Output, Span


class Speculation:
    """Adds drafts to a step that has been planned without them, so they take nothing that another request wants.

    A request's counts of tokens leave its drafts out until they are accepted. So does its tenant's account. The KV of a
    rejected draft lies past the computed tokens, where nothing reads it, and the next step writes over it.
    """

    def __init__(self, max_drafts: int, limits: BatchLimits, busy_rows: int) -> None:
        self.draft_tokens = self.accepted_tokens = 0
        self._max_drafts = max_drafts
        self._max_tokens = min(busy_rows, limits.max_batch_tokens)  # Beyond this, a row costs as much as it can save.
        self._max_output_rows = limits.max_output_rows

    def reserve(self, running: Sequence[Request], pool: Pool, spare_bytes: int) -> int:
        """Gives requests whose drafts are being accepted their next blocks early, if `spare_bytes` stay reclaimable.

        Returns the bytes that it took.
        """
        taken_bytes = 0
        if not self._max_drafts or len(running) >= self._max_tokens:
            return taken_bytes
        for request in running:
            if request.drafter and request.drafter.is_hitting:
                wanted = blocks_for(min(request.num_tokens + self._max_drafts, request.max_kv_tokens))
                blocks = [request.table.new_block() for _ in range(len(request.table.blocks), wanted)]
                if blocks and pool.acquire(blocks, spare_bytes=spare_bytes) is Outcome.GRANTED:
                    for block in blocks:
                        request.table.append(block)
                        taken_bytes += block.size_bytes
        return taken_bytes

    def add_drafts(self, spans: list[Span], requests: Mapping[int, Request], tokens: int, output_rows: int) -> bool:
        """Lengthens the decodes of a step that has this many tokens and output rows. Returns whether any grew."""
        room = min(self._max_tokens - tokens, self._max_output_rows - output_rows)
        if not self._max_drafts or room <= 0:
            return False
        guesses = [(self._guess(span, requests[span.request_id]), index) for index, span in enumerate(spans)]
        guesses.sort(key=lambda guess: len(guess[0]))
        # Each gets an equal part of the room, and what a short guess leaves goes to the longer ones.
        for served, (guess, index) in enumerate(guesses):
            if drafts := guess[: room // (len(guesses) - served)]:
                span, room = spans[index], room - len(drafts)
                spans[index] = span._replace(token_ids=span.token_ids + drafts, output_rows=1 + len(drafts))
        return any(guess for guess, _ in guesses)

    def settle(self, request: Request, drafted: int, accepted: int) -> None:
        """Moves a request past its accepted drafts, and charges its tenant as if it had decoded them one by one."""
        assert request.drafter
        request.drafter.learn(accepted)
        request.pass_over(accepted)
        request.share.served += accepted / request.share.tenant.weight
        self.draft_tokens += drafted
        self.accepted_tokens += accepted

    def _guess(self, span: Span, request: Request) -> list[int]:
        if len(span.token_ids) > 1 or not span.output_rows or span.output is not Output.SAMPLE:
            return []
        most = min(self._max_drafts, min(request.table.capacity_tokens, request.max_kv_tokens) - span.end_position)
        if most <= 0:
            return []
        request.drafter = request.drafter or Drafter(request.token_ids)
        return request.drafter.guess(most, unknown=span.token_ids.count(LAST_SAMPLE))
