"""A request as the engine's thread sees it, apart from its scheduling."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lora_cache.adapters.layout import AdapterDescription
from lora_cache.catalog.usage import Counts
from lora_cache.chat.reader import ReplyReader
from lora_cache.chat.reply import Reply
from lora_cache.engine.generation import Generation, Piece
from lora_cache.engine.outputs.classification import check_use
from lora_cache.engine.outputs.stops import Stops
from lora_cache.engine.prompts import OpeningIds
from lora_cache.errors import InvalidArgumentError, NotFoundError
from lora_cache.grammars.constraint import Constraint, Grammar
from lora_cache.messages import FinishReason, Sampling, Usage
from lora_cache.models.detokenizer import Detokenizer
from lora_cache.sampling.state import SamplingState
from lora_cache.scheduler.group import Group
from lora_cache.scheduler.request import Request
from lora_cache.scheduler.tenant import Tenant
from lora_cache.step.plan import ScheduledModel
from lora_cache.step.result import Choice


@dataclass(eq=False, kw_only=True, slots=True)
class Job:
    """Turns each chosen token into what the caller reads, and decides when the answer is over."""

    request_id: int
    model: ScheduledModel
    prompt_ids: list[int]
    lora_task_id: int | None
    salt: str
    sampling: Sampling
    max_tokens: int
    ending_ids: frozenset[int]
    arrived_at: float
    deadline: float | None
    decode: Callable[[Sequence[int]], str]
    generation: Generation
    tenant: Tenant | None = None
    group: Group | None = None  # the other requests of the same call
    choice_index: int = 0  # among the answers to its prompt
    adapter_name: str = ""  # as it was when the request came
    digest: str = ""  # of the version that it asks for, or empty for the current one
    call_id: str = ""  # the request id that a front has returned to its client
    special_stops: dict[int, str] = field(default_factory=dict)  # the special tokens in its stop strings
    reply: Reply = field(default_factory=Reply)
    grammar: Grammar | None = None
    classifies: bool = False
    checked_for: AdapterDescription | None = None  # the adapter that it was checked and tokenised for
    remake: Callable[["Job"], "Job"] | None = None  # checks and tokenises it again, for the adapter as it is now
    scheduled: Request = field(init=False)  # set when the scheduler accepts it
    brought_weights: bool = False  # it came with its adapter, so it must not run on any other
    started: bool = False
    last_token_at: float | None = None
    prompt_scores: list[Choice] = field(default_factory=list)  # kept until the first piece of the answer
    sampling_state: SamplingState = field(init=False)
    constraint: Constraint | None = field(init=False)
    _detokenizer: Detokenizer = field(init=False)
    _stops: Stops = field(init=False)

    def __post_init__(self) -> None:
        self.sampling_state = SamplingState(self.sampling, self.prompt_ids, self.ending_ids)
        if self.choice_index:
            self.sampling_state = self.sampling_state.fork(self.prompt_ids, self._seed())
        self._begin_answer()
        self._stops = Stops(self.sampling.stop, self.special_stops, keep=self.sampling.include_stop_str_in_output)

    def another_choice(self, generation: Generation, index: int) -> "Job":
        """Returns a job for one more answer to this prompt, before either has started. Both must be in one group.

        The two share the prompt, its scores and all that was prepared for sampling.
        """
        job = copy.copy(self)
        job.request_id, job.generation, job.choice_index = generation.request_id, generation, index
        job.sampling_state = self.sampling_state.fork(self.prompt_ids, job._seed())
        job._begin_answer()
        job._stops = self._stops.fork()
        return job

    def _begin_answer(self) -> None:
        # A new text loses its first space, but not if a format has counted that space.
        is_new_text = isinstance(self.prompt_ids, OpeningIds) and not self.reply.output_format
        self._detokenizer = Detokenizer(self.decode, () if is_new_text else self.prompt_ids)
        self.constraint = self.grammar and Constraint(self.grammar, self.ending_ids)
        self.generation.reply_reader = ReplyReader(self.reply) if self.reply.has_parts else None

    def _seed(self) -> int | None:
        """Returns this choice's own seed. With the same one, all the answers to a prompt would be the same."""
        return None if self.sampling.seed is None else self.sampling.seed ^ (self.choice_index << 48)

    def adopt_sampling(self, other: "Job") -> None:
        """Takes the sampling settings of another prompt's job, so that a call holds and prepares them only once."""
        self.sampling, self.ending_ids, self.special_stops = other.sampling, other.ending_ids, other.special_stops
        self.sampling_state = other.sampling_state.fork(self.prompt_ids, other.sampling.seed)
        self._stops = other._stops.fork()
        self._begin_answer()

    @property
    def tenant_name(self) -> str:
        return self.tenant.name if self.tenant else ""

    def work_done(self) -> Counts:
        """Returns what an accepted request has used. If it ended before its first token, it read part of its prompt."""
        cached, prompt = self.scheduled.num_cached_prompt_tokens, len(self.prompt_ids)
        read = min(prompt, self.scheduled.num_computed_tokens) if self.last_token_at is None else prompt
        return Counts(1, max(read, cached), cached, self.sampling_state.output_tokens)

    def advance(self, choice: Choice) -> Piece:
        """Takes a sampled token, and returns the next piece of the answer."""
        digest, scores = self.scheduled.adapter_digest, None
        if self.prompt_scores:
            # Choices share this list, so it may begin with the scores of one that ended part of the way through.
            scores, self.prompt_scores = self.prompt_scores[1 - len(self.prompt_ids) :], []
        if self.sampling.prompt_only:
            return Piece(digest, None, "", scores, FinishReason.LENGTH, self._usage())
        token_id, state = choice.token_id, self.sampling_state
        state.record(token_id)
        count = state.output_tokens
        ended, full = token_id in self.ending_ids, count >= self.scheduled.max_tokens
        text = "" if ended and not self.sampling.include_stop_str_in_output else self._detokenizer.push(token_id)
        if self.constraint and not ended:
            ended = self.constraint.advance(token_id)
        if ended or full:
            text += self._detokenizer.flush()
        if self.sampling.stop:
            text = self._stops.push(token_id, text, may_stop=count >= self.sampling.min_tokens)
        if not (ended or full or self._stops.stopped):
            return Piece(digest, choice, text, scores, None, None)
        reason = FinishReason.STOP if ended or self._stops.stopped else FinishReason.LENGTH
        return Piece(digest, choice, text + self._stops.flush(), scores, reason, self._usage())

    def is_outdated(self) -> bool:
        """Whether the scheduler has given it an adapter with other tokens than those that it was made for."""
        version = self.scheduled.version
        return version is not None and _tokens_of(version.description) != _tokens_of(self.checked_for)

    def check_adapter(self) -> None:
        """Raises unless the adapter that the scheduler has given it can answer this kind of request."""
        version = self.scheduled.version
        if version and version.origin and version.owner != self.tenant_name:  # A shared upload has just left this id.
            raise NotFoundError(f"there is no adapter with task id {self.lora_task_id}")
        check_use(self.lora_task_id, version.description.labels if version else 0, classifies=self.classifies)

    def classified(self, logits: list[float]) -> Piece:
        """Takes a classifier's logits, and returns the piece that ends the request."""
        self.generation.label_logits = logits
        return Piece(self.scheduled.adapter_digest, None, "", None, FinishReason.STOP, self._usage())

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.prompt_ids),
            cached_prompt_tokens=self.scheduled.num_cached_prompt_tokens,
            output_tokens=self.sampling_state.output_tokens,
            adapter_found_in=self.scheduled.adapter_found_in,
        )

    def sampling_error(self) -> InvalidArgumentError:
        """Explains why the sampler found no token with a finite logit."""
        if self.constraint and (problem := self.constraint.problem()):
            return InvalidArgumentError(problem)
        culprit = "the base model" if self.lora_task_id is None else f"the adapter of task {self.lora_task_id}"
        return InvalidArgumentError(f"{culprit} gave logits that are not finite: its values overflow on this input")


def _tokens_of(adapter: AdapterDescription | None) -> tuple[object, object]:
    return (adapter.text, adapter.vocab_size) if adapter else (None, None)
