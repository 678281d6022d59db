"""Spares the caller a pass over memory to zero a gradient, where the backward program can start it by itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from pypto.gradients.writing import nest_of
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, as_exprs
from pypto.ir.extents import shape_of
from pypto.ir.traverse import buffer_read, buffer_written


def overwritten(body: ir.Block, adjoints: Iterable[ir.Buffer]) -> set[ir.Buffer]:
    """Rewrites `body` to initialise those of `adjoints` that it can, and returns them."""
    accesses: dict[ir.Buffer | None, dict[ir.Node, list[ir.Node]]] = defaultdict(lambda: defaultdict(list))
    for statement in body:
        for node in ir.walk([statement]):
            accesses[buffer_read(node) or buffer_written(node)][statement].append(node)
    return {x for x in adjoints if len(accesses[x]) == 1 and _overwrite(*accesses[x].popitem(), x)}


def _overwrite(statement: ir.Node, accesses: list[ir.Node], adjoint: ir.Buffer) -> bool:
    adds = [x for x in accesses if isinstance(x, ir.Store) and x.ref == adjoint.ref and not x.lookups]
    match statement if len(adds) == len(accesses) else None:
        case ir.Store(value=value) as store if (value.valid, store.index) == (adjoint.shape, ir.axes(value.shape)):
            store.mode = "set"
            return True
        case ir.Loop():
            nest = nest_of(statement)
            return any(_by_bands(nest[:depth], adds, adjoint) for depth in range(len(nest), 0, -1))
    return False


def _by_bands(nest: list[ir.Loop], adds: list[ir.Store], adjoint: ir.Buffer) -> bool:
    """Makes each iteration zero the box that it adds to, if that is its own. Returns whether it is.

    The loops of `nest` must step along the first axes, one each, leaving out those of extent 1.
    """
    first, loop, shape = adds[0], nest[-1], list(shape_of(adjoint.shape))
    cut = [axis for axis, extent in enumerate(shape) if extent != 1][: len(nest)]
    if len(cut) < len(nest) or cut[-1] >= len(first.value.shape):
        return False
    starts, valid = [ZERO] * len(shape), list(adjoint.shape)
    for axis, each in zip(cut, nest, strict=True):
        extent, height = adjoint.shape[axis], first.value.shape[axis]
        if not isinstance(height, int) or each.trips not in (
            bands := (extent + (height - 1)) // height,
            ex.maximum(bands, 0),
        ):
            return False
        shape[axis], starts[axis] = height, each.var.expr * height
        valid[axis] = ex.clamp(extent - starts[axis], height)
    index = tuple(map(ex.Expr.__add__, starts, ir.axes(tuple(shape))))
    if any(add.index[axis] != index[axis] for add in adds for axis in cut):
        return False
    is_full = first.index == index and all(
        x in pair for x, *pair in zip(first.value.valid, valid, as_exprs(shape), strict=False)
    )
    if first in loop.body and is_full and len(first.value.shape) == len(shape):
        first.mode = "set"
    else:
        zeros = ir.Fill(adjoint.dtype, tuple(shape), as_exprs(shape), 0.0, loc=loop.loc)
        loop.body[:0] = [zeros, ir.Store(adjoint.ref, index, zeros, loc=loop.loc)]
    return True
