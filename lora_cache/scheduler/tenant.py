"""A tenant as the scheduler sees it."""

from dataclasses import dataclass

from lora_cache.step.plan import ScheduledModel


@dataclass(frozen=True, slots=True)
class Tenant:
    """One of the parties that share a server. The name identifies it, and its latest request sets the other fields."""

    name: str
    weight: float = 1.0  # its share of the tokens, relative to the other busy tenants; above zero
    max_requests: int | None = None  # how many it may have running and waiting together; each choice counts as one


NO_TENANT = Tenant("")  # stands for the senders of all the requests that name no tenant


@dataclass(eq=False, slots=True)
class Share:
    """One tenant's account with one model."""

    tenant: Tenant
    model: ScheduledModel
    requests: int = 0  # accepted, and not finished
    running: int = 0
    served: float = float("-inf")  # the tokens that it has been given, each divided by its weight at the time
    decode_turn: int = 0  # where its decodes start in the next step that has no room for all of them

    @property
    def waiting(self) -> int:
        return self.requests - self.running
