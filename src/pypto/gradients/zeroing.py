"""Spares the caller a pass over memory to zero a gradient, where the backward program can start it by itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import as_exprs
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
        case ir.Loop(until=None) as loop if all(extent.is_const for extent in adjoint.shape[1:]):
            return _by_bands(loop, adds, adjoint)
    return False


def _by_bands(loop: ir.Loop, adds: list[ir.Store], adjoint: ir.Buffer) -> bool:
    """Makes each iteration zero the rows that it adds to, if they are its own. Returns whether they are."""
    first, rows = adds[0], adjoint.shape[0]
    height = first.value.shape[0]
    shape = (height, *(extent.const for extent in adjoint.shape[1:]))
    index = (loop.var.expr * height + ir.axes(shape)[0], *ir.axes(shape)[1:])
    bands = (rows + (height - 1)) // height
    if loop.trips not in (bands, ex.maximum(bands, 0)) or any(add.index[0] != index[0] for add in adds):
        return False
    heights = (*as_exprs([height]), ex.clamp(rows - loop.var.expr * height, height))
    full = [(each, *adjoint.shape[1:]) for each in heights]
    if first in loop.body and first.index == index and first.value.valid in full:
        first.mode = "set"
    else:
        zeros = ir.Fill(adjoint.dtype, shape, as_exprs(shape), 0.0, loc=loop.loc)
        loop.body[:0] = [zeros, ir.Store(adjoint.ref, index, zeros, loc=loop.loc)]
    return True
