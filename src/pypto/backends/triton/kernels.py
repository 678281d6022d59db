"""The source of one launch: a stretch of nodes for a single program, a group for a grid, or a parallel nest.

Scalars pass from launch to launch through a table on the device, so the host seldom has to wait for one.
"""

from __future__ import annotations

import linecache
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from pypto.backends.scratch import Scratch, aligned
from pypto.backends.triton.code import Code, TlCell, TlValue
from pypto.backends.triton.elements import BufferAccess, Elements
from pypto.backends.triton.groups import GroupWriter
from pypto.backends.triton.tiling import Tiling
from pypto.error import PyptoRtError
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64, UINT8
from pypto.ir.expr import Var
from pypto.ir.printer import identifier
from pypto.passes.schedule import Group, Nest, Schedule
from pypto.passes.terms import Access, unproved

COPY_BLOCK = 4096


class DeviceScratch(Scratch):
    """The table of scalars, the shared locals, and then for each program its own locals and a group's rows."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        nodes = list(ir.walk(schedule.program.body))
        self.schedule = schedule
        self.tilings = {group: Tiling(group) for group in schedule.groups}
        scalars = [node.var for node in nodes if isinstance(node, ir.ReadScalar | ir.Get)]
        registers = [node.register for node in nodes if isinstance(node, ir.Get | ir.Set)]
        keys = dict.fromkeys([*scalars, *registers, *schedule.nests.values()])
        self.slots: dict[object, int] = {key: 2 * number for number, key in enumerate(keys)}
        self.has_registers = bool(registers)
        self.table_bytes = aligned(16 * len(keys))
        self.shared_bytes = self.table_bytes + self.shared.size
        self.worker_bytes = self.private.size + max((x.row_offsets[1] for x in self.tilings.values()), default=0)


@dataclass
class TritonKernel:
    """`parameters` says what each argument is: a buffer's address, a variable's value, or None for the scratch."""

    name: str
    source: str
    parameters: list[ir.Buffer | Var | None]
    warps: int
    most_programs: int
    uses_own_scratch: bool


class _Scalars(dict[Var, TlValue]):
    """Asks `outer` for a variable that it lacks: in the end, one of another launch's or the host's."""

    outer: Callable[[Var], TlValue]

    def __missing__(self, var: Var) -> TlValue:
        return self.outer(var)

    def __or__(self, more: dict[Var, TlValue]) -> _Scalars:  # type: ignore[override]
        joined = _Scalars(more)
        joined.outer = self.__getitem__
        return joined


@dataclass
class KernelWriter:
    layout: DeviceScratch
    name: str
    parallel_owners: Collection[ir.Loop] = ()  # the nests whose locals each program has for itself
    code: Code = field(default_factory=Code)

    def __post_init__(self) -> None:
        self._prologue: list[str] = []
        self._parameters: dict[ir.Buffer | Var | None, TlValue] = {}
        self._outer: dict[object, TlValue] = {}
        self._registers: dict[ir.Register, TlCell] = {}
        self._rows: dict[ir.Buffer, int] = {}
        self._warps, self._uses_own_scratch = 4, False
        self.memory, values = BufferAccess(self.code, self.layout.schedule.aliases, self._address), _Scalars()
        values.outer = self.outer_scalar
        self.elements = Elements(self.code, self.memory, values)
        self.program = self._ahead("program", "program", "tl.program_id(0).to(tl.int64)")
        self.programs = self._ahead("programs", "programs", "tl.num_programs(0).to(tl.int64)")

    def finish(self, most_programs: int) -> TritonKernel:
        names = ", ".join(map(str, self._parameters.values()))
        source = "\n".join(["@triton.jit", f"def {self.name}({names}):", *self._prologue, *self.code.lines, ""])
        return TritonKernel(
            self.name, source, list(self._parameters), self._warps, most_programs, self._uses_own_scratch
        )

    def _ahead(self, key: object, name: str, text: str) -> TlValue:
        if key not in self._outer:
            self._prologue.append(f"    {name} = {text}")
            self._outer[key] = TlValue(self.code, name, INT64, False)
        return self._outer[key]

    def argument(self, key: ir.Buffer | Var | None) -> TlValue:
        if key not in self._parameters:
            name = f"arg{len(self._parameters)}_{identifier(key.name)}" if key else "scratch"
            self._parameters[key] = self._ahead((key, "argument"), name, f"tl.cast({name}, tl.int64)")
        return self._parameters[key]

    def slot(self, key: object, number: int = 0) -> str:
        return f"{self.argument(None)}.to(tl.pointer_type(tl.int64)) + {self.layout.slots[key] + number}"

    def outer_scalar(self, key: Var | ir.Register | Nest) -> TlValue:
        if isinstance(key, Var) and key not in self.layout.slots:
            return self.argument(key)
        return self._ahead(key, f"slot{self.layout.slots[key]}", f"tl.load({self.slot(key)})")

    def _address(self, buffer: ir.Buffer) -> TlValue:
        layout = self.layout
        if buffer not in layout.owners and buffer not in self._rows:
            return self.argument(buffer)
        start, is_own = self.argument(None).name, buffer in self._rows or layout.owners[buffer] in self.parallel_owners
        if buffer in layout.shared.offsets:
            offset = layout.table_bytes + layout.shared.offsets[buffer]
        else:
            own = layout.private.size + self._rows[buffer] if buffer in self._rows else layout.private.offsets[buffer]
            offset = layout.shared_bytes + own
            start += f" + program * {layout.worker_bytes}" * is_own
            self._uses_own_scratch |= is_own
        return self._ahead(buffer, f"local{len(self._outer)}_{identifier(buffer.name)}", f"{start} + {offset}")

    def take_registers(self, block: ir.Block) -> None:
        for node in ir.walk(block):
            if isinstance(node, ir.Get | ir.Set) and node.register not in self._registers:
                self._registers[node.register] = self.code.cell(self.outer_scalar(node.register), "register")

    def publish(self, block: ir.Block) -> None:
        """Leaves in the table what later launches may want."""
        scalars = [(x.var, self.elements.values[x.var]) for x in block if isinstance(x, ir.ReadScalar | ir.Get)]
        if saved := [*scalars, *((register, cell.get()) for register, cell in self._registers.items())]:
            self.code.do("tl.debug_barrier()")
        for key, value in saved:
            self.code.do(f"tl.store({self.slot(key)}, {value})")

    def block(self, block: ir.Block) -> None:
        for node in block:
            self.node(node)

    def node(self, node: ir.Node, first: TlValue | int = 0, step: TlValue | int = 1) -> None:
        """A group or a copy is shared out by `first` and `step`."""
        elements, code = self.elements, self.code
        match node:
            case Group():
                self._group(node, first, step)
            case ir.Copy():
                self._copy(node, first, step)
            case ir.ReadScalar(ref=ref, index=index):
                access = Access(ref.dtype, ref, index, unproved(ref.bounds(index, writing=False)))
                elements.values[node.var] = elements.read(access).convert(INT64)
            case ir.Get():
                elements.values[node.var] = self._registers[node.register].get()
            case ir.Set():
                self._registers[node.register].set(elements.number(node.value))
            case ir.If():
                self.memory.barrier()
                test = f"if {elements.number(node.condition)} != 0"
                for header, arm in (test, node.then), ("else", node.otherwise):
                    with code.suite(header):
                        self.block(arm)
                        self.memory.barrier()
            case ir.Loop():
                self.loop(node, elements.number(node.trips))
            case _:
                message = f"{type(node).__name__.lower()} is not available on the Triton backend\n{node.loc.render()}"
                raise PyptoRtError(NotImplementedError(message))

    def loop(self, loop: ir.Loop, trips: TlValue, first: TlValue | int = 0, step: TlValue | int = 1) -> None:
        self.memory.barrier()
        hint = f"loop_{identifier(loop.var.name)}_"
        if loop.until:
            counting = self.code.loop_until(trips, self._registers[loop.until], hint)
        else:
            counting = self.code.loop(first, trips, step, hint)
        with counting as self.elements.values[loop.var]:
            self.block(loop.body)
            self.memory.barrier()

    def _group(self, group: Group, first: TlValue | int, step: TlValue | int) -> None:
        tiling = self.layout.tilings[group]
        for loc in dict.fromkeys(stage.loc for stage in group.stages):
            self.code.do(f"# line {loc.line}: {ascii(linecache.getline(loc.file, loc.line).strip())[1:-1]}")
        self._rows |= tiling.row_offsets[0]
        self._warps = max(self._warps, 8 if tiling.rows * tiling.columns >= 4096 else 4)
        GroupWriter(self.elements, tiling).write(first, step)

    def _copy(self, copy: ir.Copy, first: TlValue | int, step: TlValue | int) -> None:
        """Buffers that overlap are copied by one program, from the end at which no byte is lost."""
        size = self.elements.number(copy.target.bytes).basic("smaller", self.elements.number(copy.source.bytes))
        count, is_backward = size.ceil_div(COPY_BLOCK), self._address(copy.target) > self._address(copy.source)
        self.memory.barrier()
        with self.code.loop(first, count, step, "block") as block:
            offset = is_backward.where(count - 1 - block, block) * COPY_BLOCK + self.code.lanes(1, COPY_BLOCK)
            data = self.memory.load(copy.source, offset, UINT8, offset < size)
            self.memory.store(copy.target, offset, data, offset < size)


class NestWriter(KernelWriter):
    """Every program runs the outer levels. At the level that is shared out, it takes every `programs`-th iteration."""

    def write(self, nest: Nest, depth: TlValue) -> None:
        self._levels, self._depth = nest.loops, depth
        self._passed = self.code.cell(self.code.constant(0), "passed")
        self.take_registers([nest.loops[0]])
        self.node(nest.loops[0])

    def loop(self, loop: ir.Loop, trips: TlValue, first: TlValue | int = 0, step: TlValue | int = 1) -> None:
        if loop not in self._levels:
            super().loop(loop, trips)
            return
        zero, is_shared = trips.constant(0), self._depth.eq(self._levels.index(loop) + 1)
        if loop is self._levels[0]:  # if nothing is independent, the first program runs it all
            trips = (self._depth.eq(0) & self.program.ne(0)).where(zero, trips)
        turn = (self.program + self.programs - self._passed.get() % self.programs) % self.programs
        super().loop(loop, trips, is_shared.where(turn, zero), is_shared.where(self.programs, trips.constant(1)))
        self._passed.set(self._passed.get() + is_shared.where(trips, zero))
