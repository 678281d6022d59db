import math

import pytest
import torch
from ops.checking import NUMBERS, SHAPES, check, noise, sample, special_values

import pypto

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.triton]


def sorts(dim, k):
    def ordered(x, descending):
        values, positions = x.sort(dim=-1 if dim is None else dim, descending=descending, stable=True)
        return values, positions.int()

    cases = {}
    for down in (True, False):
        cases[f"argsort {dim} {down}"] = (
            lambda x, d=down: pypto.argsort(x, dim, d),
            lambda x, d=down: ordered(x, d)[1],
        )
        for part in (0, 1):
            cases[f"topk {dim} {down} [{part}]"] = (
                lambda x, d=down, part=part: pypto.topk(x, k, dim, d)[part],
                lambda x, d=down, part=part: ordered(x, d)[part].narrow(-1 if dim is None else dim, 0, k),
            )
    return cases


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_dtypes_with_ties_and_special_values(dtype):
    x = torch.stack([special_values(dtype).repeat(2), special_values(dtype).flip(0).repeat(2)])
    check(sorts(None, 9), x, corners=[[(1, 17)], [(0, 17)]])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_axis(shape):
    cases = {}
    for dim, extent in enumerate(shape):
        cases |= {name: case for name, case in sorts(dim, (extent + 1) // 2).items() if "True" in name}
    check(cases, sample(shape), corners=[[[(extent + 1) // 2 for extent in shape]]])


@pytest.mark.parametrize("k", [1, 2048, 10_000])
@pytest.mark.too_slow_for_triton
def test_long_rows(k):
    check(sorts(-1, k), noise((2, 10_000), torch.bfloat16).float())


def test_topk_is_valid_for_k_even_with_fewer_candidates():
    def compute(x):
        values, positions = pypto.topk(x, 8, algo=pypto.TopKAlgo.RADIX_SELECT)
        return pypto.concat([pypto.full([1], values.valid_shape[1], pypto.DT_INT32), positions[0, :3]])

    def reference(x):
        return torch.cat([torch.tensor([8]), x[0].argsort(descending=True, stable=True)[:3]]).int()

    x = sample((1, 16))
    x[0, 0] = -math.inf
    check({"topk": (compute, reference)}, x, corners=[[(1, 3)]])


def pairs(x, run, first=0):
    parts = [part.sort(dim=-1, descending=True, stable=True) for part in x.split(run, -1)]
    values = torch.cat([part.values for part in parts], -1)
    positions = torch.cat([part.indices + first + number * run for number, part in enumerate(parts)], -1)
    return torch.stack([values, positions.float()], -1).flatten(-2)


@pytest.mark.parametrize("shape", [(32,), (3, 96), (2, 2, 41)], ids=str)
def test_sort32_and_mrgsort(shape):
    cases = {
        "sort32": (pypto.sort32, lambda x: pairs(x, 32)),
        "offset": (lambda x: pypto.sort32(x, 100), lambda x: pairs(x, 32, 100)),
        "merged": (lambda x: pypto.mrgsort(pypto.sort32(x), 32), lambda x: pairs(x, shape[-1])),
    }
    x = sample(shape)
    x[..., 5] = -math.inf
    check(cases, x, corners=[[[extent - 1 for extent in shape]]])
