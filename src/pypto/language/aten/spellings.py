"""The operators that decompositions end in, and that no function or method of torch's spells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL
from pypto.ir.extents import Size, is_dynamic, size_of
from pypto.language import checks, ops, tiles
from pypto.language.aten.remedies import remedy_for
from pypto.language.aten.table import aten_spelling
from pypto.language.aten.wrappers import empty
from pypto.language.ops.operands import FLOAT, axis_of, replaced
from pypto.language.recording import current
from pypto.language.scalars.integers import for_users
from pypto.language.scalars.positions import to_int, to_size
from pypto.language.tensor.tensor import Tensor, ndim, rounded
from pypto.language.tensor.views import is_contiguous
from pypto.language.torch_spellings import windows
from pypto.language.torch_spellings.creation import full_like
from pypto.language.torch_spellings.empties import has_empty_axis, sizes_of
from pypto.language.torch_spellings.lookups import embedding
from pypto.language.torch_spellings.pieces import extent_of, is_at_most
from pypto.language.torch_spellings.promotion import converted
from pypto.language.torch_spellings.rearranging import pad
from pypto.language.torch_spellings.rules import like, no_sizes_in
from pypto.language.torch_spellings.shapes import expand, movedim, reshape, with_rank
from pypto.language.torch_spellings.sharing import written
from pypto.language.torch_spellings.table import SPELLINGS
from pypto.runtime.dtypes import to_torch


def _same(x: Tensor) -> Tensor:
    return x


aten_spelling("alias lift_fresh lift_fresh_copy prims.view_of", is_view=True, empty="any")(_same)
aten_spelling("_to_copy prims.convert_element_type", empty="any")(lambda x, dtype=None: converted(x, dtype))
aten_spelling("_unsafe_view", zero_dim=no_sizes_in("size"))(lambda x, size: reshape(x, size))
aten_spelling("constant_pad_nd", empty="any")(lambda x, widths, value=0: pad(x, widths, value=value))
aten_spelling("fill", ranks={"value": [0]})(lambda x, value: expand(converted(value, x.dtype), x.shape))
aten_spelling("__lshift__")(SPELLINGS["bitwise_left_shift"].compute)
aten_spelling("__rshift__")(SPELLINGS["bitwise_right_shift"].compute)
aten_spelling("zero")(lambda x: full_like(x, 0))
aten_spelling("copy", zero_dim=like("x"))(lambda x, source, _=False: expand(converted(source, x.dtype), x.shape))


@aten_spelling("slice", is_view=True, empty="any")
def sliced(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    if (step := to_int(step, "the step of a slice")) < 1:
        value_error(f"the step of a slice must be positive, not {step}")
    whole, sizes, axis = rounded(x), tuple(sizes_of(x)), axis_of(dim, x.dim)
    first, last = _bound(start, 0, sizes[axis]), _bound(end, sizes[axis], sizes[axis])
    length = size_of(current().resolved(ex.maximum(ex.as_expr(last) - first, 0)))
    if has_empty_axis(shape := replaced(sizes, axis, (length + (step - 1)) // step)):
        return empty(shape, to_torch(x.dtype))
    index = replaced(ir.axes(shape), axis, ir.axes(shape)[axis] * step + first)
    return Tensor.view_of(tiles.remap(whole, shape, ex.as_exprs(shape), index), x, whole)


@aten_spelling("narrow.default", is_view=True, empty="any")
def narrowed(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Unlike the spelling, which may take a tile that overhangs a dynamic axis, this raises as torch does."""
    extent, first, count = extent_of(x, dim), to_size(start, "start"), to_size(length, "length")
    first = first if is_at_most(0, first) else first + extent
    if not (is_at_most(0, first) and is_at_most(0, count) and is_at_most(first + count, extent)):
        value_error(f"axis {dim} of {x.shape} has no {length} elements from {start}")
    return sliced(x, dim, for_users(first), for_users(first + count))


@aten_spelling("size.default stride.default numel.default", applies=lambda given: is_dynamic(sizes_of(given["x"])))
def as_ints(x: Tensor) -> None:
    """Refuses C++ that takes dynamic sizes for ints, so that they are made static."""
    [*map(int, sizes_of(x))]


def _bound(given: int | None, default: Size, extent: Size) -> Size:
    """Returns a bound of a slice, counted from the front and brought inside the axis."""
    if given is None or (isinstance(given, int) and given >= ir.MAX_EXTENT):
        return default if given is None else extent
    at = ex.as_expr(to_size(given, "a bound of a slice"))
    return size_of(current().resolved(ex.clamp(ex.select(ex.is_nonneg(at), at, at + extent), ex.as_expr(extent))))


@aten_spelling("as_strided", is_view=True, zero_dim=no_sizes_in("size"))
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """Takes a view of a contiguous tensor, within its own elements. A kernel knows nothing of the memory around it."""
    link, shape = x.contents.sharing.link, tuple(to_int(each, "a size of as_strided") for each in size) or (1,)
    stride, storage_offset = [to_int(each, "a stride") for each in stride], to_int(storage_offset or 0, "an offset")
    if has_empty_axis(size):
        return empty(size, to_torch(x.dtype))
    flat = sum((at * step for at, step in zip(ir.axes(shape), stride, strict=False)), ex.as_expr(storage_offset))
    if (link and not is_contiguous(link)) or flat.high >= math.prod(sizes_of(x)):
        value_error(f"torch takes this view by strides. {remedy_for('as_strided')}")
    whole = rounded(row := reshape(x, -1))
    return Tensor.view_of(tiles.remap(whole, shape, ex.as_exprs(shape), (flat,)), row, whole)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _picks_one(given: Any) -> bool:
    return ndim(given["x"]) == sum(each is not None and not ndim(each) for each in given["indices"])


@aten_spelling("index _unsafe_index", zero_dim=_picks_one)
def index(x: Tensor, indices: Any) -> Any:
    return ops.indexing.read(x, _key(indices))


@aten_spelling("embedding", ranks={"weight": [2]})
def embedded(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    return embedding(indices, weight, None if padding_idx < 0 else padding_idx, scale_grad_by_freq=scale_grad_by_freq)


@aten_spelling("_assert_async")
def assert_async(condition: Tensor, message: str = "a tensor that was asserted is zero") -> None:
    checks.require(rounded(converted(condition, BOOL)), RuntimeError, message)


@aten_spelling("index_put_ _index_put_impl_", empty="any")
def index_put_into(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, _: bool = False) -> Tensor:
    """Writes through a key that may skip axes. As in torch, indices that are not adjacent put their axes first."""
    named = [axis for axis, each in enumerate(indices) if each is not None]
    if not accumulate:
        ops.indexing.write(x, _key(indices), converted(values, x.dtype))
        return x
    front, given = list(range(len(named))), [indices[axis] for axis in named]
    if named[-1] - named[0] == len(named) - 1:
        rank = max(map(ndim, given))
        values = with_rank(values, x.dim - len(named) + rank)
        values = movedim(values, list(range(named[0], named[0] + rank)), list(range(rank))) if rank else values
    moved = SPELLINGS["index_put"].compute(movedim(x, named, front), given, values, True)
    return written(movedim(moved, front, named), x)


@aten_spelling("index_put _unsafe_index_put", zero_dim=like("x"), empty="any")
def index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    return index_put_into(ops.clone(x), indices, values, accumulate)


@aten_spelling("convolution", one_dtype="x weight bias")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if transposed:
        return windows.conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return windows.conv(x, weight, bias, stride, padding, dilation, groups)


@aten_spelling("col2im", ranks={"x": [2, 3]})
def col2im(
    x: Tensor,
    size: Sequence[int],
    taps: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    size = [to_size(each, "output_size") for each in size]  # type: ignore[misc]
    axes = zip(size, taps, dilation, padding, stride, strict=True)
    steps = [(n + (2 * border - gap * (k - 1) - 1)) // step + 1 for n, k, gap, border, step in axes]
    *batch, rows, _ = sizes_of(x)
    pieces = reshape(x, math.prod(batch), rows // math.prod(taps), *taps, *steps)
    return converted(reshape(windows.folded(pieces, size, stride, padding, dilation), *batch, -1, *size), x.dtype)


def _normalising(name: str) -> Any:
    return lambda x, dim, to_float: SPELLINGS[name].compute(x, dim, torch.float32 if to_float else None)


aten_spelling("_softmax")(_normalising("softmax"))
aten_spelling("_log_softmax")(_normalising("log_softmax"))
for count in (2, 3):
    aten_spelling(f"_adaptive_avg_pool{count}d", dtypes={"input": FLOAT})(windows.adaptive_average_pool(count))
    aten_spelling(f"adaptive_max_pool{count}d", dtypes={"input": FLOAT})(windows.adaptive_max_pool(count))
