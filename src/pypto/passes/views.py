"""Moves a view ahead of the pointwise arithmetic that it looks at, so that nothing in between needs memory.

Transposes around such arithmetic then cancel. Arithmetic that is read in groups of columns is done in those groups, and
joins its readers.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from pypto.ir import nodes as ir
from pypto.ir.expr import Var
from pypto.ir.traverse import Substitution, operands, with_blocks
from pypto.passes import terms
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.inlining import spreads_columns
from pypto.passes.tails import PointwiseTail
from pypto.passes.target import Target

MIN_COLUMNS = 16  # of a group. Narrower ones would leave the vectors part empty


def hoist_views(program: ir.Program, _: Target | None = None) -> ir.Program:
    uses = Counter(operand for node in ir.walk(program.body) for operand in operands(node))
    renamed, changed = Substitution(), False

    def rebuilt(block: ir.Block) -> ir.Block:
        nonlocal changed
        result: ir.Block = []
        local: set[ir.Node] = set()
        for original in block:
            nodes: ir.Block = [node := with_blocks(renamed(original), rebuilt)]
            readers = uses[original] if isinstance(original, ir.Tile) else 0
            if isinstance(node, ir.Remap) and (hoisted := _hoisted(node, readers, uses, local)):
                uses.update(operand for each in hoisted for operand in operands(each))
                nodes, changed = hoisted, True
            if isinstance(original, ir.Tile) and isinstance(last := nodes[-1], ir.Tile):
                renamed.objects[original], uses[last] = last, readers
            result += nodes
            local.add(nodes[-1])
        return result

    body = rebuilt(program.body)
    return remove_dead_code(dataclasses.replace(program, body=body)) if changed else program


def _hoisted(view: ir.Remap, readers: int, uses: Counter[ir.Tile], local: set[ir.Node]) -> ir.Block | None:
    source, axes = view.source, ir.axes(view.shape)
    is_permutation = sorted(view.shape) == sorted(source.shape) and set(view.index) == set(axes)
    is_split = readers > 1 and MIN_COLUMNS <= view.shape[-1] < source.shape[-1] and _is_reshape(view)
    if not (is_split or (is_permutation and spreads_columns(view))) or not _stays_inside(view):
        return None
    tail = PointwiseTail(source, uses, local)
    if tail.reads(ir.Matmul):  # it is the product's epilogue
        return None
    tiles = tail.at(view.shape, view.valid, view.index, {})
    is_dense = not any(isinstance(tile, ir.Remap) and spreads_columns(tile) for tile in tiles)
    return [*tiles] if is_dense and (tail.tiles or not is_split) else None


def _is_reshape(view: ir.Remap) -> bool:
    return view.index == ir.reshaped(view.source.shape, view.shape)


def _stays_inside(view: ir.Remap) -> bool:
    """Whether it reads no padding, which is zero where the arithmetic's result would not be."""
    at = ir.bind_axes(view.shape, [Var.below("at", extent).expr for extent in view.valid])
    return not terms.unproved(terms.within(tuple(each.substitute(at) for each in view.index), view.source.valid))
