"""Rewrites a function so that reading a name that the path taken has not bound raises, as it does in Python.

Each such name gets a flag, which is an ordinary variable and so is carried like one.
"""

from __future__ import annotations

import ast
from typing import Any

from pypto.tracing.rewrite.syntax import (
    BLOCKS,
    HOOKS,
    LiveNames,
    assign,
    bound_names,
    call,
    load,
    own_nodes,
    own_statements,
)

_BINDERS = (ast.Assign, ast.AnnAssign, ast.For, ast.Delete)


def _flag(name: str) -> str:
    return f"{HOOKS}bound_{name}"


def _targets(statement: Any) -> list[ast.Name]:
    if not isinstance(statement, _BINDERS) or (isinstance(statement, ast.AnnAssign) and not statement.value):
        return []
    nodes = own_nodes(getattr(statement, "targets", None) or [statement.target])  # type: ignore[union-attr]
    return [each for each in nodes if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)]


def check_bindings(function: ast.FunctionDef, shared: set[str]) -> list[ast.stmt]:
    """Changes the function's body. Returns the statements that must begin it, once it is rewritten."""
    statements = list(own_statements(function.body))
    plain = {target for each in statements for target in _targets(each)}
    names = {each.id for each in plain if not each.id.startswith(HOOKS)} & LiveNames(function, shared).at_entry
    names -= shared | {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    for node in ast.walk(function) if names else ():  # what binds a name in any other way sets no flag
        names -= {node.target.id} if isinstance(node, ast.NamedExpr) else set()
        names -= set(bound_names([node.optional_vars] if isinstance(node, ast.withitem) and node.optional_vars else []))
        names -= {getattr(node, "asname", None) or getattr(node, "name", None), *getattr(node, "names", ())}
    if names:
        function.body = _with_flags(function.body, names)
    mentions = ((name, ast.Lambda(ast.arguments([], [], None, [], [], None, []), load(name))) for name in sorted(names))
    firsts = (assign(_flag(name), call(HOOKS, "is_bound", mention)) for name, mention in mentions)
    return [ast.fix_missing_locations(ast.copy_location(each, function)) for each in firsts]


def _with_flags(block: list[Any], names: set[str]) -> list[Any]:
    done = []
    for node in block:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for part, value in ast.iter_fields(node):
                if part in BLOCKS:
                    setattr(node, part, _with_flags(value, names))
                elif part != "pattern":
                    setattr(node, part, _checking(value, names))
        is_bound = ast.Constant(not isinstance(node, ast.Delete))
        flags = [assign(_flag(each.id), is_bound) for each in _targets(node) if each.id in names]
        flags = [ast.fix_missing_locations(ast.copy_location(each, node)) for each in flags]
        if isinstance(node, ast.For):
            node.body[:0], flags = flags, []
        done += [node, *flags]
    return done


def _checking(node: Any, names: set[str]) -> Any:
    """Returns the expression, or list of them, with each of the function's own loads of `names` checked."""
    if isinstance(node, list):
        return [_checking(each, names) for each in node]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
        checked = call(HOOKS, "bound", ast.Constant(node.id), load(_flag(node.id)), node)
        return ast.fix_missing_locations(ast.copy_location(checked, node))
    if isinstance(node, ast.AST) and not isinstance(node, ast.Lambda) and not hasattr(node, "generators"):
        for part, value in ast.iter_fields(node):
            setattr(node, part, _checking(value, names))
    return node
