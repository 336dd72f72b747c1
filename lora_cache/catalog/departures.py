"""The record of adapters that have left, so that NOT_FOUND can say when and why."""

from collections import OrderedDict, defaultdict, deque
from itertools import count
from typing import NamedTuple

from lora_cache.errors import NotFoundError
from lora_cache.messages import Eviction, Tier
from lora_cache.owners import owner_of, task_id_of

REMEMBERED_DEPARTURES = 100_000  # for each owner; an adapter with a name counts twice
LISTED_EVICTIONS = 64  # for each owner and tier, so that routine ones from the device hide none from the host

OwnedName = tuple[str, str]  # an owner, and the name of one of its adapters


class _Departure(NamedTuple):
    lora_task_id: int
    at: float
    how: str
    why: str


class _Listed(NamedTuple):
    number: int  # its place among all evictions, because the clock may not tick between two
    task_id: int
    name: str
    tier: Tier
    at: float
    reason: str


class Departures:
    def __init__(self) -> None:
        self.advice = "upload it first"  # for an adapter that was never here
        self._by_id_or_name: dict[int | OwnedName, _Departure] = {}
        self._oldest_first: defaultdict[str, OrderedDict[int | OwnedName, None]] = defaultdict(OrderedDict)
        self._evictions: defaultdict[tuple[str, Tier], deque[_Listed]] = defaultdict(
            lambda: deque(maxlen=LISTED_EVICTIONS)
        )
        self._numbers = count()

    def record(self, lora_task_id: int, name: str, now: float, how: str, why: str = "") -> None:
        self.forget(lora_task_id, name)
        keys = self._oldest_first[owner := owner_of(lora_task_id)]
        for key in (lora_task_id, (owner, name)) if name else (lora_task_id,):
            self._by_id_or_name[key], keys[key] = _Departure(lora_task_id, now, how, why), None
            if len(keys) > REMEMBERED_DEPARTURES:
                del self._by_id_or_name[keys.popitem(last=False)[0]]

    def forget(self, lora_task_id: int, name: str) -> None:
        for key in (lora_task_id, (owner := owner_of(lora_task_id), name)):
            self._by_id_or_name.pop(key, None)
            self._oldest_first[owner].pop(key, None)

    def lost_id(self, id_or_name: int | OwnedName) -> int | None:
        """Returns the id that the adapter had, if it left without being deleted. Any thread may call this."""
        gone = self._by_id_or_name.get(id_or_name)
        return gone.lora_task_id if gone and gone.why else None

    def not_found(self, id_or_name: int | OwnedName, now: float) -> NotFoundError:
        subject = f"named {id_or_name[1]!r}" if isinstance(id_or_name, tuple) else f"with task id {id_or_name}"
        gone = self._by_id_or_name.get(id_or_name)
        if gone is None:
            return NotFoundError(f"there is no adapter {subject}: {self.advice}")
        why = f": {gone.why}. Upload it again" if gone.why else ""
        return NotFoundError(f"the adapter {subject} was {gone.how} {now - gone.at:.1f} s ago{why}")

    def list_eviction(self, lora_task_id: int, name: str, tier: Tier, now: float, reason: str) -> None:
        listed = _Listed(next(self._numbers), task_id_of(lora_task_id), name, tier, now, reason)
        self._evictions[owner_of(lora_task_id), tier].append(listed)

    def evictions(self, now: float, owner: str = "") -> tuple[Eviction, ...]:
        """Returns the latest evictions of an owner's adapters, newest first."""
        listed = [*self._evictions[owner, Tier.DEVICE], *self._evictions[owner, Tier.HOST]]
        return tuple(
            Eviction(lora_task_id=task_id, name=name, tier=tier, seconds_ago=now - at, reason=reason)
            for _, task_id, name, tier, at, reason in sorted(listed, reverse=True)
        )
