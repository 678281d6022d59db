"""Store forwarding, constant folding, CSE and loop-invariant code motion, in one forward walk.

Each pure node is hoisted out of every loop in which it is invariant, unless an equal one is there already. No node is
hoisted out of a branch, so no work is speculative.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, HALVES, SMALL_INTEGERS
from pypto.ir.expr import ONE, ZERO, Var, as_exprs
from pypto.ir.extents import shape_of
from pypto.ir.traverse import Substitution, buffer_read, defined_variable, operands, variables, written_in
from pypto.passes.registers import known_reads

Pure = TypeVar("Pure", bound=ir.Tile | ir.ReadScalar)


def simplify(program: ir.Program) -> ir.Program:
    return dataclasses.replace(program, body=Simplifier(program).block(program.body, is_loop=False))


@dataclass
class Level:
    """A block under construction."""

    is_loop: bool
    nodes: ir.Block = field(default_factory=list)
    computed: dict[tuple[object, ...], Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Version:
    """The contents of some memory between two writes, and the tile that it is known to hold."""

    number: int
    depth: int
    tile: ir.Tile | None = None


class Simplifier:
    def __init__(self, program: ir.Program) -> None:
        self._aliases, self._reads = program.aliases, known_reads(program.body)
        self._renamed = Substitution()
        self._levels: list[Level] = []
        self._depths: dict[ir.Tile | Var, int] = {}
        self._versions: ChainMap[ir.Buffer, Version] = ChainMap()
        self._numbers = itertools.count(1)

    def block(self, block: ir.Block, is_loop: bool) -> ir.Block:
        self._levels.append(Level(is_loop))
        self._versions = self._versions.new_child()
        if is_loop:
            self._forget(block)
        self._inline(block)
        self._versions = self._versions.parents
        return self._levels.pop().nodes

    def _inline(self, block: ir.Block) -> None:
        for node in block:
            self._visit(node)

    def _visit(self, original: ir.Node) -> None:
        node, depth = self._renamed(original), len(self._levels) - 1
        match node:
            case ir.Tile():
                assert isinstance(original, ir.Tile)
                self._renamed.objects[original] = self._tile(node)
            case ir.ReadScalar():
                if (first := self._place(node)) is not node:
                    self._renamed.scalars[node.var] = first.var.expr
            case ir.Get() if node.var in self._reads:
                self._renamed.scalars[node.var] = self._reads[node.var].substitute(self._renamed.scalars)
            case ir.Check():
                self._check(node)
            case ir.Loop():
                self._loop(node)
            case ir.If() if node.condition.is_const:
                self._inline(node.then if node.condition.const else node.otherwise)
            case ir.If():
                node.then, node.otherwise = (self.block(arm, is_loop=False) for arm in (node.then, node.otherwise))
                self._append(node)
            case ir.Store() if _replaces_all(node):
                self._append(ir.Move(node.ref.buffer, node.value, loc=node.loc))
            case ir.Move() if self._version(node.buffer).tile is node.value:
                pass
            case _:
                if var := defined_variable(node):
                    self._depths[var] = depth
                self._append(self._with_sizes(node))

    def _check(self, check: ir.Check) -> None:
        """Appends `check`, unless it is sure to hold or has been made already."""
        key = ir.Check, check.condition
        if check.condition != ONE and not any(key in level.computed for level in self._levels):
            self._levels[-1].computed[key] = check
            self._append(check)

    def _with_sizes(self, node: ir.Node) -> ir.Node:
        """Returns `node`, with the substitutions made in the extents of a local that it allocates."""
        if isinstance(node, ir.Allocate):
            shape = tuple(extent.substitute(self._renamed.scalars) for extent in node.buffer.shape)
            resized = self._renamed.objects[node.buffer] = dataclasses.replace(node.buffer, shape=shape)
            node.buffer = resized
        return node

    def _loop(self, loop: ir.Loop) -> None:
        if loop.trips == ONE:
            self._renamed.scalars[loop.var] = ZERO
            self._inline(loop.body)
        elif loop.trips.high > 0:
            var = Var.below(loop.var.name, loop.trips)
            self._renamed.scalars[loop.var], self._depths[var] = var.expr, len(self._levels)
            loop.var, loop.body = var, self.block(loop.body, is_loop=True)
            self._append(loop)

    def _append(self, node: ir.Node) -> None:
        self._levels[-1].nodes.append(node)
        self._forget([node])
        if isinstance(node, ir.Move):
            self._versions[node.buffer] = dataclasses.replace(self._versions[node.buffer], tile=node.value)

    def _forget(self, writers: ir.Block) -> None:
        for buffer in written_in(writers):
            buffer = self._renamed.objects.get(buffer, buffer)
            self._versions[self._aliases.group(buffer)] = Version(next(self._numbers), len(self._levels) - 1)

    def _version(self, buffer: ir.Buffer) -> Version:
        return self._versions.get(self._aliases.group(buffer), Version(0, 0))

    def _tile(self, tile: ir.Tile) -> ir.Tile:
        match tile:
            case ir.Load() if (held := self._version(tile.ref.buffer).tile) and (whole := self._seen_as(held, tile)):
                return self._tile(
                    ir.Remap(tile.dtype, tile.shape, tile.valid, whole, tile.index, tile.lookups, loc=tile.loc)
                )
            case ir.Cast(source=ir.Cast() as inner) if inner.dtype in HALVES and inner.source.dtype in SMALL_INTEGERS:
                if tile.dtype is FP32:  # the first cast was exact
                    return self._place(dataclasses.replace(tile, source=inner.source))
            case ir.Remap(source=source) if _is_identity(tile):
                return source
            case ir.Remap(source=zeros) if _is_zero_fill(zeros):
                return self._place(dataclasses.replace(zeros, shape=tile.shape, valid=tile.valid))
            case ir.Remap(source=ir.Remap() as inner) if tile.only_narrows and not inner.lookups:
                return self._tile(dataclasses.replace(inner, valid=tile.valid))
        return self._place(tile)

    def _seen_as(self, held: ir.Tile, load: ir.Load) -> ir.Tile | None:
        """Returns `held`, a buffer's contents, in the shape of `load`'s ref. None if that is no plain reshape."""
        shape = shape_of(load.ref.shape)
        if load.dtype is not held.dtype or math.prod(shape) != math.prod(held.shape):
            return None
        if shape == held.shape:
            return held
        return self._tile(
            ir.Remap(held.dtype, shape, as_exprs(shape), held, ir.reshaped(held.shape, shape), loc=load.loc)
        )

    def _place(self, node: Pure) -> Pure:
        """Returns an equal node that is in scope, or else appends `node` as far out as it can go."""
        buffer = buffer_read(node)
        version = self._version(buffer) if buffer else Version(0, 0)
        inputs: list[ir.Tile | Var] = [*operands(node), *variables(node)]
        needs = max([version.depth, *(self._depths.get(each, 0) for each in inputs)])
        # `repr` tells 0.0 from -0.0, and lets NaN equal itself.
        fields = (
            repr(x) if isinstance(x, float) else x for name, x in vars(node).items() if name not in ("loc", "var")
        )
        key: tuple[object, ...] = (type(node), version.number, *fields)
        for level in self._levels[needs:]:
            if key in level.computed:
                first: Pure = level.computed[key]
                return first
        depth = len(self._levels) - 1
        while depth > needs and self._levels[depth].is_loop:
            depth -= 1
        self._levels[depth].nodes.append(node)
        self._levels[depth].computed[key] = node
        self._depths[node.var if isinstance(node, ir.ReadScalar) else node] = depth
        return node


def _is_zero_fill(tile: ir.Tile | None) -> bool:
    return isinstance(tile, ir.Fill) and tile.value == 0 and math.copysign(1, tile.value) > 0


def _is_identity(remap: ir.Remap) -> bool:
    return (remap.shape, remap.valid, remap.index) == (remap.source.shape, remap.source.valid, ir.axes(remap.shape))


def _replaces_all(store: ir.Store) -> bool:
    buffer = store.ref.buffer
    return ir.is_whole(store) and store.ref == buffer.ref and not buffer.is_external and store.mode == "set"
