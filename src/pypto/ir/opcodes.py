"""The scalar functions that an `Elementwise` node applies, and the rounding modes of a `Cast`.

Arithmetic exists on FP32, FP64, the integers and BOOL. The narrower formats are only moved, selected and cast.
Floats follow IEEE 754 and integers wrap. Nothing traps: an integer divided by zero gives 0, remainder too.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from pypto.ir.dtype import BOOL, FP32, FP64, SIGNED, UNSIGNED, DataType

REALS = frozenset({FP32, FP64})
INTEGERS = SIGNED | UNSIGNED
NUMBERS = REALS | INTEGERS
ARITHMETIC = NUMBERS | {BOOL}

Range = tuple[int, int]  # the least and the greatest value


class Opcode(NamedTuple):
    arity: int
    dtypes: frozenset[DataType]  # of the operands, which all share one
    cost: int  # roughly, in vector instructions
    gives_bool: bool = False


def _each(names: str, signature: Opcode) -> dict[str, Opcode]:
    return dict.fromkeys(names.split(), signature)


OPCODES: dict[str, Opcode] = {
    **_each("neg abs", Opcode(1, NUMBERS, 1)),
    **_each("floor ceil trunc rint", Opcode(1, REALS, 1)),
    **_each("sqrt", Opcode(1, REALS, 6)),
    **_each("exp exp2 expm1 sigmoid log log2 log10 log1p", Opcode(1, REALS, 16)),
    **_each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc cbrt", Opcode(1, REALS, 30)),
    **_each("not", Opcode(1, INTEGERS | {BOOL}, 1)),
    **_each("add sub mul", Opcode(2, NUMBERS, 1)),
    # NaN on either side gives NaN.
    **_each("max min", Opcode(2, NUMBERS, 2)),
    # Integer `div` truncates. `fmod` has the dividend's sign; `remainder`, like `floor_div`, follows Python.
    **_each("div", Opcode(2, NUMBERS, 5)),
    **_each("fmod floor_div remainder pow", Opcode(2, NUMBERS, 40)),
    **_each("atan2 hypot", Opcode(2, REALS, 30)),
    **_each("copysign", Opcode(2, REALS, 1)),
    **_each("gcd", Opcode(2, INTEGERS, 200)),
    **_each("and or xor", Opcode(2, INTEGERS | {BOOL}, 1)),
    # A count that is negative or past the width shifts every bit out. `shr` is arithmetic on signed types.
    **_each("shl shr", Opcode(2, INTEGERS, 2)),
    **_each("eq ne lt le gt ge", Opcode(2, NUMBERS, 1, gives_bool=True)),
    # The first operand is the BOOL condition; the other two share any dtype.
    **_each("where", Opcode(3, frozenset(DataType), 1)),
}


def result_range(opcode: str, dtype: DataType, *operands: Range) -> Range:
    """Returns bounds on an integer result, given those of its operands. It knows the steps that unpack bits."""
    (a, b), (c, d), (low, high) = operands[0], operands[-1], dtype.int_range
    match opcode:
        case "and" if a >= 0 or c >= 0:
            low, high = 0, min(most for least, most in operands if least >= 0)
        case "or" | "xor" if a >= 0 and c >= 0:
            low, high = 0, (1 << max(b, d).bit_length()) - 1
        case "shl" if 0 <= c == d < dtype.bits:
            low, high = a << c, b << c
        case "shr" if 0 <= c == d < dtype.bits:
            low, high = a >> c, b >> c
        case "add":
            low, high = a + c, b + d
        case "sub":
            low, high = a - d, b - c
        case "remainder" if c > 0:
            low, high = 0, d - 1
        case "floor_div" if c == d > 0:
            low, high = a // c, b // c
    return wrapped_range(dtype, (low, high))


def wrapped_range(dtype: DataType, *ranges: Range) -> Range:
    """Returns bounds on a value from any of `ranges`, once it is wrapped into `dtype`."""
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    return (low, high) if dtype.wrap(low) == low and dtype.wrap(high) == high else dtype.int_range


class Rounding(enum.Enum):
    """Which neighbour a `Cast` takes when the target cannot hold the value."""

    EVEN = "even"
    AWAY = "away"  # to nearest, ties away from zero
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ODD = "odd"


def identity(combiner: str, dtype: DataType) -> float:
    """The value that changes nothing when it is combined with another."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.int_range
    value = {"max": low, "min": high, "mul": 1, "div": 1, "and": -1 if dtype.is_int and low else high}.get(combiner, 0)
    return float(value) if dtype.is_float else value
