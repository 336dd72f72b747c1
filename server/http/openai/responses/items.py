"""The items of a request's `input`, and their translation into chat messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, field_validator

from server.http.parameters import Array, Label, NeutralValues, ParameterError, Parameters, StringOrArray

STATELESS = "needs state, and this server keeps none: send the whole conversation as input"

Message = dict[str, Any]


class Part(Parameters):
    type: str
    text: str
    # These describe an earlier answer, and are not a part of it. OpenAI's client adds the last.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None

    @field_validator("type")
    @classmethod
    def _only_text(cls, kind: str) -> str:
        if kind not in ("input_text", "output_text", "reasoning_text", "summary_text", "text"):
            problem = f"is of type {kind!r:.80}; only text is supported"
            raise ParameterError(lambda param: f"{param.removesuffix('.type')} {problem}")
        return kind


def _text_of(content: str | Sequence[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class Item(Parameters):
    type: str = "message"
    id: Label = ""
    status: Label = ""

    def add_to(self, messages: list[Message]) -> None:
        """Adds the item to a chat, in which all that the assistant gave in one turn is one message."""
        raise NotImplementedError


class MessageItem(Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: StringOrArray[Part]

    def neutral_values(self) -> NeutralValues:
        return {"phase": ("final_answer", "commentary")}

    def add_to(self, messages: list[Message]) -> None:
        last, text = messages[-1] if messages else {}, _text_of(self.content)
        if self.role == last.get("role") == "assistant" and (not last["content"] or "tool_calls" in last):
            last["content"] += text
        else:
            messages.append({"role": "system" if self.role == "developer" else self.role, "content": text})


class ReasoningItem(Item):
    content: Array[Part] = Field(default_factory=list)
    summary: Array[Part] = Field(default_factory=list)

    def neutral_values(self) -> NeutralValues:
        return {"encrypted_content": ("",)}

    def add_to(self, messages: list[Message]) -> None:
        if thought := _text_of(self.content or self.summary):
            messages.append({"role": "assistant", "content": "", "reasoning_content": thought})


class CallItem(Item):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds its own reading of the arguments.

    def add_to(self, messages: list[Message]) -> None:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        call = {"id": self.call_id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        messages[-1].setdefault("tool_calls", []).append(call)


class CallOutputItem(Item):
    call_id: str
    output: StringOrArray[Part]

    def add_to(self, messages: list[Message]) -> None:
        messages.append({"role": "tool", "content": _text_of(self.output), "tool_call_id": self.call_id})


_ITEMS: dict[str, type[Item]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "function_call_output": CallOutputItem,
}


def _parse_item(values: object) -> Item:
    kind = "message"
    if isinstance(values, dict):  # An item that has only an id refers to a stored one.
        kind = str(values.get("type") or ("item_reference" if values.keys() == {"id"} else kind))
    if kind not in _ITEMS:
        problem = STATELESS if kind == "item_reference" else f"is not one of {', '.join(_ITEMS)}"
        raise ParameterError(
            lambda param: f"{param} is of type {kind!r:.80}, which {problem}", code="unsupported_parameter"
        )
    return _ITEMS[kind].model_validate(values)


AnyItem = Annotated[Item, PlainValidator(_parse_item)]
