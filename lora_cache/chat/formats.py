"""The ways in which model families write their calls and their thinking, and how a template gives its own away."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto


class Layout(Enum):
    TAGGED = auto()  # each call is a JSON object between an opener and a closer
    LIST = auto()  # one opener, and then a JSON list of such objects
    NAMED = auto()  # each call is an opener, its name, a separator, and its arguments as JSON
    BARE = auto()  # the whole answer is one JSON object, which may follow an opener


@dataclass(frozen=True)
class CallFormat:
    layout: Layout
    opener: str = ""
    closer: str = ""
    separator: str = ""
    arguments_key: str = "arguments"
    other_opener: str = ""  # Some models write this, although their template asks for `opener`.

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.other_opener)))

    def head(self, names: Sequence[str]) -> str:
        """Returns a pattern for the text before a call's arguments. Its one group is the tool's name."""
        name = f"({'|'.join(map(re.escape, names))})"
        if self.layout is Layout.NAMED:
            return rf"{re.escape(self.opener)}{name}{re.escape(self.separator)}\s*"
        return rf'\{{\s*"name"\s*:\s*"{name}"\s*,\s*"{self.arguments_key}"\s*:\s*'

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        """Spells out calls, each a name and its arguments, as the model would have."""
        if self.layout is Layout.NAMED:
            return "".join(f"{self.opener}{name}{self.separator}{_dump(arguments)}" for name, arguments in calls)
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        if self.layout is Layout.LIST:
            return self.opener + _dump(objects)
        around = (f"{self.opener}\n", f"\n{self.closer}") if self.layout is Layout.TAGGED else ("", "")
        return "\n".join(_dump(each).join(around) for each in objects)


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str


# A model whose format is unknown can still be made to call a tool, in this one.
PLAIN_JSON = CallFormat(Layout.BARE)

# The first row whose sign is in the template gives its format.
_CALL_FORMATS = {
    "<function=": None,  # Qwen3-Coder has Qwen's tags, but no JSON between them.
    "<arg_key>": None,  # The same goes for GLM.
    "<tool_call>": CallFormat(Layout.TAGGED, "<tool_call>", "</tool_call>"),  # Qwen, SmolLM3, Hermes and Granite 4
    "<|tool_call|>": CallFormat(Layout.LIST, "<|tool_call|>", other_opener="<tool_call>"),  # Granite 3
    "[ARGS]": CallFormat(Layout.NAMED, "[TOOL_CALLS]", separator="[ARGS]"),  # Ministral 3, and Mistral since 2025
    "[TOOL_CALLS]": CallFormat(Layout.LIST, "[TOOL_CALLS]"),  # earlier Mistral models
    '"parameters": ': CallFormat(Layout.BARE, "<|python_tag|>", arguments_key="parameters"),  # Llama 3
}
_THOUGHT_FORMATS = (ThoughtFormat("<think>", "</think>"), ThoughtFormat("[THINK]", "[/THINK]"))

# A tokenizer may hold any of these as a special token.
MARKERS = frozenset(
    {text for each in _CALL_FORMATS.values() if each for text in (*each.openers, each.closer, each.separator) if text}
    | {text for each in _THOUGHT_FORMATS for text in (each.opener, each.closer)}
)


def call_format(template: str) -> CallFormat | None:
    return next((found for sign, found in _CALL_FORMATS.items() if sign in template), None)


def thought_format(template: str) -> ThoughtFormat | None:
    return next((each for each in _THOUGHT_FORMATS if each.opener in template or each.closer in template), None)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
