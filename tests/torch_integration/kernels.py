"""Small kernels for the tests of this folder."""

import torch

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC, Tensor

Rows = Tensor([DYNAMIC, STATIC], DT_FP32)


@pypto.frontend.jit
def scale(x: Rows, out: Rows, factor=2.0):
    for row in pypto.loop(0, x.shape[0], 4):
        out[row:, :] = x[row : row + 4] * factor


@pypto.frontend.jit
def add_to_first(x: Rows, count: Tensor([1], DT_INT32), total: Rows):
    for row in pypto.loop(count[0]):
        total[row:, :] = total[row : row + 1] + x[row : row + 1]


def scaled(x, factor=2.0):
    out = torch.empty_like(x)
    scale(x, out, factor)
    return out


@pypto.frontend.jit
def triple(x: Tensor, out: Tensor):
    out[:] = x * 3.0


def tripled(x):
    triple(x, out := torch.empty_like(x))
    return out


@pypto.frontend.jit
def added(x: Tensor, y: Tensor) -> Tensor:
    return x + y


@pypto.frontend.jit
def mirror(source: Tensor, target: Tensor):
    """Its result tells whether the two shared memory."""
    last = source.shape[0] - 1
    for i in pypto.loop(last + 1):
        target[i:] = source[last - i : last - i + 1]
