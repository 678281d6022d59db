"""Reads through index tensors. The source is read in place, so it may be huge or of dynamic shape."""

from __future__ import annotations

from collections.abc import Sequence

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ONE
from pypto.ir.extents import size_of
from pypto.ir.nodes import Shape, Tile
from pypto.language import tiles
from pypto.language.ops.operands import INT, axis_of, operation, replaced
from pypto.language.tensor.storage import tile_shape
from pypto.language.tensor.tensor import Tensor, require_tensor, rounded

LOOKUP = ir.lookup(0).expr


def indices_of(index: Tensor, rank: int | None = None) -> Tile:
    INT.of(index, "an index")
    if rank is not None and index.dim != rank:
        value_error(f"the index must have {rank} axes, but its shape is {index.shape}")
    return rounded(index)


def spread(index: Tile, trailing: int) -> Tile:
    """Returns `index` with unit axes after it, so that each entry addresses a whole slice."""
    for _ in range(trailing):
        index = tiles.insert_axis(index, len(index.shape))
    return index


def require_within(index: Shape, shape: Sequence[ex.Like], what: str, free_axis: int | None = None) -> None:
    """Checks that an index tensor has no more elements along an axis than the tensor that it walks in step with."""
    limits = ex.as_exprs(shape)
    if len(limits) != len(index) or any(
        extent > (limit.high if isinstance(extent, int) else size_of(limit))
        for axis, (extent, limit) in enumerate(zip(index, limits, strict=True))
        if axis != free_axis
    ):
        exception = "" if free_axis is None else f", except on axis {free_axis}"
        value_error(f"the index, of shape {list(index)}, must fit in {what}, of shape {list(limits)}{exception}")


@operation
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each element of `index`, the element of `input` at the same place, but at that position along `dim`."""
    source, places = require_tensor(input, "the input of gather").storage, indices_of(index)
    axis = axis_of(dim, len(source.shape))
    require_within(places.shape, source.shape, "the input", axis)
    return Tensor.of(source.load(places.shape, places.valid, replaced(ir.axes(places.shape), axis, LOOKUP), [places]))


@operation
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices of `input` along `dim` that `index` names. The axes of `index` take the place of `dim`."""
    source, places = require_tensor(input, "the input of index_select").storage, indices_of(index)
    axis = axis_of(dim, len(source.shape))
    others = tile_shape(replaced(source.shape, axis, ONE), source.name)
    shape = replaced(tuple(max(extent, 1) for extent in others), axis, *places.shape)
    valid = replaced(source.valid(), axis, *places.valid)
    before, after = ir.axes(shape)[:axis], ir.axes(shape)[axis + len(places.shape) :]
    return Tensor.of(source.load(shape, valid, (*before, LOOKUP, *after), [spread(places, len(after))]))
