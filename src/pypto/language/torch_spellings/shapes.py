"""Reshaping and reordering axes. Unlike `pypto.reshape`, these keep a partial tile partial."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.extents import reshape_runs
from pypto.ir.nodes import Shape, Tile
from pypto.language import checks, ops, tiles
from pypto.language.ops.operands import axis_of
from pypto.language.recording import agree
from pypto.language.scalars.integers import SymInt, for_users
from pypto.language.scalars.positions import to_int, to_size
from pypto.language.tensor.tensor import Tensor, empty_tensor, ndim, rounded
from pypto.language.torch_spellings.arguments import Arguments, Dims, listed
from pypto.language.torch_spellings.empties import is_empty, sizes_of
from pypto.language.torch_spellings.promotion import dtype_named
from pypto.language.torch_spellings.rules import all_are_zero_dim, at_least, like, moves_elements, never, no_sizes_in
from pypto.language.torch_spellings.table import spelling

view_spelling = functools.partial(spelling, is_view=True)


def axes_of(input: Tensor, dim: Dims) -> list[int]:
    """Returns the axes that `dim` names, or all of them if it names none."""
    axes = [axis_of(each, input.dim) for each in (dim is not None and listed(dim)) or range(input.dim)]
    if len(set(axes)) != len(axes):
        value_error(f"dim must name each axis at most once, got {dim}")
    return axes


def _reshaped_corner(x: Tile, shape: Shape) -> Tile:
    """Reshapes a partial tile. The valid elements of each run of axes are packed, and its first axis ends with them."""
    index, valid, at = [ex.ZERO] * len(x.shape), list(ex.as_exprs(shape)), ir.axes(shape)
    for old, new in reshape_runs(x.shape, shape):
        count, row = ex.product([x.valid[axis] for axis in old]), math.prod(shape[axis] for axis in new[1:])
        message = "the ", count, f" valid elements of this partial tile do not fill whole rows of {row}"
        checks.require(ex.is_zero(count % row), RuntimeError, *message)
        valid[new[0]] = count // row
        flat = ir.flatten([at[axis] for axis in new], [shape[axis] for axis in new])
        for axis, place in zip(old, ir.unflatten(flat, [ex.maximum(x.valid[axis], 1) for axis in old]), strict=True):
            index[axis] = place
    if 1 in shape:
        valid[shape.index(1)] = ex.minimum(1, *(have for have, n in zip(x.valid, x.shape, strict=True) if n == 1))
    return tiles.remap(x, shape, tuple(valid), tuple(index))


def _reshaped_empty(input: Tensor, extents: Sequence[SymInt]) -> Tensor:
    sizes = [to_int(each, "each extent") for each in extents]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = 0
    if min(sizes, default=1):
        value_error(f"the 0 elements of shape {sizes_of(input)} cannot be reshaped to {list(extents)}")
    return empty_tensor(sizes, input.dtype)


@view_spelling("reshape", zero_dim=no_sizes_in("extents", "shape"), trim=moves_elements)
def reshape(input: Tensor, *extents: Any, shape: Sequence[SymInt] = ()) -> Tensor:
    if is_empty(input):
        return _reshaped_empty(input, listed(*extents or shape))
    whole = ops.reshape(input, listed(*extents or shape) or [1])
    x = rounded(input)
    return whole if x.is_full else Tensor.view_of(_reshaped_corner(x, rounded(whole).shape), input, x)


def _views_no_axes(given: Arguments) -> bool:
    is_cast = given["dtype"] or any(isinstance(each, DataType | torch.dtype) for each in given["extents"])
    return all_are_zero_dim(given) if is_cast else no_sizes_in("extents", "size")(given)


@view_spelling("view", zero_dim=_views_no_axes, trim=moves_elements)
def view(input: Tensor, *extents: Any, size: Sequence[SymInt] = (), dtype: object = None) -> Tensor:
    if len(extents) == 1 and isinstance(extents[0], DataType | torch.dtype):
        (dtype,) = extents
    if dtype and not ndim(input) and dtype_named(dtype).bits != input.dtype.bits:
        value_error(f"a zero-dimensional {input.dtype.label} can only be viewed as a dtype of its size. Flatten it")
    return ops.view(input, dtype=dtype_named(dtype)) if dtype else reshape(input, *extents or size)


@view_spelling("view_as reshape_as", zero_dim=like("other"), trim=moves_elements)
def view_as(input: Tensor, other: Tensor) -> Tensor:
    if is_empty(input) or is_empty(other):
        return reshape(input, sizes_of(other))
    result, x, y = ops.reshape(input, other.shape, valid_shape=other.valid_shape), rounded(input), rounded(other)
    if not (x.is_full or y.is_full):
        have, want = ex.product(x.valid), ex.product(y.valid)
        checks.require(ex.is_zero(have - want), RuntimeError, "a tile of ", have, " elements is viewed as ", want)
    return result


@view_spelling("flatten ravel", zero_dim=never, trim=moves_elements)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = axis_of(start_dim, input.dim, "start_dim"), axis_of(end_dim, input.dim, "end_dim")
    if first > last:
        value_error(f"start_dim must not come after end_dim, got {start_dim} and {end_dim}")
    if first == last and ndim(input):
        return input
    sizes = sizes_of(input)
    return reshape(input, *sizes[:first], math.prod(sizes[first : last + 1]), *sizes[last + 1 :])


@view_spelling("unflatten", ranks={"input": at_least(1)})
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis, shape = axis_of(dim, input.dim), sizes_of(input)
    if not sizes or (is_empty(input) and math.prod(sizes) != shape[axis]):
        value_error(f"axis {axis} of {shape} cannot be split into {list(sizes)}")
    return reshape(input, *shape[:axis], *sizes, *shape[axis + 1 :])


def _squeezes_every_axis(given: Arguments) -> bool:
    named = given["dims"] or ([] if given["dim"] is None else [given["dim"]])
    return not named or len(listed(*named)) >= ndim(given["input"])


@view_spelling("squeeze", zero_dim=_squeezes_every_axis)
def squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    x = whole = rounded(input)
    named, sizes = listed(*dims) if dims else range(input.dim) if dim is None else listed(dim), sizes_of(input)
    for axis in sorted(axes_of(input, [*named]) if named else [], reverse=True):
        x = tiles.drop_axis(x, axis) if for_users(sizes[axis]) == 1 else x  # for a dynamic axis, as in the traced call
    return Tensor.view_of(x, input, whole)


@view_spelling("unsqueeze", zero_dim=never)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    if ndim(input):
        return ops.unsqueeze(input, dim)
    axis_of(dim, 1)
    return reshape(input, 1)


def with_rank(input: Tensor, rank: int) -> Tensor:
    """Returns `input` with leading axes of extent 1, until it has `rank` axes."""
    return input if input.dim >= rank else with_rank(ops.unsqueeze(input, 0), rank)


@view_spelling("expand broadcast_to", zero_dim=no_sizes_in("extents", "size"))
def expand(input: Tensor, *extents: Any, size: Sequence[SymInt] = ()) -> Tensor:
    wanted = [to_size(each, "each extent") for each in listed(*extents or size)]
    if -1 in wanted[: len(wanted) - ndim(input)]:
        value_error(f"{input.shape} cannot expand to {wanted}: a new axis has no extent for -1 to keep")
    wanted = wanted or [1] * (not ndim(input))
    x = rounded(base := with_rank(input, len(wanted)))
    shape = tuple(have if want == -1 else want for have, want in zip(x.shape, wanted, strict=False))
    if len(wanted) < input.dim or any(not (a == 1 < b or agree(a, b)) for a, b in zip(x.shape, shape, strict=True)):
        value_error(f"{input.shape} cannot expand to {wanted}: only extents of 1 grow")
    valid = tuple(v if a == b else ex.as_expr(b) for v, a, b in zip(x.valid, x.shape, shape, strict=True))
    return Tensor.view_of(tiles.expand(x, shape, valid), base, x)


@view_spelling("permute")
def permute(input: Tensor, *order: Any, dims: Sequence[int] = ()) -> Tensor:
    return ops.permute(input, listed(*order or dims) or [0] * (not ndim(input)))


@view_spelling("movedim moveaxis")
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    moved, places = axes_of(input, source), axes_of(input, destination)
    if len(moved) != len(places):
        value_error(f"source and destination must name as many axes, got {source} and {destination}")
    order = [axis for axis in range(input.dim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return ops.permute(input, order)


@view_spelling("T", is_property=True)
def reversed_axes(input: Tensor) -> Tensor:
    return ops.permute(input, list(reversed(range(input.dim))))


@view_spelling("t")
def transposed_matrix(input: Tensor) -> Tensor:
    if input.dim > 2:
        value_error(f"t() takes at most 2 axes, but the shape is {input.shape}. Use mT or transpose")
    return reversed_axes(input)


@spelling("size")
def size(input: Tensor, dim: int | None = None) -> tuple[SymInt, ...] | SymInt:
    sizes = tuple(map(for_users, sizes_of(input)[: ndim(input)]))
    return sizes if dim is None else sizes[axis_of(dim, len(sizes))]


@view_spelling("broadcast_tensors", trim=moves_elements)
def broadcast_tensors(*tensors: Any) -> tuple[Tensor, ...]:
    given = [rounded(each) for each in listed(*tensors)]
    return tuple(map(Tensor.view_of, tiles.aligned(given), listed(*tensors), given))


@view_spelling("expand_as", zero_dim=like("other"), trim=moves_elements)
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return broadcast_tensors(expand(input, other.shape[: ndim(other)]), other)[0]


view_spelling("transpose swapaxes swapdims")(ops.transpose)
view_spelling("mT", is_property=True)(lambda input: ops.transpose(input, -2, -1))
spelling("numel nelement")(lambda input: math.prod(map(for_users, sizes_of(input))))
spelling("ndim", is_property=True)(lambda input: ndim(input))
spelling("ndimension")(lambda input: ndim(input))
