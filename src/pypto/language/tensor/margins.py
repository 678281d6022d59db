"""The margin of an NZ matrix: the zeros that fill it up to whole blocks of 16 rows by 32 bytes.

They are in no memory, and `shape` does not count them. But a view may reach into them and is valid there, and so is
a matmul of such a matrix, where it is stored in a tensor with room for that.
"""

from __future__ import annotations

from pypto.ir import expr as ex
from pypto.ir.dtype import DataType
from pypto.ir.nodes import Index, Tile

BLOCK_ROWS, BLOCK_BITS = 16, 256


def in_whole_blocks(shape: Index, dtype: DataType) -> Index:
    if len(shape) < 2:
        return shape
    steps = BLOCK_ROWS, BLOCK_BITS // dtype.bits
    return *shape[:-2], *((extent + step - 1) // step * step for extent, step in zip(shape[-2:], steps, strict=True))


class Margins(dict[Tile, Tile]):
    """Maps a matmul of NZ matrices to the same result with the rows and columns that their margins give."""

    def stored_in(self, shape: Index, value: Tile, corner: Index | None = None) -> Tile:
        """Returns what to store for `value`, at `corner` in a tensor of `shape`."""
        wider = self.get(value)
        if wider is None or len(shape) != len(value.shape):
            return value
        room = shape if corner is None else tuple(end - at for end, at in zip(shape, corner, strict=True))
        grown = (axis for axis, extent in enumerate(value.shape) if wider.shape[axis] > extent)
        if all(ex.proves_at_most(room[axis], ex.as_expr(value.shape[axis])) for axis in grown):
            return value
        return value if corner is None and ex.product(shape) == ex.product(value.shape) else wider
