"""The sizes and choices by which a backend tunes the passes that all backends share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pypto.ir import nodes as ir


@dataclass(frozen=True)
class Merging:
    short_side: int  # a loop that multiplies no more rows or columns than this at a time has its iterations merged...
    rows: int  # ...into tiles about this tall...
    columns: int  # ...or this wide...
    elements: int  # ...as long as they stay this small


class BlockSizes(NamedTuple):
    """The sizes of `split_rows`. It cuts a chain to keep it in cache, or if it would take far more memory whole."""

    bytes: int  # of the matmul, in one block...
    least_rows: int  # ...as far as these...
    most_rows: int  # ...and these allow, which only deep matmuls ask for
    row_multiple: int
    cached_depth: int  # the right operands stay in cache with this many elements for each column of the matmul
    epilogue_columns: int  # a matmul this narrow hands whole rows to its epilogue, and so needs no blocks
    cuts_static: bool = True  # otherwise only a matmul that is dynamic in both rows and columns begins a chain
    skips_hidden_keys: bool = False

    def is_large(self, tile: ir.Tile) -> bool:
        """Whether computing `tile` several times is better than keeping it."""
        return tile.elements * tile.dtype.bytes > 16 * self.bytes


@dataclass(frozen=True)
class Tuning:
    merging: Merging
    gemv_columns: int  # a tall matmul with no more columns than this is computed as its transpose
    blocks: BlockSizes  # for `split_rows`
    inline_depth: int  # the longest chain of operations that is evaluated as one expression
    min_transpose: int | None  # the least side of a transpose that is done in blocks, if any is
    masks_operands: bool  # a matmul reads operands of any layout in place, even where they overhang their buffers
    splits_matmul_rows: bool  # a matmul's epilogue may count its rows along several axes
    stores_by_rows: bool  # a value for each row is stored by the group that reduces the row, and not as vectors later
    isolates_scatters: bool  # each is a group by itself
    computed_operand: float  # the elements from which a matmul's right operand is computed in place, and never stored
    group_stages: int  # the most stages in a group
    whole_row_columns: int  # a matmul or transpose this narrow can hand whole rows to its epilogue...
    whole_row_rows: int  # ...if it has at least this many
