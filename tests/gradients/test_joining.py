"""How a call of a differentiable kernel joins autograd's graph."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import pypto
from pypto.error import FeError, GradientError
from pypto.torch_bridge import sites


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


@pytest.mark.triton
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


def test_an_argument_that_the_loss_does_not_depend_on_gets_none():
    @pypto.differentiable
    @pypto.jit
    def heads(a: pypto.Tensor, b: pypto.Tensor) -> (pypto.Tensor, pypto.Tensor):
        return a * b.detach(), a * b

    a, b = leaves()
    heads(a, b)[0].sum().backward()
    assert torch.equal(a.grad, b)
    assert b.grad is None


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


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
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


@pypto.differentiable
@pypto.jit
def returned(a: pypto.Tensor, b: pypto.Tensor) -> pypto.Tensor:
    return (a * b).sin()


def mixed(a, b):
    """A result, an update in place, and a write to a view."""
    x, out = returned(a, b), torch.cat([a, b])
    product(x, b, x)
    product(x, a, out[len(a) :])
    return out


def unmixed(a, b):
    return torch.cat([a, reference(reference(reference(a, b), b), a)])


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def examples():
    return tuple(x.detach() for x in leaves())


def exported(model):
    return torch.export.export(Model(model), examples())


def reloaded(package, program):
    """As another process finds it."""
    package.save(program, file := io.BytesIO())
    for name in sites._names.values():
        sites._sites.pop(name.number, None)
    sites._names.clear()
    return package.load(io.BytesIO(file.getvalue()))


def mapped(model):
    return lambda a, b: torch.vmap(model, (0, None))(torch.stack([a, -2 * a]), b)


TRACERS = {
    "make_fx": lambda model: make_fx(model)(*leaves()),
    "jit.trace": lambda model: torch.jit.trace(model, leaves()),
    "jit.trace, loaded": lambda model: reloaded(torch.jit, torch.jit.trace(model, examples())),
    "export": lambda model: exported(model).module(),
    "export, loaded": lambda model: reloaded(torch.export, exported(model)).module(),
    "export, decomposed": lambda model: exported(model).run_decompositions().module(),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_keeps_the_gradient(tracer):
    assert_same_gradients(TRACERS[tracer](mixed), unmixed)
    assert_same_gradients(mixed, unmixed)


def test_vmap_keeps_the_gradient():
    assert_same_gradients(mapped(mixed), mapped(unmixed))
    assert_same_gradients(mapped(mapped(mixed)), mapped(mapped(unmixed)))
    assert_same_gradients(mixed, unmixed)


def gradient_of(model):
    return torch.func.grad(lambda a, b: model(a, b).square().sum(), (0, 1))


TRANSFORMS = {
    "grad": gradient_of,
    "vmap of grad": lambda model: mapped(gradient_of(model)),
    "grad of vmap": lambda model: gradient_of(mapped(model)),
    "jacrev": lambda model: torch.func.jacrev(model, (0, 1)),
    "batched gradients": lambda model: lambda *x: torch.autograd.functional.jacobian(model, x, vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(transform):
    torch.testing.assert_close(*(TRANSFORMS[transform](model)(*examples()) for model in (mixed, unmixed)))


def test_batched_gradients_with_a_run_time_number():
    for scale in (1.5, 2.5, 3.5):
        models = (lambda a, b, f=f, s=scale: f(a, b, s) for f in (call, reference))
        torch.testing.assert_close(*(TRANSFORMS["batched gradients"](model)(*examples()) for model in models))


def test_a_sparse_gradient():
    def rows(model, is_sparse):
        return lambda a, b: torch.nn.functional.embedding(torch.tensor([1, 1, 3]), model(a, b), sparse=is_sparse)

    assert_same_gradients(rows(returned, True), rows(reference, False))


CHANGES = {
    "freed or shrunk": lambda x: x.untyped_storage().resize_(0),
    r"is now torch.float32 \[0\]": lambda x: setattr(x, "data", torch.empty(0)),
    r"is now torch.float16 \[4, 6\]": lambda x: setattr(x, "data", x.data.half()),
}


@pytest.mark.parametrize("fault", CHANGES)
def test_a_saved_tensor_is_checked_like_an_argument(fault):
    a, b = leaves()
    loss = call(a, b).sum()
    CHANGES[fault](b)
    with pytest.raises(GradientError, match=f"the saved `b` .*{fault}"):
        loss.backward()


def test_a_saved_tensor_may_get_other_strides():
    a, b = leaves()
    loss = call(a, b).sum()
    b.data = b.data.T.contiguous().T
    torch.testing.assert_close(torch.autograd.grad(loss, a)[0], b * (a * b).cos())


def test_it_copies_and_pickles():
    assert pickle.loads(pickle.dumps(product)) is copy.deepcopy(product) is product


def test_on_the_npu_device(npu):
    assert_same_gradients(lambda a, b: call(a.to("npu"), b.to("npu")).cpu(), reference)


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
