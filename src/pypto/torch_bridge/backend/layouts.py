"""How a graph's tensor lies in memory, and the buffer that a program sees it as."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from pypto.error import type_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import ONE, ZERO, Var
from pypto.ir.extents import shape_of
from pypto.language import tiles
from pypto.language.recording import emit
from pypto.runtime.dtypes import dtype_from, to_torch
from pypto.runtime.results import evaluate
from pypto.torch_bridge.backend.symbols import Symbols


class GraphLayout(NamedTuple):
    """The type of a tensor. A dense one has an `order`: its axes as they lie in memory, outermost first."""

    dtype: DataType
    shape: ir.Index
    strides: ir.Index
    order: tuple[int, ...] | None

    @classmethod
    def of(cls, example: torch.Tensor, symbols: Symbols) -> GraphLayout:
        dtype = dtype_from(example.dtype)
        if example.layout is not torch.strided or dtype.bits < 8 or example.dim() > ir.MAX_RANK:
            type_error("a tensor is sparse, has 4-bit elements, or has too many axes")
        shape, strides = symbols.exprs(example.shape), symbols.exprs(example.stride())
        # An axis of one element may have any stride, so it keeps its place.
        long = [axis for axis, extent in enumerate(shape) if extent != ONE]
        by_stride = iter(sorted(long, key=lambda axis: -symbols.sizes.hint(strides[axis])))
        order, step = tuple(next(by_stride) if axis in long else axis for axis in range(len(shape))), ONE
        for axis in reversed(order):
            if axis in long and strides[axis] != step and ZERO not in shape:
                return cls(dtype, shape, strides, None)
            step *= shape[axis]
        return cls(dtype, shape, strides, order)

    @property
    def is_empty(self) -> bool:
        return ZERO in self.shape

    def buffer(self, name: str) -> ir.Buffer:
        """Returns a parameter for the tensor. A dense one is row-major, with its axes in the order of memory."""
        if self.order is None:
            return ir.Buffer(name, self.dtype, self.shape, is_external=True, strides=self.strides)
        return ir.Buffer(name, self.dtype, tuple(self.shape[axis] for axis in self.order) or (ONE,), is_external=True)

    def load(self, buffer: ir.Buffer) -> ir.Tile:
        shape = shape_of(buffer.shape)
        tile = emit(ir.Load(self.dtype, shape, buffer.shape, buffer.ref, ir.axes(shape)))
        return tiles.permute(tile, [*map(self.order.index, range(len(shape)))]) if self.order else tile

    def store(self, buffer: ir.Buffer, value: ir.Tile) -> ir.Store:
        tile = tiles.permute(value, self.order) if self.order else value
        return emit(ir.Store(buffer.ref, ir.axes(tile.shape), tile))

    def in_call(self, sizes: Mapping[Var, int]) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
        """Returns the shape, the strides and the dtype of the torch tensor."""
        shape, strides = (tuple(evaluate(x, sizes) for x in each) for each in (self.shape, self.strides))
        return shape, strides, to_torch(self.dtype)
