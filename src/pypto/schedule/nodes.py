"""A program as backends take it: its loops, branches and scalar nodes, with loop nests in place of tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var
from pypto.ir.extents import Size, largest, nominal
from pypto.ir.traverse import buffer_read, buffer_written, written_in
from pypto.passes.causes import Hazard, Intermediate, Obstacle
from pypto.passes.disjointness import are_disjoint
from pypto.passes.independence import Independence
from pypto.schedule import terms
from pypto.schedule.terms import Access, Term

ASSUMED_TRIPS = 1 << 16  # of a loop whose count is not known, when work is estimated


class Column(Var):
    """The variable of a stage that runs along a row. Its class tells it from those that count rows."""


class Axis(NamedTuple):
    """`for var in range(extent)`. Axes of equal extent in the same place are one, which is what lets stages fuse."""

    var: Var
    extent: Expr

    @property
    def limit(self) -> int:
        return min(self.extent.high, ir.MAX_EXTENT)


@dataclass(eq=False)
class Stage(ir.Node):
    """For each row, and each column in it, `target = value`.

    A `reduce` combines the row's values into one target, a `scan` stores their running combination, and a `sort`
    writes the positions of the greatest `count` of them, in stable order, from the target on.
    """

    rows: tuple[Axis, ...]
    column: Axis
    target: Access
    value: Term
    kind: Literal["map", "reduce", "scan", "sort"] = "map"
    combiner: ir.Combiner | None = None  # in a `map`, it combines the value with what the target holds
    count: Size = 0
    is_permutation: bool = False  # its indices come from data, and no two are equal

    @property
    def is_scatter(self) -> bool:
        return any(isinstance(var, terms.Indirect) for at in self.target.index for var in at.vars)

    @cached_property
    def terms(self) -> list[Term]:
        """Every term that the stage evaluates, those in its target's index too."""
        return [term for term in terms.subterms(self.value, self.target) if term is not self.target]

    @cached_property
    def reads(self) -> list[Access]:
        return [term for term in self.terms if isinstance(term, Access)]

    @cached_property
    def ranges(self) -> dict[Var, Expr]:
        """The variables that the stage runs over, with their extents."""
        found = dict((*self.rows, self.column))
        for term in self.terms:
            if isinstance(term, terms.Fold):
                found[term.var] = term.extent
            elif isinstance(term, terms.RoutineResult):
                for operand in term.operands:
                    found |= operand.ranges
        return found

    @cached_property
    def bound(self) -> frozenset[Var]:
        return frozenset(self.ranges).union(x.index for x in self.terms if isinstance(x, terms.TableLookup))

    @cached_property
    def columns_may_collide(self) -> bool:
        """Whether two columns of a row may write the same element, as in a scatter."""
        var, index = self.column.var, self.target.index
        return (
            self.kind == "map" and self.column.limit > 1 and not are_disjoint([(index, index)], var, frozenset([var]))
        )

    @cached_property
    def cost(self) -> int:
        """Roughly, the vector instructions for each vector of columns."""
        repeats = math.prod(nominal(term.extent) for term in self.terms if isinstance(term, terms.Fold))
        serial = {"map": 1, "reduce": 1, "scan": 12, "sort": 16 * min(nominal(self.count), 64)}[self.kind]
        return (1 + sum(term.cost for term in terms.subterms(self.value, into_routines=False))) * repeats * serial


Sweep = list[Stage]  # stages that share one pass along a row


@dataclass(eq=False)
class Pack(ir.Node):
    """Lays out the right operand of `matmul` in `buffer`, ahead of loops that do not change it, if that `pays`."""

    matmul: terms.MatmulResult
    buffer: ir.Buffer
    pays: Expr
    # If set, the pack is inside a nest: each worker packs for itself, in its first iteration of this level.
    once_in: ir.Loop | None = None
    # If set, the operand is frozen, and is packed at this offset by the first launch. The word before it says so.
    kept_at: int = 0
    kept_bytes: int = 0
    following: Pack | None = None  # of the next matmul with a frozen operand, which this one prefetches

    @property
    def source(self) -> terms.RoutineInput:
        operand = self.matmul.operands[1]
        assert isinstance(operand, terms.RoutineInput)
        return operand


@dataclass(eq=False)
class Group(ir.Node):
    """Stages over the same rows. All the sweeps of one row are done before the next row."""

    rows: tuple[Axis, ...]
    sweeps: list[Sweep] = field(default_factory=list)
    # Temporaries that nothing else uses: those that outlive their sweep need one row, and the others no memory.
    row_buffers: list[ir.Buffer] = field(default_factory=list)
    unstored: set[ir.Buffer] = field(default_factory=set)
    rows_are_independent: bool = True
    columns_are_independent: bool = True
    at_start: tuple[Var, ...] = ()  # the variables of row axes that were merged into the column; they stay 0
    pack: Pack | None = None  # of its matmul's right operand
    obstacles: dict[ir.Buffer, Obstacle] = field(default_factory=dict)  # to joining the groups that wrote what it reads

    @property
    def stages(self) -> Iterator[Stage]:
        return (stage for sweep in self.sweeps for stage in sweep)

    @property
    def head(self) -> terms.RoutineResult | None:
        """The matmul or transpose that heads the group, if any. The other stages are then its epilogue."""
        first = self.sweeps[0][0].value
        return first if isinstance(first, terms.RoutineResult) else None

    @property
    def row_cost(self) -> int:
        """Roughly, the operations on single elements that a whole row takes."""
        return sum(stage.cost * max(stage.column.limit, 8) for stage in self.stages)

    @property
    def work(self) -> int:
        head = self.head
        matmul = math.prod(map(largest, head.shape)) * head.max_depth if isinstance(head, terms.MatmulResult) else 0
        return matmul + self.row_cost * math.prod(axis.limit for axis in self.rows)

    def accesses(self) -> Iterator[tuple[Stage, Access, bool]]:
        """Yields each access to memory that outlives the group, and whether it writes."""
        own = {*self.row_buffers, *self.unstored}
        for stage in self.stages:
            yield from ((stage, x, x is stage.target) for x in (*stage.reads, stage.target) if x.buffer not in own)


@dataclass(eq=False)
class Opaque(ir.Node):
    """A run of nodes that a backend has taken over. `buffers` are those that still need memory."""

    nodes: ir.Block
    buffers: list[ir.Buffer]

    @cached_property
    def work(self) -> int:
        return work_of(self.nodes)


def work_of(block: ir.Block) -> int:
    """Roughly, the operations on single elements."""
    total = 0
    for node in block:
        if isinstance(node, ir.Loop):
            total += work_of(node.body) * min(node.trips.high, ASSUMED_TRIPS)
        else:
            inner = map(work_of, ir.blocks_of(node))
            total += node.work if isinstance(node, Group | Opaque) else max(inner, default=0)
    return total


@dataclass(eq=False)
class Touch(ir.Node):
    """In an inspector: the box, both ends included, that this iteration reads or writes."""

    memory: int
    is_write: bool
    shape: ir.Index
    low: ir.Index
    high: ir.Index


@dataclass(eq=False)
class Nest:
    """Loops, one inside the other, whose iterations may run in parallel as far down as they prove independent.

    The inspector is the scalar part of the same loops. It has a `Touch` for each access that is in doubt.
    """

    loops: list[ir.Loop]
    inspector: ir.Loop


@dataclass(eq=False)
class Schedule:
    program: ir.Program
    independence: dict[Var, Independence]  # by each loop's variable
    scopes: dict[ir.State, ir.Loop]  # for a private local or register, the loop whose iterations each have one
    temporaries: dict[ir.Buffer, Intermediate]
    nests: dict[ir.Loop, Nest] = field(default_factory=dict)
    why_serial: dict[ir.Loop, tuple[Hazard, ...]] = field(default_factory=dict)

    @property
    def aliases(self) -> ir.Aliases:
        return self.program.aliases

    @property
    def groups(self) -> list[Group]:
        return [node for node in ir.walk(self.program.body) if isinstance(node, Group)]


def buffers_of(node: ir.Node) -> list[ir.Buffer]:
    """The memory that a node of a schedule touches, other than a group's own rows."""
    if isinstance(node, Group):
        return [access.buffer for _, access, _ in node.accesses()] + ([node.pack.buffer] if node.pack else [])
    if isinstance(node, Opaque):
        return node.buffers
    if isinstance(node, Pack):
        return [node.buffer, node.source.direct.access.buffer]
    if isinstance(node, Stage):
        return [access.buffer for access in (*node.reads, node.target)]
    return [buffer for buffer in (buffer_read(node), buffer_written(node)) if buffer]


def stages_of(nodes: ir.Block) -> list[Stage]:
    return [stage for node in ir.walk(nodes) if isinstance(node, Group) for stage in node.stages]


def memory_written(block: ir.Block, aliases: ir.Aliases) -> set[ir.Buffer]:
    """Returns the alias groups that a part of a schedule writes."""
    return set(map(aliases.group, {stage.target.buffer for stage in stages_of(block)} | written_in(block)))
