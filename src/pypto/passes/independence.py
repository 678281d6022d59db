"""Proves that the iterations of a loop cannot affect one another, whether or not the program says so.

They cannot if none writes a box of memory that another touches. That is certain where the boxes advance by a
constant. Where offsets come from data, the memory stays in doubt, and `nests.py` has it checked at run time.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.bounds import extremes
from pypto.ir.exchanges import Exchange
from pypto.ir.expr import ZERO, Expr, Var, as_exprs
from pypto.ir.location import NOWHERE, Location
from pypto.ir.traverse import operands, variables_of
from pypto.passes.causes import Hazard, Ordering
from pypto.passes.disjointness import Bounds, are_disjoint, layout


class Independence(NamedTuple):
    """What is known of a loop's iterations before they run."""

    dependence: tuple[Hazard, ...] = ()  # why they must run in order, if they must
    doubts: frozenset[ir.Buffer] = frozenset()  # buffers where only a check at run time can rule out conflicts
    suspects: tuple[Hazard, ...] = ()  # for each of those, the accesses that could not be told apart


class Footprint(NamedTuple):
    """`ref[position]`, as each variable of `ranges` runs from 0 to below its extent."""

    ref: ir.Ref
    position: ir.Index
    ranges: dict[Var, Expr]
    is_write: bool
    lookups: tuple[ir.Tile, ...] = ()
    loc: Location = NOWHERE

    def box(self) -> Bounds:
        """Returns the footprint's bounding box, ends included. A non-linear index covers its whole axis."""
        ends = []
        for at, extent in zip(self.position, reach(self.ref), strict=True):
            is_data = any(isinstance(var, ir.Lookup) for var in at.vars)
            ends.append((None if is_data else extremes(at, self.ranges)) or (ZERO, extent - 1))
        return tuple(low for low, _ in ends), tuple(high for _, high in ends)


def reach(ref: ir.Ref) -> ir.Index:
    """Returns the extents of `ref`, with as many rows as its buffer lets be read."""
    if ref.capacity == ex.product(ref.shape):
        return ref.shape
    return ref.capacity // ex.product(ref.shape[1:]) + 1, *ref.shape[1:]


def prove_independence(body: ir.Block, aliases: ir.Aliases) -> dict[Var, Independence]:
    """Returns what is known of each loop in `body`, by its variable."""
    users: dict[ir.Tile, list[ir.Node]] = defaultdict(list)
    for node in ir.walk(body):
        for operand in operands(node):
            users[operand].append(node)
    headers = {node.loc for node in ir.walk(body) if ir.blocks_of(node)}
    footprints = {node: _footprints(node, users, headers) for node in ir.walk(body)}
    loops = (node for node in footprints if isinstance(node, ir.Loop))
    return {loop.var: _prove(loop, footprints, aliases) for loop in loops}


def _footprints(node: ir.Node, users: dict[ir.Tile, list[ir.Node]], headers: set[Location]) -> list[Footprint]:
    def over(tile: ir.Tile) -> dict[Var, Expr]:
        return ir.bind_axes(tile.shape, tile.valid)

    match node:
        case ir.Store():
            return [Footprint(node.ref, node.index, over(node.value), True, node.lookups, node.loc)]
        case ir.Move(value=ir.Tile(shape=shape)):
            # A variable is moved and loaded where its loop ends and begins. The value's own line says more.
            whole, loc = ir.bind_axes(shape, as_exprs(shape)), node.value.loc if node.loc in headers else node.loc
            return [Footprint(node.buffer.ref, ir.axes(shape), whole, True, loc=loc)]
        case ir.ReadScalar():
            return [Footprint(node.ref, node.index, {}, False, loc=node.loc)]
        case ir.Load():
            # A slice of a local is recorded as a load of all of it, of which only the slice counts.
            views = [each for each in users[node] if isinstance(each, ir.Remap) and node not in each.lookups]
            is_viewed = node.index == ir.axes(node.shape) and len(views) == len(users[node])
            reads: list[ir.Load | ir.Remap] = [*views] if is_viewed else [node]
            locs = (users[x][0].loc if x.loc in headers and users[x] else x.loc for x in reads)
            return [
                Footprint(node.ref, x.index, over(x), False, x.lookups, loc) for x, loc in zip(reads, locs, strict=True)
            ]
    return []


def _with_private(block: ir.Block, private: frozenset[ir.State]) -> Iterator[tuple[ir.Node, frozenset[ir.State]]]:
    """Yields each node, with the state that no two iterations share where it stands."""
    for node in block:
        yield node, private
        for inner in ir.blocks_of(node):
            yield from _with_private(inner, private | node.private if isinstance(node, ir.Loop) else private)


def _prove(loop: ir.Loop, footprints: dict[ir.Node, list[Footprint]], aliases: ir.Aliases) -> Independence:
    if loop.until:
        return Independence((Hazard(Ordering.STOPS, None, loop.loc),))
    by_memory: dict[ir.Buffer, list[Footprint]] = defaultdict(list)
    hazards = []
    for node, private in _with_private(loop.body, loop.private):
        hazards += _forces_order(node, private)
        for each in (each for each in footprints[node] if each.ref.buffer not in private):
            by_memory[aliases.group(each.ref.buffer)].append(each)
    doubts, varying, moving = {}, frozenset(variables_of([loop])), _moving_with(loop)
    for memory, accesses in by_memory.items():
        if not (writes := [each for each in accesses if each.is_write]):
            continue
        if len({layout(each.ref, aliases) for each in accesses}) > 1 or memory.is_packed:
            other = next((x for x in accesses if layout(x.ref, aliases) != layout(writes[0].ref, aliases)), None)
            hazards.append(_hazard(Ordering.LAYOUTS if other else Ordering.PACKED, writes[0], other))
        elif fixed := [x for x in writes if moving.isdisjoint([*x.lookups, *_variables(x.position)])]:
            hazards.append(_hazard(Ordering.SAME_PART, fixed[0], next((x for x in accesses if not x.is_write), None)))
        elif not hazards and not _stay_apart(accesses, loop.var, varying):
            doubts[memory] = _suspect(accesses, loop, varying)
    return Independence(tuple(hazards)) if hazards else Independence((), frozenset(doubts), tuple(doubts.values()))


def _stay_apart(accesses: list[Footprint], var: Var, varying: frozenset[Var]) -> bool:
    return are_disjoint(map(Footprint.box, accesses), var, varying)


def _hazard(cause: Ordering, write: Footprint, other: Footprint | None) -> Hazard:
    if other is None or other is write:
        return Hazard(cause, write.ref.buffer, write.loc)
    return Hazard(cause, write.ref.buffer, write.loc, other.loc, other.is_write, other.ref.buffer)


def _suspect(accesses: list[Footprint], loop: ir.Loop, varying: frozenset[Var]) -> Hazard:
    """Returns the first access that spoils the proof, with a write that it cannot be told apart from."""

    def fails(some: list[Footprint]) -> bool:
        return not _stay_apart(some, loop.var, varying)

    accesses = sorted(accesses, key=lambda each: not each.is_write)
    count = bisect.bisect_left(range(len(accesses)), True, key=lambda last: fails(accesses[: last + 1]))
    other = accesses[count]
    write = next((x for x in [other, *accesses[:count]] if x.is_write and fails([x, other])), accesses[0])
    read = {node.var for node in ir.walk(loop.body) if isinstance(node, ir.ReadScalar)}
    if write.lookups or other.lookups or not read.isdisjoint(_variables((*write.position, *other.position))):
        return _hazard(Ordering.FROM_DATA, write, other)
    in_step = any(a.slope(loop.var) and (a - b).is_const for a, b in zip(write.box()[0], other.box()[0], strict=True))
    return _hazard(Ordering.WIDER_THAN_STEP if in_step else Ordering.UNEVEN, write, other)


def _forces_order(node: ir.Node, private: frozenset[ir.State]) -> list[Hazard]:
    match node:
        case ir.Set() if node.register not in private:
            return [Hazard(Ordering.CARRIED, node.register, node.loc)]
        case ir.Print():
            return [Hazard(Ordering.PRINT, None, node.loc)]
        case ir.Copy():
            return [Hazard(Ordering.COPY, node.source, node.loc)]
    return [Hazard(Ordering.EXCHANGE, None, node.loc)] if isinstance(node, Exchange) else []


def _variables(index: ir.Index) -> list[Var]:
    return [var for at in index for var in at.vars]


def _moving_with(loop: ir.Loop) -> set[Var | ir.Tile]:
    """The scalars and tiles that may differ between two iterations, other than by an inner loop's counting."""
    moving: set[Var | ir.Tile] = {loop.var}
    for node in ir.walk(loop.body):
        index = node.index if isinstance(node, ir.ReadScalar | ir.Load | ir.Remap) else ()
        inputs = [*operands(node), *_variables((node.value,) if isinstance(node, ir.Position) else index)]
        if isinstance(node, ir.Get) or (isinstance(node, ir.ReadScalar | ir.Tile) and not moving.isdisjoint(inputs)):
            moving.add(node if isinstance(node, ir.Tile) else node.var)
    return moving
