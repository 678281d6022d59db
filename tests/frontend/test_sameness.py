"""When two Python values are the same to a kernel."""

import dataclasses
import math
import types

import pytest
import torch

import pypto
from pypto.tracing.sameness import constant_key, is_same


@dataclasses.dataclass
class Point:
    x: float

    def norm(self):
        return abs(self.x)


ORIGIN = Point(0.0)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (1, 1.0, False),
        (1, True, False),
        (0.0, -0.0, False),
        (math.nan, float("nan"), True),
        ((10**9, "a"), (int(1e9), "a"), True),
        (frozenset([1]), frozenset([1.0]), False),
        (ORIGIN.norm, ORIGIN.norm, True),
        (ORIGIN.norm, Point(0.0).norm, False),
        (object(), object(), False),
    ],
)
def test_guards_merges_and_variants_agree(a, b, expected):
    assert [is_same(a, b), is_same(a, b, by_contents=True), constant_key(a) == constant_key(b)] == [expected] * 3


@pytest.mark.parametrize("make", [lambda x: [x], lambda x: {"x": x}, Point, lambda x: types.SimpleNamespace(x=x)])
def test_mutable_objects_are_the_same_only_by_contents(make):
    a, b, other = make(0.0), make(0.0), make(-0.0)
    assert not is_same(a, b)
    assert is_same(a, b, by_contents=True) and not is_same(a, other, by_contents=True)
    assert constant_key(a) == constant_key(b) != constant_key(other)


def test_a_loop_carries_the_sign_of_a_zero(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")

    @pypto.frontend.jit
    def kernel(out: pypto.Tensor([pypto.DYNAMIC])):
        zero = 0.0
        for i in pypto.loop(out.shape[0]):
            out[i] = math.copysign(1.0, zero)
            zero = -0.0

    kernel(out := torch.zeros(3))
    assert out.tolist() == [1, -1, -1]
