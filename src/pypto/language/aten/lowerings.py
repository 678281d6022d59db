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
from pypto.language import checks, ops, tiles
from pypto.language.aten.remedies import remedy_for
from pypto.language.aten.stand_ins import empty
from pypto.language.aten.table import lowering
from pypto.language.ops.operands import FLOAT, axis_of, replaced
from pypto.language.tensor.tensor import Tensor, ndim, rounded
from pypto.language.tensor.views import is_contiguous
from pypto.language.torch_spellings import windows
from pypto.language.torch_spellings.creation import full_like
from pypto.language.torch_spellings.empties import has_empty_axis, sizes_of
from pypto.language.torch_spellings.lookups import embedding
from pypto.language.torch_spellings.promotion import converted
from pypto.language.torch_spellings.rearranging import pad
from pypto.language.torch_spellings.rules import like, no_sizes_in
from pypto.language.torch_spellings.shapes import expand, movedim, reshape, with_rank
from pypto.language.torch_spellings.sharing import written
from pypto.language.torch_spellings.table import SPELLINGS
from pypto.runtime.dtypes import to_torch


def _same(x: Tensor) -> Tensor:
    return x


lowering("alias lift_fresh lift_fresh_copy prims.view_of", is_view=True, empty="any")(_same)
lowering("_to_copy prims.convert_element_type", empty="any")(lambda x, dtype=None: converted(x, dtype))
lowering("_unsafe_view", zero_dim=no_sizes_in("size"))(lambda x, size: reshape(x, size))
lowering("constant_pad_nd", empty="any")(lambda x, widths, value=0: pad(x, widths, value=value))
lowering("fill", ranks={"value": [0]})(lambda x, value: expand(converted(value, x.dtype), x.shape))
lowering("__lshift__")(SPELLINGS["bitwise_left_shift"].compute)
lowering("__rshift__")(SPELLINGS["bitwise_right_shift"].compute)
lowering("zero")(lambda x: full_like(x, 0))
lowering("copy", zero_dim=like("x"))(lambda x, source, _=False: expand(converted(source, x.dtype), x.shape))


@lowering("slice", is_view=True, empty="any")
def sliced(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    if step < 1:
        value_error(f"the step of a slice must be positive, not {step}")
    whole, sizes, axis = rounded(x), tuple(map(int, sizes_of(x))), axis_of(dim, x.dim)
    places = range(sizes[axis])[start:end:step]
    if has_empty_axis(shape := replaced(sizes, axis, len(places))):
        return empty(shape, to_torch(x.dtype))
    index = replaced(ir.axes(shape), axis, ir.axes(shape)[axis] * step + places.start)
    return Tensor.view_of(tiles.remap(whole, shape, ex.as_exprs(shape), index), x, whole)


@lowering("as_strided", is_view=True, zero_dim=no_sizes_in("size"))
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """Takes a view of a contiguous tensor, within its own elements. A kernel knows nothing of the memory around it."""
    link, shape = x.contents.sharing.link, tuple(size) or (1,)
    if has_empty_axis(size):
        return empty(size, to_torch(x.dtype))
    flat = sum((at * step for at, step in zip(ir.axes(shape), stride, strict=False)), ex.as_expr(storage_offset or 0))
    if (link and not is_contiguous(link)) or flat.high >= math.prod(x.shape):
        value_error(f"torch takes this view by strides. {remedy_for('as_strided')}")
    whole = rounded(row := reshape(x, -1))
    return Tensor.view_of(tiles.remap(whole, shape, ex.as_exprs(shape), (flat,)), row, whole)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _picks_one(given: Any) -> bool:
    return ndim(given["x"]) == sum(each is not None and not ndim(each) for each in given["indices"])


@lowering("index _unsafe_index", zero_dim=_picks_one)
def index(x: Tensor, indices: Any) -> Any:
    return ops.indexing.read(x, _key(indices))


@lowering("embedding", ranks={"weight": [2]})
def embedded(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    return embedding(indices, weight, None if padding_idx < 0 else padding_idx, scale_grad_by_freq=scale_grad_by_freq)


@lowering("_assert_async")
def assert_async(condition: Tensor, message: str = "a tensor that was asserted is zero") -> None:
    checks.require(rounded(converted(condition, BOOL)), RuntimeError, message)


@lowering("index_put_ _index_put_impl_", empty="any")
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


@lowering("index_put _unsafe_index_put", zero_dim=like("x"), empty="any")
def index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    return index_put_into(ops.clone(x), indices, values, accumulate)


@lowering("convolution", one_dtype="x weight bias")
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


@lowering("col2im", ranks={"x": [2, 3]})
def col2im(
    x: Tensor,
    size: Sequence[int],
    taps: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    axes = zip(size, taps, dilation, padding, stride, strict=True)
    steps = [(n + (2 * border - gap * (k - 1) - 1)) // step + 1 for n, k, gap, border, step in axes]
    *batch, rows, _ = x.shape
    pieces = reshape(x, math.prod(batch), rows // math.prod(taps), *taps, *steps)
    return converted(reshape(windows.folded(pieces, size, stride, padding, dilation), *batch, -1, *size), x.dtype)


def _normalising(name: str) -> Any:
    return lambda x, dim, to_float: SPELLINGS[name].compute(x, dim, torch.float32 if to_float else None)


lowering("_softmax")(_normalising("softmax"))
lowering("_log_softmax")(_normalising("log_softmax"))
for count in (2, 3):
    lowering(f"_adaptive_avg_pool{count}d", dtypes={"input": FLOAT})(windows.adaptive_average_pool(count))
    lowering(f"adaptive_max_pool{count}d", dtypes={"input": FLOAT})(windows.adaptive_max_pool(count))
