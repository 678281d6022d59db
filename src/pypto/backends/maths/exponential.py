"""The exponential function and those made from it.

Each splits its argument as `n * ln 2 + r`, with a whole `n` and a small `r`, and takes a polynomial in `r`.
"""

from __future__ import annotations

import math

from pypto.backends.maths import coefficients
from pypto.backends.maths.lanes import L
from pypto.backends.maths.rounding import nearest_whole
from pypto.ir.dtype import FP32, FP64, UINT32

LN2 = math.log(2)
_LN2_HIGH = round(LN2 * 2**16) / 2**16  # Short, so that its product with `n` is exact.


def _reduce(x: L, bias: int) -> tuple[L, L, L]:
    """Returns `n`, bits that end in `n + bias`, and `r`."""
    n, biased = nearest_whole(x, 1 / LN2, bias)
    return n, biased, n.fma(_LN2_HIGH - LN2, n.fma(-_LN2_HIGH, x))


def _power_of_two(biased: L) -> L:
    """The float whose exponent field is the low bits of `biased`."""
    return (biased << 23).view(FP32) if biased.dtype is UINT32 else (biased << 52).view(FP64)


def _scale(x: L, n: L, twice_biased: L) -> L:
    """`x * 2**n`, in two halves so that each is a normal number when the product is subnormal or infinite."""
    if x.has_scale:
        return x.basic("scale", n)
    half = twice_biased >> 1
    return x * _power_of_two(half) * _power_of_two(twice_biased - half)


def exp(x: L) -> L:
    # The lower bound is far below the subnormals, which are slow on some processors: masked scores are common.
    n, biased, r = _reduce(x.clamp(-170, 89), bias=2 * 127)
    return _scale(r.polynomial(1, *coefficients.EXP), n, biased)


def exp2(x: L) -> L:
    x = x.clamp(-245, 128)
    n, biased = nearest_whole(x, 1, bias=2 * 127)
    return _scale((x - n).polynomial(1, *coefficients.EXP2), n, biased)


def sigmoid(x: L) -> L:
    if x.dtype is FP64:
        decay = (-x.abs()).library("exp")
        return decay.replace(x >= 0, 1) / (decay + 1)
    # 2**n / (2**n + exp(-r)) overflows on neither side. The 1 of exp(-r) goes in last, where it seldom rounds.
    n, biased, r = _reduce(x.clamp(-130, 20), bias=127 + 64)
    power = x.constant(1).basic("scale", n) if x.has_scale else _power_of_two(biased) * 2.0**-64
    return power / (r.polynomial(*coefficients.SIGMOID).fma(r, power) + 1)


def tanh(x: L) -> L:
    # The addition formula for |x| = n * ln 2 / 2 + r, where tanh(n * ln 2 / 2) is (2**n - 1) / (2**n + 1).
    # `n` is rounded nearly down, so that no sum cancels.
    magnitude = x.abs().at_most(10)
    n, biased = nearest_whole(magnitude - 0.15, 2 / LN2, bias=127)
    r = n.fma(-LN2 / 2, magnitude)
    square = r * r
    tanh_r = square.polynomial(*coefficients.TANH).fma(square * r, r)
    power = _power_of_two(biased)
    numerator = (power + 1).fma(tanh_r, power - 1)
    # With the denominator built on the numerator, the numerator's rounding drops out as the result nears 1.
    return (numerator / (1 - tanh_r).fma(2, numerator)).copysign(x)


def _wide_parts(x: L) -> tuple[L, L]:
    """`2**n` and `expm1(r)` in FP64 lanes. The bounds are past the range of FP32."""
    x = x.clamp(-200, 200)
    n, biased = nearest_whole(x, 1 / LN2, bias=1023)
    r = n.fma(-LN2, x)
    return _power_of_two(biased), r * r.polynomial(1, *coefficients.WIDE_EXPM1)


def wide_exp(x: L) -> L:
    """`exp` in FP64 lanes, to about 32 bits, for a result that ends up as FP32."""
    power, rest = _wide_parts(x)
    return rest.fma(power, power)


def _wide_expm1(x: L) -> L:
    power, rest = _wide_parts(x)
    return rest.fma(power, power - 1)


def expm1(x: L) -> L:
    return _wide_expm1(x.to(FP64)).to(FP32).copysign(x)


def sinh(x: L) -> L:
    growth = _wide_expm1(x.abs().to(FP64))
    return ((growth + growth / (growth + 1)) * 0.5).to(FP32).copysign(x)


def cosh(x: L) -> L:
    half = wide_exp(x.to(FP64)) * 0.5
    return (half + 0.25 / half).to(FP32)
