"""The *support* of a gradient: the corner of its tile outside which it is known to be zero.

Rows that a store clips off, or that a view crops, have the gradient zero. Their values may be NaN, as after the softmax
of a row that is masked throughout, so a matmul of the backward pass must leave them out of its sum.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pypto.gradients.writing import TileValue
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr
from pypto.passes.independence import reach


class Supports:
    """The supports of the gradients in one backward program."""

    def __init__(self) -> None:
        self._known: dict[ir.Tile, ir.Index] = {}

    def of(self, g: ir.Tile) -> ir.Index:
        match g:
            case _ if g in self._known:
                return self._known[g]
            case ir.Cast():
                return self.of(g.source)
            case ir.Load(lookups=()):
                return _within(g, g.index, reach(g.ref))
            case ir.Remap(lookups=(), zero_outside=True):
                return _within(g, g.index, self.of(g.source))
            case ir.Reduce():
                return (*(source := self.of(g.source))[: g.axis], g.valid[g.axis], *source[g.axis + 1 :])
        return g.valid

    def sum(self, shares: Sequence[TileValue]) -> TileValue:
        total = functools.reduce(TileValue.__add__, shares)
        self._known[total.tile] = tuple(map(ex.maximum, *(self.of(x.tile) for x in (shares[0], *shares))))
        return total

    def inherit(self, share: TileValue, g: TileValue, summed: int | None = None) -> None:
        """Records that `share` is zero wherever `g` is, along every axis but `summed`."""
        pairs = enumerate(zip(share.valid, self.of(g.tile), strict=True))
        self._known[share.tile] = tuple(x if axis == summed else _cut(x, end) for axis, (x, end) in pairs)


def _within(g: ir.Tile, index: ir.Index, extents: ir.Index) -> ir.Index:
    """Returns how far `g` is valid and its `index` lies below `extents`, along the axes that the index just shifts."""
    own, ends = ir.axes(g.shape), list(g.valid)
    for at, extent in zip(index, extents, strict=True):
        moving, offset = at.split(frozenset(var for axis in own for var in axis.vars))
        if moving != ZERO and moving in own:
            ends[own.index(moving)] = _cut(ends[own.index(moving)], extent - offset)
    return tuple(ends)


def _cut(length: Expr, end: Expr) -> Expr:
    """Returns the part of `length` that lies before `end`. If that is surely all, it is the very same expression."""
    return length if ex.proves_at_most(length, ex.maximum(end, 0)) else ex.clamp(end, length)
