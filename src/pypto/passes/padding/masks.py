"""The padding along one axis of a tile, and the nodes that mask it or cut it off."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, INT32, INT64, DataType
from pypto.ir.expr import ONE, Expr, Var
from pypto.ir.location import NOWHERE
from pypto.ir.names import derived

N = TypeVar("N", bound=ir.Node)


class Padding(NamedTuple):
    """The valid elements that hold no data: those from `end` on, and any before it where `holes` is true."""

    end: Expr
    holes: ir.Tile | None = None  # BOOL, with the tile's extents
    harmless_to: str | None = "add"  # the combiner that may take them in, as a sum takes zeros


Paddings = dict[int, Padding]  # by axis


class MaskWriter:
    """Appends nodes to `block`, and remembers which are its own."""

    def __init__(self) -> None:
        self.block, self.loc, self.added = ir.Block(), NOWHERE, set[ir.Node]()

    def emit(self, node: N) -> N:
        node.loc = self.loc
        self.block.append(node)
        self.added.add(node)
        return node

    def bounded(self, expr: Expr) -> Expr:
        """`expr`, by way of a register if it has grown too large to build on."""
        if not expr.is_large:
            return expr
        return self.get(self.emit(ir.Set(ir.Register("data", expr.low, expr.high), expr)).register)

    def get(self, register: ir.Register) -> Expr:
        return self.emit(ir.Get(Var(register.name, register.least, register.most), register)).var.expr

    def fill(self, like: ir.Tile, dtype: DataType, value: float) -> ir.Tile:
        return self.emit(ir.Fill(dtype, like.shape, like.valid, value))

    def apply(self, opcode: str, *operands: ir.Tile) -> ir.Tile:
        return self.emit(ir.Elementwise(BOOL, operands[0].shape, operands[0].valid, opcode, operands))

    def like(self, node: N, **changes: Any) -> N:
        """A copy of a node that moves elements, to move a mask in the same way."""
        return self.emit(dataclasses.replace(node, **changes))

    def union(self, masks: Iterable[ir.Tile | None]) -> ir.Tile | None:
        given = [mask for mask in dict.fromkeys(masks) if mask]
        return functools.reduce(functools.partial(self.apply, "or"), given) if given else None

    def past(self, like: ir.Tile, at: Expr, end: Expr) -> ir.Tile:
        """Returns a BOOL tile that is true where the position `at` has reached `end`."""
        distance = at - end
        dtype = INT32 if INT32.int_range[0] <= distance.low and distance.high <= INT32.int_range[1] else INT64
        position = self.emit(ir.Position(dtype, like.shape, like.valid, distance))
        return self.apply("ge", position, self.fill(like, dtype, 0))

    def mask(self, tile: ir.Tile, paddings: Paddings) -> ir.Tile:
        """Returns a BOOL tile that is true where `tile` has one of `paddings`."""
        short = {axis: x.end for axis, x in paddings.items() if not ex.proves_at_most(tile.valid[axis], x.end)}
        tails = [self.past(tile, ir.axes(tile.shape)[axis], end) for axis, end in short.items()]
        return self.union([*tails, *(each.holes for each in paddings.values())]) or self.fill(tile, BOOL, False)

    def _largest(self, tile: ir.Tile, axis: int) -> ir.Tile:
        shape = (*tile.shape[:axis], 1, *tile.shape[axis + 1 :])
        return self.emit(ir.Reduce(INT32, shape, _with_entry(tile.valid, axis, ONE), "max", tile, axis))

    def any_along(self, mask: ir.Tile, axis: int) -> ir.Tile:
        most = self._largest(self.emit(ir.Cast(INT32, mask.shape, mask.valid, mask)), axis)
        return self.apply("gt", most, self.fill(most, INT32, 0))

    def end_of_data(self, holes: ir.Tile, axis: int) -> Expr:
        """The position along `axis` from which there are only `holes`."""
        ends = self.emit(ir.Position(INT32, holes.shape, holes.valid, ir.axes(holes.shape)[axis] + 1))
        last = functools.reduce(self._largest, range(len(holes.shape)), self.replacing(ends, holes, 0))
        buffer = self.emit(ir.Move(ir.Buffer(derived("padding"), INT32, last.valid), last)).buffer
        found = self.emit(ir.ReadScalar(Var("data", *INT32.int_range), buffer.ref, (ex.ZERO,) * len(last.shape)))
        return ex.clamp(found.var.expr, holes.shape[axis])

    def broadcast(self, tile: ir.Tile, like: ir.Tile) -> ir.Tile:
        index = tuple(at if n > 1 else ex.ZERO for at, n in zip(ir.axes(like.shape), tile.shape, strict=True))
        return self.emit(ir.Remap(tile.dtype, like.shape, like.valid, tile, index, zero_outside=True))

    def replacing(self, tile: ir.Tile, mask: ir.Tile, value: float) -> ir.Tile:
        """`tile`, with `value` where `mask` is true."""
        operands = mask, self.fill(tile, tile.dtype, value), tile
        return self.emit(ir.Elementwise(tile.dtype, tile.shape, tile.valid, "where", operands, hides_padding=True))

    def skipping(self, store: ir.Store, mask: ir.Tile) -> ir.Store:
        """A copy of `store`, not yet emitted, that sends out of bounds the elements where `mask` is true."""
        is_skipped = self.emit(ir.Cast(INT32, mask.shape, mask.valid, mask))
        first = ex.select(ir.lookup(len(store.lookups)).expr, ex.as_expr(-1), store.index[0])
        return dataclasses.replace(
            store, index=_with_entry(store.index, 0, first), lookups=(*store.lookups, is_skipped)
        )

    def narrowed(self, tile: ir.Tile, axis: int, end: Expr) -> ir.Tile:
        """`tile`, valid only up to `end` along `axis`."""
        valid = _with_entry(tile.valid, axis, ex.minimum(tile.valid[axis], end))
        return self.emit(ir.Remap(tile.dtype, tile.shape, valid, tile, ir.axes(tile.shape), hides_padding=True))


def _with_entry(index: ir.Index, axis: int, new: Expr) -> ir.Index:
    return (*index[:axis], new, *index[axis + 1 :])
