"""Extends the rewrite to each function that a kernel calls, at the moment it is called."""

from __future__ import annotations

import ast
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from pypto.language import recording
from pypto.tracing.control_flow.places import Mention, Name, Places
from pypto.tracing.introspection import is_users
from pypto.tracing.rewrite import source
from pypto.tracing.rewrite.control_statements import ENTRY, Rewriter, announce_carried, rewrite_decorated
from pypto.tracing.rewrite.object_uses import AccessRewriter
from pypto.tracing.rewrite.syntax import HOOKS, Outline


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
_rewritten: dict[tuple[int, frozenset[str] | None, bool], Rewritten] = {}


def rewritten(function: types.FunctionType, outputs: frozenset[str] | None = None, is_eager: bool = False) -> Rewritten:
    """Returns a function's rewritten code. With `outputs`, even an empty set, that begins by calling its `Entry`.

    For eager mode, in which every test has a value, the control flow stays as it is.
    """
    original = function.__code__
    if (key := (id(original), outputs, is_eager)) not in _rewritten:
        tree, outline = source.find(original, function.__globals__), Outline([], {})
        if isinstance(tree, ast.FunctionDef):
            outline = Outline.of(tree)
        if tree and is_eager:
            announce_carried(tree)
        tree = tree and AccessRewriter().visit(tree)
        if isinstance(tree, ast.FunctionDef) and outputs is not None:
            tree = rewrite_decorated(tree, source.local_names(original), outputs, is_eager)
        elif tree and not is_eager:
            tree = Rewriter().visit(tree)
        _rewritten[key] = Rewritten(source.recompile(tree, original, (HOOKS, ENTRY)) if tree else None, outline)
        weakref.finalize(original, _rewritten.pop, key, None)
    return _rewritten[key]


def rewritten_form(
    function: types.FunctionType, entering: Callable[[types.FunctionType], Entry | None], hooks: types.CellType
) -> types.FunctionType:
    """Returns the rewritten function, or `function` if it has no source, or is a library's and wraps no user's."""
    original = function.__code__
    if is_users(function):
        entry = entering(function)
        is_eager = bool(recording.current().evaluator)
        if (code := rewritten(function, entry.outputs if entry else None, is_eager).code) is None:
            return function
        cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
        cells |= {HOOKS: hooks, ENTRY: types.CellType(entry)}
        return _with(function, code, tuple(cells[name] for name in code.co_freevars))
    # A library's decorator, such as `pypto.options`, goes around the rewritten form of what it wraps.
    inner = getattr(function, "__wrapped__", None)
    if not isinstance(inner, types.FunctionType) or source.is_rewritten(inner):
        return function
    closure = function.__closure__ or ()
    if not any(Name(x).get() is inner for x in closure) or (new := rewritten_form(inner, entering, hooks)) is inner:
        return function
    return _with(function, original, tuple(types.CellType(new) if Name(x).get() is inner else x for x in closure))


def _with(function: types.FunctionType, code: types.CodeType, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    changed = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    changed.__kwdefaults__ = function.__kwdefaults__
    return changed
