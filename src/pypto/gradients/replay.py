"""Computes the forward program's values again, for the backward program.

A block is replayed just before it is reversed. Only the state that it owns is written then. What it reads of older
state that changes comes from a tape or a history, which the owner's replay filled.
"""

from __future__ import annotations

import dataclasses

from pypto.gradients.keeping import TapePlan, states_written
from pypto.gradients.tapes import TapeLayout
from pypto.gradients.writing import ProgramWriter
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.names import derived
from pypto.ir.traverse import Substitution, defined_variable, state_written


class Replayer:
    """Emits replays of the forward program. `renamed` has the latest copy of each tile, variable and buffer."""

    def __init__(self, program: ir.Program, writer: ProgramWriter) -> None:
        self._program, self._writer, self.renamed = program, writer, Substitution()
        self._kept = TapePlan(program.body)
        self.depths = self._kept.depths  # of each state's owner
        self.counts: dict[ir.Loop, Expr] = {}  # of iterations, in each loop's latest replay
        self._counting: TapeLayout | None = None
        self._stops: dict[ir.Register, ir.Register] = {}

    def copy_arguments(self) -> None:
        """Gives the replay copies of the arguments that it writes. Those that nothing reads are removed later."""
        written = states_written(self._program.body)
        self.renamed.objects.update((x, self._writer.copy(x)) for x in self._program.parameters if x in written)

    def run(self, block: ir.Block, depth: int) -> None:
        """Replays `block`, which lies in `depth` loops and branches, on fresh copies of the state that it owns."""
        writer, objects = self._writer, self.renamed.objects
        for state in states_written(block):
            if self.depths[state] == depth > 0:
                objects[state] = dataclasses.replace(state)
        for node in block:
            writer.loc, tapes, histories = node.loc, self._kept.tapes[node], self._kept.histories[node]
            if tapes:
                layout = TapeLayout(writer, self.renamed.scalars, node, self._kept.sites[node])
                for _ in layout.dry_runs():
                    self._dry_run(node, layout, depth)
                for tape in tapes:
                    tape.allocate(writer, layout)
                for history in histories:
                    history.open(writer, layout, objects.get(history.buffer, history.buffer))
            self._node(node, depth)
            for history in histories:
                history.close(writer, objects.get(history.buffer, history.buffer))

    def wind(self, node: ir.Node, depth: int) -> None:
        """Brings the histories of older state to the versions that `node`, which lies at `depth` or below, read."""
        for history in (history for history in self._kept.winding[node] if history.depth < depth):
            version, tape = Var("version", 0, ir.MAX_EXTENT), history.versions[node]
            history.wind(self._writer, self._writer.read(version, tape.ref, tape.index()))

    def _dry_run(self, statement: ir.Node, layout: TapeLayout, depth: int) -> None:
        """Emits a dry run of `statement` on copies of its state. Only what decides its trips survives as live code."""
        objects, writer = self.renamed.objects, self._writer
        real = {x: objects.get(x, x) for x in states_written([statement]) if self.depths[x] == depth}
        for state, each in real.items():
            if isinstance(each, ir.Register):
                objects[state] = writer.emit(ir.Set(dataclasses.replace(each), writer.get(each))).register
            else:
                objects[state] = writer.copy(each)
        self._counting = layout
        self._node(statement, depth)
        self._counting = None
        objects.update(real.items())

    def _fills(self, owner: int, depth: int) -> bool:
        """Whether this replay fills what a block at depth `owner` keeps. Those inside are replayed in their turn."""
        return owner == depth and not self._counting

    def _node(self, original: ir.Node, depth: int) -> None:
        """Replays one node. `depth` is that of the block being replayed, in which the node may be nested."""
        writer, renamed = self._writer, self.renamed
        if self._counting:
            self._counting.count(original)
        self.wind(original, depth)
        for history in (history for history in self._kept.winding[original] if self._fills(history.depth, depth)):
            tape = history.versions[original]
            writer.store_scalar(tape.ref, tape.index(), history.version(writer))
        if isinstance(original, ir.Loop):
            self._loop(original, depth)
        elif isinstance(original, ir.If):
            arms = [self._nested(arm, depth) for arm in ir.blocks_of(original)]
            writer.emit(ir.If(original.condition.substitute(renamed.scalars), *arms, loc=original.loc))
        elif state := state_written(original):
            self._write(original, state, depth)
        else:
            self._value(original, depth)

    def _nested(self, block: ir.Block, depth: int) -> ir.Block:
        with self._writer.inside([]) as nodes:
            for node in block:
                self._node(node, depth)
        return nodes

    def _loop(self, loop: ir.Loop, depth: int) -> None:
        writer, trips = self._writer, loop.trips.substitute(self.renamed.scalars)
        var = Var.below(loop.var.name, trips)
        self.renamed.scalars[loop.var] = var.expr
        if loop.until:
            self._stops[loop.until] = ir.Register(loop.until.name, 0, 1)
        body, until = self._nested(loop.body, depth), self._stops.pop(loop.until) if loop.until else None
        count = ir.Register(derived("tape"), 0, ir.ENDLESS)
        counting = [ir.Set(count, var.expr + 1)] if until else []
        writer.block += [ir.Set(count, ZERO)] if until else []
        writer.emit(ir.Loop(var, trips, [*counting, *body], loop.label, until=until, loc=loop.loc))
        self.counts[loop] = writer.get(count) if until else trips

    def _write(self, original: ir.Node, state: ir.State, depth: int) -> None:
        writer, renamed = self._writer, self.renamed
        if isinstance(original, ir.Set) and original.register in self._stops:
            writer.emit(ir.Set(self._stops[original.register], original.value.substitute(renamed.scalars)))
        if isinstance(original, ir.Allocate):
            shape = tuple(extent.substitute(renamed.scalars) for extent in original.buffer.shape)
            renamed.objects[state] = dataclasses.replace(original.buffer, shape=shape)
        if self.depths[state] >= depth:
            node, history = renamed(original), self._kept.rewound.get(original)
            if history and isinstance(node, ir.Store | ir.Move) and self._fills(history.depth, depth):
                history.record(writer, node)
            writer.emit(node)

    def _value(self, original: ir.Node, depth: int) -> None:
        """Replays a tile or a scalar. It is read from its tape or history, or fills its tape, if it has one."""
        renamed, tape, history = self.renamed, self._kept.taped.get(original), self._kept.rewound.get(original)
        node, is_taped = renamed(original), tape and tape.depth < depth
        if var := defined_variable(original):
            if tape and is_taped:
                renamed.scalars[var] = self._writer.read(var, tape.ref, tape.index())
                return
            least, most = (bound.substitute(renamed.scalars) for bound in (var.least, var.most))
            vars(node)["var"] = fresh = Var(var.name, least, most)
            renamed.scalars[var] = fresh.expr
        if isinstance(node, ir.Load) and history and history.depth < depth:
            node.ref = dataclasses.replace(node.ref, buffer=history.past)
        if isinstance(node, ir.Tile) and tape and is_taped:
            node = ir.Load(node.dtype, node.shape, node.valid, tape.ref, tape.index(node.shape), loc=node.loc)
        self._writer.emit(node)
        if tape and self._fills(tape.depth, depth):
            if isinstance(node, ir.Tile):
                self._writer.emit(ir.Store(tape.ref, tape.index(node.shape), node, loc=node.loc))
            else:
                self._writer.store_scalar(tape.ref, tape.index(), fresh.expr)
        if isinstance(original, ir.Tile):
            renamed.objects[original] = node
