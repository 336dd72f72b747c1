"""A launched step: which request each row of logits belongs to, and what becomes of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

from torch import Tensor

from lora_cache.messages import Sampling
from lora_cache.sampling.labels import LabelLogits, PooledRow
from lora_cache.sampling.state import NO_MASKS, Masks, RowState, SamplingState
from lora_cache.step.batch import Batch, build_batch, in_batch_order
from lora_cache.step.plan import Output, StepPlan
from lora_cache.step.result import Choice, StepResult

# This is for rows whose token nobody wants: a classifier's, and those of a request that has ended. A greedy choice
# costs least, and leaves the row's logits as they are.
_GREEDY = SamplingState(Sampling(), (), ())


class Choices(Protocol):
    """A sampler's choices for the rows of one step."""

    @property
    def token_ids(self) -> Tensor:
        """A valid token id for each row, on the device, even where the logits are not finite."""

    def wait(self) -> list[Choice | None]:
        """A choice for each row, or None where its logits are not finite."""


Sampler = Callable[[Tensor, Sequence[RowState]], Choices]
# Takes a model's index, a batch, and the tokens that its negative ids index. Gives the logits of its output rows.
Forward = Callable[[int, Batch, Tensor | None], Tensor]


class LaunchedStep:
    """A `Step` on real kernels and a real sampler. Its constructor starts the forward pass."""

    _choices: Choices  # once it has sampled
    _labels: LabelLogits | None = None  # the same, if it has rows of classifiers

    def __init__(self, plan: StepPlan, previous: "LaunchedStep | None", forward: Forward, sampler: Sampler) -> None:
        batch = build_batch(plan.spans, previous._last_rows if previous else None)
        feeds_back = previous is not None and batch.token_ids.min() < 0
        last_tokens = previous._choices.token_ids if previous and feeds_back else None
        self._logits, self._sampler = forward(plan.model.index, batch, last_tokens), sampler
        self._spans = [span for span in in_batch_order(plan.spans) if span.output_rows]
        self._last_rows: dict[int, int] = {}  # by request id, counted from the end as negative indexes are
        row = -len(batch.output_rows)
        for span in self._spans:
            row += span.output_rows
            self._last_rows[span.request_id] = row - 1

    def sample(self, states: Mapping[int, SamplingState], masks: Masks = NO_MASKS) -> None:
        rows: list[RowState] = []
        pooled: list[PooledRow] = []
        for span in self._spans:
            state = states.get(span.request_id, _GREEDY)
            if state is _GREEDY:
                rows += [state] * span.output_rows
            elif span.output is Output.SAMPLE:
                mask = masks.get(span.request_id)
                if mask is None and span.output_rows == 1:
                    rows.append(state)
                else:
                    drafts = span.drafts
                    for row in range(span.output_rows):
                        rows.append(state.at(drafts[:row], None if mask is None else mask[row]))
            elif span.output is Output.POOL:
                assert span.adapter is not None
                pooled.append(PooledRow(span.request_id, len(rows), span.adapter.labels))
                rows.append(_GREEDY)
            else:
                end = span.end_position
                rows += (state.prompt_token(position + 1) for position in range(end - span.output_rows, end))
        self._choices = self._sampler(self._logits, rows)
        if pooled:
            self._labels = LabelLogits(self._logits, pooled)
        del self._logits  # under tensor parallelism they are a fresh tensor, and the next step needs that memory

    def result(self) -> StepResult:
        choices, result, row = self._choices.wait(), StepResult(pooled=self._labels.wait() if self._labels else {}), 0
        for span in self._spans:
            own = choices[row : (row := row + span.output_rows)]
            if span.output_rows > 1 and span.output is Output.SAMPLE:
                own = _until_a_miss(own, span.drafts)
            if None in own:
                result.failed.add(span.request_id)
            elif span.output is Output.SAMPLE:
                result.sampled[span.request_id] = cast("list[Choice]", own)
            elif span.output is Output.SCORE:
                result.scored.setdefault(span.request_id, []).extend(cast("list[Choice]", own))
            elif span.request_id not in result.pooled:
                result.failed.add(span.request_id)
        return result


def _until_a_miss(choices: list[Choice | None], drafts: list[int]) -> list[Choice | None]:
    """Drops the choices after the first that differs from its draft, because they assumed that draft.

    A row that fails after a draft is dropped too, since that draft may end the answer. If not, the next step fails.
    """
    for row, draft in enumerate(drafts):
        if (choice := choices[row]) is None or choice.token_id != draft or choices[row + 1] is None:
            return choices[: row + 1]
    return choices
