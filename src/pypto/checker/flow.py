"""Which operand elements each result element depends on, so that what is masked away is not blamed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pypto.backends.interpreter.formats import Array, cast
from pypto.backends.interpreter.scalars import evaluate
from pypto.checker.ledger import CLEAN
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FLOATS, FP32, MINIFLOATS, DataType
from pypto.ir.expr import Atom, Expr, Op, Var
from pypto.ir.opcodes import Rounding

FINITE, INFINITE, NAN = range(3)


def spread(node: ir.Tile, levels: Callable[[ir.Tile], Array], values: Mapping[ir.Tile, Array]) -> Array:
    """For each element of a computed tile, the greatest level among the operand elements that decide it."""
    match node:
        case ir.Elementwise(opcode="where", operands=(condition, chosen, other)):
            result = np.maximum(levels(condition), np.where(values[condition], levels(chosen), levels(other)))
        case ir.Elementwise():
            result = functools.reduce(np.maximum, map(levels, node.operands))
            if (absorbing := _absorbing(node)) is not None:
                for operand in node.operands:
                    result = np.where((values[operand] == absorbing) & (levels(operand) == CLEAN), CLEAN, result)
        case ir.Cast() | ir.Bitcast():
            result = levels(node.source)
        case ir.Concat():
            result = np.concatenate([levels(piece) for piece in node.pieces], node.axis)
        case ir.Reduce():
            result = _along(levels(node.source), node.axis)
        case ir.Scan():
            result = np.maximum.accumulate(levels(node.source), -1)
        case ir.Sort():
            result = _along(levels(node.source), -1)
        case ir.Matmul():
            result = np.maximum(_along(levels(node.a), -1), _along(levels(node.b), -2))
        case _:
            raise NotImplementedError(type(node).__name__)
    return np.broadcast_to(result, values[node].shape)


def _along(levels: Array, axis: int) -> Any:
    return levels.max(axis, keepdims=True, initial=CLEAN)


def _absorbing(node: ir.Elementwise) -> int | None:
    """The value that makes the other operand irrelevant. Floats have none: garbage may be NaN, and NaN * 0 is NaN."""
    if node.opcode in ("and", "mul") and not node.dtype.is_float:
        return 0
    return 1 if node.opcode == "or" and node.dtype is BOOL else None


def severity(values: Array, dtype: DataType) -> Array:
    """`FINITE`, `INFINITE` or `NAN` for each element."""
    if values.dtype.kind != "f" and dtype in FLOATS | MINIFLOATS:
        values = cast(values, dtype, FP32, Rounding.EVEN, False)
    return np.asarray(np.add(~np.isfinite(values), np.isnan(values), dtype=np.int8))


def scalar_code(expr: Expr, values: Mapping[Var, Any], codes: Mapping[Var, int]) -> int:
    """The code of an expression, given those of the variables that are not clean."""

    @functools.cache
    def of_atom(atom: Atom) -> int:
        if not isinstance(atom, Op):
            assert isinstance(atom, Var)
            return codes[atom]
        if any(isinstance(var, ir.Placeholder) for var in atom.vars):
            return max(map(of_sum, atom.args))
        if atom.kind == "select":
            condition, chosen, other = atom.args
            return max(of_sum(condition), of_sum(chosen if evaluate(condition, values) else other))
        # A clean argument that decides the result hides the rest, as a false `i < n` does `table[i] > 0`.
        decisive = {"mul": 0, "min": atom.low, "max": atom.high}.get(atom.kind)
        if any(of_sum(arg) == CLEAN and evaluate(arg, values) == decisive for arg in atom.args):
            return CLEAN
        return max(map(of_sum, atom.args))

    def of_sum(expr: Expr) -> int:
        return max((of_atom(atom) for atom, _ in expr.terms if not atom.vars.isdisjoint(codes)), default=CLEAN)

    return of_sum(expr)
