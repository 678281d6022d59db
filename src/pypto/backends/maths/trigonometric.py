"""The circular functions, their inverses, and `hypot`. All work in FP64 lanes."""

from __future__ import annotations

import math

from pypto.backends.maths import coefficients
from pypto.backends.maths.lanes import L
from pypto.backends.maths.rounding import nearest_whole
from pypto.ir.dtype import FP32, FP64, UINT64

# Pi in two parts. The first is short enough for an exact product with a count of half turns, up to _REDUCIBLE.
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # The sine is what `math.pi` lacks of pi.
_REDUCIBLE = 2.0**22


def _reduced_sine(x: L, half_turns: L, parity: L) -> L:
    """`sin(x - half_turns * pi)`, negated where `parity` is odd."""
    r = half_turns.fma(-_PI_LOW, half_turns.fma(-_PI_HIGH, x))
    sine = r * (r * r).polynomial(1, *coefficients.WIDE_SIN)
    return (sine.view(UINT64) ^ parity << 63).view(FP64)


def _sine(x: L) -> L:
    return _reduced_sine(x, *nearest_whole(x, 1 / math.pi))


def _cosine(x: L) -> L:
    n, parity = nearest_whole(x + math.pi / 2, 1 / math.pi)
    return _reduced_sine(x, n - 0.5, parity)


def _unless_huge(name: str, x: L, result: L) -> L:
    return (x.abs() > _REDUCIBLE).rarely(lambda: x.to(FP64).library(name).to(FP32), result.to(FP32))


def sin(x: L) -> L:
    return _unless_huge("sin", x, _sine(x.to(FP64)))


def cos(x: L) -> L:
    return _unless_huge("cos", x, _cosine(x.to(FP64)))


def tan(x: L) -> L:
    wide = x.to(FP64)
    return _unless_huge("tan", x, _sine(wide) / _cosine(wide))


def _first_quadrant(y: L, x: L) -> L:
    """The angle of a point with no negative coordinate."""
    steep = y > x
    slope = steep.where(x, y) / steep.where(y, x)
    angle = slope * (slope * slope).polynomial(1, *coefficients.WIDE_ATAN)
    return angle.replace(steep, math.pi / 2 - angle)


def _other_leg(leg: L) -> L:
    return leg.fma(-leg, 1).basic("sqrt")


def atan(x: L) -> L:
    return _first_quadrant(x.abs().to(FP64), x.constant(1, FP64)).to(FP32).copysign(x)


def asin(x: L) -> L:
    leg = x.abs().to(FP64)
    return _first_quadrant(leg, _other_leg(leg)).to(FP32).copysign(x)


def acos(x: L) -> L:
    leg = x.abs().to(FP64)
    angle = _first_quadrant(_other_leg(leg), leg)
    return angle.replace(x < 0, math.pi - angle).to(FP32)


def atan2(y: L, x: L) -> L:
    # Bounds far outside the range of FP32 make 0 / 0 a slope of 0, and inf / inf one of 1.
    angle = _first_quadrant(y.abs().to(FP64).at_most(1e100), x.abs().to(FP64).clamp(1e-100, 1e100))
    return angle.replace(x.constant(1).copysign(x) < 0, math.pi - angle).to(FP32).copysign(y)


def hypot(a: L, b: L) -> L:
    x, y = a.to(FP64), b.to(FP64)
    infinite = a.abs().eq(math.inf) | b.abs().eq(math.inf)  # Even beside a NaN.
    return x.fma(x, y * y).basic("sqrt").to(FP32).replace(infinite, math.inf)
