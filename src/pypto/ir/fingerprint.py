"""The disk cache's key for a program. It is built from every dataclass field, so a new field cannot be forgotten."""

from __future__ import annotations

import dataclasses
from typing import Any

from pypto.ir.expr import Expr, Op, Var
from pypto.ir.extents import DynamicExtent
from pypto.ir.location import Location
from pypto.ir.nodes import Program


def fingerprint(program: Program, is_named: bool = True) -> str:
    """Returns a text that is equal for equal programs. Unless `is_named`, their names and labels may differ."""
    ignored = () if is_named else ("name", "label")
    numbers: dict[object, int] = {}
    definitions: list[str] = []

    def text(value: Any) -> str:
        if isinstance(value, Location):  # no code depends on where a line stands
            return ""
        if isinstance(value, tuple | list | frozenset):
            return f"({','.join(sorted(map(text, value)) if isinstance(value, frozenset) else map(text, value))})"
        value = value.expr if isinstance(value, DynamicExtent) else value
        if not isinstance(value, Expr | Op | Var) and not dataclasses.is_dataclass(value):
            return repr(value)
        if value not in numbers:
            definitions.append(f"{type(value).__name__}{text(_fields(value, ignored))}")
            numbers[value] = len(definitions)
        return f"#{numbers[value]}"

    text(program)
    return "\n".join(definitions)


def _fields(value: Any, ignored: tuple[str, ...]) -> list[object]:
    if isinstance(value, Expr):
        return [value.const, value.terms]
    if isinstance(value, Op):
        return [value.kind, value.args]
    names = ("name", "least", "most") if isinstance(value, Var) else (x.name for x in dataclasses.fields(value))
    return [getattr(value, name) for name in names if name not in ignored]
