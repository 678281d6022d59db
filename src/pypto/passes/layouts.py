"""Chooses the layout of each tile: its last axis becomes the one along which what it is made from lies in memory.

A convolution is recorded as `weights @ windows`, with the channels first. Here it becomes `windows.T @ weights.T`,
whose result has the channels last. Norms, activations, pools and depthwise convolutions are then done in that order,
and so is the next convolution, so a network is transposed only at its end. A matmul still adds its terms in order.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from pypto.ir import nodes as ir
from pypto.ir.bounds import unproved, within
from pypto.ir.dtype import FP32
from pypto.ir.expr import ZERO, Expr, Var, as_exprs, proves_nonneg
from pypto.ir.extents import nominal
from pypto.ir.location import NOWHERE
from pypto.ir.traverse import BlockRewriter, operands, with_operands
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.tuning import Tuning

T = TypeVar("T")

MIN_COLUMNS = 16  # of an axis that is made the last. Fewer would leave the vectors part empty
_MAX_DEPTH = 8  # of arithmetic on positions and broadcasts, which is repeated in each layout that reads it

Margins = tuple[tuple[int, int], ...]  # for each axis, how far an index reaches before its start and past its end


class InsideRemap(ir.Remap):
    """A remap that is composed of others which read only inside their sources."""

    is_inside = True


class Origin(NamedTuple):
    """A tile as `base[at]`. `axis` is the tile's own that runs along the rows of `base`, if one does."""

    base: ir.Tile
    at: ir.Index
    axis: int | None


def choose_layouts(program: ir.Program, _: Tuning) -> ir.Program:
    body = (chooser := _Chooser(program.body)).block(program.body)
    return remove_dead_code(dataclasses.replace(program, body=body)) if chooser.has_changed else program


class _Chooser(BlockRewriter):
    """Every tile keeps a copy in its own order, for readers that need that. Most turn out dead."""

    def __init__(self, body: ir.Block) -> None:
        super().__init__()
        self.has_changed = False
        self._origins: dict[ir.Tile, Origin] = {}
        self._moved: set[ir.Tile] = set()  # the tiles that this pass has laid out
        self._depths: dict[ir.Tile, int] = {}  # of the tiles that suit any layout
        self._made: dict[Hashable, ir.Tile] = {}
        self._nodes: ir.Block = []  # that take the place of the node at `_loc`
        self._loc = NOWHERE
        self._margins: dict[ir.Tile, list[Margins]] = defaultdict(list)  # shifted views share one padded copy
        for node in ir.walk(body):
            if _is_view(node) and isinstance(node, ir.Remap) and not node.is_inside and (margins := _margins(node)):
                self._margins[node.source].append(margins)

    def rewrite(self, original: ir.Node) -> ir.Block:
        node = result = self.copy(original)
        if not isinstance(original, ir.Tile) or not isinstance(node, ir.Tile) or not node.is_full:
            return [node]
        self._nodes, self._loc = [], node.loc
        if isinstance(node, ir.Matmul):
            result = self._transposed_matmul(node) or node
        elif isinstance(node, ir.Remap) and isinstance(original, ir.Remap) and _is_view(node):
            result = self._view(node, self._margins[original.source])
        elif isinstance(node, ir.Pointwise | ir.Reduce | ir.Concat):
            result = self._arithmetic(node)
        elif isinstance(node, ir.Fill | ir.Position):
            self._depths[node] = 0
        if result is node or (self._nodes and result not in self._nodes):
            return [*self._nodes, node]
        self.renamed.objects[original], self.has_changed = result, True
        return self._nodes

    def _origin_of(self, tile: ir.Tile) -> Origin:
        return self._origins.get(tile) or Origin(tile, ir.axes(tile.shape), len(tile.shape) - 1)

    def _once(self, key: Hashable, make: Callable[[], ir.Tile]) -> ir.Tile:
        if (tile := self._made.get(key)) is None or (tile not in self.ahead and tile not in self._nodes):
            self._made[key] = tile = make()
            self._nodes.append(tile)
        return tile

    def _remap(self, source: ir.Tile, shape: ir.Shape, index: ir.Index, kind: type[ir.Remap] = InsideRemap) -> ir.Tile:
        if (shape, index) == (source.shape, ir.axes(shape)):
            return source
        types = source.dtype, shape, as_exprs(shape)
        return self._once((source, shape, index), lambda: kind(*types, source, index, loc=self._loc))

    def _reshaped(self, tile: ir.Tile, shape: ir.Shape) -> ir.Tile:
        return self._remap(tile, shape, ir.reshaped(tile.shape, shape))

    def _swapped(self, tile: ir.Tile, first: int, second: int) -> ir.Tile:
        """Returns `tile` in three axes, with its own from `second` on ahead of those from `first` on: a transpose."""
        parts = tile.shape[:first], tile.shape[first:second], tile.shape[second:]
        merged = self._reshaped(tile, shape := tuple(map(math.prod, parts)))
        return self._remap(merged, ir.swapped(shape), ir.swapped(ir.axes(ir.swapped(shape))))

    def _in_own_order(self, moved: ir.Tile, axis: int) -> ir.Tile:
        """Returns the tile that is `moved` with its last axis back at `axis`."""
        shape = (*moved.shape[:axis], moved.shape[-1], *moved.shape[axis:-1])
        index = _moved_last(ir.axes(shape), axis)
        if axis == len(shape) - 2 or shape[axis] == 1:
            tile = self._remap(moved, shape, index)
        else:
            tile = self._reshaped(self._swapped(moved, axis, len(shape) - 1), shape)
        inner = self._origin_of(moved)
        self._origins[tile] = Origin(inner.base, _composed(inner.at, moved.shape, index), axis)
        return tile

    def _with_last(self, tile: ir.Tile, axis: int) -> ir.Tile:
        """Returns `tile` with `axis` moved to the end."""
        shape = _moved_last(tile.shape, axis)
        *others, last = ir.axes(shape)
        place = (*others[:axis], last, *others[axis:])
        if tile in self._depths and tile not in self._origins:
            parts = [self._with_last(each, axis) for each in operands(tile)]
            changes = {"value": _composed((tile.value,), tile.shape, place)[0]} if isinstance(tile, ir.Position) else {}
            return self._once((tile, axis), lambda: _in_shape(with_operands(tile, parts), shape, **changes))
        base, index, _ = self._origin_of(tile)
        index = _composed(index, tile.shape, place)
        along = [n for n, at in enumerate(index) if at == last != ZERO]
        if tile in self._depths and along and math.prod(base.shape[along[0] + 1 :]) != 1:  # a depthwise filter's taps
            n = along[0]
            index = ir.flatten(index[:n], base.shape[:n]), ir.flatten(index[n + 1 :], base.shape[n + 1 :]), last
            base = self._swapped(base, n, n + 1)
        return self._remap(base, shape, index)

    def _view(self, node: ir.Remap, margins: Sequence[Margins]) -> ir.Tile:
        source, index = node.source, node.index
        if not node.is_inside and unproved(within(index, source.valid)):
            axis = self._origin_of(source).axis
            if axis is None or axis == len(source.shape) - 1 or not _margins(node):
                return node
            source, index = self._padded(source, index, _widest(margins), axis)
        inner = self._origin_of(source)
        if any(at.is_large for at in inner.at):  # as after many reshapes
            return node
        view = Origin(inner.base, _composed(inner.at, source.shape, index), _axis_through(node, inner.axis))
        self._origins[node], last = view, len(node.shape) - 1
        if source in self._depths or not set(_long_axes(node)) <= {var for at in index for var in at.vars}:
            self._depths[node] = 0
        elif view.axis == last and inner.axis != len(source.shape) - 1:  # two transposes cancel
            self._origins[tile := self._remap(view.base, node.shape, view.at)] = view
            return tile
        elif view.axis is not None and view.axis < last - 1 and _is_transpose(node, view.axis):
            return self._in_own_order(self._with_last(node, view.axis), view.axis)  # which is done in blocks
        return node

    def _padded(self, tile: ir.Tile, index: ir.Index, margins: Margins, axis: int) -> tuple[ir.Tile, ir.Index]:
        """Returns `tile` amid zeros, laid out with `axis` last, and `index` into that."""
        moved = tile if axis == len(tile.shape) - 1 else self._with_last(tile, axis)
        shape = tuple(size + sum(pair) for size, pair in zip(moved.shape, _moved_last(margins, axis), strict=True))
        inside = tuple(at - pair[0] for at, pair in zip(ir.axes(shape), _moved_last(margins, axis), strict=True))
        padded = self._remap(moved, shape, inside, ir.Remap)
        shifted = tuple(at + before for at, (before, _) in zip(index, margins, strict=True))
        self._moved.add(padded)
        return padded if moved is tile else self._in_own_order(padded, axis), shifted

    def _arithmetic(self, node: ir.Tile) -> ir.Tile:
        parts, last = operands(node), len(node.shape) - 1
        views = [self._origin_of(each) for each in parts if each not in self._depths]
        if not views and isinstance(node, ir.Pointwise):
            if (depth := 1 + max(map(self._depths.__getitem__, parts))) <= _MAX_DEPTH:
                self._depths[node] = depth
            return node
        if len(axes := {view.axis for view in views}) != 1 or (axis := axes.pop()) is None or axis == last:
            return node
        is_wide = nominal(parts[0].shape[axis]) >= MIN_COLUMNS and math.prod(parts[0].shape[axis + 1 :]) != 1
        is_wide &= not all(_is_load(view.base) for view in views)
        if not (is_wide or any(view.base in self._moved for view in views)) or not all(x.is_full for x in parts):
            return node
        moved = with_operands(node, [self._with_last(each, axis) for each in parts])
        order = _moved_last(tuple(range(last + 1)), axis)
        changes = {"axis": order.index(node.axis)} if isinstance(node, ir.Reduce | ir.Concat) else {}
        self._nodes.append(moved := _in_shape(moved, _moved_last(node.shape, axis), **changes))
        self._moved.add(moved)
        return self._in_own_order(moved, axis)

    def _transposed_matmul(self, node: ir.Matmul) -> ir.Tile | None:
        """Returns `a @ b` as `(b.T @ a.T).T`, if `b` is an image's windows, or its pixels with the channels last."""
        if node.b.dtype is not FP32 or not (node.a.is_full and node.b.is_full) or nominal(node.shape[-2]) < MIN_COLUMNS:
            return None
        (weights, taps, _), b, (image, index, axis) = self._origin_of(node.a), node.b, self._origin_of(node.b)
        margins = None
        if (
            isinstance(image, ir.Remap)
            and image not in self._moved
            and _is_view(image)
            and (margins := _margins(image))
        ):
            index, image = _composed(image.index, image.shape, index), image.source
        *_, k, n = (ir.axis(*each) for each in enumerate(b.shape))
        has_windows = any({k, n} <= at.vars for at in index)
        has_pixels = axis == len(b.shape) - 2 and (image in self._moved or sum(n in at.vars for at in index) > 1)
        is_separable = all(len(atom.vars & {*_long_axes(b)}) <= 1 for at in index for atom, _ in at.terms)
        if not (has_windows or has_pixels) or not is_separable or weights in self._moved:
            return None
        if margins:
            image, index = self._padded(image, index, margins, len(image.shape) - 1)
        # Images that share their weights become the rows of one matmul.
        *batch, channels, pixels = node.shape
        shared = 1 if batch and not any(ir.axis(0, batch[0]) in at.vars for at in taps) else 0
        kept, images, depth = tuple(batch[shared:]), math.prod(batch[:shared]), b.shape[-2]
        *at, row, step = ir.axes(a_shape := (*kept, images * pixels, depth))
        which, pixel = (row // pixels, row % pixels) if images != 1 else (ZERO, row)
        left = self._remap(image, a_shape, _composed(index, b.shape, (*[which] * shared, *at, step, pixel)))
        *at, step, column = ir.axes(b_shape := (*kept, depth, channels))
        right = self._remap(weights, b_shape, _composed(taps, node.a.shape, (*[ZERO] * shared, *at, column, step)))
        shape = (*kept, images * pixels, channels)
        self._nodes.append(matmul := ir.Matmul(node.dtype, shape, as_exprs(shape), left, right, loc=node.loc))
        self._moved.add(matmul)
        *at, pixel, column = ir.axes(shape := ir.swapped(node.shape))
        place = (*at[shared:], (at[0] * pixels if shared else ZERO) + pixel, column)
        self._origins.setdefault(moved := self._remap(matmul, shape, place), Origin(matmul, place, len(shape) - 1))
        return self._in_own_order(moved, len(shape) - 2)


def _is_view(node: ir.Node) -> bool:
    return isinstance(node, ir.Remap) and not node.lookups and node.is_full and node.source.is_full


def _is_transpose(view: ir.Remap, axis: int) -> bool:
    is_permutation = set(view.index) == set(ir.axes(view.shape)) and Counter(view.shape) == Counter(view.source.shape)
    return is_permutation and 1 not in (view.shape[axis], math.prod(view.shape[axis + 1 :]))


def _is_load(tile: ir.Tile) -> bool:
    return _is_load(tile.source) if isinstance(tile, ir.Remap) else isinstance(tile, ir.Load)


def _long_axes(tile: ir.Tile) -> list[Var]:
    return [ir.axis(number, extent) for number, extent in enumerate(tile.shape) if extent != 1]


def _moved_last(values: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return (*values[:axis], *values[axis + 1 :], values[axis])


def _composed(index: ir.Index, shape: ir.Shape, position: ir.Index) -> ir.Index:
    """Returns `index`, which is over the axes of `shape`, at `position`."""
    values = ir.bind_axes(shape, position)
    return tuple(at.substitute(values) for at in index)


def _in_shape(tile: ir.Tile, shape: ir.Shape, **changes: object) -> ir.Tile:
    return dataclasses.replace(tile, shape=shape, valid=as_exprs(shape), **changes)  # type: ignore[arg-type]


def _axis_through(view: ir.Remap, axis: int | None) -> int | None:
    """Returns the axis of `view` along which that of its source mostly goes up by one, if there is one."""
    if axis is None or view.source.shape[axis] == 1:
        return (
            axis if len(view.shape) == len(view.source.shape) and axis is not None and view.shape[axis] == 1 else None
        )
    entry, origin = view.index[axis], ir.bind_axes(view.shape, [ZERO] * len(view.shape))
    for number, size in reversed([*enumerate(view.shape)]):
        if size != 1 and entry.substitute(origin | {ir.axis(number, size): ZERO + 1}) == entry.substitute(origin) + 1:
            return number
    return None


def _margins(view: ir.Remap) -> Margins | None:
    """Returns how far `view` reaches outside its source. None if that is unknown, or more than the source's size."""
    margins = []
    for at, extent in zip(view.index, view.source.shape, strict=True):
        widths = range((extent if isinstance(extent, int) else 0) + MIN_COLUMNS + 1)
        before, after = (_shortfall(room, widths) for room in within((at,), as_exprs([extent])))
        if len(widths) in (before, after):
            return None
        margins.append((before, after))
    return tuple(margins)


def _shortfall(room: Expr, widths: range) -> int:
    return bisect.bisect_left(widths, True, key=lambda width: proves_nonneg(room + width))


def _widest(margins: Sequence[Margins]) -> Margins:
    return tuple((max(x for x, _ in pairs), max(y for _, y in pairs)) for pairs in zip(*margins, strict=True))
