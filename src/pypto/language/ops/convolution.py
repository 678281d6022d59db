"""Convolution, as a matmul of the weights with the input's patches (im2col), or as a sum over taps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pypto.error import runtime_error, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr
from pypto.ir.extents import is_dynamic
from pypto.ir.nodes import Shape, Tile
from pypto.language import tiles
from pypto.language.ops.epilogue import Epilogue, add_bias
from pypto.language.ops.operands import ANY, operation, require_flags
from pypto.language.recording import current
from pypto.language.scalars.integers import SymInt
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.storage import tile_shape
from pypto.language.tensor.tensor import Tensor, rounded

_FEW_CHANNELS, _MAX_TAPS = 4, 64  # of a group's outputs, and of one output's weights, in a sum over taps


class _SpatialAxis(NamedTuple):
    """How the kernel moves along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    def steps(self, extent: Expr) -> Expr:
        room = extent + self.before + self.after - self.dilation * (self.taps - 1) - 1
        return ex.maximum(room + self.stride, 0) // self.stride

    def source(self, step: Expr, tap: Expr) -> Expr:
        return step * self.stride + tap * self.dilation - self.before


@operation
def conv(
    input_conv: Tensor,
    weight: Tensor,
    out_dtype: DataType,
    strides: list[SymInt],
    paddings: list[SymInt],
    dilations: list[SymInt],
    *,
    groups: int = 1,
    transposed: bool = False,
    output_paddings: list[SymInt] | None = None,
    extend_params: Mapping[str, Any] | None = None,
) -> Tensor:
    """The cross-correlation of `[N, Cin, *spatial]` with `[Cout, Cin / groups, *kernel]`, over 1 to 3 spatial axes.

    `paddings` has the zeros before and after each axis, outermost axis first. `extend_params` may hold a
    `bias_tensor` of shape `[Cout]` and a `relu_type`.
    """
    image, filters = rounded(input_conv, "input_conv"), rounded(weight, "weight")
    epilogue, groups = Epilogue.parse(extend_params), to_int(groups, "groups")
    require_flags(transposed=transposed)
    if transposed:
        runtime_error("PyPTO has no transposed convolution. Leave transposed False")
    _check_operands(image, filters, out_dtype, groups)
    is_shallow = filters.shape[0] <= _FEW_CHANNELS * groups and math.prod(filters.shape[1:]) <= _MAX_TAPS
    correlate = _sum_taps if is_shallow else _correlate
    result = correlate(image, filters, groups, _spatial_axes(filters.shape[2:], strides, paddings, dilations))
    if epilogue.bias_tensor is not None:
        bias = rounded(epilogue.bias_tensor, "bias_tensor")
        if bias.shape != filters.shape[:1]:
            runtime_error(f"bias_tensor must have shape [{filters.shape[0]}], got {list(bias.shape)}")
        result = add_bias(result, tiles.remap(bias, result.shape, result.valid, ir.axes(result.shape)[1:2]))
    return Tensor.of(tiles.cast(epilogue.activate(result), out_dtype))


def _check_operands(image: Tile, filters: Tile, out_dtype: DataType, groups: int) -> None:
    shapes = f"{list(image.shape)} and {list(filters.shape)}"
    ANY.check(out_dtype, "out_dtype")
    if not out_dtype.is_float or {image.dtype, filters.dtype} != {out_dtype}:
        labels = f"{image.dtype.label}, {filters.dtype.label} and {out_dtype.label}"
        value_error(f"the input, the weight and out_dtype must be one float dtype, got {labels}")
    if len(image.shape) != len(filters.shape) or not 3 <= len(image.shape) <= 5:
        runtime_error(f"the input and the weight must both have 3, 4 or 5 axes, got {shapes}")
    if groups < 1 or image.shape[1] != filters.shape[1] * groups or filters.shape[0] % groups:
        runtime_error(
            f"expected [N, Cin, ...] and [Cout, Cin / groups, ...], with Cout a multiple of {groups=}, got {shapes}"
        )


def _spatial_axes(kernel: Shape, strides: object, paddings: object, dilations: object) -> list[_SpatialAxis]:
    rank = len(kernel)
    steps, gaps = _numbers(strides, "strides", rank, least=1), _numbers(dilations, "dilations", rank, least=1)
    margins = _numbers(paddings, "paddings", 2 * rank, least=0)
    return list(map(_SpatialAxis, map(int, kernel), steps, gaps, margins[::2], margins[1::2]))


def _numbers(values: object, what: str, count: int, least: int) -> list[int]:
    if not isinstance(values, list):
        type_error(f"{what} must be a list, not {type(values).__name__}")
    numbers = [to_int(value, f"each entry of {what}") for value in values]
    if len(numbers) != count or min(numbers) < least:
        value_error(f"{what} must have {count} entries, each at least {least}, got {numbers}")
    return numbers


def _output_extents(image: Tile, filters: Tile, spatial: list[_SpatialAxis]) -> tuple[Shape, ir.Index]:
    """Returns the result's spatial shape, and how much of it is valid."""
    out = tile_shape(tuple(map(_SpatialAxis.steps, spatial, ex.as_exprs(image.shape[2:]))), "the image")
    if any(size - 1 < 0 for size in out):
        value_error(f"the kernel {list(filters.shape[2:])} does not fit in {list(image.shape[2:])}. Add padding")
    return out, tuple(map(current().resolved, map(_SpatialAxis.steps, spatial, image.valid[2:])))


def _sum_taps(image: Tile, filters: Tile, groups: int, spatial: list[_SpatialAxis]) -> Tile:
    """Sums the image shifted by each tap, times its weight. With few channels that is quicker than a matmul."""
    out, out_valid = _output_extents(image, filters, spatial)
    shape, valid = (image.shape[0], filters.shape[0], *out), (image.valid[0], filters.valid[0], *out_valid)
    batch, channel, *steps = ir.axes(shape)
    first_input, dtype = channel // (filters.shape[0] // groups) * filters.shape[1], tiles.arithmetic_dtype(image.dtype)

    def weighted(place: Shape) -> Tile:
        offset, *taps = ex.as_exprs(place)
        index = (batch, first_input + offset, *map(_SpatialAxis.source, spatial, steps, taps))
        shifted = tiles.remap(image, shape, valid, index, zero_outside=True)
        weight = tiles.remap(filters, shape, valid, (channel, offset, *taps))
        return tiles.apply("mul", tiles.cast(shifted, dtype), tiles.cast(weight, dtype))

    return _in_pairs([weighted(place) for place in itertools.product(*map(range, filters.shape[1:]))])


def _in_pairs(terms: list[Tile]) -> Tile:
    half = len(terms) // 2
    return tiles.apply("add", _in_pairs(terms[:half]), _in_pairs(terms[half:])) if half else terms[0]


def _correlate(image: Tile, filters: Tile, groups: int, spatial: list[_SpatialAxis]) -> Tile:
    out, valid = _output_extents(image, filters, spatial)
    channels, per_group, depth = filters.shape[0], filters.shape[0] // groups, math.prod(filters.shape[1:])

    def windows(shape: Shape, valid: ir.Index) -> Tile:
        """Row (channel, *tap), column (*step) of each group's patch matrix. Outside the image it reads as zero."""
        batch, group, row, *columns = ir.axes(shape)
        channel, *taps = ir.unflatten(row, filters.shape[1:])
        places = map(_SpatialAxis.source, spatial, columns if columns[1:] else ir.unflatten(columns[0], out), taps)
        return tiles.remap(image, shape, valid, (batch, group * filters.shape[1] + channel, *places), zero_outside=True)

    ahead = image.shape[0], groups, depth
    shape, extents = (
        (*ahead, math.prod(out)),
        ex.as_exprs((image.valid[0], groups, depth, valid[0] * math.prod(out[1:]))),
    )
    if is_dynamic(out) and image.is_full:  # the passes can bound a step, but not its quotient by a variable
        patches = tiles.reshape(windows((*ahead, *out), ex.as_exprs((*ahead, *out))), shape)
    else:
        patches = windows(shape, extents)

    rows = ex.as_exprs((1, groups, ex.minimum(filters.valid[0], per_group), depth))
    product = tiles.matmul(tiles.reshape(filters, (1, groups, per_group, depth), rows), patches)
    return tiles.reshape(product, (image.shape[0], channels, *out), (image.valid[0], filters.valid[0], *valid))
