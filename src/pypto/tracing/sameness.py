"""When two Python values are the same to a kernel. Variants, guards and merges all go by this one rule.

- Immutable values are the same if their types and their bits are. So `1`, `1.0` and `True` differ, as do `0.0` and
  `-0.0`, and a NaN is the same as a NaN.
- An object that is compared *by contents* is the same as another of its type whose parts are the same.
- Any other object is the same only as itself.

`is_same` compares two values that are both at hand. `constant_key` takes a snapshot, to compare with later values.
"""

from __future__ import annotations

import argparse
import enum
import functools
import math
import operator
import pickle
import types
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.symbols import symbols_in
from pypto.language.tensor.sizes import Sizes
from pypto.tracing.introspection import attributes_of, closure_of, contents_of, has_fields, is_atom, is_plain, is_users

_MAX_DEPTH = 16  # of nested objects. Those below go by identity, which also ends a cycle
_MAX_ELEMENTS = 64  # of an array inside an object. A larger one is a weight, which gets a guard if it is read
_EXACT = (int, str, bytes, bool, types.NoneType)
_COMPOUNDS = (list, Sizes, dict, types.FunctionType, functools.partial)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Identical:
    """A key that compares by identity. It keeps its object alive, so that no other can take the address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _leaf_key(value: Any) -> Hashable:
    """Returns the key of a value that is not compared by contents."""
    kind: Any = type(value)
    if isinstance(value, frozenset):
        return kind, frozenset(map(_leaf_key, value))
    if isinstance(value, float):
        return kind, float(value).hex()
    if kind in _EXACT or isinstance(value, enum.Enum | Identical | types.BuiltinMethodType):
        return kind, value
    return (kind, str(value)) if is_plain(value) else Identical(value)


def _parts(value: Any) -> list[Any]:
    """Returns the parts by which a value is compared by contents."""
    if isinstance(value, list | tuple | dict):
        return contents_of(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, Identical(value.__self__)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        definition = Identical(value.__code__), Identical(value.__globals__)
        return [*definition, value.__defaults__, value.__kwdefaults__, closure_of(value)]
    return contents_of(attributes_of(value))


def is_same(a: Any, b: Any, by_contents: bool = False, depth: int = 0) -> bool:
    """Whether a kernel could not tell `a` from `b`.

    Tuples and bound methods are always compared by contents. With `by_contents`, so are lists, dictionaries, records
    and functions, of which each arm of a branch makes its own.
    """
    if a is b or type(a) is not type(b) or depth > _MAX_DEPTH:
        return a is b
    if isinstance(a, tuple | types.MethodType) or (by_contents and (type(a) in _COMPOUNDS or has_fields(a))):
        first, second = _parts(a), _parts(b)
        pairs = zip(first, second, strict=True)
        return len(first) == len(second) and all(is_same(x, y, by_contents, depth + 1) for x, y in pairs)
    return _leaf_key(a) == _leaf_key(b)


def are_identical(first: Collection[object], second: Collection[object]) -> bool:
    """Whether two collections hold the very same objects, in one order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def constant_key(value: Any, depth: int = 0) -> Hashable:
    """Returns a key that is equal for constants that compile alike.

    Containers, NumPy arrays and objects that have a text are compared by contents. Code, and torch's modules and
    tensors, are not, nor is an object that holds a tensor.
    """
    kind: Any = type(value)
    if kind in _EXACT:
        return kind, value
    if isinstance(value, (list, tuple)):
        return kind, *[constant_key(item, depth) for item in value]
    if isinstance(value, (float, enum.Enum)):
        return _leaf_key(value)
    if isinstance(value, (dict, types.MethodType)):
        return kind, constant_key(_parts(value), depth)
    if kind is Identical:
        return value  # type: ignore[no-any-return]
    if isinstance(value, SymbolicScalar):
        defaults: dict[object, str] = {symbol: f"{symbol.default or symbol.name}" for symbol in symbols_in(value.expr)}
        return kind, value.is_concrete(), value.expr.show(lambda var: defaults.get(var, var.name))
    is_code = isinstance(value, types.FunctionType | types.ModuleType | type | torch.nn.Module | torch.Tensor)
    has_no_text = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
    if is_code or has_no_text or depth == _MAX_DEPTH:
        return Identical(value)
    if hasattr(value, "tolist"):  # an array, whose text may leave elements out
        is_weight = depth and math.prod(getattr(value, "shape", ())) > _MAX_ELEMENTS
        return Identical(value) if is_weight else (kind, constant_key(value.tolist()))
    if not is_atom(kind) and (is_users(kind) or isinstance(value, _NAMESPACES)) and (parts := _parts(value)):
        key = kind, constant_key(parts, depth + 1)  # which its text may leave out
        return Identical(value) if any(isinstance(each, torch.Tensor) for each in identical_parts(key)) else key
    return kind, str(value)


def elements_key(array: Any) -> bytes:
    """Returns a key for the elements of a torch tensor or a NumPy array. It is quick enough for every call."""
    if isinstance(array, np.ndarray):
        return pickle.dumps((array.shape, array.dtype, array.tobytes()))
    return pickle.dumps(array.tolist())


def identical_parts(key: Hashable) -> Iterator[object]:
    """Yields the objects that a key compares by identity, and whose state it therefore says nothing of."""
    if isinstance(key, Identical):
        yield key.value
    elif isinstance(key, tuple):
        for part in key:
            yield from identical_parts(part)
