"""Which elements the key of `t[key]` selects, by PyTorch's rules."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from pypto.error import FeError, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, INT64, UINT8
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.extents import size_of
from pypto.ir.nodes import Index, Tile
from pypto.language import checks, padding, tiles
from pypto.language.ops.gathering import spread
from pypto.language.recording import agree, current, note_extension
from pypto.language.scalars.integers import SymbolicScalar, is_scalar
from pypto.language.scalars.positions import to_expr, to_int
from pypto.language.tensor.tensor import Tensor, ndim, require_tensor, rounded

# An int or a SymbolicScalar, a slice, None, a `Pick`, or a tile of positions or of truth values.
Part: TypeAlias = Any

_LISTS = list, tuple, range, np.ndarray


@dataclass
class Pick:
    """A zero-dimensional index tensor. Like an int, it takes an axis and adds none."""

    tile: Tile


def index_error(message: str) -> NoReturn:
    raise FeError(IndexError(message))


def is_mask(part: Part) -> bool:
    return isinstance(part, Tile) and part.dtype is BOOL


def _is_flag(part: Part) -> bool:
    """Returns whether `part` is a zero-dimensional mask, which selects everything or nothing, on a new axis."""
    return isinstance(part, Pick) and part.tile.dtype is BOOL


def _axes_taken(part: Part) -> int:
    if part is None or part is ... or _is_flag(part):
        return 0
    return len(part.shape) if is_mask(part) else 1


def with_axes(parts: Sequence[Part]) -> Iterator[tuple[Part, int]]:
    """Pairs each part of a key with the first axis that it indexes."""
    return zip(parts, itertools.accumulate(map(_axes_taken, parts), initial=0), strict=False)


def is_box(parts: Sequence[Part]) -> bool:
    """Returns whether the key is one of PyPTO's own."""
    return all(is_scalar(part) or (isinstance(part, slice) and step_of(part) == 1) for part in parts)


def parts_of(key: object, shape: Index) -> list[Part]:
    """Returns the key, checked, with `...` and missing axes written out as `:`."""
    if isinstance(key, list) and any(isinstance(x, list | tuple | Tensor | slice | None) for x in key):
        type_error("PyTorch reads this list as one index for each axis. Write a tuple, as in `t[rows, columns]`")
    parts = [_checked(part) for part in (key if isinstance(key, tuple) else (key,))]
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    missing = len(shape) - sum(map(_axes_taken, parts))
    if len(ellipses) > 1 or missing < 0:
        index_error(f"a tensor of {len(shape)} axes takes at most that many indices, and one `...`")
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap : gap + 1] = [slice(None)] * missing
    return [_listed(x, shape[axis]) if isinstance(x, _LISTS) else x for x, axis in with_axes(parts)]


def _checked(part: object) -> Part:
    if part is None:
        note_extension("new_axis")
    elif isinstance(part, slice):
        if step_of(part) > 1:
            note_extension("step")
    elif isinstance(part, _LISTS):
        note_extension("list_index")
    elif part is not ... and (isinstance(part, bool | float | str) or not is_scalar(part)):
        return _index_tile(part)
    return part


def _index_tile(index: Any) -> Tile | Pick:
    if not hasattr(index, "shape"):
        type_error(f"an index is an integer, a slice, None, `...`, a list or a tensor, not {type(index).__name__}")
    dtype = require_tensor(index, "an index").dtype
    if dtype is UINT8:
        type_error("PyTorch takes a UINT8 index for a mask. For positions, use `pypto.cast(index, pypto.DT_INT32)`")
    if not dtype.is_int and dtype is not BOOL:
        type_error(f"an index must hold integers, not {dtype.label}. Use `pypto.cast(index, pypto.DT_INT32)`")
    note_extension("mask_index" if dtype is BOOL else "tensor_index")
    return rounded(index) if ndim(index) else Pick(rounded(index))


def _listed(entries: object, extent: Expr) -> Tile:
    """Returns a list in a key as a tile of positions. A list of truth values gives the positions of the true ones."""
    table = np.array(entries, dtype=object)
    if table.size and all(isinstance(entry, bool | np.bool_) for entry in table.flat):
        if table.ndim > 1 or ex.as_expr(len(table)) != extent:
            index_error(f"a list of truth values needs one for each of the {extent} positions of its axis")
        table = np.flatnonzero(table)
    if not table.size:
        value_error("the list selects nothing, and a tensor cannot be empty")
    places = [to_expr(entry, "each entry of a list that is an index") for entry in table.flat]
    for at in places:
        if at.is_const and not -extent.high <= at.const < extent.high:
            index_error(f"the index {at} is out of range for an axis of size {extent}")
    runs = [tiles.cast(run, INT64) for run in _progressions(places)]
    return tiles.reshape(runs[0] if len(runs) == 1 else tiles.concat(runs, 0), table.shape or (1,))


def _progressions(places: Sequence[Expr]) -> Iterator[Tile]:
    """Yields a tile for each run of evenly spaced entries, since the IR has no table of constants."""
    first = 0
    while first < len(places):
        end = min(first + 2, len(places))
        step = places[end - 1] - places[first]
        while end < len(places) and places[end] - places[end - 1] == step:
            end += 1
        shape = (end - first,)
        yield tiles.position(places[first] + step * ir.axes(shape)[0], shape)
        first = end


def step_of(part: slice) -> int:
    step = 1 if part.step is None else to_int(part.step, "the step of a slice")
    if step < 1:
        value_error(f"the step of a slice must be positive, as in PyTorch, not {step}. Reverse with `t.flip(dim)`")
    return step


def from_front(index: object, extent: Expr) -> Expr:
    """Returns an index counted from the front. A negative Python int counts from the end, unlike a SymbolicScalar."""
    at = to_expr(index, "an index")
    return at + extent if at.high < 0 and not isinstance(index, SymbolicScalar) else at


def slice_bound(bound: object, default: Expr, extent: Expr, is_clamped: bool) -> Expr:
    """Returns a slice's bound counted from the front. If `is_clamped`, one that counts from the end stops at 0."""
    if bound is None:
        return default
    at = from_front(bound, extent)
    return ex.maximum(at, 0) if is_clamped and not isinstance(bound, SymbolicScalar) else at


def may_count_back(part: Part) -> bool:
    """Returns whether a part of a key may hold a position that counts from the end."""
    if isinstance(part, slice):
        return may_count_back(part.start) or may_count_back(part.stop)
    is_int = is_scalar(part) and not isinstance(part, SymbolicScalar)
    return isinstance(part, Tile | Pick) or (is_int and to_expr(part).high < 0)


def fitted_length(count: Expr, length: Expr) -> Expr:
    """Returns the `count` of elements that a slice selects. The call raises if its tile's `length` is less."""
    message = "this slice selects ", count, " elements of a partial tile, and only ", length, " of a whole one"
    checks.require(ex.at_most(count, length), IndexError, *message, ". Count both bounds from the same end")
    return ex.clamp(count, length)


def _wrapped(at: Expr, extent: Expr) -> Expr:
    return ex.select(ex.is_nonneg(at), at, at + extent)


def _checked_position(at: Expr, axis: int, extent: Expr, end: Expr) -> Expr:
    """Returns the position of an int in a key that only PyTorch has. The call raises if it is out of range."""
    message = "the index ", at, f" is out of range for axis {axis}, of size ", ex.select(ex.is_nonneg(at), extent, end)
    checks.require(ex.at_most(-end, at) * ex.at_most(at, extent - 1), IndexError, *message)
    return _wrapped(at, end)


class Walk(NamedTuple):
    """One axis of a selection. Only the first `inside` of its `length` positions exist."""

    length: Expr
    inside: Expr
    axis: int | None = None  # of the tensor, unless this is a new axis or one of the index tensors'
    step: int = 1
    is_open: bool = False  # a slice that says only where it starts, as in `t[i:]`


def sliced(part: slice, axis: int, extent: Expr, valid: Expr, end: Expr) -> tuple[Expr, Walk]:
    """Returns where a slice starts, and its walk. Like a plain one, it may overhang, unless it has a step and fits."""
    step, cancelled = step_of(part), current().scalars.intermediates.cancelled

    def bounds(end: Expr, is_clamped: bool) -> tuple[Expr, Expr]:
        return slice_bound(part.start, ZERO, end, is_clamped), slice_bound(part.stop, extent, end, is_clamped)

    def steps(distance: Expr) -> Expr:
        return (ex.maximum(cancelled(distance), 0) + (step - 1)) // step

    (start, stop), (first, last) = bounds(extent, True), bounds(extent, extent.is_const)
    length = steps(last - first)
    if not length.is_const:  # never a tile in PyPTO, so run-time bounds too can have Python's meaning
        start, stop = (ex.maximum(_wrapped(at, extent), 0) for at in (start, stop))
    clamped = steps(ex.minimum(stop, extent) - start)
    if not length.is_const or (step > 1 and clamped.is_const):
        length = clamped
    if end != extent and may_count_back(part):
        start, stop = bounds(end, True)
        fitted_length(steps(ex.minimum(stop, valid := ex.minimum(valid, end)) - start), length)
    start = current().resolved(start)
    inside = current().scalars.bounded(ex.minimum(steps(ex.minimum(stop, valid) - start), length))
    return start, Walk(length, inside, axis, step, part.start is not None and part.stop is None and step == 1)


class Selection:
    """The elements that `parts` pick from a tensor of `shape`, which is valid as far as `valid`.

    Negative positions count from `ends`.
    """

    def __init__(self, parts: Sequence[Part], shape: Index, valid: Index, ends: Index) -> None:
        self._corner: list[Expr] = []
        self.walks: list[Walk] = []
        self.lookups: list[Tile] = []  # these and the mask broadcast to the selection
        self.mask: Tile | None = None
        self.mask_axes = slice(0)
        among: list[int] = []  # for each index tensor, how many walks precede it
        indexed: list[int] = []  # and its axis
        for part in parts:
            axis = len(self._corner)
            if part is None:
                self.walks.append(Walk(ONE, ONE))
            elif isinstance(part, slice):
                start, walk = sliced(part, axis, shape[axis], valid[axis], ends[axis])
                self._corner.append(start)
                self.walks.append(walk)
            elif is_mask(part):
                self._add_mask(part, shape, ends)
            elif _is_flag(part):
                self.mask, self.mask_axes = part.tile, slice(len(self.walks), len(self.walks) + 1)
                self.walks.append(Walk(ONE, ONE))
            elif isinstance(part, Tile | Pick):
                self._corner.append(_wrapped(ir.lookup(len(self.lookups)).expr, ends[axis]))
                self.lookups.append(part if isinstance(part, Tile) else part.tile)
                indexed.append(axis)
                among += [len(self.walks)] * isinstance(part, Tile)
            elif is_box(parts):
                self._corner.append(from_front(part, ends[axis]))
            else:
                self._corner.append(_checked_position(to_expr(part, "an index"), axis, shape[axis], ends[axis]))
        if self.mask:
            if sum(isinstance(part, Tile | Pick) for part in parts) > 1:
                type_error("a mask must be the only tensor in its key. Make one mask of them, or use pypto.where")
            self.mask = spread(self.mask, len(self.walks) - self.mask_axes.stop)
        for index, axis in zip(self.lookups, indexed, strict=True):
            end = ends[axis]
            checks.require_in_range(index, -end, end, f"an index is out of range for axis {axis}, of size ", end)
        if among:
            self._place_lookups(among[0] if among[0] == among[-1] else 0)
        self.is_zero_dim = not self.walks
        self.walks = self.walks or [Walk(ONE, ONE)]  # a tensor has at least one axis

    def _add_mask(self, mask: Tile, shape: Index, ends: Index) -> None:
        mask = padding.unbroken(mask, ())
        axes = range(len(self._corner), len(self._corner) + len(mask.shape))
        covered = [shape[axis] for axis in axes]
        pairs = zip(covered, mask.shape, strict=True)
        if any((x.is_const or not isinstance(size, int)) and not agree(size_of(x), size) for x, size in pairs):
            index_error(f"the mask has shape {list(mask.shape)}, and the axes that it indexes have {covered}")
        for axis, length, size in zip(axes, mask.valid, mask.shape, strict=True):
            if shape[axis].is_const and size > 1:  # a mask or a tensor that is always whole goes with any
                message = "the mask has ", length, f" elements along axis {axis}, and the tensor ", ends[axis]
                is_whole = ex.maximum(ex.is_zero(length - size), ex.is_zero(ends[axis] - size))
                checks.require(ex.maximum(is_whole, ex.is_zero(length - ends[axis])), IndexError, *message)
        self.mask, self.mask_axes = mask, slice(len(self.walks), len(self.walks) + len(axes))
        self.walks += map(Walk, ex.as_exprs(mask.shape), map(ex.minimum, mask.valid, covered), axes)
        self._corner += [ZERO] * len(axes)

    def _place_lookups(self, position: int) -> None:
        """Adds the axes of the index tensors, which broadcast together, to the selection at `position`."""
        shape, valid = tiles.common_extents(self.lookups)
        trailing = len(self.walks) - position
        self.walks[position:position] = map(Walk, ex.as_exprs(shape), valid)
        self.lookups = [spread(each, trailing) for each in self.lookups]

    def index(self, position: Index) -> Index:
        """Returns where in the tensor the element at `position` of the selection lies."""
        index = list(self._corner)
        for walk, at in zip(self.walks, position, strict=True):
            if walk.axis is not None:
                index[walk.axis] += at * walk.step
        return tuple(index)
