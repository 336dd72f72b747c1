"""The messages of a chat as OpenAI's clients send them, and their translation for a chat template."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from lora_cache.messages import Chat
from lora_cache.validation import check_text
from server.http.parameters import Array, NeutralValues, ParameterError, Parameters, StringOrArray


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


class Message(Parameters):
    role: str
    name: str = ""
    content: StringOrArray[TextPart] = ""

    def neutral_values(self) -> NeutralValues:
        # OpenAI's client adds these when it sends one of our answers back as history.
        return {
            "annotations": ([],),
            "tool_calls": ([],),
            "reasoning": ("",),
            "reasoning_content": ("",),
            "refusal": ("",),
        }

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        """Checks for content last, so that a message that has tool calls in its place is refused for those."""
        if "content" not in self.model_fields_set:
            raise ParameterError.missing("content")
        return self

    def for_template(self, path: str) -> dict[str, str]:
        # "developer" is OpenAI's newer word for "system", and the templates of open models do not know it.
        role = "system" if self.role == "developer" else self.role
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        name = {"name": check_text(f"{path}.name", self.name)} if self.name else {}
        return {"role": role, "content": content} | name


class ChatPrompt(Parameters):
    """The parameters that decide a chat's tokens. Chat completions and /tokenize share them."""

    messages: Array[Message]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def neutral_values(self) -> NeutralValues:
        return {
            "add_special_tokens": (False,),
            "tools": ([],),
        }

    @field_validator("messages")
    @classmethod
    def _not_empty(cls, messages: list[Message]) -> list[Message]:
        if not messages:
            raise ParameterError(lambda param: f"{param} is empty")
        return messages

    def chat(self) -> Chat:
        messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(self.messages)]
        return Chat(messages, self.add_generation_prompt, self.continue_final_message, self.chat_template_kwargs)
