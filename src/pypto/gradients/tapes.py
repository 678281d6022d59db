"""Tapes, which keep what a read gave in each iteration of the loops around it, and where each entry lies."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pypto.gradients.writing import ProgramWriter
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64, DataType
from pypto.ir.expr import ONE, ZERO, Expr, Var, as_exprs
from pypto.ir.names import derived
from pypto.ir.traverse import variables_of

STATIC_TAPE = 1 << 20  # elements. A longer one is allocated, as is one of run-time size

Level = ir.Loop | ir.Load  # a loop's iterations, or the valid rows of a tall load
Path = tuple[Level, ...]  # from the outside in


def allocated(writer: ProgramWriter, buffer: ir.Buffer, needs_zeros: bool = True) -> ir.Buffer:
    if not buffer.is_static or not 0 < math.prod(extent.const for extent in buffer.shape) <= STATIC_TAPE:
        buffer.addressed = needs_zeros
        return writer.emit(ir.Allocate(buffer)).buffer
    return writer.create(buffer)


class TapeSite(NamedTuple):
    """A node that keeps something in each iteration of `path`."""

    node: ir.Node
    path: Path
    around: tuple[ir.Node, ...]  # those loops, and the branches among them


class TapeLayout:
    """Numbers the iterations of the loops in one statement that keep anything.

    A loop that always has the same trips is an axis of a tape. The runs of any other are laid end to end, as packed
    sequences are, and a table says where each starts. Dry runs of the statement count them and fill the tables.
    """

    def __init__(
        self, writer: ProgramWriter, scalars: dict[Var, Expr], statement: ir.Node, sites: list[TapeSite]
    ) -> None:
        self._writer, self._scalars, inner = writer, scalars, variables_of([statement])
        self._around = {level: site.path[:number] for site in sites for number, level in enumerate(site.path)}
        self._paths: dict[ir.Node, list[Path]] = defaultdict(list)
        unconditional = set[Level]()  # the loops that are not cut short by a test of their index, as in `if t < length`
        for node, path, around in sites:
            self._paths[node].append(path)
            tested = {var for each in around if isinstance(each, ir.If) for var in each.condition.vars}
            unconditional.update(x for x in path if isinstance(x, ir.Loop) and (x is path[0] or x.var not in tested))
        self._trips: dict[Level, Expr] = {
            x: ex.maximum(x.trips.substitute(scalars), 0)
            for x in self._around
            if isinstance(x, ir.Loop) and x in unconditional and not x.until and inner.isdisjoint(x.trips.vars)
        }
        self._counters = {x: ir.Register(derived("tape"), 0, ir.ENDLESS) for x in self._around if x not in self._trips}
        self._counted: dict[Level, Expr] = {}  # as the present run began
        self._totals: dict[Level, Expr] = {}
        self._starts: dict[Level, ir.Buffer] = {}

    def dry_runs(self) -> Iterator[None]:
        """Yields once for each dry run. A second is needed where the size of a table is one of the totals."""
        writer, tabled = self._writer, [level for level in self._counters if self._around[level]]
        while len(self._totals) < len(self._counters) or len(self._starts) < len(tabled):
            for level in (level for level in tabled if level not in self._starts):
                if all(x in self._trips or x in self._totals for x in self._around[level]):
                    table = ir.Buffer(derived("tape"), INT64, self.extents(self._around[level]))
                    self._starts[level] = allocated(writer, table)
            writer.block += [ir.Set(counter, ZERO) for counter in self._counters.values()]
            yield
            self._totals = self._totals or {level: writer.get(counter) for level, counter in self._counters.items()}

    def count(self, node: ir.Node) -> None:
        """Emits a dry run's counting for `node`. A loop's run lasts until the last iteration that reaches a site."""
        writer = self._writer
        if isinstance(node, Level) and node in self._counters:
            self._counted[node] = writer.get(self._counters[node])
            if table := self._starts.get(node):
                writer.store_scalar(table.ref, self.index(self._around[node]), self._counted[node])
        for level in (x for path in self._paths.get(node, ()) for x in path if x in self._counters):
            length = level.var.expr + 1 if isinstance(level, ir.Loop) else level.valid[0]
            writer.emit(ir.Set(self._counters[level], self._counted[level] + length.substitute(self._scalars)))

    def extents(self, path: Path) -> ir.Index:
        if path and path[-1] in self._trips:
            return (*self.extents(path[:-1]), self._trips[path[-1]])
        return tuple(self._totals[level] for level in path[-1:])

    def index(self, path: Path) -> ir.Index:
        """Returns the place of the present iteration within `extents(path)`."""
        if not path:
            return ()
        outer, level = self.index(path[:-1]), path[-1]
        own = self._scalars[level.var] if isinstance(level, ir.Loop) else ir.axes(level.shape)[0]
        if level not in self._starts:
            return (*outer, own)
        return (self._writer.read(Var("start", 0, ir.MAX_EXTENT), self._starts[level].ref, outer) + own,)


@dataclass(eq=False)
class Tape:
    name: str  # of what is read
    depth: int  # of the block that owns what is read
    path: Path  # between that block and the read
    dtype: DataType = INT64
    shape: ir.Shape = ()  # of an entry. A scalar has none
    _layout: TapeLayout = field(init=False)
    ref: ir.Ref = field(init=False)

    def allocate(self, writer: ProgramWriter, layout: TapeLayout) -> None:
        shape = (*layout.extents(self.path), *as_exprs(self.shape)) or (ONE,)
        buffer = ir.Buffer(derived("tape", self.name), self.dtype, shape)
        # A tile is read back with the valid extents that it was stored with. A scalar may be read ahead of its branch.
        self._layout, self.ref = layout, allocated(writer, buffer, needs_zeros=not self.shape).ref

    def index(self, tile: ir.Shape = ()) -> ir.Index:
        """Returns where the present iteration's entry lies, for a tile of that shape or else a scalar."""
        return (*self._layout.index(self.path), *ir.axes(tile)[len(tile) - len(self.shape) :]) or (ZERO,)
