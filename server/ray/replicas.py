"""The replicas as a front sees them, through Ray's handle."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from cachetools import TTLCache
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from lora_cache.errors import UnavailableError
from lora_cache.validation import MAX_NAME_LENGTH, parse_task_id
from server.caller import current_tenant
from server.ray.affinity import Addresses, Loads, Placement

_CHOICE_SECONDS = 10
_LOOKUP_SECONDS = 2
_OFFER_POLL_SECONDS = 0.2
# Names may be cached, because a stale one costs only a cache hit: the replica looks the name up again.
_NAME_SECONDS = 10
_MOST_NAMES = 100_000


class Replicas:
    def __init__(self, handle: DeploymentHandle[object]) -> None:
        self.running: dict[str, Addresses] = {}  # This is keyed by replica id, and is as of the last `refresh`.
        self.loads = Loads()
        self._handle = handle
        self._task_ids: TTLCache[tuple[str, int | str], int | None] = TTLCache(_MOST_NAMES, _NAME_SECONDS)

    @contextlib.asynccontextmanager
    async def choose(self, adapter: int | str | None) -> AsyncIterator[tuple[str, Addresses]]:
        """Chooses a replica for this task id or name. The call counts as that replica's load until the block ends."""
        placement = Placement(None if adapter is None else await self._routing_id(adapter), self.loads)
        try:
            yield await self._place(placement)
        finally:
            self.loads.move(placement, None)

    async def refresh(self) -> None:
        """Updates `running` from the replicas that Ray offers for a call.

        It does not wait for the chosen replica to answer, because one that hangs says nothing about the others.
        """
        placing = asyncio.create_task(self._place(placement := Placement(None, Loads())))
        try:
            while not (placing.done() or placement.candidates):
                await asyncio.wait([placing], timeout=_OFFER_POLL_SECONDS)
            if placing.done():
                with contextlib.suppress(UnavailableError):
                    placing.result()
        finally:
            placing.cancel()
        self.running = {each.replica_id.unique_id: Addresses(**each.replica_metadata) for each in placement.candidates}

    async def _place(self, placement: Placement) -> tuple[str, Addresses]:
        """Asks Ray for a replica. Ray answers only once the replica has, so no call goes to one that is dead."""
        try:
            async with asyncio.timeout(_CHOICE_SECONDS), self._handle.choose_replica(placement) as chosen:
                placement.loads.move(placement, chosen.replica_id)
                return chosen.replica_id, Addresses(**chosen.replica_metadata)
        except (TimeoutError, RayServeException):
            raise UnavailableError("no replica answers: see `serve status`") from None

    async def _routing_id(self, id_or_name: int | str) -> int | None:
        """Asks a replica what the caller means. A tenant's task id may be its own adapter's, or a shared one's."""
        tenant = current_tenant.get()
        task_id = parse_task_id(id_or_name) if isinstance(id_or_name, str) else id_or_name
        if (task_id is not None and not tenant) or not 0 < len(str(id_or_name)) <= MAX_NAME_LENGTH:
            return task_id
        asked = tenant, id_or_name if task_id is None else task_id
        with contextlib.suppress(KeyError):
            return self._task_ids[asked]
        with contextlib.suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(_LOOKUP_SECONDS):
                self._task_ids[asked] = task_id = await self._handle.routing_id_of.remote(*asked)
        return task_id
