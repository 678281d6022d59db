"""Loops, branches and stores, against finite differences."""

import pytest
import torch

import pypto
from pypto import DT_DOUBLE, DYNAMIC, STATIC
from tests.fuzz import gradients

Rows = pypto.Tensor([DYNAMIC, STATIC], DT_DOUBLE)


def recurrence(x: Rows, w: Rows, at: pypto.Tensor, out: Rows):
    state = pypto.zeros(1, 4, dtype=DT_DOUBLE)
    for t in pypto.loop(x.shape[0]):
        state[:] = (state * w[t : t + 1] + x[t : t + 1]).tanh()
        out[t : t + 1] = state


def nested(x: Rows, w: Rows, at: pypto.Tensor, out: Rows):
    state = x[0:1] * 1
    for i in pypto.loop(x.shape[0]):
        for j in pypto.loop(at[i]):
            state = (state * w[j : j + 1]).sin() + x[i : i + 1]
        out[i : i + 1] = out[i : i + 1] * state


def branches(x: Rows, w: Rows, at: pypto.Tensor, out: Rows):
    for i in pypto.loop(x.shape[0]):
        row = x[i : i + 1]
        if row[0, 0] > 0.5:
            row = row * w[0:1]
        elif at[i] == 0:
            continue
        out[at[i] : at[i] + 1] = row.exp()


def early_exits(x: Rows, w: Rows, at: pypto.Tensor, out: Rows):
    guess = x[0:1] + 1
    for i in pypto.loop(50):
        better = (guess + (w[0:1] + 1) / guess) * 0.5
        if (better - guess).abs().amax(-1)[0] < 1e-2:
            break
        guess = better
        out[i : i + 1] = guess * x[1:2]
        if at[i] == 1:
            return
    out[0:1] = guess


def partial_tiles(x: Rows, w: Rows, at: pypto.Tensor, out: Rows):
    for i in pypto.loop(0, x.shape[0], 4):
        tile = pypto.view(x, [4, 4], [i, 0], valid_shape=[(x.shape[0] - 1 - i).min(4), 3])
        pypto.assemble(tile.softmax(0) * w[0:1], [i, 0], out)


def accumulates(x: Rows, w: Rows, at: pypto.Tensor, out: Rows):
    for i in pypto.loop(x.shape[0]):
        pypto.atomic_add(x[i : i + 1] * w[i : i + 1], [at[i], 0], out)


def overwrites_its_input(x: Rows, w: Rows, at: pypto.Tensor, out: Rows):
    for i in pypto.loop(1, x.shape[0]):
        x[i : i + 1] = x[i : i + 1] * x[i - 1 : i] + w[i : i + 1]
    out[0:2] = x[3:5].square()


def whole(x: pypto.Tensor, w: pypto.Tensor, at: pypto.Tensor, out: pypto.Tensor):
    out[:] = (x * w).softmax(0) * x.mean(-1, keepdim=True)


KERNELS = [
    recurrence,
    pytest.param(nested, marks=pytest.mark.too_slow_for_triton),
    branches,
    early_exits,
    partial_tiles,
    accumulates,
    pytest.param(overwrites_its_input, marks=pytest.mark.too_slow_for_triton),
    whole,
]


@pytest.mark.parametrize("is_passed_twice", [False, pytest.param(True, marks=pytest.mark.triton)])
@pytest.mark.parametrize("function", KERNELS)
def test_against_finite_differences(backend, function, is_passed_twice):
    kernel, at = pypto.differentiable(pypto.jit(function)), torch.tensor([2, 0, 3, 3, 0, 1, 2], dtype=torch.int32)

    def call(x, w, out):
        x, out = x.clone(), out.clone()
        kernel(x, x if is_passed_twice else w, at, out)
        return x, out

    torch.manual_seed(0)
    for rows in (7, 5):
        inputs = [torch.rand(rows, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]
        assert torch.autograd.gradcheck(call, inputs, fast_mode=True, atol=1e-7, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
@pytest.mark.parametrize("function", [recurrence, branches, overwrites_its_input])
def test_tangents_and_second_derivatives(function, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    kernel, at = pypto.differentiable(pypto.jit(function)), torch.tensor([2, 0, 3, 3, 1], dtype=torch.int32)

    def call(x, w, out):
        kernel(x := x.clone(), w, at, out := out.clone())
        return x, out

    torch.manual_seed(0)
    inputs = [torch.rand(5, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    options = {"fast_mode": True, "atol": 1e-7, "rtol": 1e-6, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_backward_ad=False, **options)
    assert torch.autograd.gradgradcheck(call, inputs, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_programs():
    assert sum(gradients.check(seed) for seed in range(24)) > 12


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:`torch.jit:DeprecationWarning")
def test_random_programs_of_second_order(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    assert all(gradients.check(seed, order=2) for seed in (39, 45, 49))


def windowed(scores, rows, columns):
    """Weights for the two keys that end at each query. A row far past the last key has none, and so is NaN."""
    gap = rows[:, None] - columns[None, :]
    where = pypto.where if isinstance(scores, pypto.Tensor) else torch.where
    return where((gap >= 0) & (gap < 2), scores, -torch.inf).softmax(-1)


@pytest.mark.parametrize("ending", ["clipped", "cropped", "projected"])
def test_rows_that_are_cut_off_add_no_nan_to_a_matmuls_gradient(ending):
    def finished(mixed, w):
        return (mixed * 2.0).tanh() @ w if ending == "projected" else mixed

    @pypto.differentiable
    @pypto.jit
    def attend(q: Rows, k: pypto.Tensor, v: pypto.Tensor, w: pypto.Tensor) -> Rows:
        out = pypto.Tensor(q.shape, DT_DOUBLE)
        for row in pypto.loop(0, q.shape[0], 8):
            query = q[row : row + 8]
            y = finished(windowed(query @ k.T, pypto.arange(row, row + 8), pypto.arange(11)) @ v, w)
            out[row:] = pypto.view(y, y.shape, [0, 0], valid_shape=query.valid_shape) if ending == "cropped" else y
        return out

    tensors = q, k, v, w = [torch.randn(rows, 4, dtype=torch.float64, requires_grad=True) for rows in (11, 11, 11, 4)]
    results = attend(*tensors), finished(windowed(q @ k.T, torch.arange(11), torch.arange(11)) @ v, w)
    ours, theirs = (torch.autograd.grad(y.square().sum(), tensors, materialize_grads=True) for y in results)
    torch.testing.assert_close(ours, theirs)


def test_the_gradient_of_a_result_that_starts_as_zeros_is_only_read():
    @pypto.differentiable
    @pypto.jit
    def first_rows(x: Rows) -> pypto.Tensor:
        out = pypto.zeros(x.shape[0], 4, dtype=DT_DOUBLE)
        for row in pypto.loop(0, x.shape[0] - 4, 2):
            out[row:] = x[row : row + 2].exp()
        return out

    x = torch.rand(8, 4, dtype=torch.float64, requires_grad=True)
    assert "write grad_x" in (text := first_rows.explain(x)) and "write grad_out" not in text
    assert torch.autograd.gradcheck(first_rows, x, fast_mode=True, check_forward_ad=True)
