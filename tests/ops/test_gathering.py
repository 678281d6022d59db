import numpy as np
import pytest
import torch
from ops.checking import bits, check, indices, sample

import pypto

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.triton]

LAYOUTS = [
    ((33,), torch.float32, torch.int32),
    ((9, 17), torch.bfloat16, torch.int64),
    ((3, 4, 16), torch.int8, torch.int32),
    ((2, 3, 4, 7), torch.int64, torch.int64),
    ((4, 9), torch.float8_e5m2, torch.int32),
]


def take(x, dim, index):
    return torch.from_numpy(np.take(bits(x).numpy(), index.numpy(), dim)).view(x.dtype)


@pytest.mark.parametrize(("shape", "dtype", "index_dtype"), LAYOUTS, ids=str)
def test_gather(shape, dtype, index_dtype):
    for dim in range(len(shape)):
        index = indices([19 if axis == dim else n - 1 for axis, n in enumerate(shape)], shape[dim], index_dtype)
        case = (
            lambda x, index, dim=dim: pypto.gather(x, dim - len(shape), index),
            lambda x, index, dim=dim: bits(x).gather(dim, index.long()).view(dtype),
        )
        corners = [[shape, [(n + 1) // 2 for n in index.shape]], [shape, (0, *index.shape[1:])]]
        check({dim: case}, sample(shape, dtype), index, corners=corners)


@pytest.mark.parametrize(("shape", "dtype", "index_dtype"), LAYOUTS, ids=str)
@pytest.mark.parametrize("index_shape", [(9,), (3, 5)], ids=str)
def test_index_select(shape, dtype, index_dtype, index_shape):
    cases = {
        dim: (lambda x, i, dim=dim: pypto.index_select(x, dim, i), lambda x, i, dim=dim: take(x, dim, i))
        for dim in range(len(shape))
    }
    corners = [[[max(n - 1, 2) for n in shape], [n - 1 for n in index_shape]]]
    check(cases, sample(shape, dtype), indices(index_shape, max(min(shape) - 1, 2), index_dtype), corners=corners)


def test_an_index_is_relative_to_a_view():
    cases = {
        "gather": (lambda x, i: pypto.gather(x[2:6, 3:11], 1, i), lambda x, i: x[2:6, 3:11].gather(1, i.long())),
        "slice syntax": (lambda x, i: x[1:i], lambda x, i: x.gather(1, i.long())),
        "index_select": (lambda x, i: pypto.index_select(x[1:, 3:], 0, i), lambda x, i: x[1:, 3:][i.long()]),
    }
    check(cases, sample((9, 12)), indices((4, 5), 8))


def test_a_table_of_dynamic_size_and_stray_indices():
    @pypto.frontend.jit
    def kernel(table: pypto.Tensor([pypto.DYNAMIC, 9]), rows: pypto.Tensor(), a: pypto.Tensor(), b: pypto.Tensor()):
        a[:] = pypto.index_select(table, 0, rows)
        b[:] = pypto.gather(table, 0, pypto.expand_clone(pypto.unsqueeze(rows, 1), [6, 9]))

    for count in (3, 100_000):
        table, a, b = sample((count, 9)), torch.ones(6, 9), torch.ones(6, 9)
        kernel(table, torch.tensor([count - 1, 0, 1, count, -1, 2**62]), a, b)
        expected = torch.cat([table[[-1, 0, 1]], torch.zeros(3, 9)])
        assert torch.equal(a, expected)
        assert torch.equal(b, expected)
