"""Extends the rewrite to each function that a kernel calls, at the moment it is called."""

from __future__ import annotations

import ast
import builtins
import functools
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from pypto.frontend import control, source
from pypto.frontend.rewrite import HOOKS, Rewriter
from pypto.frontend.syntax import Outline
from pypto.frontend.values import content_of
from pypto.language import scalar

_LIBRARIES = {"pypto", "torch", "numpy", "pytest", "_pytest"}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


class Rewritten(NamedTuple):
    code: types.CodeType | None  # None if there is no source
    outline: Outline


# Keyed by identity, because equal code objects may come from different files.
_rewritten: dict[int, Rewritten] = {}


class _Reached(threading.local):
    callback: Callable[[types.FunctionType], None] | None = None


reached = _Reached()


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


_hooks = types.CellType(types.SimpleNamespace(**vars(control), callee=callee))


def rewritten(function: types.FunctionType) -> Rewritten:
    original = function.__code__
    if id(original) not in _rewritten:
        tree = source.find(original, function.__globals__)
        outline = Outline.of(tree) if isinstance(tree, ast.FunctionDef) else Outline([], {})
        code = source.recompile(Rewriter().visit(tree), original, (HOOKS,)) if tree else None
        _rewritten[id(original)] = Rewritten(code, outline)
        weakref.finalize(original, _rewritten.pop, id(original), None)
    return _rewritten[id(original)]


def _rewrite(function: types.FunctionType) -> types.FunctionType:
    original = function.__code__
    if HOOKS in original.co_freevars or "_pypto_function" in original.co_qualname:
        return function  # defined inside rewritten code
    if reached.callback:
        reached.callback(function)
    code = rewritten(function).code
    if code is None:
        return function
    cells = {**dict(zip(original.co_freevars, function.__closure__ or (), strict=True)), HOOKS: _hooks}
    return _with(function, code, tuple(cells[name] for name in code.co_freevars))


def _rewrap(wrapper: types.FunctionType) -> types.FunctionType:
    """A library's decorator, such as `pypto.options`, around the rewritten form of what it wraps."""
    inner = getattr(wrapper, "__wrapped__", None)
    if not isinstance(inner, types.FunctionType) or (replacement := callee(inner)) is inner:
        return wrapper
    cells = (types.CellType(replacement) if content_of(x) is inner else x for x in wrapper.__closure__ or ())
    return _with(wrapper, wrapper.__code__, tuple(cells))


def _with(function: types.FunctionType, code: types.CodeType, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    changed = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    changed.__kwdefaults__ = function.__kwdefaults__
    return changed
