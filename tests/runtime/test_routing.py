"""The choice of a backend. A `torch.device` names a GPU whether or not there is one."""

import sys

import pytest
import torch

import pypto
from pypto import Tensor
from pypto.error import PyptoGeneralError, PyptoRtError
from pypto.ir.aliasing import disjoint
from pypto.runtime import routing
from pypto.runtime.routing import HOST
from pypto.runtime.torch_tensors import bytes_of

GPU, OTHER_GPU = torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture(autouse=True)
def no_backend_asked(monkeypatch):
    monkeypatch.delenv("PYPTO_BACKEND", raising=False)


@pytest.fixture
def loaded(monkeypatch):
    """The routes that get compiled for, by a backend whose code does nothing."""
    routes = []
    monkeypatch.setattr(routing, "load", lambda route: routes.append(route) or (lambda *_: lambda *_: 0))
    return routes


def double(x: Tensor, out: Tensor):
    out[:] = x * 2.0


def recorded(**options):
    pypto.jit(double, **options).explain(torch.ones(4), torch.ones(4))
    return pypto.get_last_function().kernel


@pytest.mark.parametrize(
    ("device", "asked", "chosen"),
    [
        (HOST, "", "cpu"),
        (HOST, "interpreter", "interpreter"),
        (HOST, "triton", "triton"),
        (GPU, "", "triton"),
        (OTHER_GPU, "triton", "triton"),
    ],
)
def test_the_device_decides_and_then_the_variable(device, asked, chosen, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", asked)
    assert routing.choose(device) == routing.Route(chosen, device)


def test_npu_is_host_memory(npu):
    assert routing.choose(torch.device("npu:3")) == routing.Route("cpu", HOST, is_npu=True)


@pytest.mark.parametrize("asked", ["cpu", "interpreter"])
def test_a_host_backend_refuses_cuda_tensors(asked, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", asked)
    with pytest.raises(PyptoRtError, match=f"'{asked}', which runs on host memory, and the tensors are on `cuda:0`"):
        routing.choose(GPU)


def test_no_backend_takes_other_devices():
    with pytest.raises(PyptoGeneralError, match="`cuda` tensors, not on `meta`"):
        pypto.jit(double)(*torch.ones(2, 4, device="meta"))


def test_without_triton_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(PyptoRtError, match=r'pip install "\.\[gpu\]"'):
        recorded().executable_for(disjoint(2), GPU, False)


def test_explain_shows_the_triton_source_on_request_or_for_that_backend(monkeypatch):
    pytest.importorskip("triton")
    kernel, tensors = pypto.jit(double), torch.ones(2, 4)
    assert "triton" not in kernel.explain(*tensors)
    account, heading, source = kernel.explain(*tensors, show="triton").partition("== Triton ==")
    assert "loop nest" in account and "@triton.jit" in source and "tl.store" in source
    monkeypatch.setenv("PYPTO_BACKEND", "triton")
    assert kernel.explain(*tensors) == heading + source


def test_each_device_is_compiled_for_once(loaded):
    kernel = recorded()
    for device in [GPU, HOST, OTHER_GPU] * 2:
        kernel.executable_for(disjoint(2), device, False)
    assert [route[:2] for route in loaded] == [("triton", GPU), ("cpu", HOST), ("triton", OTHER_GPU)]


@pytest.mark.parametrize(
    "tensor", [torch.tensor(1.5), torch.arange(9).short()[4::7], torch.ones(2, 3, dtype=torch.bool), torch.ones(0, 2)]
)
def test_any_contiguous_tensor_has_bytes_for_a_gpu_to_copy(tensor):
    assert bytes(bytes_of(tensor).tolist()) == tensor.numpy().tobytes()
