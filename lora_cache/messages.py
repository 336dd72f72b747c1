"""What goes into and comes out of `Engine` and the clients. These mirror the gRPC messages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from numbers import Real
from typing import Any, TypedDict

from lora_cache.errors import InvalidArgumentError

_LONGEST_TIMEOUT_SECONDS = 1e9  # gRPC's deadlines overflow not far above this


@dataclass(frozen=True)
class Chat:
    """Chat messages, with tools and options for the chat template. The bare list of messages is a prompt too.

    The messages, `tools` and `tool_choice` have the shapes that they have in OpenAI's chat completions.
    """

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool | None = None  # None opens the assistant's turn unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # more variables for the template
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidArgumentError("add_generation_prompt and continue_final_message cannot both be true")
        if not isinstance(self.chat_template_kwargs, Mapping):
            raise InvalidArgumentError("chat_template_kwargs must map names to values")
        if (parallel := self.parallel_tool_calls) not in (True, False):
            raise InvalidArgumentError(f"parallel_tool_calls must be True or False, not {parallel!r:.80}")

    @property
    def opens_answer(self) -> bool:
        """Whether the template is asked to begin the assistant's turn."""
        return bool(
            not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        )


# Text, token ids, or chat messages with a "role" and a "content".
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Chat


class Tier(StrEnum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"


@dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """What an answer must look like. Exactly one field is set."""

    json_schema: Mapping[str, Any] | str | None = None  # a JSON schema, or its text
    choice: Sequence[str] | None = None  # the answer is one of these
    regex: str | None = None  # it matches the whole answer
    grammar: str | None = None  # in Lark or GBNF

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) != 1:
            raise InvalidArgumentError("an output format needs exactly one of json_schema, choice, regex and grammar")
        if self.choice is not None and (isinstance(self.choice, str) or not isinstance(self.choice, Sequence)):
            raise InvalidArgumentError(f"choice must be a list of strings, not {self.choice!r:.80}")


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen, and when to stop. Zero turns a setting off; zero temperature is greedy."""

    max_tokens: int = 0  # zero takes the server's default
    temperature: float = 0.0
    top_p: float = 0.0
    top_k: int = 0
    min_p: float = 0.0  # drop the tokens that are less likely than this times the likeliest
    repetition_penalty: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each position
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()  # if there are any, no other token is chosen
    prompt_logprobs: bool = False  # report the log-probability of each prompt token but the first
    prompt_only: bool = False  # read the prompt, and generate nothing
    add_special_tokens: bool = True  # let the tokenizer add its own, such as BOS, to a prompt that is plain text
    truncate_prompt_tokens: int = 0  # keep only the prompt's last tokens; -1 keeps as many as leave room for the answer
    skip_special_tokens: bool = True  # leave special tokens out of the answer's text
    include_stop_str_in_output: bool = False  # keep the stop string or stop token at the end of the text
    output_format: OutputFormat | None = None

    def __post_init__(self) -> None:
        if self.prompt_logprobs not in (True, False, None):  # vLLM's field of this name is a count
            raise InvalidArgumentError(
                f"prompt_logprobs must be True or False, not {self.prompt_logprobs!r:.80}: "
                "top_logprobs gives the number of alternatives"
            )
        if isinstance(self.stop, str):  # one stop, not a stop for each of its characters
            object.__setattr__(self, "stop", (self.stop,))
        kinds = {"stop": tuple, "stop_token_ids": tuple, "allowed_token_ids": tuple, "logit_bias": dict}
        for name, kind in kinds.items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, kind(() if value is None else value))
            except (TypeError, ValueError):
                raise InvalidArgumentError(f"{name} must be a {kind.__name__}, not {value!r:.80}") from None


class RequestOptions(TypedDict, total=False):
    """The keywords of `generate` and `submit` that leave the type of the result alone, which is all but `n`."""

    lora_task_id: int | str | None
    sampling: Sampling | None
    model: str
    cache_salt: str
    timeout: float | None
    adapter_digest: str
    request_id: str


def deadline_seconds(timeout: object) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise InvalidArgumentError(f"timeout must be a number of seconds, not {timeout!r:.80}")
    return min(float(timeout), _LONGEST_TIMEOUT_SECONDS)


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int
    adapter_found_in: Tier | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole answer or, in a stream, what is new. The last one carries `finish_reason` and `usage`."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    # Both come from the model's distribution, before temperature and penalties.
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    adapter_digest: str = ""
    # Each has an entry for every prompt token but the first. In a stream they come whole, in the first piece.
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)
    system_fingerprint: str = ""  # names the base model's weights, their precision and the adapter's version
    # A chat's thinking and its calls are left out of `text`. In a stream each call comes whole, as soon as it ends.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    index: int = 0  # which of the request's `n` answers this is, or is a piece of
    request_id: str = field(default="", compare=False)  # under which the log has the request

    def message(self) -> dict[str, Any]:
        """Returns a whole answer as the assistant's message, to be added to the chat."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in others.items() if value}


@dataclass(frozen=True, kw_only=True)
class Classification:
    """What a classifier or a reward model says of a prompt. Each list has an entry for every label."""

    logits: list[float]
    probabilities: list[float]  # the softmax of the logits, or the sigmoid if there is only one
    usage: Usage
    adapter_digest: str
    request_id: str = field(default="", compare=False)


@dataclass(frozen=True, kw_only=True)
class Adapter:
    lora_task_id: int
    name: str
    model: str
    digest: str
    size_bytes: int
    max_rank: int
    target_modules: tuple[str, ...]
    tiers: tuple[Tier, ...]  # fastest first
    pinned_in: Tier | None
    active_requests: int
    warnings: tuple[str, ...]
    from_source: bool = False  # Until such an adapter is first fetched, only its id and its name are known.


@dataclass(frozen=True, kw_only=True)
class Version:
    """One set of weights in an adapter's history."""

    digest: str
    current: bool  # whether a request that gives no digest gets this one
    uploaded_at: float | None  # in seconds since 1970, if a store has recorded it
    size_bytes: int
    max_rank: int


@dataclass(frozen=True, kw_only=True)
class EntryStats:
    resident: int
    hits: int
    misses: int
    evictions: int


@dataclass(frozen=True, kw_only=True)
class HitRates:
    """The shares of recent lookups that a tier of this size would have served. Each is 0 if there were none."""

    capacity_bytes: int
    adapter_hit_rate: float
    kv_hit_rate: float


@dataclass(frozen=True, kw_only=True)
class TierStats:
    """adapter_bytes + kv_bytes + free_bytes == capacity_bytes, always."""

    capacity_bytes: int
    adapter_bytes: int
    kv_bytes: int
    free_bytes: int
    pinned_bytes: int
    adapters: EntryStats
    kv_blocks: EntryStats
    hit_rates: tuple[HitRates, ...] = ()  # estimates, from a quarter to eight times its size; a tenant gets none


@dataclass(frozen=True, kw_only=True)
class ModelStats:
    name: str
    dtype: str
    weight_bytes: int
    kv_bytes_per_token: int
    kv_block_tokens: int
    max_model_len: int
    # Its share of the server. Each adds up, over the models, to the server's figure.
    running_requests: int = 0
    waiting_requests: int = 0
    device_adapter_bytes: int = 0
    device_kv_bytes: int = 0
    host_adapter_bytes: int = 0
    host_kv_bytes: int = 0
    step_seconds: float = 0.0  # since the start


class Bottleneck(StrEnum):
    IDLE = "idle"
    LOW_CONCURRENCY = "low_concurrency"
    COMPUTE = "compute"
    BATCH_LIMIT = "batch_limit"
    DEVICE_CACHE = "device_cache"
    ADAPTER_LOADING = "adapter_loading"


@dataclass(frozen=True, kw_only=True)
class Eviction:
    lora_task_id: int
    tier: Tier
    seconds_ago: float
    reason: str
    name: str = ""  # the adapter's name when it was evicted


@dataclass(frozen=True, kw_only=True)
class CacheStats:
    """One consistent snapshot."""

    device: TierStats
    host: TierStats
    models: tuple[ModelStats, ...]
    running_requests: int
    waiting_requests: int
    preemptions: int
    bottleneck: Bottleneck
    advice: str
    adapter_evictions: tuple[Eviction, ...]  # newest first; bounded
    tensor_parallel: int = 1  # every size is for each of this many devices
    draft_tokens: int = 0  # that --speculate has had verified since the start
    accepted_draft_tokens: int = 0
    draft_acceptance_rate: float = 0.0  # the second of these over the first, or 0 before any draft


@dataclass(frozen=True, kw_only=True)
class UsageCounts:
    """The work done since the server started, for the requests that it accepted and that have ended in any way."""

    requests: int
    prompt_tokens: int  # including the cached ones
    cached_prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class AdapterUsage(UsageCounts):
    lora_task_id: int | None  # None for the base models
    name: str  # as it was when the requests came
    shared: bool  # whether a tenant used the operator's adapter


@dataclass(frozen=True, kw_only=True)
class TenantUsage(UsageCounts):
    tenant: str  # empty for the operator
    adapters: tuple[AdapterUsage, ...]
