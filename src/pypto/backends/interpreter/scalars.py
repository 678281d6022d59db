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
    return _of_sum(expr, values, {})


def _of_sum(expr: Expr, values: Mapping[Var, Any], done: dict[Op, Any]) -> Any:
    total = np.int64(expr.const)
    for atom, weight in expr.terms:
        total = total + np.int64(weight) * _of_atom(atom, values, done)
    return total


def _of_atom(atom: Atom, values: Mapping[Var, Any], done: dict[Op, Any]) -> Any:
    if not isinstance(atom, Op):
        assert isinstance(atom, Var)
        return values[atom]
    if atom not in done:
        done[atom] = _FUNCTIONS[atom.kind](*(_of_sum(arg, values, done) for arg in atom.args))
    return done[atom]
