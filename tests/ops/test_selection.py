import math

import pytest
import torch
from ops.checking import FLOATS, INTS, NUMBERS, SHAPES, bits, check, in_single, sample, special_values

import pypto

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", [*FLOATS, *INTS, torch.bool, torch.float8_e4m3fn], ids=str)
def test_where(dtype):
    def reference(condition, a, b):
        return torch.where(condition, bits(a), bits(b)).view(dtype)

    cases = {
        "tensors": (pypto.where, reference),
        "Element": (
            lambda c, a, b: pypto.where(c, pypto.Element(a.dtype, 1), b),
            lambda c, a, b: reference(c, torch.ones(1).to(dtype), b),
        ),
        "int": (lambda c, a, b: pypto.where(c, a, 0), lambda c, a, b: reference(c, a, torch.zeros(1).to(dtype))),
    }
    operands = sample((3, 1, 17), torch.bool), sample((4, 1), dtype, 1), sample((3, 4, 17), dtype, 2)
    check(cases, *operands, corners=[[(2, 1, 9), (3, 1), (2, 3, 9)], [(0, 1, 9), (3, 1), (0, 3, 9)]])


def test_where_with_numbers():
    half = pypto.Element(pypto.DT_FP16, 0.1)
    cases = {
        "two ints": (lambda c, x: pypto.where(c, 1, -2), lambda c, x: torch.where(c, 1.0, -2.0)),
        "float": (lambda c, x: pypto.where(c, x, -math.inf), lambda c, x: torch.where(c, x, -math.inf)),
        "Element and int": (lambda c, x: pypto.where(c, half, 3), lambda c, x: torch.where(c, 0.1, 3).half()),
        "hides NaN": (lambda c, x: pypto.where(x == x, x, 0.0), lambda c, x: torch.where(x.isnan(), 0, x)),
    }
    x = special_values(torch.float32)
    check(cases, sample(x.shape, torch.bool), x)


def test_the_condition_gives_the_valid_shape():
    case = (lambda c, x: pypto.where(c, x, 1.0), lambda c, x: torch.where(c, x[: len(c)], 1))
    check({"where": case}, sample((20,), torch.bool), sample((20,)), corners=[[(9,), (15,)]])


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_clip(dtype):
    def bound(value):
        return torch.tensor(value, dtype=torch.float64).to(dtype)

    cases = {
        "scalars": (lambda x, low: pypto.clip(x, 1.2, 2.7), lambda x, low: x.clamp(bound(1.2), bound(2.7))),
        "crossed": (lambda x, low: pypto.clip(x, 3, 1), lambda x, low: torch.ones_like(x)),
        "only max": (lambda x, low: pypto.clip(x, max=1), lambda x, low: x.clamp(max=1)),
        "only min": (pypto.clip, torch.maximum),
        "neither": (lambda x, low: pypto.clip(x), lambda x, low: x),
    }
    if dtype.is_floating_point:
        cases["NaN"] = (lambda x, low: pypto.clip(x, math.nan, 1), lambda x, low: torch.full_like(x, math.nan))
    check(cases, sample((3, 17), dtype), sample((17,), dtype, 1), corners=[[(2, 9), (9,)]])


@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, FLOATS * 2, strict=False)), ids=str)
def test_prelu(shape, dtype):
    def reference(x, weight):
        return torch.where(x >= 0, x, x * weight.reshape(-1, *[1] * (x.dim() - 2)))

    check({"prelu": (pypto.prelu, in_single(reference))}, sample(shape, dtype), sample(shape[1:2] or (1,), dtype, 1))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 17), torch.float32), ((2, 9, 8), torch.bfloat16), ((2, 2, 1, 7), torch.int8)], ids=str
)
def test_triangles(shape, dtype):
    cases = {
        f"{name} {k}": (lambda x, name=name, k=k: getattr(x, name)(k), lambda x, name=name, k=k: getattr(x, name)(k))
        for name in ["triu", "tril"]
        for k in [0, 2, -3, 100, -100]
    }
    check(cases, sample(shape, dtype), corners=[[[(extent + 1) // 2 for extent in shape]]])


def test_a_diagonal_known_at_run_time():
    diagonals = [0, 3, -2, 8, 9, -5, -6, 2**40, -(2**63), 2**63 - 1]

    def compute(triangle):
        def stacked(x, given):
            out = pypto.tensor([len(diagonals) * 5, 9], x.dtype)
            for i in pypto.loop(len(diagonals)):
                out[i * 5 :] = triangle(x, given[i])
            return out

        return stacked

    def reference(triangle):
        return lambda x, given: torch.cat([triangle(x, k) for k in given.clamp(-99, 99).tolist()])

    cases = {name: (compute(getattr(pypto, name)), reference(getattr(torch, name))) for name in ["triu", "tril"]}
    check(cases, sample((5, 9)), torch.tensor(diagonals))


@pytest.mark.parametrize(
    ("shape", "dtype", "classes"),
    [((9,), torch.int32, 7), ((3, 5), torch.int8, 300), ((2, 3, 4), torch.int64, 1), ((17,), torch.uint8, 16)],
    ids=str,
)
def test_one_hot(shape, dtype, classes):
    case = (lambda x: pypto.one_hot(x, classes), lambda x: (x.long()[..., None] == torch.arange(classes)).long())
    check({"one_hot": case}, sample(shape, dtype), corners=[[[extent - 1 for extent in shape]]])
