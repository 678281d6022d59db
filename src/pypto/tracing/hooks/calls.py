"""The hook through which rewritten code makes every call. A function is one of three kinds:

- A library's function that has a *model* (`models.py`), which is called in its place and reports what it reads.
- The program's own function, if it has source. It is rewritten, and so reports what it reads.
- Any other is *opaque*. It runs as it stands, and counts as reading all that it could.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pypto.language import hidden
from pypto.tracing.control_flow import raising, statements
from pypto.tracing.control_flow.loops import repetitions
from pypto.tracing.control_flow.reach import KEEPERS
from pypto.tracing.control_flow.stale import WHOLE
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.definitions import users_frame
from pypto.tracing.guards import traced_numbers
from pypto.tracing.guards.reads import Reads
from pypto.tracing.hooks import (
    accesses,
    advice,
    constructors,
    factories,
    iteration,
    lookups,
    models,
    modules,
    number_functions,
    torch_tensors,
    uses,
)
from pypto.tracing.hooks.accesses import note_read
from pypto.tracing.hooks.uses import reads_of, tracer_of
from pypto.tracing.introspection import class_member, is_atom, is_plain, is_users
from pypto.tracing.rewrite import callees
from pypto.tracing.rewrite.source import is_rewritten
from pypto.tracing.sameness import constant_key

_INSPECTORS = {id(each) for each in (issubclass, type, id, callable, super)}  # read no state of their arguments
_HANDING_ON = {"pop", "items", "keys", "values", "copy"}  # the methods of a container that do not look into its parts


def call(target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`f(x)` becomes `call(f, x)()`. No frame of ours comes between, so `super()` and `locals()` work."""
    if not callable(target):
        return target  # for Python to refuse
    return functools.partial(callee(target, [*args, *kwargs.values()]) if active() else target, *args, **kwargs)


def callee(target: Any, arguments: Sequence[Any]) -> Any:
    """Returns what to call in place of `target`."""
    trace = active()
    assert trace
    reads_of(trace).track_bound(target)
    if draw := factories.draw_replacement(trace, target, arguments):
        return draw
    for replacement in (reads_of(trace).nondeterminism.replacement, traced_numbers.replacement, models.replacement):
        if (instead := replacement(target, arguments)) is not None:
            return instead
    instead = factories.replacement(trace, target, arguments)
    return instead or _followed(trace, target, arguments) or _opaque(trace, target, arguments)


def _followed(trace: Trace, target: Any, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns a function's rewritten form, or a method or other wrapper around its function's `callee`."""
    if isinstance(target, types.FunctionType):
        if is_rewritten(target):
            return target
        if constructors.is_generated(target, arguments):
            return functools.partial(constructors.set_fields, target)
        rewritten = callees.rewritten_form(target, tracer_of(trace).entering, HOOKS)
        return None if rewritten is target else rewritten
    if isinstance(target, types.MethodType):
        method = types.MethodType(callee(target.__func__, [target.__self__, *arguments]), target.__self__)
        return functools.partial(modules.with_torchs_meaning, method) if modules.is_torch_code(target) else method
    if is_atom(type(target)) and hasattr(type(target), "inlined"):  # another kernel
        return functools.partial(callee(target.inlined, arguments))
    if type(target) is functools.partial:
        given = [*target.args, *target.keywords.values(), *arguments]
        return functools.partial(callee(target.func, given), *target.args, **target.keywords)
    if hasattr(type(target), "cache_info") and any(map(lookups.is_run_time_key, arguments)):
        return functools.partial(callee(target.__wrapped__, arguments))  # a run-time number is no key for a cache
    if isinstance(target, type) and constructors.is_followed(target):
        return functools.partial(constructors.construct, target)
    if isinstance(method := class_member(type(target), "__call__"), types.FunctionType) and is_users(method):
        reads_of(trace).member(type(target), "__call__")
        return types.MethodType(callee(method, [target, *arguments]), target)
    return None


def _opaque(trace: Trace, target: Any, arguments: Sequence[Any]) -> Any:
    """Reports all that an opaque function may read. Returns it, or its version for run-time values."""
    if target is print:  # nothing that it sees reaches the program
        return target
    if target is breakpoint and trace.evaluator and not arguments:
        from pypto.tracing.hooks import debugger  # with pdb

        return debugger.set_trace if debugger.is_pdb_the_default() else target
    models.require_present(target, arguments)
    if id(target) in _INSPECTORS:
        reads_of(trace).pinned.update(map(id, arguments if target is id else ()))
        return target
    reads = reads_of(trace)
    if (target is int or target is float) and len(arguments) == 1 and torch_tensors.of(trace).is_number(arguments[0]):
        return lambda tensor: call(target, torch_tensors.of(trace).number(tensor))()
    if _takes_operands(trace, target, arguments):
        return functools.partial(_on_operands, target)
    if hasattr(type(target), "cache_info") and all(is_plain(x) or reads.is_tracked(x) for x in arguments):
        return functools.partial(_from_cache, trace, target)
    inner = vars(target).get("__wrapped__", target) if type(target).__dictoffset__ else target
    is_own = isinstance(inner, types.FunctionType | type) and is_users(inner)
    (_report_own_code if is_own else _report_library)(trace, target, arguments)
    if instead := number_functions.replacement(target, arguments) or iteration.replacement(target, arguments):
        return instead
    may_give_older = isinstance(target, weakref.ref) or (is_own and not isinstance(target, type))
    function = functools.partial(_tracking_result, reads, target) if may_give_older else target
    return advice.advised(target, arguments, function)


def _takes_operands(trace: Trace, target: Any, arguments: Sequence[Any]) -> bool:
    """Whether a call computes with a torch tensor. Torch would refuse our dtypes and numbers before its mode saw it."""
    tensors = [each for each in arguments if issubclass(type(each), torch.Tensor)]
    library, name = str(getattr(target, "__module__", "")).partition(".")[0], getattr(target, "__name__", "")
    if tensors and (library == "math" or any(target is each for each in (int, float, bool))):
        name = "item"
    elif not (tensors and library == "torch" and isinstance(target, types.BuiltinFunctionType)):
        return False
    return any(torch_tensors.of(trace).is_recorded(each, name) for each in tensors)


def _on_operands(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = hidden.as_operands(args, kwargs)
    return call(function, *args, **kwargs)()


def _from_cache(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a cached function. Its answer no longer depends on what it once read, so the guard asks the cache."""
    read = functools.partial(function, *args, **kwargs)
    with torch_tensors.of(trace).left_to_torch():  # the cache outlives the trace
        value = read()
    reads_of(trace).note(function, (None, constant_key((args, kwargs))), read, value)
    return value


def _tracking_result(reads: Reads, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that may hand out an older object, as a cached `get_config()` does."""
    reads.track(result := function(*args, **kwargs))
    return result


def _report_own_code(trace: Trace, target: Any, arguments: Sequence[Any]) -> None:
    """A class, or a function that is cached or has no source, reads all that its code names."""
    for argument in arguments:  # `type` would tell a proxy from a number there
        traced_numbers.look_at(argument)
    overloads = getattr(target, "registry", {}).values() if isinstance(target, types.FunctionType) else ()
    roots, names = [target, *overloads, *arguments], frozenset([] if isinstance(target, type) else ["forward"])
    reads_of(trace).survey(roots, names)
    trace.stale.read_reachable([] if dataclasses.is_dataclass(target) else roots, names)


def _report_library(trace: Trace, target: Any, arguments: Sequence[Any]) -> None:
    """A library's function reads the whole of each argument. A method reads its owner too, unless it writes it."""
    reads, module = reads_of(trace), getattr(target, "__module__", None)
    if (target is eval or target is exec) and arguments:
        _report_text(reads, *arguments)
    owner = target.__self__ if isinstance(target, types.BuiltinMethodType | types.MethodWrapperType) else None
    owner, name = None if isinstance(owner, types.ModuleType) else owner, getattr(target, "__name__", "")
    if module != "logging":  # a log may show stale state
        _report_state(trace, owner, name, arguments)
    if name in _HANDING_ON and isinstance(owner, dict | list):
        reads.parts(owner)
        owner = None
    given = arguments if name in models.WRITERS else [owner, *arguments]
    # Python's own functions look into an item only through a function that they are given.
    is_shallow = module in (None, "builtins", "itertools", "math") and not any(map(_is_opaque, given))
    for argument in given:
        reads.use(argument, deeply=not is_shallow)
    if not is_shallow or target is map or target is filter:  # which may call a module
        reads.survey([each for each in given if isinstance(each, torch.nn.Module)], frozenset(["forward"]))


def _is_opaque(value: object) -> bool:
    """Whether a value is a function that will not report its own reads."""
    is_followed = isinstance(value, types.FunctionType) and is_rewritten(value)
    return callable(value) and not (is_followed or isinstance(value, torch.nn.Module | torch.Tensor))


def _report_state(trace: Trace, owner: object, name: str, arguments: Sequence[Any]) -> None:
    """Tells the record of stale state what the library's function or method `name` reads and writes."""
    if name == "setdefault" and isinstance(owner, dict) and is_plain(arguments[0]):
        if not isinstance(arguments[-1], list | dict | set):  # whose contents are watched in its place
            note_read(trace, owner, arguments[0], is_lookup=True)
        return
    if owner is None and arguments and arguments[0] is os.environ and name in (*models.WRITERS, "pop", "setdefault"):
        trace.stale.update(os.environ, WHOLE if name in models.WRITERS else arguments[1])
    elif owner is not None and (name in models.WRITERS or (isinstance(owner, torch.Tensor) and name.endswith("_"))):
        trace.stale.update(owner, WHOLE)
        if name in models.RESETTERS:
            trace.stale.assign(owner, WHOLE)
    else:
        trace.stale.read_all(owner)
    if not (name in KEEPERS and isinstance(owner, list | set | collections.deque)):
        for argument in arguments:
            trace.stale.read_all(argument)


def _report_text(reads: Reads, source: Any, *namespaces: Any) -> None:
    """What `eval` runs is a helper without source, which sees its caller's names unless it is given others."""
    frame = users_frame()
    assert frame
    code = source if isinstance(source, types.CodeType) else compile(source.lstrip(), "<string>", "exec")
    reads.track(frame.f_globals)
    reads.evaluate(code, [x for x in namespaces if isinstance(x, Mapping)] or [frame.f_globals, frame.f_locals])


_HOOKS = vars(raising) | vars(statements) | vars(uses) | vars(accesses)
# The cell of the free variable through which rewritten code reaches every hook.
HOOKS = types.CellType(types.SimpleNamespace(**_HOOKS, call=call, repetitions=repetitions))
