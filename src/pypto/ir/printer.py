"""The IR as text. Names are numbered in order of appearance, so equal programs print alike."""

from __future__ import annotations

import enum
import re
from collections import Counter
from collections.abc import Callable, Iterator

from pypto.ir.dtype import DataType
from pypto.ir.exchanges import Symmetric
from pypto.ir.expr import Expr, Op, Var
from pypto.ir.extents import DynamicExtent
from pypto.ir.nodes import Block, Buffer, If, Loop, Node, Placeholder, Program, Ref, Register, Tile
from pypto.ir.traverse import defined_variable

MAX_REPEATED = 200  # characters. A longer part of a statement is named where it first stands, and then goes by that


def print_program(program: Program, locations: bool = False) -> str:
    return Printer(locations).program(program)


def identifier(text: str) -> str:
    """The user's text, made safe to stand as a name."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text)[:40]


class Printer:
    def __init__(self, locations: bool = False) -> None:
        self._locations = locations
        self._names: dict[object, str] = {}
        self._uses: Counter[str] = Counter()
        self._parts: dict[object, str] = {}  # of the present statement

    def name(self, thing: object, hint: str) -> str:
        if thing not in self._names:
            count = self._uses[hint]
            self._uses[hint] += 1
            self._names[thing] = f"%{count}" if hint == "%" else f"{hint}.{count}" if count else hint
        return self._names[thing]

    def variable(self, var: Var) -> str:
        return var.name if isinstance(var, Placeholder) else self.name(var, f"${identifier(var.name)}")

    def shared(self, part: object, spell: Callable[[], str]) -> str:
        """Returns a subexpression's text, or its label if it is long and printed already. That keeps output linear."""
        if part in self._parts:
            return self._parts[part]
        if len(text := spell()) <= MAX_REPEATED:
            return text
        self._parts[part] = f"#{len(self._parts)}"
        return f"({self._parts[part]} := {text})"

    def show(self, value: object) -> str:
        match value:
            case Tile():
                return self.name(value, "%")
            case Expr():
                return value.show(self.variable, self.show)
            case DynamicExtent():
                return self.show(value.expr)
            case Op():
                return self.shared(value, lambda: value.show(self.show))
            case Var():
                return self.variable(value)
            case Register():
                return self.name(value, f"!{identifier(value.name)}")
            case Buffer():
                strides = f" by {self.show(value.strides)}" if value.strides else ""
                declaration = "" if value in self._names else f": {value.dtype.label}{self.show(value.shape)}{strides}"
                return self.name(value, f"&{identifier(value.name)}") + declaration
            case Symmetric():
                layout = value.dtype, value.shape, value.group, value.size, value.banks
                declaration = "" if value in self._names else f": {self.show(layout)}"
                return self.name(value, f"^{identifier(value.name)}") + declaration
            case Ref():
                seen_as = "" if value == value.buffer.ref else f" as {value.dtype.label}{self.show(value.shape)}"
                return self.show(value.buffer) + seen_as
            case DataType():
                return value.label
            case enum.Enum():
                return str(value.value)
            case tuple():
                return f"[{', '.join(repr(x) if isinstance(x, str) else self.show(x) for x in value)}]"
        return str(value)

    def program(self, program: Program) -> str:
        header = f"kernel {identifier(program.name)}({', '.join(map(self.show, program.parameters))}):"
        return "\n".join([header, *self.block(program.body, "  ")]) + "\n"

    def block(self, block: Block, indent: str) -> Iterator[str]:
        return (line for node in block for line in self.node(node, indent))

    def node(self, node: Node, indent: str) -> Iterator[str]:
        source, self._parts = f"  # {node.loc}" if self._locations else "", {}
        match node:
            case Loop():
                until = f" until {self.show(node.until)}" if node.until else ""
                yield f"{indent}for {self.show(node.var)} in range({self.show(node.trips)}){until}:{source}"
                yield from self.block(node.body, indent + "  ")
            case If():
                yield f"{indent}if {self.show(node.condition)}:{source}"
                yield from self.block(node.then, indent + "  ")
                if node.otherwise:
                    yield f"{indent}else:"
                    yield from self.block(node.otherwise, indent + "  ")
            case _:
                yield indent + self.statement(node) + source

    def statement(self, node: Node) -> str:
        fields = {name: value for name, value in vars(node).items() if name not in ("loc", "var")}
        target = f"{self.show(var)} = " if (var := defined_variable(node)) else ""
        if isinstance(node, Tile):
            valid = "" if node.is_full else f" valid {self.show(node.valid)}"
            target = f"{self.show(node)}: {node.dtype.label}{self.show(node.shape)}{valid} = "
            del fields["dtype"], fields["shape"], fields["valid"]
        if fields.get("ties") == "shared":  # the usual
            del fields["ties"]
        arguments = (
            name if value is True else repr(value) if name == "group" else self.show(value)
            for name, value in fields.items()
            if value is not False and value is not None and value != ()
        )
        return f"{target}{type(node).__name__.lower()} {', '.join(arguments)}"
