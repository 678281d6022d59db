"""Simplified expressions and proofs, against direct 64-bit evaluation."""

import random

import numpy as np
import pytest

from pypto.backends.interpreter.scalars import evaluate
from pypto.ir import expr as ex
from pypto.ir.expr import HIGHEST, LOWEST, ONE, ZERO, Expr, Var, wrap


def quotient(a, b):
    return 0 if b == 0 else (abs(a) // abs(b)) * (-1 if (a < 0) != (b < 0) else 1)


# Each operation on expressions, and on plain integers.
OPERATIONS = [
    (lambda a, b: a + b, lambda a, b: a + b),
    (lambda a, b: a - b, lambda a, b: a - b),
    (lambda a, b: a * b, lambda a, b: a * b),
    (lambda a, b: a // b, quotient),
    (lambda a, b: a % b, lambda a, b: a - quotient(a, b) * b if b else 0),
    (ex.minimum, min),
    (ex.maximum, max),
    (ex.clamp, lambda a, b: max(min(a, b), 0)),
    (ex.at_most, lambda a, b: int(a <= b)),
    (lambda a, b: ex.is_zero(a - b), lambda a, b: int(a == b)),
    (lambda a, b: ex.is_nonneg(a - b), lambda a, b: int(wrap(a - b) >= 0)),
    (lambda a, b: ex.select(a, b, a - 1), lambda a, b: b if a else a - 1),
]
SMALL = [(0, 1), (0, 0), (0, 9), (1, 40), (-7, 7), (-20, -1)]
HUGE = [(0, 1 << 47), (-(1 << 31), (1 << 31) - 1), (0, HIGHEST), (LOWEST, HIGHEST), (LOWEST, 0)]
SAMPLES = 24


class Pool:
    """Expressions, each with the values that it should have at `SAMPLES` points."""

    def __init__(self, seed, ranges, constants):
        self.random, self.constants = random.Random(seed), constants
        self.points, self.members = {}, []
        for name in "abc":
            low, high = self.random.choice(ranges)
            self._bind(Var(name, low, high), [self._between(low, high) for _ in range(SAMPLES)])

    def _between(self, low, high):
        near = self.random.choice([low, high, 0, 1 << 62, self.random.randint(low, high)])
        return min(max(near + self.random.randint(-2, 2), low), high)

    def _bind(self, var, values):
        self.points[var] = np.array(values, np.int64)
        self.members.append((var.expr, values))

    def pick(self):
        if self.random.random() < 0.3:
            constant = self.random.choice(self.constants)
            return Expr(constant), [constant] * SAMPLES
        return self.random.choice(self.members)

    def grow(self):
        (a, xs), (b, ys) = self.pick(), self.pick()
        symbolic, plain = self.random.choice(OPERATIONS)
        made = symbolic(a, b), [wrap(plain(x, y)) for x, y in zip(xs, ys, strict=True)]
        if len(made[0].terms) < 6:
            self.members.append(made)
        return made

    def enter_loop(self):
        """Adds an index below some member, and keeps only the points at which there is one."""
        extent, sizes = self.random.choice(self.members)
        if inside := [point for point, size in enumerate(sizes) if size > 0]:
            kept = self.random.choices(inside, k=SAMPLES)
            self.points = {var: values[kept] for var, values in self.points.items()}
            self.members = [(expr, [values[point] for point in kept]) for expr, values in self.members]
            self._bind(Var.below("i", ex.maximum(extent, 0)), [self._between(0, sizes[point] - 1) for point in kept])

    def values_of(self, expr):
        with np.errstate(all="ignore"):
            return np.broadcast_to(evaluate(expr, self.points), SAMPLES).tolist()


@pytest.mark.parametrize(
    ("ranges", "constants"),
    [
        (SMALL, [-3, -1, 0, 1, 2, 3, 4, 8]),
        (SMALL + HUGE, [-1, 0, 1, 2, 16, 128]),
        (HUGE, [-1, 0, 1, 4, 1 << 32, 1 << 62, HIGHEST, LOWEST]),
    ],
    ids=["small", "mixed", "wrapping"],
)
def test_values_ranges_and_proofs_agree_with_evaluation(ranges, constants):
    proofs = 0
    for seed in range(150):
        pool = Pool(seed, ranges, constants)
        for step in range(24):
            if step in (6, 14):
                pool.enter_loop()
            expr, values = pool.grow()
            assert pool.values_of(expr) == values, (seed, expr)
            assert expr.low <= min(values) and max(values) <= expr.high, (seed, expr)
            for other, others in pool.random.choices(pool.members, k=4):
                pairs = list(zip(values, others, strict=True))
                if ex.proves_at_most(expr, other):
                    proofs += expr.high > other.low and expr != other
                    assert all(x <= y for x, y in pairs), (seed, expr, other)
                if ex.proves_nonneg(expr - other):
                    assert all(wrap(x - y) >= 0 for x, y in pairs), (seed, expr, other)
    assert proofs > 100, "too few proofs went beyond comparing ranges"


def test_substitution_agrees_with_evaluation():
    for seed in range(100):
        pool = Pool(seed, SMALL + HUGE, [-1, 0, 1, 2, 16])
        for _ in range(12):
            expr, values = pool.grow()
            constants = {var: Expr(int(at[0])) for var, at in pool.points.items()}
            assert expr.substitute(constants) == Expr(values[0]), (seed, expr)


def test_linear_terms_cancel():
    i, n = Var("i").expr, Var("n").expr
    assert (i + 1) * 16 - i * 16 == Expr(16)
    assert (i + 1) * n - i * n == n
    assert (i * n - n * i) == ZERO


def test_a_clipped_tile_is_proved_to_lie_in_its_tensor():
    rows = Var("rows", 0, 1 << 47).expr
    start = Var.below("i", (rows + 15) // 16).expr * 16
    valid = ex.clamp(rows - start, 16)
    row = start + Var.below("r", valid).expr
    assert ex.proves_nonneg(row) and ex.proves_nonneg(rows - 1 - row)
    assert ex.proves_at_most(ONE, valid)
    assert not ex.proves_nonneg(rows - 16 - start)


def test_an_offset_that_may_wrap_is_not_proved_positive():
    assert not ex.proves_nonneg(ex.maximum(Var("page").expr, 0) * 16)
    assert ex.proves_nonneg(ex.maximum(Var("page", -(1 << 31), 1 << 31).expr, 0) * 16)


def test_division_takes_out_whole_multiples():
    i, j = Var("i", 0, 99).expr, Var("j", 0, 7).expr
    assert ((i * 8 + j) // 8, (i * 8 + j) % 8) == (i, j)
    assert (i * 8 + j).slope(i.atom) == 8
    assert (i // 2).slope(i.atom) is None
