"""Convolution and pooling. As in torch, the batch axis may be missing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import Expr
from pypto.ir.extents import Size
from pypto.ir.nodes import Tile
from pypto.language import ops, tiles
from pypto.language.ops.operands import FLOAT, NUMBER, exact, masked, replaced
from pypto.language.scalars.positions import to_size
from pypto.language.tensor.tensor import Tensor, rounded
from pypto.language.torch_spellings.arguments import listed
from pypto.language.torch_spellings.empties import has_empty_axis, refuse_empty, sizes_of
from pypto.language.torch_spellings.linear_algebra import accumulated
from pypto.language.torch_spellings.promotion import converted
from pypto.language.torch_spellings.reductions import mean
from pypto.language.torch_spellings.requirements import same_shape
from pypto.language.torch_spellings.rules import counts_elements
from pypto.language.torch_spellings.shapes import movedim, reshape, squeeze
from pypto.language.torch_spellings.table import spelling

Sizes: TypeAlias = int | Sequence[int]

_MOST_UNROLLED = 8  # taps along one axis. More are an axis that is reduced


class Sweep(NamedTuple):
    """How a window moves along one axis of the input."""

    steps: Size
    valid: Expr  # of those steps
    taps: Size
    source: Callable[[Expr, Expr], Expr]  # the position that a step reads at a tap. It may lie outside
    divisor: Callable[[Expr], Expr]  # of the average at a step


def for_each_axis(sizes: Sizes, count: int, what: str, least: int = 1) -> list[int]:
    if len(given := listed(sizes)) not in (1, count) or min(given) < least:
        value_error(f"{what} must be one int, or one for each of the {count} axes, and at least {least}: got {sizes}")
    return given * (count // len(given))


def _sliding(
    x: Tile, axis: int, taps: int, stride: int, border: int, gap: int, rounds_up: bool, counts_border: bool
) -> Sweep:
    """Returns the sweep of a window of fixed size, with `gap` from each tap to the next."""
    slack, end = 2 * border - gap * (taps - 1) - 1, x.valid[axis]
    slack = min(slack + stride - 1, border - 1) if rounds_up else slack  # no window starts in the far border
    if (steps := (x.shape[axis] + (slack + stride)) // stride) - 1 < 0:
        value_error(f"a window of {taps} does not fit an axis of {x.shape[axis]}. Add padding")

    def count(step: Expr) -> Expr:
        start = step * stride - border
        if counts_border:
            return ex.minimum(taps, end + border - start) if rounds_up else ex.as_expr(taps)
        return ex.minimum(start + taps, end) - ex.maximum(start, 0)

    valid = ex.maximum(end + slack + stride, 0) // stride
    return Sweep(steps, valid, taps, lambda step, tap: step * stride + tap * gap - border, count)


def _adaptive(x: Tile, axis: int, steps: Size) -> Sweep:
    """Returns the sweep that covers an axis in so many steps. Neighbours overlap where those do not divide it."""
    extent, end = x.shape[axis], x.valid[axis]
    is_known = isinstance(steps, int) and isinstance(extent, int) and end == ex.as_expr(extent)
    overlap = steps - (math.gcd(extent, steps) if is_known else 1)

    def count(step: Expr) -> Expr:
        return ((step + 1) * end + (steps - 1)) // steps - step * end // steps

    def source(step: Expr, tap: Expr) -> Expr:
        at = step * end // steps + tap
        return ex.select(ex.at_most(tap, count(step) - 1), at, ex.as_expr(-1)) if overlap != 0 else at

    return Sweep(steps, ex.as_expr(steps), (extent + (overlap + steps - 1)) // steps, source, count)


def _combined(combiner: ir.Combiner, taps: Size, shape: ir.Shape, valid: ir.Index, term: Callable[..., Tile]) -> Tile:
    """Combines `term(shape, valid, position, tap)` over the taps, in their order."""
    if isinstance(taps, int) and taps <= _MOST_UNROLLED:
        terms = (term(shape, valid, ir.axes(shape), ex.as_expr(tap)) for tap in range(taps))
        return functools.reduce(functools.partial(tiles.apply, combiner), terms)
    *position, tap = ir.axes(wider := (*shape, taps))
    every = term(wider, (*valid, ex.as_expr(taps)), tuple(position), tap)
    return tiles.drop_axis(tiles.reduce(combiner, every, -1), len(shape))


def _pooled(combiner: ir.Combiner, x: Tile, axis: int, sweep: Sweep) -> Tile:
    lowest = -math.inf if x.dtype.is_float else x.dtype.int_range[0]

    def term(shape: ir.Shape, valid: ir.Index, position: ir.Index, tap: Expr) -> Tile:
        at = sweep.source(position[axis], tap)
        found = tiles.remap(x, shape, valid, replaced(position, axis, at), zero_outside=True)
        return found if combiner == "add" else masked(found, [at, x.valid[axis] - 1 - at], lowest)

    with tiles.ties_to("first"):
        return _combined(
            combiner, sweep.taps, replaced(x.shape, axis, sweep.steps), replaced(x.valid, axis, sweep.valid), term
        )


def _pooled_all(combiner: ir.Combiner, x: Tile, sweeps: Sequence[Sweep]) -> Tile:
    """Pools the last axes one by one. A maximum starts from the last, so that of equal elements the first wins."""
    numbered = [*enumerate(sweeps, len(x.shape) - len(sweeps))]
    for axis, sweep in numbered if combiner == "add" else reversed(numbered):
        x = _pooled(combiner, x, axis, sweep)
    return x


def _windows(x: Tile, sweeps: Sequence[Sweep]) -> tuple[Tile, ir.Index]:
    """Returns `[..., *steps, *taps]` with zeros outside `x`, and where on the swept axes each element comes from."""
    first, taps = len(x.shape) - len(sweeps), [each.taps for each in sweeps]
    shape = (*x.shape[:first], *(each.steps for each in sweeps), *taps)
    valid = (*x.valid[:first], *(each.valid for each in sweeps), *ex.as_exprs(taps))
    at = ir.axes(shape)
    places = tuple(sweep.source(at[axis], at[axis + len(sweeps)]) for axis, sweep in enumerate(sweeps, first))
    return tiles.remap(x, shape, valid, (*at[:first], *places), zero_outside=True), places


def _average(input: Tensor, sweeps: Sequence[Sweep], divisor: int | None = None) -> Tensor:
    sums = _pooled_all("add", exact(input, NUMBER), sweeps)
    counts = (sweep.divisor(step) for sweep, step in zip(sweeps, ir.axes(sums.shape)[-len(sweeps) :], strict=True))
    count = ex.product([*counts]) if divisor is None else ex.as_expr(divisor)
    by = count.const if count.is_const else tiles.cast(tiles.position(count, sums.shape, sums.valid), sums.dtype)
    return Tensor.of(tiles.cast(tiles.apply("div", sums, by), input.dtype))


def _maximum(input: Tensor, sweeps: Sequence[Sweep], with_indices: bool) -> Any:
    """Returns the maxima, and if asked their flat positions in the pooled axes: of the first, or of the last NaN."""
    x, count = exact(input, NUMBER), len(sweeps)
    values = Tensor.of(tiles.cast(largest := _pooled_all("max", x, sweeps), input.dtype))
    if not with_indices:
        return values
    (windows, places), ends = _windows(x, sweeps), x.valid[-count:]
    largest = tiles.remap(largest, windows.shape, windows.valid, ir.axes(windows.shape)[:-count])
    flat, never = tiles.cast(tiles.position(ir.flatten(places, ends), windows.shape, windows.valid), INT64), ex.HIGHEST
    keys = tiles.apply("where", tiles.apply("eq", windows, largest), flat, never)
    keys = tiles.apply("where", tiles.apply("ne", windows, windows), tiles.apply("not", flat), keys)
    keys = masked(keys, [*places, *(end - 1 - at for end, at in zip(ends, places, strict=True))], never)
    for _ in sweeps:
        keys = tiles.drop_axis(tiles.reduce("min", keys, -1), len(keys.shape) - 1)
    return values, Tensor.of(tiles.apply("max", keys, tiles.apply("not", keys)))


def _pool_sweeps(
    input: Tensor, count: int, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, *flags: bool
) -> list[Sweep]:
    taps, borders = for_each_axis(size, count, "kernel_size"), for_each_axis(padding, count, "padding", 0)
    if any(border > extent // 2 for border, extent in zip(borders, taps, strict=True)):
        value_error(f"the padding of a pool must be from 0 to half its window, got {padding} for {size}")
    if has_empty_axis(sizes_of(input)[-count - 1 :]):
        refuse_empty("a pool", input)
    strides = taps if stride is None or not listed(stride) else for_each_axis(stride, count, "stride")
    x, axes = rounded(input), zip(taps, strides, borders, for_each_axis(dilation, count, "dilation"), strict=True)
    return [_sliding(x, axis, *each, *flags) for axis, each in enumerate(axes, -count)]


def _adaptive_sweeps(input: Tensor, count: int, output_size: Any) -> list[Sweep]:
    x, wanted = rounded(input), listed(output_size) if isinstance(output_size, Sequence) else [output_size] * count
    if has_empty_axis(sizes_of(input)[-count:]):
        refuse_empty("a pool", input)
    wanted = [None if each is None else to_size(each, "output_size") for each in wanted]
    if len(wanted) != count or any(each is not None and each - 1 < 0 for each in wanted):
        value_error(f"output_size must have a positive size for each of the {count} axes, got {output_size}")
    same = functools.partial(_sliding, taps=1, stride=1, border=0, gap=1, rounds_up=False, counts_border=True)
    return [same(x, axis) if n is None else _adaptive(x, axis, n) for axis, n in enumerate(wanted, -count)]


def _max_pool(count: int, with_indices: bool) -> Callable[..., Any]:
    def call(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        sweeps = _pool_sweeps(input, count, kernel_size, stride, padding, dilation, ceil_mode, False)
        return _maximum(input, sweeps, with_indices or return_indices)

    return call


def _average_pool(count: int) -> Callable[..., Tensor]:
    def call(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if divisor_override == 0:
            value_error("divisor_override cannot be zero")
        sweeps = _pool_sweeps(input, count, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)
        return _average(input, sweeps, divisor_override)

    return call


def adaptive_average_pool(count: int) -> Callable[..., Tensor]:
    def call(input: Tensor, output_size: Any) -> Tensor:
        sweeps = _adaptive_sweeps(input, count, output_size)
        if all(each.steps == 1 for each in sweeps):
            return mean(input, list(range(-count, 0)), keepdim=True)
        return _average(input, sweeps)

    return call


def adaptive_max_pool(count: int) -> Callable[..., Any]:
    return lambda input, output_size: _maximum(input, _adaptive_sweeps(input, count, output_size), with_indices=True)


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
    strides, dilations = for_each_axis(stride, count, "stride"), for_each_axis(dilation, count, "dilation")
    if has_empty_axis([*sizes_of(input)[2:], *sizes_of(weight)]):
        refuse_empty("a convolution", input, weight)
    if padding == "same":
        if set(strides) != {1}:
            value_error(f"padding='same' needs a stride of 1, got {stride}. Give the padding as numbers")
        totals = [step * (size - 1) for step, size in zip(dilations, weight.shape[2:], strict=True)]
    elif isinstance(padding, str):
        totals = [0] * count if padding == "valid" else value_error(f"padding is 'same' or 'valid', not {padding!r}")
    else:
        totals = [2 * width for width in for_each_axis(padding, count, "padding", 0)]
    widths = [(both // 2, both - both // 2) for both in totals]
    if input.dtype.is_int:
        padded = ops.pad(input, [width for pair in reversed(widths) for width in pair])
        return _with_bias(_conv_of_integers(padded, weight, strides, dilations, groups), bias, input)
    extras, paddings = None if bias is None else {"bias_tensor": bias}, [width for pair in widths for width in pair]
    return ops.conv(
        input, weight, input.dtype, [*strides], [*paddings], [*dilations], groups=groups, extend_params=extras
    )


def _conv_of_integers(input: Tensor, weight: Tensor, strides: list[int], gaps: list[int], groups: int) -> Tensor:
    (batch, channels, *_), (outputs, per_group, *taps), x = sizes_of(input), sizes_of(weight), rounded(input)
    if channels != per_group * groups or outputs % groups:
        value_error(f"the shapes {input.shape} and {weight.shape} do not make a convolution of {groups} groups")
    sweeps = [_sliding(x, 2 + n, size, strides[n], 0, gaps[n], False, False) for n, size in enumerate(taps)]
    windows, steps = Tensor.of(_windows(x, sweeps)[0]), [each.steps for each in sweeps]
    windows = movedim(windows, list(range(2, x_rank := len(x.shape))), list(range(2 - x_rank, 0)))
    patches = reshape(windows, batch, groups, per_group * math.prod(taps), math.prod(steps))
    return reshape(accumulated(reshape(weight, groups, outputs // groups, -1), patches), batch, outputs, *steps)


def _with_bias(sums: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    if bias is not None:
        NUMBER.shared_by(like, bias)
        if not same_shape(sizes_of(bias), sizes_of(sums)[1:2]):
            value_error(f"the bias must have one element for each of the {sums.shape[1]} channels, not {bias.shape}")
        sums = sums + reshape(converted(bias, sums.dtype), -1, *[1] * (sums.dim - 2))
    return converted(sums, like.dtype)


def _overlapped(x: Tile, axis: int, extent: int, stride: int, border: int, gap: int) -> Tile:
    """Adds up windows where they overlap. Axis 2 of `x` has their taps, and goes; `axis` has their steps."""

    def term(shape: ir.Shape, valid: ir.Index, position: ir.Index, turn: Expr) -> Tile:
        at = position[axis - 1] + border
        if gap == 1:  # only one tap in each `stride` reaches a position
            tap, step = at % stride + turn * stride, at // stride - turn
        else:
            tap, start = turn, at - turn * gap
            step = ex.select(ex.is_zero(start % stride), start // stride, ex.as_expr(-1))
        index = replaced(position, axis - 1, step)
        return tiles.remap(x, shape, valid, (*index[:2], tap, *index[2:]), zero_outside=True)

    shape, valid = (
        replaced(replaced(x.shape, axis, extent), 2),
        replaced(replaced(x.valid, axis, ex.as_expr(extent)), 2),
    )
    return _combined("add", -(-x.shape[2] // stride) if gap == 1 else x.shape[2], shape, valid, term)


def folded(windows: Tensor, extents: Sequence[int], stride: Sizes, padding: Sizes, dilation: Sizes) -> Tensor:
    """Returns `[N, C, *extents]`, the sum of `[N, C, *taps, *steps]` with each window put where it would be read."""
    x, count = exact(windows, NUMBER), len(extents)
    settings = (for_each_axis(each, count, "each size", 0) for each in (stride, padding, dilation))
    for each in zip(extents, *settings, strict=True):
        x = _overlapped(x, 2 + count, *each)
    return Tensor.of(x)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    """Returns a transposed convolution: one matmul gives each position's window, and the windows are folded."""
    (batch, channels, *steps), (inputs, per_group, *taps) = sizes_of(input), sizes_of(weight)
    strides, borders, extras, gaps = (
        for_each_axis(each, len(taps), "each size", 0) for each in (stride, padding, output_padding, dilation)
    )
    if channels != inputs or channels % groups:
        value_error(f"the shapes {input.shape} and {weight.shape} do not make a convolution of {groups} groups")
    if any(extra >= max(others) for extra, *others in zip(extras, strides, gaps, strict=True)):
        value_error(f"output_padding must be less than the stride or the dilation, got {output_padding}")
    filters = ops.transpose(reshape(weight, groups, channels // groups, -1), 1, 2)
    windows = accumulated(filters, reshape(input, batch, groups, channels // groups, math.prod(steps)))
    extents = [
        (count - 1) * strides[n] + (gaps[n] * (taps[n] - 1) + extras[n] + 1 - 2 * borders[n])
        for n, count in enumerate(steps)
    ]
    sums = folded(reshape(windows, batch, groups * per_group, *taps, *steps), extents, strides, borders, gaps)
    return _with_bias(sums, bias, input)


for count in (1, 2, 3):
    ranks = {"input": [count + 1, count + 2]}
    pool = functools.partial(spelling, ranks=ranks, trim=counts_elements)
    pool(f"conv{count}d", ranks=ranks | {"weight": [count + 2], "bias": [1]})(conv)
    pool(f"max_pool{count}d")(_max_pool(count, with_indices=False))
    pool(f"max_pool{count}d_with_indices")(_max_pool(count, with_indices=True))
    pool(f"avg_pool{count}d")(_average_pool(count))
    pool(f"adaptive_avg_pool{count}d", dtypes={"input": FLOAT})(adaptive_average_pool(count))
