"""Roots, exponentials, logarithms, trigonometry and the error function.

Every one is computed accurately, which satisfies either `precision_type`.
"""

from __future__ import annotations

from pypto.ir.dtype import FP32
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.enums import PrecisionType
from pypto.language.ops.operands import FLOAT, NUMBER, operation, read, require_member, result
from pypto.language.tensor.tensor import Tensor
from pypto.language.tiles import apply

INTRINSIC, HIGH_PRECISION = PrecisionType.INTRINSIC, PrecisionType.HIGH_PRECISION


def _argument(input: Tensor, precision_type: PrecisionType) -> Tile:
    require_member(precision_type, PrecisionType, "precision_type")
    return read(input, FLOAT)


def _function(opcode: str, input: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
    return result(apply(opcode, _argument(input, precision_type)), input.dtype)


def _as_float(input: Tensor) -> Tensor:
    return Tensor.of(tiles.cast(read(input, NUMBER), FP32)) if NUMBER.of(input).is_int else input


@operation
def reciprocal(a: Tensor, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
    """`1 / x`."""
    return result(apply("div", 1, _argument(a, precision_type)), a.dtype)


@operation
def rsqrt(input: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
    """`1 / sqrt(x)`."""
    return result(apply("div", 1, apply("sqrt", _argument(input, precision_type))), input.dtype)


@operation
def sqrt(input: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
    """The square root."""
    return _function("sqrt", input, precision_type)


@operation
def cbrt(self: Tensor) -> Tensor:
    """The real cube root, which has the operand's sign."""
    return _function("cbrt", self)


@operation
def exp(input: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
    """`e ** x`."""
    return _function("exp", input, precision_type)


@operation
def exp2(input: Tensor) -> Tensor:
    """`2 ** x`. Integers give FP32."""
    return _function("exp2", _as_float(input))


@operation
def expm1(input: Tensor) -> Tensor:
    """`exp(x) - 1`, accurate near 0. Integers give FP32."""
    return _function("expm1", _as_float(input))


@operation
def sigmoid(input: Tensor) -> Tensor:
    """The logistic function, `1 / (1 + exp(-x))`."""
    return _function("sigmoid", input)


@operation
def log(input: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
    """The natural logarithm."""
    return _function("log", input, precision_type)


@operation
def log2(input: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
    """The logarithm to base 2."""
    return _function("log2", input, precision_type)


@operation
def log10(input: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
    """The logarithm to base 10."""
    return _function("log10", input, precision_type)


@operation
def log1p(input: Tensor) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return _function("log1p", input)


@operation
def sin(self: Tensor) -> Tensor:
    """The sine of an angle in radians."""
    return _function("sin", self)


@operation
def cos(self: Tensor) -> Tensor:
    """The cosine of an angle in radians."""
    return _function("cos", self)


@operation
def tan(x: Tensor) -> Tensor:
    """The tangent of an angle in radians."""
    return _function("tan", x)


@operation
def asin(self: Tensor) -> Tensor:
    """The inverse sine."""
    return _function("asin", self)


@operation
def acos(self: Tensor) -> Tensor:
    """The inverse cosine."""
    return _function("acos", self)


@operation
def atan(self: Tensor) -> Tensor:
    """The inverse tangent."""
    return _function("atan", self)


@operation
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return _function("sinh", input)


@operation
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return _function("cosh", input)


@operation
def tanh(a: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _function("tanh", a)


@operation
def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return _function("asinh", input)


@operation
def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return _function("acosh", input)


@operation
def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return _function("atanh", input)


@operation
def erf(self: Tensor) -> Tensor:
    """The error function."""
    return _function("erf", self)


@operation
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return _function("erfc", input)
