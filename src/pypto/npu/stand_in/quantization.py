"""Operators on 8-bit data. Each computes in FP32 and rounds once; to integers, to nearest even and saturating."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch

from pypto.npu.stand_in import hif8
from pypto.npu.stand_in.hif8 import hifloat8

DType: TypeAlias = torch.dtype | hif8.Marker

_PLAIN_INTEGER = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_LARGEST: dict[DType, float] = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344, hifloat8: hif8.MAX}
_MX_GROUP = 32
_SCALE_BITS = 0xFFFFE000  # the hardware multiplier keeps ten bits of mantissa


def _decode(x: torch.Tensor, dtype: DType | None) -> torch.Tensor:
    """`x`, with its bytes read as `dtype` if one is given."""
    if isinstance(dtype, hif8.Marker):
        return hif8.decode(x)
    return x if dtype is None else x.view(dtype)


def _convert(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    if isinstance(dtype, hif8.Marker):
        return hif8.encode(x)
    if dtype.is_floating_point:
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    return x.double().nan_to_num().round().clamp(limits.min, limits.max).to(dtype)


def npu_dtype_cast(x: torch.Tensor, dtype: DType, input_dtype: DType | None = None) -> torch.Tensor:
    """`x.to(dtype)`, where either side may be HiFloat8."""
    x = _decode(x, input_dtype)
    return hif8.encode(x) if isinstance(dtype, hif8.Marker) else x.to(dtype)


def npu_dynamic_quant(x: torch.Tensor, dst_type: DType = torch.int8) -> tuple[torch.Tensor, torch.Tensor]:
    """Scale each row to fill the range of `dst_type`. Returns the rows, and the FP32 scales that restore them."""
    if dst_type not in _LARGEST:
        raise ValueError(f"dst_type must be one of {', '.join(map(str, _LARGEST))}, not {dst_type}")
    wide, largest = x.float(), _LARGEST[dst_type]
    scale = wide.abs().amax(-1) / largest
    divisor = scale.masked_fill(scale == 0, 1).unsqueeze(-1)
    return _convert((wide / divisor).clamp(-largest, largest), dst_type), scale


def npu_quantize(
    x: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    dtype: torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> torch.Tensor:
    """`x / scales + zero_points`, or with `div_mode` off `x * scales + zero_points`, as a plain tensor."""
    along_axis = [1] * x.dim()
    along_axis[axis] = -1
    factor = scales.float().reshape(along_axis)
    result = x.float() / factor if div_mode else x.float() * factor
    if zero_points is not None:
        result = result + zero_points.float().reshape(along_axis)
    return _convert(result, _PLAIN_INTEGER.get(dtype, dtype))


def npu_trans_quant_param(scale: torch.Tensor) -> torch.Tensor:
    """FP32 scales as matmul's `scale_tensor` takes them: truncated, in the low halves of INT64s."""
    return scale.float().view(torch.int32).long() & _SCALE_BITS


def npu_quant_matmul(
    x1: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    *,
    pertoken_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    x1_dtype: DType | None = None,
    x2_dtype: DType | None = None,
    scale_dtype: torch.dtype | None = None,
    pertoken_scale_dtype: torch.dtype | None = None,
    group_sizes: Sequence[int] | None = None,
) -> torch.Tensor:
    """`(x1 @ x2 + bias) * scale * pertoken_scale[:, None]`, by default in INT8. A float bias is added last.

    With `group_sizes=[1, 1, 32]` the two scales instead apply to runs of 32 along K, as in `pypto.scaled_mm`.
    """
    a, b = _decode(x1, x1_dtype), _decode(x2, x2_dtype)
    scale = _decode(scale, scale_dtype)
    if pertoken_scale is not None:
        pertoken_scale = _decode(pertoken_scale, pertoken_scale_dtype)
    integer_bias = bias if bias is not None and not bias.is_floating_point() else None

    if group_sizes is None:
        result = _channel_scaled_matmul(a, b, integer_bias, pertoken_scale, scale)
    elif list(group_sizes) == [1, 1, _MX_GROUP] and pertoken_scale is not None and integer_bias is None:
        result = _block_scaled_matmul(a, b, pertoken_scale, scale)
    else:
        raise ValueError(f"group_sizes must be [1, 1, {_MX_GROUP}], with a pertoken_scale and no integer bias")
    if bias is not None and integer_bias is None:
        result = result + bias.float()
    return _convert(result, output_dtype or torch.int8)


def _channel_scaled_matmul(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, row_scale: torch.Tensor | None, scale: torch.Tensor
) -> torch.Tensor:
    # FP64 holds every INT32 sum exactly, and torch multiplies it far faster than integers.
    exact = a.double() @ b.double()
    if bias is not None:
        exact = exact + bias
    if not scale.is_floating_point():  # from npu_trans_quant_param
        scale = (scale.view(torch.int64) & _SCALE_BITS).int().view(torch.float32)
    result = exact.float() * scale.float()
    return result if row_scale is None else result * row_scale.float().unsqueeze(-1)


def _block_scaled_matmul(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> torch.Tensor:
    """Multiplies with a scale for each 32 along K. Scales come in pairs: `[M, K / 64, 2]` and `[K / 64, N, 2]`."""
    k = a.shape[-1]
    for_a = scale_a.float().flatten(1).repeat_interleave(_MX_GROUP, 1)[:, :k]
    for_b = scale_b.float().transpose(1, 2).flatten(0, 1).repeat_interleave(_MX_GROUP, 0)[:k]
    return (a.float() * for_a) @ (b.float() * for_b)
