"""Lets an operation ask how far a tile holds data, which is less than its valid shape once padding was made valid.

The answers are filled in when the trace ends, by `passes/padding/`.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var
from pypto.ir.extents import largest
from pypto.ir.nodes import Index, Tile
from pypto.ir.traverse import operands
from pypto.language.recording import current, emit
from pypto.passes.padding.indexing import exposes
from pypto.passes.padding.markers import AllData, DataExtent, NoHoles, SameData, SameLength
from pypto.passes.padding.windows import axes_in

_is_declaring = contextvars.ContextVar("is_declaring", default=True)


def data_extents(tile: Tile, is_tight: bool = False) -> Index:
    """Returns how far `tile` holds data on each axis. If `is_tight`, a mask of holes is searched for its end."""

    def asked(axis: int) -> Expr:
        register = ir.Register("data", 0, largest(tile.shape[axis]))
        return emit(DataExtent(Var(register.name, 0, tile.shape[axis]), register, tile, axis, is_tight)).var.expr

    suspects = _suspect_axes(tile)
    return tuple(asked(axis) if axis in suspects else valid for axis, valid in enumerate(tile.valid))


def unbroken(tile: Tile, axes: Sequence[int]) -> Tile:
    """Returns `tile`, valid up to the end of its data. The call raises if the data has a gap along one of `axes`."""
    if not _suspect_axes(tile):
        return tile
    corner = _revalidated(tile, data_extents(tile, is_tight=True))
    emit(NoHoles(corner, tuple(axes)))
    return corner


def trimmed(tile: Tile) -> Tile:
    """Returns `tile`, valid only where it holds data. The call raises if that is no corner of it."""
    corner = unbroken(tile, range(len(tile.shape)))
    return tile if corner is tile else _all_data(corner, is_checked=True)


def padded_like(tile: Tile, *sources: Tile, adds_zeros: bool = False) -> Tile:
    """Marks `tile`, which is `sources` with a number in some elements, as holding data only where they all do."""
    if axes := frozenset[int]().union(*map(_suspect_axes, sources)):
        emit(SameData(tile := _revalidated(tile, tile.valid), sources, adds_zeros))
        current().state(_SuspectAxes)[tile] = axes
    return tile


def declared(tile: Tile) -> Tile:
    """Marks all the valid elements of `tile` as data, since the program has stated its valid shape."""
    if _is_declaring.get() and (_suspect_axes(tile) or not (tile.is_full or isinstance(tile, ir.Load))):
        return _all_data(_revalidated(tile, tile.valid))
    return tile


@contextlib.contextmanager
def declaring_nothing() -> Iterator[None]:
    """Turns `declared` off, inside an operation that hands valid shapes of its own to other operations."""
    token = _is_declaring.set(False)
    try:
        yield
    finally:
        _is_declaring.reset(token)


def _revalidated(source: Tile, valid: Index) -> Tile:
    """Returns a new node with the elements of `source`, for a marker to refer to."""
    return emit(ir.Remap(source.dtype, source.shape, valid, source, ir.axes(source.shape)))


def _all_data(tile: Tile, is_checked: bool = False) -> Tile:
    emit(AllData(tile, is_checked))
    current().state(_SuspectAxes)[tile] = frozenset()
    return tile


def require_same_length(a: Tile, axis: int, b: Tile, other_axis: int) -> None:
    """Makes the call raise unless the two hold as much data along these axes, or one of them is always whole."""
    axes = axis % len(a.shape), other_axis % len(b.shape)
    if a.valid[axis] != b.valid[other_axis] or axes[0] in _suspect_axes(a) or axes[1] in _suspect_axes(b):
        emit(SameLength((a, b), axes))


class _SuspectAxes(dict[Tile, frozenset[int]]):
    """The answers that `_suspect_axes` has for one kernel."""


def _suspect_axes(tile: Tile) -> frozenset[int]:
    """Returns the axes that may have padding among their valid elements, as far as the nodes recorded so far show."""
    known, pending = current().state(_SuspectAxes), [tile]
    while pending:  # a stack of our own, since a chain of operands can be as long as the program
        if (top := pending[-1]) in known:
            pending.pop()
        elif missing := [each for each in operands(top) if each not in known]:
            pending += missing
        else:
            axes = _inherited(top, [known[each] for each in operands(top)])
            known[top] = frozenset(axis for axis in axes if top.shape[axis] > 1)
    return known[tile]


def _inherited(tile: Tile, given: list[frozenset[int]]) -> set[int]:
    rank = len(tile.shape)
    match tile:
        case ir.Load() if not tile.ref.buffer.is_external:  # a later write may bring padding round a loop
            return {axis for axis, size in enumerate(tile.shape) if isinstance(size, int)}
        case ir.Remap(source=source):
            found = set[int]().union(*given[1:])
            for number, at in enumerate(tile.index):
                is_partial = not tile.zero_outside and source.valid[number] != ex.as_expr(source.shape[number])
                if number in given[0] or (is_partial and exposes(tile, at, source.valid[number], lambda expr: expr)):
                    found.update(axes_in(at, tile.shape))
            return found
        case ir.Matmul():
            return {*(given[0] - {rank - 1}), *(given[1] - {rank - 2})}
    return set[int]().union(*given)
