"""Places, where Python keeps a value that a statement may replace, and the containers that such values nest in."""

from __future__ import annotations

import threading
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pypto.language.tensor.sizes import Sizes
from pypto.tracing.introspection import UNBOUND, attributes_of, class_member

RESULT = "_pypto_result"  # the name in which a rewritten function keeps what it will return

Mention = Callable[[], object]  # `lambda: (a, b)`. It is never called: its closure gives us the cells of `a` and `b`


class Place(Protocol):
    @property
    def owner(self) -> object: ...
    def get(self) -> Any: ...
    def set(self, value: Any) -> None: ...


class Name(NamedTuple):
    cell: types.CellType

    @property
    def owner(self) -> object:
        return self.cell

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: Any) -> None:
        self.cell.cell_contents = value
        if value is UNBOUND:
            del self.cell.cell_contents


class Item(NamedTuple):
    owner: Any  # a list or a dictionary
    key: Any

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            table = self.owner
            counts = isinstance(table, Counter) or (isinstance(table, defaultdict) and table.default_factory is int)
            return dict.get(table, self.key, 0 if counts else UNBOUND)
        return self.owner[self.key] if 0 <= self.key < len(self.owner) else UNBOUND

    def set(self, value: Any) -> None:
        if value is not UNBOUND:
            self.owner[self.key] = value
        elif self.key in self.owner:
            del self.owner[self.key]


class Attribute(NamedTuple):
    """An attribute, to which its class may give a first value. No `__getattr__` or `__setattr__` is called."""

    owner: object
    name: str

    def get(self) -> Any:
        default = class_member(type(self.owner), self.name)
        return attributes_of(self.owner).get(self.name, UNBOUND if hasattr(type(default), "__get__") else default)

    def set(self, value: Any) -> None:
        base: Any = next(each for each in (type, threading.local, object) if isinstance(self.owner, each))
        if value is not UNBOUND:
            base.__setattr__(self.owner, self.name, value)
        elif self.name in attributes_of(self.owner):
            base.__delattr__(self.owner, self.name)


class Places(dict[str, Place]):
    """Places, each under the text that the program would write for it."""

    @classmethod
    def named_in(cls, mention: Mention) -> Places:
        return cls(zip(mention.__code__.co_freevars, map(Name, mention.__closure__ or ()), strict=True))

    def read(self) -> dict[str, Any]:
        return {text: place.get() for text, place in self.items()}

    def bind(self, values: Mapping[str, Any]) -> None:
        for text, value in values.items():
            self[text].set(value)


def is_absent(value: object) -> bool:
    return value is UNBOUND or value is None


def copy_record(record: object, changes: Mapping[str, Any]) -> Any:
    """Returns a copy with some attributes changed. No code of the user's runs."""
    copy = types.SimpleNamespace() if type(record) is types.SimpleNamespace else object.__new__(type(record))
    for name, value in {**attributes_of(record), **changes}.items():
        Attribute(copy, name).set(value)
    return copy


def structure(value: Any) -> tuple[object, ...] | None:
    """Returns a key that is equal for containers whose items correspond, or None for a leaf: anything else."""
    kind = list if type(value) is Sizes else type(value)
    if kind is dict:
        return kind, *value
    is_sequence = kind in (list, tuple) or (isinstance(value, list | tuple) and hasattr(kind, "_make"))
    return (kind, len(value)) if is_sequence else None


def items(container: Any) -> Sequence[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def rebuild(like: Any, new: Sequence[Any]) -> Any:
    if isinstance(like, dict):
        return dict(zip(like, new, strict=True))
    return getattr(like, "_make", type(like))(new)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Returns `value` with `change` applied to each leaf. A container in which none changed is the same object."""
    if not structure(value):
        return change(value)
    old = items(value)
    new = [map_leaves(change, item) for item in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else rebuild(value, new)


def leaves(value: Any) -> list[Any]:
    return [leaf for item in items(value) for leaf in leaves(item)] if structure(value) else [value]
