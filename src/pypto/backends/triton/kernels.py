"""The source of one launch: a stretch of nodes for a single program, a group or a run for a grid, or a parallel nest.

Scalars pass from launch to launch through a table on the device, so the host seldom has to wait for one.
"""

from __future__ import annotations

import linecache
import operator
import textwrap
from collections.abc import Callable, Collection
from dataclasses import dataclass

from pypto.backends.interface import error_of
from pypto.backends.scratch import ALIGNMENT
from pypto.backends.triton.accesses import BufferAccess, stored_as
from pypto.backends.triton.blocks import digits
from pypto.backends.triton.code import Code, TlCell, TlValue, type_of
from pypto.backends.triton.device import AS_INTEGER, AS_POINTER, INTERPRETED, Gpu
from pypto.backends.triton.elements import Elements
from pypto.backends.triton.functions import function_source
from pypto.backends.triton.groups import GroupWriter
from pypto.backends.triton.memory import DeviceAllocation, DeviceScratch
from pypto.backends.triton.resident import ResidentWriter
from pypto.backends.triton.runs import ResidentRun
from pypto.backends.triton.segments import Segments, SegmentWriter
from pypto.backends.triton.tidying import WIDTH
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.bounds import unproved
from pypto.ir.dtype import INT64, UINT8, DataType
from pypto.ir.expr import Expr, Var
from pypto.ir.extents import Size
from pypto.ir.traverse import variables_of
from pypto.schedule.nodes import Group, Nest, Schedule
from pypto.schedule.terms import Access

COPY_BLOCK = 4096

Parameter = ir.Buffer | Var | DeviceAllocation


@dataclass(eq=False)
class TritonKernel:
    """One launch's function. `programs` is how many could be busy, as an expression that the host can evaluate."""

    name: str
    source: str
    parameters: list[Parameter]
    warps: int
    stages: int
    programs: Expr
    work: list[Group | ir.Copy]


@dataclass
class LaunchContext:
    """What all the launches of a program share. There is no `layout` in the dry run of a resident run."""

    schedule: Schedule
    gpu: Gpu
    written: Collection[ir.Buffer]
    helpers: dict[str, str]
    layout: DeviceScratch | None = None


class _Scalars(dict[Var, TlValue]):
    """The values of variables. One that is missing, another launch's or the host's, comes from `outer`."""

    outer: Callable[[Var], TlValue]

    def __missing__(self, var: Var) -> TlValue:
        return self.outer(var)


class KernelWriter:
    def __init__(self, context: LaunchContext, name: str, parallel_owners: Collection[ir.Loop] = ()) -> None:
        """Each program has for itself the locals of the nests in `parallel_owners`."""
        self._context, self._name, self._parallel_owners = context, name, parallel_owners
        self.code, self._prologue = Code(context.helpers), Code(context.helpers)
        self._parameters: dict[Parameter, TlValue] = {}
        self._outer: dict[object, TlValue] = {}
        self._registers: dict[ir.Register, TlCell] = {}
        self._rows: dict[ir.Buffer, Size] = {}
        self._resident: ResidentWriter | None = None
        self._work: list[Group | ir.Copy] = []
        self._warps, self._line = 4, 0
        share_scratch = context.layout.share_bytes if context.layout else operator.is_
        self.memory = BufferAccess(self.code, context.schedule.aliases, context.written, self._address, share_scratch)
        values = _Scalars()
        values.outer = self.outer_scalar
        self.elements = Elements(self.code, self.memory, values)
        self.program = self._ahead("program", "program", "tl.program_id(0).to(tl.int64)")
        self.programs = self._ahead("programs", "programs", "tl.num_programs(0).to(tl.int64)")

    @property
    def layout(self) -> DeviceScratch:
        assert self._context.layout
        return self._context.layout

    def finish(self, programs: Expr) -> TritonKernel:
        """Returns the finished kernel. Triton specialises it on the alignment of pointers and strides, not sizes."""
        strides = strides_of(self._context.schedule.program)
        sizes = [x.name for key, x in self._parameters.items() if isinstance(key, Var) and key not in strides]
        names = (f'{x}: "{"" if isinstance(key, Var) else "*"}{_short_name(x)}"' for key, x in self._parameters.items())
        self.code.lines[:0] = self._prologue.lines
        parameters = ", ".join(names)
        if len(self._name + parameters) + len("def ():") > WIDTH:  # a line breaks only after a comma
            lines = textwrap.wrap(parameters.replace(": ", ":\0"), WIDTH - 4)
            parameters = "".join(f"\n    {line}" for line in lines).replace("\0", " ") + "\n"
        source = function_source(self._name, parameters, self.code, f"(do_not_specialize={sizes})" if sizes else "")
        stages = self.code.stages or 1
        return TritonKernel(self._name, source, list(self._parameters), self._warps, stages, programs, self._work)

    def _ahead(self, key: object, hint: str, text: str, dtype: DataType = INT64) -> TlValue:
        if key not in self._outer:
            self._prologue.do(text, name := self.code.name(hint), is_pure=True)
            self._outer[key] = TlValue(self.code, name, dtype, None)
        return self._outer[key]

    def argument(self, key: Parameter) -> TlValue:
        """Returns the parameter for `key`, added at its first use. A pointer has the dtype that it points to."""
        if key not in self._parameters:
            dtype = stored_as(key.dtype) if isinstance(key, ir.Buffer) else INT64 if isinstance(key, Var) else UINT8
            name = self.code.name(key.value if isinstance(key, DeviceAllocation) else key.name)
            self._parameters[key] = TlValue(self.code, name, dtype, None)
            if INTERPRETED:
                self._prologue.do(
                    (AS_INTEGER if isinstance(key, Var) else AS_POINTER).format(name, type_of(dtype)), name
                )
        return self._parameters[key]

    def slot(self, key: object, number: int = 0) -> str:
        table = f"{self.argument(DeviceAllocation.SHARED)}.to(tl.pointer_type(tl.int64))"
        return f"{self._ahead('table', 'table', table)} + {self.layout.slots[key] + number}"

    def outer_scalar(self, key: Var | ir.Register | Nest) -> TlValue:
        if isinstance(key, Var) and not (self._context.layout and key in self.layout.slots):
            return self.argument(key)
        return self._ahead(key, "depth" if isinstance(key, Nest) else key.name, f"tl.load({self.slot(key)})")

    def _address(self, buffer: ir.Buffer) -> TlValue:
        layout = self._context.layout
        if not layout or (buffer not in layout.owners and buffer not in self._rows):
            return self.argument(buffer)
        if buffer in layout.shared.offsets:
            offset = layout.table_bytes + layout.shared.offsets[buffer]
            start = f"{self.argument(DeviceAllocation.SHARED)} + {self._bytes(offset)}"
        elif buffer in self._rows or layout.owners[buffer] in self._parallel_owners:
            own = layout.private.size + self._rows[buffer] if buffer in self._rows else layout.private.offsets[buffer]
            mine = f"{self.argument(DeviceAllocation.OWN)} + {self.program} * {self._bytes(layout.worker_bytes)}"
            start = f"{mine} + {self._bytes(own)}"
        else:
            start = f"{self.argument(DeviceAllocation.HOSTED)} + {self._bytes(layout.private.offsets[buffer])}"
        dtype = stored_as(buffer.dtype)
        return self._ahead(buffer, buffer.name, f"({start}).to(tl.pointer_type({type_of(dtype)}))", dtype)

    def _bytes(self, size: Size) -> str:
        """Returns the text of an offset. The host passes a dynamic one in lines, so that Triton sees its alignment."""
        if isinstance(size, int):
            return str(size)
        lines = self.layout.lines.setdefault(size.expr // ALIGNMENT, Var("offset", 0))
        return f"{self.argument(lines)} * {ALIGNMENT}"

    def take_registers(self, block: ir.Block, are_own: bool = False) -> None:
        """Makes a variable for each register that `block` uses. Those from outside it are loaded from the table."""
        inner, scopes = variables_of(block), self._context.schedule.scopes
        for register in dict.fromkeys(x.register for x in ir.walk(block) if isinstance(x, ir.Get | ir.Set)):
            is_own = are_own or (register in scopes and scopes[register].var in inner)
            initial = self.code.constant(0) if is_own else self.outer_scalar(register)
            self._registers[register] = self.code.cell(initial, register.name)

    def publish(self, block: ir.Block) -> None:
        """Leaves in the table what later launches may want."""
        scalars = [(x.var, self.elements.values[x.var]) for x in block if isinstance(x, ir.ReadScalar | ir.Get)]
        registers = ((key, cell.get()) for key, cell in self._registers.items())
        if saved := [*scalars, *registers]:
            self.code.do("tl.debug_barrier()")
        for key, value in saved:
            self.code.do(f"tl.store({self.slot(key)}, {value})")

    def block(self, block: ir.Block) -> None:
        for node in block:
            self.node(node)

    def node(self, node: ir.Node, first: TlValue | int = 0, step: TlValue | int = 1) -> None:
        """Emits `node`. Of a group, a run or a copy, this program takes the blocks from `first` by `step`."""
        elements, code = self.elements, self.code
        match node:
            case Group():
                self._group(node, first, step)
            case ResidentRun() if node.residency.blocks == 1:
                self.run(node, code.constant(0))
            case ResidentRun():
                self.memory.barrier()
                with code.loop(first, node.residency.blocks, step, "block") as block:
                    self.run(node, block)
            case ir.Copy():
                self._copy(node, first, step)
            case ir.ReadScalar(ref=ref, index=index):
                access = Access(ref.dtype, ref, index, unproved(ref.bounds(index, writing=False)))
                elements.values[node.var] = elements.read(access).convert(INT64)
            case ir.Get():
                elements.values[node.var] = self._registers[node.register].get()
            case ir.Set():
                self._registers[node.register].set(elements.number(node.value))
            case ir.Check():
                self._check(node)
            case ir.If():
                self.memory.barrier()
                test = f"if {elements.is_true(node.condition)}"
                for header, arm in [(test, node.then), ("else", node.otherwise)][: 1 + bool(node.otherwise)]:
                    with code.suite(header):
                        self.block(arm)
                        self.memory.barrier()
            case _:
                assert isinstance(node, ir.Loop)
                self.loop(node, elements.number(node.trips))

    def _check(self, check: ir.Check) -> None:
        """Writes a device-side assertion, whose text is constant. Triton's interpreter has none, so it gets a call."""
        assert isinstance(check.condition, Expr)
        holds = self.elements.is_true(check.condition)
        if INTERPRETED:
            values = "".join(f", {self.elements.number(value)}" for value in check.values)
            self.code.do(f"check({holds}, {check.number}{values})")
        else:
            name, text = f"CHECK_{check.number}", str(error_of(check, ["?"] * len(check.values)))
            self._context.helpers[name] = f"{name} = tl.constexpr({text!a})\n"
            self.code.do(f"tl.device_assert({holds}, {name})")

    def loop(self, loop: ir.Loop, trips: TlValue, first: TlValue | int = 0, step: TlValue | int = 1) -> None:
        self.memory.barrier()
        if loop.until:
            counting = self.code.loop_until(trips, self._registers[loop.until], loop.var.name)
        else:
            counting = self.code.loop(first, trips, step, loop.var.name)
        with counting as self.elements.values[loop.var]:
            self.block(loop.body)
            self.memory.barrier()

    def run(self, run: ResidentRun, block: TlValue) -> None:
        context, outer = self._context, dict(self._registers)
        self.take_registers(run.residency.nodes, are_own=True)
        self._resident = ResidentWriter(self.elements, run.residency, context.schedule, context.gpu, block)
        self.block(run.residency.nodes)
        self._warps, self._resident, self._registers = max(self._warps, self._resident.warps), None, outer

    def _quote(self, node: ir.Node) -> None:
        if node.loc.line != self._line and (text := linecache.getline(node.loc.file, node.loc.line).strip()):
            self.code.do(f"# line {node.loc.line}: {ascii(text)[1:-1]}")
            self._line = node.loc.line

    def _group(self, group: Group, first: TlValue | int, step: TlValue | int) -> None:
        self._work.append(group)
        if self._resident:
            self._quote(group)
            for stage in group.stages:
                self._resident.stage(stage)
            return
        for stage in group.stages:
            self._quote(stage)
        tiling = self.layout.tilings[group]
        self._rows |= tiling.row_offsets[0]
        self._warps = max(self._warps, tiling.warps)
        GroupWriter(self.elements, tiling).write(first, step)

    def segments(self, segments: Segments, launch: int) -> None:
        self._work.append(segments.tiling.group)
        for stage in segments.results(launch):
            self._quote(stage)
        self._warps = segments.tiling.warps
        SegmentWriter(self.elements, segments).write_launch(launch, self.program, self.programs)

    def _copy(self, copy: ir.Copy, first: TlValue | int, step: TlValue | int) -> None:
        """Emits a copy. Overlapping buffers are copied by one program, from the end at which no byte is lost."""
        self._work.append(copy)
        size = self.elements.number(ex.minimum(copy.target.bytes, copy.source.bytes))
        target, source = (
            x.derive(f"{x}.to(tl.int64)", dtype=INT64) for x in map(self._address, (copy.target, copy.source))
        )
        count = size.ceil_div(COPY_BLOCK)
        self.memory.barrier()
        with self.code.loop(first, count, step, "block") as block, self.code.shaped(1, COPY_BLOCK):
            start = (target > source).where(count - 1 - block, block) * COPY_BLOCK
            offset = start + self.code.lanes(1, COPY_BLOCK).convert(INT64)
            data = self.memory.load(copy.source, [offset], UINT8, offset < size)
            self.memory.store(copy.target, [offset], data, offset < size)


def strides_of(program: ir.Program) -> set[Var]:
    return {var for buffer in program.parameters for stride in buffer.strides for var in stride.vars}


def _short_name(value: TlValue) -> str:
    """Returns a type as a signature spells it. Triton takes an int for a pointer, and notes its alignment."""
    name = type_of(value.dtype).removeprefix("tl.")
    return name.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")


def blocks_of_iteration(nest: Nest) -> int:
    """Returns the tasks in one iteration: the blocks of a resident run that is the whole body, and else 1."""
    body = nest.loops[-1].body
    return body[0].residency.blocks if len(body) == 1 and isinstance(body[0], ResidentRun) else 1


class NestWriter(KernelWriter):
    def write(self, nest: Nest, depth: TlValue | None) -> None:
        """Emits the nest. `depth` is how many levels are independent, or None if all are known to be."""
        self._levels, self._depth, self._blocks = nest.loops, depth, blocks_of_iteration(nest)
        self.take_registers([nest.loops[0]])
        inner = variables_of([nest.loops[0]])
        # A check at an outer level is due even if the levels inside it have no iterations.
        has_outer_check = any(isinstance(node, ir.Check) for loop in nest.loops[:-1] for node in loop.body)
        if depth is None and not has_outer_check and all(inner.isdisjoint(loop.trips.vars) for loop in nest.loops):
            self._rectangular()
        else:
            self._passed = self.code.cell(self.code.constant(0), "passed")
            self.node(nest.loops[0])

    def _rectangular(self) -> None:
        counts = [*(loop.trips for loop in self._levels), ex.as_expr(self._blocks)]
        with self.code.loop(self.program, self.elements.number(ex.product(counts)), self.programs, "task") as task:
            *indices, block = digits(task, [self.elements.number(count) for count in counts])
            self.elements.values.update(zip((loop.var for loop in self._levels), indices, strict=True))
            for loop in self._levels[:-1]:
                self.block([node for node in loop.body if not isinstance(node, ir.Loop)])
            self._iteration(block)
            if self._rows or DeviceAllocation.OWN in self._parameters:  # the next iteration uses the same scratch
                self.memory.barrier()

    def _iteration(self, block: TlValue) -> None:
        match self._levels[-1].body:
            case [ResidentRun() as run]:
                self.run(run, block)
            case body:
                self.block(body)

    def loop(self, loop: ir.Loop, trips: TlValue, first: TlValue | int = 0, step: TlValue | int = 1) -> None:
        """Emits a loop. A program runs all of an outer level, and every `programs`-th turn of the shared one."""
        code, depth, level = self.code, self._depth, self._levels.index(loop) + 1 if loop in self._levels else 0
        is_last, zero = loop is self._levels[-1], code.constant(0)
        if not level or (depth is None and not is_last):
            super().loop(loop, trips)
            return
        trips = trips * self._blocks if is_last else trips
        if depth and level == 1:  # if nothing is independent, the first program runs it all
            trips = (depth.eq(0) & self.program.ne(0)).where(zero, trips)
        first = (self.program + self.programs - self._passed.get() % self.programs) % self.programs
        step, passed = self.programs, trips
        if depth:
            first, step, passed = (
                depth.eq(level).where(x, code.constant(y)) for x, y in ((first, 0), (step, 1), (trips, 0))
            )
        self._passed.set(self._passed.get() + passed)
        if not is_last:
            super().loop(loop, trips, first, step)
            return
        with code.loop(first, trips, step, "task") as task:
            self.elements.values[loop.var], block = digits(task, [trips, code.constant(self._blocks)])
            self._iteration(block)
            self.memory.barrier()
