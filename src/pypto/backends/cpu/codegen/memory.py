"""A kernel's arena: a shared part, then for each worker its locals and the room that its current group needs."""

from __future__ import annotations

from pypto.backends.cpu.matmul import tasks
from pypto.backends.cpu.runtime import arena, sort, transpose
from pypto.backends.scratch import Scratch, aligned
from pypto.ir import nodes as ir
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Schedule


def row_scratch(group: Group) -> tuple[dict[ir.Buffer, int], int, int]:
    """The offsets of a group's row buffers, that of the room for its sorts, and the size of it all."""
    offsets, end = {}, 0
    for buffer in group.row_buffers:
        offsets[buffer] = end
        end += aligned(buffer.shape[-1].const * buffer.dtype.bytes)
    sorts = (sort.scratch_bytes(stage.column.limit) for stage in group.stages if stage.kind == "sort")
    return offsets, end, end + aligned(max(sorts, default=0))


def _group_bytes(group: Group) -> int:
    driver = {terms.MatmulResult: tasks.SCRATCH_BYTES, terms.TransposeResult: transpose.SCRATCH_BYTES}
    return (driver[type(group.head)] if group.head else 0) + row_scratch(group)[2]


class HostScratch(Scratch):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        # Whole pages, because a core that streams through a page prefetches lines that its neighbour is writing.
        self.shared_bytes = aligned(self.shared.size, arena.PAGE)
        self.worker_bytes = aligned(self.private.size + max(map(_group_bytes, schedule.groups), default=0), arena.PAGE)
