"""Turns a kernel that treats each row of large tensors by itself into a loop over blocks of rows.

Its backward pass sums down the columns as well as along the rows. Block by block, both find their data in cache.
"""

from __future__ import annotations

import dataclasses

from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Var, as_expr
from pypto.ir.extents import is_dynamic, nominal_count
from pypto.ir.traverse import operands, read_in, written_in
from pypto.passes.retile import mixes, operand_axes
from pypto.passes.slicing import Side, Slicer, whole_box

BLOCK = 1 << 13  # elements


def in_row_blocks(program: ir.Program) -> ir.Program:
    tiles = [node for node in program.body if isinstance(node, ir.Tile)]
    if not any(isinstance(tile, ir.Remap) and tile.source.elements < tile.elements for tile in tiles):
        return program  # with no broadcast there is nothing to sum
    largest = max(tiles, key=lambda tile: tile.elements)
    if len(shape := largest.shape) < 2 or not read_in(program.body).isdisjoint(written_in(program.body)):
        return program
    # Of `[batch, length, hidden]` a block has a few rows of one sequence, or else, if rows mix, all of them.
    rank = next((rank for rank in range(1, len(shape)) if _is_small(shape[rank:])), len(shape) - 1)
    for rows, row in ((shape[:count], shape[count:]) for count in range(rank, 0, -1)):
        cut, height = {x for x in tiles if x.shape[: len(rows)] == rows}, max(BLOCK // nominal_count(row), 1)
        is_worth_it = nominal_count(rows) >= 16 * height and not is_dynamic(row)
        if is_worth_it and all(_is_by_rows(node, cut, len(rows)) for node in program.body):
            return _in_blocks(program, cut, rows, height)
    return program


def _is_small(shape: ir.Shape) -> bool:
    return not is_dynamic(shape) and nominal_count(shape) <= BLOCK


def _in_blocks(program: ir.Program, cut: set[ir.Tile], rows: ir.Shape, height: int) -> ir.Program:
    """Returns the program as a loop for each axis of `rows`. The last takes `height` at a time."""
    loops, sides, slicer = list[ir.Loop](), list[Side](), Slicer(lambda tile, _: tile in cut)
    for extent, size in zip(rows, [1] * (len(rows) - 1) + [height], strict=True):
        var = Var.below("block", trips := (as_expr(extent) + (size - 1)) // size)
        loops += [ir.Loop(var, trips, [], loc=program.body[-1].loc)] if extent != 1 else []
        sides.append(Side(var.expr * size, size) if extent != 1 else Side(ZERO, 1))
    for node in program.body:
        if (tile := node.value if isinstance(node, ir.Store) else node) in cut:
            box = (*sides, *whole_box(tile)[len(sides) :])
            slicer.append(node, box) if isinstance(node, ir.Store) else slicer.slice(tile, box)
    body = [*(node for node in program.body if isinstance(node, ir.Tile) and node not in cut), *slicer.nodes]
    for loop in reversed(loops):
        loop.body, body = body, [loop]
    return dataclasses.replace(program, body=body)


def _is_by_rows(node: ir.Node, cut: set[ir.Tile], rank: int) -> bool:
    """Whether `node` can be cut along its first `rank` axes. An uncut tile must be small: each block repeats it."""
    if isinstance(node, ir.Store):
        is_at_origin = (node.index, node.ref) == (ir.axes(node.value.shape), node.ref.buffer.ref)
        return is_at_origin and node.value in cut
    if not isinstance(node, ir.Tile) or isinstance(node, ir.Matmul):
        return False
    if node not in cut:
        return cut.isdisjoint(operands(node)) and _is_small(node.shape)
    return all(
        not mixes(node, axis)
        and all(own == axis for x, own in zip(operands(node), operand_axes(node, axis), strict=True) if x in cut)
        for axis in range(rank)
    )
