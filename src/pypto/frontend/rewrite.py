"""Rewrites a function so that its control flow asks, as it runs, whether a value is symbolic.

Python still does the running. The hooks are those of `frontend.control`, reached through the free variable
`_pypto_`. A statement hands its hook `lambda: (a, b)` for the names that it assigns: that makes them cells, which
the hook can read and rebind.
"""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pypto.frontend.source import Definition

HOOKS = "_pypto_"
_RESULT = "_pypto_result"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes, and those below them that belong to the same function."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            yield from own_nodes(ast.iter_child_nodes(node))


def assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {x.id for x in own_nodes(nodes) if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}


def _reads(node: ast.AST) -> Counter[str]:
    names = [x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)]
    names += [x.target for x in ast.walk(node) if isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name)]
    return Counter(name.id for name in names)


def _inherited_names(block: Sequence[ast.stmt]) -> set[str]:
    """The names that `block` may read before it has assigned them."""
    inherited: set[str] = set()
    assigned: set[str] = set()
    for statement in block:
        inherited |= _inherited_by(statement) - assigned
        if isinstance(statement, ast.Assign):
            assigned |= assigned_names(statement.targets)
    return inherited


def _inherited_by(statement: ast.stmt) -> set[str]:
    """Looks into nested blocks: their temporaries are not merged where they end, so outer blocks must skip them too."""
    if not isinstance(statement, ast.For | ast.If | ast.While | ast.With):
        return set(_reads(statement))
    body, orelse = statement.body, getattr(statement, "orelse", [])
    header = _reads(statement) - sum(map(_reads, body + orelse), Counter[str]())
    targets = assigned_names([statement.target]) if isinstance(statement, ast.For) else set()
    return set(header) | (_inherited_names(body) - targets) | _inherited_names(orelse)


def _shared_names(function: ast.AST) -> set[str]:
    return {name for node in ast.walk(function) if isinstance(node, ast.Nonlocal) for name in node.names}


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _call(owner: str, method: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(_load(owner), method, ast.Load()), list(args), [])


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _lambda(body: ast.expr, *parameters: str) -> ast.expr:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), body)


def _can_defer(*nodes: ast.expr) -> bool:
    """Whether the expressions mean the same inside a lambda."""
    bound_to_frame = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
    parts = [part for node in nodes for part in ast.walk(node)]
    return not any(isinstance(x, bound_to_frame) or (isinstance(x, ast.Name) and x.id == "super") for x in parts)


def _ends_in_return(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _ends_in_return(last.body) and _ends_in_return(last.orelse)
    return isinstance(last, ast.Return)


def _single_exit(block: list[ast.stmt]) -> list[ast.stmt]:
    """Turns each `return` that ends a path into an assignment, so that the arms of an `if` can both be recorded."""
    for position, statement in enumerate(block):
        rest = block[position + 1 :]
        if isinstance(statement, ast.Return):
            result = _assign(_RESULT, statement.value or ast.Constant(None))
            return [*block[:position], ast.copy_location(result, statement)]
        if isinstance(statement, ast.If) and (
            not rest or any(map(_ends_in_return, (statement.body, statement.orelse)))
        ):
            statement.body, statement.orelse = (
                _single_exit(statement.body + rest),
                _single_exit(statement.orelse + rest),
            )
            return block[: position + 1]
    return block


class Rewriter(ast.NodeTransformer):
    def __init__(self, root: Definition) -> None:
        loops = [node for node in ast.walk(root) if isinstance(node, ast.For)]
        self._watched = _shared_names(root).union(*(assigned_names(loop.body) for loop in loops))
        self._numbers = itertools.count()
        self._reads: Counter[str] = Counter()
        self._shared: set[str] = set()
        self._loop: str | None = None

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        result: ast.AST | list[ast.AST] = super().visit(node)
        for new in result if isinstance(result, list) else [result]:
            if new is not node:
                ast.copy_location(new, node)
                # A hook is blamed on the first line of its statement.
                new.end_lineno, new.end_col_offset = node.lineno, node.col_offset  # type: ignore[attr-defined]
        return result

    def _cells(self, statement: ast.For | ast.If) -> ast.expr:
        """The names that `statement` may rebind, less the temporaries that nothing else can see."""
        inside, inherited = _reads(statement), _inherited_names(statement.body) | _inherited_names(statement.orelse)
        names = {x for x in assigned_names([statement]) if x in inherited or self._reads[x] > inside[x]} | self._shared
        return _lambda(ast.Tuple([_load(name) for name in sorted(names)], ast.Load()))

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(isinstance(each, ast.Return) for each in own_nodes(node.body[:-1])) or isinstance(node.body[-1], ast.If):
            start, end = _assign(_RESULT, ast.Constant(None)), ast.Return(_load(_RESULT))
            node.body = [ast.copy_location(start, node), *_single_exit(node.body), ast.copy_location(end, node)]
        outer = self._reads, self._shared, self._loop
        self._reads, self._shared, self._loop = _reads(node), self._shared | _shared_names(node), None
        self.generic_visit(node)
        self._reads, self._shared, self._loop = outer
        return node

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        name, cells = f"_pypto_if{next(self._numbers)}", self._cells(node)
        self.generic_visit(node)
        return [
            _assign(name, _call(HOOKS, "Conditional", node.test, cells)),
            ast.If(_call(name, "then"), node.body, []),
            ast.If(_call(name, "otherwise"), node.orelse or [ast.Pass()], []),
            ast.Expr(_call(name, "end")),
        ]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        name, cells = f"_pypto_for{next(self._numbers)}", self._cells(node)
        outer, self._loop = self._loop, name
        self.generic_visit(node)
        self._loop = outer
        start = _assign(name, _call(HOOKS, "Iteration", node.iter, cells))
        return [start, ast.For(node.target, _load(name), node.body, node.orelse)]

    def visit_While(self, node: ast.While) -> ast.AST:
        outer, self._loop = self._loop, None
        self.generic_visit(node)
        self._loop = outer
        return node

    def visit_Continue(self, node: ast.Continue) -> list[ast.stmt]:
        return [ast.Expr(_call(self._loop, "continuing")), node] if self._loop else [node]

    def visit_Name(self, node: ast.Name) -> ast.expr:
        watched = isinstance(node.ctx, ast.Load) and node.id in self._watched
        return _call(HOOKS, "read", ast.Constant(node.id), node) if watched else node

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return [node]
        return [ast.Expr(self.visit_Name(ast.Name(node.target.id, ast.Load()))), node]

    def visit_Match(self, node: ast.Match) -> ast.AST:
        patterns = [case.pattern for case in node.cases]  # their names must stay names
        for case in node.cases:
            case.pattern = ast.MatchAs()
        self.generic_visit(node)
        for case, pattern in zip(node.cases, patterns, strict=True):
            case.pattern = pattern
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = ast.copy_location(_call(HOOKS, "callee", node.func), node.func)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(HOOKS, "negate", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        can_defer = _can_defer(node.body, node.orelse)
        self.generic_visit(node)
        return _call(HOOKS, "choose", node.test, _lambda(node.body), _lambda(node.orelse)) if can_defer else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        can_defer = _can_defer(*node.values[1:])
        self.generic_visit(node)
        *leading, result = node.values
        for value in reversed(leading):
            result = _call(HOOKS, "both" if isinstance(node.op, ast.And) else "either", value, _lambda(result))
        return result if can_defer else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        can_defer = _can_defer(*node.comparators[1:])
        self.generic_visit(node)
        return self._chain(node.left, node.ops, node.comparators) if can_defer else node

    def _chain(self, left: ast.expr, operators: list[ast.cmpop], others: list[ast.expr]) -> ast.expr:
        """`a < b < c` as `a < b and b < c`, with `b` evaluated once."""
        if len(operators) == 1:
            return ast.Compare(left, operators, others)
        a, b = (f"_pypto_operand{next(self._numbers)}" for _ in range(2))
        rest = _lambda(self._chain(_load(b), operators[1:], others[1:]))
        body = _call(HOOKS, "both", ast.Compare(_load(a), operators[:1], [_load(b)]), rest)
        return ast.Call(_lambda(body, a, b), [left, others[0]], [])
