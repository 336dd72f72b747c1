"""What one step computes, as plain data."""

from array import array
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from lora_cache.adapters.layout import Layout
from lora_cache.step.limits import BatchLimits

# Stands for the token that the step before this one samples for the request. The host does not know it yet.
LAST_SAMPLE = -1


@dataclass(eq=False)
class ScheduledModel:
    """All that the scheduler and the catalog know of a base model."""

    index: int  # among the server's models
    name: str
    block_bytes: int
    limits: BatchLimits
    rope_switch_length: int | None = None  # With longrope, a longer sequence has other KV at every position.


@dataclass(eq=False, slots=True)
class PlacedAdapter:
    """An adapter in the device tier. Spans that share an adapter share this object."""

    layout: Layout
    piece_offsets: "array[int]"  # bytes, typecode "q"
    labels: int = 0  # how many logits a classifier gives; 0 for any other adapter


class Output(Enum):
    """What becomes of the logits of a span's output rows."""

    SAMPLE = auto()  # they choose the request's next token, and one more for each draft that they accept
    SCORE = auto()  # each row gives the log-probability of the prompt token that follows it
    POOL = auto()  # they are a classifier's, one for each label, and are the request's whole answer


class Span(NamedTuple):
    """Consecutive tokens of one request. A request's spans in one step follow each other."""

    request_id: int
    token_ids: list[int]  # the first may be LAST_SAMPLE, and the last may be drafts
    first_position: int
    block_offsets: "array[int]"  # bytes, typecode "q"; from position 0 to the span's end at least
    adapter: PlacedAdapter | None
    output_rows: int  # logits are computed for this many of its last rows
    output: Output = Output.SAMPLE
    is_long: bool = False  # Its sequence takes the long frequencies of a model with longrope.

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.token_ids)

    @property
    def drafts(self) -> list[int]:
        """The tokens at its end that are only guesses. Each is accepted if the row before it samples that token."""
        return self.token_ids[1 - self.output_rows :] if self.output_rows > 1 and self.output is Output.SAMPLE else []


@dataclass(frozen=True)
class StepPlan:
    """The spans of one step, which all belong to one model.

    The offset tables are the pool's own, and change when it moves bytes. An executor copies them as it launches.
    """

    model: ScheduledModel
    spans: list[Span]
    has_drafts: bool = False  # If so, its result decides the positions in the next step, which must wait for it.
