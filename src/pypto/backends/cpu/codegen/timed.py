"""A kernel compiled with a clock round each piece of work. It takes the log's address after its last tensor."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from pypto.backends.cpu.codegen import kernels
from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.codegen.statements import Inline
from pypto.backends.cpu.llvm.builder import Module
from pypto.backends.cpu.llvm.values import Pointer
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime import timers
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.aliasing import Sharing
from pypto.ir.dtype import INT64
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Pack, Schedule, Stage

Work = Group | Pack | ir.Copy


def _span(frame: Frame) -> Pointer:
    """Returns the memory of the open span. Spans do not nest, so all share it."""
    return frame.function.once("span", lambda: frame.function.stack(timers.SPAN_BYTES))


@dataclass(eq=False)
class Start(Inline):
    log: ir.Buffer
    site: int

    def write(self, frame: Frame) -> None:
        frame.function.call(frame.function.library("timers.start"), _span(frame), frame.pointer(self.log), self.site)


@dataclass(eq=False)
class Stop(Inline):
    operations: Expr
    traffic: Expr

    def write(self, frame: Frame) -> None:
        amounts = frame.scalar(self.operations), frame.scalar(self.traffic)
        frame.function.call(frame.function.library("timers.stop"), _span(frame), *amounts)


class TimedKernel:
    def __init__(self, schedule: Schedule, processor: Processor) -> None:
        self.schedule, self.processor = schedule, processor
        self.sites = [node for node in ir.walk(schedule.program.body) if isinstance(node, Work)]

    def generate(self) -> Module:
        program, log = self.schedule.program, ir.Buffer("log", INT64, (ONE,), is_external=True)
        numbers = {site: number for number, site in enumerate(self.sites)}

        def timed(node: ir.Node) -> ir.Block:
            return [Start(log, numbers[node]), node, Stop(*_amounts(node))] if isinstance(node, Work) else [node]

        # In place, because the schedule knows its loops by identity.
        for block in ir.all_blocks(program.body):
            block[:] = [each for node in block for each in timed(node)]
        pattern = (*program.pattern, Sharing(len(program.pattern), len(program.pattern)))
        self.schedule.program = dataclasses.replace(program, parameters=[*program.parameters, log], pattern=pattern)
        return kernels.generate(self.schedule, self.processor)


def _amounts(work: Work) -> tuple[Expr, Expr]:
    """The arithmetic operations of one execution, and the bytes that it reads and writes."""
    if isinstance(work, Group):
        return sum(map(_operations, work.stages), ZERO), _traffic(work)
    if isinstance(work, Pack):
        matmul = work.matmul
        element_bytes = work.source.term.dtype.bytes
        return ZERO, work.pays * matmul.depth * matmul.extents[-1] * 2 * element_bytes
    return ZERO, ex.minimum(*(ex.product(x.shape) * x.dtype.bits // 4 for x in (work.target, work.source)))


def _elements(stage: Stage, term: terms.Term) -> Expr:
    """How many values `term` takes. A broadcast does not multiply them."""
    return ex.product(extent for var, extent in stage.ranges.items() if var in term.vars)


def _operations(stage: Stage) -> Expr:
    """An element of any function counts as one, and a multiply-add as two."""
    total = _elements(stage, stage.value) if stage.combiner else ZERO
    for term in stage.terms:
        match term:
            case terms.Apply():
                total += _elements(stage, term)
            case terms.Fold():
                total += _elements(stage, term.source)
            case terms.MatmulResult():
                total += ex.product(term.extents) * term.depth * 2
    return total


def _traffic(group: Group) -> Expr:
    """Returns the bytes that a group moves. Memory counts once for reading and once for writing, cached or not."""
    operands = group.head.operands if group.head else ()
    spares = {x.padded.access for x in operands if isinstance(x, terms.RoutineInput) and x.padded}
    amounts = {
        (access.buffer, access.index, is_write): _elements(stage, access) * access.dtype.bytes
        for stage, access, is_write in group.accesses()
        if access not in spares
    }
    return sum(amounts.values(), ZERO)
