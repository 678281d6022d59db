"""The values of tiles that are made from positions and constants alone, as a causal mask is."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pypto.backends.interpreter.machine import Array, Machine, as_numbers
from pypto.ir import nodes as ir
from pypto.ir.expr import Var
from pypto.ir.traverse import operands, variables


class Masks:
    """Is shown each tile in order, and computes one only when asked."""

    def __init__(self, scalars: Mapping[Var, int]) -> None:
        self._scalars, self._machine = scalars, Machine(ir.Program("", [], []), [])
        self._known: dict[ir.Tile | ir.Buffer, ir.Tile] = {}  # each as the tile that computes it

    def add(self, node: ir.Tile | ir.Move | ir.Store) -> None:
        if isinstance(node, ir.Move) and node.value in self._known:
            self._known[node.buffer] = self._known[node.value]
        elif isinstance(node, ir.Move | ir.Store):
            self._known.pop(node.buffer if isinstance(node, ir.Move) else node.ref.buffer, None)
        elif isinstance(node, ir.Load):
            if node.ref.buffer in self._known and node.ref == node.ref.buffer.ref and node.index == ir.axes(node.shape):
                self._known[node] = self._known[node.ref.buffer]
        elif not isinstance(node, ir.Matmul) and all(each in self._known for each in operands(node)):
            self._known[node] = node

    def value_of(self, tile: ir.Tile) -> Array | None:
        """Its valid part."""
        tiles, pending = self._machine.tiles, [tile]
        while tile in self._known and pending:
            node = pending[-1]
            sources = operands(node) if self._known[node] is node else [self._known[node]]
            if missing := [each for each in sources if each not in tiles]:
                pending += missing
            elif self._known[pending.pop()] is not node:
                tiles[node] = tiles[self._known[node]]
            else:
                self._machine.scalars.update({var: np.int64(self._scalars.get(var, 0)) for var in variables(node)})
                self._machine.step(node)
        return as_numbers(tiles[tile], tile.dtype) if tile in self._known else None
