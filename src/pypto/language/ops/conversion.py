"""Changes of dtype, by value and by bytes."""

from __future__ import annotations

import math

from pypto.error import value_error
from pypto.ir.dtype import FLOATS, FP16, FP32, FP64, HF8, INT4, INT32, MINIFLOATS, UINT8, DataType
from pypto.ir.nodes import Tile
from pypto.ir.opcodes import Rounding
from pypto.language import tiles
from pypto.language.enums import CastMode, SaturationMode
from pypto.language.ops.movement import view
from pypto.language.ops.operands import ANY, NUMBER, DtypeSet, operation, require_member
from pypto.language.tensor.tensor import Tensor, rounded
from pypto.language.tiles import apply

_FRACTIONAL = FLOATS | MINIFLOATS
_BYTES = DtypeSet("the type UINT8", frozenset({UINT8}))
_ROUNDINGS = {
    CastMode.CAST_RINT: Rounding.EVEN,
    CastMode.CAST_ROUND: Rounding.AWAY,
    CastMode.CAST_FLOOR: Rounding.FLOOR,
    CastMode.CAST_CEIL: Rounding.CEIL,
    CastMode.CAST_TRUNC: Rounding.TRUNC,
}


@operation
def cast(
    input: Tensor, dtype: DataType, mode: CastMode = CastMode.CAST_NONE, satmode: SaturationMode = SaturationMode.OFF
) -> Tensor:
    """Converts to `dtype`. By default floats truncate to integers, and all else rounds to nearest, ties to even.

    Out of range, `satmode=ON` clamps; otherwise integers keep their low bits and floats overflow.
    FP32 to FP32 with `CAST_ROUND`, `CAST_FLOOR`, `CAST_CEIL` or `CAST_TRUNC` rounds to a whole number.
    """
    source, target = ANY.of(input), ANY.check(dtype, "the result")
    require_member(mode, CastMode, "mode")
    require_member(satmode, SaturationMode, "satmode")
    if source is target is FP32:
        return Tensor.of(_to_whole(rounded(input), _ROUNDINGS.get(mode, Rounding.EVEN)))
    return Tensor.of(tiles.cast(rounded(input), target, _rounding(source, target, mode), satmode is SaturationMode.ON))


def _rounding(source: DataType, target: DataType, mode: CastMode) -> Rounding:
    if target is HF8:
        return Rounding.AWAY
    if source in _FRACTIONAL and (target.is_int or target is INT4):
        return _ROUNDINGS.get(mode, Rounding.TRUNC)
    if (source, target, mode) == (FP32, FP16, CastMode.CAST_ODD):
        return Rounding.ODD
    is_exact = target not in _FRACTIONAL or (target in (FP32, FP64) and source.bytes < target.bytes)
    return Rounding.EVEN if is_exact or (source, target) == (INT32, FP16) else _ROUNDINGS.get(mode, Rounding.EVEN)


def _to_whole(x: Tile, rounding: Rounding) -> Tile:
    if rounding is Rounding.AWAY:
        # Adding a full half would carry the largest FP32 below 0.5 up to 1.
        return apply("trunc", apply("add", x, apply("copysign", 0.5 - 2**-25, x)))
    return x if rounding is Rounding.EVEN else apply(rounding.value, x)


@operation
def pack(input: Tensor) -> Tensor:
    """The operand's bytes in memory order, as one axis of UINT8."""
    NUMBER.of(input)
    x = rounded(input)
    return view(Tensor.of(tiles.reshape(x, (math.prod(x.shape),))), dtype=UINT8)


@operation
def unpack(input: Tensor, dtype: DataType) -> Tensor:
    """Reads one axis of UINT8 as elements of `dtype`, undoing `pack`."""
    _BYTES.of(input)
    if input.dim != 1:
        value_error(f"the bytes must have one axis, but their shape is {input.shape}. Flatten them with pypto.reshape")
    return view(input, dtype=NUMBER.check(dtype, "the result"))
