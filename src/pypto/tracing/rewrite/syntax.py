"""Makes nodes of a function's syntax tree, and finds the names that its statements bind and that are live."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

N = TypeVar("N", bound=ast.AST)

HOOKS = "_pypto_"  # the free variable that holds the hooks, and the start of every name that a rewrite adds
BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")  # the fields in which a statement has others
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_SCOPES = (*DEFINITIONS, ast.Lambda, ast.GeneratorExp)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def call(owner: str, method: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), list(args), [])


def assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def lambda_(body: ast.expr, *parameters: str) -> ast.expr:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), body)


def mention(values: Iterable[ast.expr]) -> ast.expr:
    """Returns `lambda: (a, b)`. That makes cells of the names in it, which a hook can then read and rebind."""
    return lambda_(ast.Tuple(list(values), ast.Load()))


def at(origin: ast.AST, node: N) -> N:
    """Gives a new node, and the new nodes inside it, the position of `origin`."""
    return ast.fix_missing_locations(ast.copy_location(node, origin))


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields the nodes, and those below them that belong to the same function."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            pending += list(ast.iter_child_nodes(node))[::-1]


def inner_statements(node: ast.AST) -> list[ast.AST]:
    return [each for part in BLOCKS for each in getattr(node, part, ())]


def own_statements(block: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields the statements, and those below them that belong to the same function."""
    for node in block:
        yield node
        if not isinstance(node, _SCOPES):
            yield from own_statements(inner_statements(node))


def bound_names(nodes: Iterable[ast.AST]) -> list[str]:
    return [part.id for part in own_nodes(nodes) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]


def after_bindings(block: list[Any], additions: Callable[[Any], Iterable[ast.stmt]]) -> None:
    """Inserts `additions(statement)` after each simple statement, and at the top of the body of each `for`."""
    done: list[ast.stmt] = []
    for node in block:
        done.append(node)
        if not inner_statements(node):
            done += (at(node, each) for each in additions(node))
        elif not isinstance(node, DEFINITIONS):
            for part in BLOCKS:
                after_bindings(getattr(node, part, []), additions)
            if isinstance(node, ast.For):
                node.body[:0] = (at(node, each) for each in additions(node))
    block[:] = done


def targets_of(statement: ast.stmt) -> list[ast.Name]:
    """Returns the names that a simple statement or the head of a `for` binds or deletes."""
    if isinstance(statement, ast.AnnAssign) and statement.value is None:
        return []
    nodes = own_nodes([statement.target if isinstance(statement, ast.For) else statement])
    return [each for each in nodes if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load)]


class Outline(NamedTuple):
    """What a function returns, and its assignments to its parameters."""

    returned: list[ast.expr]  # by the last statement
    rebound: dict[str, int]  # the first line that assigns to each parameter's name

    @classmethod
    def of(cls, function: ast.FunctionDef) -> Outline:
        parameters = {each.arg for each in function.args.posonlyargs + function.args.args}
        outline, last = cls([], {}), function.body[-1]
        for node in own_statements(function.body):
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
                for name in bound_names(node.targets if isinstance(node, ast.Assign) else [node.target]):
                    if name in parameters:
                        outline.rebound.setdefault(name, node.lineno)
        match last:
            case ast.Return(value=ast.Tuple(elts=values) | ast.List(elts=values)):
                outline.returned.extend(values)
            case ast.Return(value=ast.expr() as value) if not (isinstance(value, ast.Constant) and value.value is None):
                outline.returned.append(value)
        return outline

    @property
    def returned_names(self) -> list[str]:
        """The names that the last statement returns, if it returns only plain names."""
        names = [each.id for each in self.returned if isinstance(each, ast.Name)]
        return names if len(names) == len(self.returned) else []


class LiveNames:
    """For each `if` and `for` of one function, the names that it may rebind and that something may then read."""

    def __init__(self, function: ast.FunctionDef, shared: set[str]) -> None:
        self._shared = shared
        self._captured: set[str] = set()  # by inner functions, which may read them at any time
        self._facts: dict[ast.AST, tuple[set[str], set[str]]] = {}
        self._watched: dict[ast.stmt, set[str]] = {}
        self._assigned: dict[ast.stmt, set[str]] = {}
        self._at_jump: set[str] = set()  # live where a `break` or `continue` may lead
        self.at_entry = self._block(function.body, set())  # may be read before they are bound

    def names(self, statement: ast.If | ast.For) -> set[str]:
        assigned = self._assigned_in(statement)
        return assigned & (self._watched.get(statement, assigned) | self._captured) | self._shared

    def _assigned_in(self, statement: ast.stmt) -> set[str]:
        if statement not in self._assigned:
            if isinstance(statement, ast.If | ast.For):
                head = statement.test if isinstance(statement, ast.If) else statement.target
                inner = map(self._assigned_in, statement.body + statement.orelse)
                self._assigned[statement] = self._facts_of(head)[1].union(*inner)
            else:
                self._assigned[statement] = self._facts_of(statement)[1]
        return self._assigned[statement]

    def _facts_of(self, node: ast.AST) -> tuple[set[str], set[str]]:
        """Returns the names that a node reads or deletes, and those that it binds or deletes."""
        if node not in self._facts:
            used, bound = self._facts[node] = set(), set()
            for part in own_nodes([node]):
                if isinstance(part, ast.Name):
                    for names, other in ((used, ast.Store), (bound, ast.Load)):
                        if not isinstance(part.ctx, other):
                            names.add(part.id)
                elif isinstance(part, ast.AugAssign) and isinstance(part.target, ast.Name):
                    used.add(part.target.id)
                elif isinstance(part, _SCOPES + _COMPREHENSIONS):
                    inner = {each.id for each in ast.walk(part) if isinstance(each, ast.Name)}
                    is_deferred = any(isinstance(each, _SCOPES) for each in ast.walk(part))
                    (self._captured if is_deferred else used).update(inner)
        return self._facts[node]

    def _block(self, block: Sequence[ast.stmt], live: set[str]) -> set[str]:
        for statement in reversed(block):
            live = self._statement(statement, live)
        return live

    def _statement(self, node: ast.stmt, after: set[str]) -> set[str]:
        """Returns the names that are live before `node`. A `try` or a `match` counts as reading all its names."""
        match node:
            case ast.If():
                otherwise = self._block(node.orelse, after)
                self._watched[node] = after | otherwise
                return self._facts_of(node.test)[0] | self._block(node.body, after) | otherwise
            case ast.For():
                return self._loop(node, after)
            case ast.With():
                return self._block(node.body, after).union(*(self._facts_of(item)[0] for item in node.items))
            case ast.Assign():
                targets = [x for target in node.targets for x in getattr(target, "elts", [target])]
                return after - {x.id for x in targets if isinstance(x, ast.Name)} | self._facts_of(node)[0]
        may_jump = any(isinstance(each, ast.Break | ast.Continue) for each in own_statements([node]))
        return after | self._facts_of(node)[0] | (self._at_jump if may_jump else set())

    def _loop(self, node: ast.For, after: set[str]) -> set[str]:
        outer, (used, target) = self._at_jump, self._facts_of(node.target)
        top = after | self._block(node.orelse, after)
        while True:
            self._at_jump = top
            reads = self._block(node.body, top) - target | used
            if reads <= top:
                break
            top = top | reads
        self._watched[node], self._at_jump = top, outer
        return top | self._facts_of(node.iter)[0]
