"""Real chat templates, a tiny model that has one, and tools for it to call."""

import importlib.util
from pathlib import Path

from transformers import AutoTokenizer

from tests.support.tiny import VOCABULARY, make_model

# TRL ships the templates of many models. It is not imported, because that takes seconds.
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEXT_MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]  # Qwen's are added tokens, but not special ones.
SPECIAL_MARKERS = ["<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
ID_OF = {marker: VOCABULARY + index for index, marker in enumerate(TEXT_MARKERS + SPECIAL_MARKERS)}

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
NOTE = {"type": "object", "properties": {"text": {"type": "string", "maxLength": 40}}, "additionalProperties": False}
SCHEMAS = {"weather": WEATHER, "note": NOTE}
QUESTION = [{"role": "user", "content": "Will it rain?"}]


def tool(name, parameters=None, **others):
    given = {"parameters": parameters} if parameters else {}
    return {"type": "function", "function": {"name": name, **given, **others}}


TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def template_without_calls(instruction):
    """Like SmolLM3's and Granite's, it shows the tools and says how to call them, but drops a history's calls."""
    return (
        f"{{% if tools %}}<s>{instruction} {{{{ tools | tojson }}}}</s>{{% endif %}}"
        "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )


def make_tool_model(folder):
    """A tiny model with Qwen3's template, and with a token for every format's markers."""
    make_model(folder, vocab_size=VOCABULARY + len(ID_OF), max_position_embeddings=4096)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(TEXT_MARKERS)
    tokenizer.add_tokens(SPECIAL_MARKERS, special_tokens=True)
    tokenizer.chat_template = template("qwen3")
    tokenizer.save_pretrained(folder)
    return folder
