"""What rewritten code calls to call a function. `HOOKS` has that, and all its other hooks."""

from __future__ import annotations

import builtins
import collections
import contextvars
import copy
import dataclasses
import functools
import logging
import os
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pypto.language import grad_modes
from pypto.language.ops import indexing
from pypto.language.scalars import floats, integers
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.functions import taking_our_dtypes
from pypto.tracing.control_flow import raising, statements
from pypto.tracing.control_flow.loops import repetitions
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.control_flow.reach import KEEPERS, names_in
from pypto.tracing.control_flow.stale import WHOLE, known
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.definitions import users_frame
from pypto.tracing.guards import traced_numbers
from pypto.tracing.guards.nondeterminism import HOLDERS
from pypto.tracing.guards.reads import Reads
from pypto.tracing.hooks import accesses, advice, custom_gradients, iteration, lookups
from pypto.tracing.hooks.accesses import as_key, assigning, looked_up, note_read, present, tracer_of, used
from pypto.tracing.hooks.number_functions import twin_of
from pypto.tracing.introspection import ARRAYS, UNBOUND, attributes_of, class_member, is_plain, is_record, is_users
from pypto.tracing.rewrite import callees
from pypto.tracing.rewrite.source import is_rewritten

# These read no state of their arguments, or of the object that they are methods of.
_BLIND = {id(each) for each in (isinstance, issubclass, type, id, callable, super, torch.is_tensor)}
_RESETTERS = {"clear", "fill", "fill_", "zero_"}
_WRITERS = {*_RESETTERS, *KEEPERS, "extend", "insert", "update", "discard", "sort", "put", "resize", "write", "set"}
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
    if (instead := reads.volatile.replacement(target, arguments)) is not None:
        return instead
    if on_numbers := traced_numbers.replacement(target, arguments):
        return on_numbers
    if id(target) in _REPLACED or target is print:
        return _REPLACED.get(id(target), target)
    if instead := lookups.replacement(target, arguments, used):
        return instead
    if isinstance(target, type | types.BuiltinFunctionType):  # which a replacement below may stand for
        _require_values(trace, target, arguments)
    if on_texts := _with_texts(target, arguments):
        return on_texts
    if id(target) in _BLIND:
        return target
    if (target is dataclasses.replace or target is copy.copy) and arguments and is_record(arguments[0]):
        return functools.partial(_copied, trace, target)
    if hasattr(type(target), "cache_info") and any(map(lookups.is_run_time_key, arguments)):
        return callee(target.__wrapped__, arguments)  # a run-time number is no key for a cache
    if isinstance(target, types.BuiltinMethodType) and type(target.__self__) is dict and target.__name__ == "update":
        return functools.partial(_update, target.__self__)
    if target is len and all(isinstance(each, Tensor) for each in arguments):
        return indexing.length  # Python's own can give only an int
    if instead := custom_gradients.replacement(target, callee):
        return instead
    if twin := twin_of(target, arguments):
        return twin
    reads.track_bound(target)
    if _is_getter(target, arguments, reads):
        return functools.partial(_get, trace, target)
    if isinstance(target, types.MethodType):
        if target.__self__ is os.environ and target.__name__ in (*_WRITERS, "pop", "setdefault"):
            trace.stale.update(os.environ, arguments[0] if target.__name__ in ("pop", "setdefault") else WHOLE)
        if isinstance(target.__self__, torch.nn.Module) and target.__name__ == "__call__":
            return callee(target.__self__, arguments)
        return types.MethodType(callee(target.__func__, [target.__self__, *arguments]), target.__self__)
    if type(target) is functools.partial:
        given = [*target.args, *target.keywords.values()]
        return functools.partial(callee(target.func, [*given, *arguments]), *target.args, **target.keywords)
    if isinstance(target, types.FunctionType):
        if is_rewritten(target):
            return target
        if (replacement := callees.rewritten_form(target, tracer_of(trace).entering, HOOKS)) is not target:
            return replacement
    elif isinstance(method := class_member(type(target), "__call__"), types.FunctionType) and is_users(method):
        reads.member(type(target), "__call__")
        return types.MethodType(callee(method, [target, *arguments]), target)
    opaque = _opaque(trace, target, arguments)
    return iteration.replacement(target, arguments) or advice.advised(target, arguments, opaque)


def _with_texts(target: Any, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns what to call in place of a function that formats a run-time number, or works on such a text."""
    owner = target.__self__ if isinstance(target, types.BuiltinMethodType) else None
    is_method = isinstance(owner, str)
    formats = target is str or target is repr or target is format or (is_method and target.__name__ == "format")
    if formats and any(map(floats.is_run_time, arguments)):
        return functools.partial(raising.Text.made_by, target)
    if is_method and any(type(each) is raising.Text for each in leaves([owner, *arguments])):
        return functools.partial(raising.Text.derived_by, target)
    if (target is len or target is int or target is float) and arguments:
        accesses.compared(arguments[0])
    return None


def _require_values(trace: Trace, target: Any, arguments: Sequence[Any]) -> None:
    """Code that is not rewritten cannot tell that an argument is None or a `Conflict`. It may only store one."""
    owner = getattr(target, "__self__", None)
    is_container = isinstance(owner, list | dict | collections.deque)
    if isinstance(owner, list | tuple | collections.deque) and target.__name__ in ("count", "index", "remove"):
        is_container, arguments = False, [*owner, *arguments]
    is_record_class = isinstance(target, type) and (dataclasses.is_dataclass(target) or hasattr(target, "_make"))
    if not (is_container or is_record_class or any(target is each for each in HOLDERS)):
        for argument in arguments:
            for each in (argument, *leaves(argument)) if trace.optionals else [argument]:
                present(each)


def _opaque(trace: Trace, target: Any, arguments: Sequence[Any]) -> Any:
    reads = tracer_of(trace).reads
    if not isinstance(target, type | types.BuiltinFunctionType):
        _require_values(trace, target, arguments)
    inner = vars(target).get("__wrapped__", target) if type(target).__dictoffset__ else target
    if isinstance(target, torch.nn.Module) or (isinstance(inner, types.FunctionType | type) and is_users(inner)):
        for argument in arguments:  # `type` would tell a proxy from a number there
            traced_numbers.look_at(argument)
        overloads = getattr(target, "registry", {}).values() if isinstance(target, types.FunctionType) else ()
        roots, names = [target, *overloads, *arguments], frozenset([] if isinstance(target, type) else ["forward"])
        reads.survey(roots, names)
        trace.stale.read_reachable([] if dataclasses.is_dataclass(target) else roots, names)
        return target if isinstance(target, type) else functools.partial(_tracking_result, reads, target)
    if (target is eval or target is exec) and arguments:
        _survey_text(reads, *arguments)
    _note_reads(trace, target, arguments)
    if isinstance(target, types.BuiltinMethodType) and not isinstance(target.__self__, types.ModuleType | None):
        arguments = arguments if target.__name__ in _WRITERS else [target.__self__, *arguments]
    # Python's own functions look into an item only through a function that they are given.
    is_shallow = getattr(target, "__module__", None) in (None, "builtins", "itertools", "math")
    for argument in arguments:
        reads.use(argument, deeply=not is_shallow or any(callable(x) and not _reports(x) for x in arguments))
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


def _note_reads(trace: Trace, target: Any, arguments: Sequence[Any]) -> None:
    """Of the state that a library's function may read or change."""
    owner, name = getattr(target, "__self__", None), getattr(target, "__name__", "")
    if isinstance(owner, logging.Logger) or getattr(target, "__module__", None) == "logging":
        return
    if not isinstance(owner, types.ModuleType | None) and isinstance(
        target, types.BuiltinMethodType | types.MethodType | types.MethodWrapperType
    ):
        if name == "setdefault" and isinstance(owner, dict) and is_plain(arguments[0]):
            if not isinstance(arguments[-1], list | dict | set):  # whose contents are watched in its place
                note_read(trace, owner, arguments[0], is_lookup=True)
            return
        if name in _WRITERS or (isinstance(owner, torch.Tensor) and name.endswith("_")):
            trace.stale.update(owner, WHOLE)
            if name in _RESETTERS:
                trace.stale.assign(owner, WHOLE)
        else:
            trace.stale.read_all(owner)
    for argument in () if name in KEEPERS and isinstance(owner, list | set | collections.deque) else arguments:
        trace.stale.read_all(argument)


def _update(table: dict[Any, Any], /, *args: Any, **kwargs: Any) -> None:
    """`dict.update`, as the assignments that it is."""
    for key, value in dict(*map(used, args), **kwargs).items():
        accesses.subscripted(table, is_update=False)[key] = value


def _copied(trace: Trace, function: Callable[..., Any], record: Any, /, **changes: Any) -> Any:
    """`dataclasses.replace` or `copy.copy`, which hand fields on and do not look at them."""
    tracer_of(trace).reads.use(record, deeply=True)
    tracer_of(trace).reads.survey([type(record)])
    kept = attributes_of(record).keys() - changes.keys()
    if isinstance(checker := class_member(type(record), "__post_init__"), types.FunctionType):
        for name in kept & names_in(checker.__code__).attributes:
            trace.stale.read(record, name)
    trace.stale.note_fields_copied(made := function(record, **changes), record, kept)
    return made


def _check(error: type[Exception]) -> Callable[..., Any]:
    """One of torch's assertions, whose message may be a function."""

    def check(cond: object, message: Any = None) -> None:
        if not statements.require(cond, error, message or ""):
            raise error(message() if callable(message) else message or "")

    return check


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
        return name == "get" and all(is_plain(key) or lookups.is_run_time_key(key) for key in arguments[:1])
    if isinstance(owner, ARRAYS):
        return not name.endswith("_") and name not in _WRITERS and is_plain(tuple(arguments))
    return id(target) in _GETTERS


def _get(trace: Trace, getter: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner = args[0] if getter is len else getattr(getter, "__self__", None)
    if getter is os.getenv and args:
        note_read(trace, os.environ, args[0], is_lookup=True)
    args = (*(as_key(owner, key) for key in args[:1]), *args[1:])
    if isinstance(owner, Mapping) and getter is not len:
        if lookups.is_run_time_key(args[0]):
            return lookups.item(used(owner), *(*args, None)[:2])
        note_read(trace, owner, args[0], True, *args[1:])
    else:
        trace.stale.read(owner, WHOLE, is_lookup=True)
    value, reads = getter(*args, **kwargs), tracer_of(trace).reads
    if id(getter) in _GETTERS or reads.is_tracked(owner):
        how = getter.__name__, *(x if is_plain(x) else id(x) for x in (*args, *kwargs.items()))
        reads.note(owner, how, functools.partial(getter, *args, **kwargs), value)
    return known(value)


def _extreme(builtin: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        values = [present(each) for each in used(args[0] if len(args) == 1 else args)]
        if not kwargs and any(isinstance(value, integers.SymbolicScalar | floats.SymbolicFloat) for value in values):
            return functools.reduce(symbolic, values)
        return builtin(values, **{name: used(value) for name, value in kwargs.items()})

    return extreme


_TORCH_CHECKS = {
    "_assert": AssertionError,
    "_check": RuntimeError,
    "_check_value": ValueError,
    "_check_index": IndexError,
}
_REPLACED: dict[int, Callable[..., Any]] = {
    id(builtins.min): _extreme(builtins.min, integers.min),
    id(builtins.max): _extreme(builtins.max, integers.max),
    **{id(limits): taking_our_dtypes(limits) for limits in (torch.finfo, torch.iinfo)},
    **{id(getattr(torch, name)): _check(error) for name, error in _TORCH_CHECKS.items()},
    id(getattr): looked_up,
    id(hasattr): lambda owner, name: looked_up(owner, name, UNBOUND) is not UNBOUND,
    id(setattr): lambda owner, name, value: setattr(assigning(owner, name, False), name, value),
}

HOOKS = types.CellType(
    types.SimpleNamespace(**vars(raising) | vars(statements) | vars(accesses), call=call, repetitions=repetitions)
)
