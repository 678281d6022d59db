"""A run-time scalar gives the bits that the constant of its value gives."""

import math
import struct

import pytest
import torch

import pypto
from pypto import DT_BF16, DT_FP8E4M3, DT_FP16, DT_FP32, DT_INT8, DT_INT32, DT_INT64, DT_UINT8, Element, SymbolicFloat
from pypto.language.scalars.kinds import NumberProxy
from tests.language.support import Rows, blank, kernel, ramp, run, same

WIDTH = 8

# Those that reach each other's roundings: past FP32's precision, between two halves, subnormal, and past any integer.
FLOATS = [0.1, 1.0, 2.0, 3.0, -0.0, 1 + 2**-8 + 2**-30, 1e-42, 7e4, -(2.0**70) - 2.0**20]
INTS = [0, 2, 3, -5, 300, 2**24 + 2**16 + 1, 2**60 + 2**36 + 1]


def index():
    return pypto.cast(pypto.arange(WIDTH), DT_INT64)


ON_ANY = [
    lambda x, s: x + s,
    lambda x, s: s - x,
    lambda x, s: x / s,
    lambda x, s: s / x,
    lambda x, s: pypto.remainder(x, s),
    lambda x, s: x**s,
    lambda x, s: pypto.ge(x, s),
    lambda x, s: pypto.clip(x, max=s),
    lambda x, s: pypto.where(x > 1, x, Element(x.dtype, s)),
    lambda x, s: pypto.full([WIDTH], s, x.dtype),
    lambda x, s: pypto.cast(pypto.full([WIDTH], s, DT_FP8E4M3), DT_FP32),
    lambda x, s: pypto.pad(x[:6], [1, 1], value=s),
    lambda x, s: pypto.scatter(x, 0, index()[:3], s),
]
ON_FLOATS = [
    lambda x, s: pypto.add(x, x * 1.1, alpha=s),
    lambda x, s: pypto.sub(x, 0.3, alpha=s),
    lambda x, s: pypto.axpy_(x + 0, x, s),
    lambda x, s: pypto.lrelu(x, abs(s)),
    lambda x, s: pypto.rms_norm(x, epsilon=s),
    lambda x, s: x * pypto.var(x, correction=s),
    lambda x, s: pypto.full([WIDTH], s, DT_INT32),
    lambda x, s: pypto.full([WIDTH], Element(DT_INT8, s), DT_INT8),
]
WITH_INTS = [
    lambda x, s: pypto.bitwise_left_shift(index(), s),
    lambda x, s: pypto.cast(index(), DT_UINT8) ** s,
    lambda x, s: pypto.uniform([WIDTH], [abs(s)], [0, abs(s) + 1], [1], DT_FP32),
]


class Proxy(NumberProxy):
    """Stands for a number, as an argument that changes between calls does."""

    def __init__(self, known, run_time):
        self.known, self.run_time, self.is_pinned = known, run_time, False

    def as_operand(self):
        return self.run_time

    as_offset = passes = None

    def as_constant(self):
        self.is_pinned = True
        return self.known


@pytest.mark.parametrize(
    ("on", "dtype", "numbers", "uses"),
    [
        ("interpreter", DT_BF16, FLOATS, ON_ANY + ON_FLOATS),
        ("interpreter", DT_FP16, INTS[3:], ON_ANY + ON_FLOATS + WITH_INTS),
        ("interpreter", DT_INT8, INTS, ON_ANY),
        ("cpu", DT_FP32, FLOATS, [ON_ANY[0], ON_ANY[2], ON_ANY[6], ON_FLOATS[-1]]),
    ],
    ids=["floats-BF16", "ints-FP16", "ints-INT8", "compiled"],
)
def test_the_bits_are_the_constants(monkeypatch, on, dtype, numbers, uses):
    monkeypatch.setenv("PYPTO_BACKEND", on)

    def apply_all(x, s, out, row):
        for column, use in enumerate(uses):
            out[row, column, :] = pypto.cast(use(pypto.cast(x, dtype), s), pypto.DT_DOUBLE)

    @kernel
    def at_run_time(x, given, out):
        for row in pypto.loop(len(numbers)):
            apply_all(x, given[row], out, row)

    @kernel
    def constants(x, out):
        for row, s in enumerate(numbers):
            apply_all(x, s, out, row)

    x, shape = torch.linspace(-2.7, 9.1, WIDTH), (len(numbers), len(uses), WIDTH)
    given = torch.tensor(numbers, dtype=torch.float64 if numbers is FLOATS else torch.int64)
    actual = run(at_run_time, x, given, blank(*shape, dtype=torch.float64))
    expected = run(constants, x, blank(*shape, dtype=torch.float64))
    assert torch.equal(*(each.nan_to_num(1e300, math.inf, -math.inf).view(torch.int64) for each in (actual, expected)))


def test_sizes_and_indices_are_operands(backend):
    @kernel
    def k(x: Rows, out: Rows):
        n = x.shape[0]
        for i in pypto.loop(n):
            counted = pypto.arange(4) + i + pypto.arange(i, i + 8, 2) + pypto.arange(0, 4 * n, n)
            out[i, :] = x[i] / n + x[i] * (1.0 / n) + n**-0.5 + n**2 + 2.0**i + pypto.cast(counted, DT_FP32)

    x, i, column = ramp(4, 4), torch.arange(4)[:, None], torch.arange(4)
    same(run(k, x, blank(4, 4)), x / 2 + 0.5 + 16 + 2**i + 2 * i + 7 * column)


def test_a_proxy_is_pinned_only_where_its_value_is_looked_at(backend):
    @kernel
    def k(x, bits, out):
        scale, exponent = (Proxy(2.0, SymbolicFloat.from_bits(bits[0].expr)) for _ in range(2))
        out[:] = pypto.maximum(scale * x**exponent, Element(DT_FP32, scale))
        assert exponent.is_pinned and not scale.is_pinned

    same(run(k, ramp(3) - 1, torch.tensor(struct.unpack("q", struct.pack("d", 0.5))), blank(3)), [0.5, 0.5, 2])


def test_the_scale_of_a_product(backend):
    @kernel
    def k(a, scale, out):
        for row, each in enumerate([scale[0], 0.3]):
            out[row, :, :] = pypto.matmul(a, a, DT_FP16, extend_params={"scale": each})

    out = run(k, ramp(4, 4, dtype=torch.int8), torch.tensor([0.3]), blank(2, 4, 4, dtype=torch.float16))
    same(out[0], out[1])
