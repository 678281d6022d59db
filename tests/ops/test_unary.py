import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from ops.checking import FLOATS, HALVES, INTS, SHAPES, check, hard_values, in_double, in_python, in_single, sample

import pypto

pytestmark = pytest.mark.usefixtures("backend")

ROUNDED = ["sqrt", "reciprocal", "abs", "neg", "ceil", "floor", "trunc", "round", "sign", "clone"]
TRANSCENDENTAL = [
    *("rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc"),
]
PREDICATES = ["isnan", "isfinite", "signbit", "logical_not"]


def logistic(x):
    """Unlike torch's, this keeps the subnormal results."""
    decay = (-x.abs()).exp()
    return torch.where(x < 0, decay, 1) / (1 + decay)


def float_cases(dtype):
    # In FP64 the reference errs as much as the operation may.
    ulps = 1 if dtype in HALVES else 2 if dtype is torch.float32 else 4
    return {
        **{name: (getattr(pypto, name), in_double(getattr(torch, name))) for name in ROUNDED},
        **{name: (getattr(pypto, name), in_double(getattr(torch, name)), ulps) for name in TRANSCENDENTAL},
        **{name: (getattr(pypto, name), getattr(torch, name)) for name in PREDICATES},
        "sqrt": (pypto.sqrt, in_double(lambda x: torch.from_numpy(np.sqrt(x.numpy())))),
        "cbrt": (pypto.cbrt, in_double(lambda x: torch.from_numpy(np.cbrt(x.numpy()))), ulps),
        "sigmoid": (pypto.sigmoid, in_double(logistic), ulps),
        "relu": (pypto.relu, lambda x: torch.where(x < 0, 0, x)),
        "lrelu": (pypto.lrelu, in_single(torch.nn.functional.leaky_relu)),
        "lrelu 0.3": (lambda x: pypto.lrelu(x, 0.3), in_single(lambda x: torch.nn.functional.leaky_relu(x, 0.3))),
        "round 2": (lambda x: pypto.round(x, 2), in_single(lambda x: x.round(decimals=2))),
        "round -1": (lambda x: pypto.round(x, -1), in_single(lambda x: x.round(decimals=-1))),
    }


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(dtype):
    check(float_cases(dtype), hard_values(dtype))


@pytest.mark.parametrize("dtype", INTS, ids=str)
def test_integers(dtype):
    cases = {
        "abs": (pypto.abs, in_python(abs)),
        "neg": (pypto.neg, in_python(lambda x: -x)),
        "sign": (pypto.sign, in_python(lambda x: (x > 0) - (x < 0))),
        "relu": (pypto.relu, in_python(lambda x: max(x, 0))),
        "bitwise_not": (pypto.bitwise_not, in_python(lambda x: ~x)),
        "signbit": (pypto.signbit, in_python(lambda x: x < 0, torch.bool)),
        "logical_not": (pypto.logical_not, in_python(lambda x: x == 0, torch.bool)),
        "isnan": (pypto.isnan, in_python(math.isnan, torch.bool)),
        "isfinite": (pypto.isfinite, in_python(math.isfinite, torch.bool)),
        **{name: (getattr(pypto, name), torch.clone) for name in ["ceil", "floor", "trunc", "round"]},
        "round 1": (lambda x: pypto.round(x, 1), torch.clone),
        "round -1": (lambda x: pypto.round(x, -1), in_python(lambda x: round(Fraction(x, 10)) * 10)),
        "round -20": (lambda x: pypto.round(x, -20), in_python(lambda x: 0)),
        "exp2": (pypto.exp2, lambda x: x.double().exp2().float(), 2),
        "expm1": (pypto.expm1, lambda x: x.double().expm1().float(), 2),
    }
    check(cases, hard_values(dtype))


def test_bool():
    check(
        {f.__name__: (f, torch.logical_not) for f in (pypto.logical_not, pypto.bitwise_not)}, sample((19,), torch.bool)
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_shapes_and_valid_shapes(shape, dtype):
    cases = {name: case for name, case in float_cases(dtype).items() if name in ("exp", "neg", "isnan", "lrelu")}
    corners = [[[(extent + 1) // 2 for extent in shape]], [(*shape[:-1], shape[-1] - 1)], [(0, *shape[1:])]]
    check(cases, sample(shape, dtype), corners=corners)


def test_either_precision_type_is_accurate():
    cases = {
        f"{name} {precision}": (
            lambda x, name=name, precision=precision: getattr(pypto, name)(x, precision_type=precision),
            in_double(getattr(torch, name)),
            2,
        )
        for name in ["reciprocal", "sqrt", "rsqrt", "exp", "log", "log2", "log10"]
        for precision in pypto.PrecisionType
    }
    check(cases, sample((9,)))
