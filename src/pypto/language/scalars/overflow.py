"""Checks that a sum or a product of run-time integers fits 64 bits, where Python's would grow.

Offsets and counts are left unchecked, so that loops pay nothing: see `_is_modest`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir.expr import HIGHEST, LOWEST, Expr, Var
from pypto.ir.nodes import MAX_EXTENT
from pypto.language import checks, recording
from pypto.language.scalars.symbols import bound

_USUAL_SIZE = 1 << 24
_STEP = 1 << 32
MESSAGE = "the result does not fit 64 bits, which a run-time integer has. Reduce it with `%` first, or use a float"


def in_64_bits(value: Any) -> int:
    """Returns an int that is to become a scalar. In a kernel, one that does not fit is refused."""
    whole = operator.index(value)
    if whole.bit_length() > 61 and (recorder := recording.active()):
        if not LOWEST <= whole <= HIGHEST:
            bits = whole.bit_length()
            value_error(f"a scalar has 64 bits, and an int of {bits} and a sign does not fit. Use a float")
        recorder.scalars.has_huge_int = True
    return whole


def require_fit(function: Callable[[Any, Any], Any], a: Expr, b: Expr) -> None:
    """Makes the call raise if `function`, which adds, subtracts or multiplies, wraps on these operands."""
    if _always_fits(function, a, b) or not (recorder := recording.active()):
        return
    a, b = (each.substitute(recorder.scalars.symbols) for each in (a, b))
    if _is_modest(recorder, function, a, b) or not all(map(recorder.scalars.has_declared, (a, b))):
        return
    result = function(a, b)
    if function is not operator.mul:
        has_risen = ex.at_most(a, result) if function is operator.add else ex.at_most(result, a)
        fits = ex.is_zero(ex.is_nonneg(b) - has_risen)
    elif a.is_const or b.is_const:
        factor, other = (a.const, b) if a.is_const else (b.const, a)
        least, most = sorted(ex.truncated_quotient(end, factor) for end in (LOWEST, HIGHEST))
        fits = ex.minimum(ex.at_most(ex.as_expr(least), other), ex.at_most(other, ex.as_expr(min(most, HIGHEST))))
    else:
        is_undone = ex.select(b + 1, ex.is_zero(result // b - a), ex.truth(a - LOWEST))
        fits = ex.maximum(ex.is_zero(b), is_undone)
    checks.require(bound(fits), OverflowError, MESSAGE)


def _always_fits(function: Callable[[Any, Any], Any], a: Expr, b: Expr) -> bool:
    return all(LOWEST <= function(x, y) <= HIGHEST for x in (a.low, a.high) for y in (b.low, b.high))


def _is_modest(recorder: recording.Recorder, function: Callable[[Any, Any], Any], a: Expr, b: Expr) -> bool:
    """Whether the result fits for sizes and loop indices of usual size, or is a step too small to near the limit."""
    sizes = (
        var for var in a.vars | b.vars if var in recorder.scalars.counters or (var.low, var.high) == (0, MAX_EXTENT)
    )
    usual = {var: Var(var.name, 0, min(var.high, _USUAL_SIZE)).expr for var in sizes}
    a, b = a.substitute(usual), b.substitute(usual)
    is_step = function is not operator.mul and any(x.low >= -_STEP and x.high <= _STEP for x in (a, b))
    return _always_fits(function, a, b) or (is_step and not recorder.scalars.has_huge_int)
