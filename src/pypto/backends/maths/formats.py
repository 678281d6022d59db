"""The float formats narrower than FP32: their codes to and from FP32."""

from __future__ import annotations

import math
from typing import NamedTuple

from pypto.backends.maths.lanes import L
from pypto.backends.maths.rounding import bits_of, to_whole
from pypto.ir import dtype as dt
from pypto.ir.dtype import BF16, E4M3, E5M2, E8M0, FP4S, FP16, FP32, HF8, INT32, UINT8, UINT16, UINT32, DataType
from pypto.ir.opcodes import Rounding

_SIGN, _EXPONENT, _MANTISSA = 0x80000000, 0x7F800000, 0x007FFFFF


class _Layout(NamedTuple):
    """A format of sign, biased exponent and mantissa, with subnormals."""

    mantissa_bits: int
    least_exponent: int  # of a normal number
    largest: float

    @property
    def overflow(self) -> float:
        """The step after the largest value. Its code stands for infinity, or failing that for NaN."""
        return self.largest + math.ldexp(0.5, math.frexp(self.largest)[1] - self.mantissa_bits)


_LAYOUTS = {
    FP16: _Layout(10, -14, 65504),
    E5M2: _Layout(2, -14, 57344),
    E4M3: _Layout(3, -6, 448),
    **dict.fromkeys([dt.E2M1, dt.E2M1X2], _Layout(1, 0, 6)),
    **dict.fromkeys([dt.E1M2, dt.E1M2X2], _Layout(2, 0, 1.75)),
}

LARGEST = {
    BF16: (2 - 2**-7) * 2.0**127,
    E8M0: 2.0**127,
    HF8: 32768,
    **{dtype: layout.largest for dtype, layout in _LAYOUTS.items()},
}


def decode(x: L) -> L:
    if x.dtype is E5M2 and x.converts_half:  # It is the upper half of FP16.
        x = (x.view(UINT8).to(UINT16) << 8).view(FP16)
    if x.dtype is FP16 and x.converts_half:
        return x.to(FP32)
    code = x.view(dt.UNSIGNED_OF_SIZE[x.dtype.bytes]).to(UINT32)
    if x.dtype is BF16:
        return (code << 16).view(FP32)
    if x.dtype is E8M0:
        return (code << 23).at_least(bits_of(2.0**-127, FP32)).view(FP32).replace(code.eq(0xFF), math.nan)
    return _decode_hf8(code) if x.dtype is HF8 else _decode_layout(code, x.dtype)


def encode(x: L, target: DataType, rounding: Rounding, saturate: bool) -> L:
    if target in FP4S:  # They have no NaN and no infinity.
        x, saturate = x.replace(x.ne(x), 0), True
    if saturate:
        x = x.clamp(-LARGEST[target], LARGEST[target])
    if target is FP16 and rounding is Rounding.EVEN and x.converts_half:
        return x.to(FP16)
    if target is BF16:
        code = _drop_bits(x.view(UINT32), 16, rounding).replace(x.ne(x), 0x7FC0)
    elif target is E8M0:
        code = _encode_e8m0(x, rounding)
    elif target is HF8:
        code = _encode_hf8(x)
    else:
        code = _encode_layout(x if saturate else _bound(x, target, rounding), target, rounding)
    return code.to(dt.UNSIGNED_OF_SIZE[target.bytes]).view(target)


def _decode_layout(code: L, dtype: DataType) -> L:
    layout = _LAYOUTS[dtype]
    magnitude = code & ((1 << (dtype.bits - 1)) - 1)
    value = ((magnitude << (23 - layout.mantissa_bits)) + bits_of(2.0 ** (layout.least_exponent - 1), FP32)).view(FP32)
    # A subnormal was just given a leading one and half its weight. Undoing that would raise any normal number.
    bits = value.fma(2, -(2.0**layout.least_exponent)).basic("smaller", value).view(UINT32)
    if dtype not in FP4S:
        bits = bits.replace(value > layout.largest, bits | _EXPONENT)
    return (bits | (code << (32 - dtype.bits) & _SIGN)).view(FP32)


def _bound(x: L, dtype: DataType, rounding: Rounding) -> L:
    """Replace what overflows by the step after the largest value. Rounding toward zero keeps a finite number finite."""
    layout = _LAYOUTS[dtype]
    bounded = x.clamp(-layout.overflow, layout.overflow)
    if rounding in (Rounding.EVEN, Rounding.AWAY):
        return bounded
    low = layout.overflow if rounding is Rounding.FLOOR else layout.largest
    high = layout.overflow if rounding is Rounding.CEIL else layout.largest
    return bounded.replace(x.abs() < math.inf, x.clamp(-low, high))


def _encode_layout(x: L, dtype: DataType, rounding: Rounding) -> L:
    layout, bits = _LAYOUTS[dtype], x.view(UINT32)
    least_normal = bits_of(2.0**layout.least_exponent, FP32)
    binade = (bits & _EXPONENT).at_least(least_normal)
    # Count the format's steps from zero, at the spacing they have in this binade. The count includes the leading one,
    # so adding it to the exponent is right for subnormals too, and for a mantissa that rounds up into the next binade.
    steps_per_unit = (((2 * 127 + layout.mantissa_bits) << 23) - binade).view(FP32)
    steps = to_whole(x * steps_per_unit, rounding).abs().to(INT32).view(UINT32)
    code = ((binade - least_normal) >> (23 - layout.mantissa_bits)) + steps
    sign_bit = 1 << (dtype.bits - 1)
    if dtype not in FP4S:
        code = code.replace(x.ne(x), sign_bit - 1)
    return code | (bits >> (32 - dtype.bits) & sign_bit)


def _drop_bits(bits: L, count: int, rounding: Rounding) -> L:
    """Round off the last `count` bits of an FP32 pattern. A carry into the exponent is the right result."""
    half, full = 2 ** (count - 1), 2**count - 1
    match rounding:
        case Rounding.EVEN:
            bits = bits + (half - 1) + (bits >> count & 1)
        case Rounding.AWAY:
            bits = bits + half
        case Rounding.FLOOR:
            bits = bits.replace(bits.view(INT32) < 0, bits + full)
        case Rounding.CEIL:
            bits = bits.replace(bits.view(INT32) >= 0, bits + full)
        case Rounding.ODD:
            bits = bits | ((bits & full) + full)
    return bits >> count


def _encode_e8m0(x: L, rounding: Rounding) -> L:
    # Code 0 is 2**-127, a subnormal of FP32: stretch the span from there to 2**-126 over a whole binade.
    least = bits_of(2.0**-127, FP32)
    bits = x.abs().view(UINT32).clamp(least, _EXPONENT)
    bits = bits.basic("smaller", (bits - least) << 1)
    # The mantissa is only its leading one, so it is always odd.
    rounding = {Rounding.EVEN: Rounding.AWAY, Rounding.ODD: Rounding.TRUNC}.get(rounding, rounding)
    return _drop_bits(bits, 23, rounding).replace(x.ne(x), 0xFF)


# HF8 tapers. After the sign, a prefix says how the remaining bits are shared between the exponent's sign `t`, its
# magnitude without the leading one `x`, and the mantissa:
#   11 t xxx m    10 t xx mm    01 t x mmm    001 t mmm    0001 mmm    0000 mmm, which is 2**(mmm - 23)
_HF8_INFINITY, _HF8_NAN = 0x6F, 0x80


def _decode_hf8(code: L) -> L:
    body = (code & 0x7F).view(INT32)
    width = (4 - (body >> 5)).at_most(3)
    near_one = body < 0x20
    distance = near_one.where(body >> 4, (body & 15 | 16) >> width)
    below_one = (body & near_one.where(body.constant(8), body.constant(16))).ne(0)
    bits = (distance.replace(below_one, -distance) + 127) << 23 | (body << (23 - width) & _MANTISSA)
    bits = bits.replace(body < 8, (body + (127 - 23)) << 23).replace(body.eq(0), 0)
    bits = bits.replace(body.eq(_HF8_INFINITY), _EXPONENT).view(UINT32)
    return (bits | (code << 24 & _SIGN)).view(FP32).replace(code.eq(_HF8_NAN), math.nan)


def _hf8_fields(bits: L) -> tuple[L, L, L]:
    """The exponent of an FP32 pattern, its magnitude, and the width of HF8's mantissa there."""
    exponent = (bits >> 23) - 127
    distance = exponent.abs()
    return exponent, distance, 3 - (distance >> 3) - (distance >= 4).to(INT32)


def _encode_hf8(x: L) -> L:
    """Returns the HF8 code of `x`. Ties go away from zero, the format's only mode."""
    magnitude = x.abs()
    bits = magnitude.view(INT32).clamp(bits_of(2.0**-22, FP32), bits_of(1.5 * LARGEST[HF8], FP32))
    bits = bits + (bits.constant(1 << 22) >> _hf8_fields(bits)[2])
    exponent, distance, width = _hf8_fields(bits)
    below_one = (exponent < 0).to(INT32)
    head = (4 - width) << 5 | below_one << 4 | (distance << width & 15)
    head = head.replace(distance < 2, (distance + below_one + 1) << 3)
    body = (head | (bits & _MANTISSA) >> (23 - width)).replace(exponent < -15, exponent + 23)
    # There is no -0: that code is NaN.
    return body.replace(x < 0, body | 0x80).replace(magnitude < 2.0**-23, 0).replace(x.ne(x), _HF8_NAN)
