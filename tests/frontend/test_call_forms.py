from __future__ import annotations

import pickle
from typing import Optional

import pytest
import torch

import pypto
from pypto import DT_FP32, DYNAMIC, Tensor
from pypto.error import FeError
from pypto.frontend.decorators import JitKernel

X = torch.arange(6.0).view(2, 3)


@pypto.jit
def affine(x: Tensor, scale: float = 1.0, bias: Optional[Tensor] = None, *, out: torch.Tensor):  # noqa: UP045
    out[:] = x * scale if bias is None else x * scale + bias


CALLS = {
    "defaults": (lambda out: affine(X, out=out), X),
    "None": (lambda out: affine(X, 2.0, None, out=out), 2 * X),
    "by position": (lambda out: affine(X, 2.0, X, out=out), 3 * X),
    "in any order": (lambda out: affine(out=out, bias=X + 1, scale=3.0, x=X), 4 * X + 1),
    "wrapped": (lambda out: affine(pypto.from_torch(X), 2.0, out=pypto.from_torch(out)), 2 * X),
}


def test_each_form_is_right_and_then_warm(monkeypatch):
    for _ in range(2):
        for call, expected in CALLS.values():
            call(out := torch.empty(2, 3))
            assert torch.equal(out, expected)
        monkeypatch.setattr(JitKernel, "_check_and_launch", None)


@pytest.mark.parametrize("name", CALLS)
def test_under_torch_compile(name):
    call, expected = CALLS[name]
    torch.compile(call, fullgraph=True, backend="aot_eager")(out := torch.empty(2, 3))
    assert torch.equal(out, expected)


def test_what_is_no_tensor_and_not_none_is_refused():
    with pytest.raises(FeError, match="`bias` must be a torch"):
        affine(X, bias=X.numpy(), out=X.clone())
    with pytest.raises(FeError, match="`scale` of `affine` is a constant"):
        affine(X, scale=X, out=X.clone())
    with pytest.raises(FeError, match="missing a required"):
        affine(X)


def test_a_check_with_a_target_reports_them():
    report = str(affine.check(X, out=X.clone(), target="DAV_3510"))
    assert "`out` by keyword" in report and "None for the tensor `bias`" in report


class Scale(torch.nn.Module):
    WIDTH = 3

    def __init__(self, factor):
        super().__init__()
        self.factor, self.weight = factor, torch.nn.Parameter(torch.ones(3), requires_grad=False)

    @pypto.jit
    def kernel(self, x: Tensor([2, WIDTH]), weight: Tensor, out: Tensor):
        out[:] = x * weight * self.factor

    def forward(self, x):
        self.kernel(x, self.weight, out := torch.empty_like(x))
        return out


class Plain:
    def __init__(self):
        self.shift, self.table = 1.0, torch.ones(3)

    @pypto.jit
    def apply(self, x: Tensor, out: Tensor):
        out[:] = x + self.shift


def test_each_of_many_layers_stays_warm(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    layers = [Scale(float(n)) for n in range(12)]
    for _ in range(2):
        assert all(torch.equal(layer(X), X * n) for n, layer in enumerate(layers))
        monkeypatch.setattr(JitKernel, "_check_and_launch", None)


def test_a_method_has_the_tools_and_pickles():
    layer, out = Scale(2.0), torch.empty(2, 3)
    assert layer.kernel.check(X, layer.weight, out) == []
    assert "self.factor" in layer.kernel.explain(X, layer.weight, out)
    pickle.loads(pickle.dumps(layer.kernel))(X, layer.weight, out)
    assert torch.equal(out, 2 * X)


def test_methods_under_torch_compile():
    layers, plain = [Scale(2.0), Scale(3.0)], Plain()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(x, layer):
        plain.apply(layer(x), out := torch.empty_like(x))
        return out

    for layer in layers * 2:
        assert torch.equal(model(X, layer), X * layer.factor + plain.shift)
        plain.shift += 1


def decorated(function):
    width = 99  # noqa: F841
    return pypto.jit(function)


def test_annotations_behind_a_decorator():
    def make(width):
        @decorated
        def kernel(x: Tensor([2, width], DT_FP32)):
            x[:] = x + 1.0

        return kernel

    make(3)(x := X.clone())
    assert torch.equal(x, X + 1)
    with pytest.raises(FeError, match="does not match the shape"):
        make(4)(x)


def test_annotations_from_a_factory_that_has_returned():
    def make(width, dtype):
        def kernel(x: Tensor([DYNAMIC, 2 * width], dtype), out: Tensor[[DYNAMIC, width], DT_FP32]):
            assert not isinstance(x.shape[0], int)
            for i in pypto.loop(x.shape[0]):
                out[i] = x[i, : out.shape[1]] * 2.0

        return kernel

    kernel = decorated(make(2, DT_FP32))
    kernel(x := torch.arange(8.0).view(2, 4), out := torch.empty(2, 2))
    assert torch.equal(out, x[:, :2] * 2)
    with pytest.raises(FeError, match="out of reach"):
        kernel(x.to(torch.uint8), out)


def test_a_declared_tensor_or_none():
    @pypto.jit
    def shifted(x: Tensor, bias: Tensor([4], pypto.DT_FP32) | None):
        x[:] = x + (1.0 if bias is None else bias)

    shifted(x := torch.zeros(4), None)
    shifted(x, torch.arange(4.0))
    assert x.tolist() == [1, 2, 3, 4]
