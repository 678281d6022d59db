"""Elementwise functions of several operands, which are promoted to one dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from pypto.error import type_error, value_error
from pypto.ir.dtype import BOOL, FP64, DataType
from pypto.language import ops, tiles
from pypto.language.ops.operands import (
    BITS,
    FLOAT,
    Operand,
    Scalar,
    as_stored,
    is_float,
    require_divisor,
    require_held,
    require_of,
    scalar_operand,
)
from pypto.language.tensor.tensor import Tensor, rounded
from pypto.language.torch_spellings.promotion import (
    aligned,
    converted,
    elementwise,
    floating,
    result_type,
    working,
    wrapped,
)
from pypto.language.torch_spellings.table import spelling

Binary = Callable[[Tensor, Tensor], Tensor]  # on operands of one dtype and shape
Promoting = Callable[[Operand, Operand], Tensor]

_MAX_STEP = 1000  # of an exponent. Three such steps span all of FP64, and one all of FP32


def _promoting(compute: Binary) -> Promoting:
    return lambda input, other: elementwise(compute, input, other)


def _modular(compute: Binary) -> Promoting:
    def call(input: Operand, other: Operand) -> Tensor:
        dtype = result_type(input, other)
        return elementwise(compute, wrapped(input, dtype), wrapped(other, dtype), dtype=dtype)

    return call


def _dividing(compute: Binary) -> Promoting:
    def call(input: Operand, other: Operand) -> Tensor:
        if not (result := elementwise(compute, input, other)).dtype.is_float:
            require_divisor(input, other)
        return result

    return call


def _on_floats(compute: Binary) -> Promoting:
    return lambda input, other: elementwise(compute, input, other, dtype=floating(result_type(input, other)))


def _on_bits(compute: Promoting) -> Promoting:
    def call(input: Operand, other: Operand) -> Tensor:
        BITS.check(result_type(input, other))
        return compute(input, other)

    return call


def _on_truth(compute: Binary) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda input, other: elementwise(compute, input, other, dtype=BOOL)


def _comparing(compare: Binary) -> Promoting:
    def call(input: Operand, other: Operand) -> Tensor:
        dtype = result_type(input, other)
        for each in (input, other):
            require_held(each, dtype)
        return compare(*aligned(*(converted(converted(each, dtype), working(dtype)) for each in (input, other))))

    return call


def _is_one(factor: Scalar) -> bool:
    return type(factor) in (int, float) and factor == 1


def _require_alpha(alpha: Scalar, dtype: DataType) -> None:
    if not dtype.is_float and is_float(scalar_operand(alpha)):
        type_error(f"the operands are {dtype.label}, so alpha cannot be a float. Convert one with `.float()`")
    as_stored(alpha, dtype)


@spelling("add")
def add(input: Operand, other: Operand, *, alpha: Scalar = 1) -> Tensor:
    _require_alpha(alpha, result_type(input, other))
    return _modular(ops.add if _is_one(alpha) else lambda a, b: a + b * alpha)(input, other)


@spelling("sub subtract")
def sub(input: Operand, other: Operand, *, alpha: Scalar = 1) -> Tensor:
    if (dtype := result_type(input, other)) is BOOL:
        type_error("one BOOL cannot be subtracted from another. Use `a ^ b` or `a & ~b`")
    _require_alpha(alpha, dtype)
    return _modular(ops.sub if _is_one(alpha) else lambda a, b: a - b * alpha)(input, other)


@spelling("rsub")
def rsub(input: Tensor, other: Operand, *, alpha: Scalar = 1) -> Tensor:
    return sub(other, input, alpha=alpha)


def _truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    return ops.trunc(a / b) if a.dtype.is_float else Tensor.of(tiles.apply("div", rounded(a), rounded(b)))


_DIVISIONS = {None: _on_floats(ops.div), "floor": _dividing(ops.floor_div), "trunc": _dividing(_truncated_quotient)}


@spelling("div divide true_divide")
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in _DIVISIONS:
        value_error(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    return _DIVISIONS[rounding_mode](input, other)


@spelling("pow")
def power(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`, in the promoted dtype."""
    if isinstance(exponent, Tensor):
        return elementwise(ops.pow, input, exponent)
    if not (dtype := result_type(input, exponent)).is_float:
        message = "integers cannot be raised to a negative integer power. Convert them with `.float()`"
        require_of(exponent, lambda x: x >= 0, message)
        require_held(exponent, dtype)
    return elementwise(lambda x: ops.pow(x, exponent), input, dtype=dtype)


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    gap = ops.where(a == b, 0, -ops.abs(a - b))  # equal infinities have no difference
    return ops.maximum(a, b) + ops.log1p(ops.exp(gap))


def x_log_y(x: Tensor, y: Tensor) -> Tensor:
    logarithm = ops.log(y)
    is_void = ops.logical_and(x == 0, ops.where(ops.isfinite(logarithm), False, y == y))
    return x * ops.where(is_void, 0, logarithm) + 0.0  # which is never -0.0


def _skipping_nan(choose: Binary) -> Binary:
    def call(a: Tensor, b: Tensor) -> Tensor:
        with tiles.ties_to("first"):
            return ops.where(ops.isnan(a), b, ops.where(ops.isnan(b), a, choose(a, b)))

    return call


def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Interpolates from the nearer end, so that both ends are exact."""
    return ops.where(ops.abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@spelling("lerp", dtypes={"input": FLOAT}, one_dtype="input end")
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return elementwise(_lerp, input, end, weight, dtype=floating(result_type(input, end)))


@spelling("addcmul")
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Scalar = 1) -> Tensor:
    require_held(value, result_type(input, tensor1, tensor2))
    return elementwise(lambda x, a, b: x + a * value * b, input, tensor1, tensor2)


@spelling("ldexp")
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    dtype = floating(result_type(input, other))
    if other.dtype.is_float:
        return elementwise(lambda x, power: x * ops.exp2(power), input, other, dtype=dtype)

    def scaled(x: Tensor, power: Tensor) -> Tensor:
        """Scales in steps that FP64 holds. Only the last can make a subnormal, so the result is rounded once."""
        steps = []
        for _ in range(3 if dtype is FP64 else 1):
            steps.append(ops.clip(power, -_MAX_STEP, _MAX_STEP))
            power = power - steps[-1]
        return functools.reduce(ops.mul, map(ops.exp2, reversed(steps)), x)

    return converted(elementwise(scaled, input, other, dtype=FP64), dtype)


@spelling("isclose", one_dtype="input other")
def isclose(input: Tensor, other: Tensor, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False) -> Tensor:
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        require_of(tolerance, lambda x: x >= 0, f"{name} cannot be negative")
    a, b = aligned(*(converted(each, working(floating(result_type(input, other)))) for each in (input, other)))
    error = ops.abs(a - b)
    is_near = ops.logical_and(error < math.inf, error <= ops.abs(b * rtol) + atol)
    is_close = ops.where(a == b, True, is_near)
    return ops.where(ops.logical_and(a != a, b != b), True, is_close) if equal_nan else is_close


@spelling("heaviside", one_dtype="input other")
def heaviside(input: Operand, other: Operand) -> Tensor:
    return elementwise(lambda x, at_zero: ops.where(x == 0, at_zero, converted(x > 0, x.dtype)), input, other)


spelling("maximum")(_promoting(ops.maximum))
spelling("minimum")(_promoting(ops.minimum))
spelling("fmax")(_promoting(_skipping_nan(ops.maximum)))
spelling("fmin")(_promoting(_skipping_nan(ops.minimum)))
spelling("gcd")(_promoting(ops.gcd))
spelling("lcm")(_promoting(lambda a, b: ops.abs(ops.floor_div(a, ops.gcd(a, b)) * b)))
spelling("mul multiply")(_modular(ops.mul))
spelling("floor_divide")(_dividing(ops.floor_div))
spelling("remainder")(_dividing(ops.remainder))
spelling("fmod")(_dividing(ops.fmod))
spelling("atan2 arctan2")(_on_floats(ops.atan2))
spelling("hypot")(_on_floats(ops.hypot))
spelling("copysign")(_on_floats(ops.copysign))
spelling("logaddexp")(_on_floats(log_add_exp))
spelling("xlogy")(_on_floats(x_log_y))
spelling("bitwise_and")(_on_bits(_modular(ops.bitwise_and)))
spelling("bitwise_or")(_on_bits(_modular(ops.bitwise_or)))
spelling("bitwise_xor")(_on_bits(_modular(ops.bitwise_xor)))
spelling("bitwise_left_shift")(_on_bits(_promoting(ops.bitwise_left_shift)))
spelling("bitwise_right_shift")(_on_bits(_promoting(ops.bitwise_right_shift)))
spelling("logical_and")(_on_truth(ops.bitwise_and))
spelling("logical_or")(_on_truth(ops.bitwise_or))
spelling("logical_xor")(_on_truth(ops.bitwise_xor))
equal_elements = spelling("eq")(_comparing(ops.eq))
spelling("ne not_equal")(_comparing(ops.ne))
spelling("lt less")(_comparing(ops.lt))
spelling("le less_equal")(_comparing(ops.le))
spelling("gt greater")(_comparing(ops.gt))
spelling("ge greater_equal")(_comparing(ops.ge))
