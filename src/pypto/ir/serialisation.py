"""A recorded program as JSON values, and back. It is stored in users' files: `docs/pytorch.md` has the format.

The names of the classes and fields below are part of that format. A new field needs a default that keeps the old
meaning; any other change needs a new version, and a reader for the old.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import numbers
import struct
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pypto.ir import exchanges
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Atom, Expr, Op, Var
from pypto.ir.opcodes import Rounding

Entry = dict[str, Any]

CLASSES: dict[str, type] = {
    name: each
    for module in (ir, exchanges)
    for name, each in vars(module).items()
    if isinstance(each, type) and dataclasses.is_dataclass(each) and each.__module__ == module.__name__
}
_ENUMS: dict[str, type[enum.Enum]] = {"DataType": DataType, "Rounding": Rounding}
_COLLECTIONS: dict[str, type] = {"list": list, "frozenset": frozenset}
_SCALARS: dict[str, dict[str, Any]] = {
    "Sum": {"const": int, "terms": tuple[tuple[Var | Expr, int], ...]},
    "Op": {"kind": ex.OpKind, "args": ir.Index},
    "Lookup": {"number": int},
    "Axis": {"number": int, "extent": int},
    "Var": {"name": str, "least": Expr, "most": Expr},
}
_MAX_EXPRESSION = 10_000  # in parts, as it is written out. Entries that mention each other can double that each time
_MAX_ARGUMENTS = 128  # of a `min` or `max`, which compares them in pairs


def encode(program: ir.Program) -> list[Entry]:
    """An entry for each object, after those that it mentions. The last is the program. Source lines are left out."""
    places: dict[object, int] = {}
    entries: list[Entry] = []
    pending: list[object] = [program]  # a stack of our own, since chains of operands can be as long as the program
    while pending:
        if (value := pending.pop()) in places:
            continue
        kind, fields = _described(value)
        if missing := [each for each in _mentioned(tuple(fields.values())) if each not in places]:
            pending += [value, *reversed(missing)]
        else:
            places[value] = len(entries)
            entries.append({"is": kind} | {name: _encoded(field, places) for name, field in fields.items()})
    return entries


def _described(value: Any) -> tuple[str, dict[str, object]]:
    match value:
        case Expr():
            return "Sum", {"const": value.const, "terms": value.terms}
        case Op():
            return "Op", {"kind": value.kind, "args": value.args}
        case ir.Lookup():
            return "Lookup", {"number": int(value.name.removeprefix("@lookup"))}
        case ir.Placeholder():
            return "Axis", {"number": int(value.name.removeprefix("@")), "extent": value.most.const + 1}
        case Var():
            return "Var", {"name": value.name, "least": value.least, "most": value.most}
    names = (field.name for field in dataclasses.fields(value) if field.name != "loc")
    return type(value).__name__, {name: getattr(value, name) for name in names}


def _has_entry(value: object) -> bool:
    return isinstance(value, Atom) or dataclasses.is_dataclass(value) or (isinstance(value, Expr) and bool(value.terms))


def _mentioned(value: object) -> Iterator[object]:
    if isinstance(value, tuple | list | frozenset):
        for each in value:
            yield from _mentioned(each)
    elif _has_entry(value):
        yield value


def _encoded(value: object, places: dict[object, int]) -> object:
    if _has_entry(value):
        return {"entry": places[value]}
    match value:
        case tuple():
            return [_encoded(each, places) for each in value]
        case list() | frozenset():
            return {type(value).__name__: [_encoded(each, places) for each in value]}
        case Expr():
            return {"const": value.const}
        case enum.Enum():
            return {type(value).__name__: value.name}
        case str() | bool() | None:
            return value
        case numbers.Integral():
            return int(value)
    return {"float": struct.pack(">d", value).hex()}  # JSON has no infinity, and would lose the bits of a NaN


def decode(entries: list[Entry]) -> ir.Program:
    """Builds the program, with each field of its declared type. `ir/validation.py` checks how the parts fit."""
    objects: list[Any] = []
    for entry in entries:
        kind, fields = entry["is"], {name: _decoded(x, objects) for name, x in entry.items() if name != "is"}
        for name, value in fields.items():
            if not _is_of(value, _field_types(kind)[name]):
                raise TypeError(f"`{name}` of a {kind} has the wrong type")
        objects.append(_built(kind, fields))
    if not isinstance(objects[-1], ir.Program):
        raise ValueError("the last entry is no program")
    return objects[-1]


@functools.cache
def _field_types(kind: str) -> dict[str, Any]:
    if kind in _SCALARS:
        return _SCALARS[kind]
    if any(CLASSES[kind] in each.__bases__ for each in CLASSES.values()):
        raise ValueError(f"{kind} is only a base of other nodes")
    return typing.get_type_hints(CLASSES[kind])


def _is_of(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_is_of(value, each) for each in parts)
    if origin is typing.Literal:
        return value in parts
    if origin is tuple and parts[-1] is not ...:
        return type(value) is tuple and len(value) == len(parts) and all(map(_is_of, value, parts))
    if origin:
        return type(value) is origin and all(_is_of(each, parts[0]) for each in value)
    if hint is int:
        return isinstance(value, int) and ex.LOWEST <= value <= ex.HIGHEST
    return isinstance(value, int | float if hint is float else hint)


def _built(kind: str, fields: dict[str, Any]) -> object:
    match kind:
        case "Sum":
            _require_small([x for x, _ in fields["terms"]], _MAX_EXPRESSION)
            terms = [(x.expr if isinstance(x, Var) else x) * weight for x, weight in fields["terms"]]
            return _sum([*terms, Expr(fields["const"])])
        case "Op":  # which may simplify, and so comes back as an expression
            _require_small(fields["args"], _MAX_ARGUMENTS)
            return ex.build(fields["kind"], *fields["args"])
        case "Lookup":
            return ir.lookup(fields["number"])
        case "Axis":
            return ir.axis(fields["number"], fields["extent"])
        case "Var":
            return Var(fields["name"], fields["least"], fields["most"])
    return CLASSES[kind](**fields)


def _require_small(parts: Sequence[Expr | Var], most: int) -> None:
    if len(parts) > most or sum(part.size for part in parts) > _MAX_EXPRESSION:
        raise ValueError("an expression is too large")


def _sum(terms: list[Expr]) -> Expr:
    """Adds by halves, since one at a time would be quadratic."""
    return terms[0] if len(terms) == 1 else _sum(terms[::2]) + _sum(terms[1::2])


def _decoded(value: Any, objects: list[Any]) -> object:
    if isinstance(value, list):
        return tuple(_decoded(each, objects) for each in value)
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "entry" if type(content) is int and 0 <= content < len(objects):
            return objects[content]
        case "const" if _is_of(content, int):
            return Expr(content)
        case "float":
            return struct.unpack(">d", bytes.fromhex(content))[0]
        case "entry" | "const":
            raise ValueError(f"there is no {tag} {content!r:.40}")
    return _ENUMS[tag][content] if tag in _ENUMS else _COLLECTIONS[tag](_decoded(content, objects))
