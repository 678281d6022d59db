"""Turns a kernel that treats each row of large tensors by itself into a loop over blocks of rows.

Its backward pass sums down the columns as well as along the rows. Block by block, both find their data in cache.
"""

from __future__ import annotations

import dataclasses
import math

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Var
from pypto.ir.traverse import operands, read_in, written_in
from pypto.passes.retile import mixes, operand_axes
from pypto.passes.slicing import Side, Slicer, whole_box

BLOCK = 1 << 13  # elements


def in_row_blocks(program: ir.Program) -> ir.Program:
    tiles = [node for node in program.body if isinstance(node, ir.Tile)]
    largest = max(tiles, key=lambda tile: math.prod(tile.shape), default=None)
    if not largest or len(largest.shape) < 2 or not read_in(program.body).isdisjoint(written_in(program.body)):
        return program
    rows, height = largest.shape[0], max(BLOCK // math.prod(largest.shape[1:]), 1)
    cut = {tile for tile in tiles if tile.shape[0] == rows}
    if rows < 16 * height or not all(_is_by_rows(node, cut) for node in program.body):
        return program
    if not any(isinstance(tile, ir.Remap) and math.prod(tile.source.shape) < math.prod(tile.shape) for tile in tiles):
        return program  # with no broadcast there is nothing to sum
    var = Var.below("block", trips := ex.as_expr(-(-rows // height)))
    slicer = Slicer(lambda tile, _: tile in cut)
    for node in program.body:
        if (tile := node.value if isinstance(node, ir.Store) else node) in cut:
            box = (Side(var.expr * height, height), *whole_box(tile)[1:])
            slicer.append(node, box) if isinstance(node, ir.Store) else slicer.slice(tile, box)
    body = [*(tile for tile in tiles if tile not in cut), *slicer.nodes]
    return dataclasses.replace(program, body=[ir.Loop(var, trips, body, loc=largest.loc)])


def _is_by_rows(node: ir.Node, cut: set[ir.Tile]) -> bool:
    """Whether `node` can be done in blocks of rows. An uncut tile must be small, since each block repeats it."""
    if isinstance(node, ir.Store):
        is_at_origin = (node.index, node.ref) == (ir.axes(node.value.shape), node.ref.buffer.ref)
        return is_at_origin and node.value in cut
    if not isinstance(node, ir.Tile) or isinstance(node, ir.Matmul):
        return False
    if node not in cut:
        return cut.isdisjoint(operands(node)) and math.prod(node.shape) <= BLOCK
    pairs = zip(operands(node), operand_axes(node, 0), strict=True)
    return not mixes(node, 0) and all(axis == 0 for operand, axis in pairs if operand in cut)
