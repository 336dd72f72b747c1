"""A tenant as the scheduler sees it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tenant:
    """One of the parties that share a server. The name identifies it, and its latest request sets the other fields."""

    name: str
    weight: float = 1.0  # its share of the tokens, relative to the other busy tenants; above zero
    max_requests: int | None = None  # how many it may have running and waiting together; each choice counts as one
