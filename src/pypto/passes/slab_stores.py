"""Recognises a local that is filled by stores side by side, as attention kernels do with pages: it is a `Concat`."""

from __future__ import annotations

from typing import NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.expr import as_exprs


class Mosaic(NamedTuple):
    """The slabs that a local has been given, in order from its origin."""

    on_zeros: bool  # so that a slab's padding is zero in the local too
    axis: int = 0
    pieces: tuple[ir.Tile, ...] = ()
    length: int = 0

    def extended(self, store: ir.Store) -> Mosaic | None:
        """With the value of `store` as the next slab, if it is that."""
        buffer, value = store.ref.buffer, store.value
        is_plain = store.mode == "set" and store.ref == buffer.ref and not buffer.is_external and buffer.is_static
        if not is_plain or len(value.shape) != len(buffer.shape) or not (self.on_zeros or value.is_full):
            return None
        partial = [axis for axis, extent in enumerate(as_exprs(value.shape)) if extent != buffer.shape[axis]]
        if len(partial) != 1 or (self.pieces and partial != [self.axis]):
            return None
        index = tuple(at + self.length * (axis in partial) for axis, at in enumerate(ir.axes(value.shape)))
        length = self.length + value.shape[partial[0]]
        return Mosaic(self.on_zeros, partial[0], (*self.pieces, value), length) if store.index == index else None

    def fills(self, buffer: ir.Buffer) -> bool:
        return self.length == buffer.shape[self.axis].const
