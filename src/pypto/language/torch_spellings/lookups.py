"""Reads and writes through index tensors. The forms in place store, so their target may be huge or dynamic.

As in torch, a valid index that is out of range raises. The range is that of the valid elements.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import functional

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, INT32, INT64, UINT8
from pypto.language import checks, grad_modes, ops, tiles
from pypto.language.ops.gathering import LOOKUP, indices_of, require_within
from pypto.language.ops.indexing import data_ends
from pypto.language.ops.operands import NUMBER, Operand, Scalar, axis_of, replaced
from pypto.language.padding import require_same_length
from pypto.language.recording import current
from pypto.language.scalars.integers import from_expr
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.tensor import Tensor, ndim, require_tensor, rounded
from pypto.language.torch_spellings.arguments import Arguments, bind, listed
from pypto.language.torch_spellings.arithmetic import div
from pypto.language.torch_spellings.creation import full_like
from pypto.language.torch_spellings.empties import sizes_of
from pypto.language.torch_spellings.promotion import aligned, converted, result_type, working
from pypto.language.torch_spellings.reductions import amax, total
from pypto.language.torch_spellings.requirements import require_range, require_shape
from pypto.language.torch_spellings.rules import (
    all_are_zero_dim,
    always,
    at_least,
    counts_elements,
    like,
    moves_elements,
    never,
)
from pypto.language.torch_spellings.shapes import expand, flatten, reshape
from pypto.language.torch_spellings.surrogates import constant, only_tangent, with_gradient_of
from pypto.language.torch_spellings.table import spelling

Update = Callable[..., Tensor]

_VALUES = "input", "src", "source", "values"  # the parameters of an update that have its dtype


def in_range(
    index: Tensor, input: Tensor, dim: int, what: str, *, wraps: bool = False, error: type[Exception] = IndexError
) -> Tensor:
    """Returns `index`, checked against an axis of `input`. If it `wraps`, a negative one counts from the end."""
    end = data_ends(require_tensor(input, "the input"))[axis := axis_of(dim, input.dim)]
    message = f"{what} is out of range for axis {axis}, of size ", end, "" if wraps else ". It cannot be negative"
    checks.require_in_range(indices_of(index), -end if wraps else 0, end, *message, error=error)
    if not wraps:
        return index
    index = converted(index, INT64)
    return ops.where(index < 0, index + converted(from_expr(end), INT64), index)


def _require_reach(index: Tensor, other: Tensor, free_axis: int | None = None) -> None:
    """Makes the call raise if `other` ends before `index` does, on an axis that they walk in step."""
    places, storage = rounded(index), other.storage
    for axis, (extent, limit) in enumerate(zip(places.shape, storage.shape, strict=False)):
        if axis != free_axis and not limit.is_const:
            message = "the index has ", places.valid[axis], f" elements along axis {axis}, and its tensor only ", limit
            checks.require(ex.at_most(places.valid[axis], limit), RuntimeError, *message)
        elif axis != free_axis and storage.is_static and extent == limit.const > 1:
            require_same_length(places, axis, rounded(other), axis)


def _in_step(input: Tensor, dim: int, index: Tensor, what: str) -> Tensor:
    """Returns the checked index of a gather or a scatter, valid on its other axes only where `input` is."""
    places, source, axis = indices_of(index), require_tensor(input, "the input").storage, axis_of(dim, input.dim)
    require_within(places.shape, [ex.maximum(extent, 1) for extent in source.shape], "the input", axis)
    _require_reach(index, input, axis)
    valid = replaced(tuple(map(ex.minimum, places.valid, source.valid())), axis, places.valid[axis])
    index = Tensor.of(tiles.expand(places, places.shape, valid))
    return in_range(index, input, dim, f"an index of {what}", error=RuntimeError)


@spelling("gather", one_dtype="input out", zero_dim=like("index"), trim=counts_elements)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    return ops.gather(input, dim, _in_step(input, dim, index, "gather"))


@spelling(
    "take_along_dim", zero_dim=lambda given: given["dim"] is not None and all_are_zero_dim(given), trim=counts_elements
)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return gather(flatten(input), 0, flatten(indices))
    axis = axis_of(dim, input.dim)
    indices_of(indices, rank=input.dim)
    _, places = aligned(amax(input, axis, keepdim=True), indices)
    places = in_range(places, input, axis, "an index of take_along_dim", wraps=True)
    return ops.gather(expand(input, replaced(tuple(places.shape), axis, -1)), axis, places)


@spelling("take", one_dtype="input out", zero_dim=like("index"), trim=counts_elements)
def take(input: Tensor, index: Tensor) -> Tensor:
    flat = flatten(input)
    return ops.index_select(flat, 0, in_range(index, flat, 0, "an index of take", wraps=True))


@spelling("index_select", ranks={"index": [0, 1]}, one_dtype="input out", zero_dim=like("input"), trim=counts_elements)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if not ndim(input) and index.shape != [1]:
        value_error(f"a zero-dimensional tensor takes one index, not {index.shape}. Flatten it")
    return ops.index_select(input, dim, in_range(index, input, dim, "an index of index_select"))


@spelling(
    "embedding",
    ranks={"weight": [2]},
    trim=counts_elements,
    functions=[functional.embedding],
    applies=lambda given: given["max_norm"] is None,
    is_aten=False,
)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    rows = ops.index_select(weight, 0, in_range(input, weight, 0, "an index of embedding"))
    ids = ops.unsqueeze(converted(input, INT64), -1)
    if scale_grad_by_freq and grad_modes.is_followed.get():
        wide = converted(rows, working(rows.dtype))
        counts = total(ids == flatten(ids), -1, keepdim=True, dtype=wide.dtype)
        kept = only_tangent(wide)
        rows = converted(kept - ops.where(ops.isfinite(wide), kept - wide, 0) / counts, rows.dtype)
    if padding_idx is not None:
        row, count = to_int(padding_idx, "padding_idx"), weight.storage.valid()[0]
        if isinstance(size := weight.shape[0], int):
            require_range("padding_idx", row, -size, size - 1)
        if grad_modes.is_followed.get():
            is_padding = ids == converted(from_expr(count + row) if row < 0 else row, INT64)
            rows = ops.where(is_padding, only_tangent(rows), rows)
    return rows if ndim(input) else flatten(rows)


@spelling("one_hot", zero_dim=never)
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """A new last axis of INT64 that is 1 at each element's class. A class out of range raises."""
    result = ops.one_hot(input, num_classes)
    in_range(input, result, -1, "a class of one_hot", error=RuntimeError)
    return result if ndim(input) else flatten(result)


def _update(
    name: str, combines: Callable[[Arguments], Any] = always, trim: object = None, **rules: Any
) -> Callable[[Update], Update]:
    """Returns a decorator that enters an update in place as `name_`, and the same update of a copy as `name`.

    If it `combines` the new values with the old, BOOL is counted in integers.
    """

    def enter(of_numbers: Update) -> Update:
        @functools.wraps(of_numbers)
        def update(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            given = bind(of_numbers, (input, *args), kwargs)
            if input.dtype is not BOOL or given is None or not combines(given):
                return of_numbers(input, *args, **kwargs)
            counts = {key: converted(x, INT32) for key, x in given.items() if key in _VALUES and isinstance(x, Tensor)}
            input.move(converted(of_numbers(**{**given, **counts}), BOOL))
            return input

        on_a_copy = functools.wraps(update)(lambda input, *args, **kwargs: update(ops.clone(input), *args, **kwargs))
        spelling(name, zero_dim=like("input"), empty="any", trim=trim, **rules)(on_a_copy)
        return spelling(f"{name}_", empty="any", **rules)(update)

    return enter


@_update("scatter", lambda given: given["reduce"])
def scatter_into(
    input: Tensor, dim: int, index: Tensor, src: Operand | None = None, *, value: Scalar = 0, reduce: str | None = None
) -> Tensor:
    source, index = value if src is None else src, _in_step(input, dim, index, "scatter")
    if not isinstance(source, Tensor):
        source, _ = aligned(converted(source, input.dtype), index)
    _require_reach(index, source)
    return ops.scatter_(input, dim, index, source, reduce=reduce)


@_update("scatter_add")
def scatter_add_into(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_into(input, dim, index, require_tensor(src, "src"), reduce="add")


@_update("scatter_reduce")
def scatter_reduce_into(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in ("sum", "prod", "mean", "amax", "amin"):
        value_error(f"reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', got {reduce!r}")
    index = converted(_in_step(input, dim, index, "scatter_reduce"), INT64)
    _require_reach(index, require_tensor(src, "src"))
    if reduce in ("amax", "amin"):
        input.move(_scattered_extremes(input, dim, index, src, reduce == "amax", include_self))
        return input
    if not include_self:
        ops.scatter_(input, dim, index, int(reduce == "prod"))
    ops.scatter_(input, dim, index, src, reduce="multiply" if reduce == "prod" else "add")
    if reduce == "mean":
        counts = ops.scatter(full_like(input, include_self, dtype=INT64), dim, index, 1, reduce="add")
        input.move(div(input, ops.maximum(counts, 1), rounding_mode=None if input.dtype.is_float else "floor"))
    return input


def _scattered_extremes(input: Tensor, dim: int, index: Tensor, src: Tensor, is_max: bool, with_self: bool) -> Tensor:
    """Returns the extreme at each place. A loop takes one slice along `dim` at a time, in which no place repeats."""
    places, whole, axis = rounded(index), rounded(src), axis_of(dim, input.dim)
    require_within(places.shape, whole.shape, "src")
    valid = tuple(map(ex.minimum, places.valid, whole.valid))
    src = Tensor.of(tiles.remap(whole, places.shape, valid, ir.axes(places.shape)))
    dtype = working(NUMBER.shared_by(input, src))
    found, values = (ops.clone(constant(converted(each, dtype))) for each in (input, src))
    if not with_self:
        ops.scatter_(found, dim, index, values)
    shape, extents, every = replaced(places.shape, axis, 1), replaced(valid, axis, ex.ONE), rounded(values)
    with current().repeat(valid[axis]) as step:
        at, new = (tiles.remap(x, shape, extents, replaced(ir.axes(shape), axis, step)) for x in (places, every))
        old = found.storage.load(shape, extents, target := replaced(ir.axes(shape), axis, LOOKUP), [at])
        found.contents.store(target, tiles.apply("max" if is_max else "min", old, new), "set", [at])
    found = converted(found, input.dtype)
    if not (grad_modes.is_followed.get() and input.dtype.is_float):
        return found
    # In torch equal elements share the gradient. One of `input` counts among them even if it is left out.
    found = constant(found)
    stays, wins = input == found, src == ops.gather(found, dim, index)
    own, other = (ops.where(mask, converted(x, dtype), 0) for mask, x in ((stays, input), (wins, src)))
    sums = ops.scatter(own if with_self else ops.scatter(own, dim, index, 0), dim, index, other, reduce="add")
    counts = ops.scatter(converted(stays, dtype), dim, index, converted(wins, dtype), reduce="add")
    return with_gradient_of(sums / ops.maximum(counts, 1), found)


def _require_slices(input: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    """Refuses a `source` that is not one slice of `input` for each index."""
    wanted = replaced(tuple(sizes_of(input)), axis_of(dim, input.dim), *sizes_of(index))
    require_shape(wanted, source=flatten(source) if isinstance(source, Tensor) and not ndim(source) else source)
    if index.shape != [1]:
        require_same_length(rounded(index), 0, rounded(source), dim)


def _store_slices(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    along = reshape(index, replaced((1,) * input.dim, axis_of(dim, input.dim), -1))
    return ops.scatter_(input, dim, *aligned(along, source))


@_update("index_add", ranks={"index": [0, 1]})
def index_add_into(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    _require_slices(input, dim, index, source)
    return ops.index_add_(input, dim, in_range(index, input, dim, "an index of index_add"), source, alpha=alpha)


@_update("index_copy", never, ranks={"index": [0, 1]})
def index_copy_into(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _require_slices(input, dim, index, source)
    return _store_slices(input, dim, in_range(index, input, dim, "an index of index_copy"), source)


@_update("index_fill", never, ranks={"index": [0, 1], "value": [0]}, trim=moves_elements)
def index_fill_into(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    index = in_range(index, input, dim, "an index of index_fill", wraps=True)
    source, _ = aligned(converted(value, input.dtype), ops.index_select(input, dim, index))
    return _store_slices(input, dim, index, source)


@_update(
    "index_put",
    lambda given: given["accumulate"],
    applies=lambda given: all(x is not None for x in listed(given["indices"])),
    ranks={"input": at_least(1)},
    one_dtype="input values",
)
def index_put_into(input: Tensor, indices: Sequence[Tensor], values: Operand, accumulate: bool = False) -> Tensor:
    if not isinstance(indices, list | tuple) or not 1 <= len(indices) <= input.dim:
        value_error(f"indices must be a tuple of 1 to {input.dim} tensors, got {indices!r}")
    values = converted(values, input.dtype)
    if any(require_tensor(each, "each index").dtype in (BOOL, UINT8) for each in indices):
        target = ops.clone(full_like(input, -0.0 if input.dtype.is_float else 0)) if accumulate else input
        target[tuple(indices)] = values
        input.move(input + target if accumulate else input)
        return input
    places = aligned(*(in_range(x, input, axis, "an index of index_put", wraps=True) for axis, x in enumerate(indices)))
    source = expand(values, *places[0].shape, *input.shape[len(places) :])
    for axis in range(places[0].dim):
        require_same_length(rounded(places[0]), axis, rounded(source), axis)
    ops.index_put_(input, [flatten(each) for each in places], flatten(source, 0, places[0].dim - 1), accumulate)
    return input


@spelling("isin", dtypes={"elements": NUMBER, "test_elements": NUMBER}, zero_dim=like("elements"))
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    dtype = result_type(elements, test_elements)
    found = amax(ops.unsqueeze(converted(elements, dtype), -1) == flatten(converted(test_elements, dtype)), -1)
    return ops.logical_not(found) if invert else found
