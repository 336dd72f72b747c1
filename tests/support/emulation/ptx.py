"""Parses the PTX that Triton emits, and finds the function that executes each instruction."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from tests.support.emulation.gpus import Fault

_handlers = []


def instruction(pattern):
    """Registers a handler for the opcodes that match in full. It gets the programs, operands and named groups."""

    def register(handler):
        _handlers.append((re.compile(pattern), handler))
        return handler

    return register


@cache
def _handler_for(opcode):
    for pattern, handler in _handlers:
        if match := pattern.fullmatch(opcode):
            return partial(handler, **match.groupdict())
    raise Fault(f"unknown instruction {opcode}: add it to tests/support/emulation/instructions.py")


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    guard: str | None  # a predicate, which "!" negates
    execute: Callable
    operands: list  # each is a name or a literal, a list of those, or an Address
    text: str  # with the line of Python that it came from


class Parameter(NamedTuple):
    name: str
    bits: int
    is_pointer: bool


class Kernel:
    """Every instruction is decoded here, so an unknown one is an error even if no test reaches it."""

    def __init__(self, ptx):
        header, body = ptx[ptx.index(".entry") :].partition(".section")[0].split("\n{", 1)
        self.name = re.match(r"\.entry (\w+)", header)[1]
        self.threads = int(re.search(r"\.reqntid (\d+)", header)[1])
        self.parameters = [
            Parameter(name, int(bits), ".ptr" in attributes)
            for bits, attributes, name in re.findall(r"\.param \.\w(\d+)(.*) (\w+)", header)
        ]
        self.instructions, self.labels, self.register_bits = [], {}, {}
        source = ""
        for line in body.splitlines():
            code, _, comment = map(str.strip, line.partition("//"))
            if code.startswith(".loc"):
                source = comment
            elif code.endswith(":"):
                self.labels[code[:-1]] = len(self.instructions)
            elif not code.startswith(".file"):
                for statement in code.split(";"):
                    self._add(statement.lstrip("{} \t"), source)

    def begins_with_a_wait(self):
        """Whether every thread waits for earlier kernels before it can touch global memory."""
        found = (re.search(r"griddepcontrol\.wait|\.global|\bbra\b|\bret\b", each.text) for each in self.instructions)
        return next(filter(None, found))[0] == "griddepcontrol.wait"

    def _add(self, statement, source):
        if declared := re.fullmatch(r"\.reg\s+\.(?:pred|[a-z]+(\d+))\s+(.*)", statement):
            for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", declared[2]):
                names = [f"{name}{index}" for index in range(int(count))] if count else [name]
                self.register_bits |= dict.fromkeys(names, int(declared[1] or 8))
        elif statement and not statement.startswith(".pragma"):
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement).groups()
            operands = [_operand(text) for text in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)]
            text = f"`{' '.join(statement.split())}` ({source})"
            self.instructions.append(Instruction(guard, _handler_for(opcode), operands, text))


def _operand(text):
    if text[0] == "{":
        return text[1:-1].replace(",", " ").split()
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return Address(base, int(offset or "0", 0))
    return text
