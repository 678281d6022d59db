"""Says why a schedule is slower than it might be: the causes that the passes noted, in the user's names and lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pypto.backends.cpu.codegen.costs import goes_by_lanes, located_terms
from pypto.backends.cpu.codegen.groups import is_sequential
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime.threads import GRAIN
from pypto.ir import names
from pypto.ir import nodes as ir
from pypto.ir.expr import product
from pypto.ir.location import NOWHERE, Location
from pypto.ir.traverse import loops_around
from pypto.passes.causes import Hazard, Intermediate, Need, Obstacle, Ordering
from pypto.schedule.nodes import Group, Nest, Schedule, Stage, Touch, work_of
from pypto.schedule.terms import Access, Indirect
from pypto.tools import sources, units
from pypto.tools.lines import SourceLine

_OUTER_LOOP = "put independent work, such as heads or blocks of rows, in a loop around it"

# What is said of each cause, and what would remove it.
_ORDERINGS = {
    Ordering.CARRIED: (
        "it carries {name} from one iteration to the next",
        "compute it from the loop's index, or read it from a table made beforehand",
    ),
    Ordering.STOPS: ("each iteration decides whether there is another", ""),
    Ordering.SAME_PART: (
        "its iterations write the same part of {name}: {accesses}",
        "give each iteration its own part to write",
    ),
    Ordering.LAYOUTS: (
        "it reaches {name} through layouts that cannot be compared: {accesses}",
        "use one shape for {name} throughout the loop, and pass no other argument that overlaps it",
    ),
    Ordering.PACKED: ("two elements of {name} share a byte: {accesses}", "keep it as UINT8, and write whole bytes"),
    Ordering.WRITTEN_TABLE: (
        "its offsets come from {name}, which it writes: {accesses}",
        "keep the offsets in a tensor that the loop does not write",
    ),
    Ordering.PRINT: ("it calls debug_print at {write}", "take that out"),
    Ordering.COPY: ("it copies a whole tensor at {write}", "copy it once, after the loop"),
    Ordering.EXCHANGE: ("it communicates with other ranks", ""),
    Ordering.FROM_DATA: ("offsets into {name} come from data: {accesses}", ""),
    Ordering.WIDER_THAN_STEP: (
        "an iteration spans more of {name} than the loop advances by, so the check may well fail: {accesses}",
        "keep each iteration within its own step of {name}, and read its neighbours from another tensor",
    ),
    Ordering.UNEVEN: ("offsets into {name} do not all advance by one constant step: {accesses}", ""),
}
# Registers that the user did not name: those that go with a carried tensor, and others.
_HELD: tuple[names.Role, ...] = ("valid", "identity", "choice", "padding")
_COUNTERS, _DEFERRED_COPY = ("iterations", "barriers"), "copy_is_due"


class Reason(NamedTuple):
    """One cause of slowness. `line` is that of the loop, of the value that is stored, or of the access."""

    kind: Literal["in order", "checked", "memory", "lanes"]
    line: SourceLine
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        if self.kind not in ("in order", "checked"):
            return self.text
        verdict = "runs in order" if self.kind == "in order" else "is parallel only if a check allows"
        return f"the loop at {self.line} {verdict}: {self.text}" + (self.remedy and f". Remedy: {self.remedy}")


def has_little_work(nest: Nest) -> bool:
    return work_of([nest.loops[0]]) < 2 * GRAIN


def is_inspected(nest: Nest) -> bool:
    return any(isinstance(node, Touch) for node in ir.walk([nest.inspector]))


def remedy_for(reasons: list[Reason]) -> str:
    return "; ".join(dict.fromkeys(reason.remedy for reason in reasons if reason.remedy))


class Reasons:
    def __init__(self, schedule: Schedule, processor: Processor) -> None:
        self._schedule, self._processor = schedule, processor
        self._loops = dict(loops_around(schedule.program.body))
        self._readers: dict[ir.Buffer, dict[Group, Stage]] = defaultdict(dict)
        for group in schedule.groups:
            for stage, access, _ in (each for each in group.accesses() if not each[2]):
                self._readers[access.buffer].setdefault(group, stage)
        self._of_loops: dict[ir.Loop, list[Reason]] = {}

    def around(self, work: ir.Node) -> list[Reason]:
        """Returns the reasons of `work`, and those of the loops that it is in."""
        own = self.of_group(work) if isinstance(work, Group) else []
        for reasons in filter(None, map(self.of_loop, self._loops[work])):
            own.append(reasons[0]._replace(text="; ".join(x.text for x in reasons), remedy=remedy_for(reasons)))
        return own

    def of_loop(self, loop: ir.Loop) -> list[Reason]:
        """Returns all that keeps `loop` in order, or makes the nest that it heads need a check."""
        if loop not in self._of_loops:
            self._of_loops[loop] = list(dict.fromkeys(self._of_loop(loop)))
        return self._of_loops[loop]

    def _of_loop(self, loop: ir.Loop) -> list[Reason]:
        nests, line = self._schedule.nests, _line(loop.loc)
        if (nest := nests.get(loop)) and is_inspected(nest) and not has_little_work(nest):
            suspects = (x for level in nest.loops for x in self._schedule.independence[level.var].suspects)
            return [Reason("checked", line, *_worded(hazard)) for hazard in suspects]
        hazards = _distinct(self._schedule.why_serial.get(loop, ()))
        # A loop around it is no help where there is one already, or where that would have to run in order too.
        is_futile = any(x in nests for x in self._loops[loop]) or any(x.cause is Ordering.EXCHANGE for x in hazards)
        fallback = "" if is_futile else _OUTER_LOOP
        return [Reason("in order", line, text, remedy or fallback) for text, remedy in map(_worded, hazards)]

    def of_group(self, group: Group) -> list[Reason]:
        stores = (x for x, access, is_write in group.accesses() if is_write and not access.buffer.is_external)
        stored = (self._of_store(group, stage) for stage in stores if self._readers[stage.target.buffer])
        return list(dict.fromkeys([*stored, *self._by_lanes(group)]))

    def _of_store(self, group: Group, stage: Stage) -> Reason:
        buffer = stage.target.buffer
        if held := self._schedule.temporaries.get(buffer):
            why = ", and ".join(filter(None, self._causes(group, buffer, held)))
            why = why or "a later pass along the row needs all of it"
        elif buffer.name.startswith(names.derived("tape")):
            why = "the backward pass reads each iteration's value again"
        else:
            why = "it is " + "written in parts, or " * buffer.addressed + "kept across a loop or branch"
        size = product(buffer.shape) * buffer.dtype.bytes
        shape = f"{buffer.dtype.label}[{', '.join(str(x.const) if x.is_const else '?' for x in buffer.shape)}]"
        amount = f"{shape}, {units.size(size.const)}" if size.is_const else shape
        return Reason("memory", _line(stage.loc), f"stores {self._name(buffer, stage.loc)} ({amount}): {why}")

    def _causes(self, writer: Group, buffer: ir.Buffer, held: Intermediate) -> list[str]:
        """Returns why a temporary is a stage, and what keeps its first reader elsewhere from joining `writer`."""
        need = held.need.value.format(cause=sources.place(held.cause))
        reader = next((group for group in self._readers[buffer] if group is not writer), None)
        if reader is None or held.need in (Need.OVERWRITTEN, Need.OVERLAPPING, Need.LAYOUT, Need.PADDED):
            return [need]
        located = located_terms(stage := self._readers[buffer][reader])
        place = sources.place(next((located[x] for x in stage.reads if x.buffer is buffer and x in located), stage.loc))
        if obstacle := reader.obstacles.get(buffer):
            apart = obstacle.value.format(reader=place, routine=_routine(reader), head=_routine(writer))
            return [apart] if (held.need, obstacle) == (Need.OPERAND, Obstacle.ROUTINE) else [need, apart]
        if entered := [loop for loop in self._loops[reader] if loop not in self._loops[writer]]:
            return [need, f"{place} uses it inside the loop at {sources.place(entered[0].loc)}"]
        return [need, f"a loop, a branch, a print or the reading of a scalar comes before its use at {place}"]

    def _name(self, buffer: ir.Buffer, write: Location) -> str:
        if held := self._schedule.temporaries.get(buffer):
            return f"the {sources.operation(held.tile)} at {sources.place(held.tile.loc)}"
        is_namesake = not buffer.is_external and any(x.name == buffer.name for x in self._schedule.program.parameters)
        return "a local " * (is_namesake and not names.is_derived(buffer.name)) + sources.tensor(buffer, write)

    def _by_lanes(self, group: Group) -> Iterator[Reason]:
        for stage in group.stages:
            for access, loc in located_terms(stage).items():
                if isinstance(access, Access) and goes_by_lanes(group, stage, access, self._processor):
                    is_write = access is stage.target
                    name = self._name(access.buffer, loc if is_write else NOWHERE)
                    what = f"{sources.place(loc)} {'scatters to' if is_write else 'gathers from'} {name}"
                    yield Reason("lanes", _line(loc), f"{what} lane by lane: {_why_apart(access, stage)}")
            if is_sequential(stage) and stage.column.limit > 1:
                why = "each needs the one before" if stage.kind == "scan" else "two may write the same place"
                yield Reason(
                    "lanes", _line(stage.loc), f"{sources.place(stage.loc)} takes one element at a time: {why}"
                )


def _line(loc: Location) -> SourceLine:
    return SourceLine(loc.file, loc.line)


def _routine(group: Group) -> str:
    return group.head.name if group.head else "loop nest"


def _why_apart(access: Access, stage: Stage) -> str:
    var = stage.column.var
    if any(isinstance(each, Indirect) and var in each.vars for each in access.address.vars):
        return "each element's index comes from data"
    if access.buffer.is_packed:
        return "two elements share a byte"
    step = access.address.slope(var)
    return f"neighbours in a row lie {abs(step):,} elements apart" if step else "its last axis is not dense here"


def _distinct(hazards: tuple[Hazard, ...]) -> list[Hazard]:
    """Returns `hazards` without the registers that only accompany another cause."""
    tensors = {x.state.name for x in hazards if isinstance(x.state, ir.Buffer)}
    implied = {*_COUNTERS, *(names.derived(held, name) for name in tensors for held in _HELD)}
    return [x for x in hazards if not isinstance(x.state, ir.Register) or x.state.name not in implied] or [*hazards]


def _worded(hazard: Hazard) -> tuple[str, str]:
    """Returns a hazard's cause in words, and its remedy if there is one."""
    state, (text, remedy) = hazard.state, _ORDERINGS[hazard.cause]
    name = sources.tensor(state, hazard.write) if state else ""
    if state and names.is_derived(state.name):
        remedy = ""  # which would be about code that the author did not write
    elif isinstance(state, ir.Register):
        if state.name == _DEFERRED_COPY:
            text, remedy = _ORDERINGS[Ordering.COPY]
    elif state and not state.is_external and hazard.cause is Ordering.SAME_PART:
        # A variable that is only ever replaced whole is shared only if its value is wanted later.
        remedy = "declare {name} inside the loop, if it is a temporary" * state.addressed
    words = {"name": name, "write": sources.place(hazard.write), "accesses": _accesses(hazard)}
    return text.format(**words), remedy.format(**words)


def _accesses(hazard: Hazard) -> str:
    write, other = sources.place(hazard.write), hazard.other and sources.place(hazard.other)
    verb = "writes" if hazard.other_writes else "reads"
    if hazard.other_buffer and hazard.other_buffer is not hazard.state:
        return f"{write} writes it, and {other} {verb} {sources.tensor(hazard.other_buffer)}, which overlaps it"
    if other == write:
        return f"{write} writes it twice" if hazard.other_writes else f"{write} reads and writes it"
    return f"{write} writes it, and {other} {verb} it" if other else f"{write} writes it"
