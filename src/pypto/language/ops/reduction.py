"""Reductions, scans and normalisations. Only valid elements take part."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from pypto.error import value_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, INT32, INT64
from pypto.ir.nodes import Combiner, Tile
from pypto.language import tiles
from pypto.language.ops.operands import (
    FLOAT,
    NUMBER,
    TRUTH,
    DtypeSet,
    Scalar,
    axis_of,
    exact,
    operation,
    read,
    result,
    scalar_operand,
)
from pypto.language.scalars import floats
from pypto.language.scalars.integers import for_users
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.tensor.tensor import Tensor
from pypto.language.tiles import apply


def _without(tile: Tile, axes: Sequence[int], keepdim: bool) -> Tile:
    return tile if keepdim else functools.reduce(tiles.drop_axis, sorted(axes, reverse=True), tile)


def _reduce(combiner: Combiner, input: Tensor, dim: int, keepdim: bool) -> Tensor:
    x = read(input, NUMBER)
    axis = axis_of(dim, len(x.shape))
    return result(_without(tiles.reduce(combiner, x, axis), [axis], keepdim), input.dtype)


def _countable(input: Tensor) -> Tensor:
    return Tensor.of(tiles.cast(exact(input, TRUTH), INT64)) if TRUTH.of(input) is BOOL else input


@operation
def sum(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The sum along one axis, in the operand's dtype: integers wrap, and 16-bit floats accumulate in FP32.

    BOOL is counted in INT64.
    """
    return _reduce("add", _countable(input), dim, keepdim)


@operation
def prod(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The product along one axis, in the operand's dtype."""
    return _reduce("mul", self, dim, keepdim)


@operation
def amax(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The largest element along one axis, or NaN if there is one."""
    return _reduce("max", input, dim, keepdim)


@operation
def amin(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The smallest element along one axis, or NaN if there is one."""
    return _reduce("min", input, dim, keepdim)


def _locate(combiner: Combiner, input: Tensor, dim: int, keepdim: bool) -> Tensor:
    x = exact(input, NUMBER)
    axis = axis_of(dim, len(x.shape))
    found = apply("eq", x, tiles.reduce(combiner, x, axis))
    if x.dtype.is_float:
        found = apply("or", found, apply("ne", x, x))
    places = apply("where", found, tiles.position(ir.axes(x.shape)[axis], x.shape, x.valid), x.shape[axis] - 1)
    return Tensor.of(tiles.cast(_without(tiles.reduce("min", places, axis), [axis], keepdim), INT32))


@operation
def argmax(input: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """The INT32 position of the first largest element along one axis, or of the first NaN."""
    return _locate("max", input, dim, keepdim)


@operation
def argmin(input: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """The INT32 position of the first smallest element along one axis, or of the first NaN."""
    return _locate("min", input, dim, keepdim)


def _total(tile: Tile, axes: Sequence[int]) -> Tile:
    return functools.reduce(functools.partial(tiles.reduce, "add"), sorted(axes, reverse=True), tile)


@operation
def var(input: Tensor, dim: int | Sequence[int] | None = None, correction: Scalar = 1, keepdim: bool = False) -> Tensor:
    """The variance over some axes, by default all. The count of elements is the static one, less `correction`."""
    x = read(input, FLOAT)
    dims = dim if isinstance(dim, list | tuple) else () if dim is None else (dim,)
    axes = [axis_of(each, len(x.shape)) for each in dims or range(len(x.shape))]
    if len(set(axes)) != len(axes):
        value_error(f"dim must name each axis at most once, got {dim}")
    count = math.prod(x.shape[axis] for axis in axes)
    deviation = apply("sub", x, apply("div", _total(x, axes), count))
    squares = _total(apply("mul", deviation, deviation), axes)
    less: Any = scalar_operand(correction, "correction")
    left = for_users(count) * 1.0 - less
    freedom = floats.extreme("max", 0, left) if isinstance(left, RunTimeNumber) else max(0, left)
    variance = apply("div", squares, freedom)
    return result(_without(variance, axes, keepdim), input.dtype)


def _scan(combiner: Combiner, allowed: DtypeSet, input: Tensor, dim: int) -> Tensor:
    dtype = INT64 if allowed.of(input).is_int else input.dtype
    x = tiles.cast(read(input, allowed), tiles.arithmetic_dtype(dtype))
    return result(tiles.along_last(x, axis_of(dim, len(x.shape)), functools.partial(tiles.scan, combiner)), dtype)


@operation
def cumsum(input: Tensor, dim: int) -> Tensor:
    """The running sum along one axis, each element included. Integers and BOOL give INT64."""
    return _scan("add", NUMBER, _countable(input), dim)


@operation
def cumprod(input: Tensor, dim: int) -> Tensor:
    """The running product along one axis, each element included."""
    return _scan("mul", FLOAT, input, dim)


@operation
def softmax(input: Tensor, dim: int) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along one axis. The largest element is subtracted first, so nothing overflows."""
    x = read(input, FLOAT)
    axis = axis_of(dim, len(x.shape))
    weights = apply("exp", apply("sub", x, tiles.reduce("max", x, axis)))
    return result(apply("div", weights, tiles.reduce("add", weights, axis)), input.dtype)


@operation
def rms_norm(input: Tensor, gamma: Tensor | None = None, epsilon: Scalar = 1e-06) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * gamma` over the last axis. The mean divides by the static extent."""
    x = read(input, FLOAT)
    mean_square = apply("div", tiles.reduce("add", apply("mul", x, x), -1), x.shape[-1])
    normal = apply("div", x, apply("sqrt", apply("add", mean_square, scalar_operand(epsilon, "epsilon"))))
    if gamma is not None:
        scale = tiles.cast(read(gamma, FLOAT), x.dtype)
        if not math.prod(scale.shape) == scale.shape[-1] == x.shape[-1] or len(scale.shape) > len(x.shape):
            value_error(f"gamma must have shape [{x.shape[-1]}], like the last axis of the input, got {gamma.shape}")
        normal = apply("mul", normal, scale)
    return result(normal, input.dtype)
