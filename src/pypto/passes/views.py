"""Moves a view ahead of the pointwise arithmetic that it looks at, so that nothing in between needs memory.

Transposes around such arithmetic then cancel. Arithmetic that is read in groups of columns is done in those groups, and
joins its readers. Arithmetic on both sides of a split of a matmul's rows becomes one epilogue.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from pypto.ir import nodes as ir
from pypto.ir.bounds import unproved, within
from pypto.ir.expr import Var
from pypto.ir.traverse import BlockRewriter, use_counts
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.inlining import spreads_columns
from pypto.passes.pointwise_chains import PointwiseChain
from pypto.passes.retile import tile_of
from pypto.passes.tuning import Tuning

MIN_COLUMNS = 16  # of a group. Narrower ones would leave the vectors part empty


def hoist_views(program: ir.Program, tuning: Tuning | None = None) -> ir.Program:
    body = (hoister := _Hoister(program.body, bool(tuning and tuning.splits_matmul_rows))).block(program.body)
    return remove_dead_code(dataclasses.replace(program, body=body)) if hoister.has_hoisted else program


class _Hoister(BlockRewriter):
    def __init__(self, body: ir.Block, splits_rows: bool) -> None:
        super().__init__()
        self._uses, self._splits_rows, self.has_hoisted = use_counts(body), splits_rows, False

    def rewrite(self, original: ir.Node) -> ir.Block:
        nodes, uses = [node := self.copy(original)], self._uses
        if isinstance(original, ir.Tile):
            if isinstance(node, ir.Remap) and (hoisted := self._hoisted(node, uses[original])):
                uses.update(use_counts(hoisted))
                nodes, self.has_hoisted = hoisted, True
            uses[tile_of(nodes[-1])] = uses[original]
        return nodes

    def _hoisted(self, view: ir.Remap, readers: int) -> ir.Block | None:
        if not (self._splits_rows and view.splits_rows):
            return _hoisted(view, readers, self._uses, self.ahead)
        chain = PointwiseChain(view.source, self._uses, self.ahead)
        is_epilogue = chain.tiles and any(isinstance(tile, ir.Matmul) for tile in chain.inputs)
        return [*chain.at(view.shape, view.valid, view.index, {})] if is_epilogue else None


def _hoisted(view: ir.Remap, readers: int, uses: Counter[ir.Tile], local: set[ir.Node]) -> ir.Block | None:
    source, axes = view.source, ir.axes(view.shape)
    is_permutation = Counter(view.shape) == Counter(source.shape) and set(view.index) == set(axes)
    is_split = readers > 1 and MIN_COLUMNS <= view.shape[-1] < source.shape[-1] and view.is_reshape
    if not (is_split or (is_permutation and spreads_columns(view))) or not _stays_inside(view):
        return None
    chain = PointwiseChain(source, uses, local)
    if chain.reads(ir.Matmul):  # it is the matmul's epilogue
        return None
    tiles = chain.at(view.shape, view.valid, view.index, {})
    is_dense = not any(isinstance(tile, ir.Remap) and spreads_columns(tile) for tile in tiles)
    return [*tiles] if is_dense and (chain.tiles or not is_split) else None


def _stays_inside(view: ir.Remap) -> bool:
    """Whether `view` reads no padding, which is zero where the arithmetic's result would not be."""
    at = ir.bind_axes(view.shape, [Var.below("at", extent).expr for extent in view.valid])
    return not unproved(within(tuple(each.substitute(at) for each in view.index), view.source.valid))
