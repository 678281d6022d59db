"""Hidden arguments and trees while torch captures or transforms a call."""

import copy
import dataclasses
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pypto
from pypto import Tensor

X = torch.arange(8.0).reshape(2, 4) / 4 - 1
SHIFT = torch.arange(4.0)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    torch.manual_seed(0)


@dataclasses.dataclass
class Output:
    y: torch.Tensor
    parts: dict


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.is_plain = False

    @pypto.differentiable
    @pypto.jit
    def kernel(self, xs: list[Tensor], scale: float) -> Output:
        y = self.inner(xs[0] * scale + SHIFT) + xs[1]
        return Output(y, {"twice": [y * 2, None]})

    def forward(self, x, scale=2.0):
        output = Model.kernel.__wrapped__(self, [x, -x], scale) if self.is_plain else self.kernel([x, -x], scale)
        return output.y * output.parts["twice"][0] + self.inner[0].bias


def pair():
    twin = copy.deepcopy(model := Model())
    twin.is_plain = True
    return model, twin


@pytest.mark.parametrize("backend_name", ["eager", "aot_eager"])
def test_compile_follows_weights_state_and_modes(backend_name):
    model, twin = pair()
    compiled = torch.compile(model, fullgraph=True, backend=backend_name)
    changes = [
        lambda _: None,
        lambda each: each.inner[0].weight.data.mul_(2),
        lambda each: setattr(each.inner[0], "weight", nn.Parameter(torch.eye(4))),
        lambda each: each.eval(),
    ]
    for change in changes:
        change(model), change(twin)
        found, wanted = compiled(X), twin(X)
        assert_close(found, wanted)
        assert_close(model.state_dict(), twin.state_dict())
        slopes = (torch.autograd.grad(y.sum(), [*each.parameters()]) for y, each in ((found, model), (wanted, twin)))
        assert_close(*slopes, atol=1e-4, rtol=1e-4)


def test_compile_takes_a_function_that_reads_a_closure():
    model = nn.Linear(4, 3)

    @pypto.jit
    def kernel(x: Tensor) -> Tensor:
        return model(x + SHIFT)

    whole = pypto.jit(model)
    compiled = torch.compile(lambda x: kernel(x) + whole(x), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for _ in range(2):
            assert_close(compiled(X), model(X + SHIFT) + model(X))
            model = nn.Linear(4, 3)
            whole.instance.load_state_dict(model.state_dict())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_owns_the_weights(strict):
    model, twin = (each.eval() for each in pair())
    torch.export.save(torch.export.export(model, (X,), strict=strict), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(loaded(X), twin(X))
    for each in (loaded, twin):
        each.get_parameter("inner.0.weight").data.mul_(2)
    assert_close(loaded(X), twin(X))


def test_transforms_see_the_weights():
    model, twin = (each.eval() for each in pair())
    stacked = {name: torch.stack([x, x * 2]).detach() for name, x in model.named_parameters()}

    def slopes(each):
        return torch.vmap(torch.func.grad(lambda weights: torch.func.functional_call(each, weights, X).sum()))(stacked)

    assert_close(slopes(model), slopes(twin))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_sees_the_weights():
    model, twin = (each.eval() for each in pair())
    traced = torch.jit.trace(model, X)
    for each in (model, twin):
        each.inner[0].weight.data.mul_(2)
    assert_close(traced(X * 3), twin(X * 3))


def test_a_graph_cannot_leave_a_tensor_in_an_object():
    model = nn.Linear(4, 3)
    model.register_forward_hook(lambda module, _, result: setattr(module, "last", result))
    kernel = pypto.jit(model)
    with pytest.raises(Exception, match=r"leaves a tensor in .*last"):
        torch.compile(lambda x: kernel(x), fullgraph=True, backend="eager")(X)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    @pypto.differentiable
    @pypto.jit
    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_forward_that_is_a_kernel(is_nested):
    layer = Scale()
    model = nn.Sequential(layer, Scale()) if is_nested else layer
    for captured in (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (X,)).module(),
    ):
        assert_close(captured(X), model(X))
        assert_close(*(torch.autograd.grad(each(X).sum(), [*each.parameters()]) for each in (captured, model)))
