import gc
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import pypto
from pypto import Tensor
from pypto.error import FeError, GradientError
from tests.torch_integration.kernels import added, scale, triple, tripled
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
def test_no_gradient_passes_an_overwritten_tensor(fresh_compiler, writer):
    write = WRITERS[writer]()
    overwritten(torch.ones(4))
    for _ in range(2):
        loss = write(leaf() + 1).sum()
        with pytest.raises(GradientError, match=r"(?s)`triple` overwrote.*pypto\.differentiable"):
            loss.backward()


def test_what_was_computed_before_the_write_keeps_its_gradient():
    x = leaf()
    loss = ((h := x * 2) + 1).sum()
    overwritten(h)
    loss.backward()
    assert x.grad.tolist() == [2] * 4


def test_a_leaf_may_be_written_and_no_grad_is_obeyed():
    x = overwritten(leaf())
    h = x * x
    with torch.no_grad():
        triple(h, h)
    h.sum().backward()
    assert (h.tolist(), x.grad.tolist()) == ([27] * 4, [6] * 4)


def test_a_function_may_work_in_place():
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


def by_a_builder(x):
    by_builder(x, out := torch.empty_like(x))
    return out


def into_a_slice(x):
    triple(x, (out := torch.zeros(8))[4:])
    return out[4:]


def compiled(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


READERS = {
    "written": lambda: tripled,
    "returned": lambda: lambda x: added(torch.ones(4), x),
    "into a slice": lambda: into_a_slice,
    "builder": lambda: by_a_builder,
    "vmap": lambda: lambda x: torch.vmap(tripled)(x[None]),
    "functionalize": lambda: torch.func.functionalize(tripled),
    "graph": lambda: make_fx(tripled)(torch.ones(4)),
    "compiled": lambda: compiled(tripled),
}


@pytest.mark.parametrize("reader", READERS)
def test_no_gradient_passes_what_a_plain_kernel_computed(fresh_compiler, reader):
    read = READERS[reader]()
    expected = read(torch.ones(4))
    for _ in range(2):
        out = read(x := leaf())
        assert torch.equal(out, expected)
        with pytest.raises(GradientError, match=r"(?s)computed from.*detach.*pypto\.differentiable.*\.py"):
            torch.autograd.grad((out + x).sum(), x)


def test_a_call_that_autograd_follows_stays_warm_and_adds_one_node_for_the_same_weights(monkeypatch):
    weight, out = leaf(), torch.empty(4)
    triple(weight, out)
    node = out.grad_fn
    monkeypatch.setattr(triple, "_check_and_launch", None)
    triple(weight, out)
    assert out.grad_fn is node
    triple(other := leaf(), out)
    with pytest.raises(GradientError):
        torch.autograd.grad((out + other).sum(), other)


def test_only_the_outputs_that_torch_would_track_are_refused():
    @pypto.jit
    def several(x: Tensor, y: Tensor) -> (Tensor, Tensor, Tensor, Tensor, Tensor):
        return x * y, y * 2.0, (x > 0).float(), x.detach() * 2.0, x.long()

    results = several(leaf(), torch.ones(4))
    assert [each.requires_grad for each in results] == [True, False, False, False, False]


def test_an_eight_bit_float_is_refused_too():
    @pypto.jit
    def narrowed(x: Tensor) -> Tensor:
        return pypto.cast(x, pypto.DT_FP8E4M3)

    with pytest.raises(GradientError, match="computed from `x`"):
        narrowed(leaf()).float().sum().backward()


def test_a_zero_gradient_passes(fresh_compiler):
    """`torch.compile` gives one to each output that the loss does not use."""
    loss, _ = compiled(lambda x: ((x * x).sum(), tripled(x)))(x := leaf())
    loss.backward()
    tripled(x).copy_(x).sum().backward()
    assert x.grad.tolist() == [3] * 4
    with pytest.raises(GradientError):  # which differentiates a backward pass at zero
        torch.autograd.functional.jvp(tripled, x, x)


def test_numpy_takes_what_only_a_plain_kernel_made_require_a_gradient(npu):
    out = tripled(weight := torch.nn.Parameter(torch.ones(4).npu()))
    assert out.cpu().numpy().tolist() == np.asarray(out.double().cpu()).tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="requires grad"):
        (out + weight).cpu().numpy()


def test_dynamo_still_traces_numpy(fresh_compiler):
    assert torch.compile(lambda x: tripled(x).numpy() + 1, backend="eager")(leaf()).tolist() == [4] * 4
    assert compiled(lambda x: x.numpy() + torch.Tensor.numpy(x))(torch.ones(1)).tolist() == [2]


def test_a_parameter_that_is_stepped_from_its_own_value_keeps_its_gradient():
    weight = torch.nn.Parameter(torch.ones(4))
    triple(weight * 2, weight)
    weight.square().sum().backward()
    assert weight.grad.tolist() == [12] * 4


def test_the_chunks_of_a_buffer_are_filled_one_by_one():
    first, second, third = torch.zeros(12).chunk(3)
    triple(leaf(), first)
    triple(second, third)
    assert (first + second + third).tolist() == [3] * 4


def test_a_parameter_that_is_computed_from_another_stays_a_leaf_and_refuses_until_it_is_written():
    triple(leaf(), weight := torch.nn.Parameter(torch.ones(4)))
    assert weight.is_leaf and weight.tolist() == [3] * 4
    with pytest.raises(GradientError, match="computed from `x`"):
        weight.sum().backward()
    torch.nn.init.ones_(weight).sum().backward()
    assert weight.grad.tolist() == [1] * 4


def test_an_inference_tensor_cannot_take_what_is_tracked():
    with torch.inference_mode():
        triple(leaf(), out := torch.empty(4))
    with pytest.raises(GradientError, match="`out` of `triple` is an inference tensor"):
        triple(leaf(), out)


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
def test_an_operator_without_a_rule_for_autograd_hides_no_kernel():
    library = torch.library.Library("no_rule", "FRAGMENT")
    library.define("tripled(Tensor x) -> Tensor")
    library.impl("tripled", tripled, "CPU")
    with pytest.raises(GradientError, match="computed from `x`"):
        (torch.ops.no_rule.tripled(x := leaf()) + x).sum().backward()
    library._destroy()


def with_tangent(model):
    with forward_ad.dual_level():
        return model(forward_ad.make_dual(torch.ones(4), torch.ones(4)))


DIFFERENTIATORS = {
    "grad": lambda model: torch.func.grad(lambda x: model(x).sum())(torch.ones(4)),
    "jvp": lambda model: torch.func.jvp(model, (torch.ones(4),), (torch.ones(4),)),
    "jacrev": lambda model: torch.func.jacrev(model)(torch.ones(4)),
    "forward AD": with_tangent,
}


@pytest.mark.parametrize("differentiator", DIFFERENTIATORS)
def test_no_transform_loses_a_gradient(differentiator):
    with pytest.raises(GradientError, match=r"(?s)pypto\.differentiable.*kernels\.py"):
        DIFFERENTIATORS[differentiator](lambda x: tripled(x) + x)


def test_a_kernel_may_compute_a_side_result_under_grad():
    gradient, side = torch.func.grad(lambda x: ((x * x).sum(), tripled(x)), has_aux=True)(torch.ones(4))
    assert (gradient.tolist(), side.tolist()) == ([2] * 4, [3] * 4)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_under_grad_an_output_from_outside_is_refused(is_replayed):
    out = torch.empty(4)

    def model(x):
        triple(x, out)
        return out + x

    with pytest.raises(GradientError, match="`out` of `triple` is written, and was made outside"):
        DIFFERENTIATORS["grad"](make_fx(model)(torch.ones(4)) if is_replayed else model)


@pytest.mark.parametrize("differentiator", DIFFERENTIATORS)
def test_a_tensor_whose_derivative_is_being_taken_is_not_overwritten(differentiator):
    with pytest.raises(FeError, match="would overwrite `out`"):
        DIFFERENTIATORS[differentiator](lambda x: overwritten(x * 2))


def test_a_kernel_that_no_derivative_reaches_runs_under_grad():
    assert DIFFERENTIATORS["grad"](lambda x: x * added(x.detach(), torch.ones(4))).tolist() == [2] * 4


def fails(kernel, *tensors):
    try:
        kernel(*tensors)
    except FeError:  # `pytest.raises` would keep the frames
        return
    pytest.fail("the call was not refused")


CALLS = {
    "plain": lambda kernel, x, out: kernel(x, out),
    "tracked": lambda kernel, x, out: kernel(x.requires_grad_(), out),
    "differentiable": lambda kernel, x, out: pypto.differentiable(kernel)(x.requires_grad_(), out),
    "failing": lambda kernel, x, out: fails(kernel, x, out.int()),
    "builder": lambda _, x, out: by_builder(x, out),
    "checked": lambda kernel, x, out: kernel.check(x, out),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_compiles_keeps_no_argument_alive(call):
    kernel, tensors = pypto.jit(triple.__wrapped__), [torch.ones(4), torch.ones(4)]
    references = [weakref.ref(each) for each in tensors]
    gc.disable()
    try:
        CALLS[call](kernel, *tensors)
        tensors.clear()
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_decorator_keeps_no_variable_of_the_function_around_it_alive():
    reference = weakref.ref(x := torch.ones(4))

    @pypto.jit
    def doubled(y: Tensor) -> Tensor:
        return y * 2.0

    doubled(x)
    del x
    assert reference() is None
