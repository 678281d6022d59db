"""Divides a schedule into launches. There is no barrier across a grid, so each dependence between programs ends one.

A large group gets a grid, and so does a parallel nest. Whatever is small, or must run in order, goes to a single
program. The host runs a loop or a branch only where what is inside needs a grid of its own, or an allocation.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from pypto.backends.triton.inspectors import Inspection
from pypto.backends.triton.kernels import COPY_BLOCK, DeviceScratch, KernelWriter, NestWriter, TritonKernel
from pypto.error import PyptoRtError
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.exchanges import exchanges_in
from pypto.ir.printer import identifier
from pypto.ir.signature import Signature
from pypto.passes.schedule import Group, Nest, Schedule, work_of

WIDE = 1 << 18  # operations on single elements that are worth a grid
HEAVY = 1 << 26  # those that are worth a launch in every iteration of a loop
FEW_ITERATIONS = 8  # cannot fill a GPU, so the grid goes to their operations instead
MAX_NEST_PROGRAMS = 4096  # each of which runs the outer levels for itself


@dataclass(eq=False)
class GridLaunch(ir.Node):
    kernel: TritonKernel


class Plan:
    """`steps` has launches, and the loops, branches and allocations that the host carries out."""

    def __init__(self, schedule: Schedule) -> None:
        if exchanges := exchanges_in(schedule.program.body):
            message = f"pypto.distributed runs on CPUs, and not on the Triton backend\n{exchanges[0].loc.render()}"
            raise PyptoRtError(NotImplementedError(message))
        self.layout, self._schedule = DeviceScratch(schedule), schedule
        self._sizes = set(Signature(schedule.program).variables)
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

    def _needs_host(self, node: ir.Node, least: int | None = None) -> bool:
        least = least or WIDE
        if isinstance(node, Group):
            return node.work >= least and self.layout.tilings[node].most_blocks > 1
        if isinstance(node, ir.Copy):
            return self._schedule.aliases.group(node.target) is not self._schedule.aliases.group(node.source)
        if node in self._schedule.nests and work_of([node]) >= least:
            return True
        least = HEAVY if isinstance(node, ir.Loop) else least
        inside = (each for block in ir.blocks_of(node) for each in block)
        return isinstance(node, ir.Allocate) or any(self._needs_host(each, least) for each in inside)

    def _narrow(self, block: ir.Block) -> GridLaunch:
        writer = KernelWriter(self.layout, self._name("serial"))
        writer.take_registers(block)
        writer.block(block)
        writer.publish(block)
        return self._launch(writer.finish(most_programs=1))

    def _wide(self, node: ir.Node) -> ir.Block:
        if isinstance(node, Group | ir.Copy):
            writer = KernelWriter(self.layout, self._name("grid"))
            writer.node(node, writer.program, writer.programs)
            blocks = self.layout.tilings[node].most_blocks if isinstance(node, Group) else COPY_BLOCK
            return [self._launch(writer.finish(most_programs=blocks))]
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

    def _on_host(self, loop: ir.Loop) -> ir.Loop:
        return ir.Loop(loop.var, loop.trips, self._steps(loop.body), until=loop.until)

    def _is_few(self, nest: Nest) -> ex.Expr:
        """Whether the host, from the arguments' sizes alone, finds too few iterations of heavy work."""
        is_heavy = any(self._needs_host(node, HEAVY) for node in nest.loops[-1].body)
        if not is_heavy or not all(loop.trips.vars <= self._sizes for loop in nest.loops):
            return ex.ZERO
        count = ex.product(ex.minimum(loop.trips, FEW_ITERATIONS + 1) for loop in nest.loops)
        return ex.at_most(count, ex.as_expr(FEW_ITERATIONS))

    def _parallel(self, nest: Nest) -> ir.Block:
        inspection, steps = Inspection(self.layout, nest), ir.Block()
        if inspection.rank:
            steps = [ir.Allocate(inspection.log), self._launch(inspection.listing(self._name("list_boxes")))]
            steps.append(self._launch(inspection.comparing(self._name("compare_boxes"))))
        owners = {node for node in ir.walk([nest.loops[0]]) if isinstance(node, ir.Loop)}
        writer = NestWriter(self.layout, self._name("parallel"), owners)
        writer.write(nest, writer.outer_scalar(nest) if inspection.rank else writer.code.constant(len(nest.loops)))
        iterations = min(math.prod(loop.trips.high for loop in nest.loops), MAX_NEST_PROGRAMS)
        return [*steps, self._launch(writer.finish(most_programs=iterations))]
