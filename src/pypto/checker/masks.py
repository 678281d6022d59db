"""The values of tiles that are made from positions and constants alone, as a causal mask is."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pypto.backends.interpreter.formats import numpy_dtype
from pypto.backends.interpreter.machine import Array, Machine, as_numbers
from pypto.backends.interpreter.scalars import evaluate
from pypto.ir import nodes as ir
from pypto.ir.expr import Var
from pypto.ir.traverse import operands, variables, written_in


class Triangle(NamedTuple):
    """A matrix, or a stack of equal ones, with one value above its diagonal and another everywhere else."""

    above: Any
    rest: Any


class Triangles:
    """A causal mask that is an argument stays one at any size, so one call's tensor speaks for all."""

    def __init__(self, program: ir.Program, tensors: Sequence[torch.Tensor]) -> None:
        written, pairs = written_in(program.body), zip(program.parameters, tensors, strict=False)
        self.candidates = {
            buffer: x
            for buffer, x in pairs
            if buffer not in written and x.dim() > 1 and x.element_size() * 8 == buffer.dtype.bits and not x.is_cuda
        }
        self._found: dict[ir.Buffer, Triangle | None] = {}

    def of(self, buffer: ir.Buffer) -> Triangle | None:
        if buffer not in self._found:
            self._found[buffer] = _as_triangle(self.candidates[buffer], numpy_dtype(buffer.dtype))
        return self._found[buffer]


def _as_triangle(tensor: torch.Tensor, dtype: Any) -> Triangle | None:
    *leading, rows, columns = tensor.shape
    if min(rows, columns) < 2 or not tensor.nbytes or not tensor.data_ptr():
        return None
    memory = (ctypes.c_uint8 * tensor.nbytes).from_address(tensor.data_ptr())
    stack = np.frombuffer(memoryview(memory), dtype).reshape(math.prod(leading), rows, columns)
    rest, above = stack[0, 0, :2].copy()
    rows_agree = ((stack[:, n, : n + 1] == rest).all() and (stack[:, n, n + 1 :] == above).all() for n in range(rows))
    return Triangle(above, rest) if above != rest and all(rows_agree) else None


class Masks:
    """Is shown each tile in order, and computes one only when asked."""

    def __init__(self, scalars: Mapping[Var, int], triangles: Triangles) -> None:
        self._triangles = triangles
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
            elif node.ref.buffer in self._triangles.candidates and node.ref == node.ref.buffer.ref and not node.lookups:
                self._known[node] = node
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
                if not isinstance(node, ir.Load):
                    self._machine.step(node)
                elif triangle := self._triangles.of(node.ref.buffer):
                    tiles[node] = self._part_of(triangle, node)
                else:
                    return None
        return as_numbers(tiles[tile], tile.dtype) if tile in self._known else None

    def _part_of(self, triangle: Triangle, node: ir.Load) -> Array:
        scalars = self._machine.scalars
        extents = tuple(int(evaluate(extent, scalars)) for extent in node.valid)
        positions = enumerate(np.indices(extents, np.int64, sparse=True))
        grid = scalars | {ir.axis(number, node.shape[number]): at for number, at in positions}
        is_above = evaluate(node.index[-1] - node.index[-2], grid) > 0
        return np.broadcast_to(np.where(is_above, *triangle), extents)
