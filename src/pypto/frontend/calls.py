"""What rewritten code calls to call a function. `HOOKS` has that, and all its other hooks."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import functools
import os
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pypto.frontend import advice, helpers, traced_numbers
from pypto.frontend.accesses import (
    as_key,
    assigning,
    attribute,
    catching,
    decided,
    identified,
    imported,
    looked_up,
    note_change,
    note_lookup,
    subscripted,
    tested,
    tracer_of,
    used,
    yielded,
)
from pypto.frontend.definitions import users_frame
from pypto.frontend.reads import ARRAYS, Reads
from pypto.frontend.source import is_rewritten
from pypto.language import floats, grad_modes, scalar
from pypto.language.loops import is_loop, repetitions
from pypto.language.ops import indexing
from pypto.language.recorder import warn
from pypto.language.state import statements
from pypto.language.state.objects import happens_once
from pypto.language.state.places import UNBOUND, class_member
from pypto.language.state.reach import is_plain, is_users
from pypto.language.state.trace import Trace, active
from pypto.language.tensor import Tensor
from pypto.language.torch_spellings.functions import taking_our_dtypes
from pypto.language.twins import twin_of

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


def call(target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`f(x)` becomes `call(f, x)()`. No frame of ours comes between, so `super()` and `locals()` work."""
    if not callable(target):
        return target  # for Python to refuse
    return functools.partial(callee(target, [*args, *kwargs.values()]) if active() else target, *args, **kwargs)


def callee(target: Any, arguments: Sequence[Any]) -> Any:
    """What to call in place of `target`. If that is code that is not rewritten, what it may read is guarded."""
    trace = active()
    assert trace
    reads = tracer_of(trace).reads
    if on_numbers := traced_numbers.replacement(target, arguments):
        return on_numbers
    if id(target) in _REPLACED or id(target) in _BLIND:
        return _REPLACED.get(id(target), target)
    if target is len and all(isinstance(each, Tensor) for each in arguments):
        return indexing.length  # Python's own can give only an int
    if twin := twin_of(target, arguments):
        return twin
    reads.track_bound(target)
    if target is contextlib.suppress:
        catching()
    reads.volatile.note(target, arguments)
    if _is_getter(target, arguments, reads):
        return functools.partial(_get, trace, target)
    if isinstance(target, types.MethodType):
        if isinstance(target.__self__, torch.nn.Module) and target.__name__ == "__call__":
            return callee(target.__self__, arguments)
        return types.MethodType(callee(target.__func__, [target.__self__, *arguments]), target.__self__)
    if type(target) is functools.partial:
        given = [*target.args, *target.keywords.values()]
        return functools.partial(callee(target.func, [*given, *arguments]), *target.args, **target.keywords)
    if isinstance(target, types.FunctionType):
        if is_rewritten(target):
            return target
        if (replacement := helpers.rewritten_form(target, tracer_of(trace).entering, HOOKS)) is not target:
            return replacement
    elif isinstance(method := class_member(type(target), "__call__"), types.FunctionType) and is_users(method):
        reads.member(type(target), "__call__")
        return types.MethodType(callee(method, [target, *arguments]), target)
    return advice.advised(target, arguments, _opaque(trace, target, arguments))


def _opaque(trace: Trace, target: Any, arguments: Sequence[Any]) -> Any:
    reads = tracer_of(trace).reads
    inner = vars(target).get("__wrapped__", target) if type(target).__dictoffset__ else target
    if isinstance(target, torch.nn.Module) or (isinstance(inner, types.FunctionType | type) and is_users(inner)):
        for argument in arguments:  # `type` would tell a proxy from a number there
            traced_numbers.look_at(argument)
        overloads = getattr(target, "registry", {}).values() if isinstance(target, types.FunctionType) else ()
        reads.survey([target, *overloads, *arguments], frozenset([] if isinstance(target, type) else ["forward"]))
        return target if isinstance(target, type) else functools.partial(_tracking_result, reads, target)
    if (target is eval or target is exec) and arguments:
        _survey_text(reads, *arguments)
    if isinstance(target, types.BuiltinMethodType) and not isinstance(target.__self__, types.ModuleType | None):
        note_change(trace, target.__self__, None)
        arguments = arguments if target.__name__ in _WRITERS else [target.__self__, *arguments]
    # Python's own functions look into an item only through a function that they are given.
    is_shallow = getattr(target, "__module__", None) in (None, "builtins", "itertools", "math")
    for argument in arguments:
        reads.use(argument, deeply=not is_shallow or any(callable(x) and not _reports(x) for x in arguments))
    _warn_of_iterators(trace, target, arguments)
    return functools.partial(_tracking_result, reads, target) if isinstance(target, weakref.ref) else target


def _survey_text(reads: Reads, source: Any, *namespaces: Any) -> None:
    """What `eval` runs is a helper without source, which sees its caller's names unless it is given others."""
    frame = users_frame()
    assert frame
    code = source if isinstance(source, types.CodeType) else compile(source.lstrip(), "<string>", "exec")
    reads.track(frame.f_globals)
    reads.evaluate(code, [x for x in namespaces if isinstance(x, Mapping)] or [frame.f_globals, frame.f_locals])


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
    if target is torch.is_grad_enabled and grad_modes.is_followed.get():
        return False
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
    owner = args[0] if getter is len else getattr(getter, "__self__", None)
    args = (*(as_key(owner, key) for key in args[:1]), *args[1:])
    value, reads = getter(*args, **kwargs), tracer_of(trace).reads
    if id(getter) in _GETTERS or reads.is_tracked(owner):
        how = getter.__name__, *(x if is_plain(x) else id(x) for x in (*args, *kwargs.items()))
        reads.note(owner, how, functools.partial(getter, *args, **kwargs), value)
    if isinstance(owner, dict) and getter is not len:
        note_lookup(trace, owner, *args)
    return value


def _extreme(builtin: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        values = list(used(args[0])) if len(args) == 1 else used(args)
        if not kwargs and any(isinstance(value, scalar.SymbolicScalar | floats.SymbolicFloat) for value in values):
            return functools.reduce(symbolic, values)
        return builtin(values, **{name: used(value) for name, value in kwargs.items()})

    return extreme


_REPLACED: dict[int, Callable[..., Any]] = {
    id(builtins.min): _extreme(builtins.min, scalar.min),
    id(builtins.max): _extreme(builtins.max, scalar.max),
    **{id(limits): taking_our_dtypes(limits) for limits in (torch.finfo, torch.iinfo)},
    id(getattr): looked_up,
    id(hasattr): lambda owner, name: looked_up(owner, name, UNBOUND) is not UNBOUND,
    id(setattr): lambda owner, name, value: setattr(assigning(owner, name, False), name, value),
}

_HOOKS = attribute, subscripted, assigning, used, yielded, tested, decided, catching, imported, identified, call
_OWN = {each.__name__: each for each in _HOOKS}
HOOKS = types.CellType(types.SimpleNamespace(**vars(statements) | _OWN, repetitions=repetitions))
