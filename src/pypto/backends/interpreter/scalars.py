"""The value of a scalar expression, for one position or for a grid of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pypto.ir.expr import Atom, Expr, Op, OpKind, Var


def _divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b  # NumPy gives 0 for a zero divisor, as the IR does


_FUNCTIONS: dict[OpKind, Callable[..., Any]] = {
    "mul": np.multiply,
    "div": _divide,
    "mod": np.fmod,
    "min": lambda *args: functools.reduce(np.minimum, args),
    "max": lambda *args: functools.reduce(np.maximum, args),
    "nonneg": lambda a: np.int64(1) * (a >= 0),
    "zero": lambda a: np.int64(1) * (a == 0),
    "select": np.where,
}


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """An int64, or an array of them if any variable's value is one."""

    @functools.cache
    def of_atom(atom: Atom) -> Any:
        if isinstance(atom, Op):
            return _FUNCTIONS[atom.kind](*map(of_sum, atom.args))
        assert isinstance(atom, Var)
        return values[atom]

    def of_sum(expr: Expr) -> Any:
        return sum((np.int64(weight) * of_atom(atom) for atom, weight in expr.terms), np.int64(expr.const))

    return of_sum(expr) if expr.terms else np.int64(expr.const)
