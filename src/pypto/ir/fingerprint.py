"""The disk cache's key for a program. It is built from every dataclass field, so a new field cannot be forgotten."""

from __future__ import annotations

import dataclasses
from typing import Any

from pypto.ir.expr import Expr, Op, Var
from pypto.ir.location import Location
from pypto.ir.nodes import Program


def fingerprint(program: Program) -> str:
    numbers: dict[object, int] = {}
    definitions: list[str] = []

    def text(value: Any) -> str:
        if isinstance(value, Location):  # no code depends on where a line stands
            return ""
        if isinstance(value, tuple | list | frozenset):
            return f"({','.join(sorted(map(text, value)) if isinstance(value, frozenset) else map(text, value))})"
        if not isinstance(value, Expr | Op | Var) and not dataclasses.is_dataclass(value):
            return repr(value)
        if value not in numbers:
            definitions.append(f"{type(value).__name__}{text(_fields(value))}")
            numbers[value] = len(definitions)
        return f"#{numbers[value]}"

    text(program)
    return "\n".join(definitions)


def _fields(value: Any) -> list[object]:
    if isinstance(value, Expr):
        return [value.const, value.terms]
    if isinstance(value, Op | Var):
        return [value.kind, value.args] if isinstance(value, Op) else [value.name, value.least, value.most]
    return [getattr(value, field.name) for field in dataclasses.fields(value)]
