"""Kernels that return their results, or take `from_torch` tensors, inside `torch.compile`."""

import pytest
import torch

import pypto
from pypto import DT_FP32, Tensor
from tests.torch_integration.test_compile import INDUCTOR

pytestmark = pytest.mark.usefixtures("fresh_compiler")
n = pypto.frontend.dynamic("n")


@pypto.jit
def split(x: Tensor((n, 2), DT_FP32), calls: Tensor) -> (Tensor((n, 1), DT_FP32), Tensor):
    calls[:] = calls + 1.0
    twice = Tensor([n * 2, 1])
    left = Tensor((n, 1), DT_FP32)
    for i in pypto.loop(n):
        left[i:] = x[i : i + 1, 0:1]
        twice[2 * i :] = pypto.transpose(x[i : i + 1], 0, 1)
    return left, twice


@pypto.jit
def scale(x, factor, y):
    y[:] = x * factor


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", INDUCTOR])
def test_results_follow_dynamic_sizes(compiler):
    def step(x, calls):
        left, twice = split(x + 1, calls)
        return left * 2, twice - 1

    compiled, calls = torch.compile(step, fullgraph=True, dynamic=True, backend=compiler), torch.zeros(1)
    for stance, rows in [("default", 5), ("fail_on_recompile", 11)]:
        x = torch.arange(rows * 2.0).view(rows, 2)
        with torch.compiler.set_stance(stance):
            left, twice = compiled(x, calls)
        assert torch.equal(left, (x[:, :1] + 1) * 2) and torch.equal(twice, x.view(-1, 1))
    assert calls.item() == 2


def test_a_result_inferred_from_static_sizes_specialises_the_graph():
    @pypto.jit
    def negated(x: Tensor) -> Tensor:
        return -x

    @pypto.jit
    def ones() -> Tensor:
        return pypto.ones(1)

    compiled = torch.compile(lambda x: negated(x) + ones(), fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (3, 5):
        assert compiled(torch.full([size], 3.0)).tolist() == [-2] * size


@pytest.mark.parametrize("compiler", ["aot_eager", INDUCTOR])
def test_tensors_are_wrapped_inside_or_outside(compiler):
    outside = pypto.from_torch(torch.tensor([1.0, 2.0]))

    def step(x):
        y = torch.empty_like(x)
        scale(pypto.from_torch(x + 1, "x", [0]), 3.0, pypto.from_torch(y))
        scale(outside, pypto.from_torch(y), pypto.from_torch(y))
        return y + 1

    assert torch.compile(step, fullgraph=True, backend=compiler)(torch.ones(2)).tolist() == [7, 13]


def test_a_wrapper_that_is_allowed_in_the_graph_wraps_fake_tensors():
    @torch.compiler.allow_in_graph
    def tripled(x):
        y = torch.empty_like(x)
        scale(pypto.from_torch(x), 3.0, pypto.from_torch(y))
        return y

    assert torch.compile(lambda x: tripled(x) + 1, fullgraph=True, backend="aot_eager")(torch.ones(1)).item() == 4
