"""Python's operators on run-time integers that Ascend PyPTO lacks: shifts, `^`, `divmod` and a run-time exponent."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from pypto.error import type_error
from pypto.ir import expr as ex
from pypto.ir.dtype import INT64
from pypto.ir.expr import Expr
from pypto.language import checks, recording, tiles
from pypto.language.scalars import ambiguity, floats, integers, overflow


def method(symbol: str, compute: Callable[..., Any], is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    """Returns an operator's method for `SymbolicScalar`. `compute` takes and gives expressions."""

    def apply(self: integers.SymbolicScalar, other: Any) -> Any:
        if not (recorder := recording.active()) or not integers.is_scalar(other):
            return NotImplemented
        operands = integers.as_scalars(*((other, self) if is_reflected else (self, other)))
        if any(each.is_quotient for each in operands):
            type_error(f"`{symbol}` takes integers here, and `/` has made a float. Divide with `//`")
        recording.note_extension(f"`{symbol}` on a SymbolicScalar", "Write it with `*`, `//` and `%`, or on tensors")
        found = compute(*(each.agreed(f"an operand of `{symbol}`", as_position=False) for each in operands))
        is_known = all(each.is_concrete() for each in operands)
        results = [integers.SymbolicScalar.of(recorder.scalars.bounded(each), is_known) for each in found]
        return tuple(results) if len(results) > 1 else results[0]

    return apply


def _on_elements(opcode: str, a: Expr, b: Expr) -> Expr:
    return floats.integer_in(tiles.apply(opcode, *(tiles.cast(tiles.position(x, (1,)), INT64) for x in (a, b)))).expr


def _require_count(count: Expr) -> None:
    checks.require(ex.is_nonneg(count), ValueError, "negative shift count")


def _shifted_right(a: Expr, count: Expr) -> Expr:
    if count.is_const and 0 <= count.const < 63:
        return ambiguity.floor_quotient(a, ex.as_expr(1 << count.const))
    return _on_elements("shr", a, count)


def shift_right(a: Expr, count: Expr) -> tuple[Expr]:
    _require_count(count)
    return (_shifted_right(a, count),)


def shift_left(a: Expr, count: Expr) -> tuple[Expr]:
    _require_count(count)
    if count.is_const and 0 <= count.const < 63:
        overflow.require_fit(operator.mul, a, factor := ex.as_expr(1 << count.const))
        return (a * factor,)
    result = _on_elements("shl", a, count)
    checks.require(ex.is_zero(_shifted_right(result, count) - a), OverflowError, overflow.MESSAGE)
    return (result,)


def exclusive_or(a: Expr, b: Expr) -> tuple[Expr]:
    for x, bit in ((a, b), (b, a)):
        if bit.low >= 0 and bit.high <= 1:
            return (ex.select(x % 2, x - bit, x + bit),)
    return (_on_elements("xor", a, b),)


def quotient_and_remainder(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    checks.require(b, ZeroDivisionError, integers.BY_ZERO)
    return ambiguity.floor_quotient(a, b), ambiguity.floor_remainder(a, b)


def power(base: Expr, exponent: Expr) -> tuple[Expr]:
    message = "an integer to a negative run-time power would be a float. Convert the base with `float(...)`"
    checks.require(ex.is_nonneg(exponent), ValueError, message)
    size = abs(floats.compute("pow", integers.from_expr(base), integers.from_expr(exponent)))
    checks.require((size < 2.0**63).expr, OverflowError, overflow.MESSAGE)
    return (_on_elements("pow", base, exponent),)
