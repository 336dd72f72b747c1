"""Writes what a request asks for as the source of an llguidance grammar."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from lora_cache.errors import InvalidArgumentError
from lora_cache.messages import OutputFormat
from lora_cache.validation import check_text

MAX_GRAMMAR_BYTES = 1 << 20
# This allows compact and indented JSON. With any amount of white space, a weak model may write nothing else.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
# Forcing works out the whole of a text that has no alternative. That has no limit, and would run in the engine's step.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Source(NamedTuple):
    what: str  # names the request's parameters, for an error
    text: str


class SourceWriter:
    """Collects a Lark grammar and the grammars that it refers to. A method returns the Lark for what it has added."""

    def __init__(self) -> None:
        self._lines = [_OPTIONS]
        self._parts: list[dict[str, Any]] = []

    def define(self, name: str, expression: str, *, lazy: bool = False) -> str:
        """Adds a rule, or a terminal if the name is in capitals. A lazy rule ends as soon as it can."""
        self._lines.append(f"{name}{'[lazy]' * lazy}: {expression}")
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._part(json_schema={**schema, "x-guidance": _JSON_OPTIONS})

    def output_format(self, wanted: OutputFormat) -> str:
        if wanted.json_schema is not None:
            return self.json(check_schema("json_schema", wanted.json_schema))
        if wanted.regex is not None:
            return self.define("REGEX", pattern(_check_source("regex", wanted.regex)))
        if wanted.grammar is not None:
            return self._part(lark_grammar=_check_source("grammar", wanted.grammar))
        if not wanted.choice:
            raise InvalidArgumentError("choice is empty: it needs at least one string")
        return self.define("CHOICE", " | ".join(literal(check_text("each choice", each)) for each in wanted.choice))

    def finish(self, what: str, start: str) -> Source:
        self.define("start", start)
        grammars = [{"lark_grammar": "\n".join(self._lines)}, *self._parts]
        return Source(what, _check_source(what, to_json(what, {"grammars": grammars})))

    def _part(self, **part: Any) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append({"name": name, **part})
        return f"@{name}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regex: str) -> str:
    r"""Returns a regular expression as Lark. As in a JSON schema's patterns, \d and \w match only ASCII."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def check_schema(what: str, schema: object) -> Mapping[str, Any]:
    """Returns a schema, which may be given as text, as an object. Its keywords are checked when it is compiled."""
    if isinstance(schema, str):
        try:
            schema = json.loads(_check_source(what, schema))
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(schema, Mapping):
        raise InvalidArgumentError(f"{what} must be a JSON schema, which is an object, not {schema!r:.80}")
    if "x-guidance" in schema:  # Its options could turn checks off, or allow text that is not JSON.
        raise InvalidArgumentError(f"{what} has the keyword x-guidance, which is not supported")
    return schema


def to_json(what: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{what} may hold only JSON values: {error}") from None


def _check_source(what: str, text: object) -> str:
    if (size_bytes := len((checked := check_text(what, text)).encode())) > MAX_GRAMMAR_BYTES:
        raise InvalidArgumentError(f"{what} takes {size_bytes:,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}")
    return checked
