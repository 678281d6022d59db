"""Gives `prod` and `cumprod` a second way, for operands that hold a zero: a loop of multiplications.

Their derivative rules divide by the operand. The loop's derivatives, of any order, divide by nothing.
"""

from __future__ import annotations

import dataclasses

from pypto.gradients.writing import ProgramWriter, TileValue
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import ONE, ZERO, Expr, Var, as_exprs
from pypto.ir.names import derived
from pypto.ir.traverse import BlockRewriter
from pypto.passes.liveness import privatise


def with_exact_products(program: ir.Program) -> ir.Program:
    if not any(map(_is_product, ir.walk(program.body))):
        return program
    return privatise(dataclasses.replace(program, body=ProductRewriter().block(program.body)))


def _is_product(node: ir.Node) -> bool:
    return isinstance(node, ir.Reduce | ir.Scan) and node.combiner == "mul" and node.dtype.is_float


class ProductRewriter(BlockRewriter):
    def rewrite(self, original: ir.Node) -> ir.Block:
        node, writer = self.copy(original), ProgramWriter()
        if not (isinstance(node, ir.Reduce | ir.Scan) and _is_product(node)):
            return [node]
        writer.loc, everywhere = node.loc, ir.axes(node.shape)
        result = writer.create(ir.Buffer(derived("temporary"), node.dtype, as_exprs(node.shape))).ref
        with writer.inside([]) as stepwise:
            _multiply_in_a_loop(writer, node, result)
        at_once: ir.Block = [node, ir.Store(result, everywhere, node, loc=node.loc)]
        writer.emit(ir.If(_has_zero(writer.of(node.source)), stepwise, at_once))
        writer.load(result, everywhere, node)
        return writer.block


def _has_zero(x: TileValue) -> Expr:
    writer, found = x.writer, x.eq(0).to(x.dtype)
    for axis in reversed(range(len(x.shape))):
        found = found.reduce("add", axis)
    flag = writer.create(ir.Buffer(derived("temporary"), INT64, found.valid)).ref
    writer.emit(ir.Store(flag, ir.axes(found.shape), found.ne(0).to(INT64).tile))
    return writer.read(Var("has_zero", 0, 1), flag, ir.axes(found.shape))


def _multiply_in_a_loop(writer: ProgramWriter, node: ir.Reduce | ir.Scan, result: ir.Ref) -> None:
    source = node.source
    axis = node.axis if isinstance(node, ir.Reduce) else len(node.shape) - 1

    def along(index: ir.Index, at: Expr) -> ir.Index:
        return (*index[:axis], at, *index[axis + 1 :])

    shape, valid = (*node.shape[:axis], 1, *node.shape[axis + 1 :]), along(node.valid, ONE)
    var, own = Var.below("factor", source.valid[axis]), ir.axes(shape)
    running = writer.create(ir.Buffer(derived("temporary"), node.dtype, as_exprs(shape))).ref
    writer.emit(ir.Store(running, own, ones := writer.emit(ir.Fill(node.dtype, shape, valid, 1.0))))
    with writer.inside([]) as body:
        product = writer.load(running, own, ones) * writer.of(source).remap_to(shape, valid, along(own, var.expr))
        writer.emit(ir.Store(running, own, product.tile))
        writer.emit(ir.Store(result, along(own, var.expr if isinstance(node, ir.Scan) else ZERO), product.tile))
    writer.emit(ir.Loop(var, source.valid[axis], body))
