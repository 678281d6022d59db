"""Elementwise functions of one tensor, other than the transcendental ones."""

from __future__ import annotations

import builtins
import math
import sys

from pypto.ir.dtype import BOOL, INT64, SIGNED_OF_SIZE, UINT64
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.ops.operands import (
    BITS,
    FLOAT,
    NUMBER,
    TRUTH,
    Scalar,
    exact,
    operation,
    read,
    require_of,
    result,
    scalar_operand,
)
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.tensor import Tensor, rounded
from pypto.language.tiles import apply


@operation
def abs(a: Tensor) -> Tensor:
    """The magnitude."""
    return result(apply("abs", read(a, NUMBER)), a.dtype)


@operation
def neg(a: Tensor) -> Tensor:
    """The negation. Integers wrap."""
    return result(apply("neg", read(a, NUMBER)), a.dtype)


@operation
def sign(a: Tensor) -> Tensor:
    """-1, 0 or 1, in the operand's dtype. NaN gives 0."""
    x = exact(a, NUMBER)
    above, below = (tiles.cast(apply(test, x, 0), x.dtype) for test in ("gt", "lt"))
    return result(apply("sub", above, below), a.dtype)


@operation
def signbit(a: Tensor) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0. BOOL."""
    dtype = NUMBER.of(a)
    bits = tiles.bitcast(rounded(a), SIGNED_OF_SIZE[dtype.bytes] if dtype.is_float else dtype)
    return Tensor.of(apply("lt", bits, 0))


@operation
def relu(a: Tensor) -> Tensor:
    """The larger of each element and 0."""
    x = read(a, NUMBER)
    with tiles.ties_to("first"):
        return result(apply("max", 0, x), a.dtype)


@operation
def lrelu(other: Tensor, negative_slope: Scalar = 0.01) -> Tensor:
    """Leaky ReLU: negative elements are multiplied by `negative_slope`."""
    x, slope = read(other, FLOAT), scalar_operand(negative_slope, "negative_slope")
    require_of(negative_slope, lambda x: (x >= 0) & (x < math.inf), "negative_slope must be finite and not negative")
    return result(apply("where", apply("gt", x, 0), x, apply("mul", x, slope)), other.dtype)


def _to_whole(opcode: str, input: Tensor) -> Tensor:
    x = read(input, NUMBER)
    return result(apply(opcode, x) if x.dtype.is_float else x, input.dtype)


@operation
def ceil(input: Tensor) -> Tensor:
    """Rounds up to a whole number."""
    return _to_whole("ceil", input)


@operation
def floor(input: Tensor) -> Tensor:
    """Rounds down to a whole number."""
    return _to_whole("floor", input)


@operation
def trunc(input: Tensor) -> Tensor:
    """Rounds toward zero to a whole number."""
    return _to_whole("trunc", input)


@operation
def round(input: Tensor, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places, ties to even. A negative count rounds to tens, hundreds and so on."""
    places = to_int(decimals, "decimals")
    if places == 0 or (places > 0 and NUMBER.of(input).is_int):
        return _to_whole("rint", input)
    x, scale = read(input, NUMBER), 10 ** min(builtins.abs(places), sys.float_info.max_10_exp)
    if x.dtype.is_int:
        return result(_nearest_multiple(x, scale), input.dtype)
    # Dividing by 10 is exact more often than multiplying by 0.1.
    there, back = ("mul", "div") if places > 0 else ("div", "mul")
    return result(apply(back, apply("rint", apply(there, x, scale)), scale), input.dtype)


def _nearest_multiple(x: Tile, step: int) -> Tile:
    x = tiles.cast(x, INT64 if x.dtype.is_signed else UINT64)
    if step > x.dtype.int_range[1]:
        return tiles.fill(0, x.dtype, x.shape, x.valid)
    below = apply("floor_div", x, step)
    # Adding the parity tips a tie toward the even multiple.
    goes_up = apply("gt", apply("add", apply("remainder", x, step), apply("and", below, 1)), step // 2)
    return apply("mul", apply("add", below, tiles.cast(goes_up, x.dtype)), step)


@operation
def isnan(self: Tensor) -> Tensor:
    """Whether each element is NaN. BOOL."""
    x = exact(self, NUMBER)
    return Tensor.of(apply("ne", x, x))


@operation
def isfinite(self: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN. BOOL."""
    x = exact(self, NUMBER)
    return Tensor.of(apply("eq", apply("sub", x, x), 0))


@operation
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero. BOOL."""
    return Tensor.of(apply("not", tiles.cast(exact(input, TRUTH), BOOL)))


@operation
def bitwise_not(self: Tensor) -> Tensor:
    """Flips every bit of an integer, or the truth of a BOOL."""
    return Tensor.of(apply("not", exact(self, BITS)))
