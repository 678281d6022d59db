"""Convolution and pooling. As in torch, the batch axis may be missing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from pypto.error import value_error
from pypto.language import ops, tiles
from pypto.language.ops.operands import NUMBER
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.arguments import listed
from pypto.language.torch_spellings.arithmetic import div
from pypto.language.torch_spellings.creation import full_like
from pypto.language.torch_spellings.empties import has_empty_axis, refuse_empty, sizes_of
from pypto.language.torch_spellings.promotion import converted, working
from pypto.language.torch_spellings.rearranging import pad, unfold
from pypto.language.torch_spellings.reductions import amax, total
from pypto.language.torch_spellings.rules import counts_elements
from pypto.language.torch_spellings.shapes import squeeze
from pypto.language.torch_spellings.table import spelling

Sizes: TypeAlias = int | Sequence[int]


def _for_each_axis(sizes: Sizes, count: int) -> list[int]:
    if len(given := listed(sizes)) not in (1, count):
        value_error(f"expected one size, or one for each of the {count} axes, got {sizes}")
    return given * (count // len(given))


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    if input.dim < weight.dim:
        return squeeze(conv(ops.unsqueeze(input, 0), weight, bias, stride, padding, dilation, groups), 0)
    count = weight.dim - 2
    strides, dilations = _for_each_axis(stride, count), _for_each_axis(dilation, count)
    if has_empty_axis([*sizes_of(input)[2:], *sizes_of(weight)]):
        refuse_empty("a convolution", input, weight)
    if padding == "same":
        if set(strides) != {1}:
            value_error(f"padding='same' needs a stride of 1, got {stride}. Give the padding as numbers")
        totals = [step * (size - 1) for step, size in zip(dilations, weight.shape[2:], strict=True)]
    elif isinstance(padding, str):
        totals = [0] * count if padding == "valid" else value_error(f"padding is 'same' or 'valid', not {padding!r}")
    else:
        totals = [2 * width for width in _for_each_axis(padding, count)]
    widths = [width for both in totals for width in (both // 2, both - both // 2)]
    extras = None if bias is None else {"bias_tensor": bias}
    return ops.conv(
        input, weight, input.dtype, [*strides], [*widths], [*dilations], groups=groups, extend_params=extras
    )


def _windows(input: Tensor, count: int, size: Sizes, stride: Sizes | None, padding: Sizes, filler: float) -> Tensor:
    """Returns `input` unfolded, with `count` more axes for the elements of each window."""
    extents, borders = _for_each_axis(size, count), _for_each_axis(padding, count)
    if not all(0 <= border <= extent // 2 for border, extent in zip(borders, extents, strict=True)):
        value_error(f"the padding of a pool must be from 0 to half its window, got {padding} for {size}")
    if has_empty_axis(sizes_of(input)[-count - 1 :]):
        refuse_empty("a pool", input)
    windows = pad(input, [width for each in reversed(borders) for width in (each, each)], value=filler)
    steps = extents if stride is None or not listed(stride) else _for_each_axis(stride, count)
    for extent, step in zip(extents, steps, strict=True):
        windows = unfold(windows, -count, extent, step)
    return windows


def _max_pool(count: int) -> Callable[..., Tensor]:
    def call(
        input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, **rest: Sizes
    ) -> Tensor:
        if set(listed(rest.pop("dilation", 1))) != {1} or any(rest.values()):
            value_error("max pooling takes no dilation, ceil_mode or return_indices. Use `unfold` and `max`")
        lowest = -math.inf if NUMBER.of(input).is_float else input.dtype.int_range[0]
        with tiles.ties_to("first"):
            return amax(_windows(input, count, kernel_size, stride, padding, lowest), list(range(-count, 0)))

    return call


def _average_pool(count: int) -> Callable[..., Tensor]:
    def call(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        *,
        count_include_pad: bool = True,
    ) -> Tensor:
        x, axes = converted(input, working(NUMBER.of(input))), list(range(-count, 0))
        values, ones = (_windows(each, count, kernel_size, stride, padding, 0) for each in (x, full_like(x, 1)))
        counts = math.prod(values.shape[-count:]) if count_include_pad else total(ones, axes)
        return converted(
            div(total(values, axes), counts, rounding_mode=None if x.dtype.is_float else "trunc"), input.dtype
        )

    return call


for count in (1, 2, 3):
    ranks = {"input": [count + 1, count + 2]}
    spelling(f"conv{count}d", ranks=ranks | {"weight": [count + 2], "bias": [1]}, trim=counts_elements)(conv)
    spelling(f"max_pool{count}d", ranks=ranks, trim=counts_elements)(_max_pool(count))
    spelling(f"avg_pool{count}d", ranks=ranks, trim=counts_elements)(_average_pool(count))
