"""Leaves padding out of a straight-line program one node at a time, for eager mode, which cannot wait for its end.

In `total = total + tile`, the whole loop shows that `total` is an accumulator and no bias. Here the source must say
so beforehand: `carry` is told what the loop's body will replace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var
from pypto.ir.traverse import operands, state_written
from pypto.passes.padding.exclusion import Exclusion, updates_in
from pypto.passes.padding.locals import Locals
from pypto.passes.padding.propagation import COMBINERS, Propagation
from pypto.passes.padding.windows import Windows


@dataclass(eq=False)
class _Iteration:
    counter: Var
    own: set[ir.Tile] = field(default_factory=set)  # the tiles that it has made
    carried: set[ir.Tile] = field(default_factory=set)
    derived: set[ir.Tile] = field(default_factory=set)  # those, and what is computed from them element by element


class StepwiseExclusion:
    """What `exclude_padding` does, for nodes that come one by one. `changes` has the new operands of those so far."""

    def __init__(self) -> None:
        self.changes: dict[ir.Node, dict[str, object]] = {}
        self._known: dict[Var, Expr] = {}
        self._registers: dict[ir.State, Expr] = {}
        self._moves: dict[ir.Buffer, ir.Move] = {}  # the last write of each local, if that replaced it whole
        self._iterations: list[_Iteration] = []  # those that are open
        self._locals, self._updates = Locals([]), set[ir.Tile]()
        self._windows = Windows([], lambda expr: expr.substitute(self._known))
        self._paddings = Propagation(self._windows, self._locals, self._known, self._updates)

    @contextlib.contextmanager
    def iteration(self, counter: Var) -> Iterator[None]:
        self._iterations.append(iteration := _Iteration(counter))
        try:
            yield
        finally:
            self._iterations.remove(iteration)

    def carry(self, tiles: Iterable[ir.Tile]) -> None:
        """Says that these values will be replaced. An iteration carries those that are older than it is."""
        for tile in tiles:
            for iteration in (each for each in self._iterations if tile not in each.own):
                iteration.carried.add(tile)
                iteration.derived.add(tile)

    def _follow_carried(self, tile: ir.Tile, iteration: _Iteration) -> None:
        """Gives a carried operand the windows of the other, which it would have after going round the loop."""
        iteration.own.add(tile)
        holder = next((each for each in operands(tile) if each in iteration.derived), None)
        if not holder or not isinstance(tile, ir.Pointwise):
            return
        iteration.derived.add(tile)
        if isinstance(tile, ir.Cast) and holder in iteration.carried:
            iteration.carried.add(tile)
        elif isinstance(tile, ir.Elementwise) and tile.opcode in COMBINERS:
            if tile.operands[0] in iteration.carried:
                self._updates.add(tile)
            for other in (each for each in tile.operands if each not in iteration.derived):
                self._windows.carry(other, holder, lambda var: var.age >= iteration.counter.age)

    def nodes_for(self, node: ir.Node) -> ir.Block:
        """Returns what to run for the program's next node."""
        nodes = list(ir.walk([node]))
        self._follow_registers(node, nodes)
        self._updates.update(updates_in(nodes))
        if isinstance(node, ir.Tile):
            for iteration in self._iterations:
                self._follow_carried(node, iteration)
        self._windows.extend([node])
        # A use of a local may show that it needs a register or a mask, which its last move must then have set.
        used = dict.fromkeys(x.ref.buffer for x in nodes if isinstance(x, ir.Load | ir.Store))
        is_behind = bool(self._locals.extend(nodes))
        while True:
            self._locals.has_grown, exclusion = False, Exclusion(self._paddings)
            self._paddings.writer.block = ahead = ir.Block()
            for buffer in (each for each in used if is_behind and each in self._moves):
                self._paddings.write(self._moves[buffer])
            block = ahead + exclusion.block([node])
            if not (is_behind := self._locals.has_grown):
                break
        self.changes |= exclusion.changes
        for written in map(state_written, nodes):
            if isinstance(written, ir.Buffer):
                self._moves.pop(written, None)
        if isinstance(node, ir.Move):
            self._moves[node.buffer] = node
        return block

    def _follow_registers(self, node: ir.Node, nodes: ir.Block) -> None:
        for written in filter(None, map(state_written, nodes)):
            self._registers.pop(written, None)
        if isinstance(node, ir.Set) and not (value := node.value.substitute(self._known)).is_large:
            self._registers[node.register] = value
        elif isinstance(node, ir.Get) and node.register in self._registers:
            self._known[node.var] = self._registers[node.register]
