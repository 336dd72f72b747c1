"""Takes an answer's text apart, as it comes, into reasoning, content and calls."""

import functools
import json
import random
import re
import string
from dataclasses import replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from lora_cache.chat.formats import Layout, ThoughtFormat
from lora_cache.chat.reply import Reply
from lora_cache.messages import Completion, FinishReason, ToolCall

# It only finds where a value ends. The arguments are passed on as they were written, so no number is converted.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str)
_ID_CHARACTERS = 9  # Mistral's templates refuse a history whose ids are anything but nine letters and digits.
# What stands between the last call's arguments and any closer.
_ENDINGS = {Layout.TAGGED: r"\s*}\s*", Layout.LIST: r"\s*}\s*]", Layout.NAMED: "", Layout.BARE: r"\s*}"}


class ReplyReader:
    """Reads one answer. It runs in the thread that takes the answer from the engine."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    @functools.cached_property
    def _thought(self) -> "_ThoughtReader | None":
        reply = self._reply
        return _ThoughtReader(reply.thought, is_open=reply.starts_in_thought) if reply.thought else None

    @functools.cached_property
    def _calls(self) -> "_CallReader | None":
        return _CallReader(self._reply) if self._reply.tools else None

    def read(self, delta: Completion) -> Completion:
        """Takes the next part of the answer, and returns it with its text shared out."""
        reasoning, text, reason = "", delta.text, delta.finish_reason
        if self._thought:
            reasoning, text = self._thought.read(text, is_last=reason is not None)
        if self._calls is None:
            return replace(delta, reasoning=reasoning, text=text)
        text, calls = self._calls.read(text, is_last=reason is not None)
        if reason is FinishReason.STOP and self._calls.has_called:
            reason = FinishReason.TOOL_CALLS
        return replace(delta, reasoning=reasoning, text=text, tool_calls=calls, finish_reason=reason)


class _Trimmer:
    """Drops the white space around a text that comes in pieces."""

    def __init__(self, *, trims_start: bool) -> None:
        self._at_start, self._is_empty = trims_start, True
        self.held = ""  # the white space at the end so far

    def trim_start(self) -> None:
        """Drops the white space at the start after all, unless the text has begun."""
        if self._is_empty:
            self._at_start, self.held = True, ""

    def push(self, new: str) -> str:
        if self._at_start:
            self._at_start = not (new := new.lstrip())
        if not (kept := new.rstrip()):
            self.held += new
            return ""
        released, self.held = self.held + kept, new[len(kept) :]
        self._is_empty = False
        return released


class _ThoughtReader:
    """Splits off the thought that an answer begins with. An answer without one passes unchanged."""

    def __init__(self, form: ThoughtFormat, *, is_open: bool) -> None:
        self._parser = _parser(rf"\A\s*{re.escape(form.opener)}", form.closer)
        if is_open:
            self._parser.feed(form.opener)
        self._reasoning = _Trimmer(trims_start=True)
        self._closer = form.closer
        # After a tool's result, SmolLM3 closes its thought twice.
        self._gap = re.compile(rf"(?:\n|{re.escape(form.closer)})*")
        self._has_just_thought, self._held = False, ""  # What is held back may turn out to be another closer.

    def read(self, text: str, *, is_last: bool) -> tuple[str, str]:
        reasoning = content = ""
        for event in self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []):
            if event["field"] == "marked":
                reasoning += self._reasoning.push(event.get("text", ""))
                self._has_just_thought = True
            else:
                content += event.get("text", "")
        if self._has_just_thought:
            content = self._gap.sub("", self._held + content, count=1)
            if self._closer.startswith(content) and not is_last:
                content, self._held = "", content
            else:
                self._has_just_thought = False
        return reasoning, content


class _CallReader:
    """Splits off the calls. A call is given once it is whole, and whatever does not turn out to be one is content."""

    def __init__(self, reply: Reply) -> None:
        assert reply.tools
        self._form = form = reply.calls
        self._head = re.compile(head := form.head(list(reply.tools.schemas)))
        opening = f"(?:{'|'.join(map(re.escape, form.openers))})"
        if form.layout is Layout.BARE:
            opening = f"{opening}?{head}"
        self._parser = _parser(r"\A\s*" * reply.calls_come_first + opening, form.closer)
        # A piece ends wherever a closer might, so that the parser has read nothing past a call when it closes one.
        self._ends_of_pieces = re.compile(f"(?<={re.escape(form.closer[-1])})" if form.closer else "(?!)")
        self._unsettled = ""  # the text that is not yet known to be either content or a call
        self._known_string_end = 0  # a place in that text which is inside a string, so that none is searched twice
        self._content = _Trimmer(trims_start=False)  # Text that no call touches is kept as it is.
        self.has_called = False

    def read(self, text: str, *, is_last: bool) -> tuple[str, list[ToolCall]]:
        content, calls = "", []
        for piece in self._ends_of_pieces.split(text):
            self._unsettled += piece
            for event in self._parser.feed(piece):
                if (event["field"], event["type"]) == ("content", "region_chunk"):
                    content += self._content.push(event["text"])
                    self._unsettled = self._unsettled[len(event["text"]) :]
                elif (event["field"], event["type"]) == ("marked", "region_close"):
                    self._parser = _parser(re.escape(self._form.opener), self._form.closer)
                    if self._ends_in_a_string():  # The closer is part of an argument, so the call goes on.
                        self._parser.feed(self._form.opener)
                    else:
                        calls += self._take_calls()
        if is_last:
            calls += [] if self._form.closer else self._take_calls()
            content += self._content.push(self._unsettled) + ("" if self.has_called else self._content.held)
        return content, calls

    def _ends_in_a_string(self) -> bool:
        """Whether the unsettled text, which ends with a closer, does so inside a JSON string."""
        quotes = re.sub(r"\\.", "", self._unsettled[self._known_string_end :]).count('"')
        in_string = bool(self._known_string_end) != bool(quotes % 2)
        self._known_string_end = len(self._unsettled) if in_string else 0
        return in_string

    def _take_calls(self) -> list[ToolCall]:
        """Returns the calls in the unsettled text and settles it, unless it is cut off."""
        text, calls, end = self._unsettled, [], 0
        while head := self._head.search(text, end):
            try:
                arguments, end = _JSON.raw_decode(text, head.end())
            except (ValueError, RecursionError):
                return []
            if not isinstance(arguments, dict):
                return []
            call_id = "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=_ID_CHARACTERS))
            calls.append(ToolCall(id=call_id, name=head[1], arguments=text[head.end() : end]))
        form = self._form
        ending = re.compile(_ENDINGS[form.layout] + re.escape(form.closer)).match(text, end)
        # A stop token that the request keeps may follow the calls. An opener there begins a call that was cut off.
        if not calls or not ending or any(opener in text[ending.end() :] for opener in form.openers):
            return []
        self._unsettled, self.has_called = text[ending.end() :], True
        self._content.trim_start()
        return calls


def _parser(opening: str, closer: str) -> ResponseParser:
    """Returns a parser that tells "marked" text from "content". Without a closer, the former runs to the end."""
    return ResponseParser(_template(opening, closer), prefix="")


@functools.lru_cache(64)
def _template(opening: str, closer: str) -> ResponseTemplate:
    marked: dict[str, Any] = {"open_pattern": opening} | ({"close": closer} if closer else {})
    # The anchor would find the answer's start in a prompt, and these parsers are given no prompt.
    return load_response_template({"start_anchor_pattern": r"\A", "fields": {"marked": marked, "content": {}}})
