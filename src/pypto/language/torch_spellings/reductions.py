"""Reductions and scans, over any set of axes. Counts are those of the valid elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir.dtype import BOOL, INT64, UINT8, DataType
from pypto.language import checks, grad_modes, ops, tiles
from pypto.language.ops.operands import FLOAT, Scalar, axis_of
from pypto.language.recording import current
from pypto.language.scalars.positions import to_exprs
from pypto.language.tensor.tensor import Tensor, ndim, rounded
from pypto.language.torch_spellings.arguments import Arguments, Dims, listed, tensors_in
from pypto.language.torch_spellings.arithmetic import isclose, log_add_exp
from pypto.language.torch_spellings.empties import refuse_empty
from pypto.language.torch_spellings.pieces import extent_of, is_at_most
from pypto.language.torch_spellings.promotion import AnyDtype, converted, dtype_named, real, working
from pypto.language.torch_spellings.requirements import torch_shape
from pypto.language.torch_spellings.rules import all_are_zero_dim, counts_elements, reduces_every_axis
from pypto.language.torch_spellings.selection import masked_fill
from pypto.language.torch_spellings.shapes import axes_of, flatten, movedim
from pypto.language.torch_spellings.surrogates import constant_where
from pypto.language.torch_spellings.table import F, spelling

Reduction = Callable[[Tensor, int, bool], Tensor]

reduction = functools.partial(spelling, zero_dim=reduces_every_axis)
_summation = functools.partial(reduction, empty="any")
_statistic = functools.partial(_summation, trim=counts_elements, dtypes={"input": FLOAT})


def reduced(reduce: Reduction, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """Reduces each axis that `dim` names. The result has the input's dtype, and is rounded once."""
    x = converted(input, working(input.dtype))
    for axis in sorted(axes_of(input, dim), reverse=True):
        x = reduce(x, axis, keepdim)
    return converted(x, input.dtype)


def _accumulated(input: Tensor, dtype: AnyDtype | None) -> Tensor:
    return converted(input, dtype or (input.dtype if input.dtype.is_float else INT64))


@_summation("sum")
def total(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None) -> Tensor:
    x = _accumulated(input, dtype)
    return reduced(ops.amax if x.dtype is BOOL else ops.sum, x, dim, keepdim)


@_summation("prod")
def product(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None) -> Tensor:
    """The product over some axes, by default all. Integers give INT64."""
    return reduced(ops.prod, _accumulated(input, dtype), dim, keepdim)


def _extreme(reduce: Reduction, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """Returns a maximum or minimum. For a gradient the axes are merged first, so that ties get equal shares."""
    axes = sorted(axes_of(input, dim))
    if len(axes) < 2 or not grad_modes.is_followed.get():
        return reduced(reduce, input, dim, keepdim)
    found = reduced(reduce, flatten(movedim(input, axes, list(range(-len(axes), 0))), -len(axes)), -1, False)
    for axis in axes[len(axes) == input.dim :] if keepdim else ():
        found = ops.unsqueeze(found, axis)
    return found


def needing_elements(reduce: F) -> F:
    """Returns a reduction that raises, as torch's does, for a dynamic axis that a call leaves empty."""

    @functools.wraps(reduce)
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result, dim = reduce(input, *args, **kwargs), args[0] if args else kwargs.get("dim")
        for axis in () if tensors_in([dim, kwargs.get("other")]) else axes_of(input, dim):
            checks.require(input.storage.shape[axis], IndexError, f"axis {axis} is empty, so it has no extreme")
        return result

    return cast(F, call)


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(ops.amax, input, dim, keepdim)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(ops.amin, input, dim, keepdim)


def _truth(reduce: Reduction) -> Callable[..., Tensor]:
    def call(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        truths = converted(input, BOOL)
        found = truths if dim is not None and not listed(dim) else reduced(reduce, truths, dim, keepdim)
        return converted(found, UINT8 if input.dtype is UINT8 else BOOL)

    return call


def _is_one_truth(given: Arguments) -> bool:
    return all_are_zero_dim(given) if given["dim"] in ((), []) else reduces_every_axis(given)


_summation("any", zero_dim=_is_one_truth)(_truth(ops.amax))
every = _summation("all", zero_dim=_is_one_truth)(_truth(ops.amin))


def _count(input: Tensor, dim: Dims, dtype: DataType) -> Tensor:
    valid = input.valid_shape
    return converted(math.prod(valid[axis] for axis in axes_of(input, dim)), dtype)


@_summation("mean", trim=counts_elements)
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None) -> Tensor:
    kind = FLOAT.check(dtype_named(dtype or input.dtype), "the input of mean")
    x = converted(input, working(kind))
    return converted(total(x, dim, keepdim) / _count(x, dim, x.dtype), kind)


@_statistic("var")
@real
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Scalar | None = None,
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    lost = int(unbiased is None or unbiased) if correction is None else correction
    deviation = input - mean(input, dim, keepdim=True)
    return total(deviation * deviation, dim, keepdim) / ops.maximum(_count(input, dim, input.dtype) - lost, 0)


def _power(x: Tensor, exponent: float) -> Tensor:
    """Returns `x ** exponent`, with the gradient that torch's norms have at zero, which is zero."""
    return constant_where(lambda: x == 0, ops.pow(x, exponent))


def _root(square: Tensor) -> Tensor:
    """Returns the square root, with the gradient that torch's norms have at zero, which is zero."""
    return ops.where(square == 0, 0.0, ops.sqrt(square))


@_statistic("std")
@real
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Scalar | None = None,
) -> Tensor:
    return _root(var(input, dim, unbiased, keepdim, correction=correction))


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda input, dim=None, unbiased=None, keepdim=False, *, correction=None: (
        spread(input, dim, unbiased, keepdim, correction=correction),
        mean(input, None if isinstance(dim, bool) else dim, keepdim),
    )


@real
def _norm(input: Tensor, order: float, dim: Dims, keepdim: bool) -> Tensor:
    if order == 2:
        return _root(total(input * input, dim, keepdim))
    if order == 0:
        return total(input != 0, dim, keepdim)
    if order < 0 or math.isinf(order):
        refuse_empty(f"a norm of order {order}", input)
    if math.isinf(order):
        return needing_elements(amax if order > 0 else amin)(ops.abs(input), dim, keepdim)
    return _power(total(_power(ops.abs(input), order), dim, keepdim), 1 / order)


@_summation("norm")
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, dtype: AnyDtype | None = None
) -> Tensor:
    if isinstance(p, str) and p != "fro":
        value_error(f"p must be a number or 'fro', got {p!r}")
    FLOAT.check(dtype_named(dtype or input.dtype), "the input of a norm")
    return _norm(converted(input, dtype), 2 if p is None or isinstance(p, str) else p, dim, keepdim)


@_summation("linalg_vector_norm vector_norm", functions=[torch.linalg.vector_norm])
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None
) -> Tensor:
    return norm(x, ord, dim, keepdim, dtype)


def _is_norm_of_elements(given: Arguments) -> bool:
    return (
        given["ord"] in (None, "fro") or (ndim(given["A"]) if given["dim"] is None else len(listed(given["dim"]))) == 1
    )


@_summation("linalg_norm", functions=[torch.linalg.norm], applies=_is_norm_of_elements)
def linalg_norm(
    A: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None
) -> Tensor:
    count = ndim(A) if dim is None else len(listed(dim))
    if count not in ([2] if ord == "fro" else [1, 2]) and (ord is not None or dim is not None):
        value_error(f"linalg.norm is of a vector or a matrix, and 'fro' of a matrix: got {count} axes. Use `x.norm`")
    return norm(A, ord, dim, keepdim, dtype)


@_summation("logsumexp")
@real
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    largest = amax(input, dim, keepdim=True)
    shift = ops.where(ops.isfinite(largest), largest, 0)
    kept = ops.log(total(ops.exp(input - shift), dim, keepdim=True)) + shift
    return kept if keepdim else total(kept, dim)


@real
def log_softmax(input: Tensor, dim: int) -> Tensor:
    shifted = input - ops.amax(input, dim, keepdim=True)
    return shifted - ops.log(ops.sum(ops.exp(shifted), dim, keepdim=True))


def _normalising(normalise: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def call(input: Tensor, dim: int, dtype: AnyDtype | None = None, *, _stacklevel: object = None) -> Tensor:
        FLOAT.check(dtype_named(dtype or input.dtype), "the input of a softmax")
        return normalise(converted(input, dtype), dim)

    return call


def _scanning(scan: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def call(input: Tensor, dim: int, *, dtype: AnyDtype | None = None) -> Tensor:
        x = _accumulated(input, dtype)
        return converted(scan(converted(x, working(x.dtype) if x.dtype.is_float else INT64), dim), x.dtype)

    return call


def _running_product(x: Tensor, dim: int) -> Tensor:
    return Tensor.of(tiles.along_last(rounded(x), axis_of(dim, x.dim), lambda row: tiles.scan("mul", row)))


def running(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, identity: float) -> Tensor:
    """Returns a scan that the IR lacks, made in steps that double (Hillis and Steele's)."""
    step = 1
    while not is_at_most(extent_of(x, dim), step):
        widths = [0, 0] * (x.dim - 1 - axis_of(dim, x.dim)) + [step, 0]
        x, step = combine(x, ops.view(ops.pad(x, widths, value=identity), x.shape, [0] * x.dim)), step * 2
    return x


@_summation("nansum")
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None) -> Tensor:
    return total(masked_fill(input, input != input, 0), dim, keepdim, dtype=dtype)


@_statistic("nanmean")
@real
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return nansum(input, dim, keepdim) / total(input == input, dim, keepdim)


@spelling("logcumsumexp", dtypes={"input": FLOAT}, trim=counts_elements)
@real
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return running(log_add_exp, input, dim, -math.inf)


@spelling("equal")
def equal(input: Tensor, other: Tensor) -> object:
    ours, theirs = (to_exprs(torch_shape(each), "a shape") for each in (input, other))
    tests = (ex.is_zero(a - b) for a, b in zip(ours, theirs, strict=True))
    fit = len(ours) == len(theirs) and all(x.const if x.is_const else current().decide(x) is not False for x in tests)
    return fit and every(input == other).item()


@spelling("allclose", one_dtype="input other")
def allclose(input: Tensor, other: Tensor, rtol: Scalar = 1e-5, atol: Scalar = 1e-8, equal_nan: bool = False) -> object:
    return every(isclose(input, other, rtol, atol, equal_nan)).item()


_statistic("var_mean")(_with_mean(var))
_statistic("std_mean")(_with_mean(std))
reduction("amax", one_dtype="input out")(needing_elements(amax))
reduction("amin", one_dtype="input out")(needing_elements(amin))
spelling("cumsum")(_scanning(ops.cumsum))
spelling("cumprod")(_scanning(_running_product))
spelling("softmax")(_normalising(real(ops.softmax)))
spelling("log_softmax")(_normalising(log_softmax))
spelling("softmin")(_normalising(real(lambda x, dim: ops.softmax(-x, dim))))
