"""Makes a program load only the slices that it takes of memory which changes.

`h.view(n, 2, 48)[t - 1]` is recorded as views of a load of all of `h`. A tape would keep all of that for each step, and
each step would pass a gradient for all of it back.
"""

from __future__ import annotations

import math

from pypto.gradients.indexing import MAX_GROWTH
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.traverse import BlockRewriter, operands, written_in
from pypto.passes.dead_code import rewritten
from pypto.passes.slicing import Slicer, box_read, box_shape

MAX_DEPTH = 16  # views and pointwise operations between a load and its slice

Fresh = dict[ir.Buffer, set[ir.Load]]  # the loads that nothing has written over, and so may be done again


def with_narrow_loads(program: ir.Program) -> ir.Program:
    return rewritten(program, Narrowing(program.body))


class Narrowing(BlockRewriter):
    def __init__(self, body: ir.Block) -> None:
        super().__init__()
        written, needed = written_in(body), _needed_whole(body)
        self._fresh: Fresh = {}
        self._is_in_loop = False
        self._loads = {node for node in ir.walk(body) if isinstance(node, ir.Load) and node.ref.buffer in written}
        # The tiles that are only sliced, each with its distance from one of those loads.
        self._depths: dict[ir.Tile, int] = dict.fromkeys(self._loads - needed, 0)
        for tile in (node for node in ir.walk(body) if isinstance(node, ir.Tile) and node not in needed):
            if 0 < (depth := 1 + max((self._depths.get(x, -1) for x in operands(tile)), default=-1)) <= MAX_DEPTH:
                self._depths[tile] = depth

    def rewrite(self, original: ir.Node) -> ir.Block:
        for buffer in () if isinstance(original, ir.If) else written_in([original]):
            self._fresh.pop(buffer, None)
        if isinstance(original, ir.Load) and original in self._loads:
            self._fresh.setdefault(original.ref.buffer, set()).add(original)
        if isinstance(original, ir.Loop) and not self._is_in_loop:  # no load moves in from where it needs no tape
            outside, self._fresh, self._is_in_loop = self._fresh, {}, True
            loop = self.copy(original)
            self._fresh, self._is_in_loop = outside, False
            return [loop]
        return [*map(self.copy, self._narrowed(original) if isinstance(original, ir.Remap) else [original])]

    def _narrowed(self, view: ir.Remap) -> ir.Block:
        def may_repeat(tile: ir.Tile) -> bool:
            return tile in (self._fresh.get(tile.ref.buffer, ()) if isinstance(tile, ir.Load) else self._depths)

        if isinstance(source := view.source, ir.Load) and may_repeat(source) and _is_all_memory(source):
            load = ir.Load(view.dtype, view.shape, view.valid, source.ref, view.index, view.lookups, loc=view.loc)
            return [load] if math.prod(view.shape) < math.prod(source.shape) else [view]
        if view in self._depths or source not in self._depths or not _is_slice(view):
            return [view]
        last = (slicer := Slicer(lambda tile, _: may_repeat(tile))).narrowed(view)
        return [*slicer.nodes, last]


def _needed_whole(body: ir.Block) -> set[ir.Tile]:
    """Returns all tiles but the loads, views and pointwise results from which only slices are taken in the end."""
    needed = set[ir.Tile]()
    for node in reversed(list(ir.walk(body))):
        is_gather = isinstance(node, ir.Load | ir.Remap) and node.lookups
        if isinstance(node, ir.Tile) and (is_gather or not isinstance(node, ir.Load | ir.Remap | ir.Pointwise)):
            needed.add(node)
        if isinstance(node, ir.Remap) and _is_slice(node):
            needed.update(node.lookups)
        elif node in needed or not isinstance(node, ir.Tile):
            needed.update(operands(node))
    return needed


def _is_slice(view: ir.Remap) -> bool:
    return MAX_GROWTH * math.prod(box_shape(box_read(view))) <= math.prod(view.source.shape)


def _is_all_memory(load: ir.Load) -> bool:
    return ir.is_whole(load) and load.ref.capacity == ex.product(load.ref.shape)
