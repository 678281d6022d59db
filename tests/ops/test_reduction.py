import math

import pytest
import torch
from ops.checking import (
    FLOATS,
    HALVES,
    NUMBERS,
    SHAPES,
    check,
    in_double,
    in_single,
    noise,
    sample,
    special_values,
    wrapped,
)

import pypto

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.triton]


def extreme(name):
    """`amax` or `amin`, with the identity for an empty axis."""

    def reference(x, dim, keepdim):
        if x.shape[dim]:
            return getattr(torch, name)(x, dim, keepdim)
        low, high = (
            (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
        return torch.full(x.sum(dim, keepdim).shape, low if name == "amax" else high, dtype=x.dtype)

    return reference


VALUES = {
    "sum": lambda x, dim, keepdim: x.sum(dim, keepdim).to(x.dtype),
    "amax": extreme("amax"),
    "amin": extreme("amin"),
}
POSITIONS = {
    "argmax": lambda x, dim, keepdim: x.argmax(dim, keepdim).int(),
    "argmin": lambda x, dim, keepdim: x.argmin(dim, keepdim).int(),
}


def reductions(references, dims):
    return {
        f"{name} {dim} {keepdim}": (
            lambda x, name=name, dim=dim, keepdim=keepdim: getattr(pypto, name)(x, dim, keepdim),
            lambda x, f=reference, dim=dim, keepdim=keepdim: torch.atleast_1d(f(x, dim, keepdim)),
        )
        for name, reference in references.items()
        for dim, keepdim in dims
    }


def running_sums(dims):
    def reference(x, dim):
        return in_double(lambda x: x.cumsum(dim))(x) if x.is_floating_point() else x.cumsum(dim)

    return {f"cumsum {d}": (lambda x, d=d: pypto.cumsum(x, d), lambda x, d=d: reference(x, d)) for d in dims}


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_dtypes(dtype):
    cases = reductions(VALUES | POSITIONS, [(0, True), (-1, False)]) | running_sums([0, 1])
    check(cases, sample((5, 37), dtype), corners=[[(3, 17)]])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_axis(shape):
    dims = [(dim, dim % 2 == 1) for dim in range(len(shape))]
    references = {name: (VALUES | POSITIONS)[name] for name in ["sum", "amin", "argmax"]}
    corners = [[[(extent + 1) // 2 for extent in shape]]]
    check(reductions(references, dims) | running_sums(range(len(shape))), sample(shape), corners=corners)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16], ids=str)
def test_an_empty_axis_gives_the_identity(dtype):
    references = VALUES | {"prod": lambda x, dim, keepdim: x.prod(dim, keepdim).to(dtype)}
    x = (sample((3, 9), dtype).abs() > 1).to(dtype) + 1
    check(reductions(references, [(0, False), (1, True)]), x, corners=[[(3, 0)], [(0, 9)]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_nan_and_infinity(dtype):
    x = sample((6, 19), dtype)
    x[0, 3] = x[0, 17] = x[1, 18] = math.nan
    x[1, 2] = x[2, 9] = x[2, 10] = x[3, 0] = math.inf
    x[3, 16], x[4] = -math.inf, -math.inf
    check(reductions(VALUES | POSITIONS, [(1, False)]) | running_sums([1]), x)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_integers(dtype):
    formulas = {"sum": sum, "prod": math.prod, "amax": max, "amin": min}
    references = {name: lambda x, *_, f=f: wrapped([f(x.tolist())], dtype) for name, f in formulas.items()}
    check(reductions(references, [(0, False)]), special_values(dtype)[1:])


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_products(dtype):
    x = torch.tensor([1, -1, 2, 0.5, 3] if dtype.is_floating_point else [1, -1, 3, 5, 7])[
        sample((3, 17), torch.int64) % 5
    ]
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    cases = reductions(
        {"prod": lambda x, dim, keepdim: x.to(wide).prod(dim, keepdim).to(dtype)}, [(0, False), (1, True)]
    )
    if dtype.is_floating_point:
        cases |= {d: (lambda x, d=d: pypto.cumprod(x, d), in_double(lambda x, d=d: x.cumprod(d))) for d in (0, -1)}
    check(cases, x.to(dtype), corners=[[(2, 9)]])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_accumulate_in_single_precision(dtype):
    cases = reductions({"sum": lambda x, *_: in_single(torch.sum)(x)}, [(0, False)]) | running_sums([0])
    check(cases, torch.ones(5000, dtype=dtype))


def test_a_long_sum_stays_accurate():
    check({"sum": (lambda x: pypto.sum(x, 1), in_double(lambda x: x.sum(1)), 8)}, noise((2, 100_003)).abs())


def test_the_running_sum_of_integers_is_wide():
    check(running_sums([0]), torch.full((9,), 2**31 - 1, dtype=torch.int32))


def test_positions_are_along_the_last_axis_by_default():
    check(
        {name: (getattr(pypto, name), lambda x, f=f: f(x, -1, False)) for name, f in POSITIONS.items()}, sample((3, 9))
    )


def tolerance(dtype):
    """A few roundings, each relative to a sum of terms of one sign."""
    return 1 if dtype in HALVES else 8


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_var(dtype):
    arguments = [{}, {"dim": []}, {"dim": 1, "correction": 0}, {"dim": (-1, 0), "keepdim": True, "correction": 0.5}]
    cases = {
        str(given): (
            lambda x, given=given: pypto.var(x, **given),
            in_double(lambda x, given=given: torch.atleast_1d(torch.var(x, **{"dim": None} | given))),
            tolerance(dtype),
        )
        for given in arguments
    }
    cases["no freedom"] = (lambda x: pypto.var(x, -1, 99), lambda x: torch.full((3, 4), math.inf, dtype=dtype))
    check(cases, sample((3, 4, 17), dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax(dtype):
    x = sample((3, 4, 17), dtype)
    x[0, 0] += 1000
    x[1, 1], x[2, 2, 3] = -math.inf, -math.inf
    cases = {
        d: (lambda x, d=d: pypto.softmax(x, d), in_double(lambda x, d=d: x.softmax(d)), tolerance(dtype))
        for d in (0, -1)
    }
    check(cases, x, corners=[[(2, 3, 9)], [(3, 4, 0)]])


def root_mean_square_norm(x, count, epsilon=1e-6):
    return x / ((x * x).sum(-1, keepdim=True) / count + epsilon).sqrt()


@pytest.mark.parametrize(("dtype", "gamma"), list(zip(FLOATS, reversed(FLOATS), strict=True)), ids=str)
def test_rms_norm(dtype, gamma):
    cases = {
        "plain": (
            lambda x, g: pypto.rms_norm(x),
            in_double(lambda x, g: root_mean_square_norm(x, 33)),
            tolerance(dtype),
        ),
        "scaled": (
            lambda x, g: pypto.rms_norm(x, g, 0.5),
            in_double(lambda x, g: root_mean_square_norm(x, 33, 0.5) * g),
            tolerance(dtype),
        ),
    }
    check(cases, sample((2, 3, 33), dtype), sample((33,), gamma, 1), corners=[[(1, 2, 9), (9,)]])


def test_var_counts_the_static_extent():
    def reference(x):
        return ((x - x.sum(1, keepdim=True) / 16) ** 2).sum(1) / 15

    check({"var": (lambda x: pypto.var(x, 1), in_double(reference), 8)}, sample((3, 16)), corners=[[(2, 9)]])
