"""Warns, while compiling, of padding that is made valid and can then reach a result.

Whether a tile is partial depends on run-time sizes, and two arguments' sizes are rarely provably equal. So this
proves nothing, and looks for a witness instead. It follows the program's extents, but no elements, for a few sample
sizes, in the last iteration of each loop, where the partial tiles are.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pypto.backends.interpreter.scalars import evaluate
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var
from pypto.ir.location import Location
from pypto.ir.traverse import defined_variable, operands, variables

ODD = 100_003  # a prime, so no tile divides it
SAMPLES = [(ODD, 3), (ODD, ODD), (3, 0)]  # every dynamic size, and every integer that is read from a tensor
_KEEPS_ZERO = {"neg", "abs", "sqrt", "tanh", "sin"}


class Exposed(NamedTuple):
    """The elements of a tile that come of padding: all those outside the `clean` corner."""

    clean: ir.Shape
    cause: Location
    is_zero: bool  # they still are, as padding is here, so they add nothing to a sum


def exposed_padding(program: ir.Program) -> list[tuple[str, Location]]:
    """A warning for each line that is to blame."""
    if all(node.is_full for node in ir.walk(program.body) if isinstance(node, ir.Tile)):
        return []
    reached: dict[Location, str] = {}
    with np.errstate(all="ignore"):
        for size, datum in SAMPLES:
            _Witness(program, size, datum, reached).run(program.body)
    return [
        (
            f"this makes the padding of a partial tile valid, and it can reach `{name}`. An operation takes the valid "
            "shape of its first operand, and a reshape or concat is wholly valid. Put the partial operand first, or "
            "give the result a valid_shape with pypto.view, or choose what fills the gap with pypto.fillpad",
            cause,
        )
        for cause, name in reached.items()
    ]


class _Witness:
    def __init__(self, program: ir.Program, size: int, datum: int, reached: dict[Location, str]) -> None:
        self._sizes = frozenset(axis.var for axis in program.dynamic_axes)
        self._values: dict[Var, object] = dict.fromkeys(self._sizes, size)
        self._is_small, self._datum, self._reached = size < ODD, datum, reached
        self._registers: dict[ir.Register, int] = {}
        self._exposed: dict[ir.Tile | ir.Buffer, Exposed] = {}
        self._totals: set[ir.Tile | ir.Buffer] = set()  # running sums, in which a partial term is no fault
        self._masks: set[ir.Tile | ir.Buffer] = set()  # made from positions and run-time scalars
        self._carried: set[ir.Buffer] = set()
        self._known: dict[Expr, int] = {}

    def _at(self, exprs: Iterable[Expr]) -> ir.Shape:
        """At the first element of a tile."""
        for expr in (exprs := tuple(exprs)):
            if expr not in self._known:
                self._known[expr] = int(evaluate(expr, {var: self._values.get(var, 0) for var in expr.vars}))
        return tuple(self._known[expr] for expr in exprs)

    def run(self, block: ir.Block) -> None:
        for node in block:
            match node:
                case ir.Tile():
                    self._tile(node)
                case ir.Store():
                    self._store(node)
                case ir.Move():
                    self._inherit(node.buffer, node.value)
                case ir.Set():
                    (self._registers[node.register],) = self._at([node.value])
                case ir.Get():
                    self._values[node.var] = self._registers.get(node.register, 0)
                case ir.If():
                    self.run(node.then if any(self._at([node.condition])) else node.otherwise)
                case ir.Loop() if (trips := self._at([node.trips])[0]) > 0:
                    self._values[node.var], outer, self._carried = trips - 1, self._carried, _moved_into(node.body)
                    self.run(node.body)
                    self._carried = outer
                case _ if var := defined_variable(node):
                    self._values[var] = min(self._datum, var.high)

    def _inherit(self, target: ir.Tile | ir.Buffer, source: ir.Tile | ir.Buffer) -> None:
        self._exposed.pop(target, None)
        if source in self._exposed:
            self._exposed[target] = self._exposed[source]
        for marked in (self._totals, self._masks):
            (marked.add if source in marked else marked.discard)(target)

    def _tile(self, node: ir.Tile) -> None:
        sources = operands(node) if isinstance(node, ir.Elementwise | ir.Cast | ir.Remap) else []
        if self._masks.intersection(sources) or (isinstance(node, ir.Position) and variables(node) & node.value.vars):
            self._masks.add(node)
        if self._is_total(node):
            self._totals.add(node)
        if found := self._exposed_in(node):
            valid = self._at(node.valid)
            if all(valid) and any(clean < extent for clean, extent in zip(found.clean, valid, strict=True)):
                self._exposed[node] = found

    def _is_total(self, node: ir.Tile) -> bool:
        if isinstance(node, ir.Load):
            return node.ref.buffer in self._carried or node.ref.buffer in self._totals
        if isinstance(node, ir.Elementwise) and node.opcode in ("add", "sub", "mul"):
            return any(each in self._totals or (node.opcode != "mul" and _is_zeros(each)) for each in node.operands)
        return isinstance(node, ir.Cast | ir.Remap) and node.source in self._totals

    def _exposed_in(self, node: ir.Tile) -> Exposed | None:
        given = [self._exposed[each] for each in operands(node) if each in self._exposed]
        match node:
            case ir.Load(ref=ref) if ref.buffer in self._exposed and ref == ref.buffer.ref and not node.lookups:
                return self._moved(self._exposed[ref.buffer], node, self._at(ref.shape))
            case ir.Remap(lookups=(), source=source):
                moved = [self._moved(each, node, source.shape) for each in given]
                return _union([*moved, *self._made_valid(node)])
            case _ if not given:
                return None
            case ir.Elementwise():
                return self._combined(node, given)
            case ir.Cast() | ir.Bitcast() | ir.Scan():
                return given[0]._replace(is_zero=given[0].is_zero and not isinstance(node, ir.Scan))
            case ir.Reduce():
                is_idle = node.combiner == "add" or (node.combiner == "max" and _is_magnitude(node.source))
                return self._along(node, node.source, node.axis, given[0].is_zero and is_idle)
            case ir.Sort():
                return self._along(node, node.source, len(node.shape) - 1, is_idle=False)
            case ir.Matmul():
                return self._product(node)
            case ir.Concat():
                number = next(number for number, piece in enumerate(node.pieces) if piece in self._exposed)
                clean = list(given[0].clean)
                clean[node.axis] += sum(piece.shape[node.axis] for piece in node.pieces[:number])
                is_whole = given[0].clean[node.axis] >= node.pieces[number].shape[node.axis]
                clean[node.axis] = node.shape[node.axis] if is_whole else clean[node.axis]
                return given[0]._replace(clean=tuple(clean))
        return None

    def _made_valid(self, node: ir.Remap) -> list[Exposed]:
        source, ours = node.source, frozenset[Var]().union(*(extent.vars for extent in node.valid)) & self._sizes
        if node.zero_outside or source.is_full:
            return []
        clean = list(source.shape)
        for axis, (extent, now) in enumerate(zip(source.valid, self._at(source.valid), strict=True)):
            # The samples say nothing of two arguments' sizes against each other, nor of offsets into a small one.
            is_fair = not ours or extent.vars & self._sizes <= ours
            if now > 0 and is_fair and (not self._is_small or extent.vars <= self._sizes):
                clean[axis] = now
        return [self._moved(Exposed(tuple(clean), node.loc, is_zero=True), node, source.shape)]

    def _moved(self, exposed: Exposed, node: ir.Load | ir.Remap, shape: ir.Shape) -> Exposed:
        """Where the elements go, on each axis of `node` that walks through them in order."""
        clean = list(node.shape)
        for at, limit, extent in zip(node.index, exposed.clean, shape, strict=True):
            if limit == 0:
                clean[0] = 0
            for number, size in enumerate(node.shape if 0 < limit < extent else ()):
                if (axis := ir.axis(number, size)) in at.vars:
                    steps = np.unique(np.r_[: min(size, 1 << 16), size - 1])
                    walk = evaluate(at, {var: self._values.get(var, 0) for var in at.vars} | {axis: steps})
                    if (np.diff(walk) >= 0).all() and (inside := steps[(limit <= walk) & (walk < extent)]).size:
                        clean[number] = min(clean[number], int(inside[0]))
        return exposed._replace(clean=tuple(clean))

    def _combined(self, node: ir.Elementwise, given: list[Exposed]) -> Exposed | None:
        others = [each for each in node.operands if each not in self._exposed]
        if node.opcode in ("where", "add", "mul") and not self._masks.isdisjoint(others):
            return None  # the program masks by position, presumably what it must
        are_zero = all(each.is_zero for each in given)
        if node.opcode in ("add", "sub") and are_zero and not self._totals.isdisjoint(others):
            return None
        if node.opcode == "mul" or (node.opcode == "div" and node.operands[1] in others):
            is_zero = any(each.is_zero for each in given)
        elif node.opcode == "where":
            is_zero = are_zero and all(map(_is_zeros, (each for each in node.operands[1:] if each in others)))
        else:
            is_zero = are_zero and node.opcode in ("add", "sub", *_KEEPS_ZERO) and all(map(_is_zeros, others))
        return (found := _union(given)) and found._replace(is_zero=is_zero)

    def _along(self, node: ir.Tile, source: ir.Tile, axis: int, is_idle: bool) -> Exposed:
        """Of an operation that takes in a whole axis. If it `is_idle`, the padding there makes no difference."""
        exposed = self._exposed[source]
        if exposed.clean[axis] < self._at(source.valid)[axis] and not is_idle:
            return Exposed((0,) * len(node.shape), exposed.cause, is_zero=False)
        return exposed._replace(clean=(*exposed.clean[:axis], node.shape[axis], *exposed.clean[axis + 1 :]))

    def _product(self, node: ir.Matmul) -> Exposed | None:
        rank, depth = len(node.shape), self._at(node.a.valid)[-1]
        sides = [(each, axis) for each, axis in ((node.a, rank - 1), (node.b, rank - 2)) if each in self._exposed]
        is_idle = any(self._exposed[x].is_zero and self._exposed[x].clean[axis] < depth for x, axis in sides)
        return _union([self._along(node, each, axis, is_idle) for each, axis in sides])

    def _store(self, node: ir.Store) -> None:
        if (exposed := self._exposed.get(node.value)) is None or (exposed.is_zero and all(exposed.clean)):
            return
        buffer, valid = node.ref.buffer, self._at(node.value.valid)
        if not all(exposed.clean):
            is_stored = True
        elif node.lookups or len(node.index) != len(valid):
            is_stored = False
        else:  # a dynamic axis is taken to end where the data does
            places = zip(exposed.clean, valid, self._at(node.index), node.ref.shape, strict=True)
            is_stored = any(x < end and size.is_const and at + x < size.const for x, end, at, size in places)
        if is_stored and buffer.is_external:
            self._reached.setdefault(exposed.cause, buffer.name)
        elif is_stored and node.ref == buffer.ref:
            ends = zip(exposed.clean, valid, self._at(node.index), self._at(buffer.shape), strict=False)
            clean = [at + x if x < end else size for x, end, at, size in ends] if all(exposed.clean) else []
            self._exposed[buffer] = exposed._replace(clean=tuple(clean or [0] * len(buffer.shape)))


def _union(parts: list[Exposed]) -> Exposed | None:
    if not parts:
        return None
    clean = tuple(map(min, zip(*(each.clean for each in parts), strict=True)))
    worst = min(parts, key=lambda each: np.prod(each.clean, dtype=float))
    return Exposed(clean, worst.cause, all(each.is_zero for each in parts))


def _moved_into(block: ir.Block) -> set[ir.Buffer]:
    return {node.buffer for node in ir.walk(block) if isinstance(node, ir.Move)}


def _plain(tile: ir.Tile) -> ir.Tile:
    while isinstance(tile, ir.Cast | ir.Remap):
        tile = tile.source
    return tile


def _is_zeros(tile: ir.Tile) -> bool:
    return isinstance(fill := _plain(tile), ir.Fill) and fill.value == 0


def _is_magnitude(tile: ir.Tile) -> bool:
    return isinstance(made := _plain(tile), ir.Elementwise) and made.opcode == "abs"
