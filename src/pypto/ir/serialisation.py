"""Turns a recorded program into JSON values and back, with the names of `saved_names.py`.

`docs/pytorch.md` describes the format. The buffer `x: FP32[n, 4]` becomes these entries:

    {"is": "Var", "name": "n", "least": {"const": 0}, "most": {"const": 140737488355328}}
    {"is": "Sum", "const": 0, "terms": [[{"entry": 0}, 1]]}
    {"is": "Buffer", "name": "x", "dtype": {"DataType": "DT_FP32"}, "shape": [{"entry": 1}, {"const": 4}], ...}
"""

from __future__ import annotations

import enum
import functools
import numbers
import struct
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Op, Var
from pypto.ir.extents import DynamicExtent, Size, size_of
from pypto.ir.saved_names import CHOICES, ENUMS, KINDS

Entry = dict[str, Any]

_SAVED_AS = {cls: (name, parts) for name, (cls, parts) in (KINDS | ENUMS).items()}
_COLLECTIONS: dict[str, type] = {"list": list, "frozenset": frozenset}
_MAX_EXPRESSION = 10_000  # in parts, as it is written out. Entries that mention each other can double that each time
_MAX_ARGUMENTS = 128  # of a `min` or `max`, which compares them in pairs


def encode(program: ir.Program) -> list[Entry]:
    """Returns an entry for each object, after those that it mentions. The last is the program."""
    places: dict[object, int] = {}
    entries: list[Entry] = []
    pending: list[object] = [program]  # a stack of our own, since chains of operands can be as long as the program
    while pending:
        if (value := pending.pop()) in places:
            continue
        kind, names = _SAVED_AS[type(value)]
        fields = {key: _field_of(value, name) for key, name in names.in_ir.items()}
        if missing := [each for each in _mentioned(tuple(fields.values())) if each not in places]:
            pending += [value, *reversed(missing)]
        else:
            places[value] = len(entries)
            entries.append({"is": kind} | {key: _encoded(field, key, places) for key, field in fields.items()})
    return entries


def _field_of(value: object, name: str) -> object:
    if isinstance(value, ir.Placeholder):  # which keeps its number in its name, and its extent in its range
        number = int(value.name.removeprefix("@").removeprefix("lookup"))
        return number if name == "number" else size_of(value.most + 1)
    return getattr(value, name)


def _has_entry(value: object) -> bool:
    is_inline = isinstance(value, enum.Enum) or (isinstance(value, Expr) and value.is_const)
    return type(value) in _SAVED_AS and not is_inline


def _mentioned(value: object) -> Iterator[object]:
    if isinstance(value, tuple | list | frozenset):
        for each in value:
            yield from _mentioned(each)
    elif _has_entry(value):
        yield value


def _encoded(value: object, key: str, places: dict[object, int]) -> object:
    if _has_entry(value):
        return {"entry": places[value]}
    match value:
        case tuple():
            return [_encoded(each, key, places) for each in value]
        case list() | frozenset():
            return {type(value).__name__: [_encoded(each, key, places) for each in value]}
        case Expr():
            return {"const": value.const}
        case enum.Enum():
            tag, members = _SAVED_AS[type(value)]
            return {tag: members.in_file[value.name]}
        case str() if key in CHOICES:
            return CHOICES[key].in_file[value]
        case str() | bool() | None:
            return value
        case numbers.Integral():
            return int(value)
    return {"float": struct.pack(">d", value).hex()}  # JSON has no infinity, and would lose the bits of a NaN


def decode(entries: list[Entry]) -> ir.Program:
    """Builds the program, and checks the type of each field. `validation.py` checks how the parts fit together."""
    objects: list[Any] = []
    for entry in entries:
        cls, names = KINDS[entry["is"]]
        build, fields = _SCALAR_BUILDERS.get(cls, cls), {}
        for key in (key for key in entry if key != "is"):
            name = names.in_ir[key]
            fields[name] = _decoded(entry[key], key, objects)
            if not _is_of(fields[name], _parameter_types(build)[name]):
                raise TypeError(f"`{key}` of a {entry['is']} has the wrong type")
        objects.append(build(**fields))
    if not isinstance(objects[-1], ir.Program):
        raise ValueError("the last entry is no program")
    return objects[-1]


def _decoded(value: Any, key: str, objects: list[Any]) -> object:
    if isinstance(value, list):
        return tuple(_decoded(each, key, objects) for each in value)
    if isinstance(value, str) and key in CHOICES:
        return CHOICES[key].in_ir[value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag:
        case "entry" if type(content) is int and 0 <= content < len(objects):
            return objects[content]
        case "const" if _is_of(content, int):
            return Expr(content)
        case "entry" | "const":
            raise ValueError(f"there is no {tag} {content!r:.40}")
        case "float":
            return struct.unpack(">d", bytes.fromhex(content))[0]
        case "list" | "frozenset":
            return _COLLECTIONS[tag](_decoded(content, key, objects))
    cls, members = ENUMS[tag]
    return cls[members.in_ir[content]]


_parameter_types = functools.cache(typing.get_type_hints)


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


def _sum(const: int, terms: tuple[tuple[Var | Expr, int], ...]) -> Expr:
    def total(parts: list[Expr]) -> Expr:  # by halves, since one at a time would be quadratic
        return parts[0] if len(parts) == 1 else total(parts[::2]) + total(parts[1::2])

    _require_small([x for x, _ in terms], _MAX_EXPRESSION)
    return total([*((x.expr if isinstance(x, Var) else x) * weight for x, weight in terms), Expr(const)])


def _operation(kind: ex.OpKind, args: tuple[Expr, ...]) -> Expr:
    """Returns an expression rather than an `Op`, since building one may simplify it."""
    _require_small(args, _MAX_ARGUMENTS)
    return ex.build(kind, *args)


def _extent(expr: Expr) -> Size:
    return size_of(expr)


def _variable(name: str, least: Expr, most: Expr) -> Var:
    return Var(name, least, most)


def _lookup(number: int) -> Var:
    return ir.lookup(number)  # by position: its cache would give another variable for a keyword


def _require_small(parts: Sequence[Expr | Var], most: int) -> None:
    if len(parts) > most or sum(part.size for part in parts) > _MAX_EXPRESSION:
        raise ValueError("an expression is too large")


# Scalars are built as tracing builds them, so that they are interned and simplified, and their ranges are true.
_SCALAR_BUILDERS: dict[type, Callable[..., object]] = {
    Expr: _sum,
    Op: _operation,
    DynamicExtent: _extent,
    Var: _variable,
    ir.Placeholder: ir.axis,
    ir.Lookup: _lookup,
}
