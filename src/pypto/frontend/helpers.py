"""Extends the rewrite to each function that a kernel calls, at the moment it is called."""

from __future__ import annotations

import ast
import builtins
import functools
import sysconfig
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from pypto.frontend import source
from pypto.frontend.rewrite import ENTRY, HOOKS, Rewriter, rewrite_decorated
from pypto.frontend.syntax import Outline
from pypto.language import scalar
from pypto.language.state import statements, trace
from pypto.language.state.places import Mention, Name, Places

_LIBRARIES = {"pypto", "torch", "numpy", "pytest", "_pytest"}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


class Rewritten(NamedTuple):
    code: types.CodeType | None  # None if there is no source
    outline: Outline


class Entry(NamedTuple):
    """How a decorated function begins, in one trace."""

    first_values: Callable[[Collection[str]], dict[str, Any]]  # for names that it may read before it binds them
    outputs: frozenset[str]  # the names that stand for its results
    assign: Callable[[str, Any], Any]  # gives what such a name holds after it is bound to a value

    def start(self, mention: Mention) -> None:
        names = Places.named_in(mention)
        names.bind(self.first_values(names))


# Keyed by identity, because equal code objects may come from different files.
_rewritten: dict[tuple[int, frozenset[str] | None], Rewritten] = {}


def is_users(function: types.FunctionType) -> bool:
    filename = function.__code__.co_filename
    in_standard_library = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not in_standard_library and function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _extreme(builtin: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        values = list(args[0]) if len(args) == 1 else args
        if not kwargs and any(isinstance(value, scalar.SymbolicScalar) for value in values):
            return functools.reduce(symbolic, values)
        return builtin(values, **kwargs)

    return extreme


_min, _max = _extreme(builtins.min, scalar.min), _extreme(builtins.max, scalar.max)


def callee(target: Any) -> Any:
    """What to call in place of `target`."""
    if isinstance(target, types.FunctionType):
        return _rewrite(target) if is_users(target) else _rewrap(target)
    if isinstance(target, types.MethodType):
        return types.MethodType(callee(target.__func__), target.__self__)
    if type(target) is functools.partial:
        return functools.partial(callee(target.func), *target.args, **target.keywords)
    if target is builtins.min or target is builtins.max:
        return _min if target is builtins.min else _max
    call = getattr(type(target), "__call__", None)  # noqa: B004
    return (
        types.MethodType(_rewrite(call), target) if isinstance(call, types.FunctionType) and is_users(call) else target
    )


_hooks = types.CellType(types.SimpleNamespace(**vars(statements), callee=callee))


def rewritten(function: types.FunctionType, outputs: frozenset[str] | None = None) -> Rewritten:
    """With `outputs`, even none, the code begins by calling its `Entry`."""
    original = function.__code__
    if (key := (id(original), outputs)) not in _rewritten:
        tree, outline = source.find(original, function.__globals__), Outline([], [], {})
        if isinstance(tree, ast.FunctionDef):
            outline = Outline.of(tree)
        if isinstance(tree, ast.FunctionDef) and outputs is not None:
            tree = rewrite_decorated(tree, source.local_names(original), outputs)
        elif tree:
            tree = Rewriter().visit(tree)
        _rewritten[key] = Rewritten(source.recompile(tree, original, (HOOKS, ENTRY)) if tree else None, outline)
        weakref.finalize(original, _rewritten.pop, key, None)
    return _rewritten[key]


def _rewrite(function: types.FunctionType) -> types.FunctionType:
    original = function.__code__
    if HOOKS in original.co_freevars or "_pypto_function" in original.co_qualname:
        return function  # defined inside rewritten code
    entry: Entry | None = tracing.tracer.entering(function) if (tracing := trace.active()) else None
    code = rewritten(function, entry.outputs if entry else None).code
    if code is None:
        return function
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells |= {HOOKS: _hooks, ENTRY: types.CellType(entry)}
    return _with(function, code, tuple(cells[name] for name in code.co_freevars))


def _rewrap(wrapper: types.FunctionType) -> types.FunctionType:
    """A library's decorator, such as `pypto.options`, around the rewritten form of what it wraps."""
    inner = getattr(wrapper, "__wrapped__", None)
    if not isinstance(inner, types.FunctionType) or (replacement := callee(inner)) is inner:
        return wrapper
    cells = (types.CellType(replacement) if Name(x).get() is inner else x for x in wrapper.__closure__ or ())
    return _with(wrapper, wrapper.__code__, tuple(cells))


def _with(function: types.FunctionType, code: types.CodeType, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    changed = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    changed.__kwdefaults__ = function.__kwdefaults__
    return changed
