"""The non-linear atoms of scalar expressions."""

from __future__ import annotations

import functools

from pypto.backends.maths.lanes import L
from pypto.ir.dtype import INT64, UINT64
from pypto.ir.expr import Op


def compute(op: Op, args: list[L]) -> L:
    """Emits an atom from its arguments: scalars or vectors, of any one signed type."""
    first = args[0]
    match op.kind:
        case "mul":
            return first * args[1]
        case "min" | "max":
            return functools.reduce(lambda a, b: a.basic("smaller" if op.kind == "min" else "larger", b), args)
        case "nonneg" | "zero":
            return (first >= 0 if op.kind == "nonneg" else first.eq(0)).convert(first.dtype)
        case "select":
            return first.ne(0).where(args[1], args[2])
    name, divisor = "div" if op.kind == "div" else "fmod", args[1]
    if op.args[1].is_const and op.args[0].low >= 0 and op.args[1].const > 0 and first.dtype is INT64:
        return first.bitcast(UINT64).basic(name, divisor.bitcast(UINT64)).bitcast(INT64)
    if op.args[1].is_const:
        return first.basic(name, divisor)
    traps = divisor.eq(0) | divisor.eq(-1)
    result = first.basic(name, traps.where(divisor.constant(1), divisor))
    return traps.where(first * divisor, result) if op.kind == "div" else result
