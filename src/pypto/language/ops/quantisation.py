"""Conversions between floats and scaled integers or block-scaled (MX) floats."""

from __future__ import annotations

import math
from typing import NamedTuple

from pypto.error import value_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import E2M1X2, E4M3, E8M0, FP32, FP64, INT8, INT16, INT32, UINT8, DataType
from pypto.ir.expr import as_exprs
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.enums import DequantScaleRoundingMode
from pypto.language.ops.matrix import MX_GROUP
from pypto.language.ops.operands import operation, replaced, require_member
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.tensor import Tensor, rounded


@operation
def quantize(input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None) -> Tensor:
    """`input * scale` as INT8, or `input * scale + zero_points` as UINT8, rounded to nearest even and clamped.

    `axis` is one of the last two, and `scale` and `zero_points` have the shape of `input` without it.
    """
    tile = _floats(input)
    tile = tiles.cast(tile, tiles.arithmetic_dtype(tile.dtype))
    if otype is not (INT8 if zero_points is None else UINT8):
        value_error(f"otype must be DT_INT8 without zero_points and DT_UINT8 with them, got {otype}")
    tile = tiles.apply("mul", tile, _shared_along(axis, scale, "scale", tile))
    if zero_points is not None:
        tile = tiles.apply("add", tile, _shared_along(axis, zero_points, "zero_points", tile))
    return Tensor.of(tiles.cast(tile, otype, saturate=True))


@operation
def dequantize(input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None) -> Tensor:
    """`(input - zero_points) * scale` as FP32. `axis`, `scale` and `zero_points` are as for `quantize`."""
    tile = rounded(input, "input")
    if tile.dtype not in (INT8, UINT8, INT16) or otype not in (FP32, FP64):
        value_error(f"dequantize turns INT8, UINT8 or INT16 into FP32, not {tile.dtype.label} into {otype}")
    tile = tiles.cast(tile, otype)
    if zero_points is not None:
        tile = tiles.apply("sub", tile, _shared_along(axis, zero_points, "zero_points", tile))
    return Tensor.of(tiles.apply("mul", tile, _shared_along(axis, scale, "scale", tile)))


def _floats(tensor: Tensor, what: str = "input") -> Tile:
    tile = rounded(tensor, what)
    if not tile.dtype.is_float:
        value_error(f"{what} must hold floats, not {tile.dtype.label}. Convert it with pypto.cast")
    return tile


def _row_or_column(axis: object, tile: Tile) -> int:
    rank, number = len(tile.shape), to_int(axis, "axis")
    if not -rank <= number < rank or number % rank < rank - 2:
        value_error(f"axis must be one of the last two of the shape {list(tile.shape)}, got {number}")
    return number % rank


def _shared_along(axis: int, tensor: Tensor, what: str, like: Tile) -> Tile:
    """Returns `tensor`, ready to broadcast along `axis` of `like`."""
    tile, axis = _floats(tensor, what), _row_or_column(axis, like)
    outer, inner = like.shape[:axis], like.shape[axis + 1 :]
    if tile.shape not in (outer + inner, (*outer, 1, *inner)):
        value_error(f"{what} must have shape {list(outer + inner) or [1]}, got {list(tile.shape)}")
    return tiles.cast(tile if len(tile.shape) == len(like.shape) else tiles.insert_axis(tile, axis), like.dtype)


class _MxFormat(NamedTuple):
    largest: float
    nan: float  # the value whose code stands for NaN


_MX_FORMATS = {E4M3: _MxFormat(448.0, math.nan), E2M1X2: _MxFormat(6.0, 6.0)}

_MANTISSA_BITS = 23
_INFINITY_BITS = 0xFF << _MANTISSA_BITS
_LARGEST_SCALE, _NAN_SCALE = 254, 255


@operation
def quant_mx(
    input: Tensor,
    quant_dtype: DataType = E4M3,
    mode: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_DOWN,
    axis: int = -1,
    performance_mode: bool = True,
) -> tuple[Tensor, Tensor]:
    """`input` as FP8E4M3 or FP4_E2M1X2, and an FP8E8M0 scale for every 32 elements along `axis`, -1 or -2.

    The scales have `ceil(extent / 64)` on `axis` and a new last axis of 2, as `scaled_mm` takes them. With
    `ROUND_DOWN` the largest elements of a group may saturate; with `ROUND_UP` none does.
    """
    tile = tiles.cast(_floats(input), FP32)
    axis = _row_or_column(axis, tile)
    if not isinstance(quant_dtype, DataType) or quant_dtype not in _MX_FORMATS:
        value_error(f"quant_dtype must be DT_FP8E4M3 or DT_FP4_E2M1X2, got {quant_dtype}")
    require_member(mode, DequantScaleRoundingMode, "mode")
    target = _MX_FORMATS[quant_dtype]
    codes = _scale_codes(_peak_bits(tile, axis), target.largest, mode)

    # 254 - code is the E8M0 code of 1 / scale. For NaN, 255, it wraps round to 255 again.
    inverses = tiles.cast(_as_e8m0(tiles.apply("sub", _LARGEST_SCALE, codes)), FP32)
    axes = ir.axes(tile.shape)
    group = axes[axis] // MX_GROUP
    index = (*replaced(axes, axis, group // 2), group % 2)
    scaled = tiles.apply("mul", tile, tiles.remap(inverses, tile.shape, tile.valid, index))
    scaled = tiles.apply("where", tiles.apply("ne", scaled, scaled), target.nan, scaled)
    return Tensor.of(tiles.cast(scaled, quant_dtype, saturate=True)), Tensor.of(_as_e8m0(codes))


def _peak_bits(tile: Tile, axis: int) -> Tile:
    """Returns the bits of each group's largest magnitude. As integers they sort like the floats, with NaN on top."""
    pair = 2 * MX_GROUP
    shape = (*replaced(tile.shape, axis, -(-tile.shape[axis] // pair)), 2, MX_GROUP)
    valid = (*replaced(tile.valid, axis, (tile.valid[axis] + pair - 1) // pair), *as_exprs(shape[-2:]))
    *index, half, member = ir.axes(shape)
    index[axis] = index[axis] * pair + half * MX_GROUP + member
    grouped = tiles.remap(tile, shape, valid, tuple(index), zero_outside=True)
    magnitudes = tiles.apply("and", tiles.bitcast(grouped, INT32), INT32.int_range[1])
    return tiles.drop_axis(tiles.reduce("max", magnitudes, -1), len(shape) - 1)


def _scale_codes(peaks: Tile, largest: float, mode: DequantScaleRoundingMode) -> Tile:
    """Returns the biased exponent of each group's scale."""
    headroom = math.floor(math.log2(largest))
    exponents = peaks
    if mode is DequantScaleRoundingMode.ROUND_UP:
        # This carries into the exponent just when the mantissa is greater than that of `largest`.
        exponents = tiles.apply("add", peaks, int(math.ldexp(2 - largest / 2**headroom, _MANTISSA_BITS)) - 1)
    codes = tiles.apply("max", tiles.apply("sub", tiles.apply("shr", exponents, _MANTISSA_BITS), headroom), 0)
    if mode is DequantScaleRoundingMode.ROUND_UP:
        codes = tiles.apply("where", tiles.apply("eq", peaks, _INFINITY_BITS), _LARGEST_SCALE, codes)
    return tiles.apply("where", tiles.apply("gt", peaks, _INFINITY_BITS), _NAN_SCALE, codes)


def _as_e8m0(codes: Tile) -> Tile:
    return tiles.bitcast(tiles.cast(codes, UINT8), E8M0)
