"""How a group is cut into blocks. Their sides are powers of two, and masks make up the difference."""

from __future__ import annotations

import math
from functools import cached_property

from pypto.backends.scratch import room_for
from pypto.backends.triton.device import Gpu
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, FP64, INT8, DataType
from pypto.ir.expr import Expr
from pypto.ir.extents import Size, size_of
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Stage, Sweep

ELEMENTS = 4096  # in a block, so that its values stay in registers
TRANSPOSED_ROWS = 32  # of a block whose neighbours in memory lie down its rows
FEW_BLOCKS = 64  # leave much of a GPU idle
STREAMED_ELEMENTS = 1024  # where nothing is gained by holding more, and more blocks fill the GPU better


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def least_depth(dtype: DataType) -> int:
    """Returns the least K that `tl.dot` takes."""
    return 32 if dtype is INT8 else 16


def is_sequential(stage: Stage) -> bool:
    """Whether two columns of a row may write one element, or one byte, and nothing settles which wins."""
    return (stage.columns_may_collide and not stage.is_scatter) or stage.target.buffer.is_packed


def _has_transposed_access(group: Group) -> bool:
    """Whether the group steps through some memory by single elements down its rows, and by more along them."""
    return bool(group.rows) and any(
        access.address.slope(group.rows[-1].var) == 1
        and stage.column.var in access.address.vars
        and access.address.slope(stage.column.var) != 1
        for stage, access, _ in group.accesses()
    )


class Tiling:
    def __init__(self, group: Group, gpu: Gpu) -> None:
        self.group, self._gpu, head = group, gpu, group.head
        is_packed = any(x.target.buffer.is_packed for x in group.stages)
        self.scatters = group.sweeps[0][0].is_scatter and not is_packed
        self.is_ordered = is_packed or not (group.rows_are_independent or self.scatters)
        self.splits_columns = group.columns_are_independent or self.scatters
        widest = power_of_two(max(stage.column.limit for stage in group.stages))
        self.depth, self.stages = 0, 1
        if isinstance(head, terms.MatmulResult):
            self.rows, self.columns = self._sides_for(head)
        else:
            is_folded = any(isinstance(term, terms.Fold) for stage in group.stages for term in stage.terms)
            elements = 256 if is_folded else STREAMED_ELEMENTS if self.splits_columns else ELEMENTS
            tallest = 1 if self.is_ordered else power_of_two(math.prod(x.limit for x in group.rows))
            least = min(TRANSPOSED_ROWS, tallest, elements) if _has_transposed_access(group) else 1
            self.columns = min(widest, elements // least)
            self.rows = min(tallest, max(1 if is_folded and widest >= elements else STREAMED_ELEMENTS // widest, least))

    @property
    def warps(self) -> int:
        return 8 if self.rows * self.columns >= (8192 if self.group.head else 4096) else 4

    def _sides_for(self, head: terms.MatmulResult) -> tuple[int, int]:
        dtype = head.operands[0].term.dtype
        side = max((128 if dtype.bytes < 4 else 64) // self._gpu.shrinkage, 16)
        rows, columns = (max(power_of_two(extent.high), 16) for extent in head.extents[-2:])
        if not self.group.columns_are_independent:
            rows = max(min(rows, side, side * side // columns), 16)
        else:
            # With few rows, narrow blocks give the programs that it takes to saturate memory.
            is_computed = not isinstance(head.operands[-1].term, terms.Access)
            rows, columns = min(rows, side), min(columns, side, 32 if rows <= 32 else 64 if is_computed else side)
            blocks = math.prod(extent.high for extent in head.extents) // (rows * columns)
            if blocks < FEW_BLOCKS:
                rows, columns = min(rows, 64), min(columns, 64)
        most = 1 if dtype is FP64 else 16 if dtype is FP32 else (256 if rows + columns <= 64 else 128) // dtype.bytes
        depth = max(min(power_of_two(head.max_depth), most // self._gpu.shrinkage), least_depth(dtype))
        self.depth = min(depth, most)
        self.stages = min(self._gpu.shared_bytes // ((rows + columns) * self.depth * dtype.bytes), 4)
        return rows, columns

    def columns_of(self, sweep: Sweep) -> int:
        if self.group.head and sweep is self.group.sweeps[0]:
            return self.columns
        if is_sequential(sweep[0]):
            return 1
        most = self.columns if self.group.head or self.splits_columns else ELEMENTS // self.rows
        return min(power_of_two(sweep[0].column.limit), most)

    def fits_one_block(self, sweep: Sweep) -> bool:
        """Whether one block holds the sweep's whole row."""
        return self.columns_of(sweep) >= sweep[0].column.limit

    @property
    def row_extents(self) -> ir.Index:
        """The extents that blocks of rows tile: a matmul's batch axes and rows, or else all rows as one axis."""
        group = self.group
        return group.head.extents[:-1] if group.head else (ex.product(axis.extent for axis in group.rows),)

    @property
    def counts(self) -> list[Expr]:
        """The number of blocks along each batch axis, down the rows and across the columns."""
        (*batches, rows), columns = self.row_extents, self.group.sweeps[0][0].column.extent
        across = (columns + (self.columns - 1)) // self.columns if self.splits_columns else ex.ONE
        return [*batches, (rows + (self.rows - 1)) // self.rows, across]

    @property
    def blocks(self) -> Expr:
        """The number of blocks that can run in parallel."""
        return ex.ONE if self.is_ordered else ex.product(self.counts)

    @cached_property
    def held(self) -> set[ir.Buffer]:
        """The temporaries that can stay in registers, because each lane reads only what it computed itself."""
        return self.group.unstored | set(filter(self._can_hold, self.group.row_buffers))

    def _can_hold(self, buffer: ir.Buffer) -> bool:
        stages = [(sweep, stage) for sweep in self.group.sweeps for stage in sweep]
        (home, writer), *others = ((sweep, x) for sweep, x in stages if x.target.buffer is buffer)
        reads = [(sweep, x, read) for sweep, x in stages for read in x.reads if read.buffer is buffer]
        if others or writer.kind == "sort" or any(stage.kind == "sort" for _, stage, _ in reads):
            return False
        if writer.kind == "reduce":
            return True
        if not self.fits_one_block(home) or is_sequential(writer):
            return False
        if writer.column.limit <= 1:
            return self.columns_of(home) == 1
        return all(
            (stage.column, self.columns_of(sweep), read.index[-1])
            == (writer.column, self.columns_of(home), writer.column.var.expr)
            for sweep, stage, read in reads
        )

    @cached_property
    def row_offsets(self) -> tuple[dict[ir.Buffer, Size], Size]:
        """Where the other row buffers lie in a program's scratch, and the size of them all."""
        offsets, end = {}, size_of(ex.ZERO)
        for buffer in self.group.row_buffers:
            if buffer not in self.held:
                offsets[buffer] = end
                end += room_for((buffer.shape[-1] * self.rows,), buffer.dtype)
        return offsets, end
