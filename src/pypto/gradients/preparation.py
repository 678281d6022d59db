"""Brings a program into the form that is differentiated: optimised, and with fewer kinds of node."""

from __future__ import annotations

import dataclasses
import math

from pypto.gradients.row_blocks import in_row_blocks
from pypto.gradients.writing import ProgramWriter, refusal
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.aliasing import disjoint
from pypto.ir.dtype import FP32
from pypto.ir.exchanges import Exchange
from pypto.ir.expr import ONE, Var
from pypto.ir.traverse import Substitution, cloned, with_blocks, written_in
from pypto.passes.coarsen import merge_iterations
from pypto.passes.copies import copy_box
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.peeling import peel_loops
from pypto.passes.pipeline import optimise
from pypto.passes.rewriting import rewritten
from pypto.passes.target import Merging
from pypto.passes.views import hoist_views

# A weight's gradient sums over the rows of a tile. Once that is written, no later pass can make the tile taller.
MERGING = Merging(short_side=128, rows=256, columns=256, elements=1 << 20)


def prepared(program: ir.Program, origins: tuple[int, ...]) -> ir.Program:
    """`origins` gives for each parameter the first that has the same tensor, and that stands for it from now on."""
    parameters = program.parameters
    merged = Substitution(objects={own: parameters[origin] for own, origin in zip(parameters, origins, strict=True)})
    program = dataclasses.replace(program, body=_expanded(cloned(program.body, merged)))
    program = hoist_views(merge_iterations(optimise(program, disjoint(len(parameters))), MERGING))
    return in_row_blocks(_with_narrow_loads(peel_loops(program)))


def _expanded(block: ir.Block) -> ir.Block:
    result: ir.Block = []
    for node in block:
        match node:
            case Exchange():
                raise refusal("communication", node.loc)
            case ir.Copy(target=target, source=source) if target is not source:
                ends = (ir.Ref(x, target.dtype, (ir.Ref(x, target.dtype, ()).capacity,)) for x in (target, source))
                result.append(copy_box(next(ends), next(ends), node.loc))
            case ir.Store(mode="mul"):
                result.append(_one_by_one(node))
            case _ if not isinstance(node, ir.Print | ir.Copy):
                result.append(with_blocks(node, _expanded))
    return result


def _one_by_one(store: ir.Store) -> ir.Loop:
    """A multiplying store as a loop, so that each factor meets the product of those before it."""
    value, writer = store.value, ProgramWriter()
    writer.loc, trips = store.loc, ex.product(value.valid)
    at = ir.unflatten((var := Var.below("element", trips)).expr, value.valid)
    factor, *lookups = (writer.of(tile).remap_to((1,), (ONE,), at) for tile in (value, *store.lookups))
    index, picks = (
        tuple(x.substitute(ir.bind_axes(value.shape, at)) for x in store.index),
        tuple(x.tile for x in lookups),
    )
    dtype = value.dtype if value.dtype.bytes >= 4 or value.dtype.is_int else FP32
    product = writer.load(store.ref, index, factor.tile, picks).to(dtype) * factor.to(dtype)
    writer.emit(ir.Store(store.ref, index, product.to(value.dtype).tile, "set", picks))
    return ir.Loop(var, trips, writer.block, loc=store.loc)


def _with_narrow_loads(program: ir.Program) -> ir.Program:
    """A slice of a local is recorded as a view of a load of all of it. A tape should keep only the slice."""
    written, fresh = written_in(program.body), dict[ir.Buffer, set[ir.Node]]()

    def narrowed(node: ir.Node, local: set[ir.Node]) -> ir.Block:
        for buffer in written_in([node]):
            fresh.pop(buffer, None)
        if isinstance(node, ir.Load) and node.ref.buffer in written and _is_whole(node):
            fresh.setdefault(node.ref.buffer, set()).add(node)
        is_slice = isinstance(node, ir.Remap) and math.prod(node.shape) < math.prod(node.source.shape)
        match node:
            case ir.Remap(source=ir.Load(ref=ref) as load) if is_slice and load in local & fresh.get(ref.buffer, set()):
                return [ir.Load(node.dtype, node.shape, node.valid, ref, node.index, node.lookups, loc=node.loc)]
        return [node]

    return remove_dead_code(rewritten(program, narrowed))


def _is_whole(load: ir.Load) -> bool:
    is_exact = load.ref.capacity == ex.product(load.ref.shape)
    return is_exact and load.is_full and (load.valid, load.index) == (load.ref.shape, ir.axes(load.shape))
