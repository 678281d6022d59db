"""Where a kernel's locals lie on the device, and the scalars that pass from one launch to another."""

from __future__ import annotations

from enum import Enum

from pypto.backends.scratch import Scratch, aligned, most
from pypto.backends.triton.device import Gpu
from pypto.backends.triton.tiling import Tiling
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var, as_expr
from pypto.schedule.nodes import Schedule


class DeviceAllocation(Enum):
    """Each is made when a launch first needs it."""

    SHARED = "scratch"  # the table of scalars, and then the locals that all programs share
    HOSTED = "locals"  # the locals of a nest's iteration, where the host runs that nest
    OWN = "own"  # for each program of a launch, the locals of its iteration and a group's rows


class DeviceScratch(Scratch):
    def __init__(self, schedule: Schedule, gpu: Gpu) -> None:
        super().__init__(schedule)
        nodes = list(ir.walk([*schedule.program.body, *(nest.inspector for nest in schedule.nests.values())]))
        self.schedule, self.gpu = schedule, gpu
        self.tilings = {group: Tiling(group, gpu) for group in schedule.groups}
        scalars = [node.var for node in nodes if isinstance(node, ir.ReadScalar | ir.Get)]
        registers = [node.register for node in nodes if isinstance(node, ir.Get | ir.Set)]
        keys = dict.fromkeys([*scalars, *registers, *schedule.nests.values()])
        self.slots: dict[object, int] = {key: 2 * number for number, key in enumerate(keys)}
        self.has_registers = any(register not in schedule.scopes for register in registers)
        self.table_bytes = int(aligned(16 * len(keys)))
        self.worker_bytes = self.private.size + most(x.row_offsets[1] for x in self.tilings.values())
        self.lines: dict[Expr, Var] = {}  # for each dynamic offset in `ALIGNMENT`s, the scalar that the host passes

    def share_bytes(self, a: ir.Buffer, b: ir.Buffer) -> bool:
        """Whether one of two locals may have taken over scratch from the other."""
        arena = self.shared if a in self.shared.offsets else self.private
        if a not in arena.offsets or b not in arena.offsets or a.is_static != b.is_static:
            return False
        if not a.is_static:
            return as_expr(arena.offsets[a]) == as_expr(arena.offsets[b])
        first, second = sorted((a, b), key=lambda each: int(arena.offsets[each]))
        return int(arena.offsets[second]) < int(arena.offsets[first]) + first.bytes.const

    def size(self, allocation: DeviceAllocation, programs: int) -> Expr:
        if allocation is DeviceAllocation.OWN:
            return as_expr(programs * self.worker_bytes)
        is_hosted = allocation is DeviceAllocation.HOSTED
        return as_expr(self.private.size if is_hosted else self.table_bytes + self.shared.size)
