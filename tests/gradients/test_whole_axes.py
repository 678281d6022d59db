"""Derivatives of kernels that compute on whole dynamic axes: one program serves every size."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto import Tensor
from pypto.ir import nodes as ir
from pypto.ir.expr import as_expr
from tests.fuzz import whole_gradients
from tests.fuzz.gradients import shrunk
from tests.gradients.derivation import backward, recorded
from tests.language.test_whole_axes import FUNCTIONS, WIDTH, Batch, attention, variants

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def language_model(x, w):
    ids = x.detach().argmax(-1)
    h = F.layer_norm(F.embedding(ids, w) + x, [WIDTH], w[0], w[1])
    h = h + attention(h, w, is_causal=True)
    return F.cross_entropy(F.linear(h, w)[:, :-1].reshape(-1, WIDTH), ids[:, 1:].flatten(), reduction="none")


def carried(x, w, loop):
    for i in loop(3):
        x = (x @ w + w[i]).tanh()
    return x


def recurrent(x, w, loop):
    state, out = x[:, 0] * 0, x * 0
    for t in loop(x.shape[1]):
        state = (state @ w + x[:, t]).tanh()
        out[:, t] = state
    return out


def with_history(x, w, loop):
    out = x * 1
    for t in loop(1, x.shape[1]):
        out[:, t] = (out + x).sin().sum(1) * w[0]
    return out


def branching(x, w, loop):
    y = x * w[0]
    for i in loop(4):
        if y[0, 0, i] > 0:
            y = y.sin() * x
        elif i == 2:
            break
        y = y + y.mean(1, keepdim=True).cos()
    return y


def outcome(model, size, order):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(*each, WIDTH, generator=generator, dtype=torch.float64) / 2 for each in (size, [WIDTH]))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        found = [model(x.requires_grad_(), w.requires_grad_())]
        for _ in range(order):
            found += torch.autograd.grad(
                found[-1].sin().sum() + x.sum(), (w, x), create_graph=True, materialize_grads=True
            )
        return found + [torch.func.jvp(model, (x, w), (x.cos(), w.cos()))[1] for _ in range(order - 1)]


def assert_one_program(function, order, *loops):
    @pypto.differentiable
    @pypto.jit
    def kernel(x: Batch, w: Tensor) -> Tensor:
        return function(x, w, *[pypto.loop for _ in loops])

    for size in (2, 5), (1, 3):
        torch.testing.assert_close(outcome(kernel, size, order), outcome(lambda *x: function(*x, *loops), size, order))
    assert variants(kernel) == 1


def test_a_language_model():
    assert_one_program(language_model, 1)


@pytest.mark.parametrize("name", ["merge a transpose", "step", "writes"])
def test_tangents_and_second_derivatives(name, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    assert_one_program(FUNCTIONS[name], 2)


@pytest.mark.parametrize("function", [carried, recurrent, with_history, branching])
def test_loops_that_carry_whole_axes(function, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    with shrunk() if function is with_history else contextlib.nullcontext():
        assert_one_program(function, 1, range)


def test_random_programs(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    assert [fault for seed in (34, 35) for fault in whole_gradients.check(seed)] == []


def test_attention_keeps_no_score_matrix():
    @pypto.jit
    def kernel(x: Batch, w: Tensor) -> Tensor:
        return attention(x, w, is_causal=True)

    first = backward(recorded(kernel, torch.empty(2, 5, WIDTH), torch.empty(WIDTH, WIDTH)))
    length = first.parameters[0].shape[1]
    for program in first, backward(first):
        shapes = [node.shape for node in ir.walk(program.body) if isinstance(node, ir.Tile)]
        shapes += [node.buffer.shape for node in ir.walk(program.body) if isinstance(node, ir.Allocate)]
        assert max(sum(length.vars <= as_expr(size).vars for size in shape) for shape in shapes) == 1


@pytest.mark.triton
def test_the_blocks_of_a_norm_share_one_loop_over_batch_and_length(backend):
    @pypto.differentiable
    @pypto.jit
    def norm(x: Batch, gain: Tensor) -> Tensor:
        return F.layer_norm(x, [600], gain)

    torch.manual_seed(0)
    for size in (1, 30), (5, 14), (2, 0):
        leaves = [torch.randn(*each, 600, dtype=torch.float64, requires_grad=True) for each in (size, ())]
        found, expected = (
            torch.autograd.grad(y.sin().sum(), leaves)
            for y in (norm(*leaves), F.layer_norm(leaves[0], [600], leaves[1]))
        )
        torch.testing.assert_close(found, expected)
    (loop,) = (node for node in backward(recorded(norm, *leaves)).body if isinstance(node, ir.Loop))
    assert loop.trips.is_const
