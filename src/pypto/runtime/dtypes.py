"""Converts between torch's dtypes and ours."""

from __future__ import annotations

from typing import cast

import torch

from pypto.error import type_error
from pypto.ir import dtype as dt
from pypto.ir.dtype import DataType

_FROM_TORCH: dict[torch.dtype, DataType] = {
    **{getattr(torch, dtype.label.lower()): dtype for dtype in dt.SIGNED | dt.UNSIGNED | {dt.BOOL}},
    torch.float16: dt.FP16,
    torch.bfloat16: dt.BF16,
    torch.float32: dt.FP32,
    torch.float64: dt.FP64,
    torch.float8_e4m3fn: dt.E4M3,
    torch.float8_e5m2: dt.E5M2,
    torch.float8_e8m0fnu: dt.E8M0,
    torch.float4_e2m1fn_x2: dt.E2M1X2,
}
dt.TORCH_DTYPES.update({dtype: theirs for theirs, dtype in _FROM_TORCH.items()})
PAIRED = (dt.E2M1, dt.E1M2, dt.INT4)  # a kernel counts two elements where torch counts one


def dtype_from(torch_dtype: torch.dtype) -> DataType:
    return _FROM_TORCH.get(torch_dtype) or type_error(f"PyPTO has no dtype for {torch_dtype}")


def to_torch(dtype: DataType) -> torch.dtype:
    """Returns torch's dtype for one of ours. Formats that torch lacks travel as bytes."""
    return cast(torch.dtype, dt.TORCH_DTYPES.get(dtype, torch.uint8))


def can_hold(torch_dtype: torch.dtype, dtype: DataType) -> bool:
    if torch_dtype is torch.uint8 and (dtype is dt.HF8 or dtype.bits == 4):
        return True
    return _FROM_TORCH.get(torch_dtype) is dtype or (torch_dtype is torch.float4_e2m1fn_x2 and dtype is dt.E2M1)


def extents_of(tensor: torch.Tensor, dtype: DataType) -> tuple[int, ...]:
    """Returns the shape that a kernel sees: a scalar has one axis, and 4-bit elements are counted singly."""
    *leading, last = tensor.shape or (1,)
    return (*leading, last * 2 if dtype in PAIRED else last)
