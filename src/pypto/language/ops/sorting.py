"""Sorting. It is stable, ranks NaN above infinity, and sees only valid elements."""

from __future__ import annotations

import functools
import math

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32
from pypto.ir.extents import Size
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.enums import TopKAlgo
from pypto.language.ops.layout import alternated, strided
from pypto.language.ops.operands import NUMBER, DtypeSet, axis_of, exact, masked, operation, replaced, require_member
from pypto.language.scalars.positions import to_int, to_size
from pypto.language.tensor.tensor import Tensor, rounded

_RUN = 32
_SINGLE = DtypeSet("the type FP32", frozenset({FP32}))


def _order(x: Tile, axis: int, count: Size, descending: bool) -> Tile:
    return tiles.along_last(x, axis, functools.partial(tiles.sort, count=count, descending=bool(descending)))


def _taken(x: Tile, axis: int, places: Tile) -> Tile:
    index = replaced(ir.axes(places.shape), axis, ir.lookup(0).expr)
    return tiles.remap(x, places.shape, places.valid, index, [places])


@operation
def topk(
    input: Tensor, k: int, dim: int | None = None, largest: bool = True, algo: TopKAlgo = TopKAlgo.MERGE_SORT
) -> list[Tensor]:
    """`[values, INT32 positions]` of the `k` largest or smallest elements along an axis, by default the last.

    They come in order, the most extreme first, and equal values by position. `algo` changes nothing.
    """
    x, count = exact(input, NUMBER), to_size(k, "k")
    axis = axis_of(-1 if dim is None else dim, len(x.shape))
    require_member(algo, TopKAlgo, "algo")
    if count < 1 or x.shape[axis] - count < 0:
        value_error(f"k must be between 1 and the extent of the axis, {x.shape[axis]}, got {count}")
    places = _order(x, axis, count, largest)
    valid = replaced(x.valid, axis, ex.as_expr(count))
    return [Tensor.of(tiles.expand(tile, tile.shape, valid)) for tile in (_taken(rounded(input), axis, places), places)]


@operation
def argsort(input: Tensor, dim: int | None = None, descending: bool = False) -> Tensor:
    """The INT32 positions that sort an axis, by default the last. Equal values keep their order in both directions."""
    x = exact(input, NUMBER)
    axis = axis_of(-1 if dim is None else dim, len(x.shape))
    return Tensor.of(tiles.expand(_order(x, axis, x.shape[axis], descending), x.shape, x.valid))


@operation
def sort32(input: Tensor, index: int | None = None) -> Tensor:
    """Sorts each run of 32 FP32 on the last axis downward, into `value, position` pairs. Positions start at `index`."""
    x, first = exact(input, _SINGLE), 0 if index is None else to_int(index, "index")
    count = -(-x.shape[-1] // _RUN)
    shape, valid = (*x.shape[:-1], count, _RUN), (*x.valid[:-1], *ex.as_exprs([count, _RUN]))
    *rows, run, member = ir.axes(shape)
    at = run * _RUN + member
    # The sort is stable, so what fills up the last run stays behind every real element.
    runs = masked(tiles.remap(x, shape, valid, (*rows, at)), [x.valid[-1] - 1 - at], -math.inf)
    places = tiles.apply("add", tiles.sort(runs, _RUN, descending=True), tiles.position(run * _RUN, shape, valid))
    *rows, column = ir.axes(x.shape)
    places = tiles.remap(places, x.shape, x.valid, (*rows, column // _RUN, column % _RUN))
    return Tensor.of(alternated(_taken(x, -1, places), tiles.cast(tiles.apply("add", places, first), FP32)))


@operation
def mrgsort(input: Tensor, mergesize: int) -> Tensor:
    """Merges the sorted runs of `mergesize` pairs that `sort32` makes into one descending run for each row."""
    pairs = exact(input, _SINGLE)
    if to_int(mergesize, "mergesize") < 1:
        value_error(f"mergesize must be positive, got {mergesize}")
    values, positions = strided(pairs, 0, 2), strided(pairs, 1, 2)
    places = tiles.sort(values, values.shape[-1], descending=True)
    return Tensor.of(alternated(_taken(values, -1, places), _taken(positions, -1, places)))
