"""Rounding floats to whole numbers, and numbers to FP32 and FP64, in every mode."""

from __future__ import annotations

import struct

from pypto.backends.maths.lanes import L
from pypto.ir.dtype import FP32, FP64, UNSIGNED_OF_SIZE, DataType
from pypto.ir.opcodes import Rounding

PRECISION = {FP32: 24, FP64: 53}
_INSTRUCTIONS = {Rounding.EVEN: "rint", Rounding.FLOOR: "floor", Rounding.CEIL: "ceil", Rounding.TRUNC: "trunc"}


def bits_of(value: float, dtype: DataType) -> int:
    """The bit pattern of a constant in FP32 or FP64."""
    return int.from_bytes(struct.pack(">f" if dtype is FP32 else ">d", value))


def nearest_whole(x: L, factor: float = 1, bias: int = 0) -> tuple[L, L]:
    """The whole number `n` nearest to a small `x * factor`, and an unsigned integer whose low bits are `n + bias`."""
    # Floats this large are one apart, so the addition rounds, and leaves the result in the mantissa.
    shift = 1.5 * 2.0 ** (PRECISION[x.dtype] - 1) + bias
    shifted = x + shift if factor == 1 else x.fma(factor, shift)
    return shifted - shift, shifted.view(UNSIGNED_OF_SIZE[x.dtype.bytes])


def to_whole(x: L, rounding: Rounding) -> L:
    if rounding is Rounding.AWAY:
        # A full half would carry the float just below one half up to 1.
        return (x + x.constant(0.5 - 2.0 ** -(PRECISION[x.dtype] + 1)).copysign(x)).basic("trunc")
    if rounding is Rounding.ODD:
        odd = (x.abs() * 0.5).basic("trunc").fma(2, 1).copysign(x)
        return odd.replace(x.basic("trunc").eq(x), x)
    return x.basic(_INSTRUCTIONS[rounding])


def to_real(x: L, target: DataType, rounding: Rounding) -> L:
    """An integer, FP32 or FP64 as FP32 or FP64."""
    if rounding is Rounding.EVEN or PRECISION.get(x.dtype, x.dtype.bits) <= PRECISION[target]:
        return x.to(target)
    if target is FP64:  # From a 64-bit integer, as the sum of two parts that FP64 holds exactly.
        low_bits = x & 0x7FF
        high, low = (x ^ low_bits).to(FP64), low_bits.to(FP64)
        nearest = high + low
        return _redirect(nearest, low - (nearest - high), rounding)
    # Rounding to odd first keeps all that a second, coarser rounding needs to know.
    wide = to_real(x, FP64, Rounding.ODD)
    nearest = wide.to(FP32)
    return _redirect(nearest, wide - nearest.to(FP64), rounding)


def _redirect(nearest: L, error: L, rounding: Rounding) -> L:
    """Round `nearest + error` in another mode, given that to nearest even it is `nearest`. `error` is FP64."""
    bits = nearest.view(UNSIGNED_OF_SIZE[nearest.dtype.bytes])
    excess = error * nearest.constant(1).copysign(nearest).to(FP64)
    neighbour = (excess > 0).where(bits + 1, bits - 1).view(nearest.dtype)
    match rounding:
        case Rounding.FLOOR:
            moves = error < 0
        case Rounding.CEIL:
            moves = error > 0
        case Rounding.TRUNC:
            moves = excess < 0
        case Rounding.ODD:
            moves = (error.abs() > 0) & (bits & 1).eq(0)
        case _:
            moves = (excess > 0) & (neighbour - nearest).to(FP64).eq(error + error)
    return nearest.replace(moves, neighbour)
