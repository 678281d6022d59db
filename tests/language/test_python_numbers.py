"""A run-time number has the value that Python would give it, or the call raises. Ascend's habits keep their meaning."""

import itertools
import math
import re
import sys

import numpy as np
import pytest
import torch

import pypto
from pypto import DT_FP32, DYNAMIC, SymbolicScalar
from pypto.error import FeError, PyptoGeneralError
from pypto.ir import nodes as ir
from tests.language.support import blank, ints, kernel, ramp, run, same

Vector = pypto.Tensor([DYNAMIC])


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


@pytest.fixture
def checks(monkeypatch):
    """The checks on numbers that are recorded."""
    found, emit = [], pypto.language.recording.Recorder.emit

    def noting(self, node):
        if isinstance(node, ir.Check) and re.search("Ascend|zero|float", str(node.message)):
            found.append(node)
        return emit(self, node)

    monkeypatch.setattr(pypto.language.recording.Recorder, "emit", noting)
    return found


def on_pair(function, dtype=torch.int64, result=torch.float64):
    """`function` on two run-time numbers."""

    @kernel
    def k(pair, out):
        out[0] = function(pair[0], pair[1])

    return lambda a, b: run(k, torch.tensor([a, b], dtype=dtype), blank(1, dtype=result)).item()


def halved(a, b):
    total = 0
    for _ in pypto.loop(3) if isinstance(a, SymbolicScalar) else range(3):
        total, a = total + a / b, a / 2
    return total


def below_one(a, b):
    while a > 1:
        a = a / 3
    return a


def either_quotient(a, b):
    share = a / b if a > 0 else math.sqrt(abs(a)) > 1
    return share + (a / 8 if b > 0 else 1)


QUOTIENTS = [
    lambda a, b: a / b,
    lambda a, b: math.ceil(a / b) + 100 * math.floor(a / b) + 10_000 * int(a / b),
    lambda a, b: round(a / 4),
    lambda a, b: float(a / 4) + a / 4 * 2.0 + 1 / b,
    lambda a, b: (a / 4 > 1) + 2 * (a / b <= -1),
    lambda a, b: math.sqrt(abs(a / 4)),
    lambda a, b: math.ceil(a / 49 * 49) + int((a / 10 + b / 10) * 10),
    lambda a, b: min(a / b, 1) - max(2, -(a / 3)),
    lambda a, b: (a / 4) ** 2 + 2 ** (a / 4) + a / 4 // 1 + a / 4 % 1,
    lambda a, b: a / (b / 8),
    lambda a, b: (a + 3) / 4 * 4,
    halved,
    below_one,
    either_quotient,
]


@pytest.mark.parametrize("function", QUOTIENTS)
def test_a_quotient_has_pythons_value(function, interpreted):
    compiled = on_pair(function)
    for a, b in itertools.product([-7, -4, 0, 1, 6, 8], [-3, 2, 4]):
        assert compiled(a, b) == pytest.approx(function(a, b), rel=1e-15), (a, b)


def test_a_quotient_as_an_operand_a_bound_and_a_size(backend, checks):
    n = pypto.frontend.dynamic("n")

    @pypto.jit
    def k(x: pypto.Tensor([n])) -> (pypto.Tensor([n]), pypto.Tensor([math.ceil(n / 4)])):
        shares, firsts = pypto.Tensor([n]), pypto.Tensor([math.ceil(n / 4)])
        for tile in pypto.loop(math.ceil(x.shape[0] / 4)):
            shares[tile * 4 :] = x[tile * 4 : tile * 4 + 4] * (1 / x.shape[0]) + pypto.full([4], tile / 2, DT_FP32)
            firsts[tile] = x[tile * 4]
        return shares, firsts

    shares, firsts = k(x := ramp(6))
    same(shares, x * (1 / 6) + torch.arange(6) // 4 / 2)
    same(firsts, [1, 5])
    assert {check.error for check in checks} == {"ZeroDivisionError"}


def test_a_known_quotient_in_a_kernel(interpreted):
    @kernel
    def k(x, out):
        width = x[0:8].valid_shape[0]
        assert width / 4 > 1 and float(width / 4) == 1.5 and [0, 1][width / 4] == 1 and round(width / 7, 1) == 0.9
        out[:] = x * (1 / width) + math.ceil(width / 4) + math.sqrt(width / 24)

    same(run(k, ramp(6), blank(6)), ramp(6) * (1 / 6) + 2 + 0.5)


@pytest.mark.parametrize("length", [0, 2, 4, 7])
def test_a_quotient_as_a_position_truncates(length, backend):
    @kernel
    def k(x: Vector, out):
        n = x.shape[0]
        whole, rest, stride = n / 4, n - n / 4 * 4, n
        if rest > 0:  # asked before anything shows that it is an integer
            out[0:] = pypto.sum(pypto.view(x, [4], [whole * 4], valid_shape=[rest.min(4)]), 0)
        if whole > 0:
            out[1] = 1.0
        for i in pypto.loop((n + 3) / 4):
            if i == (n + 3) / 4 - 1:
                out[2] = i
        for _ in pypto.loop(2):
            stride = stride / 2
        out[3], out[4] = x[stride], x[(n + 3) / 4 * 4 - 4]
        out[5:] = pypto.full([1], whole, DT_FP32)

    expected = {0: [-1, -1, -1, 0, 0, 0], 2: [3, -1, 0, 1, 1, 0], 4: [-1, 1, 0, 2, 1, 1], 7: [18, 1, 1, 2, 5, 1]}
    same(run(k, ramp(length), blank(6)), expected[length])


def both_ways(a, b):
    half = a / 2
    for _ in pypto.loop(half):
        b += 1
    return b * 1.0 + half


def merged(a, b):
    if b > 0:
        a = a // b + 0 * int(1.0 * b)
    return a


def carried(a, b):
    for _ in pypto.loop(2):
        a = a % b
    return a


# Each with operands on which the two languages agree, the value there, and operands on which they do not.
AMBIGUOUS = {
    "//": [
        (lambda a, b: -(-a // b), (8, 4), 2, (6, 4)),
        (lambda a, b: a // b, (-7, -2), 3, (7, -2)),
        (lambda a, b: (a - 1) // 4, (1, 0), 0, (0, 0)),
        (lambda a, b: a // 4 if b else 9, (-7, 0), 9, (-7, 1)),
        (lambda a, b: 5 if a // 4 < b else 6, (-7, 0), 5, (-1, 0)),
        (lambda a, b: b if a // 4 < 0 else a // 4, (-1, 0), 0, (-1, 1)),
        (merged, (-8, 2), -4, (-7, 2)),
    ],
    "%": [
        (lambda a, b: (a - 1) % b, (3, 4), 2, (0, 4)),
        (lambda a, b: a % b == 1, (-4, 2), 0, (-3, 2)),
        (carried, (7, 4), 3, (-7, 4)),
    ],
    "&": [
        (lambda a, b: a & 1, (3, 0), 1, (2, 0)),
        (lambda a, b: a & b, (1, 7), 1, (3, 7)),
        (lambda a, b: 5 if a & b else 6, (3, 7), 5, (4, 3)),
    ],
    "|": [(lambda a, b: a | 1, (0, 0), 1, (2, 0)), (lambda a, b: a | b, (0, 1), 1, (2, 0))],
    "~": [(lambda a, b: ~a, (-1, 0), 0, (5, 0))],
    "/": [
        (lambda a, b: a / 4 * 4, (8, 0), 8, (6, 0)),
        (lambda a, b: a / 4 == b, (6, 2), 0, (6, 1)),
        (lambda a, b: b < a / 4, (6, 0), 1, (6, 1)),
        (lambda a, b: int(both_ways(a, b)), (4, 1), 5, (5, 1)),
    ],
}


@pytest.mark.parametrize(("symbol", "case"), [(symbol, case) for symbol, cases in AMBIGUOUS.items() for case in cases])
def test_a_disagreement_is_refused(symbol, case, interpreted):
    function, agreeing, value, disagreeing = case
    compiled = on_pair(function, result=torch.int64)
    assert compiled(*agreeing) == value
    with pytest.raises(PyptoGeneralError, match=rf"(?s)`\{symbol}`.*For Ascend's write.*for Python's.*{__file__}"):
        compiled(*disagreeing)


def test_a_disagreement_in_a_bound_a_size_or_an_index(backend):
    n = pypto.frontend.dynamic("n")

    @pypto.jit
    def k(x: Vector, which: pypto.Tensor):
        for i in pypto.loop(-(-x.shape[0] // 4)):
            x[i] = x[(i - which[0]) % 4]

    @pypto.jit
    def sized(x: pypto.Tensor([n])) -> pypto.Tensor([-(-n // 4)]):
        return pypto.ones(2)

    k(x := ramp(8), ints(-1))
    same(x[:2], [2, 3])
    same(sized(x), [1, 1])
    with pytest.raises(ValueError, match="comes to 1 in Ascend PyPTO and to 2 in Python"):
        k(ramp(6), ints(0))
    with pytest.raises(ValueError, match="comes to -1 in Ascend PyPTO and to 3 in Python"):
        k(ramp(8), ints(1))
    with pytest.raises(ValueError, match="`//` rounds toward zero"):
        sized(ramp(6))


def test_a_known_disagreement_is_refused_while_compiling():
    @kernel
    def k(out):
        out[0] = pypto.min(-7, 0) // 2

    with pytest.raises(FeError, match="comes to -3 in Ascend PyPTO and to -4 in Python"):
        k(ints(0))


def test_the_spellings_that_the_refusals_name(interpreted):
    ascend = on_pair(lambda a, b: int(a / b) * 100 + (a - int(a / b) * b) * 10 + ((a != 0) & (b != 0)))
    python = on_pair(lambda a, b: math.floor(a / b) * 100 + (a % b + b) % b * 10 + (a % 2 == 0))
    assert (ascend(-7, 2), python(-7, 2)) == (-309, -390)
    assert on_pair(pypto.ceildiv)(-8, 2) == -3


@pytest.mark.parametrize("length", [0, 3, 40])
def test_habits_that_mean_the_same_in_both_need_no_check(length, interpreted, checks):
    @kernel
    def k(x: Vector, starts, out):
        n, total = x.shape[0], pypto.zeros(1)
        blocks = (n - starts[0] + 15) // 16
        for _, size in pypto.loop_unroll(blocks, unroll_list=[2]):
            total += size
        for i in pypto.loop(0, blocks * 16, 16):
            if (i >= blocks * 16) & ~(i > n) | (blocks * 16 - 1 == i):
                total += 0.5
        total += pypto.sum(pypto.view(pypto.ones(4), [4], [0], valid_shape=[blocks]), 0) * 10
        total += blocks.max(0) * 100 + (not n)
        for i in pypto.loop((n - 1) // 16 + 1):
            total += pypto.sum(x[i * 16 : i * 16 + 16], 0) * 1000 + (n - 1 - i) // 64 * 0
        out[:] = total

    blocks = max((length - 18 + 15) // 16, 0)
    same(run(k, torch.ones(length), ints(18), blank(1)), [blocks * 111 + (not length) + length * 1000])
    assert not checks


def test_truth_values_from_tensors_and_unused_results(backend):
    @kernel
    def k(flags, out):
        seen = False
        for i in pypto.loop(3):
            unused = (i - 2) // 2  # noqa: F841
            seen = seen | (flags[i] & flags[i + 1])
            if ~flags[i] | ~seen:
                out[i] = (flags[i] - 5) % 2 != 0

    same(run(k, ints(0, 1, 1, 0), ints(7, 7, 7)), [1, 7, 7])


def test_a_page_before_the_window_is_looked_up_and_not_used(backend):
    @kernel
    def k(table, ends, pages, out):
        for slot in pypto.loop(2):
            position = ends[0] - 3 + slot * 2
            page, is_live = table[position // 2], position >= ends[1]
            out[slot:, :] = pypto.view(pages, [1, 2], [page, position % 2], valid_shape=[is_live, 1])

    same(run(k, ints(2, 1), ints(2, 0), ramp(3, 2), blank(2, 2)), [[-1, -1], [6, -1]])
    with pytest.raises(ValueError, match="comes to 2 in Ascend PyPTO and to 1 in Python"):
        k(ints(2, 1), ints(2, -1), ramp(3, 2), blank(2, 2))


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 1e308, math.inf, -math.inf, math.nan]
RAISING = [
    lambda a, b: a / b,
    lambda a, b: a // b,
    lambda a, b: a % b,
    lambda a, b: a**b,
    lambda a, b: math.pow(a, b),
    lambda a, b: math.fmod(a, b),
    lambda a, b: math.log(a, b),
    lambda a, b: math.hypot(a, b, 1),
    lambda a, b: math.sqrt(a) + math.log1p(b),
    lambda a, b: math.exp(a) - math.sinh(b),
    lambda a, b: math.asin(a) + math.atanh(b),
    lambda a, b: math.acosh(a) + math.tan(b),
    lambda a, b: int(min(a, 1e18) if a < math.inf else a) + round(b / 1e300),
]


@pytest.mark.parametrize("function", RAISING)
def test_floats_raise_where_python_does(function, interpreted):
    compiled = on_pair(function, torch.float64)
    for a, b in itertools.product(SPECIAL, SPECIAL):
        try:
            expected = float(function(a, b))
        except (ArithmeticError, ValueError, TypeError) as error:
            with pytest.raises(ValueError if type(error) is TypeError else type(error)):  # a complex number
                compiled(a, b)
        else:
            assert compiled(a, b) == pytest.approx(expected, nan_ok=True), (a, b)


@pytest.mark.parametrize("function", [*RAISING[:3], lambda a, b: 1.0 / b, pypto.ceildiv, lambda a, b: a / (b / 4)])
def test_an_integer_is_not_divided_by_zero(function, interpreted):
    with pytest.raises(ZeroDivisionError):
        on_pair(function)(1, 0)


def test_a_division_that_is_not_reached(backend):
    assert on_pair(lambda a, b: a // b if b else -1)(1, 0) == -1


@pytest.mark.parametrize(
    ("function", "a", "match"),
    [
        (lambda a, b: int(a * 1e30), 1, "beyond 64 bits"),
        (lambda a, b: math.floor(a / b), 2**60, r"beyond 2\*\*53"),
        (lambda a, b: a**19, 10, "does not fit 64 bits"),
        (lambda a, b: b ** (2**40) + a ** (2**40), 2, "does not fit 64 bits"),
        (lambda a, b: a < 10**19, 1, "a scalar has 64 bits"),
        (lambda a, b: pypto.ones(4)[b / (a / 4)], 1, "truncates to 0 is a divisor"),
        (lambda a, b: len({a, b}), 1, "cannot be kept in a set"),
        (lambda a, b: pypto.arange(a, a + 4)[0], 2**31, "must fit INT32"),
    ],
)
def test_what_cannot_be_held_is_refused(function, a, match, interpreted):
    with pytest.raises(PyptoGeneralError, match=match):
        on_pair(function)(a, 1)


def lacking_on_ascend(a, b):
    count = abs(b)
    shifts = a << 3, a << count, 1 << count, a >> 1, a >> count, a >> 70
    return *shifts, a ^ b, a ^ 1, *divmod(a, b), *divmod(9, b), a**count, 2**count, int(np.ceil(a / 4))


def test_shifts_xor_divmod_and_exponents_are_pythons(backend):
    @kernel
    def k(pair, out):
        for place, value in enumerate(lacking_on_ascend(pair[0], pair[1])):
            out[place] = value

    for a, b in itertools.product([0, 7, -7, 1000], [1, 2, -3]):
        expected = lacking_on_ascend(a, b)
        assert run(k, torch.tensor([a, b]), blank(len(expected), dtype=torch.int64)).tolist() == list(expected)


@pytest.mark.parametrize(
    ("function", "fitting", "overflowing"),
    [
        (lambda a, b: a + b, (2**62, 2**62 - 1), (2**62, 2**62)),
        (lambda a, b: a - b, (-1, 2**63 - 1), (-2, 2**63 - 1)),
        (lambda a, b: a * b, (-(2**32), 2**31), (2**32, 2**31)),
        (lambda a, b: a * b, (2**63 - 1, -1), (-(2**63), -1)),
        (lambda a, b: a * -3, (2**61, 0), (2**62, 0)),
        (lambda a, b: (sys.maxsize if a else b) + 1, (0, 5), (1, 5)),
        (lambda a, b: a << b, (1, 62), (1, 63)),
        (lambda a, b: a**b, (3, 39), (3, 40)),
    ],
)
def test_arithmetic_beyond_64_bits_raises(function, fitting, overflowing, interpreted):
    call = on_pair(function, result=torch.int64)
    assert call(*fitting) == function(*fitting)
    with pytest.raises(OverflowError, match="does not fit"):
        call(*overflowing)


def test_offsets_and_counts_are_not_checked_for_overflow():
    @kernel
    def k(x: Vector, lengths: Vector, out: Vector):
        start = 0
        for i in pypto.loop(lengths.shape[0]):
            out[start:] = pypto.view(x, [4], [i * x.shape[0] * 4 + lengths[i] * 128])
            start += lengths[i]

    assert "Overflow" not in str(k.explain(ramp(8), ints(1, 2), blank(8), show="ir"))
