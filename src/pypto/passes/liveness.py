"""Which locals and registers hold a value that will be read: what a loop carries, and what it may keep private."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.traverse import (
    BlockRewriter,
    buffer_read,
    replaced,
    state_read,
    state_written,
)
from pypto.passes.copies import zero_local


class Effect(NamedTuple):
    reads: frozenset[ir.State]  # before it overwrites them
    overwrites: frozenset[ir.State]  # wholly, on every path
    writes: frozenset[ir.State]


def _local(*things: ir.State | None) -> frozenset[ir.State]:
    return frozenset(x for x in things if x and not (isinstance(x, ir.Buffer) and x.is_external))


class Liveness:
    """Liveness of locals and registers. `dead` has the unread writes, and `private` each loop's own state."""

    def __init__(self, body: ir.Block) -> None:
        self._effects: dict[ir.Node, Effect] = {}
        self.dead: set[ir.Node] = set()
        self.private: dict[ir.Loop, frozenset[ir.State]] = {}
        self.at_entry = self._walk(body, set())

    def _effect(self, node: ir.Node) -> Effect:
        if node in self._effects:
            return self._effects[node]
        if isinstance(node, ir.Loop):
            effect = self._sequence(node.body)
            effect = effect if node.trips.low > 0 else effect._replace(overwrites=frozenset())
        elif isinstance(node, ir.If):
            a, b = self._sequence(node.then), self._sequence(node.otherwise)
            effect = Effect(a.reads | b.reads, a.overwrites & b.overwrites, a.writes | b.writes)
        else:
            reads, writes = _local(state_read(node)), _local(state_written(node))
            effect = Effect(reads, writes if isinstance(node, ir.Set | ir.Move | ir.Allocate) else frozenset(), writes)
        self._effects[node] = effect
        return effect

    def _sequence(self, block: ir.Block) -> Effect:
        reads, overwrites, writes = set[ir.State](), set[ir.State](), set[ir.State]()
        for effect in map(self._effect, block):
            reads |= effect.reads - overwrites
            overwrites |= effect.overwrites
            writes |= effect.writes
        return Effect(frozenset(reads), frozenset(overwrites), frozenset(writes))

    def _walk(self, block: ir.Block, live: set[ir.State]) -> set[ir.State]:
        """Returns what is live before `block`. `live` need only have the live state that the block writes."""
        for node in reversed(block):
            effect = self._effect(node)
            if isinstance(node, ir.Loop):
                self.private[node] = effect.writes - effect.reads - live
                self._walk(node.body, set(effect.writes - self.private[node] | _local(node.until)))
            elif isinstance(node, ir.If):
                self._walk(node.then, live & effect.writes)
                self._walk(node.otherwise, live & effect.writes)
            elif effect.writes and live.isdisjoint(effect.writes) and not isinstance(node, ir.Allocate):
                self.dead.add(node)
            live -= effect.overwrites
            live |= effect.reads
        return live


def remove_dead_stores(program: ir.Program) -> ir.Program:
    """Removes the writes that nothing reads, and zeroes each local that may be read before it is written."""
    liveness = Liveness(program.body)
    unset = {x: None for node in ir.walk(program.body) if (x := buffer_read(node)) and x in liveness.at_entry}
    start = [node for buffer in unset for node in zero_local(buffer)]
    kept = replaced(program.body, lambda node: [] if node in liveness.dead else None)
    return dataclasses.replace(program, body=start + kept)


def privatise(program: ir.Program) -> ir.Program:
    """Gives each loop its own copy of the locals and registers that no iteration hands to another."""
    private = Liveness(program.body).private

    class Privatiser(BlockRewriter):
        def rewrite(self, original: ir.Node) -> ir.Block:
            if not isinstance(original, ir.Loop):
                return [self.copy(original)]
            objects = self.renamed.objects
            outer = {state: objects.get(state, state) for state in private[original]}
            own = {state: dataclasses.replace(state) for state in outer}
            objects.update(own.items())
            loop = dataclasses.replace(self.copy(original), private=frozenset(own.values()))
            objects.update(outer.items())
            return [loop]

    return dataclasses.replace(program, body=Privatiser().block(program.body)) if any(private.values()) else program
