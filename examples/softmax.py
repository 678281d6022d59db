"""A fused softmax over any number of rows, checked against PyTorch and timed beside it."""

import timeit

import torch

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor


@pypto.frontend.jit
def softmax(x: Tensor[[DYNAMIC, STATIC], DT_FP32], out: Tensor[[DYNAMIC, STATIC], DT_FP32]):
    for row in pypto.loop(0, x.shape[0], 64):
        tile = x[row : row + 64, :]  # the last tile is valid only as far as x goes
        e = pypto.exp(tile - pypto.amax(tile, -1, keepdim=True))
        out[row:, :] = e / pypto.sum(e, -1, keepdim=True)


def milliseconds(call):
    return min(timeit.repeat(call, number=10, repeat=10)) * 100


if __name__ == "__main__":
    x = torch.randn(2000, 1000)
    out, expected = torch.empty_like(x), torch.softmax(x, -1)
    softmax(x, out)
    torch.testing.assert_close(out, expected)
    print(f"softmax of {list(x.shape)} matches PyTorch; threads: {torch.get_num_threads()}")
    print(f"  OpenPTO  {milliseconds(lambda: softmax(x, out)):.3f} ms")
    print(f"  PyTorch  {milliseconds(lambda: torch.softmax(x, -1, out=expected)):.3f} ms")
