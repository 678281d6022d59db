"""The operators of torch's backward graphs for which torch has no decomposition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pypto.language.aten.decompositions.common import widened
from pypto.language.aten.table import decomposition
from pypto.language.torch_spellings.windows import for_each_axis

aten = torch.ops.aten


@decomposition("convolution_backward")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    count = x.dim() - 2
    stride, padding, dilation = (for_each_axis(each, count, "each size", 0) for each in (stride, padding, dilation))
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation, strict=True)]

    def of_input() -> Tensor:
        # A last stride of room covers the elements that no window reached, and the slice then gives the exact size.
        spare = [0 if transposed else step - 1 for step in stride]
        found = aten.convolution(grad, weight, None, stride, padding, dilation, not transposed, spare, groups)
        return found[(..., *map(slice, x.shape[2:]))]

    def of_weight() -> Tensor:
        image, centres = (grad, x) if transposed else (x, grad)
        windows = functional.pad(image, [border for each in padding[::-1] for border in (each, each)])
        for axis in range(count):
            windows = windows.unfold(2 + axis, reach[axis], stride[axis])[..., :: dilation[axis]]
            windows = windows.narrow(2 + axis, 0, centres.shape[2 + axis])
        # [groups, channels of a group, batch * positions], and the same with the taps after the channels
        rows = centres.transpose(0, 1).flatten(1).unflatten(0, (groups, -1))
        columns = windows.movedim(1, 1 + count).flatten(0, count).flatten(1).unflatten(1, (groups, -1))
        return (rows @ columns.transpose(0, 1)).reshape(weight.shape)

    def of_bias() -> Tensor:
        return grad.sum([0, *range(2, grad.dim())])

    gradients = zip((of_input, of_weight, of_bias), wanted, strict=True)
    return tuple(compute() if is_wanted else None for compute, is_wanted in gradients)


@decomposition("_weight_norm_interface_backward")
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    unit = widened(v) / norms
    along = (grad * unit).sum([axis for axis in range(v.dim()) if axis != dim], keepdim=True)
    return ((grad - unit * along) * (g / norms)).to(v.dtype), along.to(g.dtype)


def _max_pool_backward(count: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Adds each gradient at the position of its maximum. The positions are the last argument."""
    zeros = widened(x.new_zeros(x.shape)).flatten(-count)
    return zeros.scatter_add(-1, rest[-1].flatten(-count), widened(grad).flatten(-count)).view(x.shape).to(x.dtype)


def _spread(grad: Tensor, axis: int, size: int, taps: int, last: Tensor, span: Callable[..., Any]) -> Tensor:
    """Gives each of `size` positions the sum of the gradients of the windows that hold it.

    Those are among the `taps` that end with its `last`. `span` gives a window's start, its end and its divisor.
    """
    grad, at, total = grad.movedim(axis, -1), torch.arange(size), torch.zeros(())
    for window in (last - tap for tap in range(taps)):
        start, end, divisor = span(window)
        holds = (window >= 0) & (window < grad.shape[-1]) & (start <= at) & (at < end)
        total = total + (grad.index_select(-1, window.where(holds, 0)) / divisor).where(holds, 0)
    return total.movedim(-1, axis)


def _average_pool_backward(
    count: int,
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    def span(size: int, taps: int, step: int, border: int, window: Tensor) -> tuple[Tensor, Tensor, Any]:
        start, margin = window * step - border, border * counts_padding
        return start, start + taps, 1 if divisor else (start + taps).clamp(max=size + margin) - start.clamp(min=-margin)

    found = widened(grad)
    settings = (for_each_axis(each, count, "each size", 0) for each in (kernel, stride or kernel, padding))
    for axis, taps, step, border in zip(range(-count, 0), *settings, strict=True):
        last = (torch.arange(size := x.shape[axis]) + border) // step
        found = _spread(found, axis, size, -(-taps // step), last, functools.partial(span, size, taps, step, border))
    return (found / (divisor or 1)).to(x.dtype)


def _adaptive_pool_backward(count: int, grad: Tensor, x: Tensor) -> Tensor:
    def span(size: int, windows: int, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        start, end = window * size // windows, ((window + 1) * size + windows - 1) // windows
        return start, end, end - start

    found = widened(grad)
    for axis in range(-count, 0):
        size, windows = x.shape[axis], grad.shape[axis]
        last, taps = (torch.arange(1, size + 1) * windows - 1) // size, 2 if windows <= size else windows // size + 2
        found = _spread(found, axis, size, taps, last, functools.partial(span, size, windows))
    return found.to(x.dtype)


for _count in (2, 3):
    _maxima = f"max_pool{_count}d_with_indices_backward adaptive_max_pool{_count}d_backward"
    decomposition(_maxima)(functools.partial(_max_pool_backward, _count))
    decomposition(f"avg_pool{_count}d_backward")(functools.partial(_average_pool_backward, _count))
    decomposition(f"_adaptive_avg_pool{_count}d_backward")(functools.partial(_adaptive_pool_backward, _count))
