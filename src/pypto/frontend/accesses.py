"""What rewritten code calls to read an attribute or an item, to change one, and to use a value."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any, Protocol, cast

from pypto.frontend import advice, helpers
from pypto.frontend.reads import Reads
from pypto.ir.dtype import TWINS, DataType
from pypto.language.loops import is_loop
from pypto.language.state.places import UNBOUND, class_member, is_absent
from pypto.language.state.reach import is_atom, is_plain, is_users
from pypto.language.state.trace import Trace, active

_PYPTO = sys.modules["pypto"]


class FollowingTracer(Protocol):
    """The tracer of a jit kernel, as the hooks see it."""

    reads: Reads

    def entering(self, function: types.FunctionType) -> helpers.Entry | None:
        """Told of each of the user's functions as it is called."""

    def callee(self, target: Any, arguments: Sequence[Any]) -> Any:
        """What to call in place of `target`."""


def tracer_of(trace: Trace) -> FollowingTracer:
    return cast(FollowingTracer, trace.tracer)


def attribute(owner: Any, name: Any) -> Any:
    """`owner.name`. A private name comes as `lambda o: o.__name`, which Python has mangled."""
    name = name if isinstance(name, str) else name.__code__.co_names[0]
    if owner is _PYPTO or is_atom(type(owner)) or not (trace := active()):
        try:
            return getattr(owner, name)
        except AttributeError as error:
            advice.advise_on_attribute(error, owner, name)
            raise
    reads = tracer_of(trace).reads
    member = class_member(type(owner), name)
    is_property = type(member) is property and isinstance(member.fget, types.FunctionType) and is_users(member.fget)
    if is_property and class_member(type(owner), "__getattribute__") is vars(object)["__getattribute__"]:
        reads.member(type(owner), name)
        try:
            return tracer_of(trace).callee(member.fget, [owner])(owner)
        except AttributeError:
            if class_member(type(owner), "__getattr__") is UNBOUND:
                raise
        return owner.__getattr__(name)
    if member is UNBOUND and not reads.is_tracked(owner) and class_member(type(owner), "__getattr__") is not UNBOUND:
        reads.survey([owner], frozenset([name]))  # it may stand for an older object
    if isinstance(member, functools.cached_property) or isinstance(owner, super):
        reads.survey([member if isinstance(member, functools.cached_property) else owner.__self__], frozenset([name]))
    value, proxy = UNBOUND, None
    try:
        value = getattr(owner, name)
        proxy = reads.at_run_time(owner, name, functools.partial(getattr, owner, name), value)
        return value if proxy is None else proxy
    finally:
        if proxy is None:
            reads.attribute(owner, name, value)
        if is_absent(value):
            trace.note_absent(owner, name)


class _Subscripted:
    def __init__(self, trace: Trace, owner: Any) -> None:
        self._trace, self._owner = trace, owner
        self._reads = tracer_of(trace).reads

    def __getitem__(self, key: Any) -> Any:
        advice.require_concrete(self._owner, key)
        key, value, proxy = as_key(self._owner, key), UNBOUND, None
        if isinstance(self._owner, dict) and is_plain(key) and key not in self._owner:
            self._trace.note_absent(self._owner, key)  # though it may have a default
        try:
            value = self._owner[key]
            if type(self._owner) in (dict, list) and is_plain(key):
                read = functools.partial(self._owner.__getitem__, key)
                if (proxy := self._reads.at_run_time(self._owner, (key,), read, value)) is not None:
                    return proxy
            return value if is_atom(type(value)) else decided(value)  # a function or a list: a choice of work
        finally:
            if proxy is None and self._reads.is_tracked(self._owner):
                self._reads.item(self._owner, key, value)
            if is_absent(value) and is_plain(key):
                self._trace.note_absent(self._owner, _from_front(self._owner, key))

    def __contains__(self, key: object) -> bool:
        is_there = (key := as_key(self._owner, key)) in self._owner
        if is_plain(key) and self._reads.is_tracked(self._owner) and isinstance(self._owner, Mapping):
            self._reads.note(self._owner, ("in", key), functools.partial(operator.contains, self._owner, key), is_there)
        else:
            self._reads.use(self._owner)
        if isinstance(self._owner, dict) and is_plain(key):
            note_lookup(self._trace, self._owner, key)
        return is_there

    def __setitem__(self, key: Any, value: object) -> None:
        advice.require_concrete(self._owner, key, value)
        self._note_change(key)
        self._owner[key] = value

    def __delitem__(self, key: Any) -> None:
        self._note_change(key)
        del self._owner[key]

    def _note_change(self, key: object) -> None:
        note_change(self._trace, self._owner, _from_front(self._owner, key) if is_plain(key) else None)
        if is_plain(key) and self._reads.is_tracked(self._owner):
            self._reads.ignore(self._owner, (key,))


def note_lookup(trace: Trace, table: dict[Any, Any], key: object, default: object = None) -> None:
    """One that does not mind if the key is missing."""
    if is_absent(value := dict.get(table, key)):
        trace.note_absent(table, key, default if key not in table and isinstance(default, int | float) else None)
    trace.note_absence_test("", value, UNBOUND)


def _from_front(owner: object, key: Any) -> object:
    return key + len(owner) if isinstance(owner, list) and isinstance(key, int) and key < 0 else key


def subscripted(owner: object) -> Any:
    """`owner`, in `owner[key]` and in `key in owner`."""
    return owner if is_atom(type(owner)) or not (trace := active()) else _Subscripted(trace, owner)


def as_key(container: object, key: Any) -> Any:
    """Our dtypes equal torch's, but hash otherwise."""
    if isinstance(key, DataType) and isinstance(container, Mapping | Set) and key not in container:
        return twin if (twin := TWINS.get(key)) and twin in container else key
    return key


def identified(value: object) -> object:
    """An operand of `is`, where a dtype of ours is torch's."""
    return TWINS.get(value, value) if isinstance(value, DataType) else value


def assigning(owner: object, name: Any, is_read_first: bool) -> object:
    """`owner`, in `owner.name = ...` and its like."""
    name = name if isinstance(name, str) else name.__code__.co_names[0]
    if not is_atom(type(owner)) and (trace := active()):
        if is_read_first and isinstance(member := class_member(type(owner), name), property):
            tracer_of(trace).reads.survey([member, owner])
        elif is_read_first:
            tracer_of(trace).reads.attribute(owner, name, getattr(owner, name))
        elif tracer_of(trace).reads.is_tracked(owner):
            tracer_of(trace).reads.ignore(owner, name)
        note_change(trace, owner, name)
    return owner


def note_change(trace: Trace, owner: object, key: object) -> None:
    if trace.checkpoints:
        trace.assigned[id(owner), key] = trace.assigned[id(owner), None] = trace.here()


def used(value: Any) -> Any:
    """An operand, a test, or something that is iterated over or formatted."""
    if not is_atom(type(value)) and (trace := active()):
        tracer_of(trace).reads.use(value)
    return value


def decided(value: Any) -> Any:
    """What Python goes by, other than in an `if`, when it chooses how much to run. See `Forecast`."""
    if (trace := active()) and not is_loop(value):
        trace.python_tests += 1
    return value


def catching() -> None:
    """Ahead of a statement that may swallow an exception."""
    if trace := active():
        trace.may_catch = True


def yielded(value: Any) -> Any:
    if not is_atom(type(value)) and (trace := active()):
        tracer_of(trace).reads.use(value, is_part=True)
    return value


def tested(value: Any) -> Any:
    has_truth = any(class_member(type(value), name) is not UNBOUND for name in ("__bool__", "__len__"))
    return used(value) if has_truth else value


def imported(module: str, package: str | None, *names: str) -> None:
    """After `from module import names`."""
    for name in names:
        attribute(importlib.import_module(module, package), name)


def looked_up(owner: object, name: str, *default: object) -> Any:
    """`getattr`."""
    try:
        value = attribute(owner, name) if isinstance(name, str) else getattr(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]
    if default and (trace := active()):
        trace.note_absence_test("", value, UNBOUND)
    return value
