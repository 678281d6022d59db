"""Elementwise arithmetic on two operands, which broadcast."""

from __future__ import annotations

import functools
import math

from pypto.error import type_error
from pypto.ir.dtype import BOOL, FP32, FP64, INT64, DataType
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.enums import PrecisionType
from pypto.language.ops.operands import (
    FLOAT,
    INT,
    NUMBER,
    TRUTH,
    DtypeSet,
    Operand,
    constant,
    exact,
    in_range_of,
    inspected_operand,
    is_float,
    operation,
    read,
    require_member,
    require_of,
    result,
    scalar_operand,
    truncated,
)
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.tensor.tensor import Tensor, require_tensor
from pypto.language.tiles import Number, apply

HIGH_PRECISION = PrecisionType.HIGH_PRECISION

_CHAINED = frozenset({"add", "sub", "mul", "fmod"})


def _whole_operand(value: Operand, dtype: DataType) -> Number:
    if is_float(scalar := scalar_operand(value)):
        type_error(f"the tensor is {dtype.label} and the scalar {scalar} is a float. Pass an int, or use pypto.cast")
    return scalar


def _operand(value: Operand, dtype: DataType, chained: bool = False) -> Tile | Number:
    if isinstance(value, Tensor):
        return read(value, NUMBER, chained)
    return scalar_operand(value) if dtype.is_float else _whole_operand(value, dtype)


def _either(opcode: str, allowed: DtypeSet, a: Operand, b: Operand) -> Tensor:
    """Applies an opcode that takes a scalar on either side."""
    dtype, chained = allowed.shared_by(a, b), opcode in _CHAINED
    return result(apply(opcode, _operand(a, dtype, chained), _operand(b, dtype, chained)), dtype, chained)


def _binary(opcode: str, allowed: DtypeSet, a: Tensor, b: Operand) -> Tensor:
    return _either(opcode, allowed, require_tensor(a, "the first operand"), b)


def _real(opcode: str, allowed: DtypeSet, a: Operand, b: Operand) -> Tensor:
    """Applies an opcode of floats. Integers become FP32."""
    dtype = allowed.shared_by(a, b)
    if dtype.is_float:
        return _either(opcode, allowed, a, b)

    def real(x: Operand) -> Tile | Number:
        return tiles.cast(read(x, NUMBER), FP32) if isinstance(x, Tensor) else _whole_operand(x, dtype)

    return Tensor.of(apply(opcode, real(a), real(b)))


def _tensors(a: object, b: object) -> tuple[Tensor, Tensor]:
    return require_tensor(a, "the first operand"), require_tensor(b, "the second operand")


def _truncated(value: Operand) -> Operand:
    """Truncates a float scalar, as some of PyPTO's integer operations do."""
    return value if isinstance(value, Tensor) or not is_float(scalar_operand(value)) else truncated(value)


@operation
def add(input_tensor: Tensor, other: Operand) -> Tensor:
    """The sum."""
    return _binary("add", NUMBER, input_tensor, other)


@operation
def sub(input_tensor: Tensor, other: Operand) -> Tensor:
    """The difference."""
    return _binary("sub", NUMBER, input_tensor, other)


@operation
def mul(input_tensor: Tensor, other: Operand) -> Tensor:
    """The product."""
    return _binary("mul", NUMBER, input_tensor, other)


@operation
def div(input: Tensor, other: Operand, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
    """True division. Integers give FP32."""
    require_member(precision_type, PrecisionType, "precision_type")
    return quotient(require_tensor(input, "the dividend"), other)


@operation
def quotient(dividend: Operand, divisor: Operand) -> Tensor:
    """The `/` operator, which takes a scalar on either side."""
    return _real("div", NUMBER, dividend, divisor)


@operation
def floor_div(input: Tensor, other: Operand) -> Tensor:
    """The quotient rounded down, in the operands' dtype."""
    return _binary("floor_div", NUMBER, input, other)


@operation
def ceil_div(self: Tensor, other: Operand) -> Tensor:
    """The quotient of integers, rounded up."""
    below, rest = (read(_binary(opcode, INT, self, other), INT) for opcode in ("floor_div", "remainder"))
    return Tensor.of(apply("add", below, tiles.cast(apply("ne", rest, 0), below.dtype)))


@operation
def remainder(input: Operand, other: Operand, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
    """What `floor_div` leaves over. It has the divisor's sign."""
    require_member(precision_type, PrecisionType, "precision_type")
    return _either("remainder", NUMBER, input, other)


@operation
def fmod(input: Tensor, other: Operand, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
    """What division toward zero leaves over. It has the dividend's sign."""
    require_member(precision_type, PrecisionType, "precision_type")
    if NUMBER.of(input).is_float and not isinstance(other, Tensor) and is_float(scalar_operand(other)):
        require_of(other, lambda x: abs(x) < math.inf, "a scalar divisor of fmod must be finite")
    return _binary("fmod", NUMBER, input, other)


@operation
def pow(base: Tensor, other: Operand, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
    """`base ** other`. The dtypes may differ: a float beats an integer, and two kinds of float give FP32."""
    require_member(precision_type, PrecisionType, "precision_type")
    exponent = other if isinstance(other, Tensor) else inspected_operand(other)
    dtype = _power_dtype(base, exponent)
    wide = tiles.arithmetic_dtype(dtype)
    x = tiles.cast(read(base, NUMBER), wide)
    if isinstance(exponent, Tensor):
        return result(apply("pow", x, tiles.cast(read(exponent, NUMBER), wide)), dtype)
    if isinstance(exponent, RunTimeNumber):
        return result(_run_time_power(x, exponent), dtype)
    return result(_constant_power(x, exponent), dtype)


def _power_dtype(base: Tensor, exponent: Tensor | Number) -> DataType:
    dtype = NUMBER.of(base, "the base")
    if not isinstance(exponent, Tensor):
        return FP32 if dtype.is_int and is_float(exponent) else dtype
    floats = {dtype, NUMBER.of(exponent, "the exponent")} & FLOAT.dtypes
    if len(floats) == 2:
        return FP64 if FP64 in floats else FP32
    return floats.pop() if floats else INT.shared_by(base, exponent)


def _constant_power(x: Tile, exponent: float) -> Tile:
    if exponent in (1, 2, 3):
        return functools.reduce(functools.partial(apply, "mul"), [x] * int(exponent))
    if x.dtype.is_float:
        return apply("pow", x, exponent)
    # The exponent need not fit the dtype, so it is replaced by one that does and gives the same powers.
    if exponent >= 0:
        period = 1 << x.dtype.bits - 2
        return apply("pow", x, min(exponent, period + exponent % period))
    return apply("pow", x, exponent % 2 - 2) if x.dtype.is_signed else tiles.cast(apply("eq", x, 1), x.dtype)


def _run_time_power(x: Tile, exponent: RunTimeNumber) -> Tile:
    """Returns what `_constant_power` gives, whatever the exponent turns out to be."""
    given = tiles.fill(exponent, FP64 if x.dtype.is_float else INT64, x.shape, x.valid)
    if x.dtype.is_int:
        power = tiles.cast(apply("pow", tiles.cast(x, INT64), given), x.dtype)
        return power if x.dtype.is_signed else apply("where", apply("lt", given, 0), _constant_power(x, -1), power)
    power = apply("pow", x, exponent)
    for small in (1, 2, 3):
        power = apply("where", apply("eq", given, small), _constant_power(x, small), power)
    return power


def _extreme(opcode: str, a: Operand, b: Operand) -> Tensor:
    dtype = NUMBER.shared_by(a, b)
    like = read(a if isinstance(a, Tensor) else require_tensor(b, "an operand"), NUMBER)
    x, y = (read(each, NUMBER) if isinstance(each, Tensor) else constant(each, dtype, like) for each in (a, b))
    return result(apply(opcode, x, y), dtype)


@operation
def maximum(input: Operand, other: Operand) -> Tensor:
    """The larger operand, or NaN if either is."""
    return _extreme("max", input, other)


@operation
def minimum(input: Operand, other: Operand) -> Tensor:
    """The smaller operand, or NaN if either is."""
    return _extreme("min", input, other)


@operation
def hypot(self: Tensor, other: Tensor) -> Tensor:
    """`sqrt(a * a + b * b)`, with no overflow on the way."""
    return _either("hypot", FLOAT, *_tensors(self, other))


@operation
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of the point `(x, y)`, between -pi and pi."""
    return _either("atan2", FLOAT, *_tensors(y, x))


@operation
def copysign(input: Tensor, other: Tensor) -> Tensor:
    """The magnitude of `input` with the sign of `other`. Integers give FP32."""
    return _real("copysign", NUMBER, *_tensors(input, other))


@operation
def expand_exp_dif(input: Tensor, other: Tensor) -> Tensor:
    """`exp(input - other)`."""
    dtype = FLOAT.shared_by(*_tensors(input, other))
    return result(apply("exp", apply("sub", read(input, FLOAT), read(other, FLOAT))), dtype)


@operation
def gcd(input: Tensor, other: Operand) -> Tensor:
    """The greatest common divisor; 0 for two zeros."""
    dtype = INT.of(input)
    if not isinstance(other, Tensor):
        known = other if type(other) is int else "this scalar"
        require_of(other, in_range_of(dtype), f"{dtype.label} cannot hold {known}. Convert the tensor with pypto.cast")
    return _binary("gcd", INT, input, _truncated(other))


@operation
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both operands are non-zero. Their dtypes may differ. BOOL."""
    return Tensor.of(apply("and", *(tiles.cast(exact(each, TRUTH), BOOL) for each in (input, other))))


@operation
def bitwise_and(self: Tensor, other: Operand) -> Tensor:
    """The bits that are set in both integers."""
    return _binary("and", INT, self, other)


@operation
def bitwise_or(input1: Tensor, input2: Operand) -> Tensor:
    """The bits that are set in either integer."""
    return _binary("or", INT, input1, input2)


@operation
def bitwise_xor(first: Tensor, second: Operand) -> Tensor:
    """The bits that are set in just one of the integers."""
    return _binary("xor", INT, first, second)


@operation
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`. A count that is negative, or not below the width, shifts every bit out."""
    return _either("shl", INT, _truncated(input), _truncated(other))


@operation
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`, keeping the sign. A count that is negative, or not below the width, shifts every bit out."""
    return _either("shr", INT, _truncated(input), _truncated(other))
