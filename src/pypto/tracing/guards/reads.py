"""Records what a trace reads from Python objects that are older than it, as guards.

An object is *tracked* once a guard has led to it, from a global, a closure variable or a constant. So are all modules
and classes. What the trace makes for itself is not. Rewritten code reports each attribute and item that it reads.
An object that is *used* in any other way, or that code we cannot rewrite may reach, is guarded more broadly.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import logging
import math
import os
import re
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from pypto.tracing.control_flow.places import Name, is_absent
from pypto.tracing.control_flow.reach import Reach, names_in
from pypto.tracing.guards.assumptions import Guard, Guards
from pypto.tracing.guards.nondeterminism import VolatileCalls
from pypto.tracing.guards.traced_numbers import Numbers, is_number
from pypto.tracing.introspection import (
    ARRAYS,
    UNBOUND,
    attributes_of,
    class_member,
    contents_of,
    is_atom,
    is_plain,
    is_record,
    is_users,
    members_of,
)
from pypto.tracing.rewrite.source import is_rewritten
from pypto.tracing.sameness import are_identical, constant_key, elements_key, is_same

_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, types.MappingProxyType, *_VIEWS)
_ROUTINES = (types.FunctionType, types.MethodType, partial)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*")  # of the environment
_FEW = 16  # elements of an array that is guarded for being in a container


class Reads:
    def __init__(self, is_probe: bool = False) -> None:
        self._guards: dict[Hashable, tuple[Guard, object]] = {}  # each with the object that it reads
        self._tracked: dict[int, object] = {}
        self._used: set[tuple[int, bool]] = set()
        self._watched: set[types.FunctionType] = set()
        self._surveyed: set[object] = set()
        self.numbers: Numbers | None = None
        self.volatile = VolatileCalls(self.is_tracked, is_probe)
        self.has_changed_an_input = False  # once settled: whether the trace changed something after reading it

    def track(self, value: object) -> None:
        if not is_atom(type(value)) and value is not UNBOUND:
            self._tracked[id(value)] = value

    def track_bound(self, routine: object) -> None:
        """What an older method or partial function is bound to is older too."""
        if self.is_tracked(routine) and isinstance(routine, partial):
            for part in (routine.func, *routine.args, *routine.keywords.values()):
                self.track(part)
        elif self.is_tracked(routine) and isinstance(routine, types.MethodType | types.BuiltinMethodType):
            self.track(routine.__self__)

    def is_tracked(self, value: object) -> bool:
        kind = type(value) if isinstance(value, enum.Enum) else value
        return id(value) in self._tracked or (isinstance(kind, type | types.ModuleType) and is_users(kind))

    def note(self, owner: object, how: Hashable, read: Callable[[], object], value: object) -> None:
        """The first value counts: any other is the trace's own doing."""
        self._guards.setdefault((id(owner), how), (Guard(read, value), owner))
        self.track(value)

    def ignore(self, owner: object, how: Hashable) -> None:
        """The trace sets this before it reads it."""
        self._guards.setdefault((id(owner), how), (Guard(bool, False), owner))

    def _take(self, owner: object, how: Hashable, read: Callable[[], object]) -> object:
        value = read()
        self.note(owner, how, read, value)
        return value

    def watch(self, function: types.FunctionType, own: Collection[str] = (), also: Collection[str] = ()) -> None:
        """Its code, and the variables that it names. Python takes `own` for globals, and `also` for locals."""
        if function in self._watched:
            return
        self._watched.add(function)
        code, module = function.__code__, function.__globals__
        if "globals" in names_in(code).globals:
            self.track(module)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if value := getattr(function, name):
                self.note(function, name, partial(getattr, function, name), value)
                for default in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ():
                    self.track(default)
        for name in sorted((names_in(code).globals.difference(own).union(also)) & module.keys()):
            self._bind(module, name, partial(dict.get, module, name, UNBOUND))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name not in own and Name(cell).get() is not UNBOUND:
                self._bind(cell, name="", read=partial(getattr, cell, "cell_contents"))

    def evaluate(self, code: types.CodeType, scopes: Sequence[Mapping[str, Any]]) -> None:
        """All that `eval` may read, through the names in those scopes."""
        names = names_in(code).attributes
        found = [(scope, name) for scope in scopes for name in sorted(names & scope.keys())]
        for scope, name in found:
            if self.is_tracked(scope):
                self._bind(scope, name, partial(scope.get, name, UNBOUND))
        self.survey([scope[name] for scope, name in found], names)

    def _bind(self, owner: object, name: str, read: Callable[[], object]) -> None:
        if not (isinstance(value := read(), types.ModuleType) and not is_users(value)):
            self.note(owner, name, read, value)

    def attribute(self, owner: object, name: str, value: object) -> None:
        read, kind = partial(getattr, owner, name, UNBOUND), type(owner)
        if isinstance(owner, types.ModuleType | type) and not is_users(owner):
            # A library's functions and constants stay as they are, but its `os.environ` and its settings do not.
            if not callable(value) and not isinstance(value, types.ModuleType) and _may_have_settings(owner):
                self.note(owner, name, read, value)
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType) and value.__self__ is owner:
            return
        elif self.is_tracked(owner) and not (isinstance(value, types.MethodType) and value.__self__ is owner):
            self.note(owner, name, read, value)
        elif name not in attributes_of(owner) or isinstance(owner, type):
            self.member(owner if isinstance(owner, type) else kind, name)
            if self.is_tracked(owner) and type(held := attributes_of(owner)) is dict and is_users(kind):
                self.note(owner, name, partial(held.get, name), None)
        elif self.is_tracked(owner):
            self.note(owner, name, read, value)

    def at_run_time(self, owner: object, how: Hashable, read: Callable[[], object], value: Any) -> Any:
        """A proxy for a number that has been seen to change, and needs no guard. None for anything else."""
        key, numbers = (id(owner), how), self.numbers
        is_free = numbers and key in numbers.origins and key not in self._guards and self.is_tracked(owner)
        return numbers.read(key, read, value) if numbers and is_free and is_number(value) else None

    def member(self, kind: type, name: str) -> None:
        if is_users(kind):
            self._take(kind, name, partial(getattr, kind, name, UNBOUND))

    def item(self, owner: Any, key: object, value: object) -> None:
        parts = [(x.start, x.stop, x.step) if type(x) is slice else x for x in (key if type(key) is tuple else [key])]
        if not is_plain(tuple(parts)) or (isinstance(owner, list | tuple) and not is_plain(key)):
            self.use(owner)
        elif not isinstance(owner, tuple):
            is_dict = class_member(type(owner), "__getitem__") is dict.__getitem__ and key in owner
            self.note(
                owner,
                (key if is_plain(key) else repr(key),),
                partial(dict.get if is_dict else _item, owner, key, UNBOUND),
                value,
            )
        self.track(value)

    def use(self, value: Any, is_part: bool = False, deeply: bool = False) -> None:
        """Something that we do not follow looks at the value, or at a container that it `is_part` of.

        Most that is done with a container looks no further than its items, and leaves objects among them alone.
        """
        pending, seen = [(value, is_part)], set[int]()
        while pending:
            value, is_part = pending.pop()
            if not is_atom(type(value)) and id(value) not in seen and (id(value), deeply) not in self._used:
                seen.add(id(value))
                pending += ((part, True) for part in self._use_one(value, deeply or not is_part, deeply))

    def _use_one(self, value: Any, is_whole: bool, deeply: bool) -> Iterable[object]:
        """Gives its parts."""
        kind, parts = type(value), list[Any]()
        if issubclass(kind, _ROUTINES):
            self.survey([value] if is_whole else [])
            return ()
        if kind is types.BuiltinMethodType:
            self.track_bound(value)
            return [value.__self__]
        if id(value) not in self._tracked:
            parts = contents_of(value) if kind in _CONTAINERS else []
            return () if all(map(is_atom, set(map(type, parts)))) else parts
        if issubclass(kind, _CONTAINERS):
            parts = self._use_container(value)
        elif issubclass(kind, ARRAYS) and (is_whole or math.prod(value.shape) <= _FEW):
            with contextlib.suppress(RuntimeError, NotImplementedError):  # a meta or sparse tensor
                self._take(value, "[:]", partial(elements_key, value))
        elif issubclass(kind, torch.nn.Module) and is_whole:
            # torch's methods walk a module's parts, and hand them to code that reports its own reads.
            for table in filter(None, (vars(each)[name] for each in value.modules() for name in _MODULE_TABLES)):
                self._use_container(table)
            self._use_container(vars(value)["_modules"])
        elif not issubclass(kind, type | types.ModuleType | logging.Logger) and (is_whole or is_record(value)):
            parts = self._use_attributes(value)
        else:
            return ()
        self._used.add((id(value), deeply))
        return parts

    def _use_container(self, container: Any) -> list[Any]:
        parts = contents_of(container)
        if not isinstance(container, tuple | frozenset):
            self.note(container, "[:]", partial(_has_parts, container, parts), True)
        for part in parts:
            self.track(part)
        return parts

    def _use_attributes(self, owner: object) -> list[Any]:
        classes = [vars(each) for each in type(owner).__mro__ if is_users(each)]
        inherited = (x for each in classes for x, value in each.items() if not hasattr(type(value), "__get__"))
        names = dict.fromkeys([*attributes_of(owner), *(x for x in inherited if not x.startswith("_"))])
        values = [self._take(owner, name, partial(getattr, owner, name, UNBOUND)) for name in names]
        if classes:
            self.survey([owner])
        return values

    def survey(self, roots: Sequence[object], names: frozenset[str] = frozenset()) -> None:
        """Guards all that may be read by the code among `roots`, which runs as it stands."""
        texts = [x for x in roots if type(x) is str]
        roots = [x for x in roots if not is_atom(type(x)) and not (type(x) is types.FunctionType and is_rewritten(x))]
        key = names, *texts, *(id(x) if self.is_tracked(x) else type(x) for x in roots)
        if not roots or key in self._surveyed:
            return
        if all(self.is_tracked(x) for x in roots):
            self._surveyed.add(key)
        reach = Reach({str(number): root for number, root in enumerate([*roots, *texts])}, names)
        for found in reach.objects.values():
            if isinstance(found, types.FunctionType):
                if not is_rewritten(found):
                    self.watch(found)
            elif isinstance(found, types.MethodType | partial):
                self.track_bound(found)
            elif isinstance(found, ARRAYS) and self.is_tracked(found):
                self._take(found, "shape", partial(getattr, found, "shape"))
                self.use(found, is_part=isinstance(found, torch.Tensor) and not reach.names & {"item", "tolist"})
            elif self.is_tracked(found):
                self.use(found if isinstance(found, _CONTAINERS) else None)
                for name in sorted(reach.names.intersection(members_of(found))):
                    self._take(found, name, partial(getattr, found, name, UNBOUND))
                if held := attributes_of(found):  # a new attribute may hide one of its class
                    missing = frozenset(reach.names.difference(held))
                    self._take(found, missing, partial(held.keys().isdisjoint, missing))
        self.volatile.note_names(reach.names)
        for name in sorted(reach.strings) if reach.names & {"environ", "getenv"} else ():
            if _VARIABLE.fullmatch(name):
                self._take(os.environ, ("get", name), partial(os.environ.get, name))

    def loads(self, name: str) -> bool:
        """Whether any function that the trace has met loads a global or a closure variable of this name."""
        codes = [function.__code__ for function in self._watched]
        for code in codes:
            codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        steps = (step for code in codes for step in dis.get_instructions(code))
        return any(step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval == name for step in steps)

    def settle(self) -> Guards:
        """Leaves out what the trace itself changed: a counter of its own is no input."""
        settled: dict[Hashable, Guard | None] = {}
        while len(settled) < len(self._guards):  # settling one may add others
            for key in list(self._guards)[len(settled) :]:
                settled[key] = None
                with contextlib.suppress(Exception):  # the trace has deleted it
                    settled[key] = self._settled(*self._guards[key])
        return Guards(guard for guard in settled.values() if guard and guard.read is not bool)

    def _settled(self, guard: Guard, owner: object) -> Guard | None:
        if (now := guard.read()) is guard.value:
            return guard
        if now is guard.read():
            is_initialised = is_absent(guard.value) and not (is_atom(type(now)) and not is_plain(now))
            if is_initialised:  # lazily, by this trace, which has then read it
                self.track(now)
                self.use(now)
            if is_initialised or is_same(now, guard.value):
                return guard._replace(value=now)
            self.has_changed_an_input = True
            return None
        # Each read makes a new object.
        if _summary(now) == (summary := _summary(guard.value)):
            return Guard(lambda: _summary(guard.read()) == summary, True)
        self.use(owner)
        return None


def _may_have_settings(library: types.ModuleType | type) -> bool:
    return isinstance(library, types.ModuleType) and library.__name__.split(".")[0] not in ("pypto", "math", "numpy")


def _item(owner: Any, key: object, default: object) -> object:
    try:
        return default if isinstance(owner, collections.defaultdict) and key not in owner else owner[key]
    except LookupError:
        return default


def _has_parts(container: Any, parts: list[Any]) -> bool:
    now = contents_of(container)
    return are_identical(now, parts) or is_same(tuple(now), tuple(parts))


def _summary(value: object) -> object:
    if isinstance(value, ARRAYS):  # a view, which has its own guard if its elements were used
        return value.shape, value.dtype, value.data_ptr() if isinstance(value, torch.Tensor) else value.ctypes.data
    return constant_key(value)
