"""Computes a box of a tile from boxes of its operands, so that the whole tile need never exist.

Rows 8 to 15 of `exp(x - amax(x, -1))` need only those rows of `x`. Any box of any tile can be asked for: one that
cannot be computed by itself is cut out of the whole. So callers decide only what pays, never what is right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from itertools import starmap
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr, Op
from pypto.ir.extents import DynamicExtent, Size, is_unbounded
from pypto.ir.traverse import operands
from pypto.passes.retile import index_of, mixes, operand_axes, retile, tile_of


class Side(NamedTuple):
    """Where a box lies on one axis."""

    start: Expr  # never negative
    size: Size
    valid: Expr | None = None  # how much of that is wanted, if it may be less


Box = tuple[Side, ...]


def whole_box(tile: ir.Tile) -> Box:
    return tuple(Side(ZERO, size) for size in tile.shape)


def box_shape(box: Box) -> ir.Shape:
    return tuple(side.size for side in box)


class Slicer:
    """Appends slices of tiles to `nodes`. `is_recomputed` says which are computed again, and not read whole."""

    def __init__(self, is_recomputed: Callable[[ir.Tile, Box], bool]) -> None:
        self.nodes: ir.Block = []
        # For a reduction or a matmul that needs only some columns of its first operand: which, for a box of rows.
        self.limits: dict[ir.Node, Callable[[Box], Side]] = {}
        self._is_recomputed = is_recomputed
        self._slices: dict[tuple[ir.Tile, Box], ir.Tile] = {}

    def slice(self, tile: ir.Tile, box: Box) -> ir.Tile:
        if box == whole_box(tile):
            return tile
        if (tile, box) not in self._slices:
            self._slices[tile, box] = self._computed(tile, box)
        return self._slices[tile, box]

    def narrowed(self, view: ir.Remap) -> ir.Remap:
        """Returns `view` as a view of just the box of its source that it reads."""
        box = box_read(view)
        index = tuple(at - side.start for at, side in zip(view.index, box, strict=True))
        return dataclasses.replace(view, source=self.slice(view.source, box), index=index)

    def _computed(self, tile: ir.Tile, box: Box) -> ir.Tile:
        is_recomputed = self._is_recomputed(tile, box)
        sides = enumerate(zip(box, whole_box(tile), strict=True))
        wider = tuple(whole if mixes(tile, axis) or not is_recomputed else side for axis, (side, whole) in sides)
        if wider == box:
            self.append(tile, box)
        else:
            shape, source = box_shape(box), self.slice(tile, wider)
            index = tuple(at + x.start - y.start for at, x, y in zip(ir.axes(shape), box, wider, strict=True))
            self.nodes.append(ir.Remap(tile.dtype, shape, _valid_in(tile, box), source, index, loc=tile.loc))
        return tile_of(self.nodes[-1])

    def append(self, node: ir.Node, box: Box) -> None:
        """Appends that box of a tile, a store or a check, done on the boxes of its operands that it needs."""
        tile, shape, parts = tile_of(node), box_shape(box), operands(node)
        axes = [operand_axes(node, axis) for axis in range(len(box))]
        for number in range(isinstance(node, ir.Remap), len(parts)):
            sides = {each[number]: side for each, side in zip(axes, box, strict=True)}
            if node in self.limits:
                sides[len(box) - 1 - number] = self.limits[node](box[:-1])
            parts[number] = self.slice(parts[number], tuple(starmap(sides.get, enumerate(whole_box(parts[number])))))
        position = ir.bind_axes(tile.shape, [at + side.start for at, side in zip(ir.axes(shape), box, strict=True)])
        nodes = retile(node, shape, _valid_in(tile, box), parts, tuple(x.substitute(position) for x in index_of(node)))
        if isinstance(node, ir.Remap) and isinstance(view := nodes[0], ir.Remap):
            nodes = [self.narrowed(view)]
        self.nodes += nodes


def _valid_in(tile: ir.Tile, box: Box) -> ir.Index:
    return tuple(
        extent if side == whole else ex.clamp(extent - side.start, side.valid or side.size)
        for extent, side, whole in zip(tile.valid, box, whole_box(tile), strict=True)
    )


def box_read(view: ir.Remap) -> Box:
    """Returns a box of the source that holds all that `view` reads.

    An axis that is only trimmed stays whole, so that the source's other readers share the slice.
    """

    def side(at: Expr, extent: Size) -> Side:
        low, width = _range(at)
        if is_unbounded(ex.as_expr(width)) or (isinstance(extent, DynamicExtent) and low.low < 0):
            return Side(ZERO, extent)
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
    return low, min(width, ir.MAX_EXTENT)
