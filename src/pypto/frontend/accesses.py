"""What rewritten code calls to read an attribute or an item, to change one, and to call a function."""

from __future__ import annotations

import builtins
import contextvars
import functools
import importlib
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pypto.frontend import helpers
from pypto.frontend.reads import ARRAYS, Reads, is_rewritten
from pypto.language import scalar
from pypto.language.loops import is_loop
from pypto.language.recorder import warn
from pypto.language.state import statements
from pypto.language.state.objects import happens_once
from pypto.language.state.places import UNBOUND, class_member, is_absent
from pypto.language.state.reach import is_atom, is_plain, is_users
from pypto.language.state.trace import Trace, active

_PYPTO = sys.modules["pypto"]
# These read no state of their arguments, or of the object that they are methods of.
_BLIND = {id(each) for each in (isinstance, issubclass, type, id, callable, print, super, torch.is_tensor)}
_WRITERS = {
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "clear",
    "discard",
    "fill",
    "sort",
    "put",
    "resize",
}
# Calling one of these again shows whether what it read has changed.
_GETTERS = {id(each) for each in (os.getenv, torch.get_default_dtype, torch.is_grad_enabled, torch.get_num_threads)}
_GETTERS |= {id(each) for each in (torch.is_floating_point, torch.numel)}


def attribute(owner: Any, name: Any) -> Any:
    """`owner.name`. A private name comes as `lambda o: o.__name`, which Python has mangled."""
    name = name if isinstance(name, str) else name.__code__.co_names[0]
    if owner is _PYPTO or is_atom(type(owner)) or not (trace := active()):
        return getattr(owner, name)
    reads: Reads = trace.tracer.reads
    member = class_member(type(owner), name)
    is_property = type(member) is property and isinstance(member.fget, types.FunctionType) and is_users(member.fget)
    if is_property and class_member(type(owner), "__getattribute__") is vars(object)["__getattribute__"]:
        reads.member(type(owner), name)
        try:
            return call(member.fget, owner)()
        except AttributeError:
            if class_member(type(owner), "__getattr__") is UNBOUND:
                raise
        return owner.__getattr__(name)
    if member is UNBOUND and not reads.is_tracked(owner) and class_member(type(owner), "__getattr__") is not UNBOUND:
        reads.survey([owner], frozenset([name]))  # it may stand for an older object
    if isinstance(member, functools.cached_property) or isinstance(owner, super):
        reads.survey([member if isinstance(member, functools.cached_property) else owner.__self__], frozenset([name]))
    value = UNBOUND
    try:
        return (value := getattr(owner, name))
    finally:
        reads.attribute(owner, name, value)
        if is_absent(value):
            trace.note_absent(owner, name)


class _Subscripted:
    def __init__(self, trace: Trace, owner: Any) -> None:
        self._trace, self._owner = trace, owner
        self._reads: Reads = trace.tracer.reads

    def __getitem__(self, key: Any) -> Any:
        value = UNBOUND
        if isinstance(self._owner, dict) and is_plain(key) and key not in self._owner:
            self._trace.note_absent(self._owner, key)  # though it may have a default
        try:
            return (value := self._owner[key])
        finally:
            if self._reads.is_tracked(self._owner):
                self._reads.item(self._owner, key, value)
            if is_absent(value) and is_plain(key):
                self._trace.note_absent(self._owner, _from_front(self._owner, key))

    def __contains__(self, key: object) -> bool:
        is_there = key in self._owner
        if is_plain(key) and self._reads.is_tracked(self._owner) and isinstance(self._owner, Mapping):
            self._reads.note(self._owner, ("in", key), functools.partial(operator.contains, self._owner, key), is_there)
        else:
            self._reads.use(self._owner)
        if isinstance(self._owner, dict) and is_plain(key):
            _note_lookup(self._trace, self._owner, key)
        return is_there

    def __setitem__(self, key: Any, value: object) -> None:
        self._note_change(key)
        self._owner[key] = value

    def __delitem__(self, key: Any) -> None:
        self._note_change(key)
        del self._owner[key]

    def _note_change(self, key: object) -> None:
        _note_change(self._trace, self._owner, _from_front(self._owner, key) if is_plain(key) else None)
        if is_plain(key) and self._reads.is_tracked(self._owner):
            self._reads.ignore(self._owner, (key,))


def _note_lookup(trace: Trace, table: dict[Any, Any], key: object, default: object = None) -> None:
    """One that does not mind if the key is missing."""
    if is_absent(value := dict.get(table, key)):
        trace.note_absent(table, key, default if key not in table and isinstance(default, int | float) else None)
    trace.note_absence_test("", value, UNBOUND)


def _from_front(owner: object, key: Any) -> object:
    return key + len(owner) if isinstance(owner, list) and isinstance(key, int) and key < 0 else key


def subscripted(owner: object) -> Any:
    """`owner`, in `owner[key]` and in `key in owner`."""
    return owner if is_atom(type(owner)) or not (trace := active()) else _Subscripted(trace, owner)


def assigning(owner: object, name: Any, is_read_first: bool) -> object:
    """`owner`, in `owner.name = ...` and its like."""
    name = name if isinstance(name, str) else name.__code__.co_names[0]
    if not is_atom(type(owner)) and (trace := active()):
        if is_read_first and isinstance(member := class_member(type(owner), name), property):
            trace.tracer.reads.survey([member, owner])
        elif is_read_first:
            trace.tracer.reads.attribute(owner, name, getattr(owner, name))
        elif trace.tracer.reads.is_tracked(owner):
            trace.tracer.reads.ignore(owner, name)
        _note_change(trace, owner, name)
    return owner


def _note_change(trace: Trace, owner: object, key: object) -> None:
    if trace.checkpoints:
        trace.assigned[id(owner), key] = trace.assigned[id(owner), None] = trace.here()


def used(value: Any) -> Any:
    """An operand, a test, or something that is iterated over or formatted."""
    if not is_atom(type(value)) and (trace := active()):
        trace.tracer.reads.use(value)
    return value


def yielded(value: Any) -> Any:
    if not is_atom(type(value)) and (trace := active()):
        trace.tracer.reads.use(value, is_part=True)
    return value


def tested(value: Any) -> Any:
    has_truth = any(class_member(type(value), name) is not UNBOUND for name in ("__bool__", "__len__"))
    return used(value) if has_truth else value


def imported(module: str, package: str | None, *names: str) -> None:
    """After `from module import names`."""
    for name in names:
        attribute(importlib.import_module(module, package), name)


def call(target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`f(x)` becomes `call(f, x)()`. No frame of ours comes between, so `super()` and `locals()` work."""
    if not callable(target):
        return target  # for Python to refuse
    return functools.partial(_callee(target, [*args, *kwargs.values()]) if active() else target, *args, **kwargs)


def _callee(target: Any, arguments: Sequence[Any]) -> Any:
    """What to call in place of `target`. If that is code that is not rewritten, what it may read is guarded."""
    trace = active()
    assert trace
    reads: Reads = trace.tracer.reads
    if id(target) in _REPLACED or id(target) in _BLIND:
        return _REPLACED.get(id(target), target)
    reads.track_bound(target)
    reads.volatile.note(target, arguments)
    if _is_getter(target, arguments, reads):
        return functools.partial(_get, trace, target)
    if isinstance(target, types.MethodType):
        if isinstance(target.__self__, torch.nn.Module) and target.__name__ == "__call__":
            return _callee(target.__self__, arguments)
        return types.MethodType(_callee(target.__func__, [target.__self__, *arguments]), target.__self__)
    if type(target) is functools.partial:
        given = [*target.args, *target.keywords.values()]
        return functools.partial(_callee(target.func, [*given, *arguments]), *target.args, **target.keywords)
    if isinstance(target, types.FunctionType):
        if is_rewritten(target):
            return target
        if (replacement := helpers.rewritten_form(target, trace.tracer.entering, HOOKS)) is not target:
            return replacement
    elif isinstance(method := class_member(type(target), "__call__"), types.FunctionType) and is_users(method):
        reads.member(type(target), "__call__")
        return types.MethodType(_callee(method, [target, *arguments]), target)
    return _opaque(trace, target, arguments)


def _opaque(trace: Trace, target: Any, arguments: Sequence[Any]) -> Any:
    reads: Reads = trace.tracer.reads
    inner = vars(target).get("__wrapped__", target) if type(target).__dictoffset__ else target
    if isinstance(target, torch.nn.Module) or (isinstance(inner, types.FunctionType | type) and is_users(inner)):
        overloads = getattr(target, "registry", {}).values() if isinstance(target, types.FunctionType) else ()
        reads.survey([target, *overloads, *arguments], frozenset([] if isinstance(target, type) else ["forward"]))
        return target if isinstance(target, type) else functools.partial(_tracking_result, reads, target)
    if isinstance(target, types.BuiltinMethodType) and not isinstance(target.__self__, types.ModuleType | None):
        _note_change(trace, target.__self__, None)
        arguments = arguments if target.__name__ in _WRITERS else [target.__self__, *arguments]
    # Python's own functions look into an item only through a function that they are given.
    is_shallow = getattr(target, "__module__", None) in (None, "builtins", "itertools", "math")
    for argument in arguments:
        reads.use(argument, deeply=not is_shallow or any(callable(x) and not _reports(x) for x in arguments))
    _warn_of_iterators(trace, target, arguments)
    return functools.partial(_tracking_result, reads, target) if isinstance(target, weakref.ref) else target


def _reports(function: object) -> bool:
    return isinstance(function, torch.nn.Module) or (
        isinstance(function, types.FunctionType) and is_rewritten(function)
    )


def _warn_of_iterators(trace: Trace, target: Any, arguments: Sequence[Any]) -> None:
    """Their state is out of sight, so the calls that change it must tell."""
    advances = target is next or (type(target) is types.BuiltinMethodType and target.__name__ == "send")
    if advances and any(x is arguments[0] for checkpoint in trace.checkpoints for x in checkpoint.objects.values()):
        warn(happens_once("an iterator is advanced", trace.innermost_statement), trace.here())
    if (target is enumerate or (target is zip and len(arguments) > 1)) and any(map(is_loop, arguments)):
        message = f"the body of a pypto.loop is recorded once, so `{target.__name__}` gives it only its first item"
        warn(f"{message}. Compute from the loop's own index", trace.here())


def _tracking_result(reads: Reads, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It may hand out an older object, as a cached `get_config()` does."""
    reads.track(result := function(*args, **kwargs))
    return result


def _is_getter(target: Any, arguments: Sequence[Any], reads: Reads) -> bool:
    if target is len:
        return any(map(reads.is_tracked, arguments))
    if not isinstance(target, types.BuiltinMethodType | types.MethodType):
        return id(target) in _GETTERS
    owner, name = target.__self__, getattr(target, "__name__", "")
    if isinstance(owner, Mapping | contextvars.ContextVar):
        return name == "get" and is_plain(tuple(arguments[:1]))
    if isinstance(owner, ARRAYS):
        return not name.endswith("_") and name not in _WRITERS and is_plain(tuple(arguments))
    return id(target) in _GETTERS


def _get(trace: Trace, getter: Any, /, *args: Any, **kwargs: Any) -> Any:
    value, reads = getter(*args, **kwargs), trace.tracer.reads
    owner = args[0] if getter is len else getattr(getter, "__self__", None)
    if id(getter) in _GETTERS or reads.is_tracked(owner):
        how = getter.__name__, *(x if is_plain(x) else id(x) for x in (*args, *kwargs.items()))
        reads.note(owner, how, functools.partial(getter, *args, **kwargs), value)
    if isinstance(owner, dict) and getter is not len:
        _note_lookup(trace, owner, *args)
    return value


def _getattr(owner: object, name: str, *default: object) -> Any:
    try:
        value = attribute(owner, name) if isinstance(name, str) else getattr(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]
    if default and (trace := active()):
        trace.note_absence_test("", value, UNBOUND)
    return value


def _extreme(builtin: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        values = list(used(args[0])) if len(args) == 1 else used(args)
        if not kwargs and any(isinstance(value, scalar.SymbolicScalar) for value in values):
            return functools.reduce(symbolic, values)
        return builtin(values, **{name: used(value) for name, value in kwargs.items()})

    return extreme


_REPLACED: dict[int, Callable[..., Any]] = {
    id(builtins.min): _extreme(builtins.min, scalar.min),
    id(builtins.max): _extreme(builtins.max, scalar.max),
    id(getattr): _getattr,
    id(hasattr): lambda owner, name: _getattr(owner, name, UNBOUND) is not UNBOUND,
    id(setattr): lambda owner, name, value: setattr(assigning(owner, name, False), name, value),
}

_OWN = {each.__name__: each for each in (attribute, subscripted, assigning, used, yielded, tested, imported, call)}
HOOKS = types.CellType(types.SimpleNamespace(**vars(statements) | _OWN))
