"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from pypto.ir.dtype import BOOL
from pypto.language import ops
from pypto.language.ops.operands import Scalar
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.arithmetic import power
from pypto.language.torch_spellings.promotion import converted, floating, real
from pypto.language.torch_spellings.table import spell_each, spelling
from pypto.runtime.dtypes import to_torch

Unary = Callable[[Tensor], Tensor]


def _testing(test: Unary) -> Unary:
    return lambda input: test(converted(input, floating(input.dtype)))


@spelling("round")
def round_to(input: Tensor, *, decimals: int = 0) -> Tensor:
    return ops.round(input, decimals)


@spelling("logit")
@real
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = input if eps is None else ops.where(input < eps, eps, ops.where(input > 1 - eps, 1 - eps, input))
    return ops.log(x / (-x + 1))  # `1 - x` is -0.0 at 1


@spelling("nan_to_num")
def nan_to_num(
    input: Tensor, nan: Scalar | None = 0.0, posinf: Scalar | None = None, neginf: Scalar | None = None
) -> Tensor:
    if not input.dtype.is_float:
        return ops.clone(input)
    largest, result = torch.finfo(to_torch(input.dtype)).max, input
    cases = (input != input, nan, 0), (input == math.inf, posinf, largest), (input == -math.inf, neginf, -largest)
    for found, given, default in cases:
        result = ops.where(found, converted(default if given is None else given, input.dtype), result)
    return result


_ON_FLOATS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ops, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc")},
    **{name: getattr(ops, name) for name in ("sqrt", "rsqrt", "reciprocal", "sin", "cos", "tan", "sinh", "cosh")},
    **{f"a{name} arc{name}": getattr(ops, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "tanh": ops.tanh,
    "sigmoid expit": ops.sigmoid,
    "ndtr": lambda x: ops.erfc(x * -math.sqrt(0.5)) * 0.5,
    "sinc": lambda x: ops.where(x == 0, 1, ops.sin(x * math.pi) / (x * math.pi)),
    "frac": lambda x: x - ops.trunc(x),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
}
_IN_THE_SAME_DTYPE: dict[str, Callable[..., Tensor]] = {
    "abs absolute": ops.abs,
    "neg negative": ops.neg,
    "positive": lambda x: x,
    "sign sgn": lambda x: x if x.dtype is BOOL else ops.sign(x),
    "square": lambda x: power(x, 2),
    "ceil": ops.ceil,
    "floor": ops.floor,
    "trunc fix": ops.trunc,
    "bitwise_not": ops.bitwise_not,
    "logical_not": ops.logical_not,
}
_TESTS: dict[str, Callable[..., Tensor]] = {
    "isnan": ops.isnan,
    "isfinite": ops.isfinite,
    "signbit": ops.signbit,
    "isinf": lambda x: ops.abs(x) == math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
}

spell_each(_ON_FLOATS, lambda compute: real(lambda input: compute(input)))
spell_each(_IN_THE_SAME_DTYPE, lambda compute: lambda input: compute(input))
spell_each(_TESTS, _testing)
