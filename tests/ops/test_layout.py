import itertools
import math

import pytest
import torch
from ops.checking import check, framed, sample
from torch.nn import functional

import pypto

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.triton]

# Moving elements depends on their size alone, but filling and zeroing on the format too.
DTYPES = [torch.float32, torch.bfloat16, torch.int8, torch.int64, torch.bool, torch.float8_e4m3fn]


def by_value(formula):
    """Torch rearranges FP64 in every way, and FP64 holds every sample."""
    return lambda *xs: formula(*(x.double() for x in xs)).to(xs[0].dtype)


def whole(x, shape):
    """A partly valid tensor whose padding was made valid."""
    return framed(x, torch.zeros(shape, dtype=x.dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype):
    cases = {
        "transpose": (lambda x: pypto.transpose(x, 0, -1), lambda x: x.T),
        "unsqueeze": (lambda x: pypto.unsqueeze(x, -2), lambda x: x[:, None]),
        "pad": (
            lambda x: pypto.pad(x, (1, 2, 3, 4), value=1),
            by_value(lambda x: functional.pad(x, (1, 2, 3, 4), value=1)),
        ),
        "pad with zeros": (lambda x: pypto.pad(x, [0, 3]), by_value(lambda x: functional.pad(x, (0, 3)))),
        "fillpad": (lambda x: pypto.fillpad(x, value=1), by_value(lambda x: framed(x, torch.ones(9, 20).double()))),
        "fillpad with zeros": (pypto.fillpad, lambda x: whole(x, (9, 20))),
        "concat": (lambda x: pypto.concat([x, x], 1), by_value(lambda x: whole(x, (9, 20)).repeat(1, 2))),
        "gathermask": (lambda x: pypto.gathermask(x, 2), lambda x: x[:, 1::2]),
    }
    check(cases, sample((9, 20), dtype), corners=[[(8, 17)], [(3, 0)]])


@pytest.mark.parametrize("shape", [(7,), (16, 17), (3, 8, 9), (2, 3, 1, 17)], ids=str)
def test_axes_in_any_order(shape):
    rank = len(shape)
    cases = {
        order: (
            lambda x, order=order: pypto.permute(x, [axis - rank for axis in order]),
            lambda x, o=order: x.permute(o),
        )
        for order in list(itertools.permutations(range(rank)))[:: 1 if rank < 4 else 5]
    }
    for a, b in itertools.combinations_with_replacement(range(rank), 2):
        cases[f"swap {a} {b}"] = (lambda x, a=a, b=b: pypto.transpose(x, a, b), lambda x, a=a, b=b: x.transpose(a, b))
    check(cases, sample(shape), corners=[[[(extent + 1) // 2 for extent in shape]]])


def test_expand_clone():
    cases = {
        "forgets": (lambda x: pypto.expand_clone(x, [3, 4, 17]), lambda x: whole(x, (1, 4, 1)).expand(3, 4, 17)),
        "copies": (lambda x: pypto.expand_clone(x, (1, 4, 1)), lambda x: whole(x, (1, 4, 1))),
        "valid_shape": (
            lambda x: pypto.expand_clone(x, [3, 4, 17], valid_shape=[3, x.valid_shape[1], 99]),
            lambda x: x.expand(3, -1, 17),
        ),
    }
    check(cases, sample((1, 4, 1)), corners=[[(1, 3, 1)], [(1, 0, 1)]])


@pytest.mark.parametrize("shape", [(7,), (3, 8), (2, 3, 17), (2, 1, 3, 9)], ids=str)
def test_concat_leaves_gaps(shape):
    def compute(x, dim):
        return pypto.concat((x, pypto.ones([5 if axis == dim else n for axis, n in enumerate(shape)]), x), dim)

    def reference(x, dim):
        ones = torch.ones([5 if axis == dim else n for axis, n in enumerate(shape)])
        return torch.cat([whole(x, shape), ones, whole(x, shape)], dim)

    cases = {d: (lambda x, d=d: compute(x, d), lambda x, d=d: reference(x, d)) for d in range(len(shape))}
    cases["one piece"] = (lambda x: pypto.concat([x]), lambda x: whole(x, shape))
    check(cases, sample(shape), corners=[[[(extent + 1) // 2 for extent in shape]]])


@pytest.mark.parametrize(
    ("shape", "padding"),
    [((4,), (0, 1)), ((15,), (2, 0)), ((2, 3, 7), (0, 9, 0, 1)), ((2, 1, 3, 8), (1, 0, 0, 2, 1, 1))],
)
def test_the_border_starts_at_the_valid_edge(shape, padding):
    cases = {
        value: (
            lambda x, v=value: pypto.pad(x, padding, "constant", v),
            lambda x, v=value: functional.pad(x, padding, value=v),
        )
        for value in [-math.inf, -0.0]
    }
    check(cases, sample(shape, torch.float16), corners=[[[(extent + 1) // 2 for extent in shape]]])


@pytest.mark.parametrize("shape", [(4,), (2, 3, 36)], ids=str)
def test_gathermask(shape):
    def reference(start, step):
        return lambda x: x[..., : x.shape[-1] // step * step][..., start::step]

    patterns = [(0, 2), (1, 2), (0, 4), (1, 4), (2, 4), (3, 4), (0, 1)]
    cases = {m: (lambda x, m=m: pypto.gathermask(x, m), reference(*p)) for m, p in enumerate(patterns, start=1)}
    cases |= {f"deinterleave {k}": (lambda x, k=k: pypto.deinterleave(x)[k], reference(k, 2)) for k in (0, 1)}
    check(cases, sample(shape), corners=[[[extent - 1 for extent in shape]]])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2,), torch.int8), ((3, 16), torch.float32), ((2, 3, 18), torch.float16)], ids=str
)
def test_interleaving(shape, dtype):
    cases = {}
    for k in (0, 1):
        cases[f"interleave {k}"] = (
            lambda a, b, k=k: pypto.interleave(a, b)[k],
            lambda a, b, k=k: torch.stack([a, b], -1).flatten(-2).chunk(2, -1)[k],
        )
        cases[f"deinterleave {k}"] = (
            lambda a, b, k=k: pypto.deinterleave(a, b)[k],
            lambda a, b, k=k: torch.cat([a, b], -1)[..., k::2],
        )
    corner = (*(extent - 1 for extent in shape[:-1]), shape[-1])
    check(cases, sample(shape, dtype), sample(shape, dtype, 1), corners=[[corner, corner]])
