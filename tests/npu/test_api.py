"""`torch.npu`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytestmark = pytest.mark.usefixtures("npu")


def test_an_index_left_out_is_the_current_one():
    host = torch.ones(1, requires_grad=True)
    with torch.npu.device(15):
        made = [
            torch.zeros(1, device="npu"),
            torch.tensor([1], device="npu"),
            host.npu(),
            host.to("npu"),
            host.to(device="npu", dtype=torch.float16),
            torch.zeros(1, device="npu:1").to("npu"),
            torch.nn.Linear(1, 1).to("npu").weight,
        ]
        assert made[0].to("npu") is made[0]
        assert ThreadPoolExecutor(1).submit(torch.npu.current_device).result() == 0
    assert [str(t.device) for t in made] == ["npu:15"] * len(made)
    assert torch.npu.current_device() == 0
    made[3].backward()
    assert host.grad.tolist() == [1]


def test_a_bare_index_names_an_npu():
    assert torch.zeros(1, device=0).device == torch.device("npu:0")
    assert torch.zeros(1).to(3).device == torch.device("npu:3")


def test_bad_devices_are_refused():
    with pytest.raises(RuntimeError, match="no npu:16"):
        torch.zeros(1, device="npu:16")
    with pytest.raises(ValueError, match="expected an npu device"):
        torch.npu.set_device("cpu")


def test_streams_nest():
    default, side = torch.npu.current_stream(), torch.npu.Stream(device=2)
    side.wait_stream(default)
    torch.npu.set_stream_limit(side, 8, 16)
    with torch.npu.stream(side):
        assert (torch.npu.current_stream(), torch.npu.current_device()) == (side, 2)
    side.synchronize()
    assert torch.npu.current_stream() is default is torch.npu.default_stream()
    assert torch.npu.current_stream(2) is not side


def test_events_measure_once_recorded():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    torch.npu.current_stream().record_event(end)
    assert start.elapsed_time(end) == -end.elapsed_time(start)
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(torch.npu.Event())


def test_the_device_has_its_own_random_numbers():
    torch.manual_seed(3)
    host_state = torch.get_rng_state()
    first = torch.randn(8, device="npu")
    torch.nn.functional.dropout(first)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(first.cpu(), torch.randn(8))
    assert torch.npu.initial_seed() == 3
    torch.npu.manual_seed(3)
    assert torch.equal(torch.randn(8, device="npu"), first)


def test_explicit_generators():
    draws = [torch.rand(4, device="npu", generator=torch.Generator("npu").manual_seed(1)) for _ in range(2)]
    assert torch.equal(*draws)
    assert isinstance(torch.default_generator, torch.Generator)


def test_the_first_lines_of_a_script(torch_npu):
    from torch.npu.amp import GradScaler
    from torch_npu.npu import amp, random

    assert torch.npu.set_compile_mode(jit_compile=False) is torch.npu.set_option({"ACL_PRECISION_MODE": "x"}) is None
    assert (torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32, torch.npu.is_bf16_supported()) == (0, 1, 1)
    free, total = torch.npu.mem_get_info()
    assert 0 < free <= total == torch.npu.get_device_properties(0).total_memory and GradScaler is amp.GradScaler
    states, draw = random.get_rng_state_all(), torch.rand(2, device="npu")
    torch.npu.set_rng_state_all(states)
    assert len(states) == torch.npu.device_count() and torch.rand(2, device="npu").equal(draw)


@pytest.mark.parametrize(("dynamic", "scales"), [(True, [2, 1, 2]), (False, [1, 1, 1])])
def test_mixed_precision(dynamic, scales):
    class Double(torch.autograd.Function):
        forward = staticmethod(torch.npu.amp.custom_fwd(cast_inputs=torch.float32)(lambda _, x: x * 2))
        backward = staticmethod(torch.npu.amp.custom_bwd(lambda _, gradient: gradient * 2))

    weight = torch.ones(1, 1, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 1.0), torch.npu.amp.GradScaler(1.0, 2.0, 0.5, 1, dynamic)
    for x, scale in zip((1.0, torch.inf, 1.0), scales, strict=True):
        optimizer.zero_grad()
        with torch.npu.amp.autocast():
            loss = Double.apply(product := weight @ torch.full([1, 1], x, device="npu"))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (product.dtype, loss.dtype, scaler.get_scale()) == (torch.float16, torch.float32, scale)
    assert weight.item() == -3
