"""Makes a program load only the slices that it takes of memory which changes.

`h.view(n, 2, 48)[t - 1]` is recorded as views of a load of all of `h`. A tape would keep all of that for each step, and
each step would pass a gradient for all of it back.
"""

from __future__ import annotations

import dataclasses
import functools
import math

from pypto.gradients.indexing import MAX_GROWTH
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.traverse import Substitution, operands, with_blocks, written_in
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.rewriting import Pointwise
from pypto.passes.slicing import Slicer, box_read, shape_of

MAX_DEPTH = 16  # views and pointwise operations between a load and its slice

Fresh = dict[ir.Buffer, set[ir.Load]]  # the loads that nothing has written over, and so may be done again


def with_narrow_loads(program: ir.Program) -> ir.Program:
    return remove_dead_code(dataclasses.replace(program, body=Narrowing(program.body).block(program.body, {}, False)))


class Narrowing:
    def __init__(self, body: ir.Block) -> None:
        written, needed, self._renamed = written_in(body), _needed_whole(body), Substitution()
        self._loads = {node for node in ir.walk(body) if isinstance(node, ir.Load) and node.ref.buffer in written}
        # The tiles that are only sliced, each with its distance from one of those loads.
        self._depths: dict[ir.Tile, int] = dict.fromkeys(self._loads - needed, 0)
        for tile in (node for node in ir.walk(body) if isinstance(node, ir.Tile) and node not in needed):
            if 0 < (depth := 1 + max((self._depths.get(x, -1) for x in operands(tile)), default=-1)) <= MAX_DEPTH:
                self._depths[tile] = depth

    def block(self, block: ir.Block, fresh: Fresh, is_in_loop: bool) -> ir.Block:
        """No load moves into a loop from outside all loops, where it needs no tape."""
        result = ir.Block()
        for original in block:
            for buffer in () if isinstance(original, ir.If) else written_in([original]):
                fresh.pop(buffer, None)
            if isinstance(original, ir.Load) and original in self._loads:
                fresh.setdefault(original.ref.buffer, set()).add(original)
            enters = isinstance(original, ir.Loop) and not is_in_loop
            nested = functools.partial(self.block, fresh={} if enters else fresh, is_in_loop=is_in_loop or enters)
            for node in self._narrowed(original, fresh) if isinstance(original, ir.Remap) else [original]:
                result.append(with_blocks(self._renamed(node), nested))
                if isinstance(node, ir.Tile):
                    self._renamed.objects[node] = result[-1]
            if isinstance(original, ir.Tile):
                self._renamed.objects[original] = result[-1]
        return result

    def _narrowed(self, view: ir.Remap, fresh: Fresh) -> ir.Block:
        def may_repeat(tile: ir.Tile) -> bool:
            return tile in fresh.get(tile.ref.buffer, ()) if isinstance(tile, ir.Load) else tile in self._depths

        if isinstance(source := view.source, ir.Load) and may_repeat(source) and _is_whole(source):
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
        if isinstance(node, ir.Tile) and (is_gather or not isinstance(node, ir.Load | ir.Remap | Pointwise)):
            needed.add(node)
        if isinstance(node, ir.Remap) and _is_slice(node):
            needed.update(node.lookups)
        elif node in needed or not isinstance(node, ir.Tile):
            needed.update(operands(node))
    return needed


def _is_slice(view: ir.Remap) -> bool:
    return MAX_GROWTH * math.prod(shape_of(box_read(view))) <= math.prod(view.source.shape)


def _is_whole(load: ir.Load) -> bool:
    is_exact = load.ref.capacity == ex.product(load.ref.shape)
    return is_exact and load.is_full and (load.valid, load.index) == (load.ref.shape, ir.axes(load.shape))
