"""Python's operators on integer expressions, where they are not those of the IR, whose `//` and `%` truncate."""

from __future__ import annotations

import bisect
import operator

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64, INT64, DataType
from pypto.ir.expr import ONE, ZERO, Expr, Var
from pypto.language import checks, recording, tiles
from pypto.language.scalars import overflow
from pypto.language.scalars.symbols import bound

BY_ZERO = "a run-time integer is divided by zero. Test the divisor first, or divide by `max(n, 1)`"


def as_tile(value: Expr, dtype: DataType) -> ir.Tile:
    """Returns a tile of one element that holds `value`."""
    return tiles.cast(tiles.position(bound(value), (1,)), dtype)


def as_expr(tile: ir.Tile) -> Expr:
    """Returns the value of an integer or BOOL tile of one element."""
    local = recording.emit(ir.Move(ir.Buffer("scalar", tile.dtype, (ONE,)), tile)).buffer
    return recording.emit(ir.ReadScalar(Var(local.name, *tile.dtype.int_range), local.ref, (ZERO,))).var.expr


def _on_tiles(opcode: str, a: Expr, b: Expr) -> Expr:
    """Computes an operation that tiles have and expressions lack."""
    return as_expr(tiles.apply(opcode, as_tile(a, INT64), as_tile(b, INT64)))


def _is_bit(value: Expr) -> bool:
    return value.low >= 0 and value.high <= 1


def _rounds_down(a: Expr, b: Expr) -> Expr:
    """Returns 1 if Python's `a // b` is below the truncated quotient, and 0 if it is the same."""
    if ex.proves_nonneg(a) and ex.proves_nonneg(b):
        return ZERO
    return 1 - ex.select(ex.is_nonneg(b), ex.is_nonneg(a % b), ex.is_nonneg(-(a % b)))


def floor_quotient(a: Expr, b: Expr) -> Expr:
    return a // b - _rounds_down(a, b)


def checked_floor_quotient(a: Expr, b: Expr) -> Expr:
    checks.require(b, ZeroDivisionError, BY_ZERO)
    return floor_quotient(a, b)


def ceiling_quotient(a: Expr, b: Expr) -> Expr:
    if ex.proves_nonneg(a) and ex.proves_nonneg(b):
        return (a + b - 1) // b
    return floor_quotient(a, b) + ex.truth(a % b)


def floor_remainder(a: Expr, b: Expr) -> Expr:
    return a % b + ex.select(_rounds_down(a, b), b, ZERO)


def logical(symbol: str, a: Expr, b: Expr) -> Expr:
    """Returns the logical `a & b` or `a | b`, as a 0 or a 1."""
    return (ex.minimum if symbol == "&" else ex.maximum)(ex.truth(a), ex.truth(b))


def bitwise(symbol: str, a: Expr, b: Expr) -> Expr:
    """Returns the bitwise `a & b` or `a | b`."""
    a, b = (b, a) if _is_bit(a) else (a, b)
    if a.is_const and b.is_const:
        return ex.as_expr(a.const & b.const if symbol == "&" else a.const | b.const)
    if _is_bit(b):
        lowest = a if _is_bit(a) else ex.truth(a % 2)
        return logical(symbol, lowest, b) + (a - lowest if symbol == "|" else ZERO)
    return _on_tiles("and" if symbol == "&" else "or", a, b) if recording.active() else logical(symbol, a, b)


def exclusive_or(a: Expr, b: Expr) -> Expr:
    for x, bit in ((a, b), (b, a)):
        if _is_bit(bit):
            return ex.select(x % 2, x - bit, x + bit)
    return _on_tiles("xor", a, b)


def inverse(a: Expr, is_index: bool) -> Expr:
    """Returns `~a`. A 0 or a 1 counts as a truth value, unless it is a loop's index."""
    is_truth = ZERO if is_index else ex.is_nonneg(a) * ex.at_most(a, ONE)
    return ex.select(is_truth, ex.is_zero(a), -1 - a)


def shift_right(a: Expr, count: Expr) -> Expr:
    if count.is_const and 0 <= count.const < 63:
        return floor_quotient(a, ex.as_expr(1 << count.const))
    checks.require(ex.is_nonneg(count), ValueError, "negative shift count")
    return _on_tiles("shr", a, count)


def shift_left(a: Expr, count: Expr) -> Expr:
    if count.is_const and 0 <= count.const < 63:
        overflow.require_fit(operator.mul, a, factor := ex.as_expr(1 << count.const))
        return a * factor
    result = _on_tiles("shl", a, count)
    checks.require(ex.is_zero(shift_right(result, count) - a), OverflowError, overflow.MESSAGE)
    return result


def power(base: Expr, exponent: Expr) -> Expr:
    """Returns `base ** exponent`, for an exponent that is known only at run time."""
    message = "an integer to a negative run-time power would be a float. Convert the base with `float(...)`"
    checks.require(ex.is_nonneg(exponent), ValueError, message)
    size = tiles.apply("abs", tiles.apply("pow", as_tile(base, FP64), as_tile(exponent, FP64)))
    checks.require(as_expr(tiles.apply("lt", size, 2.0**63)), OverflowError, overflow.MESSAGE)
    return _on_tiles("pow", base, exponent)


def power_fits(base: Expr, exponent: int) -> Expr:
    """Returns 1 if `base ** exponent` fits 64 bits, for an exponent of 2 or more."""
    most = bisect.bisect(range(1 << 32), ex.HIGHEST, key=lambda x: x ** min(exponent, 64)) - 1
    return ex.minimum(ex.at_most(ex.as_expr(-most), base), ex.at_most(base, ex.as_expr(most)))
