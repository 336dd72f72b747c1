"""How tenants share a model: each gets tokens in proportion to its weight, for as long as it can use them."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat, zip_longest

from lora_cache.errors import InvalidArgumentError, ResourceExhaustedError, TenantLimitError
from lora_cache.scheduler.budget import Budget
from lora_cache.scheduler.line import Line
from lora_cache.scheduler.request import Request
from lora_cache.scheduler.tenant import Share, Tenant
from lora_cache.scheduler.victims import Claim
from lora_cache.step.plan import ScheduledModel

# These three are counted in the tokens of a full step.
_CREDIT_STEPS = 1  # how much a tenant can save up while it asks for less than its share
_CLAIM_STEPS = 0.5  # how far a tenant must be behind another to take room from it
_DEBT_STEPS = 16  # how much of a lead is remembered, unless the longest prompt is more

_SURE_PART = 0.5  # a tenant gets this part of its share in every step, however far ahead it is


class Fairness:
    """Keeps each tenant's accounts, and decides from them who is admitted, who gives way and who gets a step's tokens.

    The tenant that has been served least comes first. A model's *level* is the service of the least served tenant that
    wants more, and one that wanted less is raised to just below the level, so that idle time earns little credit.
    Without tenants there is one share for each model.
    """

    def __init__(self, models: Sequence[ScheduledModel], max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._shares: dict[str, dict[ScheduledModel, Share]] = {}  # by the tenant's name
        self._active: dict[ScheduledModel, list[Share]] = {model: [] for model in models}  # those that have requests
        self._levels = dict.fromkeys(models, 0.0)

    # Acceptance.

    def check_call_fits(self, requests: int, tenant: Tenant | None) -> None:
        """Raises if one call asks for more answers than even an idle server would accept. Any thread may call this."""
        limits = {"--max-waiting-requests": self._max_waiting, "max_requests": tenant.max_requests if tenant else None}
        for name, limit in limits.items():
            if limit is not None and requests > limit:
                raise InvalidArgumentError(
                    f"the request asks for {requests} choices, but only {limit} can be accepted at once ({name}): "
                    "lower n, or send fewer prompts"
                )

    def check_room(self, tenant: Tenant, model: ScheduledModel) -> None:
        """Raises if the tenant may have no more requests. Neither the outcome nor its words count another's."""
        shares = self._shares.get(tenant.name, {})
        requests = sum(share.requests for share in shares.values())
        if tenant.max_requests is not None and requests >= tenant.max_requests:
            raise TenantLimitError(
                f"this tenant has {requests} requests under way, and may have {tenant.max_requests} (max_requests)"
            )
        if model in shares and (waiting := shares[model].waiting) >= self._max_waiting:
            refusal = TenantLimitError if tenant.name else ResourceExhaustedError
            raise refusal(f"the queue is full: {waiting} requests are waiting (--max-waiting-requests)")

    def join(self, tenant: Tenant, model: ScheduledModel) -> Share:
        """Counts a new request, and returns its share."""
        shares = self._shares.setdefault(tenant.name, {})
        share = shares.setdefault(model, Share(tenant, model))
        self.update(tenant)
        if not share.requests:
            self._active[model].append(share)
            self._keep_near_level(share)
        share.requests += 1
        return share

    def leave(self, share: Share) -> None:
        share.requests -= 1
        if not share.requests:
            self._active[share.model].remove(share)

    def update(self, tenant: Tenant) -> None:
        """Applies a tenant's new weight to the requests that it has already."""
        for share in self._shares.get(tenant.name, {}).values():
            share.tenant = tenant

    # Admission.

    def lines(self, waiting: Sequence[Request], running: Sequence[Request]) -> list[list[Line]]:
        """Returns the lines in turns. The first turn has each model's first line, and so on."""
        waiting_of, running_of = self._by_share(waiting), self._by_share(running)
        orders = (self._in_order([each for each in shares if waiting_of[each]]) for shares in self._active.values())
        return [
            [Line(share, waiting_of[share], running_of[share]) for share in turn if share]
            for turn in zip_longest(*orders)
        ]

    def claim(self, request: Request, running: Sequence[Request]) -> Claim:
        """Returns what a request that finds no room may take from the running ones."""
        own = request.share
        margin = _CLAIM_STEPS * own.model.limits.max_batch_tokens / own.tenant.weight
        # A tenant's only request may go first whatever the tenant has had, so that a light user is never kept waiting.
        least_lead = float("-inf") if own.requests == 1 and not request.was_preempted else self._lead(own) + margin
        others = (share for shares in self._active.values() for share in shares if share.tenant.name != own.tenant.name)
        return Claim(request, running, {share for share in others if self._lead(share) >= least_lead})

    def _in_order(self, shares: list[Share]) -> list[Share]:
        """Orders shares from the least served. Those with a single request go first, unless another is shut out."""
        nobody_is_shut_out = all(share.running or share.requests == 1 for share in shares)
        return sorted(shares, key=lambda share: (nobody_is_shut_out and share.requests > 1, share.served))

    def _by_share(self, requests: Sequence[Request]) -> defaultdict[Share, list[Request]]:
        by_share: defaultdict[Share, list[Request]] = defaultdict(list)
        if requests and sum(map(len, self._active.values())) == 1:
            by_share[requests[0].share] = [*requests]
        else:
            for request in requests:
                by_share[request.share].append(request)
        return by_share

    # A step.

    def divide(
        self, model: ScheduledModel, decodes: list[Request], prefills: list[Request]
    ) -> Iterable[tuple[Request, int]]:
        """Divides a step among a model's ready requests, charges their tenants, and returns each request's tokens."""
        limits, shares = model.limits, self._active[model]
        wanted = len(decodes) + sum(request.num_unscheduled_tokens for request in prefills)
        scores = any(request.is_scoring for request in prefills)
        if len(shares) == 1 and wanted <= limits.max_batch_tokens and not scores:
            shares[0].served += wanted / shares[0].tenant.weight
            self._levels[model] = max(self._levels[model], shares[0].served)
            return zip(decodes + prefills, repeat(wanted))

        budget, decodes_of, prefills_of = Budget(limits), self._by_share(decodes), self._by_share(prefills)

        def serve(share: Share, tokens: int, rows: int) -> None:
            own = decodes_of[share]
            turn = share.decode_turn % len(own) if own else 0
            budget.serve(own[turn:] + own[:turn], prefills_of[share], tokens, rows)

        ready = sorted((each for each in shares if decodes_of[each] or prefills_of[each]), key=lambda each: each.served)
        if len(ready) > 1:
            total_weight = sum(share.tenant.weight for share in ready)
            for share in ready:
                part = _SURE_PART * share.tenant.weight / total_weight
                serve(share, max(int(part * limits.max_batch_tokens), 1), max(int(part * limits.max_output_rows), 1))
        for share in ready:
            serve(share, budget.tokens, budget.rows)

        for request, tokens in budget.grants.items():
            # What a request computes again after a preemption is not service.
            repeated = max(request.preempted_at_tokens - request.num_scheduled_tokens, 0)
            request.share.served += max(tokens - repeated, 0) / request.share.tenant.weight
        unmet = {each.share for each in decodes + prefills if budget.grants.get(each, 0) < each.num_unscheduled_tokens}
        for share in unmet:
            share.decode_turn += sum(request in budget.grants for request in decodes_of[share])
        self._raise_level(model, [share for share in shares if share.waiting or share in unmet])
        return budget.grants.items()

    def _raise_level(self, model: ScheduledModel, wanting: list[Share]) -> None:
        most_served = max((share.served for share in self._active[model]), default=0)
        self._levels[model] = max(self._levels[model], min((share.served for share in wanting), default=most_served))
        for share in self._active[model]:
            self._keep_near_level(share)

    def _keep_near_level(self, share: Share) -> None:
        limits, level, weight = share.model.limits, self._levels[share.model], share.tenant.weight
        credit = _CREDIT_STEPS * limits.max_batch_tokens
        debt = max(_DEBT_STEPS * limits.max_batch_tokens, limits.max_model_len)
        share.served = min(max(share.served, level - credit / weight), level + debt / weight)

    def _lead(self, share: Share) -> float:
        return share.served - self._levels[share.model]


def offers(turns: Iterable[Sequence[Line]]) -> Iterator[tuple[Line, Request]]:
    """Yields the requests that the lines offer. Within a turn, the models' requests come in order of arrival."""
    for lines in turns:
        yield from heapq.merge(*lines, key=lambda offer: offer[1].arrival)
