"""OpenAI's completion and chat requests as pydantic models, and their translation into the engine's terms."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from lora_cache.messages import OutputFormat, Prompt, Sampling
from lora_cache.validation import MAX_CHOICES, MAX_TOP_LOGPROBS
from server.caller import REQUEST_ID
from server.http.openai.formats import ResponseFormat, StructuredOutputs
from server.http.openai.messages import ChatPrompt
from server.http.parameters import (
    Integer,
    Label,
    Labels,
    NeutralValues,
    ParameterError,
    Parameters,
    StringOrArray,
    between,
)
from server.http.replies import BadRequestError

MAX_TOKENS = 2**32 - 1

TokenCount = Annotated[Integer, between(0, MAX_TOKENS)]
# How many of the likeliest tokens to report at each position.
Alternatives = Annotated[Integer, between(0, MAX_TOP_LOGPROBS)]


class SamplingParameters(Parameters):
    """The parameters that go to the field of the same name in `Sampling`. The defaults are OpenAI's."""

    top_p: float = 1
    min_p: float = 0
    top_k: Annotated[Integer, between(-1, MAX_TOKENS)] = 0
    seed: Annotated[Integer, between(-(2**63), 2**64 - 1)] | None = None
    min_tokens: TokenCount = 0
    temperature: float = 1
    repetition_penalty: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    stop: StringOrArray[Any] = ""
    stop_token_ids: list[Any] = Field(default_factory=list)
    allowed_token_ids: list[Any] = Field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    truncate_prompt_tokens: Annotated[Integer, between(-1, MAX_TOKENS)] = 0
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    @field_validator("logit_bias")
    @classmethod
    def _check_biases(cls, biases: dict[str, Any]) -> dict[str, Any]:
        for token, bias in biases.items():
            if not re.fullmatch("[0-9]{1,10}", token) or type(bias) not in (int, float) or not -100 <= bias <= 100:
                raise BadRequestError("logit_bias maps decimal token ids to numbers from -100 to 100", "logit_bias")
        return biases

    def sampling_fields(self) -> dict[str, Any]:
        """Returns the values for `Sampling`, converted wherever HTTP's conventions differ from the engine's."""
        return {name: getattr(self, name) for name in SamplingParameters.model_fields} | {
            # For OpenAI a top_p of 1 is off, and 0 leaves only the likeliest token. For the engine 0 is off.
            "top_p": 0 if self.top_p == 1 else self.top_p,
            # vLLM's clients turn top_k off with -1.
            "top_k": 1 if self.top_p == 0 else max(0, self.top_k),
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop": self.stop or (),
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
        }


class StreamOptions(Parameters):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    def neutral_values(self) -> NeutralValues:
        return {"include_obfuscation": (False,)}


class GenerationRequest(SamplingParameters):
    """What completions and chats have in common. A request asks for `n` choices for each of its prompts."""

    n: Annotated[Integer, between(1, MAX_CHOICES)] = 1
    user: Label = ""
    safety_identifier: Label = ""
    prompt_cache_key: Label = ""  # This only hints at which prompts are alike, and the cache finds that out itself.
    metadata: Labels = Field(default_factory=dict)
    request_id: str = ""  # As in vLLM, the reply's `id` ends with it.
    stream_options: StreamOptions = StreamOptions()
    model: str
    adapter_digest: str = ""
    cache_salt: str = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    prompt_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    def neutral_values(self) -> NeutralValues:
        return {
            "bad_words": ([],),
            "best_of": (self.n, 1),
            "kwargs": ({},),
            "length_penalty": (1,),
            "priority": (0,),
            "prompt_cache_retention": ("in_memory", "in-memory"),
            "session_id": (-1,),
            "spaces_between_special_tokens": (True,),
            "truncation_side": ("left",),
            "use_beam_search": (False,),
        }

    @field_validator("request_id")
    @classmethod
    def _check_request_id(cls, request_id: str) -> str:
        if request_id and not REQUEST_ID.fullmatch(request_id):
            raise ParameterError(lambda param: f"{param} must be at most 256 printable ASCII characters")
        return request_id

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    @property
    def token_limit(self) -> int:
        """The most tokens that a choice may have. Zero asks for none."""
        raise NotImplementedError

    @property
    def alternatives(self) -> int | None:
        """How many alternatives a choice's `logprobs` lists for each token, or None if it has no `logprobs`."""
        raise NotImplementedError

    @property
    def echoes_prompt(self) -> bool:
        return False

    def output_format(self) -> OutputFormat | None:
        wanted = self.response_format.output_format() if self.response_format else None
        if wanted and self.structured_outputs:
            raise BadRequestError("response_format and structured_outputs cannot both be set", "structured_outputs")
        return self.structured_outputs.output_format() if self.structured_outputs else wanted

    def sampling(self) -> Sampling:
        if self.min_tokens and not self.token_limit:
            raise BadRequestError(f"min_tokens ({self.min_tokens}) exceeds max_tokens (0)", "min_tokens")
        has_logprobs = self.alternatives is not None
        return Sampling(
            **self.sampling_fields(),
            max_tokens=self.token_limit,
            prompt_only=self.token_limit == 0,
            logprobs=has_logprobs,
            output_format=self.output_format(),
            prompt_logprobs=self.prompt_logprobs is not None or (self.echoes_prompt and has_logprobs),
            # The engine takes one count for both the prompt and the answer. The reply cuts each list to its own.
            top_logprobs=max(self.alternatives or 0, self.prompt_logprobs or 0),
        )


class CompletionPrompts(Parameters):
    """The parameters that decide the tokens of a completion's prompts."""

    prompt: StringOrArray[Any]
    add_special_tokens: bool = True

    def neutral_values(self) -> NeutralValues:
        return {"suffix": ("",)}

    @field_validator("prompt")
    @classmethod
    def _as_list_of_prompts(cls, prompt: str | list[Any]) -> list[Any]:
        prompts = prompt if prompt and isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
        for each in prompts:
            if not isinstance(each, str | list) or (each and isinstance(each[0], dict)):
                raise BadRequestError("prompt must be a string, token ids, or an array of either", "prompt")
        return prompts


class CompletionRequest(GenerationRequest, CompletionPrompts):
    logprobs: Alternatives | None = None
    max_tokens: TokenCount = 16
    max_completion_tokens: TokenCount | None = None  # lmdeploy's client sends this beside its default `max_tokens`.
    echo: bool = False

    def neutral_values(self) -> NeutralValues:
        return {**GenerationRequest.neutral_values(self), **CompletionPrompts.neutral_values(self)}

    @model_validator(mode="after")
    def _limit_choices(self) -> Self:
        if self.n * len(self.prompt) > MAX_CHOICES:
            message = f"{len(self.prompt):,} prompts with n={self.n} pass the limit of {MAX_CHOICES} choices"
            raise BadRequestError(message, "prompt")
        return self

    def sampling_fields(self) -> dict[str, Any]:
        return super().sampling_fields() | {"add_special_tokens": self.add_special_tokens}

    def prompts(self) -> list[Prompt]:
        return list(self.prompt)

    @property
    def token_limit(self) -> int:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes_prompt(self) -> bool:
        return self.echo


class ChatRequest(GenerationRequest, ChatPrompt):
    top_logprobs: Alternatives = 0
    logprobs: bool = False
    # By default a chat has no limit of its own, and may run to the model's length.
    max_tokens: TokenCount = MAX_TOKENS
    max_completion_tokens: TokenCount = MAX_TOKENS

    def neutral_values(self) -> NeutralValues:
        return {
            **GenerationRequest.neutral_values(self),
            **ChatPrompt.neutral_values(self),
            "do_preprocess": (True,),
            "echo": (False,),
            "function_call": ("none", "auto"),
            "functions": ([],),
            "modalities": (["text"],),
            "service_tier": ("auto", "default"),
            "store": (False,),
            "verbosity": ("medium",),
        }

    @model_validator(mode="after")
    def _check_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise BadRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    def prompts(self) -> list[Prompt]:
        return [self.chat()]

    @property
    def token_limit(self) -> int:
        return min(self.max_tokens, self.max_completion_tokens)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None
