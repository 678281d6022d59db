"""Finds the loops whose iterations can run in parallel, whether or not the program says so.

Iterations are independent when none writes a box of memory that another touches. That is proved here where the
boxes advance by a constant. Where offsets come from data, an inspector compares the boxes at run time.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.exchanges import Exchange
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.traverse import defined_variable, with_blocks
from pypto.passes import terms
from pypto.passes.dead_code import slice_of
from pypto.passes.overlap import layout
from pypto.passes.schedule import Group, Nest, Schedule, Stage, Touch
from pypto.passes.terms import Access, Picked


class Footprint(NamedTuple):
    node: ir.Node
    access: Access
    is_write: bool
    ranges: dict[Var, Expr]

    def box(self) -> tuple[ir.Index, ir.Index]:
        """An index that cannot be followed covers its whole axis."""
        ref, ends = self.access.ref, []
        for at, extent in zip(self.access.index, _reach(ref), strict=True):
            is_data = any(isinstance(var, Picked) for var in at.vars)
            ends.append((None if is_data else terms.extremes(at, self.ranges)) or (ZERO, extent - 1))
        return tuple(low for low, _ in ends), tuple(high for _, high in ends)


def _reach(ref: ir.Ref) -> ir.Index:
    """The extents, with as many rows as can be read."""
    if ref.capacity == ex.product(ref.shape):
        return ref.shape
    return ref.capacity // ex.product(ref.shape[1:]) + 1, *ref.shape[1:]


def _footprints(node: ir.Node) -> Iterator[Footprint]:
    if isinstance(node, Group):
        for stage, access, is_write in node.accesses():
            yield Footprint(node, access, is_write, _ranges(stage, access))
    elif isinstance(node, ir.ReadScalar):
        yield Footprint(node, Access(node.ref.dtype, node.ref, node.index, ()), False, {})


def _ranges(stage: Stage, access: Access) -> dict[Var, Expr]:
    return {var: extent for var, extent in stage.ranges.items() if any(var in at.vars for at in access.index)}


class Dependent(Exception):
    """Why a loop must run in order."""


def find_parallel_loops(schedule: Schedule) -> None:
    def visit(block: ir.Block) -> None:
        for node in block:
            if isinstance(node, ir.Loop):
                try:
                    nest = schedule.nests[node] = Analysis(schedule, node).nest()
                    node = nest.loops[-1]
                except Dependent as reason:
                    schedule.why_serial[node] = str(reason)
            for inner in ir.blocks_of(node):
                visit(inner)

    visit(schedule.program.body)


class Analysis:
    def __init__(self, schedule: Schedule, root: ir.Loop) -> None:
        aliases = schedule.aliases
        self._scopes, self._aliases, self._root = schedule.scopes, aliases, root
        footprints = [each for node in ir.walk([root]) for each in _footprints(node)]
        self._written = {aliases.group(each.access.buffer) for each in footprints if each.is_write}
        self._written |= {node.buffer for node in ir.walk([root]) if isinstance(node, ir.Allocate)}

    def _require_fixed_tables(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if isinstance(node, ir.ReadScalar) and self._aliases.group(node.ref.buffer) in self._written:
                raise Dependent(f"its offsets come from `{node.ref.buffer.name}`, which it writes")

    def nest(self) -> Nest:
        loops, doubts = [self._root], self._doubts(self._root)
        inspector = self._inspector(loops, doubts)
        while inner := _only_loop(loops[-1].body):
            try:
                self._require_fixed_tables(loops[-1].body)  # every thread will run the outer levels for itself
                deeper = doubts | self._doubts(inner)
                inspector = self._inspector([*loops, inner], deeper)
            except Dependent:
                break
            loops, doubts = [*loops, inner], deeper
        return Nest(loops, inspector)

    def _shared(self, loop: ir.Loop) -> dict[ir.Buffer, list[Footprint]]:
        """The accesses to memory that the loop writes and that its iterations share."""
        inside = set(ir.walk([loop]))
        found: dict[ir.Buffer, list[Footprint]] = defaultdict(list)
        for node in ir.walk(loop.body):
            if isinstance(node, ir.Set) and self._scopes.get(node.register) not in inside:
                raise Dependent(f"it carries `{node.register.name}` from one iteration to the next")
            if isinstance(node, ir.Print):
                raise Dependent("it calls debug_print")
            if isinstance(node, Exchange):
                raise Dependent("it communicates with other ranks")
            if isinstance(node, ir.Copy):
                raise Dependent(f"it copies all of `{node.source.name}`")
            for footprint in _footprints(node):
                if self._scopes.get(footprint.access.buffer) not in inside:
                    found[self._aliases.group(footprint.access.buffer)].append(footprint)
        return {memory: all_ for memory, all_ in found.items() if any(each.is_write for each in all_)}

    def _doubts(self, loop: ir.Loop) -> set[ir.Buffer]:
        """The memory on which independence cannot be settled until run time."""
        varying = frozenset(var for node in ir.walk([loop]) if (var := defined_variable(node)))
        doubts = set()
        for memory, footprints in self._shared(loop).items():
            if len({layout(each.access, self._aliases) for each in footprints}) > 1 or memory.is_packed:
                raise Dependent(f"it reaches `{memory.name}` through layouts that cannot be compared")
            moving = _moving_with(loop)
            if any(x.is_write and not any(at.vars & moving for at in x.access.index) for x in footprints):
                raise Dependent(f"its iterations write the same part of `{memory.name}`")
            boxes = [each.box() for each in footprints]
            axes = range(len(boxes[0][0]))
            if not any(_advances([(low[n], high[n]) for low, high in boxes], loop.var, varying) for n in axes):
                doubts.add(memory)
        return doubts

    def _inspector(self, loops: list[ir.Loop], doubts: set[ir.Buffer]) -> ir.Loop:
        touches: dict[ir.Node, ir.Block] = defaultdict(list)
        for number, (memory, footprints) in enumerate(self._shared(loops[0]).items()):
            for footprint in footprints if memory in doubts else ():
                touches[footprint.node] += _touches(number, footprint)

        def scalar_part(block: ir.Block) -> ir.Block:
            kept = [[] if isinstance(x, Group | ir.Allocate) else [with_blocks(x, scalar_part)] for x in block]
            return [each for node, own in zip(block, kept, strict=True) for each in (*touches.get(node, ()), *own)]

        def is_root(node: ir.Node) -> bool:
            return isinstance(node, Touch) or (isinstance(node, ir.Loop) and node.var is loops[-1].var)

        (inspector,) = slice_of(scalar_part([loops[0]]), is_root)
        self._require_fixed_tables(ir.walk([inspector]))
        assert isinstance(inspector, ir.Loop)
        return inspector


def _only_loop(body: ir.Block) -> ir.Loop | None:
    work = [node for node in body if not isinstance(node, ir.ReadScalar | ir.Get | ir.Set)]
    return work[0] if len(work) == 1 and isinstance(work[0], ir.Loop) else None


def _moving_with(loop: ir.Loop) -> set[Var]:
    """The scalars that may differ between two iterations, other than by an inner loop's counting."""
    moving = {loop.var}
    for node in ir.walk(loop.body):
        if isinstance(node, ir.Get) or (isinstance(node, ir.ReadScalar) and any(at.vars & moving for at in node.index)):
            moving.add(node.var)
    return moving


def _advances(spans: list[tuple[Expr, Expr]], var: Var, varying: frozenset[Var]) -> bool:
    """Whether the spans of one iteration together fit in the constant step by which they all advance."""
    shapes, lows, highs = set(), [], []
    for low, high in spans:
        step = dict(low.terms).get(var, 0)
        (low_wobble, low_base), (high_wobble, high_base) = (
            (end - var.expr * step).split(varying) for end in (low, high)
        )
        base = low_base - low_base.const
        shapes.add((step, base))
        lows.append(low_wobble.low + low_base.const)
        highs.append(high_wobble.high + (high_base - base).high)
    return len(shapes) == 1 and max(highs) - min(lows) < abs(shapes.pop()[0])


def _touches(memory: int, footprint: Footprint) -> ir.Block:
    """Rows that are scattered through a table of indices are followed one by one."""
    access, ranges = footprint.access, footprint.ranges
    picked = sorted({var for at in access.index for var in at.vars if isinstance(var, Picked)}, key=lambda var: var.age)
    tables = [var.term for var in picked if isinstance(var.term, Access)]
    steps = {var: extent for var, extent in ranges.items() if any(var in each.vars for each in picked)}
    nested = any(isinstance(var, Picked) for table in tables for var in table.vars)
    reads: ir.Block = []
    if len(tables) == len(picked) and not nested and all(var.name != "column" for var in steps):
        values: dict[Var, Expr] = {}
        for var, table in zip(picked, tables, strict=True):
            reads.append(read := ir.ReadScalar(Var("picked", var.low, var.high), table.ref, table.index))
            values[var] = ex.select(ex.minimum(1, *map(ex.is_nonneg, table.guards)), read.var.expr, ZERO)
        access = dataclasses.replace(access, index=tuple(at.substitute(values) for at in access.index))
        ranges = {var: extent for var, extent in ranges.items() if var not in steps}
    else:
        steps = {}
    box = Footprint(footprint.node, access, footprint.is_write, ranges).box()
    block: ir.Block = [*reads, Touch(memory, footprint.is_write, _reach(access.ref), *box)]
    for step, extent in steps.items():
        block = [ir.Loop(step, extent, block)]
    return block
