"""Tensors whose values are not simply the bytes at their address, in each calling style, on cold and warm calls."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pypto
from pypto import Tensor
from pypto.error import FeError
from pypto.runtime import tensor_readers
from tests.torch_integration.kernels import scale, triple


@pypto.jit
def unannotated(x, out):
    out[:] = x * 3.0


def by_builder(x, out):
    wrapped = pypto.from_torch(x), pypto.from_torch(out)
    with pypto.function("triple", *wrapped):
        wrapped[1][:] = wrapped[0] * 3.0
    pypto.runtime._device_run_once_data_from_host(*wrapped)


STYLES = {
    "static": triple,
    "dynamic": lambda x, out: scale(x, out, 3.0),
    "from_torch": lambda x, out: unannotated(pypto.from_torch(x), pypto.from_torch(out)),
    "builder": by_builder,
}


@pytest.fixture(scope="module", params=["native checks", "portable checks"])
def checks(request):
    """A torch that fails the probe has its warm calls checked in Python."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "portable checks":
            patch.setattr(tensor_readers, "probe", lambda: None)
        for kernel in (triple, scale, unannotated):
            kernel.forget()
        yield


@pytest.fixture(params=STYLES)
def call(request, checks):
    """Multiplies by 3, and is warm for 2 x 4."""
    STYLES[request.param](torch.ones(2, 4), torch.ones(2, 4))
    return STYLES[request.param]


def ones():
    return torch.ones(2, 4)


def resized(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def escaped():
    kept = []
    torch.vmap(lambda x: kept.append(x) or x)(torch.ones(3, 2, 4))
    return kept[0]


REFUSED = {
    "freed": (lambda: resized(ones(), 0), "freed or shrunk"),
    "freed, at an offset": (lambda: resized(torch.ones(4, 4)[2:], 0), "freed or shrunk"),
    "a byte short": (lambda: resized(ones(), 31), "needs 32 bytes of its storage, which has 31"),
    "short, at an offset": (lambda: resized(torch.ones(4, 4)[2:], 48), "needs 64 bytes"),
    "coo": (lambda: ones().to_sparse(), "sparse_coo"),
    "csr": (lambda: ones().to_sparse_csr(), "sparse_csr"),
    "mkldnn": (lambda: ones().to_mkldnn(), "mkldnn"),
    "meta": (lambda: ones().to("meta"), "`meta`"),
    "nested": (lambda: torch.nested.nested_tensor(list(ones())), "nested"),
    "quantised": (lambda: torch.quantize_per_tensor(ones(), 1.0, 0, torch.qint8), "quantised"),
    "subclass": (lambda: Wrapper._make_wrapper_subclass(Wrapper, (2, 4)), "memory of its own"),
    "escaped from vmap": (escaped, "memory of its own"),
    "functional": (lambda: torch._to_functional_tensor(ones()), "memory of its own|freed"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_tensor_without_its_values_in_memory_is_refused(call, kind):
    make, cause = REFUSED[kind]
    with warnings.catch_warnings(action="ignore"):  # torch calls some of these experimental, and others deprecated
        odd = make()
    for arguments in [(odd, ones()), (ones(), odd)]:
        with pytest.raises(FeError, match=cause):
            call(*arguments)


def test_storage_is_checked_at_the_call_and_not_only_when_wrapped():
    x = ones()
    wrapped = pypto.from_torch(x), pypto.from_torch(ones())
    unannotated(*wrapped)
    resized(x, 0)
    with pytest.raises(FeError, match="freed"):
        unannotated(*wrapped)


def test_storage_that_is_given_back_serves_again():
    x, out = resized(resized(ones(), 0), 32).fill_(2), ones()
    triple(x, out)
    assert out.unique().item() == 6


def test_an_empty_tensor_needs_no_storage(checks, monkeypatch):
    scale(torch.ones(0, 4), torch.ones(0, 4))
    monkeypatch.setattr(scale, "_check_and_launch", None)
    assert scale(torch.ones(0, 4), torch.ones(0, 4)) is None


LAZY = {
    "negated": (lambda: torch._neg_view(ones()), -3),
    "zero": (lambda: torch._efficientzerotensor(2, 4), 0),
    "zero, at an offset": (lambda: torch._efficientzerotensor(4, 4)[2:], 0),
}


@pytest.mark.parametrize("kind", LAZY)
def test_a_lazy_tensor_is_read_as_its_values_and_never_written(call, kind):
    make, expected = LAZY[kind]
    for _ in range(2):
        call(make(), out := ones())
        assert out.unique().item() == expected
        with pytest.raises(FeError, match="lazily"):
            call(ones(), make())


def test_a_negated_view_of_an_output_is_refused(call):
    out = ones()
    with pytest.raises(FeError, match="lazily"):
        call(torch._neg_view(out), out)
    assert out.unique().item() == 1


def test_a_conjugate_is_computed_before_its_bytes_are_reinterpreted():
    @pypto.jit
    def copy(x, out):
        out[:] = x

    z, out = torch.tensor([1 + 2j]), torch.zeros(1, dtype=torch.complex64)
    for x in (z, z.conj()):
        copy(*(pypto.from_torch(each, dtype=pypto.DT_INT64) for each in (x, out)))
        assert out.item() == x.item()


def test_subclasses_that_are_their_memory_are_taken(call):
    class Tagged(torch.Tensor):
        pass

    for x in (ones().as_subclass(Tagged), torch.nn.Parameter(ones(), requires_grad=False)) * 2:
        call(x, out := ones())
        assert out.unique().item() == 3


@pytest.fixture
def flushing():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    yield
    torch.set_flush_denormal(False)


def test_flushing_changes_neither_a_kernel_nor_its_constants(backend, flushing):
    @pypto.jit
    def shifted(x: Tensor, out: Tensor):
        out[:] = x * 2.0 + 2.0**-147

    bits = torch.tensor([1, 3], dtype=torch.int32)
    for _ in range(2):
        shifted(bits.view(torch.float32), out := torch.ones(2))
        assert out.view(torch.int32).tolist() == [6, 10]
        assert (bits.view(torch.float32) * 2).view(torch.int32).tolist() == [0, 0]  # torch still flushes


def test_flushing_does_not_reach_the_builder(flushing):
    by_builder(torch.ones(1, dtype=torch.int32).view(torch.float32), out := torch.ones(1))
    assert out.view(torch.int32).item() == 3


def test_a_pool_that_began_while_flushing_keeps_subnormals():
    def run():  # each thread has a pool of its own, which inherits its mode
        torch.set_flush_denormal(True)
        bits = torch.ones(1 << 20, dtype=torch.int32)
        torch.set_flush_denormal(False)
        triple(bits.view(torch.float32), out := torch.empty(1 << 20))
        return out.view(torch.int32).unique().tolist()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run).result() == [3]
