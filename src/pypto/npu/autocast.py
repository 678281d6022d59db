"""`torch.autocast("npu")`: matmuls in 16 bits, and the operators that need range in FP32."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pypto.npu import internals
from pypto.npu.internals import Op

_KEY = "AutocastPrivateUse1"

_NARROWED = (
    *("mm", "bmm", "mv", "addmm", "baddbmm", "matmul", "linear", "einsum", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
)
_WIDENED = (
    *("exp", "log", "sum", "sum.dim_IntList", "cumsum", "softmax.int", "log_softmax.int"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"),
    *("layer_norm", "group_norm", "cross_entropy_loss", "nll_loss", "mse_loss", "l1_loss"),
)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return value.to(dtype) if eligible and not value.is_cpu else value


def _run(op: Op, widen: bool, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.float32 if widen else torch.get_autocast_dtype("npu")
    with internals.autocast_suspended():
        return op(*(_cast(value, dtype) for value in args), **kwargs)


def register() -> None:
    internals.register_fallback(_KEY, torch.library.fallthrough_kernel)
    for name in (*_NARROWED, *_WIDENED):
        op = internals.aten_operator(name)
        internals.register_kernel(op, _KEY, functools.partial(_run, op, name in _WIDENED))
