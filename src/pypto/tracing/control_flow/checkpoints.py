"""A shallow copy of each object that some code can reach, which later shows what the code has changed."""

from __future__ import annotations

import array
import collections
import functools
import io
import types
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from pypto.language.tensor.sizes import Sizes
from pypto.runtime import torch_internals
from pypto.tracing.control_flow.places import Attribute, Item, Name, Place
from pypto.tracing.control_flow.reach import CELL, Reach
from pypto.tracing.introspection import UNBOUND, attributes_of, class_member, is_atom, is_plain
from pypto.tracing.sameness import are_identical

_SMALL = 1 << 16  # elements of an array that is worth copying
_FEW = 64  # of a tensor, which is slower to read

Address = tuple[int, object]  # the id of an object, and one of its keys or attributes


class PlacePath(NamedTuple):
    """The path by which a later trace finds a place again, in objects of its own."""

    path: str
    key: Any
    is_attribute: bool


class Mutation(NamedTuple):
    """One difference from a checkpoint. `text` is what the program would write for it."""

    text: str
    owner: object
    route: PlacePath | None  # None unless one place was given another value
    old: Any = None
    new: Any = None

    @property
    def address(self) -> Address:
        return id(self.owner), self.route and self.route.key


class Checkpoint:
    """Copies what `roots` can reach, by the attributes in `names` too, and leaves out the ids in `skipped`."""

    def __init__(
        self, roots: Mapping[str, object], names: frozenset[str] = frozenset(), skipped: Set[int] = frozenset()
    ) -> None:
        self._reach = Reach(roots, names | {"forward"}, skipped)  # calling a torch module does not name that
        self.objects, self.names, self.left_out = self._reach.objects, self._reach.names, self._reach.left_out
        modules = {id(x.__globals__): x.__globals__ for x in self.objects.values() if isinstance(x, types.FunctionType)}
        self._globals = {f"global{number or ''} ": each for number, each in enumerate(modules.values())}
        self._items = {path: copy for path, x in self.objects.items() if (copy := _items_of(x)) is not None}
        self._attributes = {path: self._named(x) for path, x in self.objects.items() if _has_attributes(x)}
        self._attributes |= {path: self._named_in(each) for path, each in self._globals.items()}

    @property
    def size(self) -> int:
        """The rough cost of making this checkpoint, in objects."""
        return len(self.objects) + sum(map(len, self._items.values())) // 100

    def holds(self, value: object) -> bool:
        return id(value) in self._reach.seen

    def restore(self, keeps_logs: bool = True) -> None:
        for mutation in list(self.mutations()):
            self.undo(mutation, keeps_logs)

    def untouched(self) -> set[int]:
        """Returns the ids of the objects from which nothing that has changed can be reached."""
        changed = {id(mutation.owner) for mutation in self.mutations()}
        functions = (x for x in self.objects.values() if isinstance(x, types.FunctionType))
        changed.update([id(function) for function in functions if id(function.__globals__) in changed])
        return set(map(id, self.objects.values())) - self._reach.leading_to(changed)

    def _named(self, owner: object) -> dict[str, Any]:
        held = attributes_of(owner)
        return self._named_in(held) if isinstance(owner, types.ModuleType | type) else dict(held)

    def _named_in(self, namespace: Mapping[str, Any]) -> dict[str, Any]:
        return {name: namespace[name] for name in sorted(self.names.intersection(namespace))}

    def place(self, route: PlacePath) -> tuple[Place, Address] | None:
        if route.path in self._globals:
            return Item(owner := self._globals[route.path], route.key), (id(owner), route.key)
        if (found := self.objects.get(route.path)) is None:
            return None
        kind = Attribute if route.is_attribute else Item
        return Name(found) if isinstance(found, types.CellType) else kind(found, route.key), (id(found), route.key)

    def mutations(self, assigned: Collection[Address] = ()) -> Iterator[Mutation]:
        """Yields the changes. Skips attributes that no code names or `assigned`: another thread set those."""
        for path, old in self._items.items():
            yield from _changed_items(path, self.objects[path], old)
        for path, old in self._attributes.items():
            is_global = path in self._globals
            owner = self._globals[path] if is_global else self.objects[path]
            new = self._named_in(owner) if is_global else self._named(owner)
            for name, before, after in _differences(old, new):
                is_cache = isinstance(class_member(type(owner), name), functools.cached_property)
                if (name in self.names or (id(owner), name) in assigned) and not is_cache:
                    text = f"{path}{name}" if is_global else f"{path.removesuffix('.__class__')}.{name}"
                    yield Mutation(text, owner, PlacePath(path, name, True), before, after)

    def undo(self, mutation: Mutation, keeps_logs: bool = True) -> None:
        if mutation.route and (found := self.place(mutation.route)):
            found[0].set(mutation.old)
        elif isinstance(owner := mutation.owner, list | collections.deque):
            # What was only appended to may be another thread's log, unless it now holds what a trace made.
            old, new = mutation.old, mutation.new
            is_log = are_identical(old, new[: len(old)]) and not any(map(_is_traced, new[len(old) :]))
            if not (is_log and keeps_logs):
                owner.clear()
                owner.extend(old)
        elif isinstance(owner, set):
            owner.clear()
            owner.update(mutation.old)


def _is_traced(value: Any) -> bool:
    if isinstance(value, list) or type(value) is tuple:
        return any(map(_is_traced, value))
    return is_atom(type(value)) and not is_plain(value)


def _has_attributes(value: object) -> bool:
    return type(value) not in (list, Sizes, tuple, dict, types.CellType, types.MethodType)


def _items_of(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, dict):
        return dict((collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict).items(value))
    if issubclass(kind, list | set | collections.deque):
        return list(value)
    if kind in (bytearray, array.array):
        return bytes(value)
    if kind is np.ndarray:
        return value.tobytes() if value.size <= _SMALL else b""
    if kind in (io.StringIO, io.BytesIO):
        return b"" if value.closed else b"%d" % value.tell()
    if kind in (torch.Tensor, torch.nn.Parameter):
        with torch_internals.without_overrides():
            return _stamp(value)
    return [Name(value).get()] if kind is types.CellType else None


def _stamp(tensor: torch.Tensor) -> bytes:
    """Returns bytes that change when a tensor is written. Torch counts the writes, except in inference mode."""
    if not tensor.is_inference():
        return b"%d" % tensor._version
    is_readable = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return repr(tensor.tolist()).encode() if is_readable and tensor.numel() <= _FEW else b""


def _differences(old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    if not (are_identical(old, new) and are_identical(old.values(), new.values())):
        pairs = ((key, old.get(key, UNBOUND), new.get(key, UNBOUND)) for key in old | new)
        yield from (each for each in pairs if each[1] is not each[2])


def _changed_items(path: str, owner: object, old: Any) -> Iterator[Mutation]:
    new = _items_of(owner)
    if isinstance(owner, types.CellType):
        if old[0] is not new[0]:
            yield Mutation(path.removeprefix(CELL), owner, PlacePath(path, None, False), old[0], new[0])
    elif isinstance(old, dict):
        if not are_identical(old, new) and [key for key in old if key in new] != [key for key in new if key in old]:
            yield Mutation(path, owner, None, old, new)  # its order
        for key, before, after in _differences(old, new):
            route = PlacePath(path, key, False) if is_plain(key) else None
            yield Mutation(f"{path}[{key!r}]" if route else path, owner, route, before, after)
    elif isinstance(owner, list) and len(old) == len(new):
        for key in () if are_identical(old, new) else range(len(old)):
            if old[key] is not new[key]:
                yield Mutation(f"{path}[{key}]", owner, PlacePath(path, key, False), old[key], new[key])
    elif old != new if isinstance(old, bytes) else not are_identical(old, new):
        yield Mutation(path, owner, None, old, new)
