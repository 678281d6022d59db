import pytest
import torch

import pypto
from pypto import Tensor
from tests.torch_integration.kernels import scale


@pytest.mark.parametrize("calls", [1, 3])
def test_only_what_is_written_gets_a_new_version(calls):
    x, whole = torch.ones(2, 4), torch.ones(4, 4)
    scale.forget()
    for _ in range(calls):
        scale(x, whole[2:])
    assert (x._version, whole._version) == (0, calls)


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    weight, saved = torch.ones(2, 4, requires_grad=True), torch.ones(2, 4)
    loss = (weight * saved).sum()
    scale(torch.ones(2, 4), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_have_no_version_and_are_written_all_the_same():
    with torch.inference_mode():
        x = torch.ones(1, 4)
        scale(x, x), scale(x, x)
    assert x.tolist() == [[4.0] * 4]


@pypto.frontend.jit
def normalise(x: Tensor, out: Tensor):
    out[:] = x / pypto.sum(x * x, -1, keepdim=True)


@pypto.frontend.jit
def normalise_backward(x: Tensor, grad: Tensor, out: Tensor):
    total = pypto.sum(x * x, -1, keepdim=True)
    out[:] = (grad - x * 2 * pypto.sum(grad * x, -1, keepdim=True) / total) / total


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        normalise(x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        normalise_backward(x, grad.contiguous(), out := torch.empty_like(x))
        return out


def test_a_backward_kernel_passes_gradcheck(backend):
    x = torch.linspace(-1, 2, 15, dtype=torch.float64).view(3, 5).requires_grad_()
    assert torch.autograd.gradcheck(Normalise.apply, x)


def test_both_kernels_of_a_function_compile(fresh_compiler):
    x = torch.linspace(-1, 2, 15).view(3, 5).requires_grad_()
    loss = torch.compile(lambda x: Normalise.apply(x).sin().sum(), fullgraph=True, backend="aot_eager")(x)
    expected = (x / (x * x).sum(-1, keepdim=True)).sin().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))
