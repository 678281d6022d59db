"""The activations of `torch.nn.functional`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

from pypto.error import value_error
from pypto.ir.dtype import UINT8
from pypto.language import ops, tiles
from pypto.language.ops.operands import FLOAT, NUMBER, Scalar, require_of, scalar_operand
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.empties import sizes_of
from pypto.language.torch_spellings.pieces import halves
from pypto.language.torch_spellings.promotion import converted, real
from pypto.language.torch_spellings.requirements import require_range, same_shape
from pypto.language.torch_spellings.rules import at_least, like
from pypto.language.torch_spellings.selection import clamp, masked_fill
from pypto.language.torch_spellings.shapes import reshape
from pypto.language.torch_spellings.table import spelling

Activation = Callable[..., Tensor]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _activation(name: str, **rules: Any) -> Callable[[Activation], Activation]:
    """Returns a decorator that enters an activation of floats, which is computed in FP32 or FP64 and rounded once."""
    return lambda compute: spelling(name, dtypes={"input": FLOAT}, **rules)(real(compute))


@_activation("gelu")
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return input * 0.5 * (ops.erf(input * math.sqrt(0.5)) + 1)
    if approximate != "tanh":
        value_error(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return input * 0.5 * (ops.tanh((input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)) + 1)


@_activation("softplus")
def softplus(input: Tensor, beta: Scalar = 1, threshold: Scalar = 20) -> Tensor:
    return ops.where(input * beta > threshold, input, ops.log1p(ops.exp(input * beta)) / beta)


@_activation("elu")
def elu(input: Tensor, alpha: Scalar = 1.0) -> Tensor:
    return ops.where(input > 0, input, ops.expm1(input) * alpha)


@_activation("glu", ranks={"input": at_least(1)})
def glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = halves(input, dim)
    return value * ops.sigmoid(gate)


def log_sigmoid(input: Tensor) -> Tensor:
    return ops.minimum(input, 0) - ops.log1p(ops.exp(-ops.abs(input)))


def _within(input: Tensor, low: Scalar, high: Scalar) -> Tensor:
    """Returns `clamp(input, low, high)`, with no gradient at the bounds."""
    with tiles.ties_to("second"):
        return clamp(input, low, high)


@spelling("hardtanh")
def hardtanh(input: Tensor, min_val: Scalar = -1, max_val: Scalar = 1) -> Tensor:
    low, high = (cast(float, scalar_operand(each)) for each in (min_val, max_val))
    require_range("max_val - min_val", high - low, 0)
    if NUMBER.of(input) is UINT8:
        require_range("min_val for UINT8", low, 0)
    return converted(_within(input, min_val, max_val), input.dtype)


@_activation("softshrink")
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    require_range("lambd", lambd, 0)
    return input - ops.clip(input, -lambd, lambd)


@_activation("prelu", ranks={"weight": [0, 1]}, one_dtype="input weight", zero_dim=like("input"))
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    if not any(same_shape(sizes_of(weight), each) for each in (sizes_of(input)[1:2], [1])):
        value_error(f"weight must have 1 slope, or 1 for each channel on axis 1 of {input.shape}: got {weight.shape}")
    return ops.where(input > 0, input, input * reshape(weight, -1, *[1] * (input.dim - 2)))


@_activation("celu")
def celu(input: Tensor, alpha: Scalar = 1.0) -> Tensor:
    require_of(alpha, lambda x: x != 0, "celu divides by alpha, which cannot be 0")
    return ops.where(input > 0, input, ops.expm1(input / alpha) * alpha)


@spelling("threshold")
def threshold(input: Tensor, threshold: Scalar, value: Scalar) -> Tensor:
    return masked_fill(input, input <= threshold, value)


_activation("silu")(lambda input: input * ops.sigmoid(input))
_activation("mish")(lambda input: input * ops.tanh(ops.log1p(ops.exp(input))))
_activation("logsigmoid")(log_sigmoid)
_activation("selu")(lambda input: elu(input, _SELU_ALPHA) * _SELU_SCALE)
_activation("leaky_relu")(lambda input, negative_slope=0.01: ops.where(input > 0, input, input * negative_slope))
_activation("hardsigmoid")(lambda input: _within(input + 3, 0, 6) / 6)
_activation("hardswish")(lambda input: input * _within(input + 3, 0, 6) / 6)
_activation("hardshrink")(lambda input, lambd=0.5: ops.where(ops.abs(input) <= lambd, 0, input))
spelling("softsign", dtypes={"input": NUMBER})(real(lambda input: input / (ops.abs(input) + 1)))
spelling("tanhshrink", dtypes={"input": NUMBER})(real(lambda input: input - ops.tanh(input)))
spelling("relu")(lambda input: ops.relu(input))
spelling("relu6")(lambda input: hardtanh(input, 0, 6))
