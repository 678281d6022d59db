import linecache
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import pypto
from pypto import Tensor
from pypto.error import FeError, GradientError, PyptoWarning
from tests.torch_integration.kernels import added, scale, triple
from tests.torch_integration.test_tensors import by_builder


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


@pytest.fixture
def quiet():
    with warnings.catch_warnings(action="error", category=PyptoWarning):
        yield


def make_copy():
    @pypto.frontend.jit
    def copy(x: Tensor, out: Tensor):
        out[:] = x

    copy(torch.ones(4), torch.ones(4))
    return copy


def leaf():
    return torch.ones(4, requires_grad=True)


def overwritten(h):
    triple(torch.ones(4), h)
    return h


def in_part(h):
    triple(torch.ones(2), h[2:])
    return h


def seen_through_an_earlier_view(h):
    view = h[:2]
    overwritten(h)
    return view


def as_a_chunk(h):
    triple(torch.ones(2), h.chunk(2)[0])
    return h


WRITERS = {
    "whole": lambda: overwritten,
    "in part": lambda: in_part,
    "earlier view": lambda: seen_through_an_earlier_view,
    "chunk": lambda: as_a_chunk,
    "builder": lambda: lambda h: by_builder(torch.ones(4), h) or h,
    "graph": lambda: make_fx(overwritten)(torch.ones(4)),
    "vmap": lambda: lambda h: torch.vmap(overwritten)(h[None]),
    "compiled": lambda: torch.compile(overwritten, fullgraph=True, backend="aot_eager"),
    "compiled, inside": lambda: torch.compile(lambda h: in_part(h + 1), fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_gradient_passes_an_overwritten_tensor(quiet, fresh_compiler, writer):
    write = WRITERS[writer]()
    overwritten(torch.ones(4))
    for _ in range(2):
        loss = write(leaf() + 1).sum()
        with pytest.raises(GradientError, match=r"(?s)`triple` overwrote.*pypto\.differentiable"):
            loss.backward()


def test_what_was_computed_before_the_write_keeps_its_gradient(quiet):
    x = leaf()
    loss = ((h := x * 2) + 1).sum()
    overwritten(h)
    loss.backward()
    assert x.grad.tolist() == [2] * 4


def test_a_leaf_may_be_written_and_no_grad_is_obeyed(quiet):
    x = overwritten(leaf())
    h = x * x
    with torch.no_grad():
        triple(h, h)
    h.sum().backward()
    assert (h.tolist(), x.grad.tolist()) == ([27] * 4, [6] * 4)


def test_a_function_may_work_in_place(quiet):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            triple(h, h)
            ctx.mark_dirty(h)
            return h

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    Triple.apply((x := leaf()) + 1).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_a_lost_gradient_warns_once_for_each_kernel_at_the_call(monkeypatch):
    for copy in (make_copy(), make_copy()):
        with pytest.warns(PyptoWarning, match=r"`copy` reads `x`.*detach.*pypto\.differentiable") as told:
            for size in (4, 4, 2):
                copy(torch.ones(size, requires_grad=True), torch.ones(size))
        (warning,) = told
        assert linecache.getline(warning.filename, warning.lineno).strip().startswith("copy(torch.ones(size,")
    monkeypatch.setattr(copy, "_check_and_launch", None)
    copy(torch.ones(2, requires_grad=True), torch.ones(2))  # and is warm from then on


def with_tangent(model):
    with forward_ad.dual_level():
        return model(forward_ad.make_dual(torch.ones(4), torch.ones(4)))


DIFFERENTIATORS = {
    "grad": lambda model: torch.func.grad(lambda x: model(x).sum())(torch.ones(4)),
    "jvp": lambda model: torch.func.jvp(model, (torch.ones(4),), (torch.ones(4),)),
    "jacrev": lambda model: torch.func.jacrev(model)(torch.ones(4)),
    "forward AD": with_tangent,
}
READERS = DIFFERENTIATORS | {
    "vmap": lambda model: torch.vmap(model)(leaf()[None]),
    "functionalize": lambda model: torch.func.functionalize(model)(leaf()),
    "graph": lambda model: make_fx(model)(torch.ones(4))(leaf()),
    "compiled": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager")(leaf()),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_lost_gradient_warns_under_torch_too(fresh_compiler, reader):
    copy = make_copy()

    def model(x):
        copy(x, out := torch.empty_like(x))
        return out + x

    with pytest.warns(PyptoWarning, match="none will flow") as told:
        READERS[reader](model)
    assert [each.filename for each in told if each.category is PyptoWarning] == [__file__]


@pytest.mark.parametrize("differentiator", DIFFERENTIATORS)
def test_a_tensor_whose_derivative_is_being_taken_is_not_overwritten(differentiator):
    with pytest.raises(FeError, match="would overwrite `out`"):
        DIFFERENTIATORS[differentiator](lambda x: overwritten(x * 2))


def test_a_kernel_that_no_derivative_reaches_runs_under_grad(quiet):
    assert DIFFERENTIATORS["grad"](lambda x: x * added(x.detach(), torch.ones(4))).tolist() == [2] * 4
