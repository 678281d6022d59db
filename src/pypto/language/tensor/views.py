"""Views: tensors whose elements are those of another, their *base*.

Every view begins as a snapshot with a `Link` to its base. One that a PyTorch spelling makes or updates is *shared*: it
is read from the base at each use, and its writes go there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from pypto.error import runtime_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, as_exprs
from pypto.ir.extents import reshape_runs, shape_of
from pypto.ir.location import Location
from pypto.ir.nodes import Index, Shape, Tile
from pypto.language import grad_modes, tiles
from pypto.language.regions import Region
from pypto.language.tensor.storage import Storage
from pypto.language.tensor.variable import Variable

Strides = tuple[int, ...]  # as torch would have them, in elements

_DYNAMIC_EXTENT = 10_007  # a prime, so that no stride through a dynamic axis continues another by chance


@dataclass(eq=False)
class Link:
    """Where the elements of `tile` lie in the base. There is no `index` if they are of another size."""

    tile: Tile
    index: Index | None
    strides: Strides
    base_type: tuple[DataType, Index]
    birth: int  # by the recorder's clock
    region: Region
    loc: Location
    is_loaded: bool  # from the base at `index`, and not made from all of it
    is_shared: bool = False
    is_detached: bool = False  # no gradient flows back through it
    stops: ir.Stops = None  # if so, whether a tangent still does
    is_pinned: bool = False  # it has been read from the base, so a loop may bring it the base's later writes

    @property
    def exprs(self) -> list[Expr]:
        return [*(self.index or ()), *self.tile.valid]

    def in_base(self, shape: Shape, valid: Index, index: Index) -> tuple[Index, Index]:
        """Returns the valid extents within the view, and the index in the base, of an access of the view at `index`."""
        assert self.index is not None
        clipped, own, bounds = list(valid), ir.axes(shape), list[Expr]()
        for at, end in zip(index, self.tile.valid, strict=True):
            walk, start = at.split(frozenset(ir.bind_axes(shape, own)))
            if walk in own and walk != ex.ZERO and not any(isinstance(var, ir.Lookup) for var in start.vars):
                axis = own.index(walk)
                clipped[axis] = ex.minimum(clipped[axis], ex.maximum(end - start, 0))
                bounds.append(at)
            else:
                bounds += [at, end - 1 - at]
        first, *rest = (each.substitute(ir.bind_axes(self.tile.shape, index)) for each in self.index)
        is_inside = ex.minimum(1, *map(ex.is_nonneg, bounds))
        return tuple(clipped), (ex.select(is_inside, first, ex.as_expr(-1)), *rest)

    def refuse(self, what: str) -> NoReturn:
        runtime_error(f"{what}. The view was made at {self.loc}: make it again here, or work on its `clone()`")


def index_in(tile: Tile, read: Tile) -> Index | None:
    """Returns where each element of `tile` lies in `read`, from which it was made by moving elements."""
    index = ir.axes(tile.shape)
    while tile is not read:
        if isinstance(tile, ir.Remap):
            index = tuple(at.substitute(ir.bind_axes(tile.shape, index)) for at in tile.index)
        elif not isinstance(tile, ir.Bitcast):
            return None
        tile = tile.source
    return index


def _typical(shape: Sequence[ex.Like]) -> list[int]:
    extents = as_exprs(shape)
    values = dict.fromkeys((var for each in extents for var in each.vars), ex.as_expr(_DYNAMIC_EXTENT))
    return [each.substitute(values).const or _DYNAMIC_EXTENT * (not each.is_const) for each in extents]


def contiguous_strides(shape: Sequence[ex.Like]) -> Strides:
    extents = _typical(shape)
    return tuple(math.prod(extents[axis + 1 :]) for axis in range(len(extents)))


def is_contiguous(link: Link) -> bool:
    pairs = zip(link.tile.shape, link.strides, contiguous_strides(link.tile.shape), strict=True)
    return all(extent == 1 or stride == dense for extent, stride, dense in pairs)


def strides_of(shape: Shape, index: Index | None, base_shape: Index, base: Strides) -> Strides | None:
    """Returns the strides of a view of a base with these. None for a reshape that torch could only do by copying."""
    if index is None:
        return (*base[:-1], 1)
    slopes = [[at.slope(ir.axis(axis, extent)) for at in index] for axis, extent in enumerate(shape)]
    if all(slope is not None for row in slopes for slope in row):
        return tuple(sum((slope or 0) * stride for slope, stride in zip(row, base, strict=True)) for row in slopes)
    old, new, strides = _typical(base_shape), _typical(shape), [0] * len(shape)
    for olds, news in reshape_runs(shape_of(base_shape), shape):
        if any(base[outer] != base[inner] * old[inner] for outer, inner in itertools.pairwise(olds)):
            return None
        for axis in news:
            strides[axis] = base[olds[-1]] * math.prod(new[later] for later in news if later > axis)
    return tuple(strides)


class SharedView(Storage):
    """A shared view as it is now. It is only read: `Contents` sends its writes to the base."""

    def __init__(self, link: Link, base: Storage) -> None:
        self.name, self.recorder, self._link, self._base = base.name, base.recorder, link, base

    @property
    def dtype(self) -> DataType:
        return self._link.tile.dtype

    @property
    def shape(self) -> Index:
        return as_exprs(self._link.tile.shape)

    def valid(self) -> Index:
        return self._link.tile.valid

    def read(self) -> Tile:
        """Records what was recorded when the view was made, which is the form that the passes know."""
        link, base = self._link, self._base
        assert link.index is not None
        place = link.tile.shape, link.tile.valid, link.index
        tile = base.load(*place) if link.is_loaded else tiles.remap(tiles.cast(base.read(), base.dtype), *place)
        tile = tiles.bitcast(tile, self.dtype)
        return grad_modes.stopped(tile, link.stops) if link.is_detached else tile

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        return tiles.remap(self.read(), shape, valid, index, lookups)

    def element(self, index: Index) -> Expr:
        if self.dtype is not self._base.dtype:
            return self._copy().element(index)
        return self._base.element(self._link.in_base((1,), (ex.ONE,), index)[1])

    def alias(self, shape: Index, dtype: DataType) -> Storage:
        return self._copy().alias(shape, dtype)

    def _copy(self) -> Storage:
        return Variable.of(self.read(), self.dtype, self.name)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self._link.refuse("this cannot write through a view")

    store = assign = _refuse
