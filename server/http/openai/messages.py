"""The messages of a chat as OpenAI's clients send them, and their translation for a chat template."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lora_cache.messages import Chat
from lora_cache.validation import check_text
from server.http.parameters import Array, Integer, NeutralValues, ParameterError, Parameters, StringOrArray


class TextPart(Parameters):
    type: str
    text: str

    @field_validator("type")
    @classmethod
    def _only_text(cls, kind: str) -> str:
        if kind != "text":
            problem = f"is of type {kind!r:.80}; only text is supported"
            raise ParameterError(lambda param: f"{param.removesuffix('.type')} {problem}")
        return kind


class Function(Parameters):
    name: str
    arguments: Any = ""  # It is JSON as text, or else the object itself.
    parsed_arguments: Any = None  # OpenAI's client adds its own reading of the arguments.


class Call(Parameters):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function
    index: Integer = 0  # A call that was put together from a stream still has its place.

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"id": self.id, "type": self.type, "function": function}


class Message(Parameters):
    role: str
    name: str = ""
    content: StringOrArray[TextPart] = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's newer name for the same
    tool_calls: Array[Call] = Field(default_factory=list)
    tool_call_id: str = ""
    parsed: Any = None  # OpenAI's client adds its own reading of the content.

    def neutral_values(self) -> NeutralValues:
        # OpenAI's client adds these when it sends one of our answers back as history.
        return {"annotations": ([],), "refusal": ("",)}

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ParameterError.missing("content")
        return self

    def for_template(self, path: str) -> dict[str, Any]:
        # "developer" is OpenAI's newer word for "system", and the templates of open models do not know it.
        role = "system" if self.role == "developer" else self.role
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        others = {
            "name": check_text(f"{path}.name", self.name),
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": role, "content": content} | {name: value for name, value in others.items() if value}


class ChatPrompt(Parameters):
    """The parameters that decide a chat's tokens. Chat completions and /tokenize share them."""

    messages: Array[Message]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # The engine checks these, because Python and gRPC send them in the same shapes.
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def neutral_values(self) -> NeutralValues:
        return {"add_special_tokens": (False,)}

    @field_validator("messages")
    @classmethod
    def _not_empty(cls, messages: list[Message]) -> list[Message]:
        if not messages:
            raise ParameterError(lambda param: f"{param} is empty")
        return messages

    def chat(self) -> Chat:
        messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(self.messages)]
        options = (name for name in ChatPrompt.model_fields if name != "messages")
        return Chat(messages, **{name: getattr(self, name) for name in options})
