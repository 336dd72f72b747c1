"""What one step computes, as plain data."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from lora_cache.adapters.layout import Layout
from lora_cache.step.limits import BatchLimits


@dataclass(eq=False)
class ScheduledModel:
    """All that the scheduler and the catalog know of a base model."""

    index: int  # among the server's models
    name: str
    block_bytes: int
    limits: BatchLimits


@dataclass(eq=False, slots=True)
class PlacedAdapter:
    """An adapter in the device tier. Spans that share an adapter share this object."""

    layout: Layout
    piece_offsets: "array[int]"  # bytes, typecode "q"


class Span(NamedTuple):
    """Consecutive tokens of one request."""

    request_id: int
    token_ids: list[int]
    first_position: int
    block_offsets: "array[int]"  # bytes, typecode "q"; from position 0 to the span's end at least
    adapter: PlacedAdapter | None
    samples: bool  # the span ends the known tokens, so its last logits choose the next one


@dataclass(frozen=True)
class StepPlan:
    """Valid until it is committed: the offset tables are the pool's own, not copies."""

    model: ScheduledModel  # a step runs one
    spans: list[Span]
