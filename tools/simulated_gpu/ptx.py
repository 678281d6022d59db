"""Parses the PTX that Triton emits."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

# A name or a literal; an address, such as `%rd1+16`; or a list of names.
Operand = str | tuple[str, ...]

_TYPE = re.compile(r"pred|[busf](8|16|32|64)|[bt]f(16|32)|(bf|[fsu])16x2|e\dm\d.*")
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*\{(.*?)\n\s*// -- End", re.S)
_TABLE = re.compile(r"\.(?:global|const) \.align \d+ \.b8 ([\w$]+)\[(\d+)\](?: = \{([^}]*)\})?")
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|\.loc\s+(\d+) (\d+).*|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"[{(]([^})]*)[})]|\[([^\]]*)\]|([^,\s]+)")


class UnsupportedError(Exception):
    """The simulator lacks an instruction, or this form of it."""


@dataclass
class Instruction:
    """`@guard opcode.modifiers operands`. `types` are those of the modifiers that name one."""

    guard: str | None
    opcode: str
    modifiers: list[str]
    types: list[str]
    operands: list[Operand]
    line: int  # of the Triton source

    def __str__(self) -> str:
        return ".".join([self.opcode, *self.modifiers])

    def require_only(self, known: set[str]) -> None:
        """Refuses a modifier that would otherwise be ignored."""
        if not known.issuperset(each for each in self.modifiers if each not in self.types):
            raise UnsupportedError


@dataclass
class Function:
    name: str
    parameters: dict[str, int]  # the bytes of each
    results: list[str]
    code: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    local_arrays: dict[str, int] = field(default_factory=dict)  # the bytes that each thread has


class Module:
    """A kernel's `entry`, the `functions` that it calls, and its constant `tables`."""

    def __init__(self, text: str) -> None:
        self.tables = {
            name: bytes(map(int, values.split(",") if values else ())).ljust(int(size), b"\0")
            for name, size, values in _TABLE.findall(text)
        }
        self.functions: dict[str, Function] = {}
        for kind, results, name, parameters, body in _FUNCTION.findall(re.sub(r"//(?! -- End).*", "", text)):
            self.functions[name] = function = Function(name, _sizes(parameters), list(_sizes(results)))
            _parse_body(function, body)
            if kind == "entry":
                self.entry = function


def _sizes(declarations: str) -> dict[str, int]:
    found = re.findall(r"\.[busf](\d+) (?:\.\w+ |\d+ )*([\w$]+)(?:\[(\d+)\])?", declarations)
    return {name: int(bits) // 8 * int(count or 1) for bits, name, count in found}


def _parse_body(function: Function, body: str) -> None:
    line = 0
    for label, file, number, statement in _STATEMENT.findall(body.rstrip().removesuffix("}")):
        if label:
            function.labels[label] = len(function.code)
        elif file:
            line = int(number) if file == "1" else line
        elif statement.startswith(".local"):
            function.local_arrays |= _sizes(statement.replace("\t", ""))
        elif not statement.startswith("."):
            guard, name, rest = _INSTRUCTION.fullmatch(statement).groups()
            opcode, *modifiers = name.split(".")
            operands = [
                plain or address.replace(" ", "") or tuple(listed.replace(",", " ").split())
                for listed, address, plain in _OPERAND.findall(rest)
            ]
            types = [each for each in modifiers if _TYPE.fullmatch(each)]
            function.code.append(Instruction(guard, opcode, modifiers, types, operands, line))
