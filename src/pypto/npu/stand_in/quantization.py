"""Operators on 8-bit data. Each computes in FP32 and rounds once; to integers, to nearest even and saturating."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pypto.npu import internals
from pypto.npu.stand_in import hif8
from pypto.npu.stand_in.arguments import HIF8, DType, dtype_of, matmul, read_as, refuse, require, rounded, unserved

_LARGEST: dict[DType, float] = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, HIF8: hif8.MAX}
_MX_GROUP = 32
# A packed scale is an FP32 that keeps ten bits of mantissa, a flag, and between the two a 9-bit offset.
_SCALE_BITS, _FLAG, _OFFSET_BITS = 0xFFFFE000, 1 << 46, 0x1FF << 37


def npu_dtype_cast(x: Tensor, /, dtype: DType, input_dtype: DType | None = None) -> Tensor:
    """`x.to(dtype)`, where either side may be HiFloat8."""
    x, dtype = read_as(x, input_dtype), dtype_of(dtype)
    return x.to(dtype, copy=True) if isinstance(dtype, torch.dtype) else hif8.encode(x)


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: DType | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Scales each row to fill the range of `dst_type`. Returns the rows, and the FP32 scales that restore them."""
    refuse(group_index=group_index, quant_mode=quant_mode != "pertoken", dst_type_max=dst_type_max)
    dtype, wide = torch.int8 if dst_type is None else dtype_of(dst_type), input.float()
    require(dtype in _LARGEST, f"dst_type must be int8, float8_e4m3fn, float8_e5m2 or hifloat8, not {dst_type}")
    if smooth_scales is not None:
        require(smooth_scales.shape == input.shape[-1:], "smooth_scales must have one scale for each column")
        wide = wide * smooth_scales.float()
    scale = wide.abs().amax(-1) / (largest := _LARGEST[dtype])
    divisor = scale.masked_fill(scale == 0, 1).unsqueeze(-1)
    return rounded((wide / divisor).clamp(-largest, largest), dtype), scale


def npu_quantize(
    x: Tensor, /, scales: Tensor, zero_points: Tensor | None, dtype: DType, axis: int = 1, div_mode: bool = True
) -> Tensor:
    """`x / scales + zero_points` along `axis`. Without `div_mode` it multiplies, along the last axis unless told -2."""
    dtype = dtype_of(dtype)
    require(dtype in (*_LARGEST, torch.uint8, torch.int32), f"npu_quantize gives no {dtype}")
    if not div_mode:
        if dtype == torch.int32:
            raise unserved("packed INT4, which is what int32 means without div_mode")
        require(axis >= -2, f"without div_mode, the axis is one of the last two, not {axis}")
        axis = min(axis, -1)

    def along_axis(values: Tensor) -> Tensor:
        length, behind = x.shape[axis], x.dim() - 1 - axis % x.dim()
        lies_there = values.dim() == 1 or (values.dim() > behind and values.shape[-1 - behind] == length)
        fits = values.numel() == 1 or (values.numel() == length and lies_there)
        require(fits, f"scales and zero_points need one value, or one for each position on axis {axis}")
        return values.float().reshape(-1, *[1] * behind)

    result = x.float() / along_axis(scales) if div_mode else x.float() * along_axis(scales)
    return rounded(result if zero_points is None else result + along_axis(zero_points), dtype)


def npu_trans_quant_param(scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0) -> Tensor:
    """Packs FP32 scales as matmul's `scale_tensor` takes them: cut to 19 bits, in the low halves of INT64s."""
    refuse(offset=offset, round_mode=round_mode)
    return scale.float().view(torch.int32).long() & _SCALE_BITS | _FLAG


def unpacked(scale: Tensor) -> Tensor:
    """Returns the FP32 values of scales, which may come from `npu_trans_quant_param`."""
    if scale.is_floating_point():
        return scale.float()
    require(scale.element_size() == 8, f"a scale is a float or a packed INT64, not {scale.dtype}")
    bits = scale.view(torch.int64)
    internals.require_true((bits & _OFFSET_BITS == 0).all(), "OpenPTO's stand-in serves no offset in a packed scale")
    return (bits & _SCALE_BITS).int().view(torch.float32)


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: DType | None = None,
    x1_dtype: DType | None = None,
    x2_dtype: DType | None = None,
    pertoken_scale_dtype: DType | None = None,
    scale_dtype: DType | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """`(x1 @ x2 + bias) * scale * pertoken_scale[:, None]`, by default in INT8. An INT32 result is not scaled.

    With `group_sizes=[1, 1, 32]` the two scales instead apply to runs of 32 along K, as in `pypto.scaled_mm`. There,
    and beside integer operands, a float bias is added last.
    """
    refuse(offset=offset, y_scale=y_scale)
    a, b, scale = read_as(x1, x1_dtype), read_as(x2, x2_dtype), read_as(scale, scale_dtype)
    rows = None if pertoken_scale is None else read_as(pertoken_scale, pertoken_scale_dtype)
    dtype = torch.int8 if output_dtype is None else dtype_of(output_dtype)
    is_int8 = a.dtype == b.dtype == torch.int8
    is_fp8 = all(x.is_floating_point() for x in (a, b)) and x1.element_size() == x2.element_size() == 1
    if not (is_int8 or (is_fp8 and torch.float4_e2m1fn_x2 not in (a.dtype, b.dtype))):
        raise unserved(f"operands of {x1.dtype} and {x2.dtype}, but INT8, FP8 and HiFloat8. INT32 means packed INT4")
    has_float_bias = bias is not None and bias.is_floating_point()
    if group_sizes:
        if list(group_sizes) != [1, 1, _MX_GROUP] or rows is None or not (bias is None or has_float_bias):
            raise unserved(f"group_sizes but [1, 1, {_MX_GROUP}], with a pertoken_scale and no integer bias")
        return rounded(_with_bias(_block_scaled_matmul(a, b, rows, scale), bias), dtype)
    if dtype == torch.int32:
        require(is_int8 and not has_float_bias, "an INT32 result needs INT8 operands, and no float bias")
        return rounded(_with_bias(matmul(a, b), bias), dtype)
    keeps_all_bits = rows is not None or (is_int8 and dtype == torch.bfloat16 and x1_dtype is None)
    if scale.dtype == torch.float32 and not keeps_all_bits:
        scale = npu_trans_quant_param(scale)
    return rounded(scaled_matmul(a, b, bias, scale, rows), dtype)


def _with_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + bias.to(product.dtype)


def scaled_matmul(a: Tensor, b: Tensor, bias: Tensor | None, scale: Tensor | None, rows: Tensor | None) -> Tensor:
    """Returns `(a @ b + bias) * scale * rows[:, None]`. Beside integer operands, a float bias is added last."""
    is_last = bias is not None and bias.is_floating_point() and not a.is_floating_point()
    result = _with_bias(matmul(a, b), None if is_last else bias)
    if scale is not None:
        require(scale.numel() in (1, b.shape[-1]), "the scale needs one value, or one for each column of the result")
        result = result.float() * unpacked(scale).flatten()
    if rows is not None:
        require(rows.numel() in (1, a.shape[-2]), "the per-token scale needs one value for each row of the result")
        result = result.float() * rows.float().reshape(-1, 1)
    return _with_bias(result, bias if is_last else None)


def _block_scaled_matmul(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """Multiplies with a scale for each 32 along K. Scales come in pairs: `[M, K / 64, 2]` and `[K / 64, N, 2]`."""
    require(scale_a.is_floating_point() and scale_b.is_floating_point(), "give the scales' dtype as float8_e8m0fnu")
    k = a.shape[-1]
    for_a = scale_a.float().flatten(1).repeat_interleave(_MX_GROUP, 1)[:, :k]
    for_b = scale_b.float().transpose(1, 2).flatten(0, 1).repeat_interleave(_MX_GROUP, 0)[:k]
    return matmul(a.float() * for_a, b.float() * for_b)
