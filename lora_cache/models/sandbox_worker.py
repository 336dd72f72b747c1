"""The process in which adapters' chat templates run. It is started as a script, and imports nothing of lora_cache.

It reads one JSON request from each line of its input, and answers each with one line. The operating system ends it
when a request has used up its processor time.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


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


def main(cpu_seconds: float, memory_bytes: int) -> None:
    limits = {
        resource.RLIMIT_AS: memory_bytes,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: 0,
        resource.RLIMIT_NPROC: 0,
    }
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # A lower limit is in force already, or macOS has no such limit.
            resource.setrlimit(kind, (limit, limit))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(_answer(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
