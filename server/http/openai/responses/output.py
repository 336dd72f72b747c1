"""Builds a response's `output` from an answer's deltas, with the events that tell a client of each change."""

import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from lora_cache.messages import Completion, FinishReason, ToolCall

Event = dict[str, Any]


class _TextKind(NamedTuple):
    """A kind of item whose content is one part of text."""

    id_prefix: str
    item: dict[str, Any]
    part: dict[str, Any]
    event: dict[str, Any]  # what the text's events have beside the text


_REASONING = _TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_MESSAGE = _TextKind(
    "msg",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class Output:
    """The items of one response. A whole answer is simply a single delta, whose events nobody sends."""

    def __init__(self) -> None:
        self.items: list[dict[str, Any]] = []  # those that are done
        self._open: _TextKind | None = None
        self._id = ""
        self._texts: list[str] = []

    def add(self, delta: Completion) -> list[Event]:
        events: list[Event] = []
        if delta.reasoning:
            events += self._write(_REASONING, delta.reasoning)
        if delta.text:
            events += self._write(_MESSAGE, delta.text)
        for call in delta.tool_calls:
            events += self._call(call)
        if delta.finish_reason:
            if not (self.items or self._open):  # An answer of nothing is an empty message.
                events += self._begin(_MESSAGE)
            events += self._end("incomplete" if delta.finish_reason is FinishReason.LENGTH else "completed")
        return events

    def _write(self, kind: _TextKind, text: str) -> Iterator[Event]:
        if self._open is not kind:
            yield from self._end("completed")
            yield from self._begin(kind)
        self._texts.append(text)
        yield self._event(f"{kind.part['type']}.delta", content_index=0, delta=text, **kind.event)

    def _begin(self, kind: _TextKind) -> Iterator[Event]:
        self._open, self._id, self._texts = kind, new_id(kind.id_prefix), []
        yield self._item_event("added", kind.item | {"id": self._id, "status": "in_progress", "content": []})
        yield self._event("content_part.added", content_index=0, part=kind.part | {"text": ""})

    def _end(self, status: str) -> Iterator[Event]:
        if kind := self._open:
            part = kind.part | {"text": "".join(self._texts)}
            yield self._event(f"{part['type']}.done", content_index=0, text=part["text"], **kind.event)
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._finish(kind.item | {"id": self._id, "status": status, "content": [part]})

    def _call(self, call: ToolCall) -> Iterator[Event]:
        yield from self._end("completed")
        self._id = new_id("fc")
        item = {"type": "function_call", "id": self._id, "call_id": call.id, "name": call.name}
        yield self._item_event("added", item | {"status": "in_progress", "arguments": ""})
        yield self._event("function_call_arguments.delta", delta=call.arguments)
        yield self._event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._finish(item | {"status": "completed", "arguments": call.arguments})

    def _finish(self, item: dict[str, Any]) -> Event:
        event, self._open = self._item_event("done", item), None
        self.items.append(item)
        return event

    def _item_event(self, change: str, item: dict[str, Any]) -> Event:
        return {"type": f"response.output_item.{change}", "output_index": len(self.items), "item": item}

    def _event(self, kind: str, **members: Any) -> Event:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": len(self.items), **members}
