"""How a call of a differentiable kernel joins autograd's graph."""

import copy
import inspect
import pickle

import pytest
import torch

import pypto
from pypto.error import FeError, GradientError


@pypto.differentiable
@pypto.jit
def product(a: pypto.Tensor, b: pypto.Tensor, out: pypto.Tensor, scale=1.0):
    out[:] = (a * b).sin() * scale


def call(a, b, scale=1.0):
    product(a, b, out := torch.empty_like(a), scale)
    return out


def reference(a, b, scale=1.0):
    return (a * b).sin() * scale


def leaves():
    torch.manual_seed(0)
    return torch.randn(4, 6, requires_grad=True), torch.randn(4, 6, requires_grad=True)


def assert_same_gradients(ours, theirs):
    ours(*(inputs := leaves()))  # so that the call is a warm one
    found, expected = (torch.autograd.grad(each(*inputs).square().sum(), inputs) for each in (ours, theirs))
    torch.testing.assert_close(found, expected)


def test_numbers_that_change(backend):
    for scale in (1.5, 2.5, 3.5):
        assert_same_gradients(lambda a, b, s=scale: call(a, b, s), lambda a, b, s=scale: reference(a, b, s))


def test_views_as_inputs_and_as_the_output(backend):
    def ours(a, b):
        out = a * 2
        product(a.T[:3, :3], b[0, :3].expand(3, 3), out[1:, ::2])
        return out

    def theirs(a, b):
        out = a * 2
        out[1:, ::2] = reference(a.T[:3, :3], b[0, :3])
        return out

    assert_same_gradients(ours, theirs)


def test_a_view_of_a_new_tensor_as_the_output(backend):
    def ours(a, b):
        out = torch.empty(8, 6)
        product(a, b, out[:4])
        product(b, b, out[4:])
        return out

    assert_same_gradients(ours, lambda a, b: torch.cat([reference(a, b), reference(b, b)]))


def in_place(a, b):
    x = a * 2
    product(x, b, x)
    product(x, x, x)
    return x


def not_in_place(a, b):
    return reference(*[reference(a * 2, b)] * 2)


def test_in_place(backend):
    assert_same_gradients(in_place, not_in_place)


def test_a_saved_input_that_changes_is_noticed():
    a, b = leaves()
    out = call(x := a * 1, b)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_backward_twice_and_checkpoints():
    out = call(*(inputs := leaves())).sum()
    torch.testing.assert_close(torch.autograd.grad(out, inputs, retain_graph=True), torch.autograd.grad(out, inputs))
    assert_same_gradients(lambda *x: torch.utils.checkpoint.checkpoint(call, *x, use_reentrant=False), reference)


def test_a_call_that_needs_no_gradient_is_plain():
    a, b = leaves()
    assert not call(a.detach(), b.detach()).requires_grad
    with torch.no_grad():
        assert not call(a, b).requires_grad
    assert call(a, b).requires_grad


def test_only_what_is_asked_for_is_computed():
    a, b = leaves()
    text = product.explain(a, b.detach(), torch.empty_like(a), show="ir")
    assert "grad_a" in text
    assert "grad_b" not in text


def test_explain_and_the_profile_name_the_forward_lines():
    a, b = leaves()
    line = f"test_joining.py:{inspect.getsourcelines(product.__wrapped__)[1] + 3}"
    assert line in product.explain(a, b, torch.empty_like(a)).partition("product_backward")[2]
    with pypto.profile() as profile:
        call(a, b).sum().backward()
    assert line in str(profile).partition("product_backward")[2]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled(compiler):
    assert_same_gradients(torch.compile(call, fullgraph=True, backend=compiler), reference)
    assert_same_gradients(torch.compile(in_place, fullgraph=True, backend=compiler), not_in_place)


def test_compiled_with_dynamic_shapes_and_a_result():
    @pypto.differentiable
    @pypto.jit
    def softmax(x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])) -> pypto.Tensor:
        out = pypto.Tensor(x.shape, x.dtype)
        for i in pypto.loop(0, x.shape[0], 4):
            out[i : i + 4] = x[i : i + 4].softmax(-1)
        return out

    compiled = torch.compile(lambda x: softmax(x * 2).square().sum(), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5, 9):
        x = torch.randn(rows, 4, requires_grad=True)
        expected = torch.autograd.grad((x * 2).softmax(-1).square().sum(), x)
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x), expected)


def test_torch_func():
    a, b = (x.detach() for x in leaves())
    found, expected = (torch.func.grad(lambda a, f=f: f(a, b).sum())(a) for f in (call, reference))
    torch.testing.assert_close(found, expected)


def test_it_copies_and_pickles():
    assert pickle.loads(pickle.dumps(product)) is copy.deepcopy(product) is product


def test_on_the_npu_device(npu):
    assert_same_gradients(lambda a, b: call(a.to("npu"), b.to("npu")).cpu(), reference)


def test_a_second_derivative_is_refused():
    a, b = leaves()
    (first,) = torch.autograd.grad(call(a, b).sum(), a, create_graph=True)
    torch.testing.assert_close(first, b * (a * b).cos())
    with pytest.raises(GradientError, match="cannot be differentiated again"):
        (first.sum() + a.sum()).backward()


def test_forward_mode_is_refused():
    a, b = (x.detach() for x in leaves())
    with pytest.raises(RuntimeError, match=r"(?i)forward.mode"):
        torch.func.jvp(call, (a, b), (a, b))


def test_refused_arguments():
    a, b = leaves()
    with pytest.raises(GradientError, match="`a` of `product` is written, and is a leaf"):
        product(a, b, a)
    x = a * 1
    with pytest.raises(GradientError, match="overlap, and one is written"):
        product(x[:3], b[:3], x[1:])
    with pytest.raises(FeError, match="Put it above"):
        pypto.differentiable(call)


def test_bit_tricks_are_refused_with_their_line():
    @pypto.differentiable
    @pypto.jit
    def doubled(x: pypto.Tensor) -> pypto.Tensor:
        return pypto.view(pypto.view(x * 1, pypto.DT_INT32) + (1 << 23), pypto.DT_FP32)

    with pytest.raises(GradientError, match=r"(?s)has no derivative.*1 << 23"):
        doubled(leaves()[0])
