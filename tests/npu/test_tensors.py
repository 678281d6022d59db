"""Device tensors behave as torch tensors do."""

import copy
import ctypes
import gc
import io
import pickle

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pypto

pytestmark = pytest.mark.usefixtures("npu")

OPERATIONS = {
    "arithmetic": lambda x: (x * 2 + x.T).exp(),
    "reduction": lambda x: x.softmax(-1).amax(0),
    "matmul": lambda x: x[None] @ x,
    "convolution": lambda x: functional.conv2d(x[None, None], x[None, None, :2, :2]),
    "attention": lambda x: functional.scaled_dot_product_attention(x[None], x[None], x[None]),
    "mask": lambda x: x[x > 0],
    "host indices": lambda x: x[torch.tensor([2, 0])],
    "host scalar": lambda x: x + torch.tensor(2.0),
    "number for tensor": lambda x: x % 0.5,
    "lists": lambda x: torch.cat(x.split(1)[::-1]),
    "windows": lambda x: x.unfold(0, 2, 1).sum(-1),
    "conjugate": lambda x: torch.fft.hfft(x),
    "zero gradient": lambda x: x.sgn() + x,
    "several results": lambda x: x.sort().values,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_results_and_gradients_match_the_cpu(name):
    host = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    device = host.detach().to("npu:1").requires_grad_()
    expected, actual = OPERATIONS[name](host), OPERATIONS[name](device)
    expected.square().sum().backward()
    actual.square().sum().backward()
    assert actual.device == device.grad.device == torch.device("npu:1")
    assert_close(actual.cpu(), expected)
    assert_close(device.grad.cpu(), host.grad)


def test_data_ptr_is_host_memory():
    x = torch.arange(4, dtype=torch.int32, device="npu")
    (ctypes.c_int32 * 3).from_address(x[1:].data_ptr())[1] = 9
    assert x.tolist() == [0, 1, 9, 3]


@pytest.mark.parametrize("non_blocking", [False, True])
def test_moving_copies_and_staying_does_not(non_blocking):
    host = torch.zeros(2)
    device = host.pin_memory().to("npu", non_blocking=non_blocking)
    back = device.to("cpu", non_blocking=non_blocking)
    host += 1
    back += 2
    assert device.tolist() == [0, 0]
    assert device.npu() is device and device.to(f"{device.device}") is device


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint64, torch.bfloat16], ids=str)
def test_unusual_dtypes_round_trip(dtype):
    moved = torch.tensor([1, 2, 4]).to(dtype).npu()
    assert moved.dtype == dtype
    assert moved.float().tolist() == moved.cpu().float().tolist() == [1, 2, 4]


def test_outputs_are_resized_and_returned():
    x = torch.tensor([0.0, 3.0, 4.0], device="npu")
    out = torch.empty(0, device="npu")
    assert torch.masked_select(x, x > 0, out=out) is out
    assert out.tolist() == [3, 4]
    assert x.add_(x) is x
    assert x.resize_(100)[:3].tolist() == [0, 6, 8]
    assert x.set_().numel() == 0


def test_growing_never_parts_a_tensor_from_its_views():
    base = torch.zeros(4, device="npu")
    torch.masked_select(x := torch.tensor([3.0, 4.0]).npu(), x > 0, out=base[1:1])
    assert base.tolist() == [0, 3, 4, 0]
    view = base[:2]
    with pytest.raises(RuntimeError, match="cannot grow while another shares"):
        base.resize_(8)
    del view
    assert base.resize_(8)[:4].tolist() == [0, 3, 4, 0]


def test_devices_do_not_mix():
    x = torch.ones(2, 2, device="npu")
    for other in (x.cpu(), x.to("npu:1")):
        for operation in (torch.add, torch.mm, lambda a, b: torch.cat([a, b])):
            with pytest.raises(RuntimeError, match="same device"):
                operation(x, other)


def reload(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), reload])
def test_duplicates(duplicate):
    x = torch.arange(6.0, device="npu:2").view(2, 3).T
    y = duplicate(x)
    assert y.data_ptr() != x.data_ptr()
    assert_close(y, x)


def test_storage_constructors():
    storage = torch.UntypedStorage([1, 2], device="npu:1")
    assert (storage.device, storage.cpu().tolist()) == (torch.device("npu:1"), [1, 2])
    assert (storage.new().device, storage.new().nbytes()) == (storage.device, 0)
    assert torch.UntypedStorage(3).new().device.type == "cpu"


def test_a_module_trains():
    torch.manual_seed(0)
    host = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.GELU())
    device, x = copy.deepcopy(host).npu(), torch.randn(5, 3)
    for model, data in ((host, x), (device, x.npu())):
        model(data).sum().backward()
        torch.optim.Adam(model.parameters(), lr=0.1).step()
    assert_close(device(x.npu()).cpu(), host(x))


@pytest.mark.parametrize(
    ("move", "device"),
    [
        (lambda model: model.npu(), "npu:0"),
        (lambda model: model.to("npu:1", torch.float64), "npu:1"),
        (lambda model: model.npu().to("npu:2"), "npu:2"),
        (lambda model: model.npu().cpu(), "cpu"),
    ],
)
def test_moving_a_module_keeps_its_parameters(move, device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    weight = model[0].weight = model[1].weight = torch.nn.Parameter(torch.eye(2))
    model.register_buffer("x", torch.ones(2))
    optimiser, hooked = torch.optim.SGD(model.parameters(), lr=0.25), []
    weight.register_hook(hooked.append)
    model(model.x).sum().backward()
    gradient = weight.grad
    move(model)
    assert model[0].weight is model[1].weight is weight and weight.grad is gradient
    assert {str(each.device) for each in (weight, gradient, model.x)} == {device}
    model(model.x).sum().backward()
    optimiser.step()
    assert (weight.tolist(), len(hooked)) == ([[0, -1], [-1, 0]], 2)


def test_a_parameter_takes_data_from_another_device_between_calls_of_a_kernel():
    import torch_npu

    @pypto.jit
    def double(x: pypto.Tensor) -> pypto.Tensor:
        return x * 2.0

    weight = torch.nn.Parameter(torch.ones(16, 16), requires_grad=False)
    for device in ("cpu", "cpu", "npu", "npu", "cpu", "npu"):
        weight.data = weight.data.to(device) + 1
        assert_close(double(weight), torch.full([16, 16], 2 * weight[0, 0].item(), device=device))
    weight.data = torch_npu.npu_format_cast(weight.data, 29)
    assert torch_npu.get_npu_format(weight) == 29
    for other in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        assert not torch._has_compatible_shallow_copy_type(weight, other)


def test_a_module_moves_from_meta_and_in_inference_mode():
    layer = torch.nn.Linear(2, 2, device="meta").to_empty(device="npu")
    assert layer.weight.is_npu and layer.to("meta").weight.is_meta
    weight = (layer := torch.nn.Linear(2, 2)).weight
    with torch.inference_mode():
        assert layer.npu().weight is weight and weight.is_npu


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_layers(kind, bias):
    torch.manual_seed(0)
    host, x = kind(3, 4, bias=bias), torch.randn(5, 2, 3)
    device = copy.deepcopy(host).npu()
    expected, actual = host(x)[0], device(x.npu())[0]
    expected.sum().backward()
    actual.sum().backward()
    assert_close((actual, device.weight_hh_l0.grad), (expected, host.weight_hh_l0.grad), check_device=False)


def test_checkpointing_replays_dropout():
    x = torch.ones(64, device="npu", requires_grad=True)
    y = checkpoint(functional.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert set(y.tolist()) == {0, 2}
    assert_close(x.grad, y)


def test_autocast():
    x = torch.ones(2, 2, device="npu")
    with torch.autocast("npu", torch.bfloat16):
        product = functional.linear(x, x, x[0])
        assert (product.dtype, product.softmax(-1).dtype, (x + x).dtype) == (torch.bfloat16, x.dtype, x.dtype)


def test_memory_is_counted_and_freed_without_the_collector():
    gc.disable()
    try:
        torch.npu.reset_peak_memory_stats(7)
        x = torch.ones(1000, device="npu:7")
        view = x[:1]
        for _ in range(5):
            x = x.cumsum(0)
        assert torch.npu.memory_allocated(7) == torch.npu.memory_reserved(7) == 8000
        del x, view
        assert (torch.npu.memory_allocated(7), torch.npu.max_memory_allocated(7)) == (0, 12000)
    finally:
        gc.enable()


def test_custom_operators_register_for_npu_and_compile():
    library = torch.library.Library("openpto_test", "FRAGMENT")
    library.define("double(Tensor x) -> Tensor")
    torch.library.impl(library, "double", "Meta")(lambda x: torch.empty_like(x))
    torch.library.impl(library, "double", "NPU")(lambda x: x * 2)

    def model(x):
        return torch.ops.openpto_test.double(x) + 1

    x = torch.ones(2, device="npu")
    assert model(x).tolist() == torch.compile(model, backend="aot_eager", fullgraph=True)(x).tolist() == [3, 3]
