import math
import operator

import numpy as np
import pytest
import torch
from ops.checking import (
    FLOATS,
    HALVES,
    INTS,
    check,
    hard_values,
    in_double,
    in_python,
    in_single,
    noise,
    sample,
    special_values,
    wrapped,
)

import pypto

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def all_pairs(a, b):
    return a[:, None].contiguous(), b[None, :].contiguous()


def by_numpy(function):
    return in_single(lambda a, b: torch.from_numpy(function(a.numpy(), b.numpy())))


def unsigned_zero(compute, reference):
    """Which of two equal zeros is the larger is left open, and adding 0 hides the choice."""
    return lambda *xs: compute(*xs) + 0, lambda *xs: reference(*xs) + 0


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(dtype):
    ulps = 1 if dtype in HALVES else 2 if dtype is torch.float32 else 4
    cases = {
        **{name: (getattr(pypto, name), in_single(getattr(torch, name))) for name in ["add", "sub", "mul", "div"]},
        **{name: (getattr(pypto, name), getattr(torch, name)) for name in [*COMPARISONS, "greater", "logical_and"]},
        **{name: unsigned_zero(getattr(pypto, name), getattr(torch, name)) for name in ["maximum", "minimum"]},
        **{name: (getattr(pypto, name), in_double(getattr(torch, name)), ulps) for name in ["hypot", "atan2"]},
        "pow": (pypto.pow, in_double(by_numpy(np.float_power)), ulps),
        "copysign": (pypto.copysign, torch.copysign),
        "floor_div": (pypto.floor_div, by_numpy(np.floor_divide)),
        "remainder": (pypto.remainder, by_numpy(np.remainder)),
        "fmod": (pypto.fmod, by_numpy(np.fmod)),
        "expand_exp_dif": (pypto.expand_exp_dif, in_single(lambda a, b: in_double(torch.exp)(a - b)), ulps),
    }
    check(cases, *all_pairs(special_values(dtype), special_values(dtype)))


def power(base, exponent):
    return pow(base, exponent, 2**64) if exponent >= 0 else base ** (exponent % 2) if abs(base) == 1 else 0


def shift_left(value, count):
    return value << count if 0 <= count < 64 else 0


def shift_right(value, count):
    return value >> (count if 0 <= count < 64 else 64)


INTEGER_FORMULAS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": max,
    "minimum": min,
    "gcd": math.gcd,
    "pow": power,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": shift_left,
    "bitwise_right_shift": shift_right,
}
DIVISIONS = {
    "floor_div": operator.floordiv,
    "ceil_div": lambda a, b: -(-a // b),
    "remainder": operator.mod,
    "fmod": lambda a, b: abs(a) % abs(b) * (1 if a > 0 else -1),
}


@pytest.mark.parametrize("dtype", INTS, ids=str)
def test_integers(dtype):
    cases = {
        **{name: (getattr(pypto, name), in_python(formula)) for name, formula in INTEGER_FORMULAS.items()},
        **{name: (getattr(pypto, name), in_python(getattr(operator, name), torch.bool)) for name in COMPARISONS},
        "logical_and": (pypto.logical_and, in_python(lambda a, b: bool(a and b), torch.bool)),
        "div": (pypto.div, lambda a, b: a.float() / b.float()),
        "copysign": (pypto.copysign, lambda a, b: a.float().copysign(b.float())),
    }
    values = hard_values(dtype) if dtype.itemsize == 1 else special_values(dtype)
    check(cases, *all_pairs(values, values))


@pytest.mark.parametrize("dtype", INTS, ids=str)
def test_integer_division(dtype):
    """The padding holds divisors of zero, which must not trap."""
    values = hard_values(dtype) if dtype.itemsize == 1 else special_values(dtype)
    cases = {name: (getattr(pypto, name), in_python(formula)) for name, formula in DIVISIONS.items()}
    check(cases, *all_pairs(values, values[1:]), corners=[[(len(values), 1), (1, 5)]])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_scalar_in_arithmetic_keeps_single_precision(dtype):
    cases = {
        "add": (lambda x: pypto.add(x, 0.1), in_single(lambda x: x + 0.1)),
        "sub": (lambda x: pypto.sub(x, 3), in_single(lambda x: x - 3)),
        "mul": (lambda x: pypto.mul(x, pypto.Element(pypto.DT_FP32, 0.3)), in_single(lambda x: x * 0.3)),
        "mul inf": (lambda x: pypto.mul(x, math.inf), in_single(lambda x: x * math.inf)),
        "add nan": (lambda x: pypto.add(x, math.nan), in_single(lambda x: x + math.nan)),
        "div": (lambda x: pypto.div(x, 0.3), in_single(lambda x: x / torch.full_like(x, 0.3))),
        "floor_div": (lambda x: pypto.floor_div(x, 0.75), in_single(lambda x: x // 0.75)),
        "fmod": (lambda x: pypto.fmod(x, 0.3), in_single(lambda x: x.fmod(0.3))),
        "remainder": (lambda x: pypto.remainder(x, -0.3), in_single(lambda x: x % -0.3)),
        "remainder of": (lambda x: pypto.remainder(7.5, x), in_single(lambda x: torch.from_numpy(7.5 % x.numpy()))),
    }
    check(cases, noise((41,), dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_scalar_that_is_compared_takes_the_dtype_first(dtype):
    tenth = torch.tensor(0.1, dtype=dtype)
    cases = {
        **{
            name: (lambda x, name=name: getattr(pypto, name)(x, 0.1), lambda x, name=name: getattr(x, name)(tenth))
            for name in COMPARISONS
        },
        "maximum": (lambda x: pypto.maximum(0.1, x) - x, in_single(lambda x: x.maximum(tenth) - x)),
        "minimum": (lambda x: pypto.minimum(x, 0.1) - x, in_single(lambda x: x.minimum(tenth) - x)),
        "beyond the range": (lambda x: pypto.ge(x, 1e300), lambda x: x >= torch.tensor(1e300, dtype=dtype)),
    }
    check(cases, special_values(dtype))


def test_scalars_beside_integers():
    cases = {
        "wraps": (lambda x: pypto.maximum(x, 200), in_python(lambda x: max(x, -56))),
        "a divisor is FP32": (lambda x: pypto.div(x, 200), lambda x: x.float() / 200),
        "truncates in maximum": (lambda x: pypto.maximum(-2.9, x), in_python(lambda x: max(x, -2))),
        "truncates in ge": (lambda x: pypto.ge(x, 2.9), lambda x: x >= 2),
        "truncates in a shift": (lambda x: pypto.bitwise_left_shift(x, 2.5), in_python(lambda x: x << 2)),
        "NumPy's": (lambda x: pypto.add(x, np.int64(3)), lambda x: x + 3),
        "bool": (lambda x: pypto.add(x, True), lambda x: x + 1),
        "concrete SymbolicScalar": (lambda x: pypto.mul(x, pypto.min(3, 5)), lambda x: x * 3),
        "Element": (lambda x: pypto.bitwise_xor(x, pypto.Element(pypto.DT_INT8, 85)), lambda x: x ^ 85),
        "gcd": (lambda x: pypto.gcd(x, -12), in_python(lambda x: math.gcd(x, 12))),
        "ceil_div": (lambda x: pypto.ceil_div(x, -4), in_python(lambda x: math.ceil(x / -4))),
        "shifted left": (lambda x: pypto.bitwise_left_shift(3, x), in_python(lambda x: shift_left(3, x))),
        "shifted right": (lambda x: pypto.bitwise_right_shift(-99, x), in_python(lambda x: shift_right(-99, x))),
    }
    check(cases, hard_values(torch.int8))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32], ids=str)
def test_integer_to_a_constant_power(dtype):
    cases = {
        n: (lambda x, n=n: pypto.pow(x, n), in_python(lambda x, n=n: power(x, n)))
        for n in [0, 1, 2, 3, 7, 200, 256, 2**40 + 1, -1, -2, -255]
    }
    cases["float"] = (lambda x: pypto.pow(x, 0.5), lambda x: x.double().sqrt().float(), 2)
    check(cases, hard_values(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_float_to_a_constant_power(dtype):
    cases = {
        n: (lambda x, n=n: pypto.pow(x, n), in_double(lambda x, n=n: torch.from_numpy(np.float_power(x.numpy(), n))), 2)
        for n in [0, 1, 2.0, 3, 5.0, -1, -2.0, 0.5, -1.5]
    }
    check(cases, special_values(dtype))


@pytest.mark.parametrize(
    ("base", "exponent", "dtype"),
    [
        (torch.float16, torch.int32, torch.float16),
        (torch.int32, torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.float32, torch.float16, torch.float32),
        (torch.float32, torch.float64, torch.float64),
    ],
    ids=str,
)
def test_operands_of_different_dtypes(base, exponent, dtype):
    cases = {
        "pow": (pypto.pow, lambda a, b: (a.double() ** b.double()).to(dtype), 2),
        "logical_and": (pypto.logical_and, lambda a, b: (a != 0) & (b != 0)),
        "logical_and of BOOL": (lambda a, b: pypto.logical_and(a > 0, b), lambda a, b: (a > 0) & (b != 0)),
    }
    check(cases, sample((3, 9), base), sample((3, 9), exponent, 1))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((17,), (1,)),
        ((1,), (3, 8)),
        ((5, 1), (1, 9)),
        ((2, 1, 16), (3, 1)),
        ((7,), (2, 3, 2, 7)),
        ((2, 1, 3, 1), (4, 1, 15)),
    ],
    ids=str,
)
def test_broadcasting(left, right):
    cases = {name: (getattr(pypto, name), getattr(torch, name)) for name in ["sub", "lt"]}
    halved = [[(extent + 1) // 2 for extent in shape] for shape in (left, right)]
    check(cases, sample(left), sample(right, seed=1), corners=[halved])


def test_the_first_operand_that_is_not_stretched_gives_the_valid_extent():
    cases = {
        "partial first": (lambda p, column: p + pypto.ones(4, 8), lambda p, column: p + 1),
        "whole first": (lambda p, column: (pypto.ones(4, 8) + p) >= -99, lambda p, column: torch.ones(4, 8) > 0),
        "one axis from each": (lambda p, column: column + p, lambda p, column: column + p[: len(column)]),
    }
    check(cases, sample((4, 8)), sample((4, 1), seed=1), corners=[[(3, 5), (2, 1)], [(3, 0), (3, 1)]])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_where_chains_of_halves_round(dtype):
    def held(x):
        return x.to(dtype).float()

    def after_division(x):
        return held(x) if dtype is torch.float16 else x

    cases = {
        "not between sums and products": (
            lambda p, q: (p * q + p) * q - q,
            in_single(lambda p, q: (p * q + p) * q - q),
        ),
        "around a division, in FP16": (
            lambda p, q: (p * q) / q * p,
            in_single(lambda p, q: after_division(after_division(p * q) / q) * p),
        ),
        "at a cast": (lambda p, q: pypto.cast(p * q, p.dtype) + p, in_single(lambda p, q: held(p * q) + p)),
        "at a widening cast": (lambda p, q: pypto.cast(p * q, pypto.DT_FP32), lambda p, q: (p * q).float()),
        "at a comparison": (lambda p, q: p + q * 0.001 == p, lambda p, q: held(p.float() + q.float() * 0.001) == p),
        "at a selection": (lambda p, q: pypto.where(p == p, p * q, q) + p, in_single(lambda p, q: held(p * q) + p)),
    }
    check(cases, noise((200,), dtype), noise((200,), dtype, 1))


def test_every_shift_count_is_defined():
    cases = {
        "left": (pypto.bitwise_left_shift, in_python(shift_left)),
        "right": (pypto.bitwise_right_shift, in_python(shift_right)),
    }
    check(cases, *all_pairs(special_values(torch.int16), wrapped(range(-100, 100), torch.int16)))
