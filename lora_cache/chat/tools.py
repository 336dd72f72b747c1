"""Checks a chat's tools and its `tool_choice`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lora_cache.errors import InvalidArgumentError
from lora_cache.grammars.source import check_schema
from lora_cache.messages import Chat

MAX_TOOLS = 512
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Toolset(NamedTuple):
    """The calls that an answer may make."""

    schemas: dict[str, Mapping[str, Any]]  # what each tool's arguments are held to, by its name
    required: bool  # whether the answer is nothing but calls
    several: bool


def check_tools(chat: Chat) -> Toolset | None:
    """Returns the calls that the answer may make, or None if it may make none."""
    tools = () if chat.tools is None else chat.tools
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise InvalidArgumentError(f"tools must be a list, not {tools!r:.80}")
    if len(tools) > MAX_TOOLS:
        raise InvalidArgumentError(f"there are {len(tools):,} tools; the limit is {MAX_TOOLS}")
    if chat.tool_choice == "none" or (chat.tool_choice == "auto" and not tools):
        return None
    functions: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = _check_function(f"tools[{index}]", tool)
        if function["name"] in functions:
            raise InvalidArgumentError(f"two tools are named {function['name']!r}")
        functions[function["name"]] = function
    names, required, several = _check_choice(chat.tool_choice, functions)
    schemas = {name: _schema(functions[name], required=required) for name in names}
    return Toolset(schemas, required, several and chat.parallel_tool_calls)


def function_of(path: str, tool: object) -> Mapping[str, Any]:
    """Returns the `function` of a tool, of a choice of one, or of a call. It has a valid name."""
    if isinstance(tool, Mapping) and (kind := tool.get("type", "function")) != "function":
        raise InvalidArgumentError(f'{path} is of type {kind!r:.80}; only "function" is supported')
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        raise InvalidArgumentError(f'{path} must be an object like {{"type": "function", "function": {{"name": ...}}}}')
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{path}.function.name must have 1 to 128 letters, digits and any of _ - . : /, not {name!r:.200}"
        )
    return function


def _check_function(path: str, tool: Any) -> Mapping[str, Any]:
    function = function_of(path, tool)
    if others := [name for name in tool if name not in ("type", "function") and tool[name] is not None]:
        raise InvalidArgumentError(f"{path} has the member {others[0]!r:.80}, which is not supported")
    for name, kind, wanted in (
        ("description", str, "text"),
        ("parameters", Mapping, "a JSON schema"),
        ("strict", bool, "true or false"),
    ):
        if not isinstance(value := function.get(name), kind | None):
            raise InvalidArgumentError(f"{path}.function.{name} must be {wanted}, not {value!r:.80}")
    return function


def _check_choice(choice: object, functions: Mapping[str, object]) -> tuple[list[str], bool, bool]:
    """Returns the tools that may be called, whether one must be, and whether several may be."""

    def known(path: str, tool: object) -> str:
        name: str = function_of(path, tool)["name"]
        if name not in functions:
            raise InvalidArgumentError(f"{path} names {name!r}, which is not one of the tools")
        return name

    if not isinstance(choice, Mapping):
        if choice not in ("auto", "required"):
            raise InvalidArgumentError(
                f'tool_choice must be "none", "auto", "required" or an object, not {choice!r:.80}'
            )
        if not functions:
            raise InvalidArgumentError('tool_choice is "required", but there are no tools')
        return list(functions), choice == "required", True
    if choice.get("type") != "allowed_tools":
        return [known("tool_choice", choice)], True, False
    path, allowed = "tool_choice.allowed_tools", choice.get("allowed_tools")
    if not isinstance(allowed, Mapping) or allowed.get("mode") not in ("auto", "required"):
        raise InvalidArgumentError(f'{path} needs a mode, which is "auto" or "required"')
    if not isinstance(tools := allowed.get("tools"), list | tuple) or not 0 < len(tools) <= MAX_TOOLS:
        raise InvalidArgumentError(f"{path}.tools must be a list of 1 to {MAX_TOOLS} tools")
    names = [known(f"{path}.tools[{index}]", tool) for index, tool in enumerate(tools)]
    return names, allowed["mode"] == "required", True


def _schema(function: Mapping[str, Any], *, required: bool) -> Mapping[str, Any]:
    """Returns what the arguments are held to. As at OpenAI, a call that the model may skip needs `strict` for that."""
    if not required and not function.get("strict"):
        return {"type": "object"}
    what = f"the schema of the tool {function['name']!r}"
    schema = check_schema(what, function.get("parameters") or _NO_PARAMETERS)
    if schema.get("type", "object") != "object":
        raise InvalidArgumentError(f'{what} must be of type "object", not {schema["type"]!r:.80}')
    return {**schema, "type": "object"}
