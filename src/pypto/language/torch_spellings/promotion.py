"""Torch's rules for the dtype of a result, and how operands are brought to one dtype and one shape."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from pypto.error import type_error
from pypto.ir.dtype import BOOL, FP32, INT4, INT64, UINT8, DataType
from pypto.language import ops, tiles
from pypto.language.ops.operands import TRUTH, Operand, Scalar, as_stored, is_float, require_held, scalar_operand
from pypto.language.tensor.tensor import Tensor, ndim, require_tensor, rounded
from pypto.runtime import dtypes

AnyDtype: TypeAlias = DataType | torch.dtype

_PYTHON_TYPES: dict[object, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}


def dtype_named(dtype: object) -> DataType:
    if isinstance(dtype, DataType):
        return dtype
    theirs = _PYTHON_TYPES.get(dtype) if isinstance(dtype, type) else dtype
    if not isinstance(theirs, torch.dtype):
        type_error(f"expected a dtype, such as torch.float32 or pypto.DT_FP32, not {dtype!r}")
    return dtypes.dtype_from(theirs)


def category(dtype: DataType) -> int:
    """Returns 0 for BOOL, 1 for an integer type and 2 for a float type."""
    return 0 if dtype is BOOL else 1 if dtype.is_int or dtype is INT4 else 2


def _default_dtype(value: Scalar) -> DataType:
    if isinstance(value, bool | np.bool_):
        return BOOL
    return FP32 if is_float(scalar_operand(value)) else INT64


def _promoted(a: DataType, b: DataType) -> DataType:
    if a is b:
        return a
    try:
        return dtypes.dtype_from(torch.promote_types(*(dtypes.to_torch(TRUTH.check(each)) for each in (a, b))))
    except RuntimeError:
        type_error(f"torch does not promote {a.label} with {b.label}. Give them one dtype with pypto.cast")


def result_type(*operands: Operand) -> DataType:
    """Returns the promoted dtype. A zero-dimensional tensor, and then a number, counts only if of a higher category."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    groups = [x.dtype for x in tensors if ndim(x)], [x.dtype for x in tensors if not ndim(x)]
    typed = [functools.reduce(_promoted, group) for group in groups if group]
    untyped = [_default_dtype(each) for each in operands if not isinstance(each, Tensor)]
    return max([*typed, *untyped], key=category)


def floating(dtype: DataType) -> DataType:
    return dtype if TRUTH.check(dtype).is_float else FP32


def working(dtype: DataType) -> DataType:
    """Returns the dtype in which arithmetic on `dtype` is done. BOOL has none of its own."""
    return UINT8 if dtype is BOOL else tiles.arithmetic_dtype(dtype)


def converted(value: Operand, dtype: AnyDtype | None) -> Tensor:
    """Returns `value` as a tensor of `dtype`, if that is given. A number becomes a tensor of one element."""
    if dtype is None:
        return require_tensor(value, "the input")
    dtype = dtype_named(dtype)
    if isinstance(value, Tensor):
        return value if value.dtype is dtype else ops.cast(value, dtype)
    return ops.full([1], as_stored(value if isinstance(value, int | float) else scalar_operand(value), dtype), dtype)


def wrapped(value: Operand, dtype: DataType) -> Operand:
    """Wraps a number into an integer `dtype`. That does not change the result of arithmetic modulo 2^bits."""
    if isinstance(value, Tensor) or not dtype.is_int:
        return value
    return Tensor.of(tiles.fill(scalar_operand(value), dtype, (1,)))


def aligned(*operands: Tensor) -> list[Tensor]:
    """Broadcasts the operands, valid only where all are: a whole mask must not make a partial tile whole."""
    return [Tensor.of(tile) for tile in tiles.aligned([rounded(each) for each in operands])]


def elementwise(compute: Callable[..., Tensor], *operands: Operand, dtype: DataType | None = None) -> Tensor:
    """Applies `compute` to the promoted operands and rounds once. As in torch, a number is not rounded first."""
    dtype = dtype or result_type(*operands)
    for each in operands:
        require_held(each, dtype)
    promoted = (
        converted(x, dtype) if isinstance(x, Tensor) and (ndim(x) or not dtype.is_float) else x for x in operands
    )
    return converted(compute(*aligned(*(converted(each, working(dtype)) for each in promoted))), dtype)


def real(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes `compute` work in FP32 or FP64, and round its result once. Integers and BOOL give FP32."""

    @functools.wraps(compute)
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dtype = floating(require_tensor(input, "the input").dtype)
        return converted(compute(converted(input, working(dtype)), *args, **kwargs), dtype)

    return call
