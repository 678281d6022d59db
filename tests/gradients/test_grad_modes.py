"""Where a gradient stops inside a kernel, and where something other than the derivation supplies it."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pypto
from pypto.error import FeError, GradientError


def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Custom.apply


class Product(torch.autograd.Function):
    @staticmethod
    def forward(x, y, scale):
        return x * y * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.y, ctx.scale = inputs[1:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.y * ctx.scale, gradient / 4, None


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 0

    @staticmethod
    def vjp(ctx, gradient):
        return gradient * 2


def clipped(gradient, x):
    gradient = gradient.clone()
    gradient[x.abs() > 1] = 0
    return gradient


smoothed = function(torch.sign, lambda g, x: g * x.cos())
rounded, signed = function(torch.round, lambda g, _: g), function(torch.sign, clipped)
reversed_ = function(lambda x: x, lambda g, _: -g)


def updated(update):
    def model(x):
        y = x * 2
        with torch.no_grad():
            update(y, x)
        return y * y

    return model


def stepped(x):
    y = x * 2
    with torch.no_grad():
        y -= x * 0.25
        y[1] = 5.0
    return y * y


def copied(x):
    y = torch.zeros_like(x)
    with torch.no_grad():
        y.copy_(x)
    return y * x


def from_infinity(x):
    y = x + torch.where(x > 1, math.inf, 0.0)
    y.detach().clamp_(-1, 3)
    return y * y


def scalars(x):
    kept = x[1]
    with torch.no_grad():
        stopped = kept * 2 + x[2]
    return x * kept * stopped


MODELS = {
    "item": lambda x: x / x.max().item() * float(x.sum()),
    "elements": lambda x: x * x[1] * x[2].item() * float(x[3]) * math.exp(x[0]),
    "new_tensor": lambda x: x * x.new_tensor([x[0], x[1], x[2], 1.0]),
    "scalars under no_grad": scalars,
    "updates under no_grad": stepped,
    "through a view": updated(lambda y, _: y.view(2, 2).mul_(3)),
    "added by index": updated(lambda y, x: y.index_add_(0, torch.zeros_like(x).long(), x)),
    "into a tensor without history": copied,
    "through detach": from_infinity,
    "functions": lambda x: (rounded(x) + signed(x * 2) * 3 + reversed_(x) * 7) * x,
    "a smooth surrogate": lambda x: smoothed(x * x),
    "a mask of two axes": lambda x: signed(x.view(2, 2)),
    "vjp for backward": lambda x: Doubling.apply(x),
    "a function of two": lambda x: Product.apply(x, x * 2, 3.0) * x,
    "checkpoints": lambda x: checkpoint(
        torch.sin, checkpoint(torch.mul, x, x, use_reentrant=True), use_reentrant=False
    ),
}


def derived(model):
    @pypto.differentiable
    @pypto.jit
    def kernel(x: pypto.Tensor) -> pypto.Tensor:
        return model(x)

    return kernel


def outcome(model):
    x = torch.tensor([-1.25, 0.375, 0.75, 2.25], requires_grad=True)
    (y := model(x)).sum().backward()
    return y, x.grad


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_torchs(name):
    torch.testing.assert_close(outcome(derived(MODELS[name])), outcome(MODELS[name]))


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class ExpOnce(Exp):
    backward = staticmethod(torch.autograd.function.once_differentiable(Exp.backward))


def nth_derivative(model, order):
    y = model(x := torch.tensor([-1.25, 0.375, 0.75, 2.25], dtype=torch.float64, requires_grad=True))
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return y


@pytest.mark.parametrize("name", ["updates under no_grad", "functions", "a smooth surrogate"])
def test_the_second_derivative_is_torchs(name):
    torch.testing.assert_close(nth_derivative(derived(MODELS[name]), 2), nth_derivative(MODELS[name], 2))


@pytest.mark.parametrize(("custom", "highest"), [(Exp, 2), (ExpOnce, 1)])
def test_the_derivatives_of_a_function_are_right_until_they_are_refused(custom, highest):
    kernel = derived(lambda x: custom.apply(x))
    torch.testing.assert_close(nth_derivative(kernel, highest), nth_derivative(torch.exp, highest))
    with pytest.raises(GradientError, match=r"(?s)cannot be differentiated this often.*test_grad_modes\.py"):
        nth_derivative(kernel, highest + 1)


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_no_grad_stops_no_tangent_as_in_torch():
    def model(x):
        with torch.no_grad():
            y = x.view(2, 2).sin().flatten() * x[(x * x).argsort()] + x.detach()
        ids = (x > 0.5).long()
        rows = torch.nn.functional.embedding(ids, x.view(2, 2), padding_idx=0, scale_grad_by_freq=True)
        return y * x + rows.square().sum(1) + from_infinity(x) + scalars(x)

    def outcomes(model):
        def tangent(x):
            return torch.func.jvp(model, (x,), (x.cos(),))[1]

        def gradient(function):
            return torch.func.grad(lambda x: function(x).sin().sum())

        x = torch.tensor([-1.25, 0.375, 0.75, 2.25], dtype=torch.float64)
        return tangent(x), gradient(tangent)(x), torch.func.jvp(gradient(model), (x,), (x,))

    torch.testing.assert_close(outcomes(derived(model)), outcomes(model))
    for update in (stepped, MODELS["through a view"]):
        with pytest.raises(GradientError, match=r"(?s)updates in place under `no_grad`.*test_grad_modes\.py"):
            outcomes(derived(update))


def test_arguments_that_are_updated_under_no_grad_keep_the_history_that_they_had():
    @pypto.differentiable
    @pypto.jit
    def step(x: pypto.Tensor, mean: pypto.Tensor) -> pypto.Tensor:
        with torch.no_grad():
            mean[:] = mean * 0.5 + x
            x[:] = x.round()
        return x * mean

    x, mean = torch.tensor([0.75, 2.25], requires_grad=True), torch.zeros(2)
    for _ in range(2):
        step(x * 1, mean).sum().backward()
    assert not mean.requires_grad
    assert x.grad.tolist() == (x * 2.5).tolist()


@pytest.mark.parametrize("backward", [lambda g, _: g.clamp(-1, 1), lambda g, _: g.flip(0), lambda g, x: g + x])
def test_a_backward_that_does_more_than_scale_is_refused(backward):
    with pytest.raises(GradientError, match=r"(?s)`Custom` has a `backward` that does more.*test_grad_modes\.py"):
        outcome(derived(function(torch.round, backward)))


def test_a_function_is_followed_into_a_module_and_refused_in_opaque_code():
    class Reversal(torch.nn.Module):
        def forward(self, x):
            return reversed_(x)

    class Reversed:
        def __new__(cls, x):
            return reversed_(x)

    torch.testing.assert_close(outcome(derived(Reversal())), outcome(reversed_))
    with pytest.raises(GradientError, match="code that is not rewritten has applied"):
        outcome(derived(lambda x: Reversed(x)))


@pytest.mark.parametrize("name", ["grad", "requires_grad"])
def test_an_assignment_that_would_be_lost_is_refused(name):
    def model(x):
        setattr(x, name, x * 2)
        return x

    with pytest.raises(FeError, match=f"`{name}` of a pypto.Tensor cannot be assigned"):
        outcome(derived(model))
