"""Merges the iterations of a loop that multiplies a few rows, or a few columns, at a time by the same matrix.

Programs choose small tiles to suit Ascend, but here reading the matrix pays only if it serves many rows:

    for i in range(48): out[4*i : 4*i + 4] = x[4*i : 4*i + 4] @ w
    for i in range(1):  out[192*i : 192*i + 192] = x[192*i : 192*i + 192] @ w

Each tile that differs between iterations must have a *merged axis*, along which one iteration continues the last, and
no node may mix two places on that axis. Then longer tiles give the same bits in fewer iterations.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TypeGuard

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr, Op, Var, as_exprs
from pypto.ir.extents import Size
from pypto.ir.traverse import (
    BlockRewriter,
    Substitution,
    buffer_read,
    buffer_written,
    cloned,
    operands,
    replaced,
    state_written,
    variables,
    variables_of,
)
from pypto.passes.dead_code import is_observed, slice_of
from pypto.passes.independence import Independence, prove_independence
from pypto.passes.retile import index_of, mixes, operand_axes, place_of, retile, tile_of
from pypto.passes.tuning import Merging, Tuning


def coarsen_loops(program: ir.Program, tuning: Tuning) -> ir.Program:
    return merge_iterations(program, tuning.merging)


def merge_iterations(program: ir.Program, merging: Merging) -> ir.Program:
    merges = 0

    def merge(node: ir.Node) -> ir.Block | None:
        nonlocal merges
        if not _multiplies(node):
            return None
        before, (checks, rest) = merges, _checks_apart(node, program.aliases)
        rest = dataclasses.replace(rest, body=replaced(rest.body, merge))
        merges += bool(merged := _merged(rest, program.aliases, merging))
        return [*checks, merged or rest] if merges > before else [node]

    return dataclasses.replace(program, body=replaced(program.body, merge))


def _multiplies(node: ir.Node) -> TypeGuard[ir.Loop]:
    return isinstance(node, ir.Loop) and any(isinstance(each, ir.Matmul) for each in ir.walk(node.body))


def _checks_apart(loop: ir.Loop, aliases: ir.Aliases) -> tuple[ir.Block, ir.Loop]:
    """Splits `loop` into one with its checks and one with the rest, if the checks need none of the real work.

    A check that depends on the iteration would prevent merging. One of a tile stays, and is merged like a store, unless
    its message depends on the iteration.
    """
    nodes, inner = list(ir.walk([loop])), variables_of([loop])
    checks = {
        x
        for x in nodes
        if isinstance(x, ir.Check) and (isinstance(x.condition, Expr) or not inner.isdisjoint(variables(x)))
    }
    if not checks:
        return [], loop
    private = frozenset[ir.State]().union(*(x.private for x in nodes if isinstance(x, ir.Loop)))
    own = {None, *private}
    effects = {x for x in nodes if state_written(x) not in own}
    changed = {aliases.group(buffer) for x in effects if (buffer := buffer_written(x))}
    checking = slice_of([loop], checks.__contains__)
    for node in ir.walk(checking):
        if node in effects or isinstance(node, ir.Matmul) or ((x := buffer_read(node)) and aliases.group(x) in changed):
            return [], loop
    rest = slice_of([loop], lambda x: x in effects or x is loop or (is_observed(x) and x not in checks))
    renamed = Substitution(objects={state: dataclasses.replace(state) for state in private})
    for node in ir.walk(checking := cloned(checking, renamed)):
        if isinstance(node, ir.Loop):
            node.private = frozenset(renamed.objects[state] for state in node.private)
    assert isinstance(rest[0], ir.Loop)
    return checking, rest[0]


class UnmergeableError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise UnmergeableError


def _merged(loop: ir.Loop, aliases: ir.Aliases, merging: Merging) -> ir.Loop | None:
    if any(isinstance(node, ir.Loop) and node.until for node in ir.walk([loop])):
        return None
    try:
        plan = MergePlan(loop)
        factor = _factor(plan, merging)
        _require(factor > 1 and prove_independence([loop], aliases)[loop.var] == Independence())
        return LoopMerger(plan, factor).loop()
    except UnmergeableError:
        return None


def _factor(plan: MergePlan, merging: Merging) -> int:
    tiles = {tile: axis for tile, axis in plan.axes.items() if isinstance(tile, ir.Tile)}
    sides = {axis - len(tile.shape) for tile, axis in tiles.items() if isinstance(tile, ir.Matmul)}
    if not sides or plan.step > merging.short_side:
        return 1
    wanted = math.ceil(merging.rows / plan.step) if -2 in sides else merging.columns // plan.step
    most = max(min(wanted, merging.elements // max(tile.elements for tile in tiles)), 1)
    trips = plan.loop.trips.high
    return math.ceil(trips / math.ceil(trips / most)) if trips < most * most else most  # so that the last is not short


def _indexed_by(node: ir.Node) -> ir.Tile | ir.Buffer | None:
    return node.source if isinstance(node, ir.Remap) else buffer_read(node) or buffer_written(node)


class MergePlan:
    """Finds the merged axis of each node and local that has one. The rest are the same in every iteration."""

    def __init__(self, loop: ir.Loop) -> None:
        self.loop, self.step, self.nodes = loop, 0, list(ir.walk(loop.body))
        self.axes: dict[ir.Node | ir.Buffer, int] = {}
        self.registers: set[ir.Register] = set()  # those that hold a valid extent on that axis
        self.moving = {loop.var}  # and what is read from those registers
        self.private = loop.private.union(*(node.private for node in self.nodes if isinstance(node, ir.Loop)))
        found = -1
        while found < (found := len(self.axes) + len(self.registers) + len(self.moving)):
            for node in self.nodes:
                self._visit(node)

    def _visit(self, node: ir.Node) -> None:
        if isinstance(node, ir.Tile) or operands(node):
            for axis in self._found_in(node, tile := tile_of(node)):
                self._note(node, axis, tile.shape[axis])
            if node in self.axes and (local := buffer_written(node)) in self.private:
                place = _place(index_of(node), ir.axes(tile.shape)[self.axes[node]], self.axes[node])
                _require(local.is_static)
                self._note(local, place, local.shape[place].const)
        elif isinstance(node, ir.Set) and not self.moving.isdisjoint(node.value.vars):
            self.registers.add(node.register)
        elif isinstance(node, ir.Get) and node.register in self.registers:
            self.moving.add(node.var)

    def _note(self, thing: ir.Node | ir.Buffer, axis: int, size: Size) -> None:
        if not isinstance(size, int):
            raise UnmergeableError
        self.step = self.step or size
        _require(self.axes.setdefault(thing, axis) == axis and size == self.step)

    def _found_in(self, node: ir.Node, tile: ir.Tile) -> set[int]:
        index, indexed, own = index_of(node), _indexed_by(node), ir.axes(tile.shape)
        found = {axis for axis, extent in enumerate(tile.valid) if not self.moving.isdisjoint(extent.vars)}
        found |= {self.axes[x] for x in operands(node)[isinstance(node, ir.Remap) :] if x in self.axes}
        if indexed and indexed in self.axes:
            found.add(_place(own, index[self.axes[indexed]], self.axes[indexed]))
        placeholders = frozenset(ir.bind_axes(tile.shape, own))
        for place, at in enumerate(index):
            if self.loop.var in at.vars:
                found.add(_place(own, at.split(placeholders)[0], place))
        return found


def _place(index: ir.Index, wanted: Expr, likely: int) -> int:
    if (place := place_of(wanted, index, likely)) is None:
        raise UnmergeableError
    return place


class LoopMerger(BlockRewriter):
    """Builds the merged loop. Raises `UnmergeableError` at a node that depends on the iteration otherwise."""

    def __init__(self, plan: MergePlan, factor: int) -> None:
        super().__init__()
        self._plan, self._old, self._step, self._size = plan, plan.loop, plan.step, plan.step * factor
        _require((self._old.trips * self._step).high < ir.MAX_EXTENT << 8)  # so that nothing below can wrap
        self._trips = (self._old.trips + (factor - 1)) // factor
        self._var = Var.below(self._old.var.name, self._trips)
        self._start = self._var.expr * self._size
        for register in plan.registers:
            self.renamed.objects[register] = ir.Register(register.name, 0, self._size)
        for local, axis in plan.axes.items():
            if isinstance(local, ir.Buffer):
                # What lies past the last iteration is never read, so it needs no zeros.
                writes = (node for node in plan.nodes if buffer_written(node) is local)
                addressed = local.addressed and not all(isinstance(x, ir.Move) and x.value.is_full for x in writes)
                shape = as_exprs(self._size if n == axis else extent for n, extent in enumerate(local.shape))
                self.renamed.objects[local] = dataclasses.replace(local, shape=shape, addressed=addressed)

    def loop(self) -> ir.Loop:
        private, body = self._private(self._old), self.block(self._old.body)
        return dataclasses.replace(self._old, var=self._var, trips=self._trips, body=body, private=private)

    def _private(self, loop: ir.Loop) -> frozenset[ir.State]:
        return frozenset(self.renamed.objects.get(state, state) for state in loop.private)

    def rewrite(self, original: ir.Node) -> ir.Block:
        return self._lengthened(original) if original in self._plan.axes else [self._other(original)]

    def _other(self, node: ir.Node) -> ir.Node:
        plan = self._plan
        _require(isinstance(node, ir.Tile | ir.Store | ir.Move | ir.ScalarNode | ir.Loop | ir.If))
        _require(not isinstance(node, ir.Set) or node.register in plan.private)
        if isinstance(node, ir.Set) and node.register in plan.registers:
            return ir.Set(self.renamed.objects[node.register], self._valid(node.value), loc=node.loc)
        if isinstance(node, ir.Get) and node.register in plan.registers:
            self.renamed.scalars[node.var] = (var := Var(node.var.name, 0, self._size)).expr
            return ir.Get(var, self.renamed.objects[node.register], loc=node.loc)
        _require(plan.moving.isdisjoint(variables(node)) and buffer_read(node) not in plan.axes)
        copy = self.copy(node)
        return dataclasses.replace(copy, private=self._private(copy)) if isinstance(copy, ir.Loop) else copy

    def _valid(self, extent: Expr) -> Expr:
        covered = self._old.trips * self._step - self._start
        return ex.clamp(ex.minimum(self._limit(extent), covered), self._size)

    def _limit(self, extent: Expr) -> Expr:
        """Returns the unclamped valid extent of a merged tile. Its parts must be full up to one, and then empty."""
        if extent.is_const and not 0 < extent.const < self._step:
            return ex.as_expr(self._size if extent.const > 0 else 0)
        match extent.atom:
            case Op("min" | "max" as kind, args):
                return ex.build(kind, *map(self._limit, args))
            case Var() as var if var in self.renamed.scalars:
                return self.renamed.scalars[var]
        end = extent + self._old.var.expr * self._step
        _require(self._plan.moving.isdisjoint(end.vars) and extent.low > ex.LOWEST)
        return end - self._start

    def _extents(self, tile: ir.Tile, axis: int) -> tuple[ir.Shape, ir.Index]:
        shape = (*tile.shape[:axis], self._size, *tile.shape[axis + 1 :])
        return shape, (*tile.valid[:axis], self._valid(tile.valid[axis]), *tile.valid[axis + 1 :])

    def _repeated(self, tile: ir.Tile, axis: int) -> ir.Tile:
        """Returns a loop-invariant tile, repeated along `axis` once for each merged iteration."""
        shape, valid = self._extents(tile, axis)
        is_view = isinstance(tile, ir.Remap) and not tile.lookups
        is_uniform = isinstance(tile, ir.Fill) or (
            is_view and all(ir.axis(axis, self._step) not in at.vars for at in index_of(tile))
        )
        index = tuple(
            at if n != axis else ZERO if is_uniform else at % self._step for n, at in enumerate(ir.axes(shape))
        )
        source = self.renamed.objects.get(tile, tile)
        return ir.Remap(tile.dtype, shape, valid, source, index, loc=tile.loc)

    def _lengthened(self, original: ir.Node) -> ir.Block:
        plan, axis, made = self._plan, self._plan.axes[original], ir.Block()
        _require(not mixes(original, axis) and not (isinstance(original, ir.Matmul) and axis < len(original.shape) - 2))
        parts = operands(node := self.renamed(original))
        pairs = list(zip(operands(original), operand_axes(original, axis), strict=True))
        for number, (operand, wanted) in list(enumerate(pairs))[isinstance(original, ir.Remap) :]:
            _require(plan.axes.get(operand, wanted) == wanted)
            if wanted is not None and operand not in plan.axes:
                parts[number] = self._repeated(operand, axis)
                made.append(parts[number])
        if isinstance(node, ir.Load | ir.Store) and isinstance(original, ir.Load | ir.Store):
            _require(plan.moving.isdisjoint(var for extent in original.ref.shape for var in extent.vars))
            if (buffer := _indexed_by(original)) in plan.axes:
                _require(isinstance(buffer, ir.Buffer) and node.ref.shape == buffer.shape)
                node.ref = dataclasses.replace(node.ref, shape=node.ref.buffer.shape)
        _require(not isinstance(original, ir.Check) or plan.moving.isdisjoint(variables(original)))
        shape, valid = self._extents(tile_of(original), axis)
        return [*made, *retile(node, shape, valid, parts, self._index(original, ir.axes(shape)[axis]))]

    def _index(self, node: ir.Node, position: Expr) -> ir.Index:
        plan, indexed = self._plan, _indexed_by(node)
        varying = {*plan.moving, ir.axis(plan.axes[node], self._step)}

        def lengthened(place: int, at: Expr) -> Expr:
            if indexed and plan.axes.get(indexed) == place:
                return position
            if varying.isdisjoint(at.vars):
                return at
            if plan.moving.isdisjoint(at.vars):
                return at.substitute({ir.axis(plan.axes[node], self._step): position % self._step})
            base = at - ir.axes(tile_of(node).shape)[plan.axes[node]] - self._old.var.expr * self._step
            _require(varying.isdisjoint(base.vars))
            return base + self._start + position

        return tuple(lengthened(place, at) for place, at in enumerate(index_of(node)))
