"""Reductions and scans, over any set of axes. Counts are those of the valid elements."""

from __future__ import annotations

import math
from collections.abc import Callable

from pypto.error import value_error
from pypto.ir.dtype import BOOL, INT64, UINT8, DataType
from pypto.language import grad_modes, ops, tiles
from pypto.language.ops.operands import FLOAT, Scalar, axis_of
from pypto.language.ops.zero_dim import ndim
from pypto.language.tensor.tensor import Tensor, rounded
from pypto.language.torch_spellings.arithmetic import isclose, log_add_exp, sub
from pypto.language.torch_spellings.empties import refuse_empty
from pypto.language.torch_spellings.promotion import AnyDtype, converted, dtype_named, real, working
from pypto.language.torch_spellings.rearranging import diagonal
from pypto.language.torch_spellings.requirements import torch_shape
from pypto.language.torch_spellings.selection import masked_fill
from pypto.language.torch_spellings.shapes import Dims, axes_of, flatten, listed, movedim
from pypto.language.torch_spellings.surrogates import constant_where
from pypto.language.torch_spellings.table import spell_each, spelling

Reduction = Callable[[Tensor, int, bool], Tensor]


def reduced(reduce: Reduction, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """In the input's dtype, rounded once."""
    x = converted(input, working(input.dtype))
    for axis in sorted(axes_of(input, dim), reverse=True):
        x = reduce(x, axis, keepdim)
    return converted(x, input.dtype)


def _accumulated(input: Tensor, dtype: AnyDtype | None) -> Tensor:
    return converted(input, dtype or (input.dtype if input.dtype.is_float else INT64))


@spelling("sum")
def total(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None) -> Tensor:
    x = _accumulated(input, dtype)
    return reduced(ops.amax if x.dtype is BOOL else ops.sum, x, dim, keepdim)


@spelling("prod")
def product(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None) -> Tensor:
    return reduced(ops.prod, _accumulated(input, dtype), dim, keepdim)


def _extreme(reduce: Reduction, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """For a gradient the axes are merged first, so that all the elements of a tie get equal shares."""
    axes = sorted(axes_of(input, dim))
    if len(axes) < 2 or not grad_modes.is_followed.get():
        return reduced(reduce, input, dim, keepdim)
    found = reduced(reduce, flatten(movedim(input, axes, list(range(-len(axes), 0))), -len(axes)), -1, False)
    for axis in axes[len(axes) == input.dim :] if keepdim else ():
        found = ops.unsqueeze(found, axis)
    return found


@spelling("amax")
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(ops.amax, input, dim, keepdim)


@spelling("amin")
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(ops.amin, input, dim, keepdim)


def _truth(reduce: Reduction) -> Callable[..., Tensor]:
    def call(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        truths = converted(input, BOOL)
        found = truths if dim is not None and not listed(dim) else reduced(reduce, truths, dim, keepdim)
        return converted(found, UINT8 if input.dtype is UINT8 else BOOL)

    return call


every = _truth(ops.amin)


def _count(input: Tensor, dim: Dims, dtype: DataType) -> Tensor:
    valid = input.valid_shape
    return converted(math.prod(valid[axis] for axis in axes_of(input, dim)), dtype)


@spelling("mean")
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None) -> Tensor:
    kind = FLOAT.check(dtype_named(dtype or input.dtype), "the input of mean")
    x = converted(input, working(kind))
    return converted(total(x, dim, keepdim) / _count(x, dim, x.dtype), kind)


@spelling("var")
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
    """With torch's gradient at zero, which is zero."""
    return ops.where(square == 0, 0.0, ops.sqrt(square))


@spelling("std")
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
        return (amax if order > 0 else amin)(ops.abs(input), dim, keepdim)
    return _power(total(_power(ops.abs(input), order), dim, keepdim), 1 / order)


@spelling("norm")
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, dtype: AnyDtype | None = None
) -> Tensor:
    if isinstance(p, str) and p != "fro":
        value_error(f"p must be a number or 'fro', got {p!r}")
    FLOAT.check(dtype_named(dtype or input.dtype), "the input of a norm")
    return _norm(converted(input, dtype), 2 if p is None or isinstance(p, str) else p, dim, keepdim)


@spelling("vector_norm")
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None
) -> Tensor:
    return norm(x, ord, dim, keepdim, dtype)


@spelling("linalg_norm")
def linalg_norm(
    A: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: AnyDtype | None = None
) -> Tensor:
    count = ndim(A) if dim is None else len(listed(dim))
    if count not in ([2] if ord == "fro" else [1, 2]) and (ord is not None or dim is not None):
        value_error(f"linalg.norm is of a vector or a matrix, and 'fro' of a matrix: got {count} axes. Use `x.norm`")
    if ord not in (None, "fro") and count > 1:
        value_error(f"the only norm of a matrix is 'fro', got {ord!r}. For that of its elements use `x.norm({ord})`")
    return norm(A, ord, dim, keepdim, dtype)


@spelling("logsumexp")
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
    """A scan that the IR lacks, in steps that double."""
    for power in range((int(x.shape[axis_of(dim, x.dim)]) - 1).bit_length()):
        widths = [0, 0] * (x.dim - 1 - axis_of(dim, x.dim)) + [1 << power, 0]
        x = combine(x, ops.view(ops.pad(x, widths, value=identity), x.shape, [0] * x.dim))
    return x


def _without_nan(input: Tensor) -> Tensor:
    return masked_fill(input, input != input, 0)


spell_each({"any": _truth(ops.amax), "all": every})
spell_each({"var_mean": var, "std_mean": std}, _with_mean)
spell_each({"cumsum": ops.cumsum, "cumprod": _running_product}, _scanning)
spell_each(
    {"softmax": real(ops.softmax), "log_softmax": log_softmax, "softmin": real(lambda x, dim: ops.softmax(-x, dim))},
    _normalising,
)
spell_each(
    {
        "count_nonzero": lambda input, dim=None: total(converted(input, BOOL), dim),
        "nansum": lambda input, dim=None, keepdim=False, *, dtype=None: total(
            _without_nan(input), dim, keepdim, dtype=dtype
        ),
        "nanmean": real(
            lambda input, dim=None, keepdim=False: (
                total(_without_nan(input), dim, keepdim) / total(input == input, dim, keepdim)
            )
        ),
        "logcumsumexp": real(lambda input, dim: running(log_add_exp, input, dim, -math.inf)),
        "trace": lambda input: total(diagonal(input), 0),
        "dist": lambda input, other, p=2: norm(sub(input, other), p),
        "allclose": lambda input, other, rtol=1e-5, atol=1e-8, equal_nan=False: every(
            isclose(input, other, rtol, atol, equal_nan)
        ).item(),
        "equal": lambda input, other: torch_shape(input) == torch_shape(other) and every(input == other).item(),
    }
)
