"""The Python that Ascend's front ends refuse, found in the syntax trees of a kernel and its helpers."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from pypto.ir.location import Location

Use = tuple[str, str, Location]  # a row of `differences.toml`, the name for its message, and the place

_ROWS: dict[type, str] = {
    ast.With: "with",
    **dict.fromkeys([ast.Try, ast.TryStar], "try"),
    **dict.fromkeys([ast.Import, ast.ImportFrom], "import"),
    **dict.fromkeys([ast.Global, ast.Nonlocal], "outer_name"),
    ast.NamedExpr: "walrus",
    ast.GeneratorExp: "generator_expression",
}
_NOT_IN_OLD_IR = {ast.While: "while", ast.Break: "break", ast.Continue: "continue", ast.FunctionDef: "def"}


class Syntax:
    """What the source of one trace's functions shows. `new_ir` says which of Ascend's front ends would read it."""

    def __init__(self, new_ir: bool = True) -> None:
        self._new_ir, self._uses = new_ir, list[Use]()
        self._logic: dict[tuple[str, int], str] = {}  # the lines that have `and` or its like, and which
        self._plain: set[tuple[str, int]] = set()  # the lines of the helpers that Ascend runs as plain Python

    def read(self, function: ast.FunctionDef | ast.Lambda, start: Location, is_kernel: bool = False) -> None:
        nodes = list(_own_nodes(function))
        is_plain = not is_kernel and (not self._new_ir or _is_left_to_python(function, nodes))
        if is_plain:
            self._plain |= {(start.file, line) for line in range(function.lineno, (function.end_lineno or 0) + 1)}
        if is_kernel and (function.args.vararg or function.args.kwarg):
            self._uses.append(("star_parameter", "", start))
        parameters = {each.arg for each in function.args.args if "Tensor" in ast.unparse(each)}
        for node in nodes:
            place = start._replace(line=getattr(node, "lineno", start.line))
            if not is_plain:
                self._uses += [(row, name, place) for row, name in self._rows_of(node, is_kernel, parameters)]
            if operator := _logical_operator(node):
                self._logic.setdefault((place.file, place.line), operator)
            if isinstance(node, ast.FunctionDef):
                self.read(node, place._replace(function=node.name))

    def _rows_of(self, node: ast.AST, is_kernel: bool, parameters: set[str]) -> Iterator[tuple[str, str]]:
        if type(node) in _ROWS:
            yield _ROWS[type(node)], type(node).__name__.lower()
        if isinstance(node, ast.For) and node.orelse:
            yield "for_else", ""
        if isinstance(node, ast.Return) and is_kernel:
            yield "returned_result" if node.value else "early_return", ""
        if not self._new_ir and type(node) in _NOT_IN_OLD_IR:
            yield "old_front_end", f"`{_NOT_IN_OLD_IR[type(node)]}`"
        if not self._new_ir and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield from [("old_front_end", f"rebinding `{node.id}`")] * (node.id in parameters)

    def completed(self, noted: Iterable[Use]) -> Iterator[Use]:
        """Yields the uses that the source shows, and those of a trace that matter where they stand."""
        yield from self._uses
        for row, name, place in noted:
            if row == "symbolic_logic":  # the rewrite negates its own flags too
                name = self._logic.get((place.file, place.line), "")
            matters = {
                "symbolic_logic": bool(name),
                "branch_in_helper": self._is_plain(place) and (self._new_ir or "cond(" not in place.text),
                "decorated_helper": self._new_ir,
                "carried_name": not self._new_ir,
            }
            if matters.get(row, True):
                yield row, name, place

    def _is_plain(self, place: Location | None) -> bool:
        """Whether a line is in a plain helper, or in a function that one has called."""
        return place is not None and ((place.file, place.line) in self._plain or self._is_plain(place.caller))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes of a function's body, without the insides of the functions that it defines."""
    children = node.body if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node)
    for child in children:
        yield child
        if not isinstance(child, ast.FunctionDef):
            yield from _own_nodes(child)


def _is_left_to_python(helper: ast.FunctionDef | ast.Lambda, nodes: Iterable[ast.AST]) -> bool:
    is_method = any(each.arg in ("self", "cls") for each in helper.args.args[:1])
    return is_method or helper.args.kwarg is not None or any(isinstance(each, ast.Nonlocal) for each in nodes)


def _logical_operator(node: ast.AST) -> str:
    match node:
        case ast.BoolOp(op=op) | ast.UnaryOp(op=ast.Not() as op):
            return type(op).__name__.lower()
        case ast.IfExp():
            return "p if c else q"
        case ast.Compare(ops=[_, _, *_]):
            return "a < b < c"
    return ""
