"""The sizes and choices by which a backend tunes the passes that all backends share."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Merging:
    short_side: int  # a loop that multiplies no more rows or columns than this at a time has its iterations merged...
    rows: int  # ...into tiles about this tall...
    columns: int  # ...or this wide...
    elements: int  # ...as long as they stay this small


@dataclass(frozen=True)
class Tuning:
    merging: Merging
    few_columns: int  # a tall product with no more columns than this is computed as its transpose
    block_bytes: int  # a chain that starts with a larger product is split into blocks of about this much of it...
    block_rows: int  # ...with at least this many rows...
    row_multiple: int  # ...and a multiple of this...
    block_depth: int  # ...if its right operands have no more elements than this for each of that product's columns
    inline_depth: int  # the longest chain of operations that is evaluated as one expression
    min_transpose: int  # the least side of a transpose that is done in blocks
    masks_operands: bool  # a product reads operands of any layout in place, even where they overhang their buffers
    stores_by_rows: bool  # a value for each row is stored by the group that reduces the row, and not as vectors later
    isolates_scatters: bool  # each is a group by itself
    computed_operand: float  # the elements from which a product's right operand is computed in place, and never stored
    group_stages: int  # the most stages in a group
    whole_row_columns: int  # a product or transpose this narrow can hand whole rows to its epilogue...
    whole_row_rows: int  # ...if it has at least this many
