"""Divides a schedule into launches. There is no barrier across a grid, so each dependence between programs ends one.

A large group gets a grid, and so does a parallel nest. Whatever is small, or must run in order, goes to a single
program. The host runs a loop or a branch only where what is inside needs a grid of its own, or an allocation.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from pypto.backends.triton.device import Gpu
from pypto.backends.triton.inspectors import Inspection
from pypto.backends.triton.kernels import (
    COPY_BLOCK,
    KernelWriter,
    LaunchContext,
    NestWriter,
    TritonKernel,
    blocks_of_iteration,
)
from pypto.backends.triton.memory import DeviceScratch
from pypto.backends.triton.runs import ResidentRun, Runs
from pypto.backends.triton.scheduling import TARGET
from pypto.backends.triton.segments import Segments
from pypto.error import PyptoRtError
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import UINT8
from pypto.ir.exchanges import exchanges_in
from pypto.ir.printer import identifier
from pypto.ir.signature import Signature
from pypto.schedule.nodes import Group, Nest, Schedule, memory_written, work_of
from pypto.schedule.target import Target

WIDE = 1 << 18  # operations on single elements that are worth a grid
HEAVY = 1 << 26  # those that are worth a launch in every iteration of a loop
FEW_ITERATIONS = 8  # cannot fill a GPU, so the grid goes to their operations instead
FULL_GRID = 64  # blocks, from which one heavy operation is better off with the GPU to itself
MAX_BLIND_GRID = 1 << 12  # where the number of blocks depends on data, since most programs may find nothing to do
MAX_NEST_PROGRAMS = 1024  # where their number depends on data, since each runs the outer levels for itself


@dataclass(eq=False)
class GridLaunch(ir.Node):
    kernel: TritonKernel


@dataclass(eq=False)
class HostPrint(ir.Node):
    node: ir.Print
    copy: ir.Buffer | None  # of the memory that it shows


def target_for(gpu: Gpu) -> Target:
    """Returns `TARGET` with a last pass that depends on the device, and tries out the code for each run."""

    def form_resident_runs(schedule: Schedule, _: Target) -> None:
        context = LaunchContext(schedule, gpu, _written(schedule), {})
        Runs(schedule, gpu, lambda run: KernelWriter(context, "").node(run)).replace(schedule.program.body)

    return replace(TARGET, after_lowering=(*TARGET.after_lowering, form_resident_runs))


def _written(schedule: Schedule) -> set[ir.Buffer]:
    body = schedule.program.body
    nodes = [*body, *(x for run in ir.walk(body) if isinstance(run, ResidentRun) for x in run.nodes)]
    return memory_written(nodes, schedule.aliases)


class Plan:
    """A program's `steps`: launches, and the loops, branches and allocations that the host carries out."""

    def __init__(self, schedule: Schedule, gpu: Gpu) -> None:
        if exchanges := exchanges_in(schedule.program.body):
            message = f"pypto.distributed runs on CPUs, and not on the Triton backend\n{exchanges[0].loc.render()}"
            raise PyptoRtError(NotImplementedError(message))
        self._schedule = schedule
        self.layout, self.helpers = DeviceScratch(schedule, gpu), dict[str, str]()
        self._context = LaunchContext(schedule, gpu, _written(schedule), self.helpers, self.layout)
        self._sizes = set(Signature(schedule.program).variables)  # which the host knows, as it does its loops' counts
        self._segments = {x: y for x, tiling in self.layout.tilings.items() if (y := Segments.of(tiling, schedule))}
        self.kernels: list[TritonKernel] = []
        self.steps = self._steps(schedule.program.body)

    def _name(self, kind: str) -> str:
        return f"{kind}{len(self.kernels)}_{identifier(self._schedule.program.name)}"

    def _launch(self, kernel: TritonKernel) -> GridLaunch:
        self.kernels.append(kernel)
        return GridLaunch(kernel)

    def _steps(self, block: ir.Block) -> ir.Block:
        steps: ir.Block = []
        for is_wide, stretch in itertools.groupby(block, self._needs_host):
            nodes = list(stretch)
            steps += [step for node in nodes for step in self._wide(node)] if is_wide else [self._narrow(nodes)]
        return steps

    def _blocks(self, node: Group | ResidentRun | ir.Copy) -> ex.Expr:
        if isinstance(node, ir.Copy):
            return self._bound(node.target.bytes // COPY_BLOCK + 1)
        return (
            self._bound(self.layout.tilings[node].blocks) if isinstance(node, Group) else ex.ONE * node.residency.blocks
        )

    def _bound(self, count: ex.Expr) -> ex.Expr:
        """Returns `count`, or a bound if the host cannot know it without asking the device."""
        return count if count.vars <= self._sizes else ex.as_expr(min(count.high, MAX_BLIND_GRID))

    def _needs_host(self, node: ir.Node, least: int | None = None) -> bool:
        least = least or WIDE
        if isinstance(node, Group | ResidentRun):
            return node.work >= least and (self._blocks(node).high > 1 or node in self._segments)
        if isinstance(node, ir.Copy):
            return self._schedule.aliases.group(node.target) is not self._schedule.aliases.group(node.source)
        if node in self._schedule.nests and work_of([node]) >= least:
            return True
        least = HEAVY if isinstance(node, ir.Loop) else least
        inside = (each for block in ir.blocks_of(node) for each in block)
        return isinstance(node, ir.Allocate | ir.Print) or any(self._needs_host(each, least) for each in inside)

    def _narrow(self, block: ir.Block) -> GridLaunch:
        writer = KernelWriter(self._context, self._name("serial"))
        writer.take_registers(block)
        writer.block(block)
        writer.publish(block)
        return self._launch(writer.finish(ex.ONE))

    def _wide(self, node: ir.Node) -> ir.Block:
        if isinstance(node, Group | ResidentRun | ir.Copy):
            return self._long_rows(self._segments[node]) if node in self._segments else [self._grid(node)]
        if isinstance(node, ir.Print) and node.ref:  # the host can fetch only what it has allocated
            copy = ir.Buffer("printed", UINT8, (node.ref.buffer.bytes,))
            return [ir.Allocate(copy), *self._wide(ir.Copy(copy, node.ref.buffer, loc=node.loc)), HostPrint(node, copy)]
        if isinstance(node, ir.Print):
            return [HostPrint(node, None)]
        if isinstance(node, ir.If):
            return [ir.If(node.condition, self._steps(node.then), self._steps(node.otherwise))]
        if not isinstance(node, ir.Loop):
            return [node]
        nest = self._schedule.nests.get(node)
        if nest is None or any(isinstance(each, ir.Allocate) for each in ir.walk(node.body)):
            return [self._on_host(node)]
        is_few = self._is_few(nest)
        if is_few.is_const:
            return [self._on_host(node)] if is_few.const else self._parallel(nest)
        return [ir.If(is_few, [self._on_host(node)], self._parallel(nest))]

    def _grid(self, node: Group | ResidentRun | ir.Copy) -> GridLaunch:
        writer = KernelWriter(self._context, self._name("grid"))
        writer.node(node, writer.program, writer.programs)
        return self._launch(writer.finish(self._blocks(node)))

    def _long_rows(self, segments: Segments) -> ir.Block:
        """Returns launches that cut the rows if the host finds them few and long, and else give each a program."""
        row_blocks, steps = self._bound(segments.row_blocks), self._bound(segments.steps)
        pays, cut = segments.pays(row_blocks, steps), ir.Block([ir.Allocate(segments.partials)])
        for launch in range(segments.launches if pays.high else 0):
            writer = KernelWriter(self._context, self._name("segments"))
            writer.segments(segments, launch)
            programs = self._bound(segments.row_blocks * segments.count(launch))
            cut.append(self._launch(writer.finish(ex.minimum(programs, MAX_NEST_PROGRAMS))))
        if pays.is_const:
            return cut if pays.const else [self._grid(segments.tiling.group)]
        return [ir.If(pays, cut, [self._grid(segments.tiling.group)])]

    def _on_host(self, loop: ir.Loop) -> ir.Loop:
        outer, self._sizes = self._sizes, self._sizes | {loop.var}
        body, self._sizes = self._steps(loop.body), outer
        return ir.Loop(loop.var, loop.trips, body, until=loop.until)

    def _is_few(self, nest: Nest) -> ex.Expr:
        """Whether the host, from the arguments' sizes alone, finds too few iterations of heavy work."""
        body = nest.loops[-1].body
        is_heavy = any(self._needs_host(node, HEAVY) for node in body) and blocks_of_iteration(nest) == 1
        if not is_heavy or not all(loop.trips.vars <= self._sizes for loop in nest.loops):
            return ex.ZERO
        static = (x for x in body if isinstance(x, Group) and x.work < ir.MAX_EXTENT)
        if any(x.work >= HEAVY and self._blocks(x).high >= FULL_GRID for x in static):
            return ex.ONE
        count = ex.product(ex.minimum(loop.trips, FEW_ITERATIONS + 1) for loop in nest.loops)
        return ex.at_most(count, ex.as_expr(FEW_ITERATIONS))

    def _parallel(self, nest: Nest) -> ir.Block:
        inspection, steps = Inspection(self._context, nest, self._sizes), ir.Block()
        if inspection.rank:
            steps = [ir.Allocate(inspection.log), self._launch(inspection.listing(self._name("list_boxes")))]
            steps.append(self._launch(inspection.comparing(self._name("compare_boxes"))))
        owners = {node for node in ir.walk([nest.loops[0]]) if isinstance(node, ir.Loop)}
        writer = NestWriter(self._context, self._name("parallel"), owners)
        writer.write(nest, writer.outer_scalar(nest) if inspection.rank else None)
        tasks = ex.product(ex.minimum(loop.trips, 1 << 20) for loop in nest.loops) * blocks_of_iteration(nest)
        programs = tasks if tasks.vars <= self._sizes else ex.as_expr(min(tasks.high, MAX_NEST_PROGRAMS))
        return [*steps, self._launch(writer.finish(programs))]
