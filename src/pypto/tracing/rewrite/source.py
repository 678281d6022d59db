"""Finds the syntax tree of a function, and compiles a changed one as if it stood in the same place."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import dis
import functools
import inspect
import itertools
import linecache
import weakref
from types import CodeType, FunctionType
from typing import Any

from pypto.ir.location import Location
from pypto.language.recording import warn_now
from pypto.tracing.rewrite.syntax import inner_statements

Definition = ast.FunctionDef | ast.Lambda

_MARKED = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst, *dis.hascompare, dis.opmap["BINARY_OP"]}


class _File:
    """The text of a module as it is now, which may not be what was imported."""

    def __init__(self, lines: tuple[str, ...]) -> None:
        self._lines = lines
        self._tree = ast.parse("".join(lines))

    @functools.cached_property
    def _functions(self) -> dict[tuple[str, int], ast.FunctionDef]:
        found, pending = {}, list[ast.AST](self._tree.body)
        while pending:
            node = pending.pop()
            pending += inner_statements(node)
            if isinstance(node, ast.FunctionDef):
                found[node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node
        return found

    @functools.cached_property
    def _lambdas(self) -> list[ast.Lambda]:
        return [node for node in ast.walk(self._tree) if isinstance(node, ast.Lambda)]

    @functools.cached_property
    def _codes(self) -> set[CodeType]:
        codes = [compile("".join(self._lines), "<source>", "exec", dont_inherit=True)]
        for code in codes:
            codes += [const for const in code.co_consts if isinstance(const, CodeType)]
        return set(codes)

    def tree_of(self, code: CodeType) -> Definition | None:
        if code.co_name == "<lambda>":
            on_line = (node for node in self._lambdas if node.lineno == code.co_firstlineno)
            return copy.deepcopy(next((node for node in on_line if _resembles(node, code)), None))
        node = self._functions.get((code.co_name, code.co_firstlineno))
        return self._fresh(node) if node and (code in self._codes or _resembles(node, code)) else None

    def _fresh(self, node: ast.FunctionDef) -> ast.FunctionDef:
        """Copies a tree by parsing its lines again, which is many times quicker than a deep copy."""
        head = ("if 1:" if node.col_offset else "") + "\n" * (node.lineno - 1)
        text = head + "".join(self._lines[node.lineno - 1 : node.end_lineno])
        return next(each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.FunctionDef))


_file = functools.lru_cache(maxsize=32)(_File)


def find(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """Returns a new copy of the tree that `code` was compiled from, if its source is still to be had."""
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return None
    for is_stale in (False, True):
        if is_stale:  # the module may have been reloaded since its lines were read
            linecache.checkcache(code.co_filename)
        if not (lines := tuple(linecache.getlines(code.co_filename, namespace))) and not is_stale:
            return None
        with contextlib.suppress(SyntaxError):  # the file is being edited
            if tree := _file(lines).tree_of(code):
                return tree
    if code.co_name != "<lambda>":
        message = f"the source of `{code.co_name}` changed after it was loaded, so it runs as plain Python"
        warn_now(message, Location(code.co_filename, code.co_firstlineno, code.co_name))
    return None


def local_names(code: CodeType) -> set[str]:
    """Returns the variables of a function, other than its parameters."""
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return {*code.co_varnames, *code.co_cellvars} - set(code.co_varnames[:count])


def _resembles(node: Definition, code: CodeType) -> bool:
    """Whether `code` came from `node`, though a tool such as pytest may have rewritten its assertions."""
    asserts = [each for each in ast.walk(node) if isinstance(each, ast.Assert)]
    ignored = {line for each in asserts for line in range(each.lineno, (each.end_lineno or 0) + 1)}
    return _fingerprint(recompile(node, code), ignored) == _fingerprint(code, ignored)


def _fingerprint(code: CodeType, ignored: set[int]) -> set[tuple[object, ...]]:
    """Returns the names, constants and operators of some code, each with its line and column."""
    marks = set()
    for step in dis.get_instructions(code):
        line, _, column, _ = step.positions or dis.Positions()
        if isinstance(step.argval, CodeType):
            marks |= _fingerprint(step.argval, ignored) if step.argval.co_flags & inspect.CO_OPTIMIZED else set()
        elif line and line not in ignored and step.argval is not None and step.opcode in _MARKED:
            parts = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            marks |= {(line, column, repr(part)) for part in parts}
    return marks


def recompile(node: Definition, like: CodeType, extra: tuple[str, ...] = ()) -> CodeType:
    """Compiles `node` with the free variables of `like` and `extra`, in its class, under its name."""
    node = copy.copy(node)
    node.args = copy.copy(node.args)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.FunctionDef):
        node.name, node.decorator_list = "_pypto_function", []  # so that recursion finds what it found before
    inner: ast.stmt = node if isinstance(node, ast.FunctionDef) else ast.Expr(node)
    path = like.co_qualname.split(".")
    classes = [name for name, after in itertools.pairwise(path) if "<locals>" not in (name, after)]
    outer = f"def outer({', '.join({*like.co_freevars, *extra} - {'__class__'})}):\n"
    if classes and classes[-1].isidentifier():  # private names are mangled with the name of their class
        outer += "" if classes[-1] in like.co_freevars else f" global {classes[-1]}\n"
        outer += f" class {classes[-1]}:\n "
    module = ast.parse(outer + " pass")
    *_, holder = (each for each in ast.walk(module) if isinstance(each, ast.FunctionDef | ast.ClassDef))
    holder.body = [inner]
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name not in ("_pypto_function", "<lambda>"):
        code = [const for const in code.co_consts if isinstance(const, CodeType)][-1]
    return _registered(code.replace(co_name=like.co_name, co_qualname=like.co_qualname))


# By identity, because equal code may come straight from a file.
_recompiled: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


def _registered(code: CodeType) -> CodeType:
    _recompiled[id(code)] = code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _registered(inner)
    return code


def is_rewritten(function: FunctionType) -> bool:
    """Whether `recompile` made a function, or the function that it was defined in."""
    return id(function.__code__) in _recompiled
