"""Changes the extents of tiles: which axes of a node's operands go with its own, and the node at other extents.

Every pass that cuts a chain of tiles into blocks, or merges blocks into a longer one, goes by these two.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pypto.ir import nodes as ir
from pypto.ir.expr import as_exprs
from pypto.ir.traverse import operands, with_operands


def tile_of(node: ir.Node) -> ir.Tile:
    """Returns the tile that `node` defines, writes or checks. The node's axes are this tile's."""
    return node if isinstance(node, ir.Tile) else operands(node)[0]


def index_of(node: ir.Node) -> ir.Index:
    """Returns the expressions over its axes that `node` has, if any."""
    if isinstance(node, ir.Move):
        return ir.axes(node.value.shape)
    if isinstance(node, ir.Position):
        return (node.value,)
    return node.index if isinstance(node, ir.Load | ir.Store | ir.Remap) else ()


def mixes(node: ir.Node, axis: int) -> bool:
    """Whether an element of `node` depends on its operands at other places along `axis`, which must then stay whole."""
    if isinstance(node, ir.Reduce | ir.Concat):
        return axis == node.axis
    return isinstance(node, ir.Scan | ir.Sort) and axis == len(node.shape) - 1


def operand_axes(node: ir.Node, axis: int) -> list[int | None]:
    """Returns the axis of each operand that has the same places as `axis` of `node`, or None where there is none.

    For the rows of `a @ b` it is `[0, None]`: some rows of the matmul need those rows of `a`, and all of `b`.
    """
    found: list[int | None] = [None if mixes(node, axis) else axis] * len(operands(node))
    if isinstance(node, ir.Matmul) and axis >= len(node.shape) - 2:
        found[axis == len(node.shape) - 2] = None
    elif isinstance(node, ir.Remap):
        found[0] = place_of(ir.axes(node.shape)[axis], node.index, axis)
    return found


def place_of(wanted: object, index: ir.Index, likely: int) -> int | None:
    """Returns where `wanted` stands in `index`. Axes of extent 1 all look alike, so `likely` is tried first."""
    return likely if index[likely : likely + 1] == (wanted,) else index.index(wanted) if wanted in index else None


def retile(node: ir.Node, shape: ir.Shape, valid: ir.Index, parts: Sequence[ir.Tile], index: ir.Index) -> ir.Block:
    """Returns nodes that end in `node` at other extents, with `parts` as its operands and `index` as its `index_of`."""
    copy = with_operands(node, parts)
    if isinstance(copy, ir.Tile):
        copy.shape, copy.valid = shape, valid
    if isinstance(copy, ir.Position):
        (copy.value,) = index
    elif isinstance(copy, ir.Load | ir.Store | ir.Remap):
        copy.index = index
    elif isinstance(copy, ir.Concat) and not copy.is_full:  # a concat is wholly valid, which a last block is not
        padded = tuple(_with_valid(piece, as_exprs(piece.shape)) for piece in copy.pieces)
        full = dataclasses.replace(copy, valid=as_exprs(shape), pieces=padded)
        return [*padded, full, _with_valid(full, valid)]
    return [copy]


def _with_valid(tile: ir.Tile, valid: ir.Index) -> ir.Remap:
    return ir.Remap(tile.dtype, tile.shape, valid, tile, ir.axes(tile.shape), zero_outside=True, loc=tile.loc)
