"""The script of the process in which adapters' chat templates run."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lora_cache.models.sandbox_worker import serve


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for a trainer and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@functools.lru_cache(64)
def _compile(template: str) -> Template:
    """Compiles a template with the options and the helpers that transformers gives it."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return jinja.from_string(template)


def _answer(template: str, variables: dict[str, Any] | None, max_bytes: int) -> dict[str, str]:
    try:
        compiled = _compile(template)
        text = "" if variables is None else compiled.render(variables)
        if len(text.encode()) > max_bytes:
            return {"error": f"it wrote more than {max_bytes:,} bytes"}
    except MemoryError:
        _compile.cache_clear()
        return {"error": "it needs more memory than a template may have"}
    except Exception as error:  # A template can cause any exception.
        return {"error": str(error)[:1000] or type(error).__name__}
    return {"text": text}


if __name__ == "__main__":
    serve(_answer)
