"""The activations of `torch.nn.functional`."""

from __future__ import annotations

import math
from collections.abc import Callable

from pypto.error import value_error
from pypto.language import ops, tiles
from pypto.language.ops.operands import Scalar
from pypto.language.tensor import Tensor
from pypto.language.torch_spellings.pieces import halves
from pypto.language.torch_spellings.promotion import converted, real
from pypto.language.torch_spellings.selection import clamp, masked_fill
from pypto.language.torch_spellings.shapes import reshape
from pypto.language.torch_spellings.table import spell_each, spelling

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return input * 0.5 * (ops.erf(input * math.sqrt(0.5)) + 1)
    if approximate != "tanh":
        value_error(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return input * 0.5 * (ops.tanh((input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _softplus(input: Tensor, beta: Scalar = 1, threshold: Scalar = 20) -> Tensor:
    return ops.where(input * beta > threshold, input, ops.log1p(ops.exp(input * beta)) / beta)


def _elu(input: Tensor, alpha: Scalar = 1.0) -> Tensor:
    return ops.where(input > 0, input, ops.expm1(input) * alpha)


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = halves(input, dim)
    return value * ops.sigmoid(gate)


def log_sigmoid(input: Tensor) -> Tensor:
    return ops.minimum(input, 0) - ops.log1p(ops.exp(-ops.abs(input)))


def _within(input: Tensor, low: Scalar, high: Scalar) -> Tensor:
    """Unlike `clamp`, it passes no gradient at the bounds."""
    with tiles.ties_to("second"):
        return clamp(input, low, high)


_ON_FLOATS: dict[str, Callable[..., Tensor]] = {
    "gelu": _gelu,
    "silu": lambda input: input * ops.sigmoid(input),
    "mish": lambda input: input * ops.tanh(ops.log1p(ops.exp(input))),
    "softplus": _softplus,
    "softsign": lambda input: input / (ops.abs(input) + 1),
    "logsigmoid": log_sigmoid,
    "elu": _elu,
    "selu": lambda input: _elu(input, _SELU_ALPHA) * _SELU_SCALE,
    "celu": lambda input, alpha=1.0: ops.where(input > 0, input, ops.expm1(input / alpha) * alpha),
    "leaky_relu": lambda input, negative_slope=0.01: ops.where(input > 0, input, input * negative_slope),
    "hardsigmoid": lambda input: _within(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * _within(input + 3, 0, 6) / 6,
    "hardshrink": lambda input, lambd=0.5: ops.where(ops.abs(input) <= lambd, 0, input),
    "softshrink": lambda input, lambd=0.5: input - ops.clip(input, -lambd, lambd),
    "tanhshrink": lambda input: input - ops.tanh(input),
    "prelu": lambda input, weight: ops.where(input > 0, input, input * reshape(weight, -1, *[1] * (input.dim - 2))),
    "glu": _glu,
}
spell_each(_ON_FLOATS, real)
spell_each(
    {
        "relu": lambda input: ops.relu(input),
        "relu6": lambda input: _within(input, 0, 6),
        "hardtanh": lambda input, min_val=-1, max_val=1: converted(_within(input, min_val, max_val), input.dtype),
        "threshold": lambda input, threshold, value: masked_fill(input, input <= threshold, value),
    }
)


@spelling("dropout")
def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if training and p:
        value_error("a kernel has no random state for dropout. Pass training=False, or make a mask with pypto.uniform")
    return input
