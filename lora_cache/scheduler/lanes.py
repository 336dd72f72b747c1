"""How several models take turns: they share admission by requests, and the device by time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lora_cache.step.plan import ScheduledModel


@dataclass(eq=False, slots=True)
class Lane:
    """One model's share of the traffic."""

    model: ScheduledModel
    requests: int = 0  # accepted, and not finished
    running: int = 0
    step_seconds: float = 0.0
    last_round: int = 0  # of its youngest request
    charged_seconds: float = 0.0  # its steps, and the time that it let others have

    @property
    def waiting(self) -> int:
        return self.requests - self.running


class Lanes:
    """Shares admission and the device by start-time fair queueing, so an idle model starts level with the others."""

    def __init__(self, models: Sequence[ScheduledModel]) -> None:
        self.of = {model: Lane(model) for model in models}
        self._admitted_round = 0
        self._level_seconds = 0.0

    def take_place(self, model: ScheduledModel) -> int:
        """Returns a new request's place in line. Places go in rounds of one for each model, behind running requests."""
        lane = self.of[model]
        lane.requests += 1
        lane.last_round = max(lane.last_round, self._admitted_round) + 1
        return lane.last_round * len(self.of) + model.index

    def note_admission(self, model: ScheduledModel, place: int) -> None:
        self.of[model].running += 1
        self._admitted_round = max(self._admitted_round, place // len(self.of))

    def choose(self, ready: Iterable[ScheduledModel]) -> ScheduledModel:
        """Returns the model for the next step, which is the one that has had the least time."""
        lanes = [self.of[model] for model in ready]
        for lane in lanes:
            lane.charged_seconds = max(lane.charged_seconds, self._level_seconds)
        chosen = min(lanes, key=lambda lane: (lane.charged_seconds, lane.model.index))
        self._level_seconds = chosen.charged_seconds
        return chosen.model

    def charge(self, model: ScheduledModel, seconds: float) -> None:
        lane = self.of[model]
        lane.step_seconds += seconds
        lane.charged_seconds += seconds
