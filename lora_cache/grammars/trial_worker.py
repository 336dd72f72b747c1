"""The script of the process in which each grammar is tried before the server compiles it.

llguidance's own limits leave gaps: a long chain of references overflows its stack, which ends the process, and a few
overlapping patterns keep it busy for seconds. The trial has a vocabulary of single bytes, so it needs no model.
"""

import contextlib
import json
import re
import resource

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from lora_cache.models.sandbox_worker import serve

_STACK_BYTES = 1 << 20  # Every thread of the server has at least twice this.
_BYTES = LLTokenizer("byte")
# These options of a rule need the server's help, or would keep drafts from being taken back.
_RULE_OPTIONS = re.compile(r"""(?m)^\s*[?!]?[\w-]+\s*\[(?:[^\]"]|"[^"]*")*?\b(temperature|max_tokens|stop)\s*=""")


def _answer(source: str) -> dict[str, str]:
    """Returns the grammar with its GBNF turned into Lark, if it compiles."""
    whole = json.loads(source)
    for part in whole["grammars"][1:]:
        if "lark_grammar" in part:
            try:
                part["lark_grammar"] = any_to_lark(part["lark_grammar"])
            except Exception as error:  # The converter raises every kind of error, even a bare Exception.
                return {"error": f"it is not GBNF ({str(error)[:500]}), nor Lark, which needs a rule named start"}
            if found := _RULE_OPTIONS.search(part["lark_grammar"]):
                return {"error": f"a rule has the option {found[1]}, which is not supported"}
    grammar = json.dumps(whole)
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    return {"error": problem} if problem else {"text": grammar}


if __name__ == "__main__":
    with contextlib.suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    serve(_answer)
