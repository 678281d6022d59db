"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from pypto.ir.dtype import BOOL
from pypto.language import ops
from pypto.language.ops.operands import NUMBER, Scalar
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.arithmetic import power
from pypto.language.torch_spellings.promotion import converted, floating, real
from pypto.language.torch_spellings.surrogates import with_slopes
from pypto.language.torch_spellings.table import spelling
from pypto.runtime.dtypes import to_torch

Unary = Callable[[Tensor], Tensor]


def _on_floats(compute: Unary) -> Unary:
    return real(lambda input: compute(input))


def _testing(test: Unary) -> Unary:
    return lambda input: test(converted(input, floating(input.dtype)))


@spelling("round")
def round_to(input: Tensor, *, decimals: int = 0) -> Tensor:
    return ops.round(input, decimals)


@spelling("logit")
@real
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = input if eps is None else ops.where(input < eps, eps, ops.where(input > 1 - eps, 1 - eps, input))
    rest = -x + 1  # `1 - x` is -0.0 at 1
    slope = ops.where(x * rest < 0, math.nan, ops.reciprocal(x * rest))  # infinite at 0 and 1, as in torch
    return with_slopes(ops.log(x / rest), (x, slope))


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


for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "sqrt", "rsqrt", "reciprocal"):
    spelling(name)(_on_floats(getattr(ops, name)))
for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    spelling(name)(_on_floats(getattr(ops, name)))
    spelling(f"a{name} arc{name}")(_on_floats(getattr(ops, f"a{name}")))
spelling("sigmoid expit")(_on_floats(ops.sigmoid))
spelling("ndtr")(_on_floats(lambda x: ops.erfc(x * -math.sqrt(0.5)) * 0.5))

spelling("abs absolute")(lambda input: ops.abs(input))
spelling("neg negative")(lambda input: ops.neg(input))
spelling("positive", dtypes={"input": NUMBER}, is_view=True)(lambda input: input)
spelling("sign sgn")(lambda input: input if input.dtype is BOOL else ops.sign(input))
spelling("square")(lambda input: power(input, 2))
spelling("ceil")(ops.ceil)
spelling("floor")(ops.floor)
spelling("trunc fix")(ops.trunc)
spelling("bitwise_not")(lambda input: ops.bitwise_not(input))
spelling("logical_not")(ops.logical_not)

spelling("isnan")(_testing(ops.isnan))
spelling("isfinite")(_testing(ops.isfinite))
spelling("signbit")(_testing(ops.signbit))
spelling("isinf")(_testing(lambda x: ops.abs(x) == math.inf))
