"""The record of adapters that have left, so that NOT_FOUND can say when and why."""

from collections import OrderedDict, deque
from typing import NamedTuple

from lora_cache.errors import NotFoundError
from lora_cache.messages import Eviction, Tier

REMEMBERED_DEPARTURES = 100_000  # an adapter with a name counts twice
LISTED_EVICTIONS = 64


class _Departure(NamedTuple):
    at: float
    how: str
    why: str


class Departures:
    def __init__(self) -> None:
        self._by_id_or_name: OrderedDict[int | str, _Departure] = OrderedDict()  # oldest first
        self._evictions: deque[tuple[int, Tier, float, str]] = deque(maxlen=LISTED_EVICTIONS)

    def record(self, lora_task_id: int, name: str, now: float, how: str, why: str = "") -> None:
        for key in (lora_task_id, name) if name else (lora_task_id,):
            self._by_id_or_name[key] = _Departure(now, how, why)
            self._by_id_or_name.move_to_end(key)
            if len(self._by_id_or_name) > REMEMBERED_DEPARTURES:
                self._by_id_or_name.popitem(last=False)

    def forget(self, lora_task_id: int, name: str) -> None:
        for key in (lora_task_id, name):
            self._by_id_or_name.pop(key, None)

    def not_found(self, id_or_name: int | str, now: float) -> NotFoundError:
        subject = f"named {id_or_name!r}" if isinstance(id_or_name, str) else f"with task id {id_or_name}"
        gone = self._by_id_or_name.get(id_or_name)
        if gone is None:
            return NotFoundError(f"there is no adapter {subject}: upload it first")
        why = f": {gone.why}. Upload it again" if gone.why else ""
        return NotFoundError(f"the adapter {subject} was {gone.how} {now - gone.at:.1f} s ago{why}")

    def list_eviction(self, lora_task_id: int, tier: Tier, now: float, reason: str) -> None:
        self._evictions.appendleft((lora_task_id, tier, now, reason))

    def evictions(self, now: float) -> tuple[Eviction, ...]:
        """Returns the latest evictions, newest first."""
        return tuple(
            Eviction(lora_task_id=lora_task_id, tier=tier, seconds_ago=now - at, reason=reason)
            for lora_task_id, tier, at, reason in self._evictions
        )
