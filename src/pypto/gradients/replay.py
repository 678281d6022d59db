"""Computes the forward program's values again, for the backward program.

A block is replayed just before it is reversed. Only the state that it owns is written then. What it reads of older
state that changes comes from a *tape*, which the owner's replay filled, with an entry for each iteration.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from typing import NamedTuple

from pypto.gradients.writing import ProgramWriter
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import ONE, ZERO, Expr, Var, as_exprs
from pypto.ir.traverse import Substitution, buffer_read, buffer_written, defined_variable, variables_of
from pypto.passes.copies import copy_box

STATIC_TAPE = 1 << 20  # elements. A longer one is allocated


def state_read(node: ir.Node) -> ir.State | None:
    return node.register if isinstance(node, ir.Get) else buffer_read(node)


def state_written(node: ir.Node) -> ir.State | None:
    return node.register if isinstance(node, ir.Set) else buffer_written(node)


def _written_by(node: ir.Node) -> dict[ir.State, None]:
    return {state: None for each in ir.walk([node]) if (state := state_written(each))}


class TapedRead(NamedTuple):
    depth: int  # of the block that owns what it reads
    loops: list[ir.Loop]  # between that block and the read


class Replayer:
    """`renamed` has the latest copy of each tile, variable and buffer. Depths count the loops and branches around."""

    def __init__(self, program: ir.Program, writer: ProgramWriter) -> None:
        self._program, self._writer, self.renamed = program, writer, Substitution()
        self.depths: dict[ir.State, int] = defaultdict(int)  # of each one's owner
        self.counts: dict[ir.Loop, Expr] = {}  # of iterations, in each loop's latest replay
        self._find_owners(program.body, 0)
        self._taped: dict[ir.Node, TapedRead] = {}
        self._reads_in: dict[ir.Node, list[ir.Node]] = defaultdict(list)  # by the owner's loop or branch
        self._find_taped(program.body, [], [])
        self._tapes: dict[ir.Node, ir.Buffer] = {}
        self._longest: dict[ir.Loop, ir.Register] | None = None  # during a rehearsal
        self._stops: dict[ir.Register, ir.Register] = {}

    def _find_owners(self, block: ir.Block, depth: int) -> None:
        for node in block:
            if isinstance(node, ir.Allocate):
                self.depths[node.buffer] = depth
            self.depths.update(dict.fromkeys(node.private if isinstance(node, ir.Loop) else (), depth + 1))
            for inner in ir.blocks_of(node):
                self._find_owners(inner, depth + 1)

    def _find_taped(self, block: ir.Block, path: list[ir.Node], changing: list[set[ir.State]]) -> None:
        """`changing` has, for each node of `path`, what it and the rest of its block write."""
        later = set[ir.State]()
        for node in reversed(block):
            later.update(_written_by(node))
            if (state := state_read(node)) and (depth := self.depths[state]) < len(path) and state in changing[depth]:
                self._taped[node] = TapedRead(depth, [x for x in path[depth:] if isinstance(x, ir.Loop)])
                self._reads_in[path[depth]].append(node)
            for inner in ir.blocks_of(node):
                self._find_taped(inner, [*path, node], [*changing, later])

    def copy_arguments(self) -> None:
        """The backward program writes no argument of the forward one, but a copy, if anything reads that."""
        written = _written_by(ir.If(ONE, self._program.body, []))
        for buffer in (buffer for buffer in self._program.parameters if buffer in written):
            local = self._writer.create(ir.Buffer(buffer.name, buffer.dtype, buffer.shape))
            self._writer.emit(copy_box(local.ref, buffer.ref, self._writer.loc))
            self.renamed.objects[buffer] = local

    def run(self, block: ir.Block, depth: int) -> None:
        """`block` lies at `depth`. It gets new copies of its own state, so that earlier replays of it are dead."""
        for state in _written_by(ir.If(ONE, block, [])):
            if self.depths[state] == depth > 0:
                self.renamed.objects[state] = dataclasses.replace(state)
        for node in block:
            self._writer.loc = node.loc
            if reads := self._reads_in.get(node):
                bounds = self._bounds(node, reads, depth)
                self._tapes |= {read: self._tape(read, bounds) for read in reads}
            self._node(node, depth)

    def _bounds(self, compound: ir.Node, reads: list[ir.Node], depth: int) -> dict[ir.Loop, Expr]:
        """The most iterations of each loop. Where only running them can tell, they are rehearsed on copies."""
        loops, inner, writer = (
            dict.fromkeys(x for read in reads for x in self._taped[read].loops),
            variables_of([compound]),
            self._writer,
        )
        longest = {
            x: ir.Register("longest", 0, ir.ENDLESS) for x in loops if x.until or not inner.isdisjoint(x.trips.vars)
        }
        bounds = {x: ex.maximum(x.trips.substitute(self.renamed.scalars), 0) for x in loops if x not in longest}
        if longest:
            owned = [state for state in _written_by(compound) if self.depths[state] == depth]
            real = {state: self.renamed.objects.get(state, state) for state in owned}
            self.renamed.objects.update((state, self._copy_of(each)) for state, each in real.items())
            writer.block += [ir.Set(register, ZERO) for register in longest.values()]
            self._longest = longest
            self._node(compound, depth)
            self._longest = None
            self.renamed.objects.update(real.items())
        return bounds | {loop: self._get(register) for loop, register in longest.items()}

    def _get(self, register: ir.Register) -> Expr:
        return self._writer.emit(ir.Get(Var(register.name, register.least, register.most), register)).var.expr

    def _copy_of(self, state: ir.State) -> ir.State:
        if isinstance(state, ir.Register):
            return self._writer.emit(ir.Set(dataclasses.replace(state), self._get(state))).register
        local = self._writer.create(ir.Buffer(state.name, state.dtype, state.shape))
        self._writer.emit(copy_box(local.ref, state.ref, self._writer.loc))
        return local

    def _tape(self, read: ir.Node, bounds: dict[ir.Loop, Expr]) -> ir.Buffer:
        dtype, entry = (read.dtype, read.shape) if isinstance(read, ir.Tile) else (INT64, (1,))
        tape = ir.Buffer("tape", dtype, (*(bounds[loop] for loop in self._taped[read].loops), *as_exprs(entry)))
        if tape.is_static and not 0 < math.prod(extent.const for extent in tape.shape) <= STATIC_TAPE:
            return self._writer.emit(ir.Allocate(tape)).buffer
        return self._writer.create(tape)

    def _node(self, original: ir.Node, depth: int) -> None:
        """`depth` is that of the block being replayed, of which this may be a nested part."""
        writer, renamed = self._writer, self.renamed
        if isinstance(original, ir.Loop):
            self._loop(original, depth)
        elif isinstance(original, ir.If):
            arms = [self._nested(arm, depth) for arm in ir.blocks_of(original)]
            writer.emit(ir.If(original.condition.substitute(renamed.scalars), *arms, loc=original.loc))
        elif state := state_written(original):
            if isinstance(original, ir.Set) and original.register in self._stops:
                writer.emit(ir.Set(self._stops[original.register], original.value.substitute(renamed.scalars)))
            if isinstance(original, ir.Allocate):
                shape = tuple(extent.substitute(renamed.scalars) for extent in original.buffer.shape)
                renamed.objects[state] = dataclasses.replace(original.buffer, shape=shape)
            if self.depths[state] >= depth:
                writer.emit(renamed(original))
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
        count = ir.Register("count", 0, ir.ENDLESS)
        counting = [ir.Set(count, var.expr + 1)] if until else []
        writer.block += [ir.Set(count, ZERO)] if until else []
        writer.emit(ir.Loop(var, trips, [*counting, *body], loop.label, until=until, loc=loop.loc))
        self.counts[loop] = self._get(count) if until else trips
        if longest := (self._longest or {}).get(loop):
            writer.emit(ir.Set(longest, ex.maximum(self._get(longest), self.counts[loop])))

    def _value(self, original: ir.Node, depth: int) -> None:
        """A tile or a scalar."""
        writer, renamed, taped = self._writer, self.renamed, self._taped.get(original)
        node = renamed(original)
        if var := defined_variable(original):
            least, most = (bound.substitute(renamed.scalars) for bound in (var.least, var.most))
            vars(node)["var"] = fresh = Var(var.name, least, most)
            renamed.scalars[var] = fresh.expr
        # Tapes of the blocks inside are filled later, when those are replayed in their turn.
        if taped and (taped.depth < depth or (taped.depth == depth and self._longest is None)):
            axes = ir.axes(node.shape) if isinstance(node, ir.Tile) else (ZERO,)
            ref, index = self._tapes[original].ref, (*(renamed.scalars[x.var] for x in taped.loops), *axes)
            if taped.depth == depth:
                writer.emit(node)
                entry = node if isinstance(node, ir.Tile) else writer.emit(ir.Position(INT64, (1,), (ONE,), fresh.expr))
                writer.emit(ir.Store(ref, index, entry, loc=node.loc))
            elif isinstance(node, ir.Tile):
                node = writer.emit(ir.Load(node.dtype, node.shape, node.valid, ref, index, loc=node.loc))
            else:
                writer.emit(ir.ReadScalar(fresh, ref, index, loc=node.loc))
        else:
            writer.emit(node)
        if isinstance(original, ir.Tile):
            renamed.objects[original] = node
