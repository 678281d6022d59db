"""Rewrites a function so that its control flow asks, as it runs, whether a value is symbolic.

Python still does the running, and the hooks in `control_flow/statements.py` tell it which arms to run:

    if n > 0:           _pypto_if0 = _pypto_.conditional(n > 0, lambda: (y,), lambda: (n, x, y))
        y = x           if _pypto_if0.then():
                            with _pypto_if0:
                                y = x
                        if _pypto_if0.otherwise():
                            pass
                        _pypto_if0.end()

The first lambda mentions the names that the statement may rebind, and the second all that it uses.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Collection
from typing import Any

from pypto.tracing.rewrite import syntax
from pypto.tracing.rewrite.bindings import check_bindings
from pypto.tracing.rewrite.jumps import LoopJump, StoppingLoop, is_endless, remove_jumps
from pypto.tracing.rewrite.syntax import HOOKS, LiveNames, assign, at, call, lambda_, load, mention, own_statements

ENTRY = "_pypto_entry"

_MAX_BLOCKS = 18  # Python compiles no more than 20 nested loops, `with`s and `try`s


class _Watched(ast.With):
    """An arm or a loop's body, inside a `with` through which its statement sees an exception."""


def _watched(name: str, body: list[ast.stmt]) -> list[ast.stmt]:
    return [ast.copy_location(_Watched([ast.withitem(load(name))], body), body[0])]


def _blocks_opened_by(node: ast.AST) -> int:
    if isinstance(node, ast.With):
        return len(node.items)
    return 3 if isinstance(node, ast.Try | ast.TryStar) else int(isinstance(node, ast.For | ast.While))


def _fit_blocks(block: list[Any], depth: int) -> int:
    """Unwraps the outermost `_Watched` bodies where they nest too deep, as a long `elif` does. Returns the height."""
    height = 0
    for position, node in enumerate(block):
        if isinstance(node, syntax.DEFINITIONS):
            continue
        own = _blocks_opened_by(node)
        below = depth if isinstance(node, _Watched) else depth + own
        inner = max(_fit_blocks(getattr(node, part, []), below) for part in syntax.BLOCKS)
        if isinstance(node, _Watched) and depth + own + inner > _MAX_BLOCKS:
            block[position], own = ast.copy_location(ast.If(ast.Constant(True), node.body, []), node), 0
        height = max(height, own + inner)
    return height


def _shared_names(function: ast.FunctionDef) -> set[str]:
    """Returns the names that a function, or one inside it, declares `nonlocal`."""
    statements = list(own_statements(function.body))
    own = {name for node in statements if isinstance(node, ast.Nonlocal) for name in node.names}
    return own.union(*(_shared_names(node) for node in statements if isinstance(node, ast.FunctionDef)))


def _can_defer(*nodes: ast.expr) -> bool:
    """Whether the expressions mean the same inside a lambda."""
    bound_to_frame = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
    parts = [part for node in nodes for part in ast.walk(node)]
    return not any(isinstance(x, bound_to_frame) or (isinstance(x, ast.Name) and x.id == "super") for x in parts)


def rewrite_decorated(
    function: ast.FunctionDef, locals_: Collection[str], outputs: Collection[str], is_eager: bool
) -> ast.FunctionDef:
    """Rewrites a function whose `Entry` gives names their first values, and sees each value bound to `outputs`."""

    def reports(statement: ast.stmt) -> list[ast.stmt]:
        names = dict.fromkeys(x.id for x in syntax.targets_of(statement) if isinstance(x.ctx, ast.Store))
        return [assign(x, call(ENTRY, "assign", ast.Constant(x), load(x))) for x in names if x in outputs]

    syntax.after_bindings(function.body, reports)
    unset = sorted({*outputs, *LiveNames(function, set()).at_entry.intersection(locals_)})
    rewritten: ast.FunctionDef = function if is_eager else Rewriter().visit(function)
    make_local = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1) for name in outputs]
    start = ast.Expr(call(ENTRY, "start", mention(map(load, unset))))
    rewritten.body[:0] = (at(function, each) for each in (*make_local, start))
    return rewritten


def _base_name(target: ast.AST) -> str:
    """Returns `state` for `state.sums[0]`."""
    return _base_name(target.value) if isinstance(target, ast.Attribute | ast.Subscript) else getattr(target, "id", "")


def announce_carried(tree: ast.AST) -> None:
    """Starts each `for` and function with a mention of the names whose older tensors it may replace, for eager mode."""
    for owner in [each for each in ast.walk(tree) if isinstance(each, ast.For | ast.FunctionDef)]:
        parts = list(syntax.own_nodes(owner.body))
        kinds = (ast.Attribute, ast.Subscript, *[ast.Name] * isinstance(owner, ast.For))
        targets = [each for each in parts if isinstance(each, kinds) and isinstance(vars(each)["ctx"], ast.Store)]
        targets += [each for each in parts if isinstance(each, ast.Attribute) and each.attr.endswith(("move", "_"))]
        if names := sorted(set(filter(None, map(_base_name, targets)))):
            owner.body.insert(0, at(owner, ast.Expr(call(HOOKS, "carrying", mention(map(load, names))))))


class Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._liveness: LiveNames
        self._shared: set[str] = set()
        self._watched: set[str] = set()  # the names that some loop or branch may rebind
        self._loop = ""  # the name of the innermost `ForStatement`
        self._mentioned: list[set[tuple[bool, str]]] = [set()]  # by each open statement: names, and strings

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        if result is not node and isinstance(node, ast.stmt | ast.expr):
            for new in result if isinstance(result, list) else [result]:
                if new is not node:
                    # A hook is blamed on the first line of its statement.
                    new.lineno = new.end_lineno = getattr(node, "lineno", 1)
                    new.col_offset = new.end_col_offset = getattr(node, "col_offset", 0)
        return result

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and node.value.isidentifier():  # it may name an attribute
            self._mentioned[-1].add((False, node.value))
        return node

    def _rewrite_inside(self, statement: ast.For | ast.If) -> tuple[ast.expr, ast.expr]:
        """Rewrites a statement's parts. Returns mentions of the names that it may rebind, and of all that it uses."""
        rebinds = [load(name) for name in sorted(self._liveness.names(statement))]
        self._mentioned.append(mentioned := set[tuple[bool, str]]())
        self.generic_visit(statement)
        self._mentioned.pop()
        self._mentioned[-1] |= mentioned
        uses = [load(text) if is_name else ast.Constant(text) for is_name, text in sorted(mentioned)]
        return mention(rebinds), mention(uses)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = [self.visit(each) if isinstance(each, ast.FunctionDef) else each for each in node.body]
        return node

    def visit_AsyncFunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        remove_jumps(node, self._numbers)
        first_flags = check_bindings(node, _shared_names(node))
        statements = [each for each in own_statements(node.body) if isinstance(each, ast.For | ast.If)]
        inner = copy.copy(self)
        inner._shared = self._shared | _shared_names(node)
        inner._liveness = LiveNames(node, inner._shared)
        inner._watched = self._watched.union(inner._shared, *map(inner._liveness.names, statements))
        inner.generic_visit(node)
        _fit_blocks(node.body, 0)
        node.body[:0] = first_flags
        return node

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        name, mentions = f"_pypto_if{next(self._numbers)}", self._rewrite_inside(node)
        return [
            assign(name, call(HOOKS, "conditional", node.test, *mentions)),
            ast.If(call(name, "then"), _watched(name, node.body), []),
            ast.If(call(name, "otherwise"), _watched(name, node.orelse) if node.orelse else [ast.Pass()], []),
            ast.Expr(call(name, "end")),
        ]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        name = f"_pypto_for{next(self._numbers)}"
        outer, self._loop = self._loop, name
        mentions = list(self._rewrite_inside(node))
        self._loop = outer
        if isinstance(node, StoppingLoop):
            mentions.append(lambda_(load(node.stop)))
            node.iter = call(HOOKS, "repetitions", lambda_(load(node.stop))) if node.is_while else node.iter
        start = assign(name, call(HOOKS, "ForStatement", node.iter, *mentions))
        return [start, ast.For(node.target, load(name), _watched(name, node.body), node.orelse)]

    visit_StoppingLoop = visit_For

    def visit_Try(self, node: ast.Try | ast.TryStar) -> list[ast.stmt]:
        name = f"_pypto_try{next(self._numbers)}"
        self.generic_visit(node)
        for block in (*(handler.body for handler in node.handlers), *filter(None, [node.finalbody])):
            block.insert(0, ast.copy_location(ast.Expr(call(name, "handling")), block[0]))
        handled = [copy.deepcopy(handler.type) or load("BaseException") for handler in node.handlers]
        node.body.append(ast.Expr(call(name, "end")))
        return [assign(name, call(HOOKS, "Attempt", mention(handled))), node]

    visit_TryStar = visit_Try

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = ast.copy_location(call(HOOKS, "Managed", node.context_expr), node.context_expr)
        return node

    def visit_LoopJump(self, _: LoopJump) -> ast.stmt:
        return ast.Expr(call(self._loop, "jumping"))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        name, never_ends = f"_pypto_while{next(self._numbers)}", is_endless(node)
        self.generic_visit(node)
        if not never_ends:
            return [node]
        node.body.insert(0, ast.copy_location(ast.Expr(call(name, "begin_iteration")), node.test))
        return [assign(name, call(HOOKS, "Forecast")), node]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not node.id.startswith(HOOKS) and node.id != "super":
            self._mentioned[-1].add((True, node.id))
        watched = isinstance(node.ctx, ast.Load) and node.id in self._watched
        return call(HOOKS, "read", call(HOOKS, "loading", ast.Constant(node.id)), node) if watched else node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        patterns = [case.pattern for case in node.cases]  # their names must stay names
        for case in node.cases:
            case.pattern = ast.MatchAs()
        self.generic_visit(node)
        for case, pattern in zip(node.cases, patterns, strict=True):
            case.pattern = pattern
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return call(HOOKS, "negate", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        can_defer = _can_defer(node.body, node.orelse)
        self.generic_visit(node)
        return call(HOOKS, "choose", node.test, lambda_(node.body), lambda_(node.orelse)) if can_defer else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        can_defer = _can_defer(*node.values[1:])
        self.generic_visit(node)
        *leading, result = node.values
        for value in reversed(leading):
            result = call(HOOKS, "both" if isinstance(node.op, ast.And) else "either", value, lambda_(result))
        return result if can_defer else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        can_defer = _can_defer(*node.comparators[1:])
        self.generic_visit(node)
        return self._chain(node.left, node.ops, node.comparators) if can_defer else node

    def _chain(self, left: ast.expr, operators: list[ast.cmpop], others: list[ast.expr]) -> ast.expr:
        """Rewrites `a < b < c` as `a < b and b < c`, with `b` evaluated once."""
        if len(operators) == 1:
            return ast.Compare(left, operators, others)
        a, b = (f"_pypto_operand{next(self._numbers)}" for _ in range(2))
        rest = lambda_(self._chain(load(b), operators[1:], others[1:]))
        body = call(HOOKS, "both", ast.Compare(load(a), operators[:1], [load(b)]), rest)
        return ast.Call(lambda_(body, a, b), [left, others[0]], [])
