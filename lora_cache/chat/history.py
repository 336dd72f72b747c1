"""Checks a chat, and puts its messages and tools into the forms that its template reads."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lora_cache.chat.formats import PLAIN_JSON, call_format, thought_format
from lora_cache.chat.tools import check_tools, function_of
from lora_cache.errors import InvalidArgumentError
from lora_cache.grammars.source import to_json
from lora_cache.messages import Chat
from lora_cache.models.tokenizer import Tokenizer
from lora_cache.validation import check_text


def for_template(chat: Chat, tokenizer: Tokenizer) -> Chat:
    """Returns the chat as `Tokenizer.encode_chat` takes it. If no call may be made, the model is shown no tools."""
    tools = list(chat.tools) if check_tools(chat) else []
    template = tokenizer.template(with_tools=bool(tools))
    messages = [_message(f"messages[{index}]", message, template) for index, message in enumerate(chat.messages)]
    return replace(chat, messages=messages, tools=tools)


def texts_of(chat: Chat) -> list[str]:
    """Returns all that a chat gives its template, to be measured."""
    values = [value for message in (*chat.messages, chat.chat_template_kwargs) for value in message.values()]
    return [*map(str, values), *(to_json("tools", tool) for tool in chat.tools)]


def _message(path: str, message: object, template: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not message.get("role") or not message.keys() & {"content", "tool_calls"}:
        raise InvalidArgumentError('each chat message needs a "role" and a "content"')
    checked = dict(message)
    calls = checked.pop("tool_calls", None)  # Templates take even an empty list for a sign of calls.
    if calls and checked.get("content") is None:
        checked["content"] = ""
    for key in ("role", "content"):
        check_text(f"a message's {key}", checked.get(key))
    if not calls:
        return checked
    if checked["role"] != "assistant" or not isinstance(calls, list | tuple):
        raise InvalidArgumentError(f"{path}.tool_calls must be a list, in a message of the assistant")
    calls = [_call(f"{path}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    if "tool_calls" in template:
        return checked | {"tool_calls": calls}
    # SmolLM3's and Granite's templates would drop the calls. They expect them in the content, as the model wrote them.
    pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    written = (call_format(template) or PLAIN_JSON).write(pairs)
    return checked | {"content": "\n".join(filter(None, [_thought(checked, template), checked["content"], written]))}


def _thought(message: Mapping[str, Any], template: str) -> str:
    """Spells out the thought before a call, if the template would drop it. SmolLM3 cannot use a result without it."""
    form, reasoning = thought_format(template), message.get("reasoning_content")
    if not form or not reasoning or "reasoning_content" in template or form.closer in message["content"]:
        return ""
    return form.opener + check_text("a message's reasoning_content", reasoning) + form.closer


def _call(path: str, call: Any) -> dict[str, Any]:
    """Returns a call whose arguments are an object. OpenAI's are text, which templates would quote a second time."""
    function = function_of(path, call)
    what, arguments = f"{path}.function.arguments", function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InvalidArgumentError(f"{what} must be a JSON object, not {arguments!r:.80}")
    check_text(what, to_json(what, arguments))
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
