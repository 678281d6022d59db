"""Runs the scalar part of a nest ahead of it: to estimate its work, and to see how far down it is independent."""

from __future__ import annotations

from pypto.backends.cpu.codegen import host
from pypto.backends.cpu.codegen.estimates import PLENTY, Tally
from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.codegen.groups import Outlined
from pypto.backends.cpu.codegen.statements import Statements
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.runtime import boxes
from pypto.ir import nodes as ir
from pypto.ir.traverse import variables_of
from pypto.schedule.nodes import Nest, Touch


def outline_estimator(module: Module, steps: ir.Block) -> Outlined:
    """Emits `estimate(record, status)`, which returns the sum of the tallies."""
    f = NativeFunction(module, returns="i64")
    frame = Frame(f, variables_of(steps), f.pointer())
    estimator = Estimator(frame, steps, f.pointer())
    estimator.block(steps)
    f.leave(estimator.total.get())
    return Outlined(module.add(f), frame)


class Estimator(Statements):
    def __init__(self, frame: Frame, steps: ir.Block, status: Pointer) -> None:
        super().__init__(frame, steps)
        self._poller, self.total = host.Poller(self.f, status), self.f.cell(0)

    def loop(self, loop: ir.Loop, trips: Value) -> None:
        with self.f.loop(0, trips, only_while=self._may_go_on) as self.frame.values[loop.var]:
            self.block(loop.body)

    def _may_go_on(self) -> Value:
        return self._poller.may_go_on(0) & (self.total.get() < PLENTY)

    def node(self, node: ir.Node) -> None:
        if isinstance(node, Tally):
            self.total.set(self.total.get() + self.frame.scalar(node.work))
        else:
            super().node(node)


def outline_inspector(module: Module, nest: Nest) -> Outlined:
    """`inspect(record, status, work, result)` stores how many levels are independent, and the iterations of the last.

    If it is interrupted, they mean nothing, and the status keeps the nest from starting.
    """
    f = NativeFunction(module)
    frame = Frame(f, variables_of([nest.inspector]), f.pointer())
    Inspector(frame, nest, f.pointer(), f.integer()).write(f.pointer())
    return Outlined(module.add(f), frame)


class Inspector(Statements):
    def __init__(self, frame: Frame, nest: Nest, status: Pointer, work: Value) -> None:
        super().__init__(frame, [nest.inspector])
        self._poller = host.Poller(self.f, status)
        self._nest, self._levels = nest, [loop.var for loop in nest.loops]
        self._counts = [self.f.cell(0) for _ in nest.loops]
        self._rank = max((len(x.shape) for x in ir.walk([nest.inspector]) if isinstance(x, Touch)), default=0)
        self._log = boxes.Log(self.f, len(self._levels), self._rank, work) if self._rank else None

    def write(self, result: Pointer) -> None:
        self.node(self._nest.inspector)
        depth = self._log.independent_levels() if self._log else self.f.i64(len(self._levels))
        count = self.f.i64(0)
        for level, cell in enumerate(self._counts):
            count = depth.eq(level + 1).where(cell.get(), count)
        self.f.store_all(result, [depth, count])

    def loop(self, loop: ir.Loop, trips: Value) -> None:
        if loop.var in self._levels:
            count = self._counts[self._levels.index(loop.var)]
            count.set(count.get() + trips.max(0))
        if loop.body:
            with self.counting(loop, trips, self._may_go_on) as self.frame.values[loop.var]:
                self.block(loop.body)

    def _may_go_on(self) -> Value:
        is_wanted = self._poller.may_go_on(0)
        return is_wanted & self._log.affords_step() if self._log else is_wanted

    def node(self, node: ir.Node) -> None:
        if not isinstance(node, Touch):
            super().node(node)
            return
        assert self._log is not None
        shape, low, high = ([self.frame.scalar(x) for x in exprs] for exprs in (node.shape, node.low, node.high))
        iteration = [self.frame.values[var] for var in self._levels]
        self._log.add(node.memory, node.is_write, iteration, shape, low, high)
