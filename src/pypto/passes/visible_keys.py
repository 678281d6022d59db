"""Finds the keys that a block of attention's rows can see, so that `split_rows` computes no others.

A key that a causal or window mask hides has a weight of exactly zero, so it changes neither a row's maximum, nor its
sum, nor its product with the values. That holds if the row sees some key, and the operands are neither huge nor NaN.
Both are tested as the program runs, and a block that fails takes all the keys.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FP32, INT32, DataType
from pypto.ir.expr import ONE, ZERO, Var, as_exprs
from pypto.ir.extents import nominal
from pypto.ir.opcodes import Rounding
from pypto.ir.traverse import operands
from pypto.passes.slicing import Box, Side, Slicer, whole_box

MIN_KEYS = 256  # with fewer, the tests cost what they save
_STEP = 32  # a range of keys is a multiple of this long, so that its vectors are whole
# Operands and scales up to the first give scores so far above the second that it weighs nothing beside them.
_LARGEST, _HIDDEN = 1e6, -1e35
_MAX_DEPTH = 12  # of the arithmetic that makes a mask
_CHEAP = (ir.Elementwise, ir.Cast, ir.Bitcast, ir.Remap, ir.Position, ir.Fill)


class Mask(NamedTuple):
    tile: ir.Tile
    shows: bool  # whether a key is visible where the tile is true. If not, it is where the tile is false, or zero


class VisibleKeys:
    """The masks of one chain. `limited` has its nodes that need only the visible keys. `inside` is a block's code."""

    def __init__(self, matmul: ir.Matmul, chain: Collection[ir.Tile], inside: ir.Block) -> None:
        self.limited: list[ir.Tile] = []
        self.ahead: ir.Block = []  # the nodes that must come before the loops over blocks
        self.locals: list[ir.Buffer] = []  # of which each block has its own
        self._matmul, self._inside, self._nodes, self._sides = matmul, inside, self.ahead, dict[Box, Side]()
        is_apt = matmul.is_full and matmul.dtype is FP32 and nominal(matmul.shape[-1]) >= MIN_KEYS
        for top in (x for x in chain if is_apt and isinstance(x, ir.Reduce) and _is_along_rows(x, "max")):
            masks, weights = _masks_of(top.source, matmul), _zero_where_hidden(top, chain)
            products = [x for x in chain if isinstance(x, ir.Matmul) and x.a in weights and x.b not in chain]
            if masks and products and not any(mask.tile in chain for mask in masks):
                sums = (x for x in chain if isinstance(x, ir.Reduce) and _is_along_rows(x, "add"))
                self._masks, self._factors = masks, [matmul.a, matmul.b, *(x.b for x in products)]
                self.limited = [top, *(x for x in sums if x.source in weights), *products]
                break

    def seen_from(self, rows: Box) -> Side:
        """Returns the keys that some of these rows see."""
        if rows not in self._sides:
            (firsts, ends), keys = self._ends, self._matmul.shape[-1]
            first, end = (ex.clamp(self._read(*each, rows), keys) for each in (("min", firsts), ("max", ends)))
            first, end = first // _STEP * _STEP, ex.minimum((end + (_STEP - 1)) // _STEP * _STEP, keys)
            self._sides[rows] = Side(first, keys, ex.clamp(end - first, keys))
        return self._sides[rows]

    def _read(self, combiner: str, column: ir.Tile, rows: Box) -> ex.Expr:
        slicer, var = Slicer(lambda *_: False), Var("key", *INT32.int_range)
        self._nodes = slicer.nodes = self._inside
        tile = self._reduce_all(combiner, slicer.slice(column, (*rows, Side(ZERO, 1))))
        self.locals.append(local := ir.Buffer("keys", INT32, as_exprs(tile.shape), addressed=False))
        self._nodes += (
            ir.Move(local, tile, loc=tile.loc),
            ir.ReadScalar(var, local.ref, ir.axes(tile.shape), loc=tile.loc),
        )
        return var.expr

    @functools.cached_property
    def _ends(self) -> list[ir.Tile]:
        """For each row, the first key that it sees and the end of the last. Heads that share a mask share the work."""
        matmul, slicer = self._matmul, Slicer(lambda tile, _: isinstance(tile, _CHEAP))
        varies = [any(_varies(x.tile, axis, _MAX_DEPTH) for x in self._masks) for axis in range(len(matmul.shape))]
        box = tuple(x if varies[n] or n >= len(varies) - 2 else Side(ZERO, 1) for n, x in enumerate(whole_box(matmul)))
        masks = [(slicer.slice(tile, box), shows) for tile, shows in self._masks]
        self.ahead += slicer.nodes
        tests = (
            x if shows else self._apply("not", x) if x.dtype is BOOL else self._apply("eq", x, 0) for x, shows in masks
        )
        shown = functools.reduce(functools.partial(self._apply, "and"), tests)
        place = self._emit(ir.Position, INT32, shown, ir.axes(shown.shape)[-1])
        first = self._reduce("min", self._apply("where", shown, place, INT32.int_range[1]), -1)
        end = self._reduce("max", self._apply("where", shown, self._apply("add", place, 1), 0), -1)
        may_skip, count = self._apply("gt", end, 0), self._emit(ir.Position, INT32, end, ZERO + matmul.shape[-1])
        for factor in dict.fromkeys(map(_viewed, self._factors)):
            sizes = self._apply("abs", factor if factor.dtype is FP32 else self._emit(ir.Cast, FP32, factor, factor))
            is_moderate = self._apply("le", self._reduce_all("max", sizes), _LARGEST)
            may_skip = self._apply("and", may_skip, self._spread(is_moderate, end))
        ends = self._apply("where", may_skip, first, 0), self._apply("where", may_skip, end, count)
        column = ir.Tile(INT32, (*matmul.shape[:-1], 1), (*matmul.valid[:-1], ONE))
        return [self._spread(each, column) for each in ends]

    def _emit(self, kind: type[ir.Tile], dtype: DataType, like: ir.Tile, *fields: object) -> ir.Tile:
        self._nodes.append(tile := kind(dtype, like.shape, like.valid, *fields, loc=self._matmul.loc))
        return tile

    def _apply(self, opcode: str, first: ir.Tile, *others: ir.Tile | float) -> ir.Tile:
        dtype = next(x.dtype for x in reversed([first, *others]) if isinstance(x, ir.Tile))
        rest = (x if isinstance(x, ir.Tile) else self._emit(ir.Fill, dtype, first, x) for x in others)
        return self._emit(
            ir.Elementwise, BOOL if opcode in ("eq", "gt", "le") else dtype, first, opcode, (first, *rest)
        )

    def _reduce(self, combiner: str, source: ir.Tile, axis: int) -> ir.Tile:
        shape, valid = list(source.shape), list(source.valid)
        shape[axis], valid[axis] = 1, ONE
        like = ir.Tile(source.dtype, tuple(shape), tuple(valid))
        return self._emit(ir.Reduce, source.dtype, like, combiner, source, axis % len(shape))

    def _spread(self, tile: ir.Tile, like: ir.Tile) -> ir.Tile:
        """Returns `tile` broadcast to the extents of `like`. It has the same rank, or one element."""
        index = tuple(ZERO if size == 1 else ir.axes(like.shape)[axis] for axis, size in enumerate(tile.shape))
        return self._emit(ir.Remap, tile.dtype, like, tile, index)

    def _reduce_all(self, combiner: str, tile: ir.Tile) -> ir.Tile:
        for axis in reversed(range(len(tile.shape))):
            tile = tile if tile.shape[axis] == 1 else self._reduce(combiner, tile, axis)
        return tile


def _is_along_rows(reduce: ir.Reduce, combiner: str) -> bool:
    return reduce.combiner == combiner and reduce.axis == len(reduce.shape) - 1


def _viewed(tile: ir.Tile) -> ir.Tile:
    """Returns what `tile` is a view of, which is quicker to read unless it is far larger."""
    is_view = isinstance(tile, ir.Remap) and tile.source.elements <= 4 * tile.elements
    return _viewed(tile.source) if is_view and isinstance(tile, ir.Remap) else tile


def _attached(tile: ir.Tile) -> ir.Tile:
    is_detach = isinstance(tile, ir.Bitcast) and tile.source.dtype is tile.dtype
    return _attached(operands(tile)[0]) if is_detach else tile


def _number(tile: ir.Tile) -> float | None:
    match tile := _attached(tile):
        case ir.Remap(source=source) if source.is_full and set(tile.index) == {ZERO}:
            return _number(source)
    return tile.value if isinstance(tile, ir.Fill) else None


def _hides(tile: ir.Tile) -> bool:
    return (value := _number(tile)) is not None and value <= _HIDDEN


def _is_bias(tile: ir.Tile, depth: int = _MAX_DEPTH) -> bool:
    """Whether each element of `tile` is zero, or so low that it hides a key."""
    match tile := _attached(tile):
        case ir.Fill():
            return tile.value == 0 or tile.value <= _HIDDEN
        case ir.Remap(source=source) | ir.Cast(source=source, rounding=Rounding.EVEN, saturate=False) if (
            tile.dtype.bits >= 16 and tile.dtype.is_float
        ):
            return depth > 0 and _is_bias(source, depth - 1)
        case ir.Elementwise(opcode="where" | "add" | "min", operands=(*_, first, second)):
            return depth > 0 and _is_bias(first, depth - 2) and _is_bias(second, depth - 2)
    return False


def _is_scaled(scores: ir.Tile, matmul: ir.Matmul) -> bool:
    match scores:
        case ir.Elementwise(opcode="mul" | "div", operands=(source, scale)) if source is matmul:
            return 1 / _LARGEST <= abs(_number(scale) or 0) <= _LARGEST
    return scores is matmul


def _masks_of(scores: ir.Tile, matmul: ir.Matmul) -> list[Mask] | None:
    """Returns the masks that make `scores` of the scaled matmul. None if something else is done to it."""
    match scores:
        case _ if _is_scaled(scores, matmul):
            return []
        case ir.Elementwise(opcode="where", operands=(mask, first, second)) if _hides(first) or _hides(second):
            found, rest = Mask(mask, _hides(second)), first if _hides(second) else second
        case ir.Elementwise(opcode="add", operands=(rest, bias)) if _is_bias(bias):
            found = Mask(bias, False)
        case _:
            return None
    others = _masks_of(rest, matmul)
    return None if others is None else [*others, found]


def _of_rows(tile: ir.Tile) -> ir.Tile | None:
    """Returns the statistic of each row that `tile` spreads along it, without a bound that only hidden keys meet."""
    if not isinstance(tile, ir.Remap) or tile.index != (*ir.axes(tile.shape)[:-1], ZERO):
        return None
    match statistic := _attached(tile.source):
        case ir.Elementwise(opcode="max", operands=(unbounded, bound)) if _hides(bound):
            return unbounded
    return statistic


def _zero_where_hidden(top: ir.Reduce, chain: Collection[ir.Tile]) -> set[ir.Tile]:
    """Returns the exponentials of the scores less their maximum, and the tiles that keep their zeros."""
    exponentials, found = set[ir.Tile](), set[ir.Tile]()
    for tile in chain:
        match tile:
            case ir.Elementwise(opcode="exp", operands=(ir.Elementwise(opcode="sub", operands=(scores, shift)),)):
                if scores is top.source and _of_rows(shift) is top:
                    exponentials.add(tile)
                    found.add(tile)
            case ir.Elementwise(opcode="div", operands=(weights, divisor)) if weights in found:
                total = _of_rows(divisor)
                if isinstance(total, ir.Reduce) and _is_along_rows(total, "add") and total.source in exponentials:
                    found.add(tile)
            case ir.Cast(source=source) if source in found and tile.dtype.is_float and tile.dtype.bits >= 16:
                found.add(tile)
    return found


def _varies(tile: ir.Tile, axis: int, depth: int) -> bool:
    """Whether `tile` may change along `axis`."""
    var = ir.axis(axis, tile.shape[axis])
    match tile:
        case ir.Fill() | ir.Position():
            return isinstance(tile, ir.Position) and var in tile.value.vars
        case ir.Remap(lookups=()):
            return any(var in at.vars for at in tile.index)
    return not isinstance(tile, ir.Pointwise) or not depth or any(_varies(x, axis, depth - 1) for x in operands(tile))
