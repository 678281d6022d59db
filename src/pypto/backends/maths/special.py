"""The error functions, and powers."""

from __future__ import annotations

import math

from pypto.backends.maths import coefficients
from pypto.backends.maths.exponential import wide_exp
from pypto.backends.maths.lanes import L
from pypto.backends.maths.logarithmic import wide_log
from pypto.ir.dtype import FP32, FP64


def erf(x: L) -> L:
    near = x.fma((x * x).polynomial(*coefficients.ERF_NEAR), x)
    # The fourth root of erfc is flat enough for a short polynomial, which saves an exponential.
    beyond = x.abs().at_most(4) - 1
    root = beyond.polynomial(*coefficients.ERF_FAR)
    square = root * root
    return near.replace(beyond > 0, square.fma(-square, 1).copysign(x))


def erfc(x: L) -> L:
    magnitude = x.abs().at_most(10.5).to(FP64)
    t = 2 / (magnitude + 2)
    tail = wide_exp(-magnitude * magnitude) * t.polynomial(*coefficients.WIDE_ERFC)
    return tail.replace(x < 0, 2 - tail).to(FP32)


def cbrt(x: L) -> L:
    return wide_exp(wide_log(x.abs().to(FP64)) * (1 / 3)).to(FP32).copysign(x)


def power(base: L, exponent: L) -> L:
    magnitude = base.abs()
    result = wide_exp(wide_log(magnitude.to(FP64)) * exponent.to(FP64)).to(FP32)
    result = result.replace(magnitude.eq(1) | exponent.eq(0), 1)  # Whatever the other operand is.
    whole, half = exponent.basic("trunc").eq(exponent), exponent * 0.5
    result = result.replace(whole & half.basic("trunc").ne(half), result.copysign(base))
    return result.replace(~whole & (base < 0) & (base > -math.inf), math.nan)
