"""Kernels on whole dynamic axes, beside the same kernels compiled for each shape: `python -m benchmarks.dynamic`."""

import functools
import statistics

import torch
import torch.nn.functional as F

import pypto
from benchmarks import timing
from benchmarks.tables import table
from pypto import DYNAMIC, STATIC, Tensor

WIDTH, HEADS, ROUNDS = 384, 12, 7
SIZES = [(1, 1), (1, 16), (4, 40), (16, 128), (1, 1024)]

layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, activation="gelu", batch_first=True).eval()


def attention(x):
    heads = x.view(*x.shape[:2], HEADS, -1).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).reshape(x.shape)


FUNCTIONS = {
    "scale": lambda x: x * 2 + 1,
    "layer_norm": layer.norm1,
    "mean over the length": lambda x: x.mean(1),
    "softmax over the length": lambda x: x.mT.softmax(-1),
    "concatenation": lambda x: torch.cat([x, x * 2], 1),
    "linear and GELU": lambda x: F.gelu(layer.linear1(x)),
    "causal attention": attention,
    "encoder layer": layer,
}


def kernel_of(function, annotation):
    @pypto.jit
    def kernel(x: annotation) -> Tensor:
        return function(x)

    return kernel


def ratios(function):
    """For each size, the dynamic kernel's time over the static one's."""
    kernels = {
        "dynamic": kernel_of(function, Tensor[[DYNAMIC, DYNAMIC, STATIC]]),
        "static": kernel_of(function, Tensor),
    }
    for size in SIZES:
        x = torch.randn(*size, WIDTH)
        for kernel in kernels.values():
            torch.testing.assert_close(kernel(x), function(x), atol=1e-4, rtol=1e-4)
        times = timing.race({name: functools.partial(kernel, x) for name, kernel in kernels.items()}, ROUNDS)
        yield times["dynamic"] / times["static"]


@torch.no_grad()
def main():
    timing.keep_freed_memory()
    found = {name: list(ratios(function)) for name, function in FUNCTIONS.items()}
    rows = ([name, *(f"{ratio:.2f}" for ratio in each)] for name, each in found.items())
    table("Dynamic time over static", ["", *(f"{batch} x {length}" for batch, length in SIZES)], rows)
    print(f"\nGeometric mean: {statistics.geometric_mean(x for each in found.values() for x in each):.2f}")


if __name__ == "__main__":
    main()
