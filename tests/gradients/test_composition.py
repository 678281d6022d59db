"""Forward mode, batches and higher derivatives, against torch on the same function."""

import functools
import math

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.nn.functional import binary_cross_entropy

import pypto
from tests.gradients.derivation import returning
from tests.gradients.test_joining import examples, mapped, mixed, reference, returned, unmixed

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


def loss_of(model):
    return lambda a, b: model(a, b).square().sum()


def along(model):
    return lambda a, b: func.jvp(model, (a, b), (b.cos(), a.sin()))[1]


def with_duals(model, a, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(a, b.cos()), b))


def penalty(model, a, b, order=2):
    loss = loss_of(model)(a.requires_grad_(), b.requires_grad_())
    for _ in range(order):
        found = torch.autograd.grad(loss, (a, b), create_graph=True)
        loss = sum(each.sin().sum() for each in found)
    return found


def gradient_of_duals(model, a, b):
    with forward_ad.dual_level():
        loss = loss_of(model)(forward_ad.make_dual(a.requires_grad_(), b.cos()), b)
        return forward_ad.unpack_dual(torch.autograd.grad(loss, a)[0])


def gradient_of_tangent(model, a, b):
    return torch.autograd.grad(with_duals(model, a.requires_grad_(), b.requires_grad_()).tangent.sin().sum(), (a, b))


BY_FORWARD_MODE = {"vectorize": True, "outer_jacobian_strategy": "forward-mode"}
COMPOSITIONS = {
    "jvp": lambda f, *x: along(f)(*x),
    "duals": with_duals,
    "jacfwd": lambda f, *x: func.jacfwd(f, (0, 1))(*x),
    "jvp of vmap": lambda f, *x: along(mapped(f))(*x),
    "vmap of jvp": lambda f, *x: mapped(along(f))(*x),
    "batched tangents": lambda f, *x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    "jvp by two backward passes": lambda f, *x: functional.jvp(f, x, x),
    "penalty": penalty,
    "third": lambda f, *x: penalty(f, *x, 3),
    "hessian": lambda f, *x: func.hessian(loss_of(f))(*x),
    "jacrev of jacrev": lambda f, *x: func.jacrev(func.jacrev(loss_of(f)), 1)(*x),
    "jacrev of jacfwd": lambda f, *x: func.jacrev(func.jacfwd(loss_of(f)), 1)(*x),
    "jacfwd of jacfwd": lambda f, *x: func.jacfwd(func.jacfwd(loss_of(f)), 1)(*x),
    "jvp of jvp": lambda f, *x: along(along(f))(*x),
    "batched hessian": lambda f, *x: functional.hessian(loss_of(f), x, vectorize=True),
    "batched hessian, forward": lambda f, *x: functional.hessian(loss_of(f), x, **BY_FORWARD_MODE),
    "hvp": lambda f, *x: functional.hvp(loss_of(f), x, x),
    "gradient of duals": gradient_of_duals,
    "gradient of a tangent": gradient_of_tangent,
    "through a batched jacobian": lambda f, a, b: penalty(
        lambda *x: functional.jacobian(f, x, create_graph=True, vectorize=True)[0], a, b, 1
    ),
}


def small():
    return [x[:2, :2].double() for x in examples()]


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions(interpreted, name):
    models = (returned, reference) if name == "hessian" or " of jac" in name else (mixed, unmixed)  # which is slower
    torch.testing.assert_close(*(COMPOSITIONS[name](model, *small()) for model in models))


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize(interpreted):
    def twice(model, a, b):
        linear = func.linearize(func.grad(lambda a: model(model(a, b).exp(), model(b, b) * 2).square().sum()), a)[1]
        return linear(a), linear(b)

    torch.testing.assert_close(twice(returned, *small()), twice(reference, *small()))


def derivatives(model, x):
    """A tangent, and then three gradients, each of the one before. The first is given zeros that move."""
    weights = torch.arange(x.numel()).view(x.shape).cos().to(x.dtype)
    y, found = model(x := x.clone().requires_grad_()), []
    for _ in range(3):
        (y,) = torch.autograd.grad(
            (y - y.detach() if not found else y).square().sum() + y.flatten()[0], x, create_graph=True
        )
        found.append(y)
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x.detach(), weights))).tangent, *found


def by_multiplying(x):
    return torch.stack([functools.reduce(torch.mul, x.unbind(1)[:count]) for count in range(1, 5)], 1)


AWKWARD = {  # each with a function that torch differentiates without a NaN
    "products of zeros": (lambda x: x.cumprod(1) + x.prod(1, True), lambda x: (y := by_multiplying(x)) + y[:, 3:]),
    "masked NaNs": (
        lambda x: torch.where(x > 0, x.log() / x.sqrt(), x),
        lambda x: torch.where(x > 0, (y := x.where(x > 0, 1)).log() / y.sqrt(), x),
    ),
    "masked scores": (softmax := lambda x: x.masked_fill(x < 0, -math.inf).softmax(-1), softmax),
    "a slope of torch's own": (
        entropy := lambda x: binary_cross_entropy(x.sigmoid(), x.cos() ** 2, reduction="none"),
        entropy,
    ),
    "overflow": (
        lambda x: torch.nn.functional.softplus(x * 800 + 100) * x / 800,
        lambda x: (x * 800 + 100).relu() * x / 800,
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_zeros_and_masks(interpreted, name):
    x = torch.tensor([[0.0, 2, 0, 0.5], [1.5, -1, 0, -2], [1, 2, 0.5, 3]], dtype=torch.float64)
    ours, theirs = AWKWARD[name]
    torch.testing.assert_close(derivatives(pypto.differentiable(returning(ours, 1)), x), derivatives(theirs, x))


@pytest.mark.triton
def test_a_gradient_penalty_and_a_tangent_in_bf16(backend):
    def model(a, b):
        return (a @ b.T).softmax(-1).gather(1, (a[:, :3] > 0).long())

    def outcome(model, dtype):
        a, b = (x.bfloat16().to(dtype) for x in examples())
        return [x.float() for x in (along(model)(a, b), *penalty(model, a, b))]

    found, expected = outcome(pypto.differentiable(returning(model, 2)), torch.bfloat16), outcome(model, torch.float64)
    torch.testing.assert_close(found, expected, atol=3e-2, rtol=3e-2)


def test_forward_mode_that_a_graph_enters(interpreted):
    """Such a graph does not tell Python's `forward_ad`."""
    found = torch.compile(along(mixed), fullgraph=True, backend="aot_eager")(*small())
    torch.testing.assert_close(found, along(unmixed)(*small()))
    found = torch.compile(lambda *x: with_duals(mixed, *x)[1], fullgraph=True, backend="eager")(*small())
    torch.testing.assert_close(found, with_duals(unmixed, *small())[1])


def test_two_outputs_in_one_new_tensor_get_their_tangents(interpreted):
    @pypto.differentiable
    @pypto.jit
    def both(a: pypto.Tensor, b: pypto.Tensor, product: pypto.Tensor, total: pypto.Tensor):
        product[:], total[:] = a * b, a + b

    def model(a, b):
        out = a.new_empty(2, 2, 2)
        both(a, b, out[0], out[1])
        return out

    torch.testing.assert_close(along(model)(*small()), along(lambda a, b: torch.stack([a * b, a + b]))(*small()))


def test_a_jacobian_takes_one_launch():
    for jacobian in (func.jacrev, func.jacfwd):
        with pypto.profile() as profile:
            found = jacobian(returned)(*examples())
        torch.testing.assert_close(found, jacobian(reference)(*examples()))
        assert len(profile.launches) == 2
