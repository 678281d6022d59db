"""A kernel's arena: a shared part, then for each worker its locals and the room that its current group needs."""

from __future__ import annotations

from pypto.backends.cpu.matmul import tasks
from pypto.backends.cpu.runtime import arena, sort, transpose
from pypto.backends.scratch import Scratch, aligned, most, room_for
from pypto.ir import nodes as ir
from pypto.ir.dtype import UINT8
from pypto.ir.expr import ZERO
from pypto.ir.extents import Size, size_of
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Schedule


def row_scratch(group: Group) -> tuple[dict[ir.Buffer, Size], Size, Size]:
    """The offsets of a group's row buffers, that of the room for its sorts, and the size of it all."""
    offsets, end = {}, size_of(ZERO)
    for buffer in group.row_buffers:
        offsets[buffer] = end
        end += room_for(buffer.shape[-1:], buffer.dtype)
    keys = (stage.value for stage in group.stages if stage.kind == "sort")
    rows = (x.buffer.shape[-1] for x in keys if isinstance(x, terms.Access))
    return offsets, end, end + most(room_for((sort.scratch_bytes(row),), UINT8) for row in rows)


def _group_bytes(group: Group) -> Size:
    driver = {terms.MatmulResult: tasks.SCRATCH_BYTES, terms.TransposeResult: transpose.SCRATCH_BYTES}
    return (driver[type(group.head)] if group.head else 0) + row_scratch(group)[2]


class HostScratch(Scratch):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        # Whole pages, because a core that streams through a page prefetches lines that its neighbour is writing.
        self.shared_bytes = aligned(self.shared.size, arena.PAGE)
        self.worker_bytes = aligned(self.private.size + most(map(_group_bytes, schedule.groups)), arena.PAGE)
