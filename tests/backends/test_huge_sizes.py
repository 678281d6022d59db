"""Sizes whose products would wrap round give the right result, or raise."""

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import PyptoRtError


@pytest.mark.parametrize("kind", [Tensor, Tensor([DYNAMIC, DYNAMIC])])
def test_an_expanded_argument_of_more_bytes_than_a_word_can_count(backend, kind):
    @pypto.jit
    def corner(x: kind, out: Tensor):
        out[:] = x[0:1, 0:1]

    corner(torch.ones(1).expand(1 << 31, 1 << 31), out := torch.zeros(1, 1))
    assert out.item() == 1


def test_a_reshape_whose_size_wraps_raises(backend):
    @pypto.jit
    def static(x: Tensor, at: Tensor, out: Tensor):
        out[:] = pypto.view(pypto.reshape(x, [(1 << 62) + 1, 4], inplace=True), [1, 1], [at[1], 0])

    @pypto.jit
    def dynamic(x: Tensor, at: Tensor, out: Tensor):
        out[:] = pypto.view(pypto.reshape(x, [1, at[0], at[0]], inplace=True), [1, 1, 1], [0, at[1], 0])[0]

    for kernel in (static, dynamic):
        with pytest.raises(OverflowError, match="a shape that no memory has"):
            kernel(torch.ones(4), torch.tensor([(1 << 32) + 1, (1 << 31) + (1 << 20)]), torch.zeros(1, 1))


def test_a_local_whose_size_wraps_is_not_allocated(backend):
    @pypto.jit
    def kernel(sizes: Tensor, out: Tensor):
        local = Tensor([sizes[0] * sizes[1], sizes[2]], pypto.DT_INT64)
        local[0:, 0:] = pypto.reshape(sizes[0:1], [1, 1])
        out[:] = local[0:1, 0:1]

    for sizes, match in (([1 << 32, 1 << 32, 1], "does not fit"), ([1 << 31, 1, 1 << 30], "could not allocate")):
        with pytest.raises(PyptoRtError, match=match):
            kernel(torch.tensor(sizes), torch.zeros(1, 1, dtype=torch.int64))
