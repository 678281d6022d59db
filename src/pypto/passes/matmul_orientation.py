"""Computes `a @ b` as `(b.T @ a.T).T` where `a` is the weights, since a matmul streams its right operand.

A matrix by a few vectors then becomes a GEMV, and quantised weights on the left are never stored.
"""

from __future__ import annotations

from pypto.ir import nodes as ir
from pypto.ir.traverse import BlockRewriter
from pypto.passes.dead_code import rewritten
from pypto.passes.inlining import is_free, is_unpacked
from pypto.passes.tuning import Tuning

MIN_ROWS, MIN_DEPTH = 256, 32  # of `a`. With less, the transposes would cost more than they save
MAX_COLUMNS = 256  # beside a matmul with more, storing `a` costs little


def transpose_matmuls(program: ir.Program, tuning: Tuning) -> ir.Program:
    def has_weights_on_left(node: ir.Node) -> bool:
        if not isinstance(node, ir.Matmul) or node.shape[-2] < MIN_ROWS or node.a.shape[-1] < MIN_DEPTH:
            return False
        is_computed = not is_free(node.a) and is_unpacked(node.a)
        return node.shape[-1] <= (min(MAX_COLUMNS, node.shape[-2] // 4) if is_computed else tuning.gemv_columns)

    class Transposer(BlockRewriter):
        def rewrite(self, original: ir.Node) -> ir.Block:
            if not isinstance(node := self.copy(original), ir.Matmul) or not has_weights_on_left(node):
                return [node]
            a, b = _transposed(node.b), _transposed(node.a)
            matmul = ir.Matmul(node.dtype, ir.swapped(node.shape), ir.swapped(node.valid), a, b, loc=node.loc)
            return [a, b, matmul, _transposed(matmul)]

    return rewritten(program, Transposer()) if any(map(has_weights_on_left, ir.walk(program.body))) else program


def _transposed(tile: ir.Tile) -> ir.Tile:
    shape = ir.swapped(tile.shape)
    return ir.Remap(tile.dtype, shape, ir.swapped(tile.valid), tile, ir.swapped(ir.axes(shape)), loc=tile.loc)
