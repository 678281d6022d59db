"""The memory of a derived program is linear in the size of its arguments, and so is that of whole attention."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import pypto
from pypto import DT_DOUBLE, DYNAMIC, STATIC, Tensor
from pypto.backends.cpu import scheduling
from pypto.backends.interpreter import machine
from pypto.gradients import keeping
from pypto.ir import nodes as ir
from tests.fuzz.gradients import shrunk
from tests.gradients.derivation import assert_as_autograd, backward, elements, recorded, returning, scratch

Rows = Tensor([DYNAMIC, STATIC])


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """Compiling would take most of the time, so few tests ask for it."""
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


def assert_gradients_are_right(kernel, x, *tables):
    """The slope in one random direction, against finite differences."""
    torch.manual_seed(0)
    start, direction = torch.rand(2, 2, *x.shape, dtype=torch.float64)
    weights = torch.randn_like(start[0])

    def loss(distance):
        x, out = (each.clone() for each in start + distance * direction)
        kernel(x, *tables, out)
        return (out * weights).sum()

    (slope,) = torch.autograd.grad(loss(zero := torch.zeros((), dtype=torch.float64, requires_grad=True)), zero)
    torch.testing.assert_close(slope, (loss(1e-6) - loss(-1e-6)) / 2e-6, atol=1e-6, rtol=1e-6)


def recurrence(previous, is_local):
    @pypto.differentiable
    @pypto.jit
    def kernel(x: Tensor, out: Tensor):
        states = out * 1 if is_local else out
        for t in pypto.loop(1, x.shape[0]):
            states[t : t + 1] = (previous(states, t).reshape(1, 8) * x[t : t + 1] + 0.5).sin()
        if is_local:
            out[:] = states

    return kernel


SLICES = {
    "split": lambda h, t: h.view(-1, 2, 4)[t - 1],
    "flat": lambda h, t: h.flatten()[8 * t - 8 : 8 * t],
    "transposed": lambda h, t: h.T[:, t - 1],
    "computed": lambda h, t: (h.unsqueeze(1) * 2).tanh()[t - 1],
    "before the start": lambda h, t: pypto.view(h.cos(), [2, 8], [t - 3, 0], valid_shape=[2, 8]).sum(0),
}
WHOLE = {
    "prefix": lambda h, t: pypto.view(h, h.shape, [0, 0], valid_shape=[t, 8]).mean(0),
    "attention": lambda h, t: (h[t - 1 : t] @ h.T).softmax(-1) @ h,
    "rolled": lambda h, t: h.roll(1, 0)[t],
}


@pytest.mark.parametrize(("name", "is_local"), [(x, n % 2) for n, x in enumerate(SLICES | WHOLE)])
def test_a_recurrence_that_reads_its_history(name, is_local, monkeypatch):
    kernel, x = recurrence((SLICES | WHOLE)[name], is_local), torch.empty(4000, 8)
    program = backward(recorded(kernel, x, x.clone()))
    assert scratch(program) < 16 * x.nbytes
    assert name in WHOLE or elements(program) < 1000 * x.numel()
    monkeypatch.setattr(keeping, "SMALL_TAPE", 0)
    assert_gradients_are_right(kernel, x[:40])


def test_a_second_derivative_keeps_a_history_and_not_a_tape_of_it():
    x = torch.empty(4000, 8)
    second = backward(backward(recorded(recurrence(next(iter(WHOLE.values())), False), x, x.clone())))
    sizes = (node.buffer.bytes for node in ir.walk(second.body) if isinstance(node, ir.Allocate))
    assert max((size.const for size in sizes), default=0) < 16 * x.nbytes


@pytest.mark.triton
def test_a_history_of_scatters_and_of_stores_of_several_sizes(backend):
    @pypto.differentiable
    @pypto.jit
    def kernel(x: Rows, at: Tensor, out: Rows):
        for t in pypto.loop(x.shape[0]):
            for j in pypto.loop(at[t, 0]):
                out[t : t + 1, j : j + 3] = (out[0:16].sum(0, keepdim=True)[:, 0:3] * x[j : j + 1, 0:3]).sin()
            if at[t, 1] > 1:
                pypto.scatter_(out, 0, at[0:2], (x[0:2] * out[0:16].mean(0)).sin())

    with shrunk():
        assert_gradients_are_right(kernel, torch.empty(9, 4), torch.randint(0, 4, (9, 4)))


def test_what_a_loop_reads_again_and_again_is_kept_once():
    @pypto.jit
    def kernel(x: Tensor, out: Tensor):
        keys = x * 1
        for _ in range(2):
            for i in pypto.loop(0, 4096, 32):
                for j in pypto.loop(0, 4096, 32):
                    out[i : i + 32] = out[i : i + 32] + keys[j : j + 32].sum(0) * x[i : i + 32].sum(0)
            keys[:] = out

    x = torch.empty(4096, 8)
    assert scratch(backward(recorded(kernel, x, x.clone()))) < 32 * x.nbytes


def by_steps(x: Rows, starts: Tensor, out: Rows):
    for b in pypto.loop(starts.shape[0] - 1):
        for t in pypto.loop(starts[b] + 1, starts[b + 1]):
            out[t : t + 1] = (out[t - 1 : t] * x[t : t + 1]).sin()


def by_halves(x: Rows, starts: Tensor, out: Rows):
    state = pypto.zeros(1, 2, dtype=DT_DOUBLE)
    for b in pypto.loop(starts.shape[0] - 1):
        for half in pypto.loop(0, 4, 2):
            for t in pypto.loop(starts[b], starts[b + 1]):
                state[:] = (state * x[t : t + 1, half : half + 2] + 1).sin()
                out[t:, half:] = state


def in_chunks(x: Rows, starts: Tensor, out: Rows):
    for b in pypto.loop(starts.shape[0] - 1):
        for first in pypto.loop(starts[b] + 1, starts[b + 1], 3):
            for t in pypto.loop(first, (first + 3).min(starts[b + 1])):
                out[t : t + 1] = (out[t - 1 : t] * x[t : t + 1]).sin()


def until_the_end(x: Rows, starts: Tensor, out: Rows):
    for b in pypto.loop(starts.shape[0] - 1):
        for t in pypto.loop(starts[b] + 1, x.shape[0]):
            if t >= starts[b + 1]:
                break
            out[t : t + 1] = (out[t - 1 : t] * x[t : t + 1]).sin()


def under_a_test(x: Rows, starts: Tensor, out: Rows):
    for b in pypto.loop(starts.shape[0] - 1):
        for step in pypto.loop(1, 20):
            if (t := starts[b] + step) < starts[b + 1]:
                out[t : t + 1] = (out[t - 1 : t] * x[t : t + 1]).sin()


def by_sequences(x: Rows, starts: Tensor, out: Rows):
    for b in pypto.loop(starts.shape[0] - 1):
        own = {"offsets": [starts[b], 0], "valid_shape": [starts[b + 1] - starts[b], 4]}
        out[starts[b] :, :] = (pypto.view(out, [300, 4], **own) * pypto.view(x, [300, 4], **own)).cumsum(0)


@pytest.mark.parametrize("function", [by_steps, by_halves, in_chunks, until_the_end, under_a_test, by_sequences])
def test_packed_sequences_keep_what_each_needs(function, monkeypatch):
    kernel, sizes, step = pypto.differentiable(pypto.jit(function)), [], machine.Machine.step

    def noting(self, node):
        if isinstance(node, ir.Allocate):
            sizes.append(math.prod(self._extents(node.buffer.shape)))
        step(self, node)

    monkeypatch.setattr(machine.Machine, "step", noting)
    starts, x = torch.tensor([0, *[2, 0, 1] * 3, 20, 3]).cumsum(0).int(), torch.empty(32, 4)
    assert_gradients_are_right(kernel, x, starts)
    assert 0 < max(sizes) <= x.numel()


def scores(q, k):
    return q @ k.transpose(-1, -2) * 0.125


def distances(q):
    at = (torch if isinstance(q, torch.Tensor) else pypto).arange(q.shape[2])
    return at[:, None] - at[None, :]


def with_heads_merged(q, k, v, mask):
    batch, heads, length, _ = q.shape
    masked = scores(q.flatten(0, 1), k.flatten(0, 1)).view(batch, heads, length, length) + mask
    return masked.flatten(0, 1).softmax(-1) @ v.flatten(0, 1)


def with_a_loss_on_its_sums(q, k, v, mask):
    sums = (found := scores(q, k)).logsumexp(-1, keepdim=True)
    loss = sums.square().mean()
    return (found - sums).exp() @ v + loss


ATTENTIONS = {
    "masked": scaled_dot_product_attention,
    "grouped": lambda q, k, v, _: scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True),
    "one head": lambda q, k, v, _: scores(q[0, 0], k[0, 0]).softmax(-1) @ v[0, 0],
    "decaying": lambda q, k, v, _: scores(q, k) * (distances(q).abs() * -0.1).exp() @ v,
    "difference": lambda q, k, v, _: (scores(q, k).softmax(-1) - scores(k, q).softmax(-1) * 0.5) @ v,
    "sink": lambda q, k, v, _: torch.cat([scores(q, k), q[..., :1]], -1).softmax(-1)[..., :-1] @ v,
    "keys as rows": lambda q, k, v, _: v.transpose(-1, -2) @ scores(k, q).softmax(-2),
    "heads merged": with_heads_merged,
    "loss": with_a_loss_on_its_sums,
}


@pytest.mark.parametrize(("name", "width"), [*zip(ATTENTIONS, itertools.cycle([512, 64])), ("masked", 64)])
def test_whole_attention_never_holds_its_scores(name, width):
    length = 16411
    tensors = [*(torch.empty(2, 2, length, width) for _ in "qkv"), torch.empty(1).expand(length, length)]
    program = recorded(returning(ATTENTIONS[name], 4), *tensors)
    allowed = 4 * length * (2000 + 16 * width)  # one head's scores take `length` for each row
    assert scratch(program) < allowed and scratch(backward(program)) < allowed


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_in_blocks_has_autograds_gradients(name, monkeypatch):
    if name == "loss":
        monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    monkeypatch.setattr(scheduling, "BLOCK_BYTES", 32)
    monkeypatch.setattr(scheduling, "BLOCK_ROWS", 2)
    torch.manual_seed(0)
    with shrunk():
        assert_as_autograd(ATTENTIONS[name], *torch.randn(3, 2, 2, 13, 2), torch.randn(13, 13))
