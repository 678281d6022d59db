"""Finds the syntax tree of a function, and compiles a changed one as if it stood in the same place."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import inspect
import itertools
import linecache
from types import CodeType
from typing import Any

from pypto.ir.location import Location
from pypto.language.recorder import warn

Definition = ast.FunctionDef | ast.Lambda

_TELLING = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst, *dis.hascompare, dis.opmap["BINARY_OP"]}


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:  # the file is being edited
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found.setdefault((node.name, first), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
    return found


def find(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """A private copy of the tree that `code` was compiled from, if its source is still to be had."""
    text = "".join(linecache.getlines(code.co_filename, namespace))
    for node in _definitions(text).get((code.co_name, code.co_firstlineno), []):
        # pytest rewrites assertions, so their lines say nothing.
        asserts = [each for each in ast.walk(node) if isinstance(each, ast.Assert)]
        ignored = {line for each in asserts for line in range(each.lineno, (each.end_lineno or 0) + 1)}
        if _fingerprint(recompile(node, code), ignored) == _fingerprint(code, ignored):
            return copy.deepcopy(node)
    if text and code.co_name != "<lambda>":
        message = f"the source of `{code.co_name}` changed after it was loaded, so it runs as plain Python"
        warn(message, Location(code.co_filename, code.co_firstlineno, code.co_name))
    return None


def _fingerprint(code: CodeType, ignored: set[int]) -> set[tuple[int, str]]:
    """The names, constants and operators on each line."""
    marks = set()
    for step in dis.get_instructions(code):
        line = step.positions and step.positions.lineno
        if isinstance(step.argval, CodeType):
            marks |= _fingerprint(step.argval, ignored) if step.argval.co_flags & inspect.CO_OPTIMIZED else set()
        elif line and line not in ignored and step.argval is not None and step.opcode in _TELLING:
            parts = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            marks |= {(line, repr(part)) for part in parts}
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
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)
