"""What a compiled variant assumed: the values of its constants, and of all that it read from Python."""

from __future__ import annotations

import argparse
import enum
import math
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.symbols import symbols_in
from pypto.tracing.control_flow.places import UNBOUND, attributes_of
from pypto.tracing.control_flow.reach import is_atom, is_plain, is_users

_BY_IDENTITY = (types.FunctionType, types.ModuleType, type, torch.nn.Module)
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_MAX_ELEMENTS = 64
_MAX_DEPTH = 16  # of the objects inside a constant. Those below go by identity, which also ends a cycle


def constant_key(value: object, depth: int = 0) -> Hashable:
    """Equal for constants that compile alike. `1`, `1.0` and `True` do not, nor do `0.0` and `-0.0`."""
    kind: Any = type(value)
    if kind in (int, str, bool, types.NoneType) or isinstance(value, enum.Enum):
        return kind, value
    if isinstance(value, float):
        return kind, float.hex(value)
    if isinstance(value, list | tuple | dict):
        return kind, *(constant_key(each, depth) for each in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, SymbolicScalar):
        defaults: dict[object, str] = {symbol: f"{symbol.default or symbol.name}" for symbol in symbols_in(value.expr)}
        return SymbolicScalar.__name__, value.is_concrete(), value.expr.show(lambda var: defaults.get(var, var.name))
    has_no_text = all(getattr(kind, name) is getattr(object, name) for name in ("__repr__", "__str__"))
    if has_no_text or depth == _MAX_DEPTH or isinstance(value, _BY_IDENTITY):
        return Identical(value)
    if isinstance(value, types.MethodType):
        return Identical(value.__func__), Identical(value.__self__)
    if depth and math.prod(getattr(value, "shape", ()) if hasattr(value, "tolist") else ()) > _MAX_ELEMENTS:
        return Identical(value)  # a weight, which has a guard if it is read
    if hasattr(value, "tolist"):  # the text of a large array leaves elements out
        return constant_key((str(kind), value.tolist()))
    if not is_atom(kind) and (attributes := attributes_of(value)) and is_users(kind) | isinstance(value, _RECORDS):
        return kind, constant_key(dict(attributes), depth + 1)  # which its text may leave out
    return str(kind), str(value)


def identical_parts(key: Hashable) -> Iterator[object]:
    """The objects whose state a key says nothing of."""
    if isinstance(key, Identical):
        yield key.value
    elif isinstance(key, tuple):
        for part in key:
            yield from identical_parts(part)


class Identical:
    """Compares by identity, and keeps the object alive so that no other can take its address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Guard(NamedTuple):
    """`read` repeats something that the trace did, and `value` is what that gave."""

    read: Callable[[], object]
    value: object


def is_same(now: object, then: object) -> bool:
    return now is then or (is_plain(now) and is_plain(then) and constant_key(now) == constant_key(then))


class Guards:
    def __init__(self, guards: Iterable[Guard]) -> None:
        guards = list(guards)
        self._reads, self._values = [each.read for each in guards], [each.value for each in guards]

    def __iter__(self) -> Iterator[Guard]:
        return map(Guard, self._reads, self._values)

    def objects(self) -> list[object]:
        """The program's objects that these keep alive."""
        return [value for value in self._values if not is_plain(value) and value is not UNBOUND]

    def replaced_objects(self) -> list[object]:
        """Those that the program has put others in the place of."""
        kept = {id(each) for each in self.objects()}
        return [guard.value for guard in self if id(guard.value) in kept and not Guards([guard]).hold()]

    def hold(self) -> bool:
        """The usual answer runs no Python."""
        try:
            if all(map(operator.is_, map(operator.call, self._reads), self._values)):
                return True
            values = []
            for read, then in zip(self._reads, self._values, strict=True):
                values.append(read())
                if not is_same(values[-1], then):
                    return False
        except Exception:  # tracing again will meet it, at the user's line
            return False
        self._values = values  # equal numbers in new objects
        return True
