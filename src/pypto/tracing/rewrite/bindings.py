"""Rewrites a function so that reading a name that the path taken has not bound raises, as it does in Python.

Each such name gets a flag, which is an ordinary variable and so is carried like one.
"""

from __future__ import annotations

import ast
from typing import Any

from pypto.tracing.rewrite import syntax
from pypto.tracing.rewrite.syntax import HOOKS, assign, at, call, load

_BINDERS = (ast.Assign, ast.AnnAssign, ast.For, ast.Delete)  # that set flags


def _flag(name: str) -> str:
    return f"{HOOKS}bound_{name}"


def _bound_by(statement: Any) -> list[str]:
    return [each.id for each in syntax.targets_of(statement)] if isinstance(statement, _BINDERS) else []


def check_bindings(function: ast.FunctionDef, shared: set[str]) -> list[ast.stmt]:
    """Adds the flags to a function's body. Returns the statements that must begin it, once it is rewritten."""
    names = {x for each in syntax.own_statements(function.body) for x in _bound_by(each) if not x.startswith(HOOKS)}
    names &= syntax.LiveNames(function, shared).at_entry
    names -= shared | {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    for node in ast.walk(function) if names else ():  # a name that is bound in any other way gets no flag
        if isinstance(node, ast.NamedExpr | ast.withitem):
            target = node.target if isinstance(node, ast.NamedExpr) else node.optional_vars
            names.difference_update(syntax.bound_names([target] if target else []))
        names -= {getattr(node, "asname", None) or getattr(node, "name", None), *getattr(node, "names", ())}

    def flags(statement: ast.stmt) -> list[ast.stmt]:
        is_bound = ast.Constant(not isinstance(statement, ast.Delete))
        return [assign(_flag(name), is_bound) for name in _bound_by(statement) if name in names]

    if names:
        function.body = _with_checked_loads(function.body, names)
        syntax.after_bindings(function.body, flags)
    return [at(function, assign(_flag(x), call(HOOKS, "is_bound", syntax.mention([load(x)])))) for x in sorted(names)]


def _with_checked_loads(node: Any, names: set[str]) -> Any:
    """Returns a node, or a list of them, with each of the function's own loads of `names` checked."""
    if isinstance(node, list):
        return [_with_checked_loads(each, names) for each in node]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
        return at(node, call(HOOKS, "bound", ast.Constant(node.id), load(_flag(node.id)), node))
    is_apart = isinstance(node, (*syntax.DEFINITIONS, ast.Lambda, ast.pattern)) or hasattr(node, "generators")
    if isinstance(node, ast.AST) and not is_apart:
        for part, value in ast.iter_fields(node):
            setattr(node, part, _with_checked_loads(value, names))
    return node
