"""What the device assumes of torch's private interfaces. Registration itself is in `test_install.py`."""

import gc
import threading

import pytest
import torch

from pypto.npu import internals

pytestmark = pytest.mark.usefixtures("npu")
aten = torch.ops.aten


def test_the_slot_is_taken_but_the_accelerator_is_not():
    assert not internals.backend_slot_is_free()
    assert torch.accelerator.current_accelerator() != torch.device("npu")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bool, torch.uint64, torch.float8_e4m3fn, torch.int4, torch.bits8], ids=str
)
def test_aliases_keep_address_dtype_and_layout(dtype):
    host = torch.empty(3, 1, 4, dtype=dtype).permute(2, 1, 0)
    device = internals.relabelled(host, 5)
    back = internals.as_host(device)
    assert (device.device, back.device) == (torch.device("npu:5"), internals.CPU)
    for alias in (device, back, internals.relabelled(device, None)):
        assert (alias.data_ptr(), alias.dtype) == (host.data_ptr(), dtype)
        assert (alias.shape, alias.stride()) == (host.shape, host.stride())


def test_aliases_keep_lazy_conjugation_and_negation():
    conjugate = torch.tensor([1 + 2j]).conj()
    for host in (conjugate, conjugate.imag):
        device = internals.relabelled(host, 0)
        assert internals.as_host(device).tolist() == host.tolist()


def test_a_device_alias_owns_its_memory():
    device = internals.relabelled(torch.full((1000,), 7), 0)
    gc.collect()
    others = [torch.zeros(1000, dtype=torch.int64) for _ in range(8)]
    assert device.data_ptr() not in [t.data_ptr() for t in others]
    assert device.sum().item() == 7000


def test_parameters():
    described = {p.name: (p.is_tensor, p.is_written) for p in internals.parameters(aten.add.out)}
    assert described == {"self": (True, False), "other": (True, False), "alpha": (False, False), "out": (True, True)}


def test_trees_keep_their_containers_and_count_none_as_a_leaf():
    tree = ([torch.ones(1), None], {"out": (torch.ones(1), 2)})
    assert internals.map_tensors(torch.Tensor.tolist, tree) == ([[1], None], {"out": ([1], 2)})
    assert internals.tree_leaves(internals.tree_map(type, tree)) == [torch.Tensor, type(None), torch.Tensor, int]


def test_cpu_kernels_make_views_of_device_tensors():
    x = torch.zeros(6, device="npu")
    view = internals.cpu_kernel(aten.view.default)(x, [2, 3])
    assert (view.device, view.data_ptr(), view.shape) == (x.device, x.data_ptr(), (2, 3))


def test_composite_kernel():
    assert internals.composite_kernel(aten.to.device)(torch.ones(1), internals.CPU, torch.int8).dtype == torch.int8


def test_autocast_can_be_suspended():
    x = torch.ones(2, 2, device="npu")
    with torch.autocast("npu", torch.bfloat16), internals.autocast_suspended():
        assert (x @ x).dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_still_knows_the_generator_class():
    def draw() -> torch.Tensor:
        generator = torch.Generator()
        generator.manual_seed(1)
        return torch.rand(2, generator=generator)

    assert torch.equal(torch.jit.script(draw)(), draw())


def test_backward_runs_on_the_calling_thread():
    threads = []
    x = torch.ones(1, device="npu:1", requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * 2).backward()
    assert threads == [threading.get_ident()]
