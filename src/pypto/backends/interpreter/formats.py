"""How the interpreter holds each dtype in NumPy, and what a cast between two of them means.

A cast goes by value: decode the source exactly, round once to the target's grid, look up the code.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pypto.ir import dtype as dt
from pypto.ir.dtype import DataType
from pypto.ir.opcodes import Rounding

Array = NDArray[Any]

_STORAGE: dict[DataType, np.dtype[Any]] = {
    **{dtype: np.dtype(dtype.label.lower()) for dtype in dt.SIGNED | dt.UNSIGNED | {dt.BOOL}},
    **{dtype: np.dtype(f"float{dtype.bits}") for dtype in (dt.FP16, dt.FP32, dt.FP64)},
    dt.BF16: np.dtype(np.uint16),
}


def numpy_dtype(dtype: DataType) -> np.dtype[Any]:
    """Returns the storage dtype. A format that NumPy lacks is an unsigned code, a 4-bit one in a byte's low half."""
    return _STORAGE.get(dtype, np.dtype(np.uint8))


def cast(values: Array, source: DataType, target: DataType, rounding: Rounding, saturate: bool) -> Array:
    with np.errstate(all="ignore"):
        numbers = _decode(np.asarray(values, numpy_dtype(source)).ravel(), source)
        if target is dt.BOOL:
            result = numbers != 0
        elif target.is_int or target is dt.INT4:
            result = _to_integer(numbers, target, rounding, saturate)
        elif target in (dt.FP16, dt.FP32, dt.FP64) and rounding is Rounding.EVEN and not saturate:
            result = numbers.astype(numpy_dtype(target))
        else:
            result = _to_float(numbers, target, rounding, saturate)
    return np.reshape(result, np.shape(values))


class _Grid(NamedTuple):
    """The finite values of a float format."""

    mantissa_bits: int
    least_exponent: int  # of the least positive value
    largest: float


_GRIDS = {
    dt.FP32: _Grid(23, -149, (2 - 2**-23) * 2.0**127),
    dt.BF16: _Grid(7, -133, (2 - 2**-7) * 2.0**127),
    dt.FP16: _Grid(10, -24, 65504),
    dt.E5M2: _Grid(2, -16, 57344),
    dt.E4M3: _Grid(3, -9, 448),
    dt.E8M0: _Grid(0, -127, 2.0**127),
    dt.HF8: _Grid(3, -22, 32768),
    **dict.fromkeys([dt.E2M1, dt.E2M1X2], _Grid(1, -1, 6)),
    **dict.fromkeys([dt.E1M2, dt.E1M2X2], _Grid(2, -2, 1.75)),
}


def _hf8_magnitude(code: int) -> float:
    bits = f"{code:07b}"
    for prefix, exponent_width in ("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0):
        if bits.startswith(prefix):
            field, mantissa = bits[len(prefix) :][:exponent_width], bits[len(prefix) + exponent_width :]
            # The exponent is sign and magnitude, and the magnitude's leading one is implied.
            exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if field else 0
            return math.ldexp(int("1" + mantissa, 2), exponent - len(mantissa))
    return math.ldexp(1, code - 23) if code else 0.0


def _value_table(dtype: DataType) -> Array:
    """The value of every code of an 8- or 4-bit float format."""
    if dtype is dt.E8M0:
        return np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)
    if dtype is dt.HF8:
        half = np.array([_hf8_magnitude(code) for code in range(128)])
        half[0x6F] = np.inf
        return np.concatenate([half, [np.nan], -half[1:]])
    grid = _GRIDS[dtype]
    implied_one = 1 << grid.mantissa_bits
    exponent, mantissa = np.divmod(np.arange(1 << dtype.bits - 1), implied_one)
    half = np.ldexp(1.0 * mantissa + implied_one * (exponent > 0), grid.least_exponent + np.maximum(exponent - 1, 0))
    half[half > grid.largest] = np.nan
    if dtype is dt.E5M2:
        half[0x7C] = np.inf
    return np.concatenate([half, -half])


_VALUES = {dtype: _value_table(dtype) for dtype in dt.MINIFLOATS}


def _decode(values: Array, dtype: DataType) -> Array:
    """The same numbers, in a dtype that NumPy can compute with."""
    if dtype in _VALUES:
        return np.take(_VALUES[dtype], values, mode="wrap")
    if dtype is dt.BF16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    if dtype is dt.INT4:
        return (values << 4).view(np.int8) >> 4
    return values.astype(np.uint8) if dtype is dt.BOOL else values


def _encode(numbers: Array, dtype: DataType) -> Array:
    """The inverse of `_decode`, for numbers on the format's grid. What the format lacks becomes NaN."""
    if dtype is dt.BF16:
        return (numbers.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    if dtype not in _VALUES:
        return numbers.astype(numpy_dtype(dtype))
    table, sign_bit = _VALUES[dtype], 1 << dtype.bits - 1
    magnitudes = table if dtype is dt.E8M0 else table[:sign_bit]
    order = np.argsort(magnitudes, kind="stable")
    codes: Array = order.take(np.searchsorted(magnitudes[order], np.abs(numbers)), mode="clip").astype(np.uint8)
    if dtype is dt.HF8:  # Its NaN takes the place of -0.
        return np.where(np.isnan(numbers), sign_bit, np.where(numbers < 0, codes | sign_bit, codes))
    return np.where(np.signbit(numbers), codes | sign_bit, codes)


def _round(whole: Array, fraction: Array, negative: Array, rounding: Rounding) -> Array:
    """The magnitude `whole + fraction`, rounded to a whole number."""
    match rounding:
        case Rounding.EVEN:
            up = (fraction > 0.5) | ((fraction == 0.5) & _is_odd(whole))
        case Rounding.AWAY:
            up = fraction >= 0.5
        case Rounding.FLOOR:
            up = (fraction > 0) & negative
        case Rounding.CEIL:
            up = (fraction > 0) & ~negative
        case Rounding.ODD:
            up = (fraction > 0) & ~_is_odd(whole)
        case Rounding.TRUNC:
            return whole
    return np.asarray(whole + up)


def _is_odd(whole: Array) -> Array:
    return np.asarray(np.floor(whole / 2) * 2 != whole)


def _round_to_multiple(numbers: Array, exponent: Array | int, rounding: Rounding) -> Array:
    """Round to a multiple of `2**exponent`."""
    fraction, whole = np.modf(np.ldexp(np.abs(numbers), -exponent))
    fraction[(whole == 0) & (fraction == 0) & (numbers != 0)] = 0.25  # The scaling underflowed.
    return np.asarray(np.copysign(np.ldexp(_round(whole, fraction, numbers < 0, rounding), exponent), numbers))


def _to_integer(numbers: Array, target: DataType, rounding: Rounding, saturate: bool) -> Array:
    low, high = target.int_range
    if numbers.dtype.kind == "f":
        numbers = _round_to_multiple(numbers.astype(np.float64), 0, rounding)
        # A number too large for the machine's conversion may give anything; this is what x86 gives.
        limit = 2.0**63 if target.bits == 64 or target is dt.UINT32 or saturate else 2.0**31
        folded = np.where(numbers >= limit, numbers - 2 * limit, numbers) if target is dt.UINT64 else numbers
        integers = np.where(np.abs(folded) < limit, folded, -limit).astype(np.int64)
    else:
        integers = numbers
    result = integers.astype(numpy_dtype(target))
    if saturate:
        result[numbers >= high] = high
        result[numbers <= low] = np.array(low).astype(result.dtype)
        result[np.isnan(numbers)] = 0
    return result & 15 if target is dt.INT4 else result


def _to_double(numbers: Array, rounding: Rounding) -> Array:
    if numbers.dtype.kind == "f" or numbers.itemsize < 8:
        return numbers.astype(np.float64)
    magnitude = np.abs(numbers).view(np.uint64)
    excess = np.frexp(magnitude >> 53)[1]
    whole, lost = np.divmod(magnitude, 1 << excess.astype(np.uint64))
    rounded = _round(whole.astype(np.float64), np.ldexp(lost, -excess), numbers < 0, rounding)
    return np.asarray(np.copysign(np.ldexp(rounded, excess), numbers))


def _to_float(numbers: Array, target: DataType, rounding: Rounding, saturate: bool) -> Array:
    if target is dt.FP64:
        largest = np.finfo(np.float64).max if saturate else np.inf
        return np.clip(_to_double(numbers, rounding), -largest, largest)
    grid = _GRIDS[target]
    # Rounding to odd first keeps all that a second, coarser rounding needs to know.
    numbers = _to_double(numbers, Rounding.ODD)
    if target is dt.E8M0:  # It has no sign and no zero.
        numbers = np.maximum(np.abs(numbers), 2.0**grid.least_exponent)
    if target in dt.FP4S:  # They have no NaN and no infinity.
        numbers, saturate = np.where(np.isnan(numbers), 0, numbers), True

    exponent = np.frexp(numbers)[1] - 1
    taper = np.digitize(np.abs(exponent), [4, 8, 16]).astype(exponent.dtype) if target is dt.HF8 else 0
    spacing = np.maximum(exponent - (grid.mantissa_bits - taper), grid.least_exponent)
    rounded = _round_to_multiple(numbers, spacing, rounding)

    # As in IEEE 754, a finite number overflows only if it is rounded to nearest or away from zero.
    inward = {Rounding.FLOOR: numbers > 0, Rounding.CEIL: numbers < 0, Rounding.TRUNC: True, Rounding.ODD: True}
    clamps = saturate | (np.isfinite(numbers) & inward.get(rounding, False))
    overflow = np.copysign(np.where(clamps, grid.largest, np.inf), numbers)
    return _encode(np.where(np.abs(rounded) > grid.largest, overflow, rounded), target)
