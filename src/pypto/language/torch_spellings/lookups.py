"""Reads and writes through index tensors. The forms in place store, so their target may be huge or dynamic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pypto.error import value_error
from pypto.ir.dtype import INT64
from pypto.language import ops
from pypto.language.ops.operands import Operand, Scalar, axis_of, replaced
from pypto.language.ops.zero_dim import ndim
from pypto.language.tensor import Tensor
from pypto.language.torch_spellings.promotion import aligned, converted, result_type
from pypto.language.torch_spellings.reductions import amax
from pypto.language.torch_spellings.shapes import expand, flatten, reshape
from pypto.language.torch_spellings.table import SPELLINGS, spell_each, spelling


def _from_the_front(index: Tensor, extent: Any) -> Tensor:
    index = converted(index, INT64)
    return ops.where(index < 0, index + converted(extent, INT64), index)


@spelling("gather")
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    return ops.gather(input, dim, index)


@spelling("take_along_dim")
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return take_along_dim(flatten(input), flatten(indices), 0)
    axis = axis_of(dim, input.dim)
    _, places = aligned(amax(input, axis, keepdim=True), _from_the_front(indices, input.valid_shape[axis]))
    return ops.gather(expand(input, replaced(tuple(places.shape), axis, -1)), axis, places)


@spelling("take")
def take(input: Tensor, index: Tensor) -> Tensor:
    flat = flatten(input)
    return ops.index_select(flat, 0, _from_the_front(index, flat.valid_shape[0]))


@spelling("embedding")
def embedding(input: Tensor, weight: Tensor, max_norm: float | None = None, **_for_gradients: object) -> Tensor:
    if max_norm is not None:
        value_error("max_norm would change the weights. Scale the rows that come back instead")
    rows = ops.index_select(weight, 0, input)
    return rows if ndim(input) else flatten(rows)


@spelling("scatter_")
def scatter_into(
    input: Tensor, dim: int, index: Tensor, src: Operand | None = None, *, value: Scalar = 0, reduce: str | None = None
) -> Tensor:
    source = value if src is None else src
    if not isinstance(source, Tensor):
        source, _ = aligned(converted(source, input.dtype), index)
    return ops.scatter_(input, dim, index, source, reduce=reduce)


@spelling("scatter_reduce_")
def scatter_reduce_into(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in ("sum", "prod"):
        value_error(f"reduce must be 'sum' or 'prod', got {reduce!r}. For others, reduce over a mask from one_hot")
    if not include_self:
        ops.scatter_(input, dim, index, int(reduce == "prod"))
    return ops.scatter_(input, dim, index, src, reduce="add" if reduce == "sum" else "multiply")


def _along(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index` laid along one axis of `input`."""
    return reshape(index, replaced((1,) * input.dim, axis_of(dim, input.dim), -1))


@spelling("index_copy_")
def index_copy_into(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return ops.scatter_(input, dim, *aligned(_along(input, dim, index), source))


@spelling("index_fill_")
def index_fill_into(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    index = _from_the_front(index, input.valid_shape[axis_of(dim, input.dim)])
    source, _ = aligned(converted(value, input.dtype), ops.index_select(input, dim, index))
    return index_copy_into(input, dim, index, source)


@spelling("index_put_")
def index_put_into(input: Tensor, indices: Sequence[Tensor], values: Operand, accumulate: bool = False) -> Tensor:
    places = aligned(*map(_from_the_front, indices, input.valid_shape))
    source = expand(converted(values, input.dtype), *places[0].shape, *input.shape[len(places) :])
    ops.index_put_(input, [flatten(each) for each in places], flatten(source, 0, places[0].dim - 1), accumulate)
    return input


@spelling("isin")
def isin(elements: Tensor, test_elements: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    dtype = result_type(elements, test_elements)
    found = amax(ops.unsqueeze(converted(elements, dtype), -1) == flatten(converted(test_elements, dtype)), -1)
    return ops.logical_not(found) if invert else found


def _on_a_copy(update: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda input, *args, **kwargs: update(ops.clone(input), *args, **kwargs)


spell_each(
    {
        "index_select": ops.index_select,
        "one_hot": lambda input, num_classes=-1: ops.one_hot(input, num_classes),
        "scatter_add_": lambda input, dim, index, src: ops.scatter_(input, dim, index, src, reduce="add"),
        "index_add_": ops.index_add_,
    }
)
_UPDATES = "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill", "index_put"
spell_each({name: SPELLINGS[f"{name}_"] for name in _UPDATES}, _on_a_copy)
