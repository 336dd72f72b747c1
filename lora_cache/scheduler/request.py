"""A request as the scheduler sees it."""

from dataclasses import dataclass, field

from kv.blocks import BlockTable
from kv.entry import Entry
from lora_cache.catalog.leases import AdapterVersion, Lease
from lora_cache.messages import Tier
from lora_cache.step.plan import PlacedAdapter, ScheduledModel


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """There are no phases: `num_computed_tokens` chases the length of `token_ids`, which each sampled token extends."""

    request_id: int
    model: ScheduledModel
    arrival: int  # its place in line among all requests; the highest counts as the youngest
    token_ids: list[int]
    max_tokens: int
    salt: str
    lease: Lease
    adapter_found_in: Tier | None

    # Both are set once its weights are in the host tier.
    table: BlockTable = field(init=False)
    adapter: PlacedAdapter | None = None

    num_computed_tokens: int = 0
    num_cached_prompt_tokens: int = 0
    preempted: bool = False  # ever
    loading: list[Entry] = field(default_factory=list)  # what it was admitted with, and may still be on its way
    times_overtaken: int = 0
    needed_bytes: int = 0  # when admission last refused it

    @property
    def weights(self) -> AdapterVersion | None:
        return self.lease.weights

    @property
    def adapter_digest(self) -> str:
        return self.weights.description.digest if self.weights else ""

    def is_loading(self) -> bool:
        while self.loading and not self.loading[-1].loading:
            self.loading.pop()
        return bool(self.loading)
