"""Chooses the running requests that give way to others. Every list of requests here is ordered from the oldest."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from kv.entry import Entry
from lora_cache.scheduler.line import in_large_group
from lora_cache.scheduler.request import Request
from lora_cache.scheduler.tenant import Share


def victim_of_growth(running: Sequence[Request]) -> Request:
    """Returns the request to preempt when the running ones outgrow the tier.

    It belongs to the tenant that holds the most bytes for its weight. It is that tenant's youngest in a large group,
    or else its youngest.
    """
    held = _holdings(running, _bytes_of)
    if len(held) > 1:
        running = [request for request in running if _has_progressed(request)] or running
        tenant = max((each.share.tenant for each in running), key=lambda tenant: held[tenant.name] / tenant.weight)
        running = [request for request in running if request.share.tenant.name == tenant.name]
    return next(filter(in_large_group, reversed(running)), running[-1])


class Claim:
    """A waiting request's right to the places and bytes of running ones.

    It may take them from the tenants that are `ahead` of its own, while they hold more than its own would. It may also
    take them from a large group of its own tenant, unless it is in one too.
    """

    def __init__(self, request: Request, running: Sequence[Request], ahead: Collection[Share]) -> None:
        self._request, self._running = request, running
        large_groups_yield = not in_large_group(request)
        self._candidates = [
            each
            for each in reversed(running)
            if (each.share in ahead or (each.group and large_groups_yield and self._is_in_own_large_group(each)))
            and _has_progressed(each)
        ]

    def __bool__(self) -> bool:
        return bool(self._candidates)

    def victims(self, needs_place: bool, entries: Sequence[Entry], missing_bytes: int) -> list[Request] | None:
        """Returns the requests whose preemption makes room for `entries`. If there are too few, it returns None."""
        victims: list[Request] = []
        if needs_place:
            model = self._request.model
            victim = next(self._yielding(lambda request: int(request.model is model), 1, victims), None)
            if victim is None:
                return None
            victims.append(victim)
        if missing_bytes <= 0:
            return victims

        pins = Counter(dict.fromkeys(entries, -1))  # the claimant would pin these again, so they are never freed
        missing_bytes -= sum(_freed_bytes(victim, pins) for victim in victims)
        more = self._yielding(_bytes_of, sum(entry.size_bytes for entry in entries), victims)
        while missing_bytes > 0 and len(victims) < len(self._running):  # alone, a request needs no watermark
            if (victim := next(more, None)) is None:
                return None
            victims.append(victim)
            missing_bytes -= _freed_bytes(victim, pins)
        return victims

    def _yielding(self, size: Callable[[Request], int], wanted: int, taken: list[Request]) -> Iterator[Request]:
        """Yields the requests that must give up something of which the claimant wants `wanted`, one at a time."""
        own = self._request.share.tenant
        held = _holdings([each for each in self._running if each not in taken], size)
        own_part = (held[own.name] + wanted) / own.weight
        # A tenant that holds nothing gets in whatever its weight, if it asks for no more than the other one holds.
        least_to_yield = float("inf") if held[own.name] else wanted
        own_group = self._request.group.running if self._request.group else 0
        left = {each.group: each.group.running for each in self._candidates if each.group}
        for each in taken:
            if each.group:
                left[each.group] -= 1

        def fullest_tenant_first(request: Request) -> float:
            tenant = request.share.tenant
            return 0 if tenant.name == own.name else -held[tenant.name] / tenant.weight

        for victim in sorted(self._candidates, key=fullest_tenant_first):
            tenant = victim.share.tenant
            if victim in taken or not size(victim):
                continue
            if tenant.name == own.name:
                if not victim.group or left[victim.group] < own_group + 2:
                    continue
                left[victim.group] -= 1
            elif held[tenant.name] / tenant.weight <= own_part and held[tenant.name] < least_to_yield:
                continue
            held[tenant.name] -= size(victim)
            yield victim

    def _is_in_own_large_group(self, other: Request) -> bool:
        return other.share.tenant.name == self._request.share.tenant.name and in_large_group(other)


def _has_progressed(request: Request) -> bool:
    """Says whether a request is further than when it was last preempted. Sparing it until then makes sure it ends."""
    return request.num_scheduled_tokens > request.preempted_at_tokens


def _holdings(running: Sequence[Request], size: Callable[[Request], int]) -> Counter[str]:
    held: Counter[str] = Counter()
    for request in running:
        held[request.share.tenant.name] += size(request)
    return held


def _bytes_of(request: Request) -> int:
    """Returns the bytes that a request pins, whether or not others pin them too."""
    return len(request.table.blocks) * request.model.block_bytes + (
        request.version.size_bytes if request.version else 0
    )


def _freed_bytes(victim: Request, released_pins: Counter[Entry]) -> int:
    """Adds the victim's pins to `released_pins`, and returns the bytes that then have no pin left."""
    entries = [victim.version, *victim.table.blocks] if victim.version else victim.table.blocks
    released_pins.update(entries)
    return sum(entry.size_bytes for entry in entries if released_pins[entry] == entry.device_pins)
