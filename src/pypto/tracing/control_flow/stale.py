"""Python state that is stale: a run-time loop or branch changed it, and that happened once, while compiling.

Such a change does no harm until the kernel reads the state, so it is the read that is refused. A name holds a
`Conflict`. An item, an attribute or a whole container is marked in `StaleState`, which is told of every read.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import io
import os
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch

from pypto.error import FeError, runtime_error
from pypto.ir.location import Location
from pypto.language import recording
from pypto.language.regions import Region
from pypto.tracing.control_flow.checkpoints import Address, Checkpoint, Mutation, PlacePath
from pypto.tracing.control_flow.places import RESULT, items, structure
from pypto.tracing.control_flow.reach import Reach, names_read_in
from pypto.tracing.introspection import attributes_of, contents_of, has_fields, is_atom, is_record
from pypto.tracing.sameness import are_identical

T = TypeVar("T")

WHOLE = None  # as a key: all that an object holds
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()), types.MappingProxyType)
_TENSORS = (torch.Tensor, torch.nn.Parameter)

REMEDY = (
    "Only tensors and numbers can vary at run time. Collect tiles by writing them into a tensor, do the work that "
    "depends on a branch inside it, and fill a memo before the loop or use functools.cache"
)


def happens_once(what: str, region: Region) -> str:
    statement = "branch" if region.kind == "arm" else "loop"
    return (
        f"{what} in the run-time {statement} at {region.loc}, and the kernel reads it. But that change happens just "
        f"once, while compiling, whichever way the kernel goes. {REMEDY}"
    )


def refuse_at(message: str, loc: Location) -> NoReturn:
    """Raises an error that names a line which is no longer running."""
    error = FeError(RuntimeError(message))
    error.args = (f"{error}\n{loc.render()}",)
    raise error


class Conflict:
    """Stands for Python values that differ between run-time paths. `last` is one of them, for the host to see."""

    def __init__(self, place: str, loc: Location, last: object) -> None:
        subject = "a value" if place == RESULT else f"`{place}`"
        self.message, self.last = f"{subject} depends on the path taken at {loc}, and is then read. {REMEDY}", last

    def refuse(self, *_: object, **__: object) -> NoReturn:
        runtime_error(self.message)

    __bool__ = __eq__ = __hash__ = __call__ = __iter__ = __getitem__ = __str__ = __format__ = refuse


def known(value: T) -> T:
    """Returns `value`, unless it is a `Conflict`."""
    if isinstance(value, Conflict):
        value.refuse()
    return value


class Mark(NamedTuple):
    """The state of one key of an object. With no message, it has been assigned, and so is fresh."""

    message: str = ""
    owner: object = None  # kept for its id's sake
    may_be_missing: bool = False  # its value is carried, so only a read that allows for a missing key is stale
    default: object = None  # what its value then is, if the key is missing


class Read(NamedTuple):
    owner: object
    loc: Location
    excluded: frozenset[object]  # from a read of the whole: the keys that had been assigned


@dataclass(eq=False)
class Scope:
    """The kernel, a loop's body or an arm. `checkpoint` has the objects that are older than it."""

    checkpoint: Checkpoint
    is_loop: bool = False
    marks: dict[int, dict[object, Mark]] = field(default_factory=dict)  # by the object's id, and the key
    exposed: dict[int, dict[object, Read]] = field(default_factory=dict)  # reads of what an earlier iteration left
    updated: set[tuple[int, object]] = field(default_factory=set)  # by `+=`, which hands the value to nothing else
    looked_up: set[tuple[int, object]] = field(default_factory=set)  # by reads that allow for a missing key

    def read_of(self, owner: object, key: object) -> Location | None:
        """Returns a line at which the loop read this key before assigning it."""
        reads = self.exposed.get(_id(owner), {})
        whole = reads.get(WHOLE)
        found = next(iter(reads.values()), None) if key is WHOLE else reads.get(key)
        found = found or (whole if whole and key not in whole.excluded else None)
        return found.loc if found else None

    def unseen_changes(self) -> Iterator[Mutation]:
        """Yields the writes that a checkpoint misses: to a large array, a library's object or the environment."""
        for path, each in self.checkpoint.objects.items() if self.updated else ():
            is_seen = isinstance(each, (*CONTAINERS, io.IOBase)) or has_fields(each)  # or is a log
            if not is_seen and (_id(each), WHOLE) in self.updated:
                yield Mutation(path, each, None)
        for identity, key in self.updated:
            if identity == id(os.environ):
                route = None if key is WHOLE else PlacePath("os.environ", key, False)
                yield Mutation(f"os.environ[{key!r}]" if route else "os.environ", os.environ, route, new="")

    def has_assigned(self, owner: object, key: object) -> bool:
        marks = self.marks.get(_id(owner), {})
        return marks.get(key, marks.get(WHOLE)) == _FRESH


_FRESH = Mark()


class _Alias(NamedTuple):
    """Another object that, on some path, is this one."""

    other: object
    parts: list[object]  # that it had then
    message: str


class StaleState:
    """The marks of one trace, in a scope for each open statement."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.scopes = [Scope(checkpoint)]
        self.assigned: set[Address] = set()  # inside any run-time statement
        self._aliases: dict[int, list[_Alias]] = {}
        self._copies: dict[int, tuple[object, object, Collection[str]]] = {}

    @property
    def is_in_statement(self) -> bool:
        """Whether a run-time loop or branch is open."""
        return len(self.scopes) > 1

    @property
    def is_watching(self) -> bool:
        """Whether any read can matter."""
        return self.is_in_statement or bool(self.scopes[0].marks or self._aliases)

    def open(self, checkpoint: Checkpoint, is_loop: bool) -> None:
        self.scopes.append(Scope(checkpoint, is_loop))

    def close(self, always_runs: bool) -> None:
        """Hands the innermost scope's marks outward. Refuses a loop that read what an earlier iteration changed."""
        scope = self.scopes.pop()
        for identity, marks in scope.marks.items():
            for key, mark in marks.items():
                is_older = scope.checkpoint.holds(mark.owner)
                if mark.message and is_older and not mark.may_be_missing and (loc := scope.read_of(mark.owner, key)):
                    refuse_at(mark.message, loc)
                if mark.message or always_runs:
                    self._set(identity, key, mark)

    def mark(self, key: object, mark: Mark) -> None:
        self._set(_id(mark.owner), key, mark)

    def note_change(self, owner: object, key: object) -> None:
        """Notes that the kernel, and not another thread, sets or deletes an item or attribute."""
        if self.is_in_statement:
            self.assigned.add((id(owner), key))

    def assign(self, owner: object, key: object) -> None:
        if self.is_watching:
            self._set(_id(owner), key, _FRESH)

    def _set(self, identity: int, key: object, mark: Mark) -> None:
        marks = self.scopes[-1].marks.setdefault(identity, {})
        if key is WHOLE:
            marks.clear()
        marks[key] = mark

    def update(self, owner: object, key: object) -> None:
        for scope in self.scopes[1:]:
            scope.updated.add((_id(owner), key))

    def read(self, owner: object, key: object, is_lookup: bool = False, default: object = None) -> None:
        """Refuses the read if it is stale. One that `is_lookup` allows for a missing key, and then takes `default`."""
        for alias in self._aliases.get(id(owner), ()):
            if not are_identical(alias.parts, _parts(alias.other)):
                runtime_error(alias.message)
        identity, assigned = _id(owner), frozenset[object]()
        for scope in reversed(self.scopes):
            if marks := scope.marks.get(identity):
                found = marks if key is WHOLE else {key: marks.get(key, marks.get(WHOLE))}
                for each, mark in found.items():
                    if mark and mark.message and each not in assigned and _is_stale(mark, is_lookup, default):
                        runtime_error(mark.message)
                assigned |= {each for each, mark in found.items() if mark == _FRESH}
                if key in assigned:
                    return
            if scope.is_loop:
                scope.looked_up.update([(identity, key)] if is_lookup else [])
                reads = scope.exposed.setdefault(identity, {})
                if key not in reads or not reads[key].excluded <= assigned:
                    excluded = assigned & reads[key].excluded if key in reads else assigned
                    reads[key] = Read(owner, recording.current().here(), excluded)
        _, original, names = self._copies.get(id(owner), (None, None, ()))
        for name in names:
            if key in (name, WHOLE) and name not in assigned:
                self.read(original, name)

    def read_attribute(self, owner: object, name: str, is_lookup: bool = False) -> None:
        """Notes a read of an attribute, on its owner and on the classes that may supply it."""
        kinds = () if name in attributes_of(owner) else (owner if isinstance(owner, type) else type(owner)).__mro__[:-1]
        for each in (owner, *kinds):
            self.read(each, name, is_lookup)

    def read_all(self, value: object) -> None:
        """Notes a read of a whole object and of the containers and records in it, by code that we do not follow."""
        pending, seen = [value], set[int]()
        while pending and self.is_watching:
            each = pending.pop()
            if id(each) not in seen and not is_atom(type(each)) and not isinstance(each, type | types.ModuleType):
                seen.add(id(each))
                self.read(each, WHOLE, is_lookup=isinstance(each, (*CONTAINERS, *_VIEWS)))
                if each is value or isinstance(each, CONTAINERS) or is_record(each):
                    parts = _parts(each)
                    pending += () if all(map(is_atom, set(map(type, parts)))) else parts

    def read_reachable(self, roots: Iterable[object], names: frozenset[str]) -> None:
        """Notes a read of all that the code among `roots` can reach, since that code is not rewritten."""
        if self.is_watching:
            reach = Reach({str(number): root for number, root in enumerate(roots)}, names)
            functions = (each for each in reach.objects.values() if isinstance(each, types.FunctionType))
            read = frozenset().union(*(names_read_in(each.__code__) for each in functions))
            for path, found in reach.objects.items():
                name = path.rpartition(".")[2]
                if name.isidentifier() and isinstance(found, CONTAINERS) and name not in read:
                    continue  # a log
                named = reach.names.intersection(attributes_of(found))
                for key in named if attributes_of(found) and not isinstance(found, CONTAINERS) else [WHOLE]:
                    self.read(found, key)

    def note_fields_copied(self, copy: object, original: object, names: Collection[str]) -> None:
        """Notes that fields were copied. That is no read of them, but reading one from the copy is."""
        self._copies[id(copy)] = copy, original, names

    def note_aliases(self, place: str, merged: Any, source: Any, loc: Location) -> None:
        """Links a merge's new container to its source, so that reading one after the other has changed is refused."""
        if merged is source or not (type(merged) is type(source) and (structure(merged) or has_fields(merged))):
            return
        message = (
            f"`{place}` is one of several objects, depending on the path taken at {loc}. One of them is then changed, "
            "and another is read, which cannot show that. Make the change inside that statement"
        )
        if not isinstance(merged, tuple):
            for other in (source, *(alias.other for alias in self._aliases.get(id(source), ()))):
                for a, b in ((merged, other), (other, merged)) if other is not merged else ():
                    self._aliases.setdefault(id(a), []).append(_Alias(b, _parts(b), message))
        for a, b in zip(_values(merged), _values(source), strict=False):
            self.note_aliases(place, a, b, loc)

    def has_aliases(self, value: object) -> bool:
        return id(value) in self._aliases

    def may_be_one(self, a: object, b: object) -> bool:
        return any(alias.other is b for alias in self._aliases.get(id(a), ()))


def _is_stale(mark: Mark, is_lookup: bool, default: object) -> bool:
    has_its_default = isinstance(default, int | float) and default == mark.default
    return not mark.may_be_missing or (is_lookup and not has_its_default)


def _id(owner: object) -> int:
    """Returns one number for all that show the same state: a module and its globals, or an array and its views."""
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if type(owner) in _TENSORS and isinstance(owner, torch.Tensor) and owner.layout is torch.strided:
        with contextlib.suppress(RuntimeError, NotImplementedError):  # it has no memory
            return owner.untyped_storage().data_ptr() or id(owner)
    if isinstance(owner, _VIEWS):
        (owner,) = gc.get_referents(owner)
    return id(vars(owner) if isinstance(owner, types.ModuleType) else owner)


def _values(value: Any) -> Iterator[object]:
    return iter(items(value) if structure(value) else attributes_of(value).values())


def _parts(value: Any) -> list[object]:
    return contents_of(value if isinstance(value, CONTAINERS) else attributes_of(value))
