"""The transposes of index maps: what a view, a broadcast or a gather does to a gradient."""

from __future__ import annotations

import math

from pypto.gradients.writing import TileValue
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.bounds import unproved, within
from pypto.ir.expr import ZERO, Expr

MAX_GROWTH = 4  # of a gradient that is padded with zeros to its source's shape. A smaller slice is added in place


def _placeholders(tile: ir.Tile) -> frozenset[ex.Var]:
    return frozenset(ir.bind_axes(tile.shape, tile.valid))


def without_broadcasts(g: TileValue, index: ir.Index, lookups: tuple[ir.Tile, ...]) -> TileValue:
    """Returns `g`, summed along the axes that `index` ignores."""
    used = frozenset().union(*(at.vars for at in index))
    for axis, size in reversed(list(enumerate(g.shape))) if not lookups else ():
        g = g.reduce("add", axis) if size > 1 and ir.axis(axis, size) not in used else g
    return g


def without_divisions(g: TileValue, index: ir.Index) -> tuple[TileValue, ir.Index]:
    """Returns `g` and `index`, with each axis split that `index` divides, as a repeat or a convolution does."""
    own = ir.axes(g.shape)
    atoms = (atom for at in index for atom, _ in at.terms if isinstance(atom, ex.Op) and atom.kind in ("div", "mod"))
    for dividend, divisor in (atom.args for atom in atoms if atom.args[0] in own and atom.args[1].is_const):
        size, width = g.shape[axis := own.index(dividend)], divisor.const
        if 1 < width < size and size % width == 0 and g.valid[axis] == ex.as_expr(size):
            shape = (*g.shape[:axis], size // width, width, *g.shape[axis + 1 :])
            valid, at = (*g.valid[:axis], *ex.as_exprs(shape[axis : axis + 2]), *g.valid[axis + 1 :]), ir.axes(shape)
            joined = (*at[:axis], at[axis] * width + at[axis + 1], *at[axis + 2 :])
            index = tuple(each.substitute(ir.bind_axes(g.shape, joined)) for each in index)
            return without_divisions(g.remap_to(shape, valid, joined), index)
    return g, index


def inverted(g: TileValue, source: ir.Tile, index: ir.Index) -> TileValue | None:
    """The gradient of the source as one view of `g`, if no element of the source is read twice."""
    if math.prod(source.shape) > MAX_GROWTH * math.prod(g.shape):
        return None
    if math.prod(source.shape) == math.prod(g.shape) and index == ir.reshaped(source.shape, g.shape):
        return g.remap(source, ir.reshaped(g.shape, source.shape))
    own, back = ir.axes(g.shape), dict[Expr, Expr]()
    for at, position, size in zip(index, ir.axes(source.shape), source.shape, strict=True):
        moving, offset = at.split(_placeholders(g.tile))
        sign = 1 if moving in own else -1
        if moving == ZERO and (size, offset) == (1, ZERO):
            continue
        if moving == ZERO or moving * sign not in own or moving * sign in back:
            return None
        back[moving * sign] = (position - offset) * sign
    return g.remap(source, tuple(back.get(axis, ZERO) for axis in own))


def where_within(g: TileValue, index: ir.Index, extents: ir.Index, lookups: tuple[ir.Tile, ...]) -> TileValue:
    """Returns `g`, with zeros where `index` lies outside `extents`."""
    for condition in unproved(within(index, extents)):
        if any(isinstance(var, ir.Lookup) for var in condition.vars):
            one = g.writer.tile(ir.Fill(g.dtype, (1,), (ex.ONE,), 1.0))
            inside = ir.Remap(
                g.dtype, g.shape, g.valid, one.tile, (ex.minimum(condition, 0),), lookups, zero_outside=True
            )
            g = g.only_if(g.writer.tile(inside).ne(0))
        else:
            g = g.only_if(g.position(condition) >= 0)
    return g
