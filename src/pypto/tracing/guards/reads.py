"""Turns what a trace reads from Python objects that are older than it into guards.

An object is *tracked* once a guard has led to it, from a global, a closure variable or a constant. So are the program's
modules and classes. What the trace makes for itself is not, and needs no guard. The guards on a tracked object are as
narrow as what is known of its reader allows:

    config.tile, table["a"]   `attribute`, `item`   that one value
    sum(sizes)                `use`                 all of the object's state
    layer(x), not rewritten   `survey`              each attribute that the code names, on all that it can reach
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import logging
import math
import operator
import os
import re
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from pypto.runtime.torch_internals import MODULE_TABLES
from pypto.tracing.control_flow.places import is_absent
from pypto.tracing.control_flow.reach import Reach, names_in
from pypto.tracing.guards.guard import Guard, Guards
from pypto.tracing.guards.hidden_arguments import TYPE, Held, has_type
from pypto.tracing.guards.nondeterminism import Nondeterminism
from pypto.tracing.guards.traced_numbers import Numbers, Origin, is_number
from pypto.tracing.introspection import (
    ARRAYS,
    UNBOUND,
    attributes_of,
    class_member,
    closure_of,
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
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*")  # of the environment
_FEW = 16  # elements of an array that is guarded for being in a container


class Reads:
    def __init__(self, is_probe: bool = False) -> None:
        self._guards: dict[Origin, Guard] = {}
        self._overwritten: dict[Origin, object] = {}  # what the trace set before it read, each with its owner
        self._tracked: dict[int, object] = {}
        self._used: set[tuple[int, bool]] = set()
        self._watched: set[types.FunctionType] = set()
        self._surveyed: set[object] = set()
        self._paths: dict[
            int, tuple[object, object]
        ] = {}  # by an object's id: the owner and the key that first gave it
        self.operands: dict[int, torch.Tensor] = {}  # the tracked torch tensors that a trace has computed with
        self.pinned: set[int] = set()  # the ids of those whose identity it went by
        self.numbers: Numbers | None = None
        self.nondeterminism = Nondeterminism(self.is_tracked, is_probe)
        self.has_changed_an_input = False  # once settled: whether the trace changed something after reading it

    def track(self, *values: object) -> None:
        self._tracked.update((id(x), x) for x in values if not is_atom(type(x)))

    def track_bound(self, routine: object) -> None:
        """Tracks what a tracked method or partial function is bound to."""
        if id(routine) in self._tracked and isinstance(routine, partial):
            self.track(routine.func, *routine.args, *routine.keywords.values())
        elif id(routine) in self._tracked and isinstance(routine, types.MethodType | types.BuiltinMethodType):
            self.track(routine.__self__)

    def is_tracked(self, value: object) -> bool:
        kind = type(value) if isinstance(value, enum.Enum) else value
        return id(value) in self._tracked or (isinstance(kind, type | types.ModuleType) and is_users(kind))

    def note(self, owner: object, how: Hashable, read: Callable[[], object], value: object) -> None:
        """Adds a guard that `read()` gives `value`. The first value counts: any other is the trace's own doing."""
        if (origin := (id(owner), how)) not in self._overwritten:
            self.name(value, self._guards.setdefault(origin, Guard(read, value, owner, how)).name, owner)
        self.track(value)

    def name(self, value: object, key: object, owner: object = None) -> None:
        """Notes how the program came by an object, unless that is known."""
        if not is_atom(type(value)) and key not in (None, ""):
            self._paths.setdefault(id(value), (owner, key))

    def name_of(self, value: object) -> str:
        """Returns the path to an object, such as `model.layers.0.weight`, or an empty text."""
        keys, seen = [], set()
        while id(value) in self._paths and id(value) not in seen:
            seen.add(id(value))
            value, key = self._paths[id(value)]
            keys += [] if key in MODULE_TABLES else [re.sub(r"[^\w.]", "_", str(key))]
        return ".".join(reversed(keys))

    def ignore(self, owner: object, how: Hashable) -> None:
        """Notes that the trace sets an attribute or an item, so that reading it from now on needs no guard."""
        self._overwritten[id(owner), how] = owner

    def _take(self, owner: object, how: Hashable, read: Callable[[], object]) -> object:
        self.note(owner, how, read, value := read())
        return value

    def _take_attribute(self, owner: object, name: str) -> object:
        return self._take(owner, name, partial(getattr, owner, name, UNBOUND))

    # One value

    def watch(self, function: types.FunctionType, own: Collection[str] = (), also: Collection[str] = ()) -> None:
        """Guards a function's code and defaults, and its variables: not those in `own`, and the globals `also` too."""
        if function in self._watched:
            return
        self._watched.add(function)
        code, module = function.__code__, function.__globals__
        if "globals" in names_in(code).globals:
            self.track(module)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._take_attribute(function, name)
        self.track(*function.__defaults__ or (), *(function.__kwdefaults__ or {}).values())
        for name in sorted((names_in(code).globals.difference(own).union(also)) & module.keys()):
            self._variable(module, name, partial(dict.get, module, name, UNBOUND))
        bound = closure_of(function).keys() - own
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name in bound:
                self._variable(cell, "", partial(getattr, cell, "cell_contents"))
                self.name(cell.cell_contents, name)

    def _variable(self, scope: object, name: str, read: Callable[[], object]) -> None:
        if not (isinstance(value := read(), types.ModuleType) and not is_users(value)):  # `torch` stays `torch`
            self.note(scope, name, read, value)

    def attribute(self, owner: object, name: str, value: Any) -> None:
        """Guards an attribute where it is kept: on a tracked object, or else on the object's class."""
        read = partial(getattr, owner, name, UNBOUND)
        if isinstance(owner, types.ModuleType | type) and not is_users(owner):
            if _is_setting(owner, value):
                self.note(owner, name, read, value)
            return
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType) and value.__self__ is owner:
            return
        if isinstance(owner, enum.EnumType) and isinstance(value, owner) and name in owner.__members__:  # it is final
            return
        is_inherited = isinstance(owner, type) or name not in attributes_of(owner)
        is_bound_afresh = is_inherited and _is_method_of(owner, value)
        if self.is_tracked(owner) and not is_bound_afresh:
            self.note(owner, name, _in_module(owner, name, value) or read, value)
        elif is_inherited:
            self.member(owner if isinstance(owner, type) else type(owner), name)
            if self.is_tracked(owner) and is_users(type(owner)) and type(held := attributes_of(owner)) is dict:
                self._take(owner, name, partial(dict.get, held, name, UNBOUND))  # which would hide the class's method

    def own_attribute(self, owner: object, name: str, value: object) -> None:
        """Guards an attribute by the dictionaries that it may be in, past any `__getattribute__`."""
        member, held = class_member(type(owner), name), attributes_of(owner)
        is_computed = hasattr(type(member), "__get__") and not isinstance(member, types.FunctionType)
        if is_computed or type(held) is not dict:
            self.attribute(owner, name, value)
            return
        if self.is_tracked(owner):
            self._take(owner, name, partial(dict.get, held, name, UNBOUND))
        if name not in held:
            self.member(type(owner), name)

    def member(self, kind: type, name: str) -> None:
        if is_users(kind):
            self._take_attribute(kind, name)

    def item(self, owner: Any, key: object, value: object) -> None:
        """Guards an item of a tracked object, or the whole object if the key is no plain one."""
        if not self.is_tracked(owner):
            return
        parts = [(x.start, x.stop, x.step) if type(x) is slice else x for x in (key if type(key) is tuple else [key])]
        if not is_plain(key if isinstance(owner, list | tuple) else tuple(parts)):
            self.use(owner)
            self.pinned.update(map(id, parts))
        elif not isinstance(owner, tuple):
            is_dict = class_member(type(owner), "__getitem__") is dict.__getitem__ and key in owner
            read = partial(dict.get if is_dict else _item, owner, key, UNBOUND)
            self.note(owner, (key if is_plain(key) else repr(key),), read, value)
        self.track(value)

    def table(self, scope: dict[str, Any], name: str) -> None:
        """Guards a dictionary that is usually empty, such as a module's hooks."""
        if hooks := scope[name]:  # which the trace may have added to, and so has no guard on
            self.track(*(parts := contents_of(hooks)))
            self.note(scope, (name, len(hooks)), lambda: _has_contents(scope[name], parts), True)
        else:
            self.note(scope, name, partial(is_empty, scope, name), True)

    def type_of(self, tensor: torch.Tensor) -> None:
        """Guards the dtype and the shape of a torch tensor."""
        if (
            self.is_tracked(tensor)
            and (id(tensor), TYPE) not in self._guards
            and not torch.nn.parameter.is_lazy(tensor)
        ):
            self.note(tensor, TYPE, partial(has_type, Held(tensor, False), tensor.dtype, tensor.shape), True)

    def elements(self, array: Any) -> None:
        """Guards the elements of a torch tensor or a NumPy array."""
        with contextlib.suppress(RuntimeError, NotImplementedError):  # a meta or sparse tensor
            self._take(array, "[:]", partial(elements_key, array))

    def proxy(self, owner: object, how: Hashable, read: Callable[[], object], value: Any) -> Any:
        """Returns a proxy for a number that has been seen to change, and then needs no guard. Otherwise None."""
        origin, numbers = (id(owner), how), self.numbers
        if not (numbers and origin in numbers.origins and is_number(value) and self.is_tracked(owner)):
            return None
        return None if origin in self._guards or origin in self._overwritten else numbers.read(origin, read, value)

    # All of an object's state

    def use(self, value: Any, is_part: bool = False, deeply: bool = False) -> None:
        """Guards a value that opaque code looks at, or whose container it looks at if the value `is_part` of one.

        Of its parts, data is guarded in turn: containers, records and small arrays. With `deeply`, every part is.
        """
        pending, seen = [(value, is_part)], set[int]()
        while pending:
            value, is_part = pending.pop()
            if is_atom(kind := type(value)) or id(value) in seen or (id(value), deeply) in self._used:
                continue
            seen.add(id(value))
            is_whole, parts = deeply or not is_part, list[Any]()
            if issubclass(kind, _ROUTINES):
                self.survey([value] if is_whole else [])
            elif kind is types.BuiltinMethodType:
                self.track_bound(value)
                parts = [value.__self__]
            elif id(value) not in self._tracked:
                parts = contents_of(value) if kind in _CONTAINERS else []  # which may hold older objects
            elif is_whole or _is_data(value):
                self._used.add((id(value), deeply))
                parts = self._use_state(value)
            if not all(map(is_atom, set(map(type, parts)))):  # quick, for a long list of numbers
                pending += ((part, True) for part in parts)

    def parts(self, container: Any) -> None:
        """Guards which parts a list, a tuple or a dictionary has, for code that only hands them on."""
        if id(container) in self._tracked and (id(container), "[:]") not in self._guards:
            self._use_container(container)

    def _use_state(self, value: Any) -> list[Any]:
        """Guards what a tracked object holds itself, and returns its parts."""
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            return self._use_container(value)
        if issubclass(kind, torch.Tensor):  # whose mode sees what is done with it
            self.type_of(value)
        elif issubclass(kind, ARRAYS):
            self.elements(value)
        elif issubclass(kind, torch.nn.Module):  # a container of them hands its parts to code that reports its reads
            for name in (name for name in MODULE_TABLES if vars(value)[name] or name == "_modules"):
                self._use_container(self._take(value, name, partial(dict.get, vars(value), name, UNBOUND)))
        elif not (issubclass(kind, type | types.ModuleType | logging.Logger) or _is_bare_member(value)):
            return self._use_attributes(value)
        return []

    def _use_container(self, container: Any) -> list[Any]:
        self.track(*(parts := contents_of(container)))
        if isinstance(container, tuple | frozenset):
            return parts
        is_keyed = type(container) is list or (isinstance(container, dict) and all(map(is_plain, container)))
        if is_keyed and any(issubclass(kind, torch.Tensor) for kind in set(map(type, parts))):
            keys = _keys_of(container)  # each item has a guard of its own, so that a tensor may be replaced
            self.note(container, "[:]", partial(_has_keys, container, keys), True)
            for key in keys:
                self._take(container, (key,), partial(operator.getitem, container, key))
            return parts
        self.note(container, "[:]", partial(_has_contents, container, parts), True)
        self.pinned.update(map(id, container if isinstance(container, set | dict) else ()))
        for key, part in container.items() if is_keyed and isinstance(container, dict) else ():
            self.name(part, key, container)
        return parts

    def _use_attributes(self, owner: object) -> list[Any]:
        classes = [vars(each) for each in type(owner).__mro__ if is_users(each)]
        inherited = (x for each in classes for x, value in each.items() if not hasattr(type(value), "__get__"))
        names = dict.fromkeys([*attributes_of(owner), *(x for x in inherited if not x.startswith("_"))])
        values = [self._take_attribute(owner, name) for name in names]
        if classes:
            self.survey([owner])
        return values

    # All that some code names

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
            if isinstance(found, types.FunctionType) and not is_rewritten(found):
                self.watch(found)
            elif isinstance(found, _ROUTINES):
                self.track_bound(found)
            elif self.is_tracked(found):
                self._guard_named(found, reach.names)
        self.nondeterminism.note_names(reach.names)
        if reach.names & {"environ", "getenv"}:
            for name in filter(_VARIABLE.fullmatch, sorted(reach.strings)):
                self._take(os.environ, ("get", name), partial(os.environ.get, name))

    def _guard_named(self, owner: object, names: set[str]) -> None:
        """Guards what code that mentions `names` may read of a tracked object."""
        if isinstance(owner, (*ARRAYS, *_CONTAINERS)):
            self.use(owner)
        for name in sorted(names.intersection(members_of(owner))):
            self._take_attribute(owner, name)
        if held := attributes_of(owner):  # a new attribute may hide one of its class
            missing = frozenset(names.difference(held))
            self._take(owner, missing, partial(held.keys().isdisjoint, missing))

    def evaluate(self, code: types.CodeType, scopes: Sequence[Mapping[str, Any]]) -> None:
        """Guards all that `eval` may read, through the names in those scopes."""
        names = names_in(code).attributes
        found = [(scope, name) for scope in scopes for name in sorted(names & scope.keys())]
        for scope, name in found:
            if self.is_tracked(scope):
                self._variable(scope, name, partial(scope.get, name, UNBOUND))
        self.survey([scope[name] for scope, name in found], names)

    def loads(self, name: str) -> bool:
        """Whether any function that the trace has met loads a global or a closure variable of this name."""
        codes = [function.__code__ for function in self._watched]
        for code in codes:
            codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        steps = (step for code in codes for step in dis.get_instructions(code))
        return any(step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval == name for step in steps)

    def settle(self) -> Guards:
        """Returns the guards as the trace ends, less those on what it changed: a counter of its own is no input."""
        settled: dict[Origin, Guard | None] = {}
        while len(settled) < len(self._guards):  # settling one may add others
            for origin in list(self._guards)[len(settled) :]:
                settled[origin] = None
                with contextlib.suppress(Exception):  # the trace has deleted it
                    settled[origin] = self._settled(self._guards[origin])
        return Guards(filter(None, settled.values()))

    def _settled(self, guard: Guard) -> Guard | None:
        if guard.how == "__dict__" and isinstance(guard.owner, type):  # a new view each time, of one dictionary
            return None
        if (now := guard.read()) is guard.value or (is_number(now) and is_same(now, guard.value)):
            return guard
        if now is not guard.read():  # each read makes a new object, so compare their contents
            if _key(now) == (key := _key(guard.value)):
                return Guard(lambda: _key(guard.read()) == key, True)
            self.use(guard.owner)
            return None
        if is_absent(guard.value) and (is_plain(now) or not is_atom(type(now))):  # the trace initialised it lazily
            self.track(now)
            self.use(now)
        elif not is_same(now, guard.value):
            self.has_changed_an_input = True
            return None
        return guard._replace(value=now)


def _is_setting(library: types.ModuleType | type, value: object) -> bool:
    """Whether a library's attribute may change, as `os.environ` does and its functions and constants do not."""
    has_settings = isinstance(library, types.ModuleType) and not re.match(r"(pypto|math|numpy)\b", library.__name__)
    return has_settings and not callable(value) and not isinstance(value, types.ModuleType)


def _is_bare_member(value: object) -> bool:
    """Whether a value is a member of an enumeration that has a plain value, and no method of the program's."""
    classes = type(value).__mro__ if isinstance(value, enum.Enum) and is_plain(value.value) else ()
    methods = (x for each in classes for x in vars(each).values() if isinstance(x, types.FunctionType))
    return bool(classes) and not any(map(is_users, methods))


def _is_data(value: Any) -> bool:
    is_small_array = issubclass(type(value), ARRAYS) and math.prod(value.shape) <= _FEW
    return issubclass(type(value), _CONTAINERS) or is_small_array or is_record(value)


def _item(owner: Any, key: object, default: object) -> object:
    try:
        return default if isinstance(owner, collections.defaultdict) and key not in owner else owner[key]
    except LookupError:
        return default


def _has_contents(container: Any, parts: list[Any]) -> bool:
    now = contents_of(container)
    return are_identical(now, parts) or is_same(tuple(now), tuple(parts))


def is_empty(scope: Mapping[str, Any], name: str) -> bool:
    return not scope[name]


def _keys_of(container: list[Any] | dict[Any, Any]) -> Sequence[Any]:
    return range(len(container)) if isinstance(container, list) else [*container]


def _has_keys(container: Any, keys: Sequence[Any]) -> bool:
    return _keys_of(container) == keys


def _is_method_of(owner: object, value: Any) -> bool:
    """Whether a value is a function or a kernel that is bound to `owner`."""
    method = value.inlined if is_atom(type(value)) and hasattr(type(value), "inlined") else value
    return isinstance(method, types.MethodType) and method.__self__ is owner


def _in_module(owner: object, name: str, value: object) -> Callable[[], object] | None:
    """Returns a read that goes straight to where a torch module keeps an attribute. Its `__getattr__` is slow."""
    if name == "__class__" and value is type(owner):
        return partial(type, owner)
    if not isinstance(owner, torch.nn.Module) or hasattr(type(class_member(type(owner), name)), "__get__"):
        return None
    if name in (held := vars(owner)):
        return partial(dict.get, held, name, UNBOUND) if held[name] is value else None
    tables = (table for table in MODULE_TABLES if value is not UNBOUND and held[table].get(name, UNBOUND) is value)
    return next((partial(reduce, operator.getitem, (table, name), held) for table in tables), None)


def _key(value: object) -> Hashable:
    """Returns `constant_key`, except that a view of an array goes by its place. Its elements have their own guard."""
    if isinstance(value, types.MethodType | torch.Size | str | bytes):  # quicker, and as exact
        return value
    if isinstance(value, ARRAYS):
        return value.shape, value.dtype, value.data_ptr() if isinstance(value, torch.Tensor) else value.ctypes.data
    return constant_key(value)
