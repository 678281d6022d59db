"""Brings a program into the form that is differentiated: optimised, and with fewer kinds of node."""

from __future__ import annotations

import dataclasses

from pypto.gradients.narrowing import with_narrow_loads
from pypto.gradients.products import with_exact_products
from pypto.gradients.row_blocks import in_row_blocks
from pypto.gradients.writing import ProgramWriter, refusal
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.aliasing import disjoint
from pypto.ir.dtype import FP32
from pypto.ir.exchanges import Exchange
from pypto.ir.expr import ONE, Var
from pypto.ir.traverse import Substitution, cloned, replaced
from pypto.passes.coarsen import merge_iterations
from pypto.passes.copies import copy_flat
from pypto.passes.peeling import peel_loops
from pypto.passes.pipeline import optimise
from pypto.passes.split_rows import split_chains
from pypto.passes.tuning import BlockSizes, Merging
from pypto.passes.views import hoist_views

# A weight's gradient sums over the rows of a tile. Once that is written, no later pass can make the tile taller.
MERGING = Merging(short_side=128, rows=256, columns=256, elements=1 << 20)
# For the same reason a chain is cut only to save memory, and its blocks are tall.
BLOCKS = BlockSizes(bytes=256 << 10, least_rows=48, most_rows=192, row_multiple=6, cached_depth=0, epilogue_columns=0)


def prepared(program: ir.Program, origins: tuple[int, ...]) -> ir.Program:
    """Returns the program to differentiate. Each parameter is replaced by its origin: the first with its tensor."""
    parameters = program.parameters
    merged = Substitution(objects={own: parameters[origin] for own, origin in zip(parameters, origins, strict=True)})
    program = dataclasses.replace(program, body=replaced(cloned(program.body, merged), _expanded))
    program = merge_iterations(optimise(program, disjoint(len(parameters))), MERGING)
    program = peel_loops(hoist_views(program))
    if (blocks := split_chains(program, BLOCKS, clears_exits=True)) is not program:
        program = optimise(blocks, program.pattern)  # so that the keys of a head get one gradient for all its blocks
    return with_exact_products(in_row_blocks(with_narrow_loads(program)))


def _expanded(node: ir.Node) -> ir.Block | None:
    match node:
        case Exchange():
            raise refusal("communication", node.loc)
        case ir.Copy(target=target, source=source) if target is not source:
            return [copy_flat(node, target.dtype)]
        case ir.Store(mode="mul"):
            return [_one_by_one(node)]
    return [] if isinstance(node, ir.Print | ir.Copy | ir.Check) else None


def _one_by_one(store: ir.Store) -> ir.Loop:
    """Returns a multiplying store as a loop, so that each factor meets the product of those before it."""
    value, writer = store.value, ProgramWriter()
    writer.loc, trips = store.loc, ex.product(value.valid)
    at = ir.unflatten((var := Var.below("element", trips)).expr, value.valid)
    factor, *lookups = (writer.of(tile).remap_to((1,), (ONE,), at) for tile in (value, *store.lookups))
    index = tuple(x.substitute(ir.bind_axes(value.shape, at)) for x in store.index)
    picks = tuple(x.tile for x in lookups)
    dtype = value.dtype if value.dtype.bytes >= 4 or value.dtype.is_int else FP32
    product = writer.load(store.ref, index, factor.tile, picks).to(dtype) * factor.to(dtype)
    writer.emit(ir.Store(store.ref, index, product.to(value.dtype).tile, "set", picks))
    return ir.Loop(var, trips, writer.block, loc=store.loc)
