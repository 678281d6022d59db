"""Warns, while compiling, of padding that is made valid and can then reach a result.

Whether a tile is partial depends on run-time sizes, and two arguments' sizes are rarely provably equal. So this
proves nothing, and looks for a witness instead. It follows the program's extents, but no elements, for a few sample
sizes, in the last iteration of each loop, where the partial tiles are. The samples give all dynamic axes one
length. They also show which axes would have to differ for there to be more, and a call in which those do is followed.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pypto.backends.interpreter.machine import Array
from pypto.backends.interpreter.scalars import evaluate
from pypto.checker.masks import Masks, Triangles
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var
from pypto.ir.location import Location
from pypto.ir.traverse import operands

ODD = 100_003  # a prime, so no tile divides it
# Every dynamic size; and an integer that is read from a tensor, as that at index 0 and the step to the next.
SAMPLES = [(ODD, 3, 0), (ODD, ODD, 0), (ODD, 0, 3), (3, 0, 0)]
_VANISHES = 1e4  # so much lower than the others, a score is nothing to a softmax
_KEEPS_ZERO = {"neg", "abs", "sqrt", "tanh", "sin"}


class Exposed(NamedTuple):
    """The elements of a tile that come of padding: all those outside the `clean` corner."""

    clean: ir.Shape
    cause: Location
    is_zero: bool  # they still are, as padding is here, so they add nothing to a sum
    depth: int  # in loops, beyond which they are the same elements in every iteration
    ends: frozenset[tuple[Var, int]]  # the dynamic sizes at which the data ends, each with the extent of its tiles


class Shorter(NamedTuple):
    """Padding may reach a result if one dynamic axis, which is taken in tiles of some extent, is the shorter."""

    short: Var
    long: Var
    tile: int


Warnings = list[tuple[str, Location]]


def exposed_padding(program: ir.Program, tensors: Sequence[torch.Tensor]) -> tuple[Warnings, list[Shorter]]:
    """A warning for each line that is to blame, and the sizes that may bring more. `tensors` are a call's."""
    nodes = list(ir.walk(program.body))
    if all(node.zero_outside or node.source.is_full for node in nodes if isinstance(node, ir.Remap)):
        return [], []
    reads_data = any(isinstance(node, ir.ReadScalar) for node in nodes)
    reached, suspects, triangles = dict[Location, str](), dict[Shorter, None](), Triangles(program, tensors)
    with np.errstate(all="ignore"):
        for size, *data in SAMPLES if reads_data else (SAMPLES[0], SAMPLES[-1]):
            witness = _Witness(program, {axis.var: size for axis in program.dynamic_axes}, data, triangles, reached)
            witness.run(program.body)
            suspects |= witness.suspects
    return _warnings(reached), list(suspects)


def padding_between(
    program: ir.Program, found: Sequence[Shorter], sizes: Mapping[Var, int], tensors: Sequence[torch.Tensor]
) -> Warnings:
    """For a call in which `found` hold."""
    reached, triangles = dict[Location, str](), Triangles(program, tensors)
    # A loop over the longer axis meets the partial tile before its end, unless that axis is cut off there.
    cut = dict(sizes)
    for short, long, tile in found:
        cut[long] = min(cut[long], sizes[short] + -sizes[short] % tile)
    with np.errstate(all="ignore"):
        for each in (sizes, cut):
            _Witness(program, each, [0, 0], triangles, reached, frozenset(x.short for x in found)).run(program.body)
    return _warnings(reached)


def _warnings(reached: dict[Location, str]) -> Warnings:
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
    """The sizes are a sample, or else those of a call, in which the padding past the `short` ones is followed."""

    def __init__(
        self,
        program: ir.Program,
        sizes: Mapping[Var, int],
        data: list[int],
        triangles: Triangles,
        reached: dict[Location, str],
        short: frozenset[Var] = frozenset(),
    ) -> None:
        self._sizes, self._values, self._short = frozenset(sizes), dict(sizes), short
        self._is_small = not short and max(sizes.values(), default=ODD) < ODD
        (self._datum, self._step), self._reached = data, reached
        self.suspects: dict[Shorter, None] = {}
        tiles = (node for node in ir.walk(program.body) if isinstance(node, ir.Tile))
        self._in_extents = self._sizes.union(*(extent.vars for tile in tiles for extent in tile.valid))
        self._counters: list[Var] = []  # of the open loops
        self._registers: dict[ir.Register, int] = {}
        self._exposed: dict[ir.Tile | ir.Buffer, Exposed] = {}
        # Running sums, in which a partial term is no fault if others are whole. Each with the depth where it began.
        self._totals: dict[ir.Tile | ir.Buffer, int] = {}
        self._depths: dict[ir.Buffer, int] = {}
        self._masks = Masks(self._values, triangles)
        self._carried: set[ir.Buffer] = set()
        self._origins: dict[Var | ir.Register, frozenset[Var]] = {}  # the sizes, counters and data behind each
        self._known: dict[Expr, int] = {}

    def _at(self, exprs: Iterable[Expr]) -> ir.Shape:
        """At the first element of a tile."""
        for expr in (exprs := tuple(exprs)):
            if expr not in self._known:
                self._known[expr] = int(evaluate(expr, {var: self._values.get(var, 0) for var in expr.vars}))
        return tuple(self._known[expr] for expr in exprs)

    def _origins_of(self, exprs: Iterable[Expr]) -> frozenset[Var]:
        return frozenset[Var]().union(*(self._origins.get(var, {var}) for expr in exprs for var in expr.vars))

    def run(self, block: ir.Block) -> None:
        for node in block:
            if isinstance(node, ir.Tile | ir.Move | ir.Store):
                self._masks.add(node)
            match node:
                case ir.Tile():
                    self._tile(node)
                case ir.Store():
                    self._store(node)
                case ir.Move():
                    self._move(node.buffer, node.value)
                case ir.Set():
                    (self._registers[node.register],) = self._at([node.value])
                    self._origins[node.register] = self._origins_of([node.value])
                case ir.Get():
                    self._values[node.var] = self._registers.get(node.register, 0)
                    self._origins[node.var] = self._origins.get(node.register, frozenset())
                case ir.If() if self._in_extents.isdisjoint(node.condition.vars):  # so it guards no padding
                    self.run(node.then + node.otherwise)
                case ir.If():
                    self.run(node.then if any(self._at([node.condition])) else node.otherwise)
                case ir.Loop() if (trips := self._at([node.trips])[0]) > 0:
                    self._values[node.var], outer, self._carried = trips - 1, self._carried, _moved_into(node.body)
                    self._counters.append(node.var)
                    self.run(node.body)
                    self._counters.pop()
                    self._carried = outer
                case ir.ReadScalar():
                    self._origins[node.var] = self._origins_of(node.index) - self._sizes | {node.var}
                    self._values[node.var] = min(self._datum + self._step * sum(self._at(node.index)), node.var.high)

    def _move(self, buffer: ir.Buffer, value: ir.Tile) -> None:
        self._depths.setdefault(buffer, len(self._counters))
        self._exposed.pop(buffer, None)
        self._totals.pop(buffer, None)
        if value in self._exposed:
            self._exposed[buffer] = self._exposed[value]
        if value in self._totals:
            self._totals[buffer] = self._totals[value]

    def _tile(self, node: ir.Tile) -> None:
        if depths := self._total_since(node):
            self._totals[node] = min(depths)
        if found := self._exposed_in(node):
            valid = self._at(node.valid)
            if all(valid) and any(clean < extent for clean, extent in zip(found.clean, valid, strict=True)):
                self._exposed[node] = found

    def _total_since(self, node: ir.Tile) -> list[int]:
        if isinstance(node, ir.Load):
            if (buffer := node.ref.buffer) in self._carried:
                return [self._depths.get(buffer, 0)]
            return [self._totals[buffer]] if buffer in self._totals else []
        opcode = node.opcode if isinstance(node, ir.Elementwise) else None
        if opcode in ("add", "sub") and any(map(_is_zeros, operands(node))):
            return [-1]  # unrolled
        is_linear = opcode in ("add", "sub", "mul") or isinstance(node, ir.Cast | ir.Remap)
        return [self._totals[each] for each in operands(node) if is_linear and each in self._totals]

    def _exposed_in(self, node: ir.Tile) -> Exposed | None:
        given = [self._exposed[each] for each in operands(node) if each in self._exposed]
        match node:
            case ir.Load(ref=ref) if ref.buffer in self._exposed and ref == ref.buffer.ref and not node.lookups:
                return self._moved(self._exposed[ref.buffer], node, self._at(ref.shape))
            case ir.Remap(lookups=(_, *_)) | ir.Load():
                return next((x._replace(clean=(0,) * len(node.shape)) for x in given if not all(x.clean)), None)
            case ir.Remap(source=source):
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
        if node.zero_outside or (source := node.source).is_full:
            return []
        clean, ours, ends = list(source.shape), self._origins_of(node.valid) & self._sizes, set[tuple[Var, int]]()
        for axis, (extent, now) in enumerate(zip(source.valid, self._at(source.valid), strict=True)):
            # The samples say nothing of two arguments' sizes against each other, nor of data against a small size.
            origins = self._origins_of([extent])
            theirs, has_no_data = origins & self._sizes, origins <= self._sizes.union(self._counters)
            if self._short:
                counts = has_no_data and not self._short.isdisjoint(theirs)
            else:
                counts = (not ours or theirs <= ours) and (has_no_data or not self._is_small)
            if now > 0 and counts:
                clean[axis] = now
            if has_no_data and source.shape[axis] > 1:
                ends |= (own := {(size, source.shape[axis]) for size in theirs})
                pairs = zip(node.valid, ir.axes(node.shape), strict=True)
                self._suspect(own, [valid for valid, position in pairs if position.vars & node.index[axis].vars])
        moving = self._origins_of(source.valid)
        depth = max((number for number, counter in enumerate(self._counters, 1) if counter in moving), default=0)
        return [self._moved(Exposed(tuple(clean), node.loc, True, depth, frozenset(ends)), node, source.shape)]

    def _suspect(self, ends: Iterable[tuple[Var, int]], extents: Iterable[Expr]) -> None:
        """Data that stops at one of `ends` meets axes of these extents."""
        others = self._origins_of(extents) & self._sizes
        found = (Shorter(short, long, tile) for short, tile in ends for long in others if long is not short)
        self.suspects |= dict.fromkeys(sorted(found, key=lambda each: (each.short.age, each.long.age, each.tile)))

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
        are_zero = all(each.is_zero for each in given)
        if (
            node.opcode in ("add", "sub")
            and are_zero
            and (totals := [self._totals[x] for x in others if x in self._totals])
        ):
            return given[0] if given[0].depth <= min(totals) else None
        if (dropped := self._dropped_by(node, others)) is not None:
            given = [_without(each, dropped) for each in given]
        if node.opcode == "mul" or (node.opcode == "div" and node.operands[1] in others):
            is_zero = any(each.is_zero for each in given)
        elif node.opcode == "where":
            is_zero = are_zero and all(map(_is_zeros, (each for each in node.operands[1:] if each in others)))
        else:
            is_zero = are_zero and node.opcode in ("add", "sub", *_KEEPS_ZERO) and all(map(_is_zeros, others))
        return (found := _union(given)) and found._replace(is_zero=is_zero)

    def _dropped_by(self, node: ir.Elementwise, others: list[ir.Tile]) -> Array | None:
        """The elements that a mask, made from positions, takes out."""
        if node.opcode not in ("where", "add", "sub", "mul") or not others or _is_zeros(others[0]):
            return None
        if (mask := self._masks.value_of(others[0])) is None or mask.shape != self._at(node.valid):
            return None
        if node.opcode != "where":
            return np.asarray(mask == 0 if node.opcode == "mul" else abs(mask) >= _VANISHES)
        if others[0] is not node.operands[0] or len(others) == 1:
            return None
        return np.asarray(mask == (node.operands[1] in others))

    def _along(self, node: ir.Tile, source: ir.Tile, axis: int, is_idle: bool) -> Exposed:
        """Of an operation that takes in a whole axis. If it `is_idle`, the padding there makes no difference."""
        exposed = self._exposed[source]
        if exposed.clean[axis] < self._at(source.valid)[axis] and not is_idle:
            return exposed._replace(clean=(0,) * len(node.shape), is_zero=False)
        return exposed._replace(clean=(*exposed.clean[:axis], node.shape[axis], *exposed.clean[axis + 1 :]))

    def _product(self, node: ir.Matmul) -> Exposed | None:
        rank, depth = len(node.shape), self._at(node.a.valid)[-1]
        sides = [(each, axis) for each, axis in ((node.a, rank - 1), (node.b, rank - 2)) if each in self._exposed]
        is_idle = any(self._exposed[x].is_zero and self._exposed[x].clean[axis] < depth for x, axis in sides)
        return _union([self._along(node, each, axis, is_idle) for each, axis in sides])

    def _store(self, node: ir.Store) -> None:
        if (exposed := self._exposed.get(node.value)) is None:
            return
        if exposed.is_zero and (self._is_small or node.value in self._totals):
            return  # filled with zeros on purpose, or only where a dynamic axis is shorter than one tile
        buffer, valid = node.ref.buffer, self._at(node.value.valid)
        if not all(exposed.clean):
            is_stored = True
        elif node.lookups or len(node.index) != len(valid):
            is_stored = False
        else:  # in a sample, a dynamic axis is taken to end where the data does
            places = zip(exposed.clean, valid, self._at(node.index), node.ref.shape, strict=True)
            beyond = [(at + x, size) for x, end, at, size in places if x < end]
            is_stored = any((size.is_const or self._short) and at < self._at([size])[0] for at, size in beyond)
            self._suspect(exposed.ends, [size for _, size in beyond])
        if is_stored and buffer.is_external:
            self._reached.setdefault(exposed.cause, buffer.name)
        elif is_stored and node.ref == buffer.ref:
            ends = zip(exposed.clean, valid, self._at(node.index), self._at(buffer.shape), strict=False)
            clean = [at + x if x < end else size for x, end, at, size in ends] if all(exposed.clean) else []
            self._exposed[buffer] = exposed._replace(clean=tuple(clean or [0] * len(buffer.shape)))


def _without(exposed: Exposed, dropped: Array) -> Exposed:
    """An axis is clean again if all is dropped that lies beyond the clean corner on that axis alone."""
    corner = [slice(end) for end in exposed.clean]
    beyond = (
        dropped[(*corner[:axis], slice(end, None), *corner[axis + 1 :])] for axis, end in enumerate(exposed.clean)
    )
    ends = zip(exposed.clean, beyond, strict=True)
    return exposed._replace(clean=tuple(ir.MAX_EXTENT if part.size and part.all() else end for end, part in ends))


def _union(parts: list[Exposed]) -> Exposed | None:
    if not parts:
        return None
    clean = tuple(map(min, zip(*(each.clean for each in parts), strict=True)))
    worst = min(parts, key=lambda each: np.prod(each.clean, dtype=float))
    depth, ends = max(each.depth for each in parts), worst.ends.union(*(each.ends for each in parts))
    return Exposed(clean, worst.cause, all(each.is_zero for each in parts), depth, ends)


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
