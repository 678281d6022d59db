"""The integer functions that are more than one machine operation. None of them traps."""

from __future__ import annotations

from pypto.backends.maths.lanes import L
from pypto.ir.dtype import FP32, FP64, INT32, UNSIGNED_OF_SIZE


def _unsigned(x: L) -> L:
    return x.view(UNSIGNED_OF_SIZE[x.dtype.bytes])


def absolute(x: L) -> L:
    return x.abs() if x.dtype.is_signed else x


def div(a: L, b: L) -> L:
    # There is no vector integer division. A float with bits to spare never rounds a quotient up to a whole number.
    dtype, by_zero = a.dtype, b.eq(0)
    if dtype.bits <= 16:
        return (a.to(FP32) / b.to(FP32)).to(INT32).to(dtype).replace(by_zero, 0)
    # Dividing by 0 or by -1 can trap, and multiplying gives the answer for both.
    trivial = by_zero | b.eq(-1) if dtype.is_signed else by_zero
    divisor = b.replace(trivial, 1)
    quotient = a / divisor if dtype.bits == 64 else (a.to(FP64) / divisor.to(FP64)).to(dtype)
    return quotient.replace(trivial, a * b)


def _divmod(a: L, b: L) -> tuple[L, L]:
    quotient = div(a, b)
    return quotient, (a - quotient * b).replace(b.eq(0), 0)


def _opposes(rest: L, divisor: L) -> L:
    return rest.ne(0) & ((rest ^ divisor) < 0)


def fmod(a: L, b: L) -> L:
    return _divmod(a, b)[1]


def floor_div(a: L, b: L) -> L:
    if not a.dtype.is_signed:
        return div(a, b)
    quotient, rest = _divmod(a, b)
    return quotient - _opposes(rest, b).to(a.dtype)


def remainder(a: L, b: L) -> L:
    rest = fmod(a, b)
    return rest.replace(_opposes(rest, b), rest + b) if a.dtype.is_signed else rest


def gcd(a: L, b: L) -> L:
    def step(x: L, y: L) -> tuple[L, L]:
        return y.replace(y.eq(0), x), fmod(x, y)

    # The magnitude of the least integer fits no signed type.
    divisor, _ = a.repeat((_unsigned(absolute(a)), _unsigned(absolute(b))), lambda _, y: y.ne(0), step)
    return divisor.view(a.dtype)


def power(base: L, exponent: L) -> L:
    def step(product: L, square: L, bits: L) -> tuple[L, L, L]:
        return product.replace((bits & 1).ne(0), product * square), square * square, bits >> 1

    start = base.constant(1)
    if base.dtype.is_signed:  # A negative power is 0, except of 1 and -1, where its parity decides.
        negative = exponent < 0
        start = start.replace(negative & base.abs().ne(1), 0)
        exponent = exponent.replace(negative, exponent & 1)
    return base.repeat((start, base, exponent), lambda _, __, bits: bits.ne(0), step)[0]


def shift_left(x: L, count: L) -> L:
    return _logical_shift("shl", x, count)


def shift_right(x: L, count: L) -> L:
    if x.dtype.is_signed:
        return x >> _unsigned(count).at_most(x.dtype.bits - 1).view(x.dtype)
    return _logical_shift("shr", x, count)


def _logical_shift(name: str, x: L, count: L) -> L:
    width = x.dtype.bits
    return x.basic(name, count & (width - 1)).replace(_unsigned(count) >= width, 0)
