import math

import numpy as np
import pytest
import torch
from ops.checking import FLOATS, INTS, SHAPES, check, sample

import pypto
from pypto.runtime.dtypes import dtype_from

pytestmark = pytest.mark.usefixtures("backend")


def filled(shape, value, dtype):
    return torch.tensor(value, dtype=torch.float64).to(dtype).expand(shape)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTS, torch.bool, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fills(dtype):
    ours = dtype_from(dtype)
    cases = {
        "float": (lambda n: pypto.full([3, 9], 2.7, ours), lambda n: filled((3, 9), 2.7, dtype)),
        "Element": (lambda n: pypto.full((17,), pypto.Element(ours, 3), ours), lambda n: filled((17,), 3, dtype)),
        "run-time": (lambda n: pypto.full([2, 8], n[0] + 1, ours), lambda n: filled((2, 8), 6, dtype)),
        "zeros": (lambda n: pypto.zeros(2, 7, dtype=ours), lambda n: filled((2, 7), 0, dtype)),
        "ones": (lambda n: pypto.ones([2, 7], dtype=ours), lambda n: filled((2, 7), 1, dtype)),
    }
    check(cases, torch.tensor([5]))


def test_shapes_and_special_values():
    cases = {
        **{shape: (lambda s=shape: pypto.ones(s), lambda s=shape: torch.ones(s)) for shape in SHAPES},
        **{
            x: (lambda x=x: pypto.full([3], x, pypto.DT_FP16), lambda x=x: filled((3,), x, torch.float16))
            for x in [-math.inf, math.nan, -0.0, 1e5, 1e300]
        },
        "wraps": (lambda: pypto.full([3], 200, pypto.DT_INT8), lambda: filled((3,), -56, torch.int8)),
        "exact": (lambda: pypto.full([1], 2**62 + 1, pypto.DT_INT64), lambda: torch.tensor([2**62 + 1])),
    }
    check(cases)


def test_the_valid_shape_of_full():
    case = (lambda x: pypto.full(x.shape, 1.0, x.dtype, valid_shape=x.valid_shape), torch.ones_like)
    check({"full": case}, sample((4, 17)), corners=[[(3, 9)], [(0, 17)]])


def test_arange():
    def reference(*arguments):
        values = torch.from_numpy(np.arange(*arguments))
        return values.float() if values.is_floating_point() else values.int()

    ranges = [(1,), (17,), (-3, 6), (7, 0, -3), (2**31 - 9, 2**31 - 1), (-(2**31), 2**31 - 1, 2**30)]
    ranges += [(4.0,), (0, 1, 0.1), (1, 2.5), (1.5, -2, -0.25)]
    check({each: (lambda a=each: pypto.arange(*a), lambda a=each: reference(*a)) for each in ranges})
