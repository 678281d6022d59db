"""Flips, rolls, repeats, borders, windows and diagonals: each is one map of positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr
from pypto.ir.extents import Size
from pypto.language import checks, ops, tiles
from pypto.language.ops.movement import static_extents
from pypto.language.ops.operands import Scalar, axis_of, masked, replaced, require_held
from pypto.language.scalars.integers import SymInt
from pypto.language.scalars.positions import to_expr, to_int, to_size
from pypto.language.tensor.tensor import Tensor, ndim, require_tensor, rounded
from pypto.language.torch_spellings.arguments import Arguments, Dims, listed
from pypto.language.torch_spellings.empties import has_empty_axis, sizes_of
from pypto.language.torch_spellings.pieces import cat, extent_of, narrow, split
from pypto.language.torch_spellings.rules import (
    all_are_zero_dim,
    at_least,
    counts_elements,
    moves_elements,
    never,
    no_sizes_in,
)
from pypto.language.torch_spellings.shapes import (
    axes_of,
    broadcast_tensors,
    flatten,
    movedim,
    reshape,
    view_as,
    with_rank,
)
from pypto.language.torch_spellings.table import spelling


def along(input: Tensor, dim: int, source: Callable[[Expr, Expr], Expr], times: Size = 1, extra: int = 0) -> Tensor:
    """Remaps an axis of valid extent `n` to one of `n * times + extra`, whose position `at` takes `source(at, n)`."""
    x, axis = rounded(input), axis_of(dim, input.dim)
    shape = static_extents(replaced(x.shape, axis, x.shape[axis] * times + extra), "the result's shape")
    index = replaced(ir.axes(shape), axis, source(ir.axes(shape)[axis], ex.maximum(x.valid[axis], 1)))
    return Tensor.of(tiles.remap(x, shape, replaced(x.valid, axis, x.valid[axis] * times + extra), index))


@spelling("flip", trim=counts_elements)
def flip(input: Tensor, *axes: Any, dims: Sequence[int] = ()) -> Tensor:
    named = listed(*axes or listed(dims))
    for axis in named and axes_of(input, named):
        input = along(input, axis, lambda at, n: n - 1 - at)
    return input if named else ops.clone(input)


def _rolled(input: Tensor, shift: Expr, dim: int) -> Tensor:
    extent = rounded(input).valid[axis_of(dim, input.dim)]
    size = extent_of(input, dim)
    if (
        shift.is_const
        and isinstance(size, int)
        and extent == ex.as_expr(size)
        and (moved := shift.const % max(size, 1))
    ):
        return cat(split(input, [size - moved, moved], dim)[::-1], dim)  # which loads whole vectors
    return along(input, dim, lambda at, n: (at + n - shift % n) % n)  # `%` truncates, so `n` keeps the sum positive


@spelling("roll", trim=counts_elements)
def roll(input: Tensor, shifts: SymInt | Sequence[SymInt], dims: Dims = None) -> Tensor:
    if dims is None or not listed(dims):
        return view_as(roll(flatten(input), shifts, 0), input)
    if not ndim(input):
        value_error("a zero-dimensional tensor has no axis to roll. Leave out `dims`")
    if len(listed(shifts)) != len(listed(dims)):
        value_error(f"there must be one shift for each of dims, got {shifts} and {dims}")
    for shift, dim in zip(listed(shifts), listed(dims), strict=True):
        input = _rolled(input, to_expr(shift, "a shift"), dim)
    return input


def _repeats_no_axes(keyword: str) -> Callable[[Arguments], bool]:
    return lambda given: all_are_zero_dim(given) and no_sizes_in("counts", keyword)(given)


@spelling("tile", zero_dim=_repeats_no_axes("dims"), trim=counts_elements)
def tile(input: Tensor, *counts: Any, dims: Sequence[int] = ()) -> Tensor:
    repeats = [to_size(each, "each count") for each in listed(*counts or dims)]
    result = ops.clone(with_rank(input, len(repeats)))
    for axis, times in enumerate(repeats, -len(repeats)):
        result = result if times == 1 else along(result, axis, lambda at, n: at % n, times)
    return result


@spelling("repeat", zero_dim=_repeats_no_axes("repeats"), trim=counts_elements)
def repeat(input: Tensor, *counts: Any, repeats: Sequence[int] = ()) -> Tensor:
    if len(given := listed(*counts or repeats)) < ndim(input):
        value_error(f"repeat needs a count for each of the {input.dim} axes, got {given}")
    return tile(input, given)


@spelling(
    "repeat_interleave",
    zero_dim=never,
    trim=counts_elements,
    applies=lambda given: not isinstance(given["repeats"], Tensor),
)
def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None, *, output_size: object = None) -> Tensor:
    times = to_int(repeats, "repeats")
    return along(flatten(input) if dim is None else input, dim or 0, lambda at, _: at // times, times)


_BORDERS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "replicate": lambda at, n: ex.clamp(at, n - 1),
    "reflect": lambda at, n: ex.minimum(ex.maximum(at, -at), n * 2 - 2 - at),
    "circular": lambda at, n: (at + n) % n,
}


def _bordered(input: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    extent = extent_of(input, axis)
    if mode != "replicate" and isinstance(extent, int) and max(before, after) > extent - (mode == "reflect"):
        value_error(f"a {mode} border of {max(before, after)} is too wide for an axis of {input.shape[axis]}")
    # A tile with no valid elements has no border to make.
    width, end = max(before, after) + (mode == "reflect"), input.storage.valid()[axis]
    if mode != "replicate":
        message = f"a {mode} border of {max(before, after)} is too wide for an axis with ", end, " valid elements"
        checks.require(ex.at_most(ex.as_expr(width), end) + ex.is_zero(end), RuntimeError, *message)
    return along(input, axis, lambda at, n: _BORDERS[mode](at - before, n), extra=before + after)


@spelling("pad", empty="any", trim=counts_elements)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar | None = None) -> Tensor:
    if len(pad) % 2 or len(pad) > 2 * ndim(input) or (mode != "constant" and mode not in _BORDERS):
        value_error(
            f"expected at most {ndim(input)} pairs, and 'constant' or one of {list(_BORDERS)}: got {pad}, {mode!r}"
        )
    widths, sizes = [max(width, 0) for width in pad], sizes_of(input)
    if mode != "constant" and (not 1 <= len(pad) // 2 <= 3 or input.dim - len(pad) // 2 not in (1, 2)):
        value_error(f"a {mode} border is for 1 to 3 axes that follow 1 or 2 others: got {pad} for the shape {sizes}")
    if has_empty_axis(sizes[input.dim - len(pad) // 2 - (mode != "constant") :]) and (
        mode != "constant" or min(pad, default=0) < 0
    ):
        value_error(f"the shape {sizes} has no elements to crop, or to make a {mode} border from")
    if mode == "constant":
        value = int(value) if isinstance(value, float) and input.dtype.is_int and math.isfinite(value) else value
        require_held(filler := 0 if value is None else value, input.dtype)
        input = ops.pad(input, widths, value=filler)
    for pair, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        if mode in ("reflect", "replicate"):
            input = _bordered(input, -pair, max(before, 0), max(after, 0), mode)
        if min(before, after) < 0:
            input = _cropped(input, input.dim - pair, -min(before, 0), -min(after, 0))
        if mode == "circular":  # which wraps round what the crop leaves
            input = _bordered(input, -pair, max(before, 0), max(after, 0), mode)
    return input


def _cropped(input: Tensor, axis: int, before: int, after: int) -> Tensor:
    x = rounded(narrow(input, axis, before, extent_of(input, axis) - before - after))
    valid = ex.maximum(rounded(input).valid[axis] - before - after, 0)
    return Tensor.of(tiles.expand(x, x.shape, replaced(x.valid, axis, valid)))


@spelling("unfold", zero_dim=never, is_view=True)
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    x, axis = rounded(input), axis_of(dimension, input.dim)
    if not (1 <= size <= extent_of(input, axis) and step > 0):
        value_error(f"windows of {size} at steps of {step} do not fit an axis of {extent_of(input, axis)}")
    if not ndim(input):
        return flatten(input)
    shape = (*replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size)
    valid = (*replaced(x.valid, axis, ex.maximum(x.valid[axis] - size + step, 0) // step), ex.as_expr(size))
    *at, within = ir.axes(shape)
    return Tensor.view_of(tiles.remap(x, shape, valid, replaced(tuple(at), axis, at[axis] * step + within)), input, x)


@spelling("diagonal", is_view=True)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    moved = movedim(input, (dim1, dim2), (-2, -1))
    x, row, column = rounded(moved), max(-offset, 0), max(offset, 0)
    shape = static_extents([*x.shape[:-2], min(x.shape[-2] - row, x.shape[-1] - column)], "the diagonal's shape")
    valid = (*x.valid[:-2], ex.maximum(ex.minimum(x.valid[-2] - row, x.valid[-1] - column), 0))
    *rest, at = ir.axes(shape)
    return Tensor.view_of(tiles.remap(x, shape, valid, (*rest, at + row, at + column)), moved, x)


@spelling("diag_embed", ranks={"input": at_least(1)}, empty="any", trim=counts_elements)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    x, offset = rounded(input), to_int(offset, "offset")
    shape, valid = (*x.shape[:-1], *[x.shape[-1] + abs(offset)] * 2), (*x.valid[:-1], *[x.valid[-1] + abs(offset)] * 2)
    *rest, row, column = ir.axes(shape)
    spread = tiles.remap(x, shape, valid, (*rest, column - max(offset, 0)), zero_outside=True)
    result = Tensor.of(masked(spread, [column - row - offset, row + offset - column], 0))
    return movedim(result, (-2, -1), (dim1, dim2))


@spelling("diag", ranks={"input": [1, 2]}, empty="any", trim=moves_elements)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    return _DIAGONALS[input.dim](input, diagonal)


_DIAGONALS = {1: diag_embed, 2: diagonal}


@spelling("meshgrid", ranks={"tensors": [0, 1]}, one_dtype="tensors", zero_dim=never, trim=moves_elements, is_view=True)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    if indexing not in (None, "ij", "xy"):
        value_error(f"indexing must be 'ij' or 'xy', got {indexing!r}")
    rows = [require_tensor(each, "each operand of meshgrid") for each in listed(*tensors) or [None]]
    places = [1, 0, *range(2, len(rows))] if indexing == "xy" and len(rows) > 1 else range(len(rows))
    shapes = ([-1 if axis == place else 1 for axis in range(len(rows))] for place in places)
    return broadcast_tensors(*map(reshape, rows, shapes))
