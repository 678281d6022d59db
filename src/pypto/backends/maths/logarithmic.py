"""Logarithms, and the inverse hyperbolic functions.

Each logarithm splits its argument as `2**n * m`, with `m` between sqrt(1/2) and sqrt(2).
"""

from __future__ import annotations

import math
from collections.abc import Callable

from pypto.backends.maths import coefficients
from pypto.backends.maths.exponential import LN2
from pypto.backends.maths.lanes import L
from pypto.backends.maths.rounding import bits_of
from pypto.ir.dtype import FP32, FP64, INT32, UINT32, UINT64

# Below this, asinh(x) and atanh(x) round to x.
_LINEAR = 2.0**-14


def _logarithm(x: L, combine: Callable[[L, L, L], L]) -> L:
    """`combine(n, f, g)`, where `m` is `1 + f` and its natural logarithm is `f + f * g`."""

    def ordinary(x: L, scaled_by: int = 0) -> L:
        least = bits_of(math.sqrt(0.5), FP32)
        offset = x.view(INT32) - (least + (scaled_by << 23))
        f = ((offset & 0x7FFFFF) + least).view(FP32) - 1
        return combine((offset >> 23).to(FP32), f, f * f.polynomial(*coefficients.LOG))

    # One unsigned comparison finds all but the positive normal numbers.
    least_normal, infinity = bits_of(2.0**-126, FP32), bits_of(math.inf, FP32)
    unusual = x.view(UINT32) - least_normal >= infinity - least_normal
    return unusual.rarely(lambda: _with_limits(x, ordinary(x * 2.0**23, scaled_by=23)), ordinary(x))


def _with_limits(x: L, logarithm: L) -> L:
    """Complete a logarithm that is right only for a positive finite `x`."""
    limit = x.replace(x < 0, math.nan).replace(x.eq(0), -math.inf)
    return ((x > 0) & (x < math.inf)).where(logarithm, limit)


def log(x: L) -> L:
    return _logarithm(x, lambda n, f, g: n.fma(LN2, f.fma(g, f)))


def log2(x: L) -> L:
    return _logarithm(x, lambda n, f, g: f.fma(g.fma(1 / LN2, 1 / LN2 - 1), f) + n)


def log1p(x: L) -> L:
    total = x + 1
    # What the sum lost, times the derivative. `smaller` drops the NaN that this is where the logarithm is infinite.
    correction = ((x - (total - 1)) / total).apply("smaller", 1)
    return (log(total) + correction).copysign(x)


def wide_log(x: L) -> L:
    """`log` in FP64 lanes, to about 37 bits. `x` is not subnormal there."""
    least = bits_of(math.sqrt(0.5), FP64)
    offset = x.view(UINT64) + (bits_of(1, FP64) - least)
    # Few processors convert 64-bit integers in vectors, so the exponent becomes a float by way of a mantissa.
    n = (offset >> 52 | bits_of(2.0**52, FP64)).view(FP64) - (2.0**52 + 1023)
    m = ((offset & (2**52 - 1)) + least).view(FP64)
    ratio = (m - 1) / (m + 1)
    return _with_limits(x, n.fma(LN2, ratio * (ratio * ratio).polynomial(2, *coefficients.WIDE_LOG)))


def log10(x: L) -> L:
    return (wide_log(x.to(FP64)) * math.log10(math.e)).to(FP32)


def asinh(x: L) -> L:
    wide = x.abs().to(FP64)
    return wide_log(wide + wide.fma(wide, 1).basic("sqrt")).to(FP32).copysign(x).replace(x.abs() < _LINEAR, x)


def acosh(x: L) -> L:
    wide = x.to(FP64)
    return wide_log(wide + wide.fma(wide, -1).basic("sqrt")).to(FP32).replace(x < 1, math.nan)


def atanh(x: L) -> L:
    wide = x.to(FP64)
    return (wide_log((1 + wide) / (1 - wide)) * 0.5).to(FP32).replace(x.abs() < _LINEAR, x)
