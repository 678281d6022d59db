"""A recorded program as JSON values, and back. It is stored in users' files: `docs/pytorch.md` has the format.

The names of the classes and fields below are part of that format. A new field needs a default that keeps the old
meaning; any other change needs a new version, and a reader for the old.
"""

from __future__ import annotations

import dataclasses
import enum
import numbers
import struct
from collections.abc import Iterator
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
    """Only ever calls the constructors of the IR. Entries that make no sense raise whatever those do."""
    objects: list[Any] = []
    for entry in entries:
        objects.append(_built(entry["is"], {name: _decoded(x, objects) for name, x in entry.items() if name != "is"}))
    if not isinstance(objects[-1], ir.Program):
        raise ValueError("the last entry is no program")
    return objects[-1]


def _built(kind: str, fields: dict[str, Any]) -> object:
    match kind:
        case "Sum":
            terms = ((x.expr if isinstance(x, Var) else x) * weight for x, weight in fields["terms"])
            return sum(terms, Expr(fields["const"]))
        case "Op":  # which may simplify, and so comes back as an expression
            return ex.build(fields["kind"], *fields["args"])
        case "Lookup":
            return ir.lookup(fields["number"])
        case "Axis":
            return ir.axis(fields["number"], fields["extent"])
        case "Var":
            return Var(fields["name"], fields["least"], fields["most"])
    return CLASSES[kind](**fields)


def _decoded(value: Any, objects: list[Any]) -> object:
    if isinstance(value, list):
        return tuple(_decoded(each, objects) for each in value)
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "entry":
            return objects[content]
        case "const":
            return Expr(int(content))
        case "float":
            return struct.unpack(">d", bytes.fromhex(content))[0]
    return _ENUMS[tag][content] if tag in _ENUMS else _COLLECTIONS[tag](_decoded(content, objects))
