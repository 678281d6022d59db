"""Tensors made from numbers alone, as by `torch.zeros` and `torch.arange`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pypto.error import type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FP32, FP64, INT64, DataType
from pypto.ir.expr import Expr
from pypto.ir.nodes import Tile
from pypto.language import checks, hidden, ops, tiles
from pypto.language.ops.movement import static_extents
from pypto.language.ops.operands import NUMBER, Operand, Scalar, is_float, is_number, is_run_time, number
from pypto.language.ops.operands import scalar_operand as as_scalar
from pypto.language.recording import current
from pypto.language.scalars.integers import SymbolicScalar, SymInt, is_symbolic
from pypto.language.scalars.positions import to_expr, to_int, to_size
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, ndim, rounded
from pypto.language.torch_spellings.arguments import Arguments, listed
from pypto.language.torch_spellings.pieces import stack
from pypto.language.torch_spellings.promotion import AnyDtype, converted, dtype_named
from pypto.language.torch_spellings.rules import always, never, no_sizes_in
from pypto.language.torch_spellings.table import F, spelling
from pypto.runtime.dtypes import to_torch

_MOST_RUNS = 64  # of equal numbers, in a constant that is written into the program

FACTORIES: set[str] = set()  # the names of the spellings that take no tensor


def factory(names: str, **rules: Any) -> Callable[[F], F]:
    FACTORIES.update(names.split())
    return spelling(names, **{"zero_dim": never, "empty": "any"} | rules)


def default_float() -> DataType:
    return dtype_named(torch.get_default_dtype())


def dtype_for(dtype: AnyDtype | None, *values: Any) -> DataType:
    """Returns `dtype`, or if that is None the one that torch infers from the values."""

    def inferred(value: Any) -> DataType:
        if isinstance(value, Tensor):
            return value.dtype
        if isinstance(value, bool | np.bool_):
            return BOOL
        if own := getattr(value, "dtype_in_torch", None):
            return dtype_named(own)
        return default_float() if is_float(as_scalar(value)) else INT64

    if dtype is not None or not values:
        return default_float() if dtype is None else dtype_named(dtype)
    return dtype_named(functools.reduce(torch.promote_types, (to_torch(inferred(each)) for each in values)))


def extents_for(size: Sequence[Any]) -> tuple[ir.Shape, ir.Index]:
    """Returns the shape and the valid extents of the tile for one of torch's shapes, which may be empty or have a 0."""
    sizes = [to_size(each, "each extent") for each in size] or [1]
    if any(isinstance(each, int) and each < 0 for each in sizes):
        value_error(f"a shape cannot have a negative extent, got {sizes}")
    return static_extents([each or 1 if isinstance(each, int) else each for each in sizes], "the shape"), ex.as_exprs(
        sizes
    )


def _counted(count: SymInt) -> Tile:
    """Returns 0, 1, 2 and so on, as FP64."""
    shape, valid = extents_for([count])
    return tiles.cast(tiles.position(ir.axes(shape)[0], shape, valid), FP64)


@factory("full", zero_dim=no_sizes_in("size"), ranks={"fill_value": [0]})
def full(size: Sequence[SymInt], fill_value: Scalar, *, dtype: AnyDtype | None = None) -> Tensor:
    value = rounded(converted(fill_value, dtype_for(dtype, fill_value)))
    return Tensor.of(tiles.expand(tiles.detach(value), *extents_for(size)))


def _filled(value: int) -> Callable[..., Tensor]:
    return lambda *extents, size=(), dtype=None: full(listed(*extents or [size]), value, dtype=dtype_for(dtype))


@factory("empty_strided empty_permuted", zero_dim=no_sizes_in("size"))
def empty_strided(size: Sequence[SymInt], stride: Sequence[SymInt], *, dtype: AnyDtype | None = None) -> Tensor:
    return full(size, 0, dtype=dtype_for(dtype))


@factory("scalar_tensor", zero_dim=always)
def scalar_tensor(s: Scalar, *, dtype: AnyDtype | None = None) -> Tensor:
    return full([], s, dtype=dtype_for(dtype))


@factory("eye")
def eye(n: SymInt, m: SymInt | None = None, *, dtype: AnyDtype | None = None) -> Tensor:
    shape, valid = extents_for([n, n if m is None else m])
    row, column = ir.axes(shape)
    return converted(Tensor.of(tiles.apply("eq", tiles.position(row - column, shape, valid), 0)), dtype_for(dtype))


def _steps_between(start: Expr, end: Expr, step: Expr) -> SymInt:
    """Returns the length of a range of integers."""
    span = current().scalars.intermediates.cancelled(end - start)
    checks.require(step, RuntimeError, "the step of arange must not be zero")
    if step.is_const:
        span, step = (span, step) if step.const > 0 else (-span, -step)
        checks.require(ex.is_nonneg(span), RuntimeError, "the step of arange does not lead from ", start, " to ", end)
        return SymbolicScalar.of((ex.maximum(span, 0) + step - 1) // step)
    atom, weight = step.terms[0]
    count = dict(span.terms).get(atom, 0) // weight
    return count if step * count == span else SymbolicScalar.of(span // step + ex.truth(span % step))


def _integers(start: Expr, end: Expr, step: Expr) -> Tensor:
    shape, valid = extents_for([_steps_between(start, end, step)])
    return Tensor.of(tiles.position(ir.axes(shape)[0] * step + start, shape, valid))


@factory("arange")
def arange(start: Scalar = 0, end: Scalar | None = None, step: Scalar = 1, *, dtype: AnyDtype | None = None) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    bounds = [each.item() if isinstance(each, Tensor) else each for each in (start, end, step)]
    given: list[Any] = [as_scalar(each) for each in bounds]
    dtype = NUMBER.check(dtype_for(dtype, 0.0 if any(map(is_float, given)) else 0), "the result")
    whole = [int(each) if type(each) is float and each.is_integer() and abs(each) < 2**53 else each for each in given]
    if not any(map(is_float, whole)):
        if not any(map(is_run_time, given)):
            _count_of(*given)
        return converted(_integers(*map(to_expr, whole)), dtype)
    first, last, stride = (to_int(x, "each bound beside a float") if is_symbolic(x) else number(x) for x in bounds)
    count = _count_of(first, last, stride)
    if dtype.is_int:  # torch truncates the arguments, and not the elements
        first, stride = int(first), int(stride)
        count = _count_of(first, int(last), stride) if dtype is INT64 else count
    return converted(Tensor.of(tiles.apply("add", tiles.apply("mul", _counted(count), stride), first)), dtype)


def _count_of(start: float, end: float, step: float) -> int:
    if not (step and math.isfinite(end - start) and (end - start) / step >= 0):
        value_error(f"the step {step} of arange does not lead from {start} to {end}")
    return math.ceil((end - start) / step)


def _spaced(start: Operand, end: Operand, steps: SymInt, of_ends: DataType = FP64) -> Tile:
    """Returns evenly spaced FP64 numbers. Each half is counted from its own end, so that both ends are exact."""
    if any(isinstance(each, Tensor) and ndim(each) for each in (start, end)):
        value_error("as in torch, the ends of a linspace must be numbers, or tensors with no axes")
    at, (first, last) = (
        _counted(steps),
        (tiles.detach(rounded(converted(converted(each, of_ends), FP64))) for each in (start, end)),
    )
    gaps = tiles.cast(tiles.position(ex.maximum(to_expr(steps) - 1, 1), (1,)), FP64)
    step, rest = tiles.apply("div", tiles.apply("sub", last, first), gaps), tiles.apply("sub", at, gaps)
    rising, falling = (tiles.apply("add", tiles.apply("mul", n, step), x) for n, x in ((at, first), (rest, last)))
    return tiles.apply("where", tiles.apply("lt", tiles.apply("add", at, rest), 0), rising, falling)


@factory("linspace")
def linspace(start: Operand, end: Operand, steps: SymInt, *, dtype: AnyDtype | None = None) -> Tensor:
    dtype = NUMBER.check(dtype_for(dtype), "the result")
    return converted(Tensor.of(_spaced(start, end, steps, dtype if dtype.is_int else FP64)), dtype)


@factory("logspace")
def logspace(
    start: Operand, end: Operand, steps: SymInt, base: float = 10.0, *, dtype: AnyDtype | None = None
) -> Tensor:
    dtype = NUMBER.check(dtype_for(dtype), "the result")
    powers = tiles.apply("pow", as_scalar(base), _spaced(start, end, steps, dtype if dtype.is_int else FP64))
    return converted(Tensor.of(powers), dtype)


def _is_one_number(given: Arguments) -> bool:
    data = given["data"]
    return not ndim(data) if isinstance(data, Tensor) else is_number(data) or getattr(data, "ndim", 1) == 0


@factory("tensor", zero_dim=_is_one_number)
def tensor(data: Any, *, dtype: AnyDtype | None = None) -> Tensor:
    """A copy of a tensor, or a tensor of numbers in nested lists. They may be run-time ones."""
    if isinstance(data, Tensor):
        return Tensor.of(tiles.detach(rounded(converted(data, dtype))))
    numbers = _numbers_in(data)
    if not any(isinstance(each, Tensor) or is_run_time(each) or type(each) is not each.__class__ for each in numbers):
        return constant(torch.tensor(data, dtype=None if dtype is None else to_torch(dtype_named(dtype))))
    return _stacked(data, dtype_for(dtype, *numbers))


@factory("as_tensor asarray", zero_dim=_is_one_number, is_view=True)
def as_tensor(data: Any, dtype: AnyDtype | None = None) -> Tensor:
    return converted(data, dtype) if isinstance(data, Tensor) else tensor(data, dtype=dtype)


def _numbers_in(data: Any) -> list[Any]:
    return [x for each in data for x in _numbers_in(each)] if isinstance(data, list | tuple) else [data]


def _stacked(data: Any, dtype: DataType) -> Tensor:
    if isinstance(data, list | tuple):
        return stack([_stacked(each, dtype) for each in data])
    if isinstance(data, Tensor) and any(size != 1 for size in data.shape):
        type_error(f"an entry of a list must be one number, and has shape {data.shape}. Join tensors with torch.stack")
    value = tiles.reshape(tiles.detach(rounded(converted(data, dtype))), (1,))
    return without_axes(Tensor.of(value))


def without_axes(tensor: Tensor) -> Tensor:
    tensor.declared.zero_dim = ZeroDim.IN_METHODS_TOO
    return tensor


def constant(given: torch.Tensor) -> Tensor:
    """Returns a torch tensor's present elements: written into the program, or if many, as a hidden argument."""
    dtype, (shape, valid) = dtype_named(given.dtype), extents_for(given.shape)
    held = dtype if dtype.is_int or dtype in (BOOL, FP64) else FP32
    numbers = given.detach().to(to_torch(held)).flatten().tolist() or [0]
    runs = [[*run] for _, run in itertools.groupby(numbers, repr)]  # by their text, which tells -0.0 from 0.0
    if len(runs) > _MOST_RUNS and isinstance(argument := hidden.as_operand(given.clone()), Tensor):
        return ops.clone(argument)
    row = tiles.concat([tiles.fill(run[0], held, (len(run),)) for run in runs], 0) if runs[1:] else None
    tile = tiles.reshape(row, shape) if row else tiles.fill(numbers[0], held, shape, valid)
    result = ops.cast(Tensor.of(tile), dtype) if held is not dtype else Tensor.of(tile)
    return result if given.dim() else without_axes(result)


factory("zeros empty", zero_dim=no_sizes_in("extents", "size"))(_filled(0))
factory("ones", zero_dim=no_sizes_in("extents", "size"))(_filled(1))
