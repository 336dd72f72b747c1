"""What the engine's loop needs of an executor."""

import contextlib
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Protocol

from kv.transfers import Copy, Transfers
from lora_cache.errors import LoraCacheError
from lora_cache.sampling.state import NO_MASKS, Masks, SamplingState
from lora_cache.step.plan import StepPlan
from lora_cache.step.result import StepResult


class Step(Protocol):
    """A step that has been launched."""

    def sample(self, states: Mapping[int, SamplingState], masks: Masks = NO_MASKS) -> None:
        """Queues the choice of tokens behind the forward pass. `states` lacks the requests that have ended.

        This is apart from the launch because penalties depend on the last step's tokens, which the host learns only
        while this step's forward pass runs.

        A span that samples several rows ends in drafts, one fewer than its rows. Each row is drawn as it would be had
        the drafts before it been sampled, and the result keeps the choices up to the first that differs from its draft.
        """

    def result(self) -> StepResult:
        """Waits for this step, and not for a later one."""


class Tiers(Protocol):
    """The memory of the two tiers."""

    def start(self, transfers: Transfers) -> None:
        """Queues moves and copies behind every step that has been launched."""

    def finished_copies(self) -> list[Copy]:
        """Returns the copies that have ended since the last call. It never waits."""

    def host_views(self, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
        """The host tier's bytes at each (offset, size), for each device in turn."""

    def close(self) -> None:
        """Waits for the copies in flight, so that the memory can be freed."""


class Executor(Protocol):
    """Runs steps, moves and copies in the order in which they were given. Only a copy may end after later work.

    So the pool may give away a launched step's bytes at once: whatever writes them next comes after that step.
    """

    # Whether the device works while the host does. If so, the loop launches a step before it reads the last result.
    overlaps: bool

    @property
    def tiers(self) -> Tiers: ...

    @property
    def failure(self) -> Future[LoraCacheError]:
        """Gives a fault that comes while no call is under way."""

    def launch(self, plan: StepPlan) -> Step:
        """Starts the forward pass. The step before it must have been told to sample."""

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """The calling thread must be inside this for every other call."""

    def close(self) -> None: ...
