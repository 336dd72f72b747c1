"""A request to /v1/responses as pydantic models, and its translation into the engine's terms."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lora_cache.messages import Chat, OutputFormat, Sampling
from server.http.openai.formats import ANY_OBJECT, JsonSchema
from server.http.openai.requests import MAX_TOKENS, SamplingParameters
from server.http.openai.responses.items import STATELESS, AnyItem, Message
from server.http.parameters import (
    Array,
    Integer,
    Label,
    NeutralValues,
    ParameterError,
    Parameters,
    StringOrArray,
    between,
)
from server.http.replies import BadRequestError, to_json

_NEEDING_STATE = ("previous_response_id", "conversation", "prompt", "background", "store")
# The response repeats these as they were sent, or else with these values.
_REPEATED: dict[str, Any] = {
    "model": None,
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}


class FunctionName(Parameters):
    type: str = "function"
    name: str

    @field_validator("type")
    @classmethod
    def _only_functions(cls, kind: str) -> str:
        if kind != "function":
            problem = f'is of type {kind!r:.80}; only "function" is supported'
            raise ParameterError(lambda param: f"{param.removesuffix('.type')} {problem}")
        return kind

    def for_chat(self) -> dict[str, Any]:
        """Returns it as a chat completion has it, which is the shape that the engine and the templates read."""
        given = (name for name in type(self).model_fields if name in self.model_fields_set and name != "type")
        return {"type": "function", "function": {name: getattr(self, name) for name in given}}


class Tool(FunctionName):
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False

    def neutral_values(self) -> NeutralValues:
        return {"defer_loading": (False,), "async": (False,)}


class AllowedTools(Parameters):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Array[Tool]

    def for_chat(self) -> dict[str, Any]:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": self.type, self.type: {"mode": self.mode, "tools": tools}}


class PlainFormat(Parameters):
    type: Literal["text", "json_object"]

    def output_format(self) -> OutputFormat | None:
        return ANY_OBJECT if self.type == "json_object" else None


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]

    def output_format(self) -> OutputFormat:
        return OutputFormat(json_schema=self.given)


class Text(Parameters):
    format: PlainFormat | SchemaFormat = PlainFormat(type="text")

    def neutral_values(self) -> NeutralValues:
        return {"verbosity": ("medium",)}

    @field_validator("format", mode="plain")
    @classmethod
    def _parse_format(cls, values: object) -> PlainFormat | SchemaFormat:
        has_schema = isinstance(values, dict) and values.get("type") == "json_schema"
        return (SchemaFormat if has_schema else PlainFormat).model_validate(values)


class Reasoning(Parameters):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None

    def neutral_values(self) -> NeutralValues:
        # The reasoning comes whole, and "auto" leaves it to the server whether there is a summary too.
        return dict.fromkeys(("summary", "generate_summary", "context"), ("auto",))

    def for_template(self) -> dict[str, Any]:
        return {"enable_thinking": self.effort != "none", "reasoning_effort": self.effort} if self.effort else {}


class ResponseRequest(SamplingParameters):
    model: str
    input: StringOrArray[AnyItem]
    instructions: str = ""
    max_output_tokens: Annotated[Integer, between(1, MAX_TOKENS)] = MAX_TOKENS
    tools: Array[Tool] = Field(default_factory=list)
    tool_choice: str | FunctionName | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    stream: bool = False
    user: Label = ""
    safety_identifier: Label = ""
    prompt_cache_key: Label = ""
    metadata: dict[str, Any] = Field(default_factory=dict)
    adapter_digest: str = ""
    cache_salt: str = ""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def neutral_values(self) -> NeutralValues:
        return {
            **dict.fromkeys(_NEEDING_STATE, (False, "")),
            "context_management": ([],),
            # A client asks for this to send the reasoning back, which it can do with the reasoning's plain text.
            "include": ([], ["reasoning.encrypted_content"]),
            "prompt_cache_retention": ("in_memory", "in-memory"),
            "service_tier": ("auto", "default"),
            "stream_options": ({}, {"include_obfuscation": False}),
            "top_logprobs": (0,),
            "truncation": ("disabled",),
        }

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, values: object) -> object:
        if isinstance(values, dict) and (name := next(filter(values.get, _NEEDING_STATE), None)):
            raise ParameterError(lambda param: f"{param} {STATELESS}", member=name, code="unsupported_parameter")
        return values

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _parse_choice(cls, values: object) -> str | FunctionName | AllowedTools:
        if isinstance(values, str):
            return values
        is_list = isinstance(values, dict) and values.get("type") == "allowed_tools"
        return (AllowedTools if is_list else FunctionName).model_validate(values)

    @model_validator(mode="after")
    def _check_reasoning(self) -> Self:
        for name, value in self.reasoning.for_template().items():
            if self.chat_template_kwargs.get(name, value) != value:
                raise BadRequestError(
                    f"reasoning.effort contradicts {name} in chat_template_kwargs", "reasoning.effort"
                )
        return self

    def chat(self) -> Chat:
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            for item in self.input:
                item.add_to(messages)
        if not messages:
            raise BadRequestError("input is empty", "input")
        return Chat(
            messages,
            chat_template_kwargs=self.chat_template_kwargs | self.reasoning.for_template(),
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def sampling(self) -> Sampling:
        output_format = self.text.format.output_format()
        return Sampling(**self.sampling_fields(), max_tokens=self.max_output_tokens, output_format=output_format)


def repeated_members(values: dict[str, Any]) -> str:
    """Returns what a response repeats of a valid request, as JSON without its braces. A stream sends it three times."""
    members = []
    for name, default in _REPEATED.items():
        try:
            members.append(f'"{name}":{to_json(default if values.get(name) is None else values[name])}')
        except (ValueError, RecursionError) as error:
            raise BadRequestError(f"{name} is not valid JSON: {error}", name) from None
    return ",".join(members)
