"""Cutting a tensor along an axis, and joining the pieces. A piece may overhang the data, as a slice may."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from pypto.error import type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT32
from pypto.ir.extents import Size
from pypto.language import checks, ops, tiles
from pypto.language.ops.indexing import data_ends, require_whole
from pypto.language.ops.layout import require_same_but_on
from pypto.language.ops.operands import INT, axis_of, replaced
from pypto.language.padding import require_same_length
from pypto.language.recording import agree, current
from pypto.language.scalars.integers import SymInt, for_users, from_expr, is_symbolic
from pypto.language.scalars.positions import to_expr, to_int, to_size
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, empty_tensor, ndim, require_tensor, rounded, zero_dim_of
from pypto.language.torch_spellings.arguments import Arguments, listed
from pypto.language.torch_spellings.empties import sizes_of
from pypto.language.torch_spellings.promotion import converted, result_type
from pypto.language.torch_spellings.rules import at_least, counts_elements, never
from pypto.language.torch_spellings.shapes import flatten, squeeze, unsqueeze
from pypto.language.torch_spellings.table import spelling

_cutting = functools.partial(spelling, ranks={"input": at_least(1)}, is_view=True)
_joining = functools.partial(spelling, zero_dim=never, empty="any", trim=counts_elements)


def _cuts_a_vector(given: Arguments) -> bool:
    return ndim(given["input"]) == 1


def extent_of(input: Tensor, dim: int) -> Size:
    return to_size(sizes_of(input)[axis_of(dim, input.dim)], f"the extent of axis {dim}")


def is_at_most(a: Size, b: Size) -> bool:
    """Compares two sizes. With a dynamic one, the variant then serves the calls that give the same answer."""
    return (
        a <= b
        if isinstance(a, int) and isinstance(b, int)
        else bool(current().decide(ex.at_most(*ex.as_exprs([a, b]))))
    )


def _position(at: SymInt | Tensor) -> ex.Expr:
    return to_expr(at.item() if isinstance(at, Tensor) else at, "a position")


@_cutting("narrow", ranks={"input": at_least(1), "start": [0]}, dtypes={"start": INT})
def narrow(input: Tensor, dim: int, start: SymInt | Tensor, length: SymInt | Size) -> Tensor:
    axis = axis_of(dim, input.dim)
    extent, length = sizes_of(input)[axis], to_size(length, "length")
    at, end = _position(start), to_expr(extent)
    first = from_expr(ex.select(ex.is_nonneg(at), at, at + end))
    if not length and (is_symbolic(first) or is_symbolic(extent) or 0 <= first <= extent):
        return empty_tensor(replaced(tuple(sizes_of(input)), axis, 0), input.dtype)
    if (isinstance(length, int) and length < 1) or not (
        is_symbolic(first) or is_symbolic(extent) or 0 <= first <= extent - length
    ):
        value_error(f"axis {axis} of {input.shape} has no {length} elements from {start}")
    if at.low < 0:
        end = data_ends(input)[axis]
        first = from_expr(ex.select(ex.is_nonneg(at), at, at + end))
    # Like a slice it may overhang, unless it is no way to take a tile: from where a tensor says, or of dynamic length.
    is_tile = isinstance(length, int) and not isinstance(start, Tensor)
    is_inside = ex.at_most(-end, at) * (1 if is_tile else ex.at_most(to_expr(first) + length, end))
    message = f"axis {axis}, of size ", end, ", has no ", ex.as_expr(length), " elements from ", at
    checks.require(is_inside, IndexError, *message)
    origin: tuple[SymInt, ...] = (0,) * input.dim
    return ops.view(input, replaced(tuple(input.shape), axis, for_users(length)), replaced(origin, axis, first))


@_cutting("select", dtypes={"index": INT}, zero_dim=_cuts_a_vector)
def select(input: Tensor, dim: int, index: SymInt | Tensor) -> Tensor:
    axis = axis_of(dim, input.dim)
    at, end = _position(index), data_ends(input)[axis]
    is_inside = ex.at_most(-end, at) * ex.at_most(at, end - 1)
    checks.require(is_inside, IndexError, "the index ", at, f" is out of range for axis {axis}, of size ", end)
    return squeeze(narrow(input, dim, from_expr(at), 1), dim)


@_cutting("split split_with_sizes")
def split(input: Tensor, split_size: SymInt | Sequence[SymInt], dim: int = 0) -> tuple[Tensor, ...]:
    extent = extent_of(input, dim)
    if not extent:
        value_error(f"axis {dim} has no elements to split. Skip the call when there are none")
    sizes = [to_size(each, "split_size") for each in listed(split_size)]
    if not isinstance(split_size, Sequence):
        size, rest = sizes.pop(), extent
        while size > 0 and not is_at_most(rest, size - 1):
            sizes, rest = [*sizes, size], rest - size
        sizes += [] if size <= 0 or is_at_most(rest, 0) else [rest]
    if not agree(sum(sizes), extent):
        value_error(f"pieces of {split_size} do not add up to the extent of axis {dim}, which is {extent}")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(narrow(input, dim, for_users(start), size) for start, size in zip(starts, sizes, strict=False))


def _count(pieces: object) -> int:
    if (count := to_int(pieces, "the number of pieces")) < 1:
        value_error(f"the number of pieces must be positive, got {count}")
    return count


def _whole_extent(input: Tensor, dim: int) -> Size:
    """Returns the extent of an axis that sizes or counts the pieces. The call raises if the tile is partial there."""
    if extent := extent_of(input, dim):
        require_whole(input, axis_of(dim, input.dim), "Take them with `split(size)` or slices")
    return extent


@_cutting("chunk")
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return split(input, for_users((_whole_extent(input, dim) + (_count(chunks) - 1)) // _count(chunks)), dim)


@_cutting("tensor_split")
def tensor_split(input: Tensor, indices_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    extent = int(extent_of(input, dim))
    if isinstance(indices_or_sections, Sequence):
        bounds = itertools.pairwise([0, *indices_or_sections, extent])
        return split(input, [len(range(extent)[start:stop]) for start, stop in bounds], dim)
    size, longer = divmod(int(_whole_extent(input, dim)), count := _count(indices_or_sections))
    return split(input, [size + (number < longer) for number in range(count)], dim)


def halves(input: Tensor, dim: int) -> tuple[Tensor, ...]:
    return split(input, [for_users(extent_of(input, dim) // 2)] * 2, dim)


@_cutting("unbind", zero_dim=_cuts_a_vector)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(squeeze(piece, dim) for piece in split(input, [1] * int(_whole_extent(input, dim)), dim))


def _pieces(tensors: object) -> list[Tensor]:
    if not isinstance(tensors, list | tuple) or not tensors:
        type_error(f"tensors must be a list or tuple of at least one tensor, not {tensors!r}")
    return [require_tensor(each, "each piece") for each in tensors]


def _without_empty(tensors: list[Tensor], dim: int) -> list[Tensor]:
    """Returns the pieces that add something along `dim`, or else one of them. Torch lets `[0]` join any shape."""
    shaped = [each for each in tensors if sizes_of(each) != [0]] or tensors
    axis = axis_of(dim, shaped[0].dim)
    require_same_but_on(axis, [[to_size(size, "an extent") for size in sizes_of(each)] for each in shaped])
    return [each for each in shaped if sizes_of(each)[axis]] or shaped[:1]


@_joining("cat concat concatenate", ranks={"tensors": at_least(1)})
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis, each after the last valid element of the one before."""
    given = [each if ndim(each) else flatten(each) for each in _pieces(tensors)]
    dtype = result_type(*given)
    pieces = [rounded(converted(each, dtype)) for each in _without_empty(given, dim)]
    filled = (tiles.remap(x, x.shape, ex.as_exprs(x.shape), ir.axes(x.shape), zero_outside=True) for x in pieces)
    whole = rounded(ops.concat([Tensor.of(each) for each in filled], dim))
    axis = axis_of(dim, len(whole.shape))
    at = place = ir.axes(whole.shape)[axis]
    end = ex.ZERO
    for piece in pieces[:-1]:  # the next piece follows this one's last valid element
        end += piece.valid[axis]
        place += ex.at_most(end, at) * (piece.shape[axis] - piece.valid[axis])
    for piece, other in itertools.product(pieces[1:], set(range(len(whole.shape))) - {axis}):
        require_same_length(pieces[0], other, piece, other)
    common = tuple(ex.minimum(*extents) for extents in zip(*(piece.valid for piece in pieces), strict=True))
    valid = replaced(common, axis, end + pieces[-1].valid[axis])
    return Tensor.of(tiles.remap(whole, whole.shape, valid, replaced(ir.axes(whole.shape), axis, place)))


@_joining("stack", empty=None)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    shapes = [[] if zero_dim_of(x) is ZeroDim.IN_METHODS_TOO else sizes_of(x) for x in _pieces(tensors)]
    has_axes = any(map(ndim, tensors))
    if has_axes and any(shape != shapes[0] for shape in shapes):
        value_error(f"the pieces of a stack must have one shape, got {shapes}. Use `squeeze` or `reshape`")
    return cat([(ops.unsqueeze if has_axes else unsqueeze)(each, dim) for each in tensors], dim)


@spelling("diff", ranks=dict.fromkeys(["input", "prepend", "append"], at_least(1)), trim=counts_elements)
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if n < 0:
        value_error(f"the order of a difference cannot be negative, got {n}")
    joined = cat([each for each in (prepend, input, append) if each is not None], dim)
    x = joined if n else input
    for _ in range(n):
        later, earlier = (narrow(x, dim, start, extent_of(x, dim) - 1) for start in (1, 0))
        is_numeric = x.dtype.is_float or x.dtype.is_int
        x = later - earlier if is_numeric else ops.ne(converted(later, INT32), converted(earlier, INT32))
    return x
