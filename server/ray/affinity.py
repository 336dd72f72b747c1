"""Decides the order in which Ray's router tries the replicas for a call. Ray finds them, probes them and retries."""

import hashlib
import random
import threading
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

# A replica is overloaded once it has this many calls, and also this many times the mean.
_BUSY_CALLS = 8
_OVERLOAD_FACTOR = 1.25

Report = Mapping[str, Any]  # A report is a replica's routing stats. It is empty until the replica has sent one.
FAILED: Report = {"failed": True}


def routing_id(key: int) -> int:
    """Returns the 64 bits by which an adapter is routed: the operator's task id, or a hash of a tenant's key."""
    return key if key < 2**64 else int.from_bytes(hashlib.blake2b(hex(key).encode(), digest_size=8).digest())


def report_of(device_ids: Iterable[int], host_ids: Iterable[int]) -> Report:
    """Returns a report of the adapters that a replica holds.

    The ids are packed because Ray sends every report to every front, and sorted so that a front can search them in
    place.
    """
    return {
        "device": array("Q", sorted(map(routing_id, device_ids))),
        "host": array("Q", sorted(map(routing_id, host_ids))),
    }


def _holds(report: Report, tier: str, task_id: int) -> bool:
    ids = report.get(tier, ())
    return (index := bisect_left(ids, task_id)) < len(ids) and ids[index] == task_id


def rank(task_id: int | None, reports: Mapping[str, Report], calls: Mapping[str, int]) -> list[str]:
    """Returns the replicas' ids, best first."""
    limit = max(_BUSY_CALLS, _OVERLOAD_FACTOR * sum(calls.get(name, 0) for name in reports) / len(reports))

    def cost(name: str) -> tuple[Any, ...]:
        report, load = reports[name], calls.get(name, 0)
        if task_id is None:
            return "failed" in report, load, random.random()
        # Ties are broken by a hash, not by load. That way all fronts agree on an adapter that is in no report yet, and
        # a second copy that a burst has made goes unused until it is evicted.
        draw = hashlib.blake2b(f"{task_id} {name}".encode(), digest_size=8).digest()
        misses = [not _holds(report, tier, task_id) for tier in ("device", "host")]
        return "failed" in report, load >= limit, misses, draw

    return sorted(reports, key=cost)


class Addresses(NamedTuple):
    """The addresses of a replica's own gRPC and HTTP ports."""

    grpc: str
    http_url: str


class Loads:
    """Counts one front's calls on each replica. Any thread may use it.

    Ray has such a count, but it never forgets the calls of a front that was killed, and it rises only after a burst has
    been routed.
    """

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._places: dict[Placement, str | None] = {}

    def open(self, placement: "Placement") -> None:
        with self._lock:
            self._places[placement] = None

    def move(self, placement: "Placement", replica: str | None) -> None:
        """Counts a call against this replica or, given None, ends the call.

        Moves after the end do nothing, because Ray goes on routing a call whose client has left.
        """
        with self._lock:
            if placement not in self._places:
                return
            if (before := self._places.pop(placement)) is not None:
                self.calls[before] -= 1
                if not self.calls[before]:
                    del self.calls[before]
            if replica is not None:
                self._places[placement] = replica
                self.calls[replica] += 1


class Placement:
    """The argument that a front passes to the router for one call. It never leaves the front's process."""

    def __init__(self, task_id: int | None, loads: Loads) -> None:
        self.task_id, self.loads = task_id, loads
        self.candidates: list[RunningReplica] = []
        loads.open(self)

    def order(self, candidates: list[RunningReplica]) -> list[RunningReplica]:
        self.candidates = candidates
        by_id = {replica.replica_id.unique_id: replica for replica in candidates}
        names = rank(self.task_id, {name: replica.routing_stats for name, replica in by_id.items()}, self.loads.calls)
        self.loads.move(self, names[0])
        return [by_id[name] for name in names]


class AffinityRouter(RequestRouter):
    # With Ray's default of 0.1 seconds, a replica in a long step would lose its adapters' requests to the others.
    queue_len_response_deadline_s = 1.0

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        # Ray pickles this module by value, so `isinstance` would not know a front's Placement.
        if order := getattr(next(iter(pending_request.args), None), "order", None):
            return [[replica] for replica in order(candidate_replicas)]
        return [[replica] for replica in random.sample(candidate_replicas, len(candidate_replicas))]
