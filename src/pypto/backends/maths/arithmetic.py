"""Extrema, and floating-point division with a remainder."""

from __future__ import annotations

from pypto.backends.maths.lanes import L
from pypto.ir.dtype import FP32, FP64


def maximum(a: L, b: L) -> L:
    return _keep_nan(a, a.basic("larger", b))


def minimum(a: L, b: L) -> L:
    return _keep_nan(a, a.basic("smaller", b))


def _keep_nan(a: L, extremum: L) -> L:
    """Returns `extremum`, or `a` where that is NaN. `larger` and `smaller` pass on only their second NaN."""
    return extremum.replace(a.ne(a), a) if a.dtype.is_float else extremum


def fmod(a: L, b: L) -> L:
    if a.dtype is FP64:
        return a.basic("fmod", b)
    # In FP64 a quotient below 2**28 truncates to the right whole number, and its product with the divisor is exact.
    dividend, divisor = a.abs().to(FP64), b.abs().to(FP64).at_most(1e100)
    quotient = (dividend / divisor).basic("trunc")
    rest = quotient.fma(-divisor, dividend).to(FP32).copysign(a)
    return (quotient >= 2.0**28).rarely(lambda: a.basic("fmod", b), rest)


def remainder(a: L, b: L) -> L:
    rest = fmod(a, b)
    return rest.replace(_opposes(rest, b), rest + b).copysign(b)


def floor_div(a: L, b: L) -> L:
    # `floor(a / b)` is one too high where the division rounds up to a whole number.
    rest = fmod(a, b)
    quotient = (a - rest) / b
    quotient = quotient.replace(_opposes(rest, b), quotient - 1)
    below = quotient.basic("floor")
    ratio = a / b
    return below.replace(quotient - below > 0.5, below + 1).copysign(ratio).replace(b.eq(0), ratio)


def _opposes(rest: L, divisor: L) -> L:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))
