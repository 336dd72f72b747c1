"""A request as the scheduler sees it."""

from dataclasses import dataclass, field

from kv.blocks import BlockTable, root_key
from kv.entry import Entry
from kv.pool import Pool
from lora_cache.adapters.activation import first_adapted_position
from lora_cache.catalog.version import AdapterVersion, Lease
from lora_cache.messages import Tier
from lora_cache.scheduler.drafter import Drafter
from lora_cache.scheduler.group import ChoiceTokens, Group
from lora_cache.scheduler.tenant import Share
from lora_cache.step.limits import BLOCK_TOKENS
from lora_cache.step.plan import LAST_SAMPLE, Output, PlacedAdapter, ScheduledModel, Span

_FED_BACK = [LAST_SAMPLE]  # shared, because a list for each span would bring on more garbage collections


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """There are no prefill and decode phases, only three counts that chase each other.

    `num_tokens` is how many tokens need KV, including one that a launched step is still sampling.
    `num_scheduled_tokens` of them are in a step that has been planned, and `num_computed_tokens` in one that has ended.
    """

    request_id: int
    model: ScheduledModel
    arrival: int  # its place in line among all requests; the highest counts as the youngest
    share: Share
    group: Group | None
    prompt_ids: list[int]  # the caller's list, which nothing changes
    token_ids: list[int] | ChoiceTokens  # the prompt, and the samples that have been committed
    max_tokens: int
    next_output_position: int  # the first position whose logits are wanted and have not been scheduled
    salt: str
    lease: Lease
    adapter_found_in: Tier | None

    # `make_ready` sets these, once the adapter is in the host tier.
    table: BlockTable = field(init=False)
    adapter: PlacedAdapter | None = None
    adapter_digest: str = ""
    adapter_start: int = 0  # the first position at which the adapter acts
    last_output: Output = Output.SAMPLE  # what becomes of the logits of its last token

    num_tokens: int = field(init=False)
    max_kv_tokens: int = field(init=False)
    is_long: bool = False  # whether it takes longrope's long frequencies; `RopeSwitch` decides
    num_scheduled_tokens: int = 0
    num_computed_tokens: int = 0
    num_cached_prompt_tokens: int = 0
    was_preempted: bool = False
    preempted_at_tokens: int = -1  # the most that had been scheduled when it was preempted
    loading: list[Entry] = field(default_factory=list)  # what it was admitted with, and may still be on its way
    times_overtaken: int = 0
    needed_bytes: int = 0  # as of the last time that admission refused it
    drafter: Drafter | None = None  # made when a step first has room for its drafts

    def __post_init__(self) -> None:
        self.num_tokens = len(self.token_ids)
        self.max_kv_tokens = self.num_tokens + self.max_tokens - 1  # the last sample is never fed back

    @property
    def version(self) -> AdapterVersion | None:
        return self.lease.version

    @property
    def num_unscheduled_tokens(self) -> int:
        return self.num_tokens - self.num_scheduled_tokens

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs output rows for tokens of its prompt."""
        return self.next_output_position < self.num_tokens - 1

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from the prefix cache. It keeps no logits, so they end before the first output."""
        return self.next_output_position // BLOCK_TOKENS

    def make_ready(self, pool: Pool) -> None:
        """Gives the request its block table, and takes from its adapter all that scheduling needs."""
        model, root = self.model, root_key(self.model.name, self.salt, "long" if self.is_long else "")
        self.table = BlockTable(pool, root, self.token_ids, BLOCK_TOKENS, model.block_bytes, model.index)
        if self.version is None:
            return
        description = self.version.description
        self.adapter_digest = description.digest
        self.last_output = Output.POOL if description.labels else Output.SAMPLE
        if (start := first_adapted_position(self.prompt_ids, description.invocation_tokens)) is not None:
            self.adapter, self.adapter_start = self.version.placed, start
            self.table.name_adapter(description.digest, start)

    def count_as_running(self, change: int) -> None:
        self.share.running += change
        if self.group:
            self.group.running += change

    def is_loading(self) -> bool:
        while self.loading and not self.loading[-1].loading:
            self.loading.pop()
        return bool(self.loading)

    def schedule(self, max_tokens: int, max_output_rows: int) -> list[Span]:
        """Takes as many of its next tokens as the two limits allow."""
        first, first_output, last = self.num_scheduled_tokens, self.next_output_position, self.num_tokens - 1
        if first == last and max_tokens and max_output_rows:  # a decode, which is most of what a step holds
            self.num_scheduled_tokens = self.next_output_position = end = last + 1
            self.num_tokens += end < self.max_kv_tokens
            return [self._span(first, end, 1, self.last_output)]
        end = min(last + 1, first + max_tokens, first_output + max_output_rows)
        if first < self.adapter_start < last and first_output < last:
            end = min(end, last)  # The scored tokens take both of a request's spans, so the last token waits a step.
        self.num_scheduled_tokens, self.next_output_position = end, max(first_output, end)
        spans = []
        if first_output < (scored_end := min(end, last)):
            spans += self._spans(first, scored_end, scored_end - first_output, Output.SCORE)
            first = scored_end
        if first < end:
            spans += self._spans(first, end, int(end > last), self.last_output)
        if last < end < self.max_kv_tokens:
            self.num_tokens += 1
        return spans

    def pass_over(self, accepted_drafts: int) -> None:
        """Counts drafts as scheduled, once their step has accepted them. No later step may have been planned."""
        self.num_scheduled_tokens = self.next_output_position = self.num_scheduled_tokens + accepted_drafts
        self.num_tokens = min(self.num_tokens + accepted_drafts, self.max_kv_tokens)

    def _spans(self, first: int, end: int, output_rows: int, output: Output) -> list[Span]:
        """Returns these tokens as one span, or as two if the adapter starts to act among them."""
        if not first < (start := self.adapter_start) < end:
            return [self._span(first, end, output_rows, output)]
        later_rows = min(output_rows, end - start)
        return [self._span(first, start, output_rows - later_rows, output), self._span(start, end, later_rows, output)]

    def _span(self, first: int, end: int, output_rows: int, output: Output) -> Span:
        token_ids = self.token_ids[first:end] or _FED_BACK
        adapter = self.adapter if first >= self.adapter_start else None
        return Span(self.request_id, token_ids, first, self.table.offsets, adapter, output_rows, output, self.is_long)
