"""How a group is cut into blocks. Their sides are powers of two, and masks make up the difference."""

from __future__ import annotations

import math
from functools import cached_property

from pypto.backends.scratch import aligned
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, FP64, INT8
from pypto.passes import terms
from pypto.passes.schedule import Group, Stage, Sweep

ELEMENTS = 4096  # in a block, so that its values stay in registers
STREAMED_ELEMENTS = 1024  # where nothing is gained by holding more, and more blocks fill the GPU better
FEW_PICKS = 32


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def is_sequential(stage: Stage) -> bool:
    """Whether two columns of a row may write one element, or one byte."""
    return stage.columns_may_collide or stage.target.buffer.is_packed


class Tiling:
    def __init__(self, group: Group) -> None:
        self.group, head = group, group.head
        self.is_ordered = not group.rows_are_independent or any(x.target.buffer.is_packed for x in group.stages)
        widest = power_of_two(max(stage.column.limit for stage in group.stages))
        self.depth = 0
        if head:
            self.rows, self.columns = self._sides_for(head)
        else:
            is_folded = any(isinstance(term, terms.Fold) for stage in group.stages for term in stage.terms)
            elements = 256 if is_folded else STREAMED_ELEMENTS if group.columns_are_independent else ELEMENTS
            self.columns = min(widest, elements)
            self.rows = min(power_of_two(math.prod(x.limit for x in group.rows)), max(STREAMED_ELEMENTS // widest, 1))
            self.rows = 1 if self.is_ordered or (is_folded and widest >= elements) else self.rows

    def _sides_for(self, head: terms.RoutineResult) -> tuple[int, int]:
        dtype, side = head.operands[0].term.dtype, 64
        if isinstance(head, terms.Product):
            side = 64 if dtype in (FP32, FP64) else 128
            most, least = {FP64: (1, 1), FP32: (16, 16), INT8: (128, 32)}.get(dtype, (64, 16))
            self.depth = max(min(power_of_two(head.max_depth), most), least)
        rows, columns = (max(power_of_two(extent.high), 16) for extent in head.extents[-2:])
        if self.group.columns_are_independent:
            return min(rows, side), min(columns, side)
        return min(rows, side, side * side // columns), columns

    def columns_of(self, sweep: Sweep) -> int:
        if self.group.head and sweep is self.group.sweeps[0]:
            return self.columns
        if is_sequential(sweep[0]):
            return 1
        most = self.columns if self.group.head or self.group.columns_are_independent else ELEMENTS // self.rows
        return min(power_of_two(sweep[0].column.limit), most)

    def is_whole(self, sweep: Sweep) -> bool:
        """Whether one block holds the sweep's whole row."""
        return self.columns_of(sweep) >= sweep[0].column.limit

    @property
    def most_blocks(self) -> int:
        group, head = self.group, self.group.head
        if self.is_ordered:
            return 1
        limits = [x.high for x in head.extents[:-1]] if head else [math.prod(x.limit for x in group.rows)]
        across = math.ceil(group.sweeps[0][0].column.limit / self.columns) if group.columns_are_independent else 1
        return max(math.prod(limits[:-1]) * math.ceil(limits[-1] / self.rows) * across, 1)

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
        if not self.is_whole(home) or is_sequential(writer):
            return False
        if writer.column.limit <= 1:
            return self.columns_of(home) == 1
        return all(
            (stage.column, self.columns_of(sweep), read.index[-1])
            == (writer.column, self.columns_of(home), writer.column.var.expr)
            for sweep, stage, read in reads
        )

    @cached_property
    def row_offsets(self) -> tuple[dict[ir.Buffer, int], int]:
        """Where the other row buffers lie in a program's scratch, and the size of them all."""
        offsets, end = {}, 0
        for buffer in self.group.row_buffers:
            if buffer not in self.held:
                offsets[buffer] = end
                end += aligned(self.rows * buffer.shape[-1].const * buffer.dtype.bytes)
        return offsets, end
