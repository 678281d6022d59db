"""Collapses independent loops into parallel nests, each with an *inspector* for the memory that is still in doubt.

The inspector is the scalar part of the same loops. It runs first, and lists the box that each access will touch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.location import NOWHERE, Location
from pypto.ir.traverse import variables_of, with_blocks
from pypto.passes.causes import Hazard, Ordering
from pypto.passes.dead_code import slice_of
from pypto.passes.independence import Footprint, reach
from pypto.schedule.nodes import Column, Group, Nest, Schedule, Touch, stages_of
from pypto.schedule.target import Target
from pypto.schedule.terms import Access, Indirect


def form_nests(schedule: Schedule, _: Target) -> None:
    def visit(block: ir.Block) -> None:
        for node in block:
            if isinstance(node, ir.Loop):
                nest = schedule.independence[node.var].dependence or NestBuilder(schedule, node).nest()
                if isinstance(nest, tuple):
                    schedule.why_serial[node] = nest
                else:
                    schedule.nests[node], node = nest, nest.loops[-1]
            for inner in ir.blocks_of(node):
                visit(inner)

    visit(schedule.program.body)


def _footprints(node: ir.Node) -> Iterator[Footprint]:
    if isinstance(node, Group):
        for stage, access, is_write in node.accesses():
            used = {var: extent for var, extent in stage.ranges.items() if any(var in at.vars for at in access.index)}
            yield Footprint(access.ref, access.index, used, is_write)
    elif isinstance(node, ir.ReadScalar):
        yield Footprint(node.ref, node.index, {}, False)


class NestBuilder:
    def __init__(self, schedule: Schedule, root: ir.Loop) -> None:
        self._schedule, self._root, self._memory = schedule, root, schedule.aliases.group
        self._footprints = {node: list(_footprints(node)) for node in ir.walk([root])}
        # A group's own rows count too: they have no footprint, and hold nothing when the inspector runs.
        self._stages = stages_of([root])
        self._written = {self._memory(stage.target.buffer) for stage in self._stages}
        self._written |= {node.buffer for node in self._footprints if isinstance(node, ir.Allocate)}

    def nest(self) -> Nest | tuple[Hazard]:
        """Returns a nest of as many levels as are independent, or the hazard that keeps the first in order."""
        nest = self._inspected([self._root])
        if table := self._written_table(ir.walk([nest.inspector])):
            read = None if table.loc is NOWHERE else table.loc
            return (Hazard(Ordering.WRITTEN_TABLE, table.ref.buffer, self._writer(table.ref.buffer), read),)
        while (inner := _only_loop(nest.loops[-1].body)) and not self._schedule.independence[inner.var].dependence:
            deeper = self._inspected([*nest.loops, inner])
            # Every thread runs the outer levels for itself, so their tables must not change either.
            if self._written_table([*nest.loops[-1].body, *ir.walk([deeper.inspector])]):
                break
            nest = deeper
        return nest

    def _written_table(self, nodes: Iterable[ir.Node]) -> ir.ReadScalar | None:
        reads = (node for node in nodes if isinstance(node, ir.ReadScalar))
        return next((read for read in reads if self._memory(read.ref.buffer) in self._written), None)

    def _writer(self, buffer: ir.Buffer) -> Location:
        writes = (x.loc for x in self._stages if self._memory(x.target.buffer) is self._memory(buffer))
        return next(writes, self._root.loc)

    def _inspected(self, loops: list[ir.Loop]) -> Nest:
        doubts = frozenset().union(*(self._schedule.independence[loop.var].doubts for loop in loops))
        numbers: dict[ir.Buffer, int] = {}
        touches: dict[ir.Node, ir.Block] = defaultdict(list)
        for node, footprints in self._footprints.items():
            for each in footprints:
                memory = self._memory(each.ref.buffer)
                if memory in doubts and self._schedule.scopes.get(each.ref.buffer) not in self._footprints:
                    touches[node] += _touches(numbers.setdefault(memory, len(numbers)), each)
        listed = [x for block in touches.values() for x in ir.walk(block) if isinstance(x, Touch)]
        moving = frozenset(variables_of([self._root, *(x for block in touches.values() for x in block)]))
        for number in numbers.values():
            _order_axes([touch for touch in listed if touch.memory == number], moving)

        def scalar_part(block: ir.Block) -> ir.Block:
            kept = [[] if isinstance(x, Group | ir.Allocate) else [with_blocks(x, scalar_part)] for x in block]
            return [each for node, own in zip(block, kept, strict=True) for each in (*touches.get(node, ()), *own)]

        def is_root(node: ir.Node) -> bool:
            return isinstance(node, Touch) or (isinstance(node, ir.Loop) and node.var is loops[-1].var)

        (inspector,) = slice_of(scalar_part([self._root]), is_root)
        assert isinstance(inspector, ir.Loop)
        return Nest(loops, inspector)


def _order_axes(touches: list[Touch], moving: frozenset[Var]) -> None:
    """Permutes the axes of boxes: those along which they move come first, and of those the narrowest.

    The inspector sorts boxes by their first axes and sweeps over them, which is quick only if those tell them apart.
    """

    def rank(axis: int) -> tuple[bool, int]:
        stays = all(moving.isdisjoint(touch.low[axis].vars) for touch in touches)
        return stays, max((touch.high[axis] - touch.low[axis]).high for touch in touches)

    if len({touch.shape for touch in touches}) == 1:  # else only the first axis may lead, whose extent does not matter
        order = sorted(range(len(touches[0].shape)), key=rank)
        for x in touches:
            x.shape, x.low, x.high = (tuple(index[axis] for axis in order) for index in (x.shape, x.low, x.high))


def _only_loop(body: ir.Block) -> ir.Loop | None:
    work = [node for node in body if not isinstance(node, ir.ScalarNode)]
    return work[0] if len(work) == 1 and isinstance(work[0], ir.Loop) else None


def _touches(memory: int, footprint: Footprint) -> ir.Block:
    """Returns the inspector's nodes for one access. Rows that a table of indices selects get a box each."""
    ref, index, ranges, is_write, *_ = footprint
    picked = sorted({var for at in index for var in at.vars if isinstance(var, Indirect)}, key=lambda var: var.age)
    tables = [var.term for var in picked if isinstance(var.term, Access)]
    steps = {var: extent for var, extent in ranges.items() if any(var in each.vars for each in picked)}
    nested = any(isinstance(var, Indirect) for table in tables for var in table.vars)
    if len(tables) < len(picked) or nested or any(isinstance(var, Column) for var in steps):
        return [Touch(memory, is_write, reach(ref), *footprint.box())]
    block: ir.Block = []
    values: dict[Var, Expr] = {}
    for var, table in zip(picked, tables, strict=True):
        block.append(read := ir.ReadScalar(Var("picked", var.low, var.high), table.ref, table.index))
        values[var] = ex.select(ex.minimum(1, *map(ex.is_nonneg, table.mask)), read.var.expr, ZERO)
    rest = {var: extent for var, extent in ranges.items() if var not in steps}
    row = Footprint(ref, tuple(at.substitute(values) for at in index), rest, is_write)
    block.append(Touch(memory, is_write, reach(ref), *row.box()))
    for step, extent in steps.items():
        block = [ir.Loop(step, extent, block)]
    return block
