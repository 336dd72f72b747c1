"""Counts the requests and tokens of each tenant and each adapter. A request is counted once, when it ends."""

from collections import OrderedDict, defaultdict
from operator import add
from typing import NamedTuple

from lora_cache.messages import AdapterUsage, TenantUsage
from lora_cache.owners import owner_of, task_id_of

MAX_ROWS = 65_536  # for each tenant; the row that was used longest ago makes way, and its counts stay in the totals


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    output_tokens: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(add, self, other))


class UsageLedger:
    """The engine's thread writes the ledger. Any thread may copy `totals`, whose values never change in place."""

    def __init__(self) -> None:
        self.totals: dict[str, Counts] = {}  # by tenant; the operator's name is empty
        self._rows: defaultdict[str, OrderedDict[tuple[int | None, str], Counts]] = defaultdict(OrderedDict)

    def count(self, tenant: str, lora_task_id: int | None, name: str, counts: Counts) -> None:
        self.totals[tenant] = self.totals.get(tenant, Counts()).plus(counts)
        rows = self._rows[tenant]
        rows[lora_task_id, name] = rows.pop((lora_task_id, name), Counts()).plus(counts)
        if len(rows) > MAX_ROWS:
            rows.popitem(last=False)

    def snapshot(self, tenant: str) -> "UsageSnapshot":
        """Copies a tenant's counts, on the engine's thread. That is quick, and leaves the rest to the caller's."""
        return UsageSnapshot(tenant, self.totals.get(tenant, Counts()), dict(self._rows[tenant]))


class UsageSnapshot(NamedTuple):
    tenant: str
    total: Counts
    rows: dict[tuple[int | None, str], Counts]

    def report(self) -> TenantUsage:
        adapters = (
            AdapterUsage(
                lora_task_id=None if key is None else task_id_of(key),
                name=name,
                shared=key is not None and owner_of(key) != self.tenant,
                **counts._asdict(),
            )
            for (key, name), counts in self.rows.items()
        )
        in_order = sorted(adapters, key=lambda each: (each.lora_task_id is not None, each.lora_task_id, each.name))
        return TenantUsage(tenant=self.tenant, adapters=tuple(in_order), **self.total._asdict())
