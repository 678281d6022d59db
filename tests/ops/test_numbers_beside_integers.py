"""A Python number beside an integer tensor gives torch's result or raises. It is never silently made to fit."""

import math

import pytest
import torch

import pypto
from pypto.error import PyptoGeneralError
from tests.language.support import kernel

Vector = pypto.Tensor([pypto.DYNAMIC])


def stored(key):
    def store(x, s):
        (x := x.clone())[key] = s
        return x

    return store


# Torch's result is the true one, or that modulo 2^bits.
AS_TORCH = [
    lambda x, s: x + s,
    lambda x, s: s - x,
    lambda x, s: torch.mul(x, s),
    lambda x, s: x / s,
    lambda x, s: s / x,
    lambda x, s: x.div(s),
    lambda x, s: x ^ s,
    lambda x, s: torch.pow(x, s),
    lambda x, s: torch.add(x, x, alpha=s),
    lambda x, s: torch.where(x > 1, x, s),
    lambda x, s: x.where(x > 1, s),
    lambda x, s: x.masked_fill(x > 1, s),
    lambda x, s: x.clone().fill_(s),
    lambda x, s: torch.full_like(x, s),
    lambda x, s: x.scatter(0, x.new_zeros(1, dtype=torch.int64), s),
    stored(0),
    stored(slice(1, None)),
]
# Torch itself wraps an int that does not fit, and gives a false result. That is refused.
IF_IT_FITS = [
    lambda x, s: x > s,
    lambda x, s: s >= x,
    lambda x, s: x == s,
    lambda x, s: x.ne(s),
    lambda x, s: x.greater(s),
    lambda x, s: x % s,
    lambda x, s: s % x,
    lambda x, s: x.fmod(s),
    lambda x, s: x.floor_divide(s),
    lambda x, s: x >> s,
    lambda x, s: x.clamp(s),
    lambda x, s: x.clamp(max=s),
]
NUMBERS = [3, -1, 300, -300, 0.5, 300.5, math.inf]


def outcome(call, *arguments, errors=PyptoGeneralError):
    try:
        return call(*arguments)
    except errors:
        return None


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("function", AS_TORCH + IF_IT_FITS)
def test_constant_or_run_time(function, dtype, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")

    def constant(x: pypto.Tensor, s) -> pypto.Tensor:
        return function(x, s)

    @kernel
    def at_run_time(x, s) -> pypto.Tensor:
        return function(x, s[0])

    x, limits = torch.tensor([1, 100, 127], dtype=dtype), torch.iinfo(dtype)
    for s in NUMBERS:
        expected = outcome(function, x, s, errors=RuntimeError)
        if function in IF_IT_FITS and isinstance(s, int) and not limits.min <= s <= limits.max:
            expected = None
        given = torch.tensor([s], dtype=torch.float64 if isinstance(s, float) else torch.int64)
        for actual in outcome(pypto.jit(constant), x, s), outcome(at_run_time, x, given):
            if expected is None or (function is AS_TORCH[-2] and isinstance(s, float)):  # `t[0]` takes no float
                assert actual is None, s
            else:
                torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{s}: {actual} for {expected}")


@pytest.mark.parametrize("value", [-1, 256])
def test_a_border_is_not_wrapped(value):
    @kernel
    def bordered(x) -> pypto.Tensor:
        return torch.nn.functional.pad(x, (1, 1), value=value)

    with pytest.raises(PyptoGeneralError, match="does not fit UINT8"):
        bordered(torch.ones(2, dtype=torch.uint8))


def test_pyptos_own_forms(backend):
    @kernel
    def k(x) -> (pypto.Tensor,) * 6:
        return (
            x // 32768,
            pypto.div(x, 32768),
            x.maximum(0.5),
            x.maximum(2.0),
            pypto.maximum(x, 0.5),
            pypto.gt(x, 65535),
        )

    results = [(each.tolist(), each.dtype) for each in k(torch.tensor([16384, -32768], dtype=torch.int16))]
    assert results == [
        ([0, -1], torch.float32),
        ([0.5, -1], torch.float32),
        ([16384, 0.5], torch.float32),
        ([16384, 2], torch.int16),
        ([16384, 0], torch.int16),
        ([True, False], torch.bool),
    ]


@pytest.mark.parametrize(
    "divide",
    [
        torch.floor_divide,
        lambda a, b: a.div(b, rounding_mode="trunc"),
        lambda a, b: a % b,
        lambda a, b: a.fmod(b),
        lambda a, b: 7 // b,
        lambda a, b: a.int().remainder(b),
        lambda a, b: a % b[1].item(),
    ],
)
def test_division_by_zero_raises_for_valid_elements(divide, backend):
    @pypto.jit
    def k(a: Vector, b: Vector, out: Vector):
        out[0:] = divide(a[0:8], b[0:8])

    a, b = torch.tensor([-7, 8]), torch.tensor([2, 3])
    k(a, b, out := torch.zeros_like(a))
    assert torch.equal(out, divide(a, b))
    with pytest.raises(ZeroDivisionError, match="integer division by zero"):
        k(a, torch.tensor([2, 0]), out)


def test_pyptos_own_functions_do_not_raise(backend):
    @kernel
    def k(a, b) -> pypto.Tensor:
        return pypto.floor_div(a, b) + pypto.remainder(a, b) + pypto.fmod(a, 0)

    assert k(torch.tensor([7, 7]), torch.tensor([0, 2])).tolist() == [0, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_ldexp_does_not_overflow_on_the_way(dtype, backend):
    @kernel
    def k(x, powers) -> pypto.Tensor:
        return torch.ldexp(x, powers)

    limits = torch.finfo(dtype)
    x = torch.tensor([1e-30, 0.0, limits.tiny / 8, limits.max, limits.max, math.inf, 1.3], dtype=dtype)
    powers = torch.tensor([140, 5000, 2040, -2070, -270, -5000, -1073])
    expected = [
        math.inf if a and b > 2000 and dtype is torch.float32 else math.ldexp(a, b)
        for a, b in zip(x.tolist(), powers.tolist(), strict=True)
    ]
    assert torch.equal(k(x, powers), torch.tensor(expected, dtype=dtype))
