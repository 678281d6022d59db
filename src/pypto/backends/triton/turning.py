"""Passes that make the long axis of a reduction or a scan the last one, since only a row can be cut into segments.

A transpose is free on a GPU, where a block may be read down its rows as well as along them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO
from pypto.ir.extents import is_dynamic, is_unbounded, nominal, nominal_count
from pypto.ir.traverse import BlockRewriter, replaced, use_counts
from pypto.passes.dead_code import remove_dead_code, rewritten
from pypto.passes.pointwise_chains import PointwiseChain
from pypto.passes.reductions import recomputed
from pypto.passes.stores import is_box
from pypto.passes.tuning import Tuning

T = TypeVar("T")

MIN_ROWS, MIN_ELEMENTS = 64, 1 << 17  # of a tall reduction
SHORT = 256  # an axis whose reduction leaves too much of a tile
MANY_RESULTS = 1 << 17  # more fill the GPU even if each thread walks down a column of its own


def reduce_longest_first(program: ir.Program, _: Tuning) -> ir.Program:
    """Begins a reduction over several axes with the longest, where the first results would otherwise be many."""
    return rewritten(program, _Chains(program.body)) if any(map(_is_large, ir.walk(program.body))) else program


def turn_reductions(program: ir.Program, _: Tuning) -> ir.Program:
    return rewritten(program, _Reductions()) if any(map(_is_tall, ir.walk(program.body))) else program


def turn_scan_stores(program: ir.Program, _: Tuning) -> ir.Program:
    """Stores a transposed scan in the scan's own shape, so that the two are one group."""
    uses, changes = use_counts(program.body), dict[ir.Node, ir.Block]()
    for block in (each for each in ir.all_blocks(program.body) if any(isinstance(x, ir.Scan) for x in each)):
        for store in (node for node in block if isinstance(node, ir.Store) and is_box(node)):
            if turned := _turned_store(store, PointwiseChain(store.value, uses, set(block))):
                changes[store] = turned
    body = replaced(program.body, changes.get)
    return remove_dead_code(dataclasses.replace(program, body=body)) if changes else program


def _is_large(node: ir.Node) -> bool:
    return isinstance(node, ir.Reduce) and (nominal_count(node.shape) >= MIN_ELEMENTS or is_dynamic(node.shape))


def _is_tall(node: ir.Node) -> bool:
    if not isinstance(node, ir.Reduce) or all(extent == 1 for extent in node.shape[node.axis + 1 :]):
        return False
    rows, results = node.source.valid[node.axis], nominal_count(node.shape)
    is_long = is_unbounded(rows) or (nominal(rows) >= MIN_ROWS and nominal(rows) * results >= MIN_ELEMENTS)
    return is_long and results <= MANY_RESULTS


def _ordered(values: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(values[number] for number in order)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(number) for number in range(len(order))]


def _permuted(tile: ir.Tile, order: Sequence[int], like: ir.Node) -> ir.Remap:
    shape = _ordered(tile.shape, order)
    index = _ordered(ir.axes(shape), _inverse(order))
    return ir.Remap(tile.dtype, shape, _ordered(tile.valid, order), tile, index, loc=like.loc)


class _Chains(BlockRewriter):
    def __init__(self, body: ir.Block) -> None:
        super().__init__()
        self._uses = use_counts(body)
        # For a tile that reductions of one kind have made: the first, its axes that are reduced, and those still there.
        self._chains: dict[ir.Tile, tuple[ir.Reduce, list[int], list[int]]] = {}

    def rewrite(self, original: ir.Node) -> ir.Block:
        node = self.copy(original)
        if not isinstance(original, ir.Reduce | ir.Remap):
            return [node]
        source = original.source
        chain = (
            self._chains.get(source) if self._uses[source] == 1 and self.renamed.objects[source] in self.ahead else None
        )
        if isinstance(original, ir.Remap):
            if chain and (kept := _kept_axes(original)) is not None:
                self._chains[original] = *chain[:2], [chain[2][number] for number in kept]
            return [node]
        assert isinstance(node, ir.Reduce)
        if not chain or chain[0].combiner != node.combiner:
            chain = node, [], list(range(len(node.shape)))
        first, reduced, kept = chain[0], [*chain[1], chain[2][node.axis]], chain[2]
        self._chains[original], tile = (first, reduced, kept), first.source
        longest = max(reduced, key=lambda axis: nominal(tile.shape[axis]))
        if not _is_large(first) or nominal(tile.shape[first.axis]) >= min(SHORT, nominal(tile.shape[longest])):
            return [node]
        nodes: ir.Block = []
        for axis in dict.fromkeys([longest, *reduced]):
            shape = (*tile.shape[:axis], 1, *tile.shape[axis + 1 :])
            valid = (*tile.valid[:axis], ONE, *tile.valid[axis + 1 :])
            nodes.append(tile := dataclasses.replace(node, shape=shape, valid=valid, source=tile, axis=axis))
        at = dict(zip(kept, ir.axes(node.shape), strict=True))
        index = tuple(at.get(axis, ZERO) for axis in range(len(tile.shape)))
        return [*nodes, ir.Remap(node.dtype, node.shape, node.valid, tile, index, loc=node.loc)]


def _kept_axes(view: ir.Remap) -> list[int] | None:
    """Returns the source's axis for each of the view's, if the view only drops axes of one element."""
    source, axes = view.source, ir.axes(view.shape)
    for kept in map(list, itertools.combinations(range(len(source.shape)), len(view.shape))):
        at, dropped = dict(zip(kept, axes, strict=True)), set(range(len(source.shape))).difference(kept)
        is_same = (view.shape, view.valid) == (_ordered(source.shape, kept), _ordered(source.valid, kept))
        is_whole = all(source.shape[axis] == 1 and source.valid[axis] == ONE for axis in dropped)
        if is_same and is_whole and view.index == tuple(at.get(axis, ZERO) for axis in range(len(source.shape))):
            return kept
    return None


class _Reductions(BlockRewriter):
    def rewrite(self, original: ir.Node) -> ir.Block:
        if not isinstance(node := self.copy(original), ir.Reduce) or not _is_tall(node):
            return [node]
        last, copies = len(node.shape) - 1, recomputed(node.source, self.ahead)
        order = [*(number for number in range(last + 1) if number != node.axis), node.axis]
        source = _permuted(copies[-1] if copies else node.source, order, node)
        shape, valid = _ordered(node.shape, order), _ordered(node.valid, order)
        turned = dataclasses.replace(node, shape=shape, valid=valid, source=source, axis=last)
        return [*copies, source, turned, _permuted(turned, _inverse(order), node)]


def _turned_store(store: ir.Store, epilogue: PointwiseChain) -> ir.Block | None:
    for view in (x for x in epilogue.inputs if isinstance(x, ir.Remap) and _is_from_scan(x.source)):
        source, axes, shape = view.source, ir.axes(view.shape), store.value.shape
        if view.index == axes or Counter(view.index) != Counter(axes):
            continue
        order = [axes.index(at) for at in view.index]
        if _ordered(view.shape, order) == source.shape and _ordered(store.value.valid, order) == source.valid:
            index = _ordered(ir.axes(source.shape), _inverse(order))
            tiles = epilogue.at(source.shape, source.valid, index, {view: source})
            places = tuple(at.substitute(ir.bind_axes(shape, index)) for at in store.index)
            return [*tiles, dataclasses.replace(store, index=places, value=tiles[-1])]
    return None


def _is_from_scan(tile: ir.Tile) -> bool:
    return isinstance(tile.source if isinstance(tile, ir.Cast) else tile, ir.Scan)
