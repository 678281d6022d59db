"""A schedule as text, in the manner of the IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from pypto.ir import nodes as ir
from pypto.ir.expr import Var
from pypto.ir.printer import Printer
from pypto.schedule import terms
from pypto.schedule.nodes import Axis, Group, Opaque, Pack, Schedule, Stage


def print_schedule(schedule: Schedule) -> str:
    return SchedulePrinter(schedule).program(schedule.program)


class SchedulePrinter(Printer):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self._schedule = schedule

    def variable(self, var: Var) -> str:
        return self.show(var.term) if isinstance(var, terms.Indirect) else super().variable(var)

    def show(self, value: object) -> str:
        match value:
            case Axis():
                return f"{self.show(value.var)} < {self.show(value.extent)}"
            case terms.Term():
                return self.shared(value, lambda: self._term(value))
        return super().show(value)

    def _term(self, value: terms.Term) -> str:
        match value:
            case terms.Access():
                mask = f" if {self.show(value.mask)} >= 0" if value.mask else ""
                return f"{self.show(value.ref)}{self.show(value.index)}{mask}"
            case terms.RoutineResult():
                return f"{value.name}{self.show(tuple(x.term for x in value.operands))}"
            case terms.Apply():
                return f"{value.opcode}({', '.join(map(self.show, value.operands))})"
        parts = (getattr(value, each.name) for each in dataclasses.fields(value) if each.name != "loc")
        return f"{type(value).__name__.lower()}({', '.join(map(self.show, parts))})"

    def node(self, node: ir.Node, indent: str) -> Iterator[str]:
        self._parts = {}
        if isinstance(node, Group):
            yield f"{indent}group over {self.show(node.rows)}:"
            for kind, buffers in (("one row of", node.row_buffers), ("no memory for", node.unstored)):
                own = tuple(x.target.buffer for x in node.stages if x.target.buffer in buffers)
                yield from [f"{indent}  {kind} {self.show(own)}"] if own else ()
            for sweep in node.sweeps:
                yield f"{indent}  sweep over {self.show(sweep[0].column)}:"
                yield from (f"{indent}    {self._assignment(stage)}" for stage in sweep)
        elif isinstance(node, Stage):
            yield f"{indent}stage over {self.show((*node.rows, node.column))}: {self._assignment(node)}"
        elif isinstance(node, Opaque):
            yield f"{indent}{type(node).__name__.lower()}, with memory only for {self.show(tuple(node.buffers))}:"
            yield from (line for inner in node.nodes for line in self.node(inner, f"{indent}  "))
        elif isinstance(node, Pack):
            operand = node.source.direct.access
            yield f"{indent}{self.show(node.buffer)} = pack {self.show(operand.ref)}, if {self.show(node.pays)}"
        else:
            if isinstance(node, ir.Loop) and (nest := self._schedule.nests.get(node)):
                yield f"{indent}parallel over {self.show(tuple(loop.var for loop in nest.loops))}, inspected by:"
                yield from super().node(nest.inspector, f"{indent}  ")
            yield from super().node(node, indent)

    def _assignment(self, stage: Stage) -> str:
        how = " ".join(word for word in (stage.kind, stage.combiner) if word and word != "map")
        return f"{self.show(stage.target)} {how}= {self.show(stage.value)}"
