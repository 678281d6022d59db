"""Casts between any two dtypes: widen the source to a dtype with arithmetic, then round once."""

from __future__ import annotations

import sys

from pypto.backends.maths import formats
from pypto.backends.maths.lanes import L
from pypto.backends.maths.rounding import PRECISION, nearest_whole, to_real, to_whole
from pypto.ir.dtype import BOOL, FP32, FP64, INT4, INT8, INT32, INT64, UINT8, UINT32, UINT64, DataType
from pypto.ir.opcodes import Rounding

_LARGEST = {FP32: (2 - 2**-23) * 2.0**127, FP64: sys.float_info.max, **formats.LARGEST}


def cast(x: L, target: DataType, rounding: Rounding, saturate: bool) -> L:
    x = _widen(x)
    if target is BOOL:
        return x.ne(0)
    if target is INT4:
        return (_to_integer(x, target, rounding, saturate).to(UINT8) & 15).view(INT4)
    if target.is_int:
        return _to_integer(x, target, rounding, saturate).to(target)
    return _to_float(x, target, rounding, saturate)


def _widen(x: L) -> L:
    if x.dtype is BOOL:
        return x.to(UINT8)
    if x.dtype is INT4:
        return x.view(INT8) << 4 >> 4
    return formats.decode(x) if x.dtype in formats.LARGEST else x


def _to_integer(x: L, target: DataType, rounding: Rounding, saturate: bool) -> L:
    """Returns an integer of any dtype, whose low bits are `x` cast to `target`."""
    if x.dtype.is_int:
        return _clamp_integer(x, target) if saturate else x
    if saturate:
        return _saturate_float(x, target, rounding)
    x = _round_for_convert(x, rounding)
    if target is UINT64:
        x = x.replace(x >= 2.0**63, x - 2.0**64)
    return x.to(INT64 if target.bits == 64 or target is UINT32 else INT32)


def _round_for_convert(x: L, rounding: Rounding) -> L:
    return x if rounding is Rounding.TRUNC else to_whole(x, rounding)


def _clamp_integer(x: L, target: DataType) -> L:
    (low, high), (least, greatest) = target.int_range, x.dtype.int_range
    x = x.at_least(low) if low > least else x
    return x.at_most(high) if high < greatest else x


def _saturate_float(x: L, target: DataType, rounding: Rounding) -> L:
    low, high = target.int_range
    # NaN must become 0. If the lower bound is 0, `larger` already does that.
    x = x.replace(x.ne(x), 0).at_least(low) if low else x.apply("larger", 0)
    if target.bits > PRECISION[x.dtype]:  # The upper bound is no float.
        return _round_for_convert(x, rounding).to(target).replace(x >= float(high + 1), high)
    if rounding is Rounding.EVEN:
        return nearest_whole(x.at_most(high))[1]
    return _round_for_convert(x.at_most(high), rounding).to(target if target.bits == 32 else INT32)


def _to_float(x: L, target: DataType, rounding: Rounding, saturate: bool) -> L:
    largest = _LARGEST[target]
    if target in PRECISION:
        result = to_real(x, target, rounding)
        return result.clamp(-largest, largest) if saturate and x.dtype.is_float else result
    # Rounding to odd on the way avoids a double rounding. An integer that FP32 must round overflows most formats.
    overflows_if_inexact = x.dtype.is_int and largest < 2 ** PRECISION[FP32]
    x = to_real(x, FP32, Rounding.EVEN if overflows_if_inexact else Rounding.ODD)
    return formats.encode(x, target, rounding, saturate)
