"""Decides how the backward program gets what a loop or branch read of older state, which has changed since.

Each such read has a tape, unless the history of its buffer would take far less memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from pypto.gradients.history import WINDING, BufferHistory, Write
from pypto.gradients.tapes import Path, Tape, TapeSite
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var, as_expr, as_exprs
from pypto.ir.traverse import buffer_written, state_read, state_written

HISTORY_COST = 12  # of each element that it holds, against one of a tape. It is slower, and keeps its loops in order
SMALL_TAPE = 1 << 16  # elements
TALL = 256  # rows. Of a taller load whose length is read from a table, a tape keeps only the valid ones
_GUESS = 4096  # for a size that only a call knows

Around = tuple[ir.Node, ...]  # the loops and branches between a node and the block that owns what it touches


def states_written(block: ir.Block) -> dict[ir.State, None]:
    return {state: None for each in ir.walk(block) if (state := state_written(each))}


class TapePlan:
    """Gives each such read a tape or a history.

    A *statement* is a loop or branch in the block that owns the state. Depths count the loops and branches around.
    """

    def __init__(self, body: ir.Block) -> None:
        self.depths: dict[ir.State, int] = defaultdict(int)  # of each one's owner
        self.taped: dict[ir.Node, Tape] = {}  # by read
        self.rewound: dict[ir.Node, BufferHistory] = {}  # by read, and by write
        self.tapes: dict[ir.Node, list[Tape]] = defaultdict(list)  # by statement
        self.sites: dict[ir.Node, list[TapeSite]] = defaultdict(list)  # by statement
        self.histories: dict[ir.Node, list[BufferHistory]] = defaultdict(list)  # by statement
        self.winding: dict[ir.Node, list[BufferHistory]] = defaultdict(list)  # by the node that needs a version
        self._reads: dict[tuple[ir.Node, ir.State], dict[ir.Node, Around]] = defaultdict(dict)
        self._writes: dict[tuple[ir.Node, ir.State], dict[Write, Around]] = defaultdict(dict)
        self._tables: dict[Var, Around] = {}  # the scalars that are read from memory, with all that is around
        self._find_owners(body, (), 0)
        self._find_accesses(body, (), [])
        for (statement, state), reads in self._reads.items():
            self._choose(statement, state, reads)

    def _find_owners(self, block: ir.Block, around: Around, depth: int) -> None:
        for node in block:
            if isinstance(node, ir.Allocate):
                self.depths[node.buffer] = depth
            elif isinstance(node, ir.ReadScalar):
                self._tables[node.var] = around
            self.depths.update(dict.fromkeys(node.private if isinstance(node, ir.Loop) else (), depth + 1))
            for inner in ir.blocks_of(node):
                self._find_owners(inner, (*around, node), depth + 1)

    def _find_accesses(self, block: ir.Block, around: Around, changing: list[set[ir.State]]) -> None:
        """Collects the accesses to changing state. `changing` has what each of `around`, and all after it, writes."""
        later = set[ir.State]()
        for node in reversed(block):
            later.update(states_written([node]))
            state = state_read(node) or buffer_written(node)
            if state and (depth := self.depths[state]) < len(around) and state in changing[depth]:
                if isinstance(node, Write):
                    self._writes[around[depth], state][node] = around[depth:]
                else:
                    self._reads[around[depth], state][node] = around[depth:]
            for inner in ir.blocks_of(node):
                self._find_accesses(inner, (*around, node), [*changing, later])

    def _choose(self, statement: ir.Node, state: ir.State, reads: dict[ir.Node, Around]) -> None:
        depth, writes = self.depths[state], self._writes[statement, state]
        large = _worth_a_history(state, reads, writes) if isinstance(state, ir.Buffer) else set()
        for read in (read for read in reads if read not in large):
            path = _loops(reads[read])
            if not isinstance(read, ir.Load):
                self.taped[read] = Tape(state.name, depth, path)
            elif read.shape[0] > TALL and any(statement in self._tables.get(var, ()) for var in read.valid[0].vars):
                self.taped[read] = Tape(state.name, depth, (*path, read), read.dtype, read.shape[1:])
            else:
                self.taped[read] = Tape(state.name, depth, path, read.dtype, read.shape)
            self.tapes[statement].append(self.taped[read])
            self.sites[statement].append(TapeSite(read, self.taped[read].path, reads[read]))
        if large and isinstance(state, ir.Buffer):
            self._keep_history(statement, state, {read: around for read, around in reads.items() if read in large})

    def _keep_history(self, statement: ir.Node, buffer: ir.Buffer, reads: dict[ir.Node, Around]) -> None:
        depth, writes = self.depths[buffer], self._writes[statement, buffer]
        history = BufferHistory(buffer, depth, {write: _loops(around) for write, around in writes.items()})
        self.histories[statement].append(history)
        self.sites[statement] += [TapeSite(write, history.writes[write], around) for write, around in writes.items()]
        self.rewound |= dict.fromkeys([*reads, *writes], history)
        writers = {node for around in writes.values() for node in around}
        for nodes in ((*around, read) for read, around in reads.items() if writes):
            # Winding as far out as it can leaves the loops inside parallel.
            place, node = next((place, node) for place, node in enumerate(nodes) if node not in writers)
            if node not in history.versions:
                history.versions[node] = tape = Tape(buffer.name, depth, _loops(nodes[:place]))
                self.tapes[statement].append(tape)
                self.sites[statement].append(TapeSite(node, tape.path, nodes[:place]))
                self.winding[node].append(history)


def _loops(around: Around) -> Path:
    return tuple(node for node in around if isinstance(node, ir.Loop))


def _worth_a_history(buffer: ir.Buffer, reads: dict[ir.Node, Around], writes: dict[Write, Around]) -> set[ir.Node]:
    """Returns the reads whose tapes would be far larger than the buffer and all that is written to it."""

    def total(tile: ir.Tile, around: Around) -> int:
        loops = (x for x in around if isinstance(x, ir.Loop) and x.label != WINDING)  # which undo a write or two
        return _guess(as_exprs(tile.shape)) * _guess(loop.trips for loop in loops)

    if any(isinstance(x, ir.Load | ir.Store) and x.ref.dtype is not buffer.dtype for x in (*reads, *writes)):
        return set()
    held = _guess(buffer.shape) + sum(total(write.value, around) for write, around in writes.items())
    limit = max(held * (HISTORY_COST if writes else 2), SMALL_TAPE)
    return {read for read, around in reads.items() if isinstance(read, ir.Load) and total(read, around) > limit}


def _guess(factors: Iterable[Expr]) -> int:
    """Returns a likely value of the product."""
    values = ((x, x.substitute({var: as_expr(min(var.high, _GUESS)) for var in x.vars}).const) for x in factors)
    return math.prod(value if value > 1 else max(min(x.high, _GUESS), 1) for x, value in values)
