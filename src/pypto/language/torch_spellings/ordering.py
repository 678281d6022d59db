"""Extremes, ranks and sorting. Positions are INT64, and among equal values the first comes first."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir.dtype import BOOL, INT32, INT64, UINT8
from pypto.language import checks, grad_modes, ops, tiles
from pypto.language.ops.indexing import data_ends
from pypto.language.ops.operands import NUMBER, Operand, axis_of
from pypto.language.scalars.integers import SymInt, for_users
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.empties import sizes_of
from pypto.language.torch_spellings.lookups import in_range
from pypto.language.torch_spellings.pieces import extent_of, narrow
from pypto.language.torch_spellings.promotion import aligned, converted, elementwise, result_type, working
from pypto.language.torch_spellings.reductions import Reduction, amax, amin, needing_elements, reduction, running, total
from pypto.language.torch_spellings.requirements import require_shape
from pypto.language.torch_spellings.rules import at_least, counts_elements, like, moves_elements
from pypto.language.torch_spellings.selection import where
from pypto.language.torch_spellings.shapes import flatten, reshape, squeeze, with_rank
from pypto.language.torch_spellings.surrogates import constant
from pypto.language.torch_spellings.table import spelling


class Ranked(NamedTuple):
    values: Tensor
    indices: Tensor


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


def _ordered(input: Tensor) -> Tensor:
    return converted(input, UINT8) if input.dtype is BOOL else input


def _locating(locate: Reduction) -> Callable[..., Tensor]:
    def call(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is None:
            return with_rank(call(flatten(input), 0), input.dim if keepdim else 1)
        return converted(locate(_ordered(input), dim, keepdim), INT64)

    return call


def _extreme(
    pairwise: Callable[[Tensor, Tensor], Tensor], reduce: Callable[..., Tensor], locate: Reduction
) -> Callable[..., Tensor | Ranked]:
    def call(
        input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None
    ) -> Tensor | Ranked:
        if isinstance(dim, Tensor):
            return elementwise(pairwise, input, dim)
        if other is not None:
            return elementwise(pairwise, input, other)
        with tiles.ties_to("shared" if dim is None else "first"):
            values = reduce(input, dim, keepdim)
        return values if dim is None else Ranked(values, _locating(locate)(input, dim, keepdim))

    return call


@spelling("sort")
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Ranked:
    places = ops.argsort(_ordered(input), dim, descending)
    return Ranked(ops.gather(input, dim, places), converted(places, INT64))


@spelling("argsort")
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """The INT64 positions that sort an axis. Equal values keep their order."""
    return sort(input, dim, descending).indices


def _require_as_many(input: Tensor, k: SymInt, dim: int) -> None:
    count, end = to_expr(k, "k"), data_ends(input)[axis_of(dim, input.dim)]
    is_inside = ex.at_most(ex.ONE, count) * ex.at_most(count, end)
    checks.require(is_inside, RuntimeError, "k is ", count, f", and axis {dim} has ", end, " valid elements")


@spelling("topk", trim=counts_elements)
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    values, places = ops.topk(input, k, dim, largest)
    _require_as_many(input, k, dim)
    return Ranked(values, converted(places, INT64))


def _at_rank(input: Tensor, rank: SymInt, dim: int) -> Ranked:
    return Ranked(*(narrow(each, dim, rank, 1) for each in sort(input, dim)))


def _kept(ranked: Ranked, dim: int, keepdim: bool) -> Ranked:
    return ranked if keepdim else Ranked(*(squeeze(each, dim) for each in ranked))


@reduction("kthvalue", trim=counts_elements)
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Ranked:
    if isinstance(k, int) and k < 1:
        value_error(f"k counts from 1, got {k}")
    _require_as_many(input, k, dim)
    return _kept(_at_rank(input, k - 1, dim), dim, keepdim)


@reduction("median", trim=counts_elements)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Ranked:
    if dim is None:
        return _median_of_all(flatten(input))
    return _kept(_median(input, dim), dim, keepdim)


def _median_of_all(x: Tensor) -> Tensor:
    """Returns the median of a vector. In torch all the elements that equal it share its gradient."""
    middle = _median(x, 0).values
    if not (grad_modes.is_followed.get() and x.dtype.is_float):
        return middle
    return amax(ops.where(ops.where(x != x, True, x == constant(middle)), x, -math.inf))


def _median(input: Tensor, dim: int) -> Ranked:
    """Returns the lower of the middle two elements, or the first NaN."""
    middle = _at_rank(input, (input.valid_shape[axis_of(dim, input.dim)] - 1).max(0) // 2, dim)
    largest = amax(input, dim, keepdim=True)
    has_nan, first = largest != largest, ops.argmax(input, dim, keepdim=True)
    return Ranked(where(has_nan, largest, middle.values), where(has_nan, first, middle.indices))


def _running_extreme(choose: Callable[[Tensor, Tensor], Tensor], side: int) -> Callable[..., Ranked]:
    def call(input: Tensor, dim: int) -> Ranked:
        x = converted(input, working(input.dtype))
        values = running(choose, x, dim, side * -math.inf if x.dtype.is_float else x.dtype.int_range[side < 0])
        places = reshape(ops.arange(for_users(extent_of(x, dim))), -1, *[1] * (x.dim - 1 - axis_of(dim, x.dim)))
        records = where(ops.where(x != x, True, x == values), places, 0)  # torch gives the last of equal values
        latest = running(ops.maximum, records, dim, 0)
        return Ranked(ops.gather(input, dim, latest), converted(latest, INT64))

    return call


@spelling("searchsorted", ranks={"sorted_sequence": at_least(1)}, zero_dim=like("input"), empty="any")
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Counts the entries that come before each value, which on vectors is as quick as a search of a short row.

    Their order does not matter to a count, so `sorter` changes nothing.
    """
    require_shape(sizes_of(sorted_sequence), sorter=sorter)
    if sorter is not None:
        in_range(sorter, sorted_sequence, -1, "an index of sorter", error=RuntimeError)
    if side not in (None, "right", None if right else "left"):
        value_error(f"side must be 'left' or 'right', and agree with `right`: got {side!r}")
    dtype, rows = result_type(sorted_sequence, input), sizes_of(sorted_sequence)[:-1]
    if rows and (not isinstance(input, Tensor) or sizes_of(input)[:-1] != rows):
        value_error(f"the sequences have shape {sorted_sequence.shape}, so the values need the leading axes {rows}")
    values, entries = ops.unsqueeze(converted(input, dtype), -1), ops.unsqueeze(converted(sorted_sequence, dtype), -2)
    values, entries = aligned(values, entries)
    is_after = entries > values if right or side == "right" else entries >= values
    return total(ops.logical_not(is_after), -1, dtype=INT32 if out_int32 else INT64)


@spelling("bucketize", ranks={"boundaries": [1]}, zero_dim=like("input"), empty="any")
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@reduction("aminmax", one_dtype="input out")
@needing_elements
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    return Extremes(amin(input, dim, keepdim), amax(input, dim, keepdim))


reduction("argmax", dtypes={"input": NUMBER}, trim=moves_elements)(needing_elements(_locating(ops.argmax)))
reduction("argmin", dtypes={"input": NUMBER}, trim=moves_elements)(needing_elements(_locating(ops.argmin)))
reduction("max")(needing_elements(_extreme(ops.maximum, amax, ops.argmax)))
reduction("min")(needing_elements(_extreme(ops.minimum, amin, ops.argmin)))
spelling("cummax", trim=counts_elements)(_running_extreme(ops.maximum, 1))
spelling("cummin", trim=counts_elements)(_running_extreme(ops.minimum, -1))
