"""Sizes that have a name, such as `pypto.frontend.dynamic("n")`, and the axes that they stand for in a kernel."""

from __future__ import annotations

import weakref

from pypto.ir import expr as ex
from pypto.ir.expr import Expr, Var
from pypto.ir.nodes import MAX_EXTENT
from pypto.language import recording


class Symbol(Var):
    """A size with a name. In a kernel it stands for the axis that has that name, or else for `default`."""

    __slots__ = ("default",)

    def __init__(self, name: str, default: int = 0) -> None:
        super().__init__(name, -MAX_EXTENT, MAX_EXTENT)
        self.default = default


_symbols: weakref.WeakValueDictionary[str, Symbol] = weakref.WeakValueDictionary()


def named(name: str) -> Symbol:
    return _symbols.setdefault(name, Symbol(name))


def symbols_in(expr: Expr) -> list[Symbol]:
    return [var for var in expr.vars if isinstance(var, Symbol)]


def bound(expr: Expr) -> Expr:
    """Returns `expr` with the kernel's sizes in place of named ones, for use in a node."""
    if (recorder := recording.active()) and expr.vars:
        expr = expr.substitute({x: recorder.scalars.symbols.get(x, ex.as_expr(x.default)) for x in symbols_in(expr)})
        recorder.scalars.require_in_scope(expr)
    return expr
