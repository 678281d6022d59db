"""Computes a box of a tile from boxes of its operands, so that the whole tile need never exist.

Rows 8 to 15 of `exp(x - amax(x, -1))` need only those rows of `x`. Any box of any tile can be asked for: one that
cannot be computed by itself is cut out of the whole. So callers decide only what pays, never what is right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr, Op, as_exprs
from pypto.ir.traverse import Substitution, operands


class Side(NamedTuple):
    """Where a box lies on one axis."""

    start: Expr  # never negative
    size: int


Box = tuple[Side, ...]


def whole_box(tile: ir.Tile) -> Box:
    return tuple(Side(ZERO, size) for size in tile.shape)


def shape_of(box: Box) -> ir.Shape:
    return tuple(side.size for side in box)


class Slicer:
    """Appends to `nodes`. `is_recomputed` says which tiles may be computed again there, rather than be read whole."""

    def __init__(self, is_recomputed: Callable[[ir.Tile, Box], bool]) -> None:
        self.nodes: ir.Block = []
        self._is_recomputed = is_recomputed
        self._slices: dict[tuple[ir.Tile, Box], ir.Tile] = {}

    def slice(self, tile: ir.Tile, box: Box) -> ir.Tile:
        if box == whole_box(tile):
            return tile
        if (tile, box) not in self._slices:
            self._slices[tile, box] = self._computed(tile, box)
            self.nodes.append(self._slices[tile, box])
        return self._slices[tile, box]

    def store(self, store: ir.Store, box: Box) -> None:
        """Stores that box of the value."""
        value, *lookups = (self.slice(tile, box) for tile in (store.value, *store.lookups))
        index = _moved(store.index, store.value, box)
        self.nodes.append(dataclasses.replace(store, index=index, value=value, lookups=tuple(lookups)))

    def narrowed(self, view: ir.Remap) -> ir.Remap:
        """Returns `view` as a view of just the box of its source that it reads."""
        box = box_read(view)
        index = tuple(at - side.start for at, side in zip(view.index, box, strict=True))
        return dataclasses.replace(view, source=self.slice(view.source, box), index=index)

    def _computed(self, tile: ir.Tile, box: Box) -> ir.Tile:
        shape = shape_of(box)
        valid = tuple(
            extent if side == whole else ex.clamp(extent - side.start, side.size)
            for extent, side, whole in zip(tile.valid, box, whole_box(tile), strict=True)
        )
        wider = _with_whole(box, tile, _whole_axis(tile)) if self._is_recomputed(tile, box) else whole_box(tile)
        if wider != box:
            index = tuple(at + x.start - y.start for at, x, y in zip(ir.axes(shape), box, wider, strict=True))
            return ir.Remap(tile.dtype, shape, valid, self.slice(tile, wider), index, loc=tile.loc)
        match part := dataclasses.replace(tile, shape=shape, valid=valid):
            case ir.Position():
                (part.value,) = _moved((part.value,), tile, box)
            case ir.Load() | ir.Remap():
                part.index = _moved(part.index, tile, box)
                part.lookups = tuple(self.slice(lookup, box) for lookup in part.lookups)
                return self.narrowed(part) if isinstance(part, ir.Remap) else part
            case ir.Matmul():
                part.a = self.slice(part.a, _with_whole(box, part.a, len(box) - 1))
                part.b = self.slice(part.b, _with_whole(box, part.b, len(box) - 2))
            case _:
                axis = _whole_axis(tile)
                part = Substitution(objects={x: self.slice(x, _with_whole(box, x, axis)) for x in operands(tile)})(part)
        *ahead, last = with_full_concat(part)
        self.nodes += ahead
        return last


def with_full_concat(tile: ir.Tile) -> list[ir.Tile]:
    """Returns tiles that end in one equal to `tile`. A concat must be wholly valid, which a last block is not."""
    if not isinstance(tile, ir.Concat) or tile.is_full:
        return [tile]
    padded = tuple(_with_valid(piece, as_exprs(piece.shape)) for piece in tile.pieces)
    full = dataclasses.replace(tile, valid=as_exprs(tile.shape), pieces=padded)
    return [*padded, full, _with_valid(full, tile.valid)]


def _with_valid(tile: ir.Tile, valid: ir.Index) -> ir.Remap:
    return ir.Remap(tile.dtype, tile.shape, valid, tile, ir.axes(tile.shape), zero_outside=True, loc=tile.loc)


def _moved(index: ir.Index, tile: ir.Tile, box: Box) -> ir.Index:
    """Returns `index`, which is over the axes of `tile`, over those of its box."""
    position = [at + side.start for at, side in zip(ir.axes(shape_of(box)), box, strict=True)]
    return tuple(at.substitute(ir.bind_axes(tile.shape, position)) for at in index)


def _whole_axis(tile: ir.Tile) -> int | None:
    """Returns the axis that the operation needs whole, if any."""
    if isinstance(tile, ir.Reduce | ir.Concat):
        return tile.axis
    return len(tile.shape) - 1 if isinstance(tile, ir.Scan | ir.Sort) else None


def _with_whole(box: Box, tile: ir.Tile, axis: int | None) -> Box:
    return tuple(Side(ZERO, tile.shape[n]) if n == axis else side for n, side in enumerate(box))


def box_read(view: ir.Remap) -> Box:
    """Returns a box of the source that holds all that `view` reads.

    An axis that is only trimmed stays whole, so that the source's other readers share the slice.
    """

    def side(at: Expr, extent: int) -> Side:
        low, width = _range(at)
        is_part = (width + 1) * 2 <= extent if low.is_const else width + 1 < extent
        return Side(ex.maximum(low, 0), width + 1) if is_part else Side(ZERO, extent)

    return tuple(map(side, view.index, view.source.shape))


def _range(at: Expr) -> tuple[Expr, int]:
    """Returns a lower bound of `at` over a tile's elements, and the most by which `at` exceeds it."""
    moving, low = at.split(frozenset(var for var in at.vars if isinstance(var, ir.Placeholder)))
    width = 0
    for atom, weight in moving.terms:
        least, spread = ex.as_expr(atom.low), atom.high - atom.low
        match atom:
            case Op("div", (dividend, divisor)) if divisor.is_const and divisor.const > 0 and dividend.low >= 0:
                first, more = _range(dividend)
                if first.low >= 0 and -(-more // divisor.const) < spread:
                    least, spread = first // divisor, -(-more // divisor.const)
        low, width = low + (least + spread * (weight < 0)) * weight, width + spread * abs(weight)
    return low, width
