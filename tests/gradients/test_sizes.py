"""Deriving works at any size, and costs the same for each layer of a stack."""

import cProfile
import pstats

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.ir import nodes as ir
from tests.gradients.derivation import assert_as_autograd, backward, elements, recorded, returning

JOINS = {
    "cat": lambda x: torch.cat([x, x * 2], 1),
    "stack": lambda x: torch.stack([x, -x], 1),
    "roll": lambda x: x.roll(3, 1),
}


@pytest.mark.parametrize("name", JOINS)
def test_a_join_of_rows_that_do_not_fill_the_last_block(name, monkeypatch):
    def function(x, w):
        return JOINS[name](x * w).sin()

    monkeypatch.setenv("PYPTO_BACKEND", "cpu" if name == "cat" else "interpreter")
    torch.manual_seed(0)
    assert_as_autograd(function, *(tensors := (torch.randn(1025, 128), torch.randn(128))))
    assert any(isinstance(node, ir.Loop) for node in backward(recorded(returning(function, 2), *tensors)).body)


def test_a_join_in_a_loop_that_is_merged(monkeypatch):
    @pypto.differentiable
    @pypto.jit
    def kernel(x: Tensor([DYNAMIC, STATIC]), w: Tensor, out: Tensor([DYNAMIC, STATIC])):
        for i in pypto.loop(0, x.shape[0], 4):
            out[i:, :] = (x[i : i + 4] @ w).roll(1, 1).sin()

    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    torch.manual_seed(0)
    x, w = leaves = [torch.randn(rows, 3, requires_grad=True) for rows in (13, 3)]
    kernel(x, w, out := torch.empty(13, 3))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in (out, (x @ w).roll(1, 1).sin())))


def whole(x: Tensor, w: Tensor, out: Tensor):
    for layer in range(w.shape[0]):
        x = (x @ w[layer]).softmax(-1)
    out[:] = x


def in_loops(x: Tensor, w: Tensor, out: Tensor):
    for layer in range(w.shape[0]):
        for i in pypto.loop(0, 64, 32):
            out[i : i + 32] = (out[i : i + 32] @ w[layer] + x[i : i + 32]).softmax(-1)


def in_one_local(x: Tensor, w: Tensor, out: Tensor):
    states = pypto.zeros(w.shape[0] + 1, 64, 8)
    states[0] = x
    for layer in range(w.shape[0]):
        states[layer + 1] = (states.view(-1, 8)[layer * 64 : layer * 64 + 64] @ w[layer]).tanh()
    out[:] = states[-1]


@pytest.mark.parametrize("function", [whole, in_loops, in_one_local])
def test_each_layer_costs_the_same(function):
    def costs(layers):
        program = recorded(pypto.jit(function), torch.empty(64, 8), torch.empty(layers, 8, 8), torch.empty(64, 8))
        with cProfile.Profile() as profile:
            derived = backward(program)
        counts = pstats.Stats(profile).total_calls, len(list(ir.walk(derived.body))), elements(derived)
        return [count / layers for count in counts]

    assert all(many < 1.1 * few for few, many in zip(costs(6), costs(24), strict=True))
