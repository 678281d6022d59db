"""Merges the iterations of a loop that multiplies a few rows at a time by the same matrix.

Programs choose small tiles to suit Ascend, but here reading the matrix pays only if it serves many rows. If every node
treats each row of its tiles the same way and mixes no two rows, taller tiles give the same bits in fewer iterations.
"""

from __future__ import annotations

import dataclasses
import math

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Op, Var
from pypto.ir.traverse import Substitution, buffer_read, buffer_written, operands, with_blocks
from pypto.passes.target import Target


def coarsen_loops(program: ir.Program, target: Target) -> ir.Program:
    def visit(block: ir.Block) -> ir.Block:
        nodes = (with_blocks(node, visit) for node in block)
        return [
            (_merged(node, program.aliases, target) if isinstance(node, ir.Loop) else None) or node for node in nodes
        ]

    return dataclasses.replace(program, body=visit(program.body))


def _merged(loop: ir.Loop, aliases: ir.Aliases, target: Target) -> ir.Loop | None:
    tiles = [node for node in loop.body if isinstance(node, ir.Tile)]
    if loop.until or not any(isinstance(tile, ir.Matmul) for tile in tiles):
        return None
    height, valid = tiles[0].shape[0], tiles[0].valid[0]
    largest = max(math.prod(tile.shape) for tile in tiles)
    factor = min(target.merged_rows // height, loop.trips.high, target.merged_elements // largest)
    written = [aliases.group(buffer) for node in loop.body if (buffer := buffer_written(node))]
    read = {aliases.group(buffer) for node in loop.body if (buffer := buffer_read(node))}
    if height > target.short_rows or factor < 2 or len(set(written)) < len(written) or not read.isdisjoint(written):
        return None
    total = _total_rows(valid, height, loop)
    rows = Rows(loop, height, valid, set(tiles))
    return rows.merged(factor, total) if total is not None and all(map(rows.are_apart_in, loop.body)) else None


def _total_rows(valid: Expr, height: int, loop: ir.Loop) -> Expr | None:
    """The rows of all iterations together; None unless every tile is full up to the one where the rows end."""
    covered = loop.trips * height
    if covered.high >= ir.MAX_EXTENT << 8:  # so that nothing below can wrap
        return None
    if valid == ex.as_expr(height):
        return covered
    left = valid
    for kind in ("max", "min"):
        left = left.atom.args[0] if isinstance(left.atom, Op) and left.atom.kind == kind else left
    limit = left + loop.var.expr * height
    is_clamp = loop.var not in limit.vars and valid == ex.clamp(left, height) and left.low > ex.LOWEST
    return ex.minimum(limit, covered) if is_clamp else None


@dataclasses.dataclass
class Rows:
    """The first axis of a loop body's tiles."""

    loop: ir.Loop
    height: int
    valid: Expr
    tiles: set[ir.Tile]

    @property
    def _row(self) -> Expr:
        return ir.axes((self.height,))[0]

    def _is_fixed(self, *exprs: Expr) -> bool:
        return all(expr.vars.isdisjoint((self.loop.var, ir.axis(0, self.height))) for expr in exprs)

    def _base(self, index: ir.Index) -> Expr:
        return index[0] - self._row - self.loop.var.expr * self.height

    def are_apart_in(self, node: ir.Node) -> bool:
        tile = node.value if isinstance(node, ir.Store) else node
        if not isinstance(tile, ir.Tile) or len(tile.shape) < 2:
            return False
        if isinstance(node, ir.Load | ir.Store | ir.Remap) and node.lookups:
            return False
        if (tile.shape[0], tile.valid[0]) != (self.height, self.valid) or not self._is_fixed(*tile.valid[1:]):
            return False
        match node:
            case ir.Load() | ir.Store():
                return self._is_fixed(self._base(node.index), *node.index[1:], *node.ref.shape)
            case ir.Remap() if node.source in self.tiles:
                return node.index[0] == self._row and self._is_fixed(*node.index[1:])
            case ir.Remap():
                return self._is_fixed(*node.index)
            case ir.Reduce() | ir.Concat():
                return node.axis != 0
            case ir.Matmul():
                return len(node.shape) == 2 and node.a in self.tiles and node.b not in self.tiles
        return isinstance(node, ir.Fill | ir.Elementwise | ir.Cast | ir.Bitcast | ir.Scan | ir.Sort)

    def merged(self, factor: int, total: Expr) -> ir.Loop:
        tall, trips = self.height * factor, (self.loop.trips + (factor - 1)) // factor
        var = Var.below(self.loop.var.name, trips)
        row, valid = ir.axis(0, tall).expr, ex.clamp(total - var.expr * tall, tall)
        taller, body = Substitution(), ir.Block()
        for original in self.loop.body:
            by_row = [] if isinstance(original, ir.Remap | ir.Matmul) else operands(original)
            repeated = Substitution(objects={x: taller.objects.get(x, x) for x in operands(original)})
            for tile in (each for each in by_row if each not in self.tiles):  # the same in every iteration
                shape, index = (tall, *tile.shape[1:]), (row % self.height, *ir.axes(tile.shape)[1:])
                body.append(ir.Remap(tile.dtype, shape, (valid, *tile.valid[1:]), tile, index, loc=original.loc))
                repeated.objects[tile] = body[-1]
            body.append(node := repeated(original))
            if isinstance(node, ir.Load | ir.Store):
                node.index = (self._base(node.index) + var.expr * tall + row, *node.index[1:])
            elif isinstance(original, ir.Remap) and isinstance(node, ir.Remap) and original.source in self.tiles:
                node.index = (row, *node.index[1:])
            if isinstance(original, ir.Tile) and isinstance(node, ir.Tile):
                node.shape, node.valid = (tall, *node.shape[1:]), (valid, *node.valid[1:])
                taller.objects[original] = node
        return dataclasses.replace(self.loop, var=var, trips=trips, body=body)
