"""The variables that stand for large scalar expressions, and the few questions that must see through them."""

from __future__ import annotations

from pypto.ir.expr import MAX_SIZE, Expr, Var

# Sizes of expressions. The first bounds the work for each operation on scalars, and the second a recursion.
_MAX_SEARCHED, _MAX_WRITTEN_OUT = 4 * MAX_SIZE, 600


class Intermediates:
    def __init__(self) -> None:
        self._values: dict[Var, Expr] = {}  # oldest first
        self._variables: dict[Expr, Var] = {}

    def add(self, var: Var, value: Expr) -> None:
        self._values[var], self._variables[value] = value, var

    def variable_for(self, value: Expr) -> Var | None:
        return self._variables.get(value)

    def cancelled(self, expr: Expr) -> Expr:
        """Returns the constant that a difference comes to, such as the length of a slice, or else `expr`.

        No older term can hide the youngest, so that one settles the matter unless it is an intermediate.
        """
        if len({weight > 0 for _, weight in expr.terms}) < 2:
            return expr
        rest = expr
        while rest.terms:
            youngest, weight = rest.terms[-1]
            if not isinstance(youngest, Var) or youngest not in self._values or rest.size > _MAX_SEARCHED:
                return expr
            rest = Expr(rest.const, rest.terms[:-1]) + self._values[youngest] * weight
        return rest

    def written_out(self, expr: Expr) -> Expr:
        """Returns `expr` with no intermediates, for use outside the kernel, as far as it stays manageable."""
        for var in reversed(self._values):
            if var in expr.vars and expr.size <= _MAX_WRITTEN_OUT:
                expr = expr.substitute({var: self._values[var]})
        return expr
