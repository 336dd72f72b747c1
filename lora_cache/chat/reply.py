"""What an answer may consist of, and the grammar that holds it to that."""

from collections.abc import Sequence
from dataclasses import dataclass

from lora_cache.chat.formats import PLAIN_JSON, CallFormat, Layout, ThoughtFormat, call_format, thought_format
from lora_cache.chat.tools import Toolset, check_tools
from lora_cache.errors import InvalidArgumentError
from lora_cache.grammars.source import Source, SourceWriter, literal
from lora_cache.messages import Chat, OutputFormat
from lora_cache.models.tokenizer import Tokenizer

_TAIL_TOKENS = 32  # This many of a prompt's last tokens show whether the template has opened or closed a thought.
_ANYTHING = "/(?s:.*)/"


@dataclass(frozen=True)
class Reply:
    """An answer is a thought, if the model thinks, and then content, calls or both."""

    output_format: OutputFormat | None = None
    thought: ThoughtFormat | None = None
    starts_in_thought: bool = False  # whether the prompt has the thought's opener
    tools: Toolset | None = None
    calls: CallFormat = PLAIN_JSON

    @property
    def has_parts(self) -> bool:
        """Whether its text must be taken apart."""
        return bool(self.thought or self.tools)

    @property
    def calls_come_first(self) -> bool:
        """Whether an answer that has begun with content can make no call."""
        return self.output_format is not None or self.calls.layout is Layout.BARE

    def source(self) -> Source | None:
        """Returns the answer's grammar, or None if it may be any text."""
        wanted, tools, writer = self.output_format, self.tools, SourceWriter()
        names = [name for name, value in vars(wanted).items() if value is not None] if wanted else []
        choices = [writer.output_format(wanted)] if wanted else []
        if tools:
            names.append("a tool's schema")
            calls = _Calls(writer, self.calls, tools)
            if tools.required:
                choices = [calls.alone()]
            elif wanted:
                choices.append(calls.alone())
            else:
                choices = [calls.in_text(self.thought)]
        if not choices:
            return None
        return writer.finish(" or ".join(names), f"{self._thought(writer)} ({' | '.join(choices)})")

    def _thought(self, writer: SourceWriter) -> str:
        if self.thought is None:
            return ""
        opener = "" if self.starts_in_thought else literal(self.thought.opener)
        thought = writer.define("thought", f"{opener} {_ANYTHING} {literal(self.thought.closer)}", lazy=True)
        return f'({thought} "\\n"? "\\n"?)' + "?" * (not self.starts_in_thought)


def plan_reply(
    chat: Chat | None, prompt_ids: Sequence[int], tokenizer: Tokenizer, output_format: OutputFormat | None
) -> Reply:
    """Works out what the answer to a prompt may consist of. `chat` is None unless the prompt is one."""
    if chat is None:
        return Reply(output_format)
    tools = check_tools(chat)
    template = tokenizer.template(with_tools=tools is not None)
    calls = call_format(template) if tools else None
    if tools and not tools.required and calls is None:
        raise InvalidArgumentError(
            "the chat template has a format for tool calls that this server cannot read: "
            'set tool_choice to "required" or name a tool, or use another template'
        )
    thought, is_open = thought_format(template), False
    if thought and chat.opens_answer:
        tail = tokenizer.decode_all(prompt_ids[-_TAIL_TOKENS:]).rstrip()
        is_open = tail.endswith(thought.opener)
        thought = None if tail.endswith(thought.closer) else thought
    elif thought:
        begun = list(chat.messages)[-1].get("content") or "" if chat.continue_final_message else ""
        is_open = begun.lstrip().startswith(thought.opener) and thought.closer not in begun
        thought = thought if is_open else None
    return Reply(output_format, thought, is_open, tools, calls or PLAIN_JSON)


class _Calls:
    """Writes the rules for calls in one format."""

    def __init__(self, writer: SourceWriter, form: CallFormat, tools: Toolset) -> None:
        self._writer, self._form, self._tools = writer, form, tools
        self._opener = f"({' | '.join(map(literal, form.openers or ['']))})"
        self._gap = writer.define("GAP", r"/[ \n]{1,2}/") + "?"
        self._repeats = tools.several and form.layout in (Layout.TAGGED, Layout.NAMED)
        self._body = writer.define("body", self._after_opener())

    def alone(self) -> str:
        """Returns the rule for an answer that has calls and no content."""
        if self._form.layout is Layout.BARE:
            return f"{self._opener}? {self._body}" if self._form.opener else self._body
        call = f"{self._opener} {self._body}"
        return f"{call} ({self._gap} {call})*" if self._repeats else call

    def in_text(self, thought: ThoughtFormat | None) -> str:
        """Returns the rule for any text, in which whatever begins like a call must go on to be one."""
        define, form = self._writer.define, self._form
        # Text may not begin like a thought, because an opener inside a thought starts no call.
        others = f" & ~({literal(thought.opener)} {_ANYTHING})" if thought else ""
        if form.layout is Layout.BARE:
            # The lexer never goes back, so text cannot begin as a call does. JSON that is no call is a third choice.
            text = define("TEXT", rf"/\s*([^{{\s](?s:.*))?/ & ~(/\s*/ {self._opener} {_ANYTHING}){others}")
            other_json = self._writer.json({"type": "object", "properties": {form.arguments_key: False}})
            return f"{text} | {self.alone()} | {other_json}"
        text = define("TEXT", _ANYTHING + others)
        call = f"{define('opening', f'{text} {self._opener}', lazy=True)} {self._body}"
        if form.layout is Layout.TAGGED and self._repeats:
            return f"({call})* {text}"
        more = f" ({self._opener} {self._body})*" if self._repeats else ""
        return f"{text} | {call}{more} {self._gap}"

    def _after_opener(self) -> str:
        form, json, gap = self._form, self._writer.json, self._gap
        if form.layout is Layout.NAMED:
            schemas = self._tools.schemas.items()
            return " | ".join(f"{literal(name + form.separator)} {json(schema)}" for name, schema in schemas)
        call = {"anyOf": [self._call_schema(index, name) for index, name in enumerate(self._tools.schemas)]}
        if form.layout is Layout.LIST:
            most = {} if self._tools.several else {"maxItems": 1}
            return f"{gap} {json({'type': 'array', 'items': call, 'minItems': 1, **most})}"
        return f"{gap} {json(call)} {gap} {literal(form.closer)}" if form.closer else json(call)

    def _call_schema(self, index: int, name: str) -> dict[str, object]:
        # With an id that no other tool has, a schema's references still start from its own root. Older drafts would
        # pass over that id, so the schema does not name its draft.
        arguments = {**self._tools.schemas[name], "$id": f"https://tools.invalid/{index}"}
        arguments.pop("$schema", None)
        members = {"name": {"const": name}, self._form.arguments_key: arguments}
        return {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
